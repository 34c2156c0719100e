//! The files that programs read events from: a context's asynchronous events, and completion channels.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use rustc_hash::FxHashMap;

use super::Emulator;
use super::dispatch::Descriptors;
use crate::VerbError;
use crate::control::Handle;
use crate::shm::ContextId;
use crate::topology::DeviceId;
use crate::verbs::AsyncEvent;

/// The writing end of a pipe of records, each of which starts with the cookie of its object.
pub struct EventFile {
    pipe: OwnedFd,
    backlog: VecDeque<Vec<u8>>,
    /// The records sent for each cookie.
    counts: FxHashMap<u64, u32>,
}

fn cookie_of(record: &[u8]) -> Option<u64> {
    record.first_chunk().map(|bytes| u64::from_ne_bytes(*bytes))
}

impl EventFile {
    /// A new file, and its reading end.
    pub fn new() -> Result<(Self, OwnedFd), VerbError> {
        let failure = |errno| VerbError::system("the supervisor can't make an event file", errno);
        let (reader, pipe) = nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(failure)?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(failure)?;
        Ok((Self { pipe, backlog: VecDeque::new(), counts: FxHashMap::default() }, reader))
    }

    /// Sends a record. False if it has to wait for room.
    fn send(&mut self, record: &[u8]) -> bool {
        let count = self.counts.entry(cookie_of(record).unwrap_or(0)).or_default();
        *count = count.wrapping_add(1);
        self.backlog.push_back(record.to_vec());
        self.flush()
    }

    fn flush(&mut self) -> bool {
        while let Some(record) = self.backlog.front() {
            if nix::unistd::write(&self.pipe, record) == Err(Errno::EAGAIN) {
                return false;
            }
            self.backlog.pop_front();
        }
        true
    }

    /// Takes back the unread records of an object that is going away, and gives the number that were read.
    pub fn withdraw(&mut self, cookie: u64, record_size: usize) -> u32 {
        let Some(sent) = self.counts.remove(&cookie) else { return 0 };
        let mut unread = Vec::new();
        let path = format!("/proc/self/fd/{}", self.pipe.as_raw_fd());
        if let Ok(mut reader) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            let _ = reader.read_to_end(&mut unread);
        }
        let waiting = unread.chunks_exact(record_size).map(<[u8]>::to_vec).chain(self.backlog.drain(..));
        let (withdrawn, kept): (VecDeque<_>, _) = waiting.partition(|record| cookie_of(record) == Some(cookie));
        self.backlog = kept;
        self.flush();
        sent.wrapping_sub(withdrawn.len() as u32)
    }

    fn has_reader(&self) -> bool {
        poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::empty())], 0u8) != Ok(1)
    }
}

impl Emulator {
    pub(super) fn create_channel(&mut self, id: ContextId, descriptors: &mut Descriptors) -> Result<(), VerbError> {
        let (channel, reader) = EventFile::new()?;
        let inode = nix::sys::stat::fstat(&reader).map_err(|errno| VerbError::system("fstat", errno))?.st_ino;
        let channels = &mut self.context_mut(id).channels;
        // Destroying a channel is a plain `close`, which the kernel learns of here.
        if channels.len().is_multiple_of(8) {
            channels.retain(|_, channel| channel.has_reader());
        }
        channels.insert(inode, channel);
        descriptors.outgoing.push(reader);
        Ok(())
    }

    /// Sends a completion event.
    pub(super) fn notify(&mut self, id: ContextId, channel: u64, cookie: u64) {
        if self.context_mut(id).channels.get_mut(&channel).is_some_and(|channel| !channel.send(&cookie.to_ne_bytes())) {
            self.note_backlog(id);
        }
    }

    /// Sends an asynchronous event about an object, or with `element` a port's number about the device.
    pub(super) fn raise(&mut self, id: ContextId, event: AsyncEvent, object: Option<Handle>, element: u64) {
        self.record_event(id, event, object);
        if !self.context_mut(id).events.send(&event.record(element)) {
            self.note_backlog(id);
        }
    }

    /// Sends an event to every context of a device.
    pub(super) fn raise_on_device(&mut self, device: DeviceId, event: AsyncEvent, port: u8) {
        let open: Vec<_> =
            self.contexts.iter().filter(|(_, context)| context.device == device).map(|(id, _)| *id).collect();
        for id in open {
            self.raise(id, event, None, port.into());
        }
    }

    /// Takes back an object's unread asynchronous events, and gives the number that were read.
    pub(super) fn withdraw_events(&mut self, id: ContextId, cookie: u64) -> u32 {
        self.context_mut(id).events.withdraw(cookie, AsyncEvent::CqErr.record(0).len())
    }

    fn note_backlog(&mut self, id: ContextId) {
        self.backlogged.insert(id);
        self.backlog_due.get_or_insert_with(|| Instant::now() + Duration::from_millis(20));
    }

    pub(super) fn flush_backlogs(&mut self, now: Instant) {
        if self.backlog_due.take_if(|due| *due <= now).is_none() {
            return;
        }
        for id in std::mem::take(&mut self.backlogged) {
            let Some(context) = self.contexts.get_mut(&id) else { continue };
            let files = context.channels.values_mut().chain([&mut context.events]);
            if files.map(EventFile::flush).filter(|flushed| !flushed).count() != 0 {
                self.note_backlog(id);
            }
        }
    }
}
