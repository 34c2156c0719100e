//! The calling side of a connection to the supervisor.
//!
//! A request that wants an answer carries a fresh socket for it as its first descriptor, or else names a slot of the
//! [`Mailbox`]. So threads, and processes that share a connection after `fork` or `dup`, never read each other's
//! replies and need no lock, and the connection itself is readable only when the supervisor signals an event on it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType};

use super::incoming::Postscript;
use super::{Claim, Mailbox, Uncancellable, receive, send, with_address};
use crate::control::{Doorbell, FileKind, PASS_VARIABLE, Reply, Request, SOCKET_NAME};
use crate::site::{self, CallSite};
use crate::{BUILD_ID, VerbError, crash, verb_error};

/// How often a caller that waits at the mailbox looks whether the supervisor lives.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// How long it waits for a free slot. All are taken only while dozens of callers are stopped.
const SLOT_PATIENCE: Duration = Duration::from_secs(2);

/// The mailbox of the fabric that this process has opened a device file of.
static MAILBOX: OnceLock<Mailbox> = OnceLock::new();
/// That fabric's directory. A process that opens files of a second one can't tell whose a connection is.
static HOME: OnceLock<PathBuf> = OnceLock::new();
static HAS_STRAYED: AtomicBool = AtomicBool::new(false);

fn mailbox() -> Option<&'static Mailbox> {
    MAILBOX.get().filter(|_| !HAS_STRAYED.load(Relaxed))
}

type Answer = Result<Reply, VerbError>;

/// Why a request got no answer.
enum Failure {
    /// The supervisor has not acted on it, for lack of a descriptor here or there.
    Unserved(VerbError),
    Broken(VerbError),
}

fn failure(errno: Errno) -> VerbError {
    match errno {
        Errno::EPIPE | Errno::ECONNRESET | Errno::ENOTCONN => verb_error!(EIO, "the fabric's supervisor is gone"),
        other => VerbError::system("talking to the fabric's supervisor", other),
    }
}

fn has_hung_up(connection: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(connection, PollFlags::empty())], 0u8) == Ok(1)
}

fn by_socket(
    connection: BorrowedFd<'_>,
    request: &Request,
    descriptors: &[BorrowedFd<'_>],
) -> Result<(Answer, Vec<OwnedFd>), Failure> {
    let unserved = |errno| Failure::Unserved(failure(errno));
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).map_err(unserved)?;
    let message = (request, Postscript { site: CallSite::if_wanted(), claim: None });
    send(connection, &message, &[&[theirs.as_fd()], descriptors].concat()).map_err(unserved)?;
    drop(theirs);
    loop {
        match receive(ours.as_fd()) {
            Err(Errno::EINTR) => {}
            // Linux closes the descriptors of a message that its receiver has no room for.
            Err(Errno::ECONNRESET) if !has_hung_up(connection) => {
                let error = verb_error!(EMFILE, "the fabric's supervisor is out of descriptors; raise `ulimit -n`");
                return Err(Failure::Unserved(VerbError { is_own_shortage: true, ..error }));
            }
            answer => return answer.map_err(|errno| Failure::Broken(failure(errno))),
        }
    }
}

/// `None` if no slot comes free in time.
fn by_mailbox(connection: BorrowedFd<'_>, request: &Request, mailbox: &Mailbox, patience: Duration) -> Option<Answer> {
    let (site, start) = (CallSite::if_wanted(), Instant::now());
    let claim = loop {
        match mailbox.claim() {
            Some(claim) => break claim,
            None if start.elapsed() < patience => std::thread::sleep(Duration::from_millis(1)),
            None => return None,
        }
    };
    let sent = send(connection, &(request, Postscript { site, claim: Some(claim) }), &[]);
    let answer = sent.and_then(|()| await_delivery(connection, mailbox, claim));
    mailbox.release(claim);
    Some(answer.unwrap_or_else(|errno| Err(failure(errno))))
}

fn await_delivery(connection: BorrowedFd<'_>, mailbox: &Mailbox, claim: Claim) -> nix::Result<Answer> {
    loop {
        match mailbox.collect(claim, LOOK_EVERY) {
            Some(reply) => return postcard::from_bytes(&reply).map_err(|_| Errno::EPROTO),
            None if has_hung_up(connection) => return Err(Errno::ECONNRESET),
            None => {}
        }
    }
}

/// Sends a request with descriptors and waits for the reply and its descriptors. Signals do not interrupt it.
pub fn call_with(
    connection: BorrowedFd<'_>,
    request: &Request,
    descriptors: &[BorrowedFd<'_>],
) -> Result<(Reply, Vec<OwnedFd>), VerbError> {
    let _uncancellable = Uncancellable::new();
    match by_socket(connection, request, descriptors) {
        Ok((answer, descriptors)) => Ok((answer?, descriptors)),
        Err(Failure::Unserved(error) | Failure::Broken(error)) => Err(error),
    }
}

/// Sends a request and waits for the reply. On a device file that needs no free descriptor.
pub fn call(connection: BorrowedFd<'_>, request: &Request) -> Result<Reply, VerbError> {
    let _uncancellable = Uncancellable::new();
    match by_socket(connection, request, &[]) {
        Ok((answer, _)) => answer,
        Err(Failure::Broken(error)) => Err(error),
        Err(Failure::Unserved(error)) => {
            mailbox().and_then(|mailbox| by_mailbox(connection, request, mailbox, SLOT_PATIENCE)).unwrap_or(Err(error))
        }
    }
}

/// As [`call`], and faster, for a request whose reply brings no descriptor.
pub fn call_briefly(connection: BorrowedFd<'_>, request: &Request) -> Result<Reply, VerbError> {
    let _uncancellable = Uncancellable::new();
    let answer = mailbox().and_then(|mailbox| by_mailbox(connection, request, mailbox, Duration::ZERO));
    answer.unwrap_or_else(|| call(connection, request))
}

/// Sends a request that gets no reply.
pub fn notify(connection: BorrowedFd<'_>, request: &Request) -> Result<(), VerbError> {
    notify_from(connection, request, CallSite::default())
}

/// As [`notify`], for a request that may end up in a finding.
pub fn notify_from(connection: BorrowedFd<'_>, request: &Request, site: CallSite) -> Result<(), VerbError> {
    let _uncancellable = Uncancellable::new();
    send(connection, &(request, Postscript { site, claim: None }), &[]).map_err(failure)
}

/// Leaves a doorbell for the supervisor in `directory`, and never waits for it.
pub fn leave_word(directory: &Path, doorbell: Doorbell) -> nix::Result<()> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    with_address(directory, SOCKET_NAME, |address| socket::connect(fd.as_raw_fd(), address))?;
    super::try_send(fd.as_fd(), &Request::Doorbell(doorbell), &[])
}

/// A connection to the supervisor. Closing its last copy frees everything that was made through it.
#[derive(Debug)]
pub struct Connection(pub OwnedFd);

impl Connection {
    /// Connects to the fabric in `directory`, as a file of `node`. An [`FileKind::Admin`] file may leave `node` empty.
    pub fn open(directory: &Path, kind: FileKind, node: &str) -> Result<Self, VerbError> {
        let unreachable = |errno| VerbError::system(&format!("no fabric answers at {}", directory.display()), errno);
        let fd =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).map_err(failure)?;
        let connect = |name: &str| loop {
            match with_address(directory, name, |address| socket::connect(fd.as_raw_fd(), address)) {
                Err(Errno::EINTR) => {}
                result => break result,
            }
        };
        let with_pass = |errno| match std::env::var(PASS_VARIABLE) {
            Ok(pass) if errno == Errno::EACCES => connect(&pass).or(Err(errno)),
            _ => Err(errno),
        };
        connect(SOCKET_NAME).or_else(with_pass).map_err(unreachable)?;
        if kind != FileKind::Admin {
            crash::report_to(directory);
            HAS_STRAYED.fetch_or(HOME.get_or_init(|| directory.into()) != directory, Relaxed);
        }
        let hello = Request::Hello { build: BUILD_ID.into(), kind, node: node.into() };
        let (_, mut descriptors) = call_with(fd.as_fd(), &hello, &[])?;
        let file = descriptors.pop().filter(|_| MAILBOX.get().is_none());
        if let Some(mailbox) = file.and_then(|file| Mailbox::open(file.as_fd()).ok()) {
            site::set_wanted(mailbox.wants_sites());
            let _ = MAILBOX.set(mailbox);
        }
        Ok(Self(fd))
    }

    /// Sends a request and waits for the reply.
    pub fn call(&self, request: &Request) -> Result<Reply, VerbError> {
        call(self.0.as_fd(), request)
    }
}
