//! Messages and descriptors over Unix sockets.

mod caller;
mod incoming;
mod mailbox;

use std::fs::File;
use std::io::{IoSlice, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, ControlMessage, MsgFlags, UnixAddr};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::caller::{Connection, call, call_briefly, call_with, leave_word, notify, notify_from};
pub use self::incoming::{Incoming, ReturnAddress, receive_request};
pub use self::mailbox::{Claim, Mailbox};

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
    match socket::sendmsg::<()>(to.as_raw_fd(), &[IoSlice::new(&bytes)], control, flags, None) {
        // The user's processes together have more descriptors in flight than this one's `ulimit -n`.
        Err(Errno::ETOOMANYREFS) => Err(Errno::EMFILE),
        sent => sent.map(drop),
    }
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
    receive_with(from, |body| postcard::from_bytes(body).ok())
}

fn receive_with<T>(from: BorrowedFd<'_>, decode: impl FnOnce(&[u8]) -> Option<T>) -> nix::Result<(T, Vec<OwnedFd>)> {
    let mut buffer = [0; MAX_DIRECT];
    let (length, mut descriptors) = receive_bytes(from, &mut buffer)?;
    let message = match &buffer[..length] {
        [] => return Err(Errno::ECONNRESET),
        [DIRECT, body @ ..] => decode(body),
        [INDIRECT] => descriptors.pop().and_then(read_spill).and_then(|body| decode(&body)),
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
