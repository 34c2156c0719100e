//! The socket calls: netlink stand-ins in any fabric, and the fabric's IP addresses in preload isolation.

use std::ffi::{c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};
use nix::errno::Errno;

use super::{announce_discovery, interpose, stand_in};
use crate::ground::descriptor::Role;
use crate::ground::{fail, setting};
use crate::preload::endpoint::Endpoint;
use crate::preload::sockets::{self, End, Route, given};
use crate::preload::{self, netdev};

unsafe extern "C-unwind" {
    #[link_name = "sendmsg"]
    fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
}

/// The role of a descriptor that stands in for a netlink socket.
#[inline]
fn netlink_role(fd: c_int) -> Option<Role> {
    Role::of(fd).filter(|role| !role.is_device())
}

/// The role of a new socket.
fn role_for(domain: c_int, protocol: c_int) -> Option<Role> {
    match (domain, protocol) {
        (libc::AF_NETLINK, libc::NETLINK_RDMA) => {
            announce_discovery();
            setting::in_fabric().then_some(Role::RdmaNetlink)
        }
        (libc::AF_NETLINK, libc::NETLINK_ROUTE) => preload::is_active().then_some(Role::RouteNetlink),
        _ => None,
    }
}

/// Whether an address is that of the host's ibacm, which knows nothing of the fabric.
///
/// # Safety
/// `address` is null or has `size` bytes.
unsafe fn is_ibacm(address: *const sockaddr, size: socklen_t) -> bool {
    if address.is_null() || !setting::in_fabric() {
        return false;
    }
    // SAFETY: the caller's promise.
    let bytes =
        unsafe { std::slice::from_raw_parts(address.cast::<u8>(), size_of::<libc::sockaddr_un>().min(size as _)) };
    let path = bytes.strip_prefix(&(libc::AF_UNIX as libc::sa_family_t).to_ne_bytes());
    let path = path.and_then(|path| path.split(|byte| *byte == 0).next());
    path.is_some_and(|path| path.ends_with(b"/ibacm.sock") || path.ends_with(b"/ibacm-unix.sock"))
}

/// Runs `call` with the C form of `endpoint` or, without one, with the caller's own address.
fn passing<T>(
    endpoint: Option<Endpoint>,
    original: (*const sockaddr, socklen_t),
    call: impl FnOnce(*const sockaddr, socklen_t) -> T,
) -> T {
    match &endpoint.map(Endpoint::raw) {
        Some(raw) => call(raw.as_ptr(), raw.size()),
        None => call(original.0, original.1),
    }
}

/// Sends a message along a route of the fabric.
///
/// # Safety
/// `message` is valid for `sendmsg`.
unsafe fn send_routed(route: &Route, mut message: msghdr, send: impl FnOnce(&msghdr) -> isize) -> isize {
    #[repr(C)]
    struct Source(libc::cmsghdr, libc::in_pktinfo);
    let destination = route.destination.raw();
    (message.msg_name, message.msg_namelen) = (destination.as_ptr().cast_mut().cast(), destination.size());
    // SAFETY: zeros are a valid control message, and `CMSG_LEN` only calculates.
    let (mut control, length) =
        unsafe { (std::mem::zeroed::<Source>(), libc::CMSG_LEN(size_of::<libc::in_pktinfo>() as c_uint)) };
    if let Some(source) = route.source.filter(|_| message.msg_controllen == 0) {
        (control.0.cmsg_len, control.0.cmsg_level, control.0.cmsg_type) = (length as _, libc::SOL_IP, libc::IP_PKTINFO);
        control.1.ipi_spec_dst.s_addr = source.to_bits().to_be();
        (message.msg_control, message.msg_controllen) = ((&raw mut control).cast(), size_of::<Source>());
    }
    send(&message)
}

/// Makes the address that a call has reported the one that the program knows.
///
/// # Safety
/// `address` is null or has `room` bytes, and a call has just reported an address in it, and its length in `size`.
#[inline]
unsafe fn reported(fd: c_int, end: End, address: *mut sockaddr, room: socklen_t, size: *mut socklen_t) {
    if !address.is_null() && setting::in_fabric() {
        // SAFETY: the caller's promise.
        unsafe {
            match netlink_role(fd) {
                Some(_) => stand_in::show(fd, end, address, room as usize, size),
                None => sockets::show(fd, end, address, room.min(*size)),
            }
        }
    }
}

/// Runs a call that reports an address. `socket_of` gives the socket that it is about, from the call's result.
///
/// # Safety
/// `address` and `size` are arguments of the call.
#[inline]
unsafe fn reporting<T: Copy + PartialOrd + Default>(
    end: End,
    (address, size): (*mut sockaddr, *mut socklen_t),
    socket_of: impl FnOnce(T) -> c_int,
    call: impl FnOnce() -> T,
) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(room) = (!address.is_null() && !size.is_null() && setting::in_fabric()).then(|| *size) else {
            return call();
        };
        let result = call();
        if result >= T::default() {
            reported(socket_of(result), end, address, room, size);
        }
        result
    }
}

/// Whether an option must do nothing: a node's interfaces are not the host's, and stand-ins have no groups.
///
/// # Safety
/// The arguments are those of a call to `setsockopt`.
unsafe fn is_moot(fd: c_int, option: (c_int, c_int), value: *const c_void, size: socklen_t) -> bool {
    match option {
        (libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP | libc::NETLINK_DROP_MEMBERSHIP) => netlink_role(fd).is_some(),
        (libc::SOL_NETLINK, _) => netlink_role(fd).is_some() && stand_in::is_looped(fd),
        (libc::SOL_SOCKET, libc::SO_BINDTODEVICE) if setting::preloading() && !value.is_null() => {
            // SAFETY: the caller's promise.
            let name = unsafe { std::slice::from_raw_parts(value.cast::<u8>(), libc::IFNAMSIZ.min(size as usize)) };
            name.split(|byte| *byte == 0).next().is_some_and(netdev::is_emulated)
        }
        _ => false,
    }
}

interpose! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        let Some(role) = role_for(domain, protocol) else { return next(domain, kind, protocol) };
        let (errno, mut fd) = (Errno::last_raw(), next(domain, kind, libc::NETLINK_USERSOCK));
        if fd < 0 && Errno::last() == Errno::EPROTONOSUPPORT {
            Errno::set_raw(errno);
            fd = stand_in::looped_socket(kind);
        }
        if fd >= 0 {
            role.assign(fd);
        }
        fd
    };
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, size: socklen_t) -> c_int =
        |next| if is_moot(fd, (level, name), value, size) { 0 } else { next(fd, level, name, value, size) };
    fn bind(fd: c_int, address: *const sockaddr, size: socklen_t) -> c_int = |next| {
        if size as usize == size_of::<libc::sockaddr_nl>() && !address.is_null() && netlink_role(fd).is_some() {
            if stand_in::is_looped(fd) {
                return 0;
            }
            // Only a privileged process may listen to the groups of a stand-in's family.
            let mut alone = address.cast::<libc::sockaddr_nl>().read_unaligned();
            alone.nl_groups = 0;
            return next(fd, (&raw const alone).cast(), size);
        }
        let Some(wanted) = given(address, size) else { return next(fd, address, size) };
        sockets::bind(fd, wanted, |real| passing(real, (address, size), |address, size| next(fd, address, size)))
    };
    fn connect(fd: c_int, address: *const sockaddr, size: socklen_t) -> c_int = |next| {
        match given(address, size).map_or(Ok(None), |wanted| sockets::route(fd, wanted)) {
            Ok(None) if netlink_role(fd).is_some() && stand_in::is_looped(fd) => 0,
            Ok(None) if is_ibacm(address, size) => fail(libc::ENOENT),
            Ok(route) => {
                let destination = route.inspect(|route| route.bind_source(fd)).map(|route| route.destination);
                passing(destination, (address, size), |address, size| next(fd, address, size))
            }
            Err(errno) => fail(errno),
        }
    };
    fn accept(fd: c_int, address: *mut sockaddr, size: *mut socklen_t) -> c_int =
        |next| reporting(End::Remote, (address, size), |accepted| accepted, || next(fd, address, size));
    fn accept4(fd: c_int, address: *mut sockaddr, size: *mut socklen_t, flags: c_int) -> c_int =
        |next| reporting(End::Remote, (address, size), |accepted| accepted, || next(fd, address, size, flags));
    fn getsockname(fd: c_int, address: *mut sockaddr, size: *mut socklen_t) -> c_int =
        |next| reporting(End::Local, (address, size), |_| fd, || next(fd, address, size));
    fn getpeername(fd: c_int, address: *mut sockaddr, size: *mut socklen_t) -> c_int =
        |next| reporting(End::Remote, (address, size), |_| fd, || next(fd, address, size));

    fn send(fd: c_int, data: *mut c_void, length: usize, flags: c_int) -> isize = |next| match netlink_role(fd) {
        Some(role) => stand_in::send(role, fd, &[iovec { iov_base: data, iov_len: length }]),
        None => next(fd, data, length, flags),
    };
    fn sendto(
        fd: c_int, data: *mut c_void, length: usize, flags: c_int, address: *const sockaddr, size: socklen_t
    ) -> isize = |next| {
        let mut part = iovec { iov_base: data, iov_len: length };
        if let Some(role) = netlink_role(fd) {
            return stand_in::send(role, fd, &[part]);
        }
        let is_to_kernel = setting::in_fabric() && address.as_ref().is_some_and(|to| size >= 2 && c_int::from(to.sa_family) == libc::AF_NETLINK);
        if is_to_kernel
            && !data.is_null()
            && let Some(mut other) = crate::boundary::ethtool::hide_netlink_family(std::slice::from_raw_parts(data.cast(), length))
        {
            return next(fd, other.as_mut_ptr().cast(), length, flags, address, size);
        }
        match given(address, size).map_or(Ok(None), |wanted| sockets::route(fd, wanted)) {
            Ok(None) => next(fd, data, length, flags, address, size),
            Ok(Some(route)) => {
                // Only `sendmsg` can name a source. Its hook leaves an alias as it is.
                let message = msghdr { msg_iov: &raw mut part, msg_iovlen: 1, ..std::mem::zeroed() };
                send_routed(&route, message, |message| send_message(fd, message, flags))
            }
            Err(errno) => fail(errno),
        }
    };
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |next| {
        let Some(header) = message.as_ref().filter(|_| setting::in_fabric()) else {
            return next(fd, message, flags);
        };
        if let Some(role) = netlink_role(fd).filter(|_| !header.msg_iov.is_null()) {
            return stand_in::send(role, fd, std::slice::from_raw_parts(header.msg_iov, header.msg_iovlen));
        }
        match given(header.msg_name.cast(), header.msg_namelen).map_or(Ok(None), |wanted| sockets::route(fd, wanted)) {
            Ok(None) => next(fd, message, flags),
            Ok(Some(route)) => send_routed(&route, *header, |message| next(fd, message, flags)),
            Err(errno) => fail(errno),
        }
    };
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = |next| {
        let each = || (0..count.min(libc::UIO_MAXIOV as c_uint) as usize).map(|index| messages.add(index));
        let is_addressed = |it: *mut mmsghdr| given((*it).msg_hdr.msg_name.cast(), (*it).msg_hdr.msg_namelen).is_some();
        if !setting::in_fabric() || messages.is_null() || !(netlink_role(fd).is_some() || each().any(is_addressed)) {
            return next(fd, messages, count, flags);
        }
        let send = |it: &*mut mmsghdr| {
            let sent = c_uint::try_from(send_message(fd, &raw const (**it).msg_hdr, flags));
            sent.map(|length| (**it).msg_len = length).is_ok()
        };
        match each().take_while(send).count() {
            0 if count > 0 => -1,
            sent => sent as c_int,
        }
    };

    fn recvfrom(
        fd: c_int, data: *mut c_void, length: usize, flags: c_int, address: *mut sockaddr, size: *mut socklen_t
    ) -> isize = |next| reporting(End::Remote, (address, size), |_| fd, || next(fd, data, length, flags, address, size));
    fn __recvfrom_chk(
        fd: c_int, data: *mut c_void, length: usize, room: usize, flags: c_int, address: *mut sockaddr,
        size: *mut socklen_t
    ) -> isize = |next| {
        reporting(End::Remote, (address, size), |_| fd, || next(fd, data, length, room, flags, address, size))
    };
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |next| {
        if message.is_null() || !setting::in_fabric() {
            return next(fd, message, flags);
        }
        let name = ((*message).msg_name.cast(), &raw mut (*message).msg_namelen);
        reporting(End::Remote, name, |_| fd, || next(fd, message, flags))
    };
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut c_void) -> c_int = |next| {
        if messages.is_null() || !setting::in_fabric() {
            return next(fd, messages, count, flags, timeout);
        }
        let header = |index: usize| (*messages.add(index)).msg_hdr;
        let named = (0..count.min(libc::UIO_MAXIOV as c_uint) as usize).map(header).filter(|it| !it.msg_name.is_null());
        let room = named.map(|it| it.msg_namelen).min().unwrap_or(0);
        let received = next(fd, messages, count, flags, timeout);
        for it in (0..received.max(0) as usize).map(|index| &raw mut (*messages.add(index)).msg_hdr) {
            reported(fd, End::Remote, (*it).msg_name.cast(), room, &raw mut (*it).msg_namelen);
        }
        received
    };
}
