//! Ordinary sockets on a node: the kernel sees loopback aliases where programs see the fabric's addresses.
//!
//! An IPv6 address has an IPv4 alias too, which an IPv6 socket reaches in its mapped form. Loopback itself and all
//! addresses outside the fabric's subnets stay the host's.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fabric::abi::interface::is_link_local;
use fabric::loopback::{Entry, Table};
use libc::{sockaddr, socklen_t};

use super::endpoint::{Endpoint, option};
use super::ports::Port;
use super::table::{self, Addresses};
use crate::ground::descriptor::{Tag, set_option, set_tag, tag};
use crate::ground::{fail, keeping_errno, setting};

const ANY_V4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_V6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// The endpoint that a program on a node has passed to a call.
///
/// # Safety
/// `address` is null or has `size` bytes.
#[inline]
pub unsafe fn given(address: *const sockaddr, size: socklen_t) -> Option<Endpoint> {
    // SAFETY: the caller's promise.
    setting::preloading().then(|| unsafe { Endpoint::read(address, size) })?
}

fn allow_aliases(fd: c_int, endpoint: Endpoint) {
    if endpoint.is_wide {
        set_option(fd, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, 0);
    }
}

/// Binds the socket to `wanted` through `bind`, which gets the endpoint for the kernel unless that is the same.
pub fn bind(fd: c_int, wanted: Endpoint, bind: impl FnOnce(Option<Endpoint>) -> c_int) -> c_int {
    let Addresses { all, own } = match table::addresses() {
        Ok(Some(addresses)) => addresses,
        Ok(None) => return bind(None),
        Err(errno) => return fail(errno),
    };
    match own.find(wanted.ip) {
        Some(entry) if entry.is_wildcard() => bind_wildcard(fd, wanted, own, entry, bind),
        None if all.covers(wanted.ip) => fail(libc::EADDRNOTAVAIL),
        entry => {
            let (Some(node), true) = (own.entries().next(), entry.is_some() || wanted.ip.is_loopback()) else {
                return bind(None);
            };
            let is_held = |port: Port| port.wildcard().is_some_and(|alias| port.is_taken_at(alias, fd));
            if wanted.port != 0 && is_held(Port::new(fd, node, wanted.ip, wanted.port)) {
                return fail(libc::EADDRINUSE);
            }
            let result = bind(entry.inspect(|_| allow_aliases(fd, wanted)).map(|entry| wanted.at(entry.alias())));
            if let Some(bound) = Endpoint::local(fd).filter(|_| result == 0) {
                let port = Port::new(fd, node, wanted.ip, bound.port);
                if !is_held(port) {
                    port.direct(None);
                }
            }
            result
        }
    }
}

fn bind_wildcard(
    fd: c_int,
    wanted: Endpoint,
    own: Table<'static>,
    entry: Entry<'static>,
    bind: impl FnOnce(Option<Endpoint>) -> c_int,
) -> c_int {
    let is_dual = wanted.ip.is_ipv6() && option(fd, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) == 0;
    // A port of the kernel's choice collides with nothing, and the real wildcard hears every alias. So such a
    // socket, which is often a client's, is left able to reach the world.
    if wanted.port == 0 && (wanted.ip.is_ipv4() || is_dual) {
        return bind(None);
    }
    let hears = |ip: IpAddr| is_dual || ip.is_ipv4() == wanted.ip.is_ipv4();
    let is_taken = |other: Entry<'static>| {
        let port = Port::new(fd, other, other.address(), wanted.port);
        let alias = if other.is_wildcard() { port.wildcard() } else { Some(other.alias()) };
        hears(other.address()) && alias.is_some_and(|alias| port.is_taken_at(alias, fd))
    };
    if wanted.port != 0 && own.entries().any(is_taken) {
        return fail(libc::EADDRINUSE);
    }
    let alias = own.find(ANY_V4).filter(|_| is_dual).unwrap_or(entry).alias();
    allow_aliases(fd, wanted);
    let result = bind(Some(wanted.at(alias)));
    if let Some(bound) = Endpoint::local(fd).filter(|_| result == 0) {
        for ip in [ANY_V4, ANY_V6].into_iter().filter(|ip| hears(*ip)) {
            Port::new(fd, entry, ip, bound.port).direct(Some(alias));
        }
    } else if wanted.ip.is_ipv6() {
        set_option(fd, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, c_int::from(!is_dual));
    }
    result
}

/// How the kernel reaches an endpoint of the fabric.
pub struct Route {
    pub destination: Endpoint,
    /// The alias to send from, if the socket has no address of its own.
    pub source: Option<Ipv4Addr>,
}

/// The route from the socket to `wanted`, or `None` if that is not the fabric's.
pub fn route(fd: c_int, wanted: Endpoint) -> Result<Option<Route>, c_int> {
    let is_self = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), ANY_V4, ANY_V6].contains(&wanted.ip);
    let addresses = if is_self { table::known() } else { table::addresses()? };
    let Some(Addresses { all, own }) = addresses else { return Ok(None) };
    let (alias, source) = if is_self {
        let port = own.entries().next().map(|node| Port::new(fd, node, wanted.ip, wanted.port));
        // Loopback is shared with the host, so a link that has outlived its socket would hide the host's server.
        let Some(alias) = port.and_then(|port| port.wildcard().filter(|alias| port.is_served_at(*alias))) else {
            return Ok(None);
        };
        (alias, None)
    } else {
        let in_scope = |entry: &Entry<'_>| is_link_local(wanted.ip) && entry.ifindex() == wanted.scope;
        let scoped = own.entries().filter(in_scope).find(|entry| entry.is_next_to(wanted.ip));
        let is_behind_router = || all.entries().any(|entry| entry.is_routed() && entry.is_next_to(wanted.ip));
        let reaches = |source: &Entry<'_>| source.is_next_to(wanted.ip) || source.is_routed() && is_behind_router();
        let source = scoped.or(own.facing(wanted.ip)).filter(reaches);
        let (target, source) = match (own.find(wanted.ip).or(all.find(wanted.ip)), source) {
            (Some(target), Some(source)) => (target, source),
            (None, Some(_)) => return Err(libc::EHOSTUNREACH),
            (_, None) if all.covers(wanted.ip) => return Err(libc::ENETUNREACH),
            (_, None) => return Ok(None),
        };
        let wildcard = Port::new(fd, target, wanted.ip, wanted.port).wildcard();
        if wildcard.is_some() && tag(fd).is_some() {
            // The wildcard's alias doesn't say which address was dialled.
            set_tag(fd, Tag::of_dialled(target.alias()));
        }
        (wildcard.unwrap_or(target.alias()), Some(source.alias()))
    };
    allow_aliases(fd, wanted);
    let source = source.filter(|_| Endpoint::local(fd).is_some_and(|local| local.ip.is_unspecified()));
    Ok(Some(Route { destination: wanted.at(alias), source }))
}

impl Route {
    /// Gives a socket that is about to connect its source address, unless it is bound already.
    pub fn bind_source(&self, fd: c_int) {
        let Some((source, local)) = self.source.zip(Endpoint::local(fd)) else { return };
        let is_stream = option(fd, libc::SOL_SOCKET, libc::SO_TYPE) == libc::SOCK_STREAM;
        // `connect` can reuse a port for different peers, which `bind` can't.
        set_option(fd, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, c_int::from(is_stream));
        let address = local.at(source).raw();
        // SAFETY: the address has the size given.
        keeping_errno(|| unsafe { libc::syscall(libc::SYS_bind, fd, address.as_ptr(), address.size()) });
    }
}

/// Which end of a socket an address belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Local,
    Remote,
}

/// What the program knows as the endpoint that the kernel reports for one end of the socket.
fn shown(fd: c_int, end: End, reported: Endpoint) -> Option<Endpoint> {
    let IpAddr::V4(alias) = reported.ip else { return None };
    let Addresses { all, own } = (alias.is_loopback() && alias != Ipv4Addr::LOCALHOST).then(table::known)??;
    let entry_of = |endpoint: Endpoint| if let IpAddr::V4(ip) = endpoint.ip { all.find_alias(ip) } else { None };
    let mut entry = all.find_alias(alias)?;
    if entry.is_wildcard() {
        let node = all.of_node(entry.node().to_bytes().iter().copied());
        let dialled = tag(fd).and_then(|tag| node.entries().find(|entry| Tag::of_dialled(entry.alias()) == tag));
        let other = if end == End::Local { Endpoint::remote(fd) } else { Endpoint::local(fd) };
        entry = match (dialled.filter(|_| end == End::Remote), other) {
            (Some(dialled), _) => dialled,
            (None, None) => return Some(reported.at(if reported.is_wide { ANY_V6 } else { ANY_V4 })),
            (None, Some(other)) if other.ip == Ipv4Addr::LOCALHOST => return Some(reported.at(Ipv4Addr::LOCALHOST)),
            // The peer has chosen its source for the subnet of the address that it dialled.
            (None, Some(other)) => node.facing(entry_of(other).unwrap_or(entry).address()).or(node.facing(ANY_V4))?,
        };
    }
    let ip = entry.address();
    let interface = own.entries().find(|ours| ours.ifindex() == entry.ifindex()).or(own.facing(ip));
    let scope = Endpoint::of_interface(ip, interface.map_or(0, Entry::ifindex)).scope;
    (reported.is_wide || ip.is_ipv4()).then_some(Endpoint { ip, scope, ..reported })
}

/// Replaces an alias that the kernel has written for the program.
///
/// # Safety
/// The kernel has filled `size` bytes at `address`.
#[inline]
pub unsafe fn show(fd: c_int, end: End, address: *mut sockaddr, size: socklen_t) {
    // SAFETY: the caller's promise; the new address has the form of the old one.
    unsafe {
        if let Some(shown) = given(address, size).and_then(|reported| shown(fd, end, reported)) {
            let raw = shown.raw();
            address.cast::<u8>().copy_from(raw.as_ptr().cast(), raw.size().min(size) as usize);
        }
    }
}
