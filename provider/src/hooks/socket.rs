//! The socket calls.

use std::ffi::{c_int, c_void};

use libc::{iovec, msghdr, sockaddr, socklen_t};

use super::descriptor::Role;
use super::{serve, setting, stand_in};

/// The role of a descriptor that stands in for a netlink socket.
#[inline]
fn netlink_role(fd: c_int) -> Option<Role> {
    Role::of(fd).filter(|role| !role.is_device())
}

interpose! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        if (domain, protocol) != (libc::AF_NETLINK, libc::NETLINK_RDMA) {
            return next(domain, kind, protocol);
        }
        let _ = serve(|| { crate::driver::on_discovery(); Ok(()) });
        if !setting::in_fabric() {
            return next(domain, kind, protocol);
        }
        let fd = next(domain, kind, libc::NETLINK_USERSOCK);
        if fd >= 0 {
            Role::RdmaNetlink.assign(fd);
        }
        fd
    };
    fn send(fd: c_int, data: *mut c_void, length: usize, flags: c_int) -> isize = |next| match netlink_role(fd) {
        Some(role) => stand_in::send(role, fd, &[iovec { iov_base: data, iov_len: length }]),
        None => next(fd, data, length, flags),
    };
    fn sendto(fd: c_int, data: *mut c_void, length: usize, flags: c_int, to: *const sockaddr, size: socklen_t) -> isize =
        |next| match netlink_role(fd) {
            Some(role) => stand_in::send(role, fd, &[iovec { iov_base: data, iov_len: length }]),
            None => next(fd, data, length, flags, to, size),
        };
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |next| match netlink_role(fd) {
        Some(role) => stand_in::send(role, fd, std::slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen)),
        None => next(fd, message, flags),
    };
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |next| {
        let result = next(fd, message, flags);
        if result >= 0 && !(*message).msg_name.is_null() {
            stand_in::disguise_sender(fd, (*message).msg_name.cast(), (*message).msg_namelen as usize);
        }
        result
    };
}
