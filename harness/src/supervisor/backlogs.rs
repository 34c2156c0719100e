//! The messages for device files whose sockets are full.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric::control::FileId;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use rustc_hash::FxHashMap;

/// Linux keeps as many datagrams for one file, and drops later ones.
const MOST_WAITING: usize = 200_000;
const RETRY_EVERY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Backlogs(FxHashMap<FileId, (Rc<OwnedFd>, VecDeque<Vec<u8>>)>);

/// False if the socket has no room yet.
fn is_done(socket: &OwnedFd, message: &[u8]) -> bool {
    send(socket.as_raw_fd(), message, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL) != Err(Errno::EAGAIN)
}

impl Backlogs {
    pub fn send(&mut self, file: FileId, socket: &Rc<OwnedFd>, message: Vec<u8>) {
        if self.0.contains_key(&file) || !is_done(socket, &message) {
            let (_, waiting) = self.0.entry(file).or_insert_with(|| (socket.clone(), VecDeque::new()));
            waiting.extend((waiting.len() < MOST_WAITING).then_some(message));
        }
    }

    pub fn forget(&mut self, file: FileId) {
        self.0.remove(&file);
    }

    pub fn next_retry(&self, now: Instant) -> Option<Instant> {
        (!self.0.is_empty()).then(|| now + RETRY_EVERY)
    }

    pub fn retry(&mut self) {
        self.0.retain(|_, (socket, waiting)| {
            while waiting.front().is_some_and(|message| is_done(socket, message)) {
                waiting.pop_front();
            }
            !waiting.is_empty()
        });
    }
}
