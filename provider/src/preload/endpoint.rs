//! IP socket addresses in C's form, and what the kernel knows about a socket.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fabric::abi::interface::is_link_local;
use libc::{sockaddr, sockaddr_in, sockaddr_in6, socklen_t};

use crate::ground::keeping_errno;

/// An address and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// IPv4 also where C has an IPv4-mapped address.
    pub ip: IpAddr,
    pub port: u16,
    /// Whether the C form is a `sockaddr_in6`.
    pub is_wide: bool,
    pub scope: u32,
}

/// An [`Endpoint`] in C's form.
#[repr(C)]
pub union RawEndpoint {
    narrow: sockaddr_in,
    wide: sockaddr_in6,
}

impl RawEndpoint {
    pub fn as_ptr(&self) -> *const sockaddr {
        std::ptr::from_ref(self).cast()
    }

    pub fn size(&self) -> socklen_t {
        // SAFETY: both forms start with the family.
        let is_wide = c_int::from(unsafe { self.narrow.sin_family }) == libc::AF_INET6;
        (if is_wide { size_of::<sockaddr_in6>() } else { size_of::<sockaddr_in>() }) as socklen_t
    }
}

impl Endpoint {
    /// An address in its own family's form. A link-local one has the scope of the interface `ifindex`.
    pub fn of_interface(ip: IpAddr, ifindex: u32) -> Self {
        Self { ip, port: 0, is_wide: ip.is_ipv6(), scope: if is_link_local(ip) { ifindex } else { 0 } }
    }

    /// The endpoint in a socket address of an IP family.
    ///
    /// # Safety
    /// `address` is null or has `size` bytes.
    pub unsafe fn read(address: *const sockaddr, size: socklen_t) -> Option<Self> {
        /// The kernel accepts RFC 2133's `sockaddr_in6`, which has no scope.
        const WITHOUT_SCOPE: usize = 24;
        let size = size as usize;
        if address.is_null() || size < size_of::<sockaddr_in>() {
            return None;
        }
        // SAFETY: the caller's promise, and any bytes are a valid address.
        unsafe {
            let mut raw: RawEndpoint = std::mem::zeroed();
            (&raw mut raw).cast::<u8>().copy_from(address.cast(), size.min(size_of::<RawEndpoint>()));
            let port = u16::from_be(raw.narrow.sin_port);
            match c_int::from(raw.narrow.sin_family) {
                libc::AF_INET => {
                    let ip = Ipv4Addr::from(raw.narrow.sin_addr.s_addr.to_ne_bytes()).into();
                    Some(Self { ip, port, is_wide: false, scope: 0 })
                }
                libc::AF_INET6 if size >= WITHOUT_SCOPE => {
                    let ip = Ipv6Addr::from(raw.wide.sin6_addr.s6_addr).to_canonical();
                    Some(Self { ip, port, is_wide: true, scope: raw.wide.sin6_scope_id })
                }
                _ => None,
            }
        }
    }

    pub fn raw(self) -> RawEndpoint {
        // SAFETY: zeros are a valid address.
        let mut raw: RawEndpoint = unsafe { std::mem::zeroed() };
        let port = self.port.to_be();
        match self.ip {
            IpAddr::V4(ip) if !self.is_wide => {
                let sin_addr = libc::in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
                raw.narrow = sockaddr_in { sin_family: libc::AF_INET as _, sin_port: port, sin_addr, sin_zero: [0; 8] };
            }
            ip => {
                raw.wide = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: port,
                    sin6_flowinfo: 0,
                    sin6_addr: libc::in6_addr { s6_addr: fabric::address::Gid::from_ip(ip).0 },
                    sin6_scope_id: self.scope,
                };
            }
        }
        raw
    }

    /// The same port at another address.
    pub fn at(self, ip: impl Into<IpAddr>) -> Self {
        Self { ip: ip.into(), scope: 0, ..self }
    }

    /// The address that the kernel has for this end of a socket.
    pub fn local(fd: c_int) -> Option<Self> {
        Self::ask(libc::SYS_getsockname, fd)
    }

    /// The address that the kernel has for the other end of a socket.
    pub fn remote(fd: c_int) -> Option<Self> {
        Self::ask(libc::SYS_getpeername, fd)
    }

    fn ask(call: i64, fd: c_int) -> Option<Self> {
        let (mut raw, mut size) = ([0u8; size_of::<RawEndpoint>()], size_of::<RawEndpoint>() as socklen_t);
        // SAFETY: the buffer has the size given, and no more of it is read.
        keeping_errno(|| unsafe {
            (libc::syscall(call, fd, raw.as_mut_ptr(), &raw mut size) == 0)
                .then(|| Self::read(raw.as_ptr().cast(), size))?
        })
    }
}

/// An integer option of a socket; zero if it has no such option.
pub fn option(fd: c_int, level: c_int, name: c_int) -> c_int {
    let (mut value, mut size) = (0, size_of::<c_int>() as socklen_t);
    // SAFETY: the buffer has the size given.
    keeping_errno(|| unsafe { libc::syscall(libc::SYS_getsockopt, fd, level, name, &raw mut value, &raw mut size) });
    value
}
