//! Netlink sockets that the library answers in the kernel's place.
//!
//! A stand-in is a `NETLINK_USERSOCK` socket, which may send to itself. So it binds, polls and receives like the
//! real one, and only the sending side needs a hook.

use std::ffi::c_int;

use fabric::abi::rtnetlink;
use fabric::{VerbError, verb_error};
use nix::errno::Errno;

use crate::boundary;
use crate::edge::serve;
use crate::ground::descriptor::{Role, set_option};
use crate::preload::netdev;

const ADDRESS_SIZE: usize = size_of::<libc::sockaddr_nl>();

/// The socket's own address. One that has none yet gets it now, as it would by sending.
fn own_address(fd: c_int) -> nix::Result<libc::sockaddr_nl> {
    // SAFETY: zeros are a valid address, and both calls are given its size.
    unsafe {
        let mut address: libc::sockaddr_nl = std::mem::zeroed();
        for _ in 0..2 {
            let mut size = ADDRESS_SIZE as libc::socklen_t;
            Errno::result(libc::syscall(libc::SYS_getsockname, fd, &raw mut address, &raw mut size))?;
            if address.nl_pid != 0 {
                break;
            }
            Errno::result(libc::syscall(libc::SYS_bind, fd, &raw const address, ADDRESS_SIZE))?;
        }
        Ok(address)
    }
}

fn deliver(fd: c_int, address: &libc::sockaddr_nl, datagram: &[u8]) -> Result<(), VerbError> {
    let (data, length) = (datagram.as_ptr(), datagram.len());
    // SAFETY: the datagram and the address have the sizes given.
    let sent = unsafe { libc::syscall(libc::SYS_sendto, fd, data, length, libc::MSG_DONTWAIT, address, ADDRESS_SIZE) };
    match Errno::result(sent) {
        Ok(_) => Ok(()),
        Err(Errno::EAGAIN) => Err(verb_error!(ENOBUFS, "the answer is larger than the netlink socket's buffer")),
        Err(errno) => Err(VerbError::system("answering on a netlink socket", errno)),
    }
}

/// Queues the answer to the datagram in `parts`, and returns what `sendmsg` would.
///
/// # Safety
/// Each part is readable.
#[cold]
pub unsafe fn send(role: Role, fd: c_int, parts: &[libc::iovec]) -> isize {
    let sent = serve(|| {
        let mut request = Vec::new();
        for part in parts.iter().filter(|part| part.iov_len > 0) {
            fabric::require!(!part.iov_base.is_null(), EFAULT, "the netlink request is a null pointer");
            // SAFETY: the caller's promise.
            request.extend_from_slice(unsafe { std::slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len) });
        }
        let address = own_address(fd).map_err(|errno| VerbError::system("binding a netlink socket", errno))?;
        let answers = match role {
            Role::RdmaNetlink => boundary::netlink::answer(&request, address.nl_pid)?,
            _ => rtnetlink::answer(&netdev::interfaces().unwrap_or_default(), &request, address.nl_pid),
        };
        // The kernel makes a dump as it is read, whereas all of this one must fit at once.
        for buffer in [libc::SO_RCVBUF, libc::SO_SNDBUF] {
            set_option(fd, libc::SOL_SOCKET, buffer, c_int::MAX / 2);
        }
        answers.iter().try_for_each(|datagram| deliver(fd, &address, datagram))?;
        Ok(request.len() as isize)
    });
    sent.unwrap_or(-1)
}

/// Makes a datagram that a stand-in has received come from the kernel; iproute2 ignores any other.
///
/// # Safety
/// `sender` points to `length` bytes that the kernel has filled.
#[inline]
pub unsafe fn disguise_sender(fd: c_int, sender: *mut libc::sockaddr, length: usize) {
    let sender = sender.cast::<libc::sockaddr_nl>();
    // SAFETY: the caller's promise.
    unsafe {
        if length >= ADDRESS_SIZE && c_int::from((*sender).nl_family) == libc::AF_NETLINK && Role::of(fd).is_some() {
            (*sender).nl_pid = 0;
        }
    }
}
