//! Lets a program's event thread fetch an id's events before another thread destroys the id.
//!
//! A thread that polls a blocking channel and then asks for the event sleeps for ever if the event went with its id in
//! between; rping's does. On Linux that window is a microsecond, and here it would be a round trip to the supervisor.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fabric::cm::{Action, Command, Handle, Response};
use fabric::control::{self, Reply, Request};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{getpid, gettid};

const PATIENCE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_micros(50);

/// The thread that last fetched an event, by descriptor. A collision costs one wait.
fn fetcher(file: BorrowedFd<'_>) -> &'static AtomicI32 {
    static FETCHERS: [AtomicI32; 64] = [const { AtomicI32::new(0) }; 64];
    &FETCHERS[file.as_raw_fd() as usize % FETCHERS.len()]
}

/// This thread got an event from `file`.
pub fn note_fetch(file: BorrowedFd<'_>) {
    fetcher(file).store(gettid().as_raw(), Relaxed);
}

fn has_event_thread(file: BorrowedFd<'_>) -> bool {
    let thread = fetcher(file).load(Relaxed);
    // SAFETY: signal 0 only asks whether the thread exists.
    let is_alive = || unsafe { libc::syscall(libc::SYS_tgkill, getpid().as_raw(), thread, 0) } == 0;
    let blocks = || fcntl(file, FcntlArg::F_GETFL).is_ok_and(|flags| flags & OFlag::O_NONBLOCK.bits() == 0);
    thread != 0 && thread != gettid().as_raw() && is_alive() && blocks()
}

/// Destroys an id once its events are fetched. `None` leaves that to a plain destroy: no other thread fetches them.
pub fn destroy_when_drained(file: BorrowedFd<'_>, id: Handle) -> Option<Response> {
    let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
    while has_event_thread(file) {
        match control::call(file, &Request::Cm(Command::On(id, Action::DestroyIfDrained))) {
            Ok(Reply::Cm(Response::Undrained)) if start.elapsed() < PATIENCE => std::thread::sleep(pause),
            // The thread may be waiting for this one, so the next id doesn't wait for it again.
            Ok(Reply::Cm(Response::Undrained)) => fetcher(file).store(0, Relaxed),
            Ok(Reply::Cm(response)) => return Some(response),
            _ => return None,
        }
        pause = (pause * 2).min(PATIENCE / 16);
    }
    None
}
