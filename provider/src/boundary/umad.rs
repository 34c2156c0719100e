//! `/dev/infiniband/umadN`. Its socket holds each arrived packet, and one byte for each longer message.

use std::ffi::{c_ulong, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

use fabric::control::{self, Reply, Request};
use fabric::mad::file::{Command, Ioctl, Response};
use fabric::{VerbError, expect_reply, require, verb_error};
use nix::sys::socket::{MsgFlags, recv};

fn ask(file: BorrowedFd<'_>, command: Command) -> Result<Response, VerbError> {
    expect_reply!(control::call(file, &Request::Mad(command))?, Reply::Mad)
}

/// Serves one `write`.
pub fn write(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, VerbError> {
    control::call_briefly(file, &Request::Mad(Command::Write(bytes.into()))).map(|_| bytes.len())
}

/// Serves a `read` when the socket's first message has `size` bytes. EAGAIN means that another thread took it.
pub fn read(file: BorrowedFd<'_>, size: usize, buffer: &mut [u8]) -> Result<usize, VerbError> {
    let take = |buffer: &mut [u8]| recv(file.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT);
    if size > 1 {
        require!(size <= buffer.len(), EINVAL, "{} bytes don't hold a header and a packet", buffer.len());
        return take(buffer).map_err(|errno| VerbError::system("reading a datagram", errno));
    }
    let (is_whole, bytes) = match ask(file, Command::Fetch(buffer.len()))? {
        Response::Message(bytes) => (true, bytes),
        Response::Start(bytes) => (false, bytes),
        other => return Err(verb_error!(EPROTO, "the supervisor answered out of turn: {other:?}")),
    };
    buffer[..bytes.len()].copy_from_slice(&bytes);
    require!(is_whole, ENOSPC, "the message is longer than the buffer");
    let _ = take(&mut [0]);
    Ok(bytes.len())
}

/// Serves one `ioctl`.
///
/// # Safety
/// `argument` is the caller's promise, as it is to the kernel.
pub unsafe fn ioctl(file: BorrowedFd<'_>, request: c_ulong, argument: *mut c_void) -> Result<(), VerbError> {
    let ioctl = Ioctl::of(request as u32).ok_or_else(|| verb_error!(ENOTTY, "{request:#x} is no request of umad"))?;
    let argument = match ioctl.argument_size() {
        0 => &mut [],
        _ if argument.is_null() => return Err(verb_error!(EFAULT, "the argument is a null pointer")),
        // SAFETY: the request's number says that the caller lends this many bytes.
        size => unsafe { std::slice::from_raw_parts_mut(argument.cast(), size) },
    };
    if let Response::Agent(id) = ask(file, ioctl.decode(argument)?)? {
        argument[..size_of_val(&id)].copy_from_slice(&id.to_ne_bytes());
    }
    Ok(())
}
