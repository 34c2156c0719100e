//! Which ports of a node are bound to a wildcard.
//!
//! A socket can listen on one alias only, so one that wants all of a node's addresses gets the alias of a wildcard.
//! It leaves a link in the fabric's directory that sends the node's traffic for that port there. A link may outlive
//! its socket: a connection is then refused just the same, and the next `bind` of the port mends it.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr};

use fabric::loopback::{Entry, PORTS_NAME};

use super::endpoint::{Endpoint, option};
use crate::ground::descriptor::set_option;
use crate::ground::keeping_errno;
use crate::ground::path::{PathBuffer, read_link};

/// A port of one node, for one protocol and IP version.
#[derive(Clone, Copy)]
pub struct Port {
    node: &'static std::ffi::CStr,
    /// `SOCK_STREAM` or `SOCK_DGRAM`.
    kind: c_int,
    is_ipv6: bool,
    number: u16,
}

impl Port {
    /// The port that the socket `fd` would use at `ip`, on the node of `entry`.
    pub fn new(fd: c_int, entry: Entry<'static>, ip: IpAddr, number: u16) -> Self {
        Self { node: entry.node(), kind: option(fd, libc::SOL_SOCKET, libc::SO_TYPE), is_ipv6: ip.is_ipv6(), number }
    }

    fn link(self) -> Option<PathBuffer> {
        let Self { node, kind, is_ipv6, number } = self;
        let (node, version) = (node.to_str().ok()?, if is_ipv6 { 6 } else { 4 });
        let mut path = PathBuffer::in_fabric(b"/").ok()?;
        path.format(format_args!("{PORTS_NAME}/{node}-{kind}-{version}-{number}")).ok().map(|()| path)
    }

    /// The alias of the wildcard that last bound the port.
    #[inline(never)]
    pub fn wildcard(self) -> Option<Ipv4Addr> {
        let (link, mut target) = (self.link()?, [0; 16]);
        // SAFETY: the path is a C string.
        str::from_utf8(unsafe { read_link(link.as_ptr(), &mut target) }.ok()?).ok()?.parse().ok()
    }

    /// Sends the port's traffic to the alias of a wildcard or, with `None`, to that of each address.
    #[inline(never)]
    pub fn direct(self, wildcard: Option<Ipv4Addr>) {
        use std::io::Write;
        let Some(link) = self.link().filter(|_| self.wildcard() != wildcard) else { return };
        let mut target = [0; 16];
        // SAFETY: both paths are C strings; the longest address leaves a zero at the end of `target`.
        keeping_errno(|| unsafe {
            libc::syscall(libc::SYS_unlinkat, libc::AT_FDCWD, link.as_ptr(), 0);
            if wildcard.is_some_and(|alias| write!(&mut target[..], "{alias}").is_ok()) {
                libc::syscall(libc::SYS_symlinkat, target.as_ptr(), libc::AT_FDCWD, link.as_ptr());
            }
        });
    }

    /// Whether a socket has the port at `alias`, so that the socket `fd` could not share it.
    pub fn is_taken_at(self, alias: Ipv4Addr, fd: c_int) -> bool {
        let sharing = [libc::SO_REUSEADDR, libc::SO_REUSEPORT].map(|name| (name, option(fd, libc::SOL_SOCKET, name)));
        self.refuses(alias, &sharing)
    }

    /// Whether a socket has the port at `alias`.
    pub fn is_served_at(self, alias: Ipv4Addr) -> bool {
        // With this option, closed connections don't count.
        let sharing = [(libc::SO_REUSEADDR, c_int::from(self.kind == libc::SOCK_STREAM))];
        self.refuses(alias, &sharing)
    }

    /// Whether the port can't be bound at `alias` by a socket with these options.
    fn refuses(self, alias: Ipv4Addr, options: &[(c_int, c_int)]) -> bool {
        let address = Endpoint { ip: alias.into(), port: self.number, is_wide: false, scope: 0 }.raw();
        // SAFETY: the descriptor is this function's, and the address has the size given.
        keeping_errno(|| unsafe {
            let probe = libc::syscall(libc::SYS_socket, libc::AF_INET, self.kind | libc::SOCK_CLOEXEC, 0) as c_int;
            options.iter().for_each(|(name, value)| set_option(probe, libc::SOL_SOCKET, *name, *value));
            let is_refused = libc::syscall(libc::SYS_bind, probe, address.as_ptr(), address.size()) != 0;
            let is_taken = is_refused && nix::errno::Errno::last_raw() == libc::EADDRINUSE;
            libc::syscall(libc::SYS_close, probe);
            is_taken
        })
    }
}
