//! The supervisor's event loop: it carries messages between sockets and the [`Emulator`].

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric::control::wire::{self, Incoming};
use fabric::control::{FileId, Request, SOCKET_NAME};
use fabric::emulator::{Delivery, Effect, Emulator, Peer};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, sockopt};
use rustc_hash::FxHashMap;

use super::backlogs::Backlogs;
use super::replies::Replies;
use super::throttle::Throttle;
use super::trees::Trees;

const LISTENER: u64 = u64::MAX;
const STOP: u64 = u64::MAX - 1;
/// The messages that one file may have served before the others get their turn.
const TURN: usize = 16;

/// With fewer descriptors the supervisor could not even take in a request to refuse it.
const FEWEST_DESCRIPTORS: u64 = 48;

/// Binds the control socket.
pub fn listen(directory: &Path) -> io::Result<OwnedFd> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if limit < FEWEST_DESCRIPTORS {
        return Err(io::Error::other(format!("{limit} descriptors are too few; raise `ulimit -n`")));
    }
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    wire::with_address(directory, SOCKET_NAME, |address| socket::bind(listener.as_raw_fd(), address))?;
    socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener)
}

pub struct Server {
    epoll: Epoll,
    /// Reports each file once, when its last copy is closed.
    hangups: Epoll,
    listener: OwnedFd,
    files: FxHashMap<FileId, Rc<OwnedFd>>,
    next_file: u32,
    /// Closed to make room for a connection, which can then be told that there is none.
    spare: Option<OwnedFd>,
    replies: Replies,
    backlogs: Backlogs,
    trees: Rc<RefCell<Trees>>,
    throttle: Throttle,
    emulator: Emulator,
}

impl Server {
    pub fn new(
        listener: OwnedFd,
        emulator: Emulator,
        replies: Replies,
        trees: Rc<RefCell<Trees>>,
        throttle: Throttle,
    ) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        Ok(Self {
            hangups: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            epoll,
            spare: Some(listener.try_clone()?),
            listener,
            files: FxHashMap::default(),
            next_file: 0,
            replies,
            backlogs: Backlogs::default(),
            trees,
            throttle,
            emulator,
        })
    }

    /// Serves until `stop` is readable.
    pub fn run(mut self, stop: &impl AsFd) -> io::Result<Emulator> {
        self.epoll.add(stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        let mut events = [EpollEvent::empty(); 64];
        let mut stopping = false;
        loop {
            let timeout = if stopping { Some(Duration::ZERO) } else { self.until_deadline() };
            let ready = self.wait(&mut events, timeout)?;
            for event in &events[..ready] {
                match event.data() {
                    LISTENER => self.accept(),
                    STOP => self.epoll.delete(stop)?,
                    file if event.events() == EpollFlags::EPOLLIN && self.throttle.holds(FileId(file as u32)) => {
                        self.await_events(FileId(file as u32), EpollFlags::empty());
                    }
                    file => self.serve(FileId(file as u32), false),
                }
            }
            for file in self.throttle.release() {
                self.await_events(file, EpollFlags::EPOLLIN);
            }
            self.emulator.tick(Instant::now());
            self.send_effects();
            self.backlogs.retry();
            self.trees.borrow_mut().repair_if_due(Instant::now());
            // One more round takes in what the last processes sent before they ended.
            if stopping {
                return Ok(self.emulator);
            }
            stopping = events[..ready].iter().any(|event| event.data() == STOP);
        }
    }

    /// A file's hang-up is reported whatever `events` says.
    fn await_events(&self, file: FileId, events: EpollFlags) {
        if let Some(socket) = self.files.get(&file) {
            let _ = self.epoll.modify(socket, &mut EpollEvent::new(events, file.0.into()));
        }
    }

    fn until_deadline(&self) -> Option<Duration> {
        let now = Instant::now();
        let deadlines = [
            self.emulator.next_deadline(),
            self.trees.borrow().next_repair(),
            self.throttle.next_look(now),
            self.backlogs.next_retry(now),
        ];
        deadlines.into_iter().flatten().min().map(|deadline| deadline.saturating_duration_since(now))
    }

    fn wait(&self, events: &mut [EpollEvent], timeout: Option<Duration>) -> io::Result<usize> {
        let result = match timeout {
            None => self.epoll.wait(events, EpollTimeout::NONE),
            // epoll counts in milliseconds, which is coarser than an RNR timer.
            Some(timeout) => {
                ppoll(&mut [PollFd::new(self.epoll.0.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None)
                    .and_then(|_| self.epoll.wait(events, EpollTimeout::ZERO))
            }
        };
        match result {
            Err(Errno::EINTR) => Ok(0),
            other => Ok(other?),
        }
    }

    fn accept(&mut self) {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let accept = || socket::accept4(self.listener.as_raw_fd(), flags);
        let Ok(raw) = accept().or_else(|errno| if self.spare.take().is_some() { accept() } else { Err(errno) }) else {
            // The connection that took the spare descriptor is about to be refused, and then gives it back.
            return std::thread::sleep(Duration::from_millis(1));
        };
        // SAFETY: `accept4` has just made this descriptor.
        let socket = Rc::new(unsafe { OwnedFd::from_raw_fd(raw) });
        let Ok(credentials) = socket::getsockopt(&socket, sockopt::PeerCredentials) else { return };
        let file = FileId(self.next_file);
        self.next_file = self.next_file.wrapping_add(1);
        if self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, file.0.into())).is_ok() {
            let _ = self.hangups.add(&socket, EpollEvent::new(EpollFlags::EPOLLONESHOT, file.0.into()));
            tracing::debug!(file = file.0, pid = credentials.pid(), "connected");
            self.emulator.connect(file, Peer { pid: credentials.pid() as u32 });
            self.files.insert(file, socket);
        }
    }

    /// A close has taken effect when it returns, so no later request on another file may overtake it.
    fn finish_closed_files(&mut self, serving: FileId) {
        let mut events = [EpollEvent::empty(); 16];
        while let Ok(ready @ 1..) = self.hangups.wait(&mut events, EpollTimeout::ZERO) {
            let closed = events[..ready].iter().map(|event| FileId(event.data() as u32));
            closed.filter(|file| *file != serving).for_each(|file| self.serve(file, true));
        }
    }

    fn take_request(&mut self, file: FileId, incoming: Incoming) {
        let Incoming { request, site, return_address, descriptors } = incoming;
        let ticket = self.replies.expect(file, &request, return_address);
        self.throttle.note(file, &request);
        tracing::trace!(file = file.0, ticket = ticket.0, ?request);
        if matches!(request, Request::Fault(_) | Request::PrepareNode(_)) {
            self.trees.borrow_mut().repair(Instant::now());
        }
        self.emulator.serve(Instant::now(), Delivery { file, ticket, request, site, descriptors });
        self.send_effects();
    }

    fn send_effects(&mut self) {
        while let Some(effect) = self.emulator.take_effect() {
            match effect {
                Effect::Reply { ticket, reply, descriptors } => self.replies.send(ticket, &reply, &descriptors),
                Effect::Message(file, message) => {
                    let Some(socket) = self.files.get(&file) else { continue };
                    self.backlogs.send(file, socket, message);
                }
                Effect::Wake(file) => {
                    let Some(socket) = self.files.get(&file) else { continue };
                    let _ = socket::send(socket.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
                }
            }
        }
    }

    fn serve(&mut self, file: FileId, is_closed: bool) {
        let Some(socket) = self.files.get(&file).cloned() else { return };
        for _ in 0..if is_closed { usize::MAX } else { TURN } {
            match wire::receive_request(socket.as_fd(), self.replies.mailbox()) {
                Ok(incoming) => {
                    if !is_closed {
                        self.finish_closed_files(file);
                    }
                    self.take_request(file, incoming);
                }
                // Its caller sees the socket for the reply close, and asks again by the mailbox or gives up.
                Err(Errno::EMFILE) => tracing::debug!(file = file.0, "dropped a request whose descriptors did not fit"),
                Err(Errno::EAGAIN | Errno::EINTR) => return,
                // The end of the stream and garbage on it come to the same.
                Err(errno) => {
                    tracing::debug!(file = file.0, %errno, "disconnected");
                    drop(socket);
                    return self.hang_up(file);
                }
            }
        }
    }

    fn hang_up(&mut self, file: FileId) {
        if let Some(socket) = self.files.remove(&file) {
            let _ = self.epoll.delete(&socket);
        }
        self.spare = self.spare.take().or_else(|| self.listener.try_clone().ok());
        self.replies.forget(file);
        self.backlogs.forget(file);
        self.throttle.forget(file);
        self.emulator.disconnect(Instant::now(), file);
    }
}
