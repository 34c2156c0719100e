//! The files in `/dev/infiniband`: opening one, and the commands sent to it.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

use fabric::control::{self, FileKind, Request};
use fabric::{VerbError, cm, verb_error};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};

use super::{interpose, stand_in};
use crate::edge::serve;
use crate::ground::descriptor::Role;
use crate::ground::{credentials, fail, setting};
use crate::preload::ifreq;
use crate::{boundary, membership, sys};

const RDMA_IOCTL_TYPE: c_ulong = 0x1b;

unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
    fn pthread_testcancel();
    fn usleep(microseconds: u32) -> c_int;
}

/// The device file that has this name in `/dev/infiniband`.
pub fn named(name: &[u8]) -> Option<FileKind> {
    let numbered = |prefix: &str| str::from_utf8(name.strip_prefix(prefix.as_bytes())?).ok()?.parse().ok();
    let management = || numbered("umad").map(FileKind::Umad).or_else(|| numbered("issm").map(FileKind::Issm));
    numbered("uverbs").map(FileKind::Uverbs).or_else(management).or((name == b"rdma_cm").then_some(FileKind::RdmaCm))
}

/// Opens a device file with the flags of `open`.
pub fn open(kind: FileKind, flags: c_int) -> c_int {
    let errno = Errno::last_raw();
    loop {
        match try_open(kind, flags) {
            // Another subnet manager has the port. A signal ends the wait, as it does on Linux.
            Err(libc::EAGAIN) if matches!(kind, FileKind::Issm(_)) && flags & libc::O_NONBLOCK == 0 => {
                // SAFETY: the call takes no pointer.
                if unsafe { usleep(10_000) } != 0 {
                    return -1;
                }
                Errno::set_raw(errno);
            }
            opened => return opened.unwrap_or(-1),
        }
    }
}

fn try_open(kind: FileKind, flags: c_int) -> Result<c_int, c_int> {
    serve(|| {
        let node = membership::current().ok_or_else(|| verb_error!(ENODEV, "the process has left its fabric"))?;
        let file = node.open(kind)?.0;
        let refused = |errno| VerbError::system("setting a device file's flags", errno);
        if flags & libc::O_CLOEXEC == 0 {
            fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty())).map_err(refused)?;
        }
        if flags & libc::O_NONBLOCK != 0 {
            fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(refused)?;
        }
        let fd = file.into_raw_fd();
        let role = match kind {
            FileKind::RdmaCm => Role::RdmaCm,
            FileKind::Umad(_) | FileKind::Issm(_) => Role::Umad,
            _ => Role::Uverbs,
        };
        role.assign(fd);
        credentials::mark(fd);
        Ok(fd)
    })
}

/// Serves a `write` to a descriptor that has a role.
///
/// # Safety
/// The arguments are those of a call to `write`.
#[cold]
unsafe fn command(role: Role, fd: c_int, buffer: *const c_void, length: usize) -> isize {
    if !role.is_device() {
        // SAFETY: the caller's promise.
        return unsafe { stand_in::send(role, fd, &[libc::iovec { iov_base: buffer.cast_mut(), iov_len: length }]) };
    }
    if buffer.is_null() {
        return fail(libc::EFAULT);
    }
    let errno = Errno::last_raw();
    // SAFETY: the descriptor is open, and the buffer and the pointers in it are the caller's promise.
    unsafe {
        pthread_testcancel();
        let (file, command) = (BorrowedFd::borrow_raw(fd), std::slice::from_raw_parts(buffer.cast(), length));
        // Linux has the same rule for a `write` to a uverbs file, but there libibverbs sends its commands by `ioctl`.
        if role == Role::RdmaCm && !credentials::are_those_of(fd) {
            let _ = serve(|| control::call(file, &Request::Cm(cm::Command::Foreign)));
            return fail(libc::EACCES);
        }
        let handler = match role {
            Role::Uverbs => boundary::uverbs::write,
            Role::Umad => boundary::umad::write,
            _ => boundary::rdma_cm::write,
        };
        loop {
            match serve(|| handler(file, command)) {
                Ok(written) => return written as isize,
                Err(libc::EAGAIN) if role == Role::RdmaCm => {}
                Err(_) => return -1,
            }
            // GET_EVENT found none. Like the kernel's wait, this one honours O_NONBLOCK, SA_RESTART and cancellation.
            let mut byte = 0u8;
            if recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) < 0 && Errno::last() != Errno::ECONNRESET {
                return -1;
            }
            if Role::of(fd) != Some(role) {
                return fail(libc::EBADF);
            }
            Errno::set_raw(errno);
        }
    }
}

/// # Safety
/// The arguments are those of a call to `read` on a `umad` file.
#[cold]
unsafe fn read_datagram(fd: c_int, buffer: *mut c_void, length: usize) -> isize {
    if buffer.is_null() {
        return fail(libc::EFAULT);
    }
    // SAFETY: the descriptor is open, and the buffer is the caller's promise.
    unsafe {
        loop {
            let size = recv(fd, buffer, 0, libc::MSG_PEEK | libc::MSG_TRUNC);
            if size < 0 {
                return -1;
            }
            let (file, buffer) = (BorrowedFd::borrow_raw(fd), std::slice::from_raw_parts_mut(buffer.cast(), length));
            match serve(|| boundary::umad::read(file, size as usize, buffer)) {
                Err(libc::EAGAIN) => {}
                result => return result.map_or(-1, |length| length as isize),
            }
        }
    }
}

/// Reads through `read`, and turns the end of a context's event file into the event that reports a dead device.
///
/// # Safety
/// The arguments are those of a call to `read`.
#[inline]
unsafe fn reading(fd: c_int, buffer: *mut c_void, length: usize, read: impl FnOnce() -> isize) -> isize {
    match Role::of(fd) {
        // SAFETY: the caller's promise.
        Some(Role::Umad) => return unsafe { read_datagram(fd, buffer, length) },
        // The other device files have no `read`, whereas their sockets would wait for ever.
        Some(role) if role.is_device() => return fail(libc::EINVAL),
        _ => {}
    }
    let result = read();
    if result != 0 || length != size_of::<sys::ib_uverbs_async_event_desc>() || buffer.is_null() {
        return result;
    }
    // SAFETY: the caller's promise.
    match boundary::uverbs::async_end_of_file(fd, unsafe { std::slice::from_raw_parts_mut(buffer.cast(), length) }) {
        Some(Ok(length)) => length as isize,
        Some(Err(error)) => fail(error.errno),
        None => 0,
    }
}

interpose! {
    fn write(fd: c_int, buffer: *const c_void, length: usize) -> isize = |next| match Role::of(fd) {
        Some(role) => command(role, fd, buffer, length),
        None => next(fd, buffer, length),
    };
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize =
        |next| reading(fd, buffer, length, || next(fd, buffer, length));
    fn __read_chk(fd: c_int, buffer: *mut c_void, length: usize, room: usize) -> isize =
        |next| reading(fd, buffer, length, || next(fd, buffer, length, room));
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |next| {
        if request == libc::SIOCETHTOOL
            && setting::in_fabric()
            && let Ok(Some(result)) = serve(|| Ok(boundary::ethtool::ioctl(argument)))
        {
            return result.map_or_else(fail, |()| 0);
        }
        let is_rdma = (request >> 8) & 0xff == RDMA_IOCTL_TYPE && setting::in_fabric();
        let handler = match is_rdma.then(|| Role::ask_kernel(fd)).flatten() {
            Some(Role::Uverbs) => boundary::uverbs::ioctl,
            Some(Role::Umad) => boundary::umad::ioctl,
            _ => return ifreq::answer(fd, request, argument).unwrap_or_else(|| next(fd, request, argument)),
        };
        serve(|| handler(BorrowedFd::borrow_raw(fd), request, argument)).map_or(-1, |()| 0)
    };
}
