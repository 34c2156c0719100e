//! Resolves the nodes' names. glibc reads `/etc/hosts` past the hooks, so it is asked about numbers instead.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;

use fabric::address::Gid;
use fabric::loopback::Entry;
use libc::{addrinfo, hostent, sockaddr, socklen_t};

use super::interpose;
use crate::ground::{bytes, copy_out};
use crate::preload::endpoint::Endpoint;
use crate::preload::{self, table};

const HOST_NOT_FOUND: c_int = 1;

unsafe extern "C" {
    fn __h_errno_location() -> *mut c_int;
    #[link_name = "gethostbyname"]
    fn host_by_name(name: *const c_char) -> *mut hostent;
    #[link_name = "gethostbyname_r"]
    fn host_by_name_r(
        name: *const c_char,
        host: *mut hostent,
        buffer: *mut c_char,
        room: usize,
        result: *mut *mut hostent,
        error: *mut c_int,
    ) -> c_int;
}

/// The address that a node's name stands for.
fn named(name: &[u8]) -> Option<Entry<'static>> {
    let name = name.strip_suffix(b".").unwrap_or(name);
    let mut entries = table::known()?.all.entries();
    entries.find(|entry| !entry.is_wildcard() && entry.node().to_bytes().eq_ignore_ascii_case(name))
}

/// What a reverse lookup finds.
enum Reverse {
    /// The address is not the fabric's.
    Elsewhere,
    Name(&'static CStr),
    /// Only management addresses have names, and no name server is to be asked about the rest.
    Nameless,
}

fn reverse(ip: Option<IpAddr>) -> Reverse {
    let Some((all, ip)) = table::known().map(|known| known.all).zip(ip).filter(|(all, ip)| all.covers(*ip)) else {
        return Reverse::Elsewhere;
    };
    let entry = all.find(ip).filter(|entry| named(entry.node().to_bytes()) == Some(*entry));
    entry.map_or(Reverse::Nameless, |entry| Reverse::Name(entry.node()))
}

/// # Safety
/// The arguments are those of a call to `gethostbyaddr`.
unsafe fn reverse_bare(address: *const c_void, size: socklen_t, family: c_int) -> Reverse {
    // SAFETY: the caller's promise.
    reverse(unsafe {
        match (family, size) {
            (libc::AF_INET, 4) => address.cast::<[u8; 4]>().as_ref().map(|octets| IpAddr::from(*octets)),
            (libc::AF_INET6, 16) => address.cast::<[u8; 16]>().as_ref().map(|octets| Gid(*octets).to_ip()),
            _ => None,
        }
    })
}

fn text(value: impl std::fmt::Display) -> CString {
    CString::new(value.to_string()).unwrap_or_default()
}

/// Runs `look_up` with a node's address in place of its name, and puts the name into the entry that it finds.
///
/// # Safety
/// `name` is null or a C string, and `found` gives null or the entry that `look_up` has filled.
unsafe fn forward<T: Copy>(
    name: *const c_char,
    look_up: impl FnOnce(*const c_char) -> T,
    found: impl FnOnce(T) -> *mut hostent,
) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(entry) = named(bytes(name)) else { return look_up(name) };
        let result = look_up(text(entry.address()).as_ptr());
        if let Some(host) = found(result).as_mut() {
            host.h_name = entry.node().as_ptr().cast_mut();
        }
        result
    }
}

/// A numeric form of `name` that glibc resolves as the node would, if it is a name or an address of the fabric.
fn numeric(name: &[u8]) -> Option<CString> {
    if let Some(entry) = named(name) {
        return Some(text(entry.address()));
    }
    let all = table::known()?.all;
    let name = str::from_utf8(name).ok()?;
    let (address, zone) = name.split_once('%').map_or((name, None), |(address, zone)| (address, Some(zone)));
    let ip = address.parse().ok().filter(|ip| all.covers(*ip))?;
    // SAFETY: the name is a C string.
    match zone.map(|zone| unsafe { libc::if_nametoindex(text(zone).as_ptr()) }) {
        None | Some(0) => Some(text(name)),
        Some(index) => Some(text(format_args!("{ip}%{index}"))),
    }
}

interpose! {
    fn getaddrinfo(
        name: *const c_char, service: *const c_char, hints: *const addrinfo, result: *mut *mut addrinfo
    ) -> c_int = |next| {
        let number = numeric(bytes(name));
        let mut wishes = hints.as_ref().copied().unwrap_or(addrinfo { ai_flags: libc::AI_V4MAPPED, ..std::mem::zeroed() });
        let node = named(bytes(name));
        let is_refused = node.is_some() && wishes.ai_flags & libc::AI_NUMERICHOST != 0;
        if is_refused || (number.is_none() && !(name.is_null() && preload::is_active())) {
            return next(name, service, hints, result);
        }
        // glibc would judge by the host's interfaces, whereas a node always has both kinds of address.
        wishes.ai_flags &= !libc::AI_ADDRCONFIG;
        let status = next(number.as_deref().map_or(name, CStr::as_ptr), service, &wishes, result);
        if let Some(node) = node.filter(|_| status == 0 && !(**result).ai_canonname.is_null()) {
            libc::free(std::mem::replace(&mut (**result).ai_canonname, libc::strdup(node.node().as_ptr())).cast());
        }
        status
    };
    fn getnameinfo(
        address: *const sockaddr, size: socklen_t, host: *mut c_char, host_room: socklen_t, service: *mut c_char,
        service_room: socklen_t, flags: c_int
    ) -> c_int = |next| {
        let wants_name = !host.is_null() && host_room > 0 && flags & libc::NI_NUMERICHOST == 0;
        match reverse(Endpoint::read(address, size).filter(|_| wants_name).map(|endpoint| endpoint.ip)) {
            Reverse::Elsewhere => next(address, size, host, host_room, service, service_room, flags),
            Reverse::Nameless if flags & libc::NI_NAMEREQD != 0 => libc::EAI_NONAME,
            Reverse::Nameless => next(address, size, host, host_room, service, service_room, flags | libc::NI_NUMERICHOST),
            Reverse::Name(name) if copy_out(name.to_bytes(), host, host_room as usize, libc::ERANGE).is_null() => {
                libc::EAI_OVERFLOW
            }
            Reverse::Name(_) if service.is_null() || service_room == 0 => 0,
            Reverse::Name(_) => {
                next(address, size, std::ptr::null_mut(), 0, service, service_room, flags & !libc::NI_NAMEREQD)
            }
        }
    };
    fn gethostbyname(name: *const c_char) -> *mut hostent = |next| forward(name, |name| next(name), |host| host);
    fn gethostbyname2(name: *const c_char, family: c_int) -> *mut hostent =
        |next| forward(name, |name| next(name, family), |host| host);
    fn gethostbyname_r(
        name: *const c_char, host: *mut hostent, buffer: *mut c_char, room: usize, result: *mut *mut hostent,
        error: *mut c_int
    ) -> c_int = |next| forward(name, |name| next(name, host, buffer, room, result, error), |_| *result);
    fn gethostbyname2_r(
        name: *const c_char, family: c_int, host: *mut hostent, buffer: *mut c_char, room: usize,
        result: *mut *mut hostent, error: *mut c_int
    ) -> c_int = |next| forward(name, |name| next(name, family, host, buffer, room, result, error), |_| *result);
    fn gethostbyaddr(address: *const c_void, size: socklen_t, family: c_int) -> *mut hostent =
        |next| match reverse_bare(address, size, family) {
            Reverse::Elsewhere => next(address, size, family),
            Reverse::Name(name) => host_by_name(name.as_ptr()),
            Reverse::Nameless => {
                *__h_errno_location() = HOST_NOT_FOUND;
                std::ptr::null_mut()
            }
        };
    fn gethostbyaddr_r(
        address: *const c_void, size: socklen_t, family: c_int, host: *mut hostent, buffer: *mut c_char, room: usize,
        result: *mut *mut hostent, error: *mut c_int
    ) -> c_int = |next| match reverse_bare(address, size, family) {
        Reverse::Elsewhere => next(address, size, family, host, buffer, room, result, error),
        Reverse::Name(name) => host_by_name_r(name.as_ptr(), host, buffer, room, result, error),
        Reverse::Nameless => {
            (*result, *error, *__h_errno_location()) = (std::ptr::null_mut(), HOST_NOT_FOUND, HOST_NOT_FOUND);
            0
        }
    };
}
