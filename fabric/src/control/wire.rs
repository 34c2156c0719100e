//! Messages and descriptors over Unix sockets.
//!
//! A request that wants an answer carries a fresh socket for it as its first descriptor. So threads, and
//! processes that share a connection after `fork` or `dup`, never read each other's replies and need no lock, and
//! the connection itself is readable only when the supervisor signals an event on it.

use std::fs::File;
use std::io::{IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{FileKind, Reply, Request, SOCKET_NAME};
use crate::{BUILD_ID, VerbError, verb_error};

/// A longer message travels in a memfd, as the last descriptor, so that sending it never has to wait.
const MAX_DIRECT: usize = 4096;
const MAX_INDIRECT: u64 = 64 << 20;
const MAX_DESCRIPTORS: usize = 8;
const DIRECT: u8 = 0;
const INDIRECT: u8 = 1;

/// Sends one message, or fails with EAGAIN if the socket is full.
pub fn try_send<T: Serialize>(to: BorrowedFd<'_>, message: &T, descriptors: &[BorrowedFd<'_>]) -> nix::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![DIRECT]).map_err(|_| Errno::EPROTO)?;
    let mut raw: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let mut spill = None;
    if bytes.len() > MAX_DIRECT {
        let file = spill.insert(File::from(memfd_create(c"fakeverbs-message", MFdFlags::MFD_CLOEXEC)?));
        file.write_all(&bytes[1..]).map_err(|_| Errno::ENOMEM)?;
        raw.push(file.as_raw_fd());
        bytes = vec![INDIRECT];
    }
    let rights = [ControlMessage::ScmRights(&raw)];
    let control = if raw.is_empty() { &rights[..0] } else { &rights[..] };
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    socket::sendmsg::<()>(to.as_raw_fd(), &[IoSlice::new(&bytes)], control, flags, None).map(drop)
}

/// Sends one message, waiting for room even if the socket is non-blocking.
pub fn send<T: Serialize>(to: BorrowedFd<'_>, message: &T, descriptors: &[BorrowedFd<'_>]) -> nix::Result<()> {
    loop {
        match try_send(to, message, descriptors) {
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(to, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            result => return result,
        }
    }
}

/// Receives one message. The end of the stream is ECONNRESET, garbage is EPROTO, and EMFILE means that the
/// message's descriptors did not fit in this process.
pub fn receive<T: DeserializeOwned>(from: BorrowedFd<'_>) -> nix::Result<(T, Vec<OwnedFd>)> {
    let mut buffer = [0; MAX_DIRECT];
    let (length, mut descriptors) = receive_bytes(from, &mut buffer)?;
    let message = match &buffer[..length] {
        [] => return Err(Errno::ECONNRESET),
        [DIRECT, body @ ..] => postcard::from_bytes(body).ok(),
        [INDIRECT] => descriptors.pop().and_then(read_spill).and_then(|body| postcard::from_bytes(&body).ok()),
        _ => None,
    };
    Ok((message.ok_or(Errno::EPROTO)?, descriptors))
}

/// nix hides the descriptors of a message that had more than fitted, and those would stay open for ever.
fn receive_bytes(from: BorrowedFd<'_>, buffer: &mut [u8]) -> nix::Result<(usize, Vec<OwnedFd>)> {
    #[repr(C)]
    struct Rights(libc::cmsghdr, [RawFd; MAX_DESCRIPTORS]);
    // SAFETY: zeroes are valid for both.
    let (mut rights, mut header): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    let mut slice = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    (header.msg_iov, header.msg_iovlen) = (&raw mut slice, 1);
    (header.msg_control, header.msg_controllen) = ((&raw mut rights).cast(), size_of::<Rights>());
    // SAFETY: the header points at live buffers of the sizes that it gives.
    let length = Errno::result(unsafe { libc::recvmsg(from.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC) })?;
    let Rights(head, raw) = rights;
    let bytes = if head.cmsg_type == libc::SCM_RIGHTS { head.cmsg_len - size_of_val(&head) } else { 0 };
    let raw = raw.into_iter().take(bytes / size_of::<RawFd>());
    // SAFETY: the kernel has just installed these descriptors, and nothing else knows them.
    let descriptors = raw.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    if header.msg_flags & libc::MSG_CTRUNC == 0 { Ok((length as usize, descriptors)) } else { Err(Errno::EMFILE) }
}

fn read_spill(descriptor: OwnedFd) -> Option<Vec<u8>> {
    // Only a memfd has seals, and reading one never blocks.
    nix::fcntl::fcntl(&descriptor, nix::fcntl::FcntlArg::F_GET_SEALS).ok()?;
    let file = File::from(descriptor);
    let mut body = vec![0; file.metadata().ok()?.len().min(MAX_INDIRECT) as usize];
    file.read_exact_at(&mut body, 0).ok().map(|()| body)
}

/// Holds `pthread_cancel` off while it lives. Verbs are no cancellation points, but the calls that serve them are.
pub struct Uncancellable(libc::c_int);

unsafe extern "C" {
    fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
}

impl Uncancellable {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        const DISABLE: libc::c_int = 1;
        let mut old = 0;
        // SAFETY: `old` is valid for the write.
        unsafe { pthread_setcancelstate(DISABLE, &mut old) };
        Self(old)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: the state came from the same function, and `self.0` is valid for the write.
        unsafe { pthread_setcancelstate(self.0, &mut self.0) };
    }
}

fn failure(errno: Errno) -> VerbError {
    match errno {
        Errno::EPIPE | Errno::ECONNRESET | Errno::ENOTCONN => {
            verb_error!(EIO, "the fabric's supervisor is gone")
        }
        other => VerbError::system("talking to the fabric's supervisor", other),
    }
}

/// Sends a request with descriptors and waits for the reply and its descriptors. Signals do not interrupt it.
pub fn call_with(
    connection: BorrowedFd<'_>,
    request: &Request,
    descriptors: &[BorrowedFd<'_>],
) -> Result<(Reply, Vec<OwnedFd>), VerbError> {
    let _uncancellable = Uncancellable::new();
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).map_err(failure)?;
    send(connection, request, &[&[theirs.as_fd()], descriptors].concat()).map_err(failure)?;
    drop(theirs);
    loop {
        match receive::<Result<Reply, VerbError>>(ours.as_fd()) {
            Ok((reply, descriptors)) => return Ok((reply?, descriptors)),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(failure(errno)),
        }
    }
}

/// Sends a request and waits for the reply.
pub fn call(connection: BorrowedFd<'_>, request: &Request) -> Result<Reply, VerbError> {
    call_with(connection, request, &[]).map(|(reply, _)| reply)
}

/// Sends a request that gets no reply.
pub fn notify(connection: BorrowedFd<'_>, request: &Request) -> Result<(), VerbError> {
    let _uncancellable = Uncancellable::new();
    send(connection, request, &[]).map_err(failure)
}

/// Runs `action` with the address of the socket `name` in `directory`, however long that path is.
pub fn with_address<T>(
    directory: &Path,
    name: &str,
    action: impl FnOnce(&UnixAddr) -> nix::Result<T>,
) -> nix::Result<T> {
    if let Ok(address) = UnixAddr::new(&directory.join(name)) {
        return action(&address);
    }
    let handle = nix::fcntl::open(directory, OFlag::O_PATH | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty())?;
    action(&UnixAddr::new(format!("/proc/self/fd/{}/{name}", handle.as_raw_fd()).as_str())?)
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
        loop {
            match with_address(directory, SOCKET_NAME, |address| socket::connect(fd.as_raw_fd(), address)) {
                Err(Errno::EINTR) => {}
                result => break result.map_err(unreachable)?,
            }
        }
        call(fd.as_fd(), &Request::Hello { build: BUILD_ID.into(), kind, node: node.into() })?;
        Ok(Self(fd))
    }

    /// Sends a request and waits for the reply.
    pub fn call(&self, request: &Request) -> Result<Reply, VerbError> {
        call(self.0.as_fd(), request)
    }
}
