//! Commands written to `/dev/infiniband/rdma_cm`: from the kernel's ABI to the connection manager and back.

mod answer;
mod event_thread;
mod path;
mod request;
mod sockaddr;

use std::os::fd::{AsRawFd, BorrowedFd};

use fabric::cm::{Action, Command, Response};
use fabric::control::{self, Reply, Request};
use fabric::{VerbError, expect_reply, require, verb_error};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

use crate::ground::descriptor::Role;
use crate::sys::{self, rdma_ucm_cmd_hdr};

/// A structure of the kernel's ABI.
///
/// # Safety
/// Every bit pattern is a value of the type.
unsafe trait Abi: Copy {}

macro_rules! abi {
    ($($name:ident)+) => {$(
        // SAFETY: it holds only integers and arrays of them.
        unsafe impl Abi for sys::$name {}
    )+};
}

abi! {
    rdma_ucm_cmd_hdr rdma_ucm_create_id rdma_ucm_destroy_id rdma_ucm_bind_ip rdma_ucm_bind rdma_ucm_resolve_ip
    rdma_ucm_resolve_addr rdma_ucm_resolve_route rdma_ucm_query rdma_ucm_connect rdma_ucm_listen rdma_ucm_accept
    rdma_ucm_reject rdma_ucm_disconnect rdma_ucm_init_qp_attr rdma_ucm_notify rdma_ucm_join_ip_mcast
    rdma_ucm_join_mcast rdma_ucm_get_event rdma_ucm_set_option rdma_ucm_migrate_id
}

/// Reads a structure. An older librdmacm leaves out the fields that were added since, and those read as zero.
fn read<T: Abi>(bytes: &[u8]) -> T {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    // SAFETY: the copy stays within both objects, and `Abi` makes the result a valid value.
    unsafe {
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(size_of::<T>()));
        value.assume_init()
    }
}

/// The bytes of a structure from `offset` on, up to `length` of them.
fn field(bytes: &[u8], offset: usize, length: usize) -> &[u8] {
    let rest = bytes.get(offset..).unwrap_or_default();
    &rest[..length.min(rest.len())]
}

/// Serves one `write`. A GET_EVENT with no event to get fails with EAGAIN instead of waiting, and nothing else does.
///
/// # Safety
/// The pointers in `bytes` are the caller's promise, as they are to the kernel.
pub unsafe fn write(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, VerbError> {
    let header: rdma_ucm_cmd_hdr = read(bytes);
    let body = bytes.get(size_of::<rdma_ucm_cmd_hdr>()..).filter(|body| body.len() >= header.in_.into());
    let body = body.ok_or_else(|| verb_error!(EINVAL, "the command is cut short at {} bytes", bytes.len()))?;
    // SAFETY: passed on from the caller.
    let request = unsafe { request::decode(header, &body[..header.in_.into()]) }?;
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
        // SAFETY: the caller promised room for `header.out` bytes there.
        unsafe { buffer.fill(&response) };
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

/// The supervisor's name for another event channel of this process.
fn identify(fd: i32) -> Result<control::FileId, VerbError> {
    require!(Role::of(fd) == Some(Role::RdmaCm), EINVAL, "descriptor {fd} is no event channel");
    // SAFETY: it was open a moment ago, and closing it during the call is the program's own race.
    let file = unsafe { BorrowedFd::borrow_raw(fd) };
    expect_reply!(control::call(file, &Request::Identify)?, Reply::File)
}
