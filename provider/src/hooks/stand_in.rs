//! Netlink sockets that the library answers in the kernel's place.
//!
//! A stand-in is a `NETLINK_USERSOCK` socket, which may send to itself. So it binds, polls and receives like the
//! real one, and only the sending side needs a hook. gVisor lacks that family. There a Unix socket that is connected
//! to itself takes its place, and the hooks give it a netlink address.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};

use fabric::abi::rtnetlink;
use fabric::{VerbError, verb_error};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use crate::boundary;
use crate::edge::serve;
use crate::ground::descriptor::{Role, set_option};
use crate::preload::netdev;
use crate::preload::sockets::End;

const ADDRESS_SIZE: usize = size_of::<libc::sockaddr_nl>();

/// A Unix socket that receives what it sends, with the flags in the `type` of a call to `socket`.
pub fn looped_socket(kind: c_int) -> c_int {
    let make = || {
        let made = socket::socket(AddressFamily::Unix, SockType::Datagram, SockFlag::from_bits_truncate(kind), None)?;
        socket::bind(made.as_raw_fd(), &UnixAddr::new_unnamed())?;
        socket::connect(made.as_raw_fd(), &socket::getsockname::<UnixAddr>(made.as_raw_fd())?)?;
        Ok(made.into_raw_fd())
    };
    serve(|| make().map_err(|errno: Errno| VerbError::system("making a netlink socket", errno))).unwrap_or(-1)
}

/// Whether a stand-in is a [`looped_socket`].
pub fn is_looped(fd: c_int) -> bool {
    let (mut family, mut size) = (0, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the buffer has the size given.
    unsafe {
        libc::syscall(libc::SYS_getsockopt, fd, libc::SOL_SOCKET, libc::SO_DOMAIN, &raw mut family, &raw mut size)
    };
    family == libc::AF_UNIX
}

fn address_with(port: u32) -> libc::sockaddr_nl {
    // SAFETY: zeros are a valid address.
    let mut address: libc::sockaddr_nl = unsafe { std::mem::zeroed() };
    address.nl_family = libc::AF_NETLINK as libc::sa_family_t;
    address.nl_pid = port;
    address
}

/// The socket's own address. One that has none yet gets it now, as it would by sending.
fn own_address(fd: c_int) -> nix::Result<libc::sockaddr_nl> {
    // SAFETY: the descriptor is open, and both calls are given the address's size.
    unsafe {
        if is_looped(fd) {
            return Ok(address_with(nix::sys::stat::fstat(BorrowedFd::borrow_raw(fd))?.st_ino as u32));
        }
        let mut address = address_with(0);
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
    let (address, size) =
        if is_looped(fd) { (std::ptr::null(), 0) } else { (std::ptr::from_ref(address), ADDRESS_SIZE) };
    // SAFETY: the datagram and the address have the sizes given.
    let sent = unsafe { libc::syscall(libc::SYS_sendto, fd, data, length, libc::MSG_DONTWAIT, address, size) };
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

/// Corrects an address that a call has reported for a stand-in. Its peer must be the kernel: iproute2 ignores any other.
///
/// # Safety
/// `address` has `room` bytes, and `size` is where the call has reported their number.
#[cold]
pub unsafe fn show(fd: c_int, end: End, address: *mut libc::sockaddr, room: usize, size: *mut libc::socklen_t) {
    let shown = match end {
        End::Remote => Ok(address_with(0)),
        End::Local if is_looped(fd) => own_address(fd),
        End::Local => return,
    };
    let Ok(shown) = shown else { return };
    // SAFETY: the caller's promise.
    unsafe {
        address.cast::<u8>().copy_from((&raw const shown).cast(), room.min(ADDRESS_SIZE));
        size.write(ADDRESS_SIZE as libc::socklen_t);
    }
}
