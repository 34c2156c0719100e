//! The calls that name the host.

use std::ffi::{c_char, c_int};
use std::net::IpAddr;

use super::interpose;
use crate::ground::{fail, fill, setting};
use crate::preload::{is_active, table};

/// # Safety
/// The arguments are those of a call to `gethostname`.
unsafe fn host_name(buffer: *mut c_char, room: usize) -> c_int {
    for (position, byte) in setting::NODE.bytes().chain([0]).take(room).enumerate() {
        // SAFETY: the caller's promise.
        unsafe { buffer.add(position).write(byte as c_char) };
    }
    if setting::NODE.bytes().count() < room { 0 } else { fail(libc::ENAMETOOLONG) }
}

interpose! {
    fn uname(system: *mut libc::utsname) -> c_int = |next| {
        let result = next(system);
        if result == 0 && is_active() {
            fill(&mut (*system).nodename, setting::NODE.bytes());
        }
        result
    };
    fn gethostname(buffer: *mut c_char, room: usize) -> c_int =
        |next| if is_active() { host_name(buffer, room) } else { next(buffer, room) };
    fn __gethostname_chk(buffer: *mut c_char, room: usize, size: usize) -> c_int =
        |next| if room <= size && is_active() { host_name(buffer, room) } else { next(buffer, room, size) };
    fn gethostid() -> i64 = |next| {
        let address = table::known().and_then(|known| known.own.entries().find(|entry| !entry.is_wildcard()));
        match address.map(|entry| entry.address()) {
            // glibc's own recipe, where /etc/hostid is missing.
            Some(IpAddr::V4(ip)) => i32::from_ne_bytes(ip.octets()).rotate_left(16).into(),
            _ => next(),
        }
    };
}
