//! Commands written to `/dev/infiniband/rdma_cm`: from the kernel's ABI to the connection manager and back.

mod event_thread;

use std::os::fd::{AsRawFd, BorrowedFd};

use fabric::abi::ucma;
use fabric::cm::{Action, Command, Response};
use fabric::control::{self, Reply, Request};
use fabric::{VerbError, expect_reply, require, verb_error};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

use crate::ground::descriptor::Role;

/// This process, while it writes a command whose pointers it vouches for.
struct Writer;

impl ucma::Caller for Writer {
    fn is_privileged(&self) -> bool {
        nix::unistd::geteuid().is_root()
    }

    fn channel(&self, fd: i32) -> Result<control::FileId, VerbError> {
        require!(Role::of(fd) == Some(Role::RdmaCm), EINVAL, "descriptor {fd} is no event channel");
        // SAFETY: it was open a moment ago, and closing it during the call is the program's own race.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        expect_reply!(control::call(file, &Request::Identify)?, Reply::File)
    }

    fn memory(&self, address: u64, length: usize) -> Vec<u8> {
        // SAFETY: only `write` makes a `Writer`, and its caller promises that the command's pointers are valid.
        unsafe { std::slice::from_raw_parts(address as *const u8, length) }.to_vec()
    }
}

/// Serves one `write`. A GET_EVENT with no event to get fails with EAGAIN instead of waiting, and nothing else does.
///
/// # Safety
/// The pointers in `bytes` are the caller's promise, as they are to the kernel.
pub unsafe fn write(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, VerbError> {
    let request = ucma::decode(bytes, &Writer)?;
    if matches!(request.command, Command::GetEvent) {
        // libfabric asks in a tight loop, so an empty channel answers without the supervisor.
        let peeked = recv(file.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        require!(peeked != Err(Errno::EAGAIN), EAGAIN, "no event waits");
    }
    let response = ask(file, request.command)?;
    match response {
        Response::Event(None) => return Err(verb_error!(EAGAIN, "another thread took the event")),
        Response::Event(Some(_)) | Response::Released { take_byte: true, .. } => {
            let _ = recv(request.old_file.unwrap_or(file.as_raw_fd()), &mut [0], MsgFlags::MSG_DONTWAIT);
        }
        _ => {}
    }
    if matches!(response, Response::Event(_)) {
        event_thread::note_fetch(file);
    }
    if let Some(buffer) = request.buffer {
        let answer = buffer.encode(&response);
        // SAFETY: the caller promised room there, and the answer is cut to fit it.
        unsafe { (buffer.address as *mut u8).copy_from_nonoverlapping(answer.as_ptr(), answer.len()) };
    }
    Ok(bytes.len())
}

fn ask(file: BorrowedFd<'_>, command: Command) -> Result<Response, VerbError> {
    if let Command::On(id, Action::Destroy) = command
        && let Some(response) = event_thread::destroy_when_drained(file, id)
    {
        return Ok(response);
    }
    let is_destroy = matches!(command, Command::On(_, Action::Destroy) | Command::Leave { .. });
    match control::call(file, &Request::Cm(command)) {
        Ok(reply) => expect_reply!(reply, Reply::Cm),
        // The ids died with the supervisor. Saying so lets the program free its own side of them.
        Err(error) if is_destroy && error.errno == libc::EIO => {
            Ok(Response::Released { events_reported: 0, take_byte: false })
        }
        Err(error) => Err(error),
    }
}
