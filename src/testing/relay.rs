//! Passes a guest's output on through `print!` and `eprint!`, which are all that the test harness captures.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// Ends the line before a closure's own output. What comes earlier, the host's run of the test has shown already.
pub(super) const START_MARK: &str = "--- fakeverbs: the closure starts here ---";

/// As much as a pipe holds by default, so that one read after a guest's death gets all that it wrote.
const PIPE_CAPACITY: usize = 64 * 1024;

/// One output stream of a guest.
pub(super) struct Relay {
    /// `None` after the end of the stream.
    pipe: Option<PipeReader>,
    show: fn(&str),
    held: Vec<u8>,
    started: bool,
}

impl Relay {
    /// A relay, and the end that the guest writes to.
    pub fn new(show: fn(&str)) -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok((Self { pipe: Some(reader), show, held: Vec::new(), started: false }, writer))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Whether the guest has reached its closure.
    pub fn started(&self) -> bool {
        self.started
    }

    /// Shows the whole lines that have arrived, so that those of several guests don't mix. It never blocks.
    pub fn pump(&mut self) {
        let mut buffer = [0; PIPE_CAPACITY];
        match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(0)) => self.pipe = None,
            Some(Ok(length)) => self.held.extend(&buffer[..length]),
            _ => {}
        }
        if !self.started {
            let mark = format!("{START_MARK}\n");
            let Some(at) = self.held.windows(mark.len()).position(|window| window == mark.as_bytes()) else { return };
            self.held.drain(..at + mark.len());
            self.started = true;
        }
        self.show_first(self.held.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1));
    }

    /// Shows the rest: an unfinished line, or everything if the guest never reached its closure.
    pub fn flush(&mut self) {
        self.pump();
        self.show_first(self.held.len());
    }

    fn show_first(&mut self, length: usize) {
        (self.show)(&String::from_utf8_lossy(self.held.drain(..length).as_slice()));
    }
}
