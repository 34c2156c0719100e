//! The pipes that carry events to programs.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use fabric::emulator::Pipe;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A writing end that never blocks.
pub struct EventPipe {
    writer: File,
    inode: u64,
}

impl EventPipe {
    /// Makes a pipe, and gives its reading end too.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let writer = File::from(OwnedFd::from(writer));
        Ok((Self { inode: writer.metadata()?.ino(), writer }, reader.into()))
    }
}

impl Pipe for EventPipe {
    fn inode(&self) -> u64 {
        self.inode
    }

    fn write(&mut self, bytes: &[u8]) -> bool {
        self.writer.write(bytes).is_ok()
    }

    /// A reading end that was kept would hide the program's close, and would share its `O_NONBLOCK`. So this opens one.
    fn take_back(&mut self) -> Vec<u8> {
        let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
        let mut unread = Vec::new();
        if let Ok(mut reader) = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path) {
            // This ends with EAGAIN, and keeps what it has read.
            let _ = reader.read_to_end(&mut unread);
        }
        unread
    }

    fn is_empty(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: FIONREAD writes one integer, and either end of a pipe answers it.
        unsafe { libc::ioctl(self.writer.as_raw_fd(), libc::FIONREAD, &mut bytes) };
        bytes == 0
    }

    fn has_reader(&self) -> bool {
        let mut polled = [PollFd::new(self.writer.as_fd(), PollFlags::empty())];
        poll(&mut polled, PollTimeout::ZERO) != Ok(1)
    }
}
