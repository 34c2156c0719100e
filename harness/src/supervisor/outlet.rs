//! Output that never holds the supervisor up.
//!
//! A regular file is written at once and with no buffer, so a crash of anything loses nothing. Whatever has a reader
//! that can stall, such as a pipe or a terminal, is written by a thread from a bounded backlog. When the disk is full
//! or the backlog overflows, the output ends at a whole record and a warning says why. The fabric goes on.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

/// The bytes that may wait for a reader.
const BACKLOG: usize = 64 << 20;
/// How long the fabric's end waits for a reader that takes nothing.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often a thread that waits for its reader looks whether the output has ended.
const LOOK_MILLISECONDS: u8 = 50;

/// A file, pipe or terminal that takes records. Dropping it waits for the backlog while the reader makes progress.
pub struct Outlet {
    /// As in `the trace /tmp/a.jsonl`.
    name: String,
    /// `None` once the output has ended.
    way: Option<Way>,
}

enum Way {
    Direct { file: File, length: u64 },
    Queued(Queue),
}

impl Outlet {
    /// Creates or empties `path`. `what` names the output in messages, as in `the trace`.
    ///
    /// # Errors
    /// If the file can't be opened, or `header` can't be written.
    pub fn create(what: &str, path: &Path, header: &[u8]) -> io::Result<Self> {
        let name = format!("{what} {}", path.display());
        let start = || {
            let mut way = match open(path) {
                Ok(file) if file.metadata()?.is_file() => Way::Direct { file, length: 0 },
                Ok(file) => Way::Queued(Queue::new(Sink::Open(file), BACKLOG)),
                Err(error) if awaits_reader(path, &error) => Way::Queued(Queue::new(Sink::Fifo(path.into()), BACKLOG)),
                Err(error) => return Err(error),
            };
            way.write(header).map(|()| way)
        };
        let way = start().map_err(|error| io::Error::new(error.kind(), format!("can't write {name}: {error}")))?;
        Ok(Self { name, way: Some(way) })
    }

    /// This process's stderr.
    pub fn stderr() -> Self {
        Self { name: "stderr".into(), way: Some(Way::Queued(Queue::new(Sink::Stderr, BACKLOG))) }
    }

    /// Whether it still takes records. If not, the caller can spare itself making them.
    pub fn is_open(&self) -> bool {
        self.way.is_some()
    }

    /// A way to see how far the reader is behind. A regular file has none.
    pub(super) fn gauge(&self) -> Option<Gauge> {
        if let Some(Way::Queued(queue)) = &self.way { Some(Gauge(Arc::clone(&queue.shared))) } else { None }
    }

    /// Adds a record, or ends the output. It never waits.
    pub fn write(&mut self, record: &[u8]) {
        if let Some(Err(error)) = self.way.as_mut().map(|way| way.write(record)) {
            self.end(&error);
        }
    }

    fn end(&mut self, error: &io::Error) {
        // A warning about stderr would go to stderr.
        if !matches!(self.way.take(), Some(Way::Queued(queue)) if queue.is_stderr) {
            tracing::warn!("{} ends here: {error}", self.name);
        }
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        if let Some(Way::Queued(queue)) = &mut self.way
            && let Err(error) = queue.drain()
        {
            self.end(&error);
        }
    }
}

pub(super) struct Gauge(Arc<Shared>);

impl Gauge {
    /// None wait once the output has ended.
    pub fn waiting_bytes(&self) -> usize {
        let backlog = self.0.lock();
        if backlog.abandoned || backlog.failure.is_some() { 0 } else { backlog.bytes.len() }
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn awaits_reader(path: &Path, error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENXIO) && path.metadata().is_ok_and(|about| about.file_type().is_fifo())
}

impl Way {
    fn write(&mut self, record: &[u8]) -> io::Result<()> {
        match self {
            Self::Direct { file, length } => {
                file.write_all(record).inspect_err(|_| drop(file.set_len(*length)))?;
                *length += record.len() as u64;
                Ok(())
            }
            Self::Queued(queue) => queue.push(record),
        }
    }
}

/// Where a backlog goes.
enum Sink {
    Open(File),
    /// A named pipe that has no reader yet.
    Fifo(PathBuf),
    /// Other processes share its flags, so it can't be made non-blocking.
    Stderr,
}

impl Sink {
    /// Writes what the reader has room for now or soon, which may be nothing.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stderr = io::stderr();
        let file = match self {
            Self::Open(file) => (*file).as_fd(),
            Self::Stderr => stderr.as_fd(),
            Self::Fifo(path) => {
                match open(path) {
                    Ok(file) => *self = Self::Open(file),
                    Err(error) if !awaits_reader(path, &error) => return Err(error),
                    Err(_) => thread::sleep(Duration::from_millis(LOOK_MILLISECONDS.into())),
                }
                return Ok(0);
            }
        };
        let ready = poll(&mut [PollFd::new(file, PollFlags::POLLOUT)], LOOK_MILLISECONDS);
        match ready.and_then(|ready| if ready == 0 { Ok(0) } else { nix::unistd::write(file, bytes) }) {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
            written => Ok(written?),
        }
    }
}

#[derive(Default)]
struct Backlog {
    bytes: VecDeque<u8>,
    /// The length of each record in `bytes`, or of what is left of the first.
    records: VecDeque<usize>,
    failure: Option<io::Error>,
    abandoned: bool,
}

impl Backlog {
    /// What to write next: as much as a pipe takes in one piece, and whole records where they fit, so that other
    /// writers' output falls between them.
    fn next_piece(&self) -> Vec<u8> {
        let ends = self.records.iter().scan(0, |end, length| Some(*end + length).inspect(|next| *end = *next));
        let length = ends.take_while(|end| *end <= libc::PIPE_BUF).last().unwrap_or(libc::PIPE_BUF);
        self.bytes.iter().take(length).copied().collect()
    }

    fn consume(&mut self, mut length: usize) {
        self.bytes.drain(..length);
        while let Some(first) = self.records.pop_front() {
            let Some(rest) = length.checked_sub(first) else { return self.records.push_front(first - length) };
            length = rest;
        }
    }
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The writing thread's life.
    fn pour(&self, mut sink: Sink) {
        loop {
            let idle = |backlog: &mut Backlog| backlog.bytes.is_empty() && !backlog.abandoned;
            let backlog = self.changed.wait_while(self.lock(), idle).unwrap_or_else(PoisonError::into_inner);
            if backlog.abandoned {
                return;
            }
            let piece = backlog.next_piece();
            drop(backlog);
            let written = sink.write(&piece);
            let mut backlog = self.lock();
            self.changed.notify_all();
            match written {
                Ok(length) => backlog.consume(length),
                Err(error) => return backlog.failure = Some(error),
            }
        }
    }
}

/// A backlog, and the thread that writes it. That starts with the first record.
struct Queue {
    shared: Arc<Shared>,
    limit: usize,
    is_stderr: bool,
    unused: Option<Sink>,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    fn new(sink: Sink, limit: usize) -> Self {
        Self {
            shared: Arc::default(),
            limit,
            is_stderr: matches!(sink, Sink::Stderr),
            unused: Some(sink),
            thread: None,
        }
    }

    fn push(&mut self, record: &[u8]) -> io::Result<()> {
        if let Some(sink) = self.unused.take() {
            let shared = Arc::clone(&self.shared);
            self.thread = Some(thread::Builder::new().name("outlet".into()).spawn(move || shared.pour(sink))?);
        }
        let mut backlog = self.shared.lock();
        backlog.failure.take().map_or(Ok(()), Err)?;
        if backlog.bytes.len() + record.len() > self.limit {
            return Err(io::Error::other(format!("its reader is {} MiB behind", self.limit >> 20)));
        }
        backlog.bytes.extend(record);
        backlog.records.push_back(record.len());
        self.shared.changed.notify_all();
        Ok(())
    }

    /// Waits until all is written, and the thread has ended.
    fn drain(&mut self) -> io::Result<()> {
        let mut backlog = self.shared.lock();
        while let left @ 1.. = backlog.bytes.len() {
            backlog.failure.take().map_or(Ok(()), Err)?;
            let stalled = |backlog: &mut Backlog| backlog.bytes.len() == left && backlog.failure.is_none();
            let waited = self.shared.changed.wait_timeout_while(backlog, PATIENCE, stalled);
            let timeout;
            (backlog, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
            if timeout.timed_out() {
                return Err(io::Error::other(format!("its reader did not take the last {left} bytes")));
            }
        }
        backlog.abandoned = true;
        self.shared.changed.notify_all();
        drop(backlog);
        self.thread.take().map(JoinHandle::join);
        Ok(())
    }
}

impl Drop for Queue {
    /// The thread ends by itself within [`LOOK_MILLISECONDS`]. Waiting for that could block the supervisor.
    fn drop(&mut self) {
        self.shared.lock().abandoned = true;
        self.shared.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    fn piped(limit: usize) -> (io::PipeReader, Outlet) {
        let (reader, writer) = io::pipe().unwrap();
        let queue = Queue::new(Sink::Open(OwnedFd::from(writer).into()), limit);
        (reader, Outlet { name: "a test".into(), way: Some(Way::Queued(queue)) })
    }

    #[test]
    fn a_reader_that_starts_late_gets_everything_in_order() {
        let (mut reader, mut outlet) = piped(BACKLOG);
        let records: Vec<_> = (0..200).map(|number| vec![number as u8; number * 37]).collect();
        records.iter().for_each(|record| outlet.write(record));
        let reading = thread::spawn(move || {
            let mut all = Vec::new();
            reader.read_to_end(&mut all).map(|_| all)
        });
        drop(outlet);
        assert!(reading.join().unwrap().unwrap() == records.concat());
    }

    #[test]
    fn a_reader_that_falls_too_far_behind_ends_the_output_at_a_whole_record() {
        let (mut reader, mut outlet) = piped(1 << 20);
        (0..20_000).for_each(|_| outlet.write(&[7; 100]));
        assert!(!outlet.is_open());
        let mut all = Vec::new();
        reader.read_to_end(&mut all).unwrap();
        assert!(all.len() < 1 << 20 && all.len().is_multiple_of(100), "{}", all.len());
    }

    #[test]
    fn a_named_pipe_opens_before_it_has_a_reader() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("pipe");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut outlet = Outlet::create("a test", &path, b"head ").unwrap();
        outlet.write(b"body");
        let mut reader = File::open(&path).unwrap();
        drop(outlet);
        let mut all = String::new();
        reader.read_to_string(&mut all).unwrap();
        assert_eq!(all, "head body");
    }
}
