//! Who the node is: the files in `/etc` and `/proc` that differ between hosts.

use std::ffi::c_int;
use std::fs::File;
use std::io::{Seek, Write};
use std::net::IpAddr;
use std::os::fd::IntoRawFd;

use fabric::VerbError;
use fabric::abi::interface::{Interface, is_link_local, netmask};
use fabric::topology::IpRoute;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::netdev;
use crate::edge::serve;
use crate::ground::path::PathBuffer;
use crate::ground::setting;

/// Opens the node's own version of a file, if it has one. The result is that of `open`.
#[inline]
pub fn open(path: &[u8], flags: c_int) -> Option<c_int> {
    if !setting::preloading() || flags & (libc::O_ACCMODE | libc::O_PATH | libc::O_DIRECTORY) != libc::O_RDONLY {
        return None;
    }
    match path {
        // UCX and NCCL take two processes with one boot id to share memory.
        b"/proc/sys/kernel/random/boot_id" => written(PathBuffer::in_node, b"/boot_id", flags),
        b"/proc/sys/kernel/hostname" | b"/etc/hostname" => written(PathBuffer::in_node, b"/hostname", flags),
        b"/etc/hosts" => written(PathBuffer::in_fabric, b"/hosts", flags),
        _ => match path.strip_prefix(b"/proc/net/").or(path.strip_prefix(b"/proc/self/net/"))? {
            b"dev" => generated(traffic, flags),
            b"route" => generated(routes, flags),
            b"if_inet6" => generated(ipv6_addresses, flags),
            _ => None,
        },
    }
}

/// Opens a file that the harness has written.
#[inline(never)]
fn written(place: fn(&[u8]) -> Result<PathBuffer, c_int>, name: &[u8], flags: c_int) -> Option<c_int> {
    let path = place(name).ok().filter(PathBuffer::exists)?;
    // SAFETY: the path is a C string.
    Some(unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags & !libc::O_CREAT) } as c_int)
}

#[inline(never)]
fn generated(content: fn(&[Interface]) -> String, flags: c_int) -> Option<c_int> {
    let interfaces = netdev::interfaces()?;
    let create = || {
        let close_on_exec = if flags & libc::O_CLOEXEC == 0 { MFdFlags::empty() } else { MFdFlags::MFD_CLOEXEC };
        let mut file = File::from(memfd_create(c"fakeverbs-proc", close_on_exec)?);
        file.write_all(content(&interfaces).as_bytes())?;
        file.rewind()?;
        Ok::<_, std::io::Error>(file.into_raw_fd())
    };
    Some(serve(|| create().map_err(|error| VerbError::system("making a file of /proc/net", error))).unwrap_or(-1))
}

/// Loopback carries the traffic, so the interfaces count none.
fn traffic(interfaces: &[Interface]) -> String {
    let heading = "Inter-|   Receive                                                |  Transmit\n face |bytes    \
        packets errs drop fifo frame compressed multicast|bytes    packets errs drop fifo colls carrier compressed\n";
    interfaces.iter().fold(heading.to_owned(), |text, it| format!("{text}{:>6}:{}\n", it.name, " 0".repeat(16)))
}

fn routes(interfaces: &[Interface]) -> String {
    let word = |ip| if let IpAddr::V4(ip) = ip { u32::from_ne_bytes(ip.octets()) } else { 0 };
    let mut text = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n".to_owned();
    for interface in interfaces.iter().filter(|interface| !interface.is_loopback()) {
        let direct = interface.ipv4_addresses().map(IpRoute::to_subnet);
        for route in interface.routes.iter().copied().chain(direct).filter(|route| route.to.address.is_ipv4()) {
            let (network, mask, via) = (word(route.to.address), word(netmask(route.to)), route.via.map_or(0, word));
            let (name, flags, metric) = (&interface.name, if via == 0 { 1 } else { 3 }, route.metric);
            text += &format!("{name}\t{network:08X}\t{via:08X}\t{flags:04X}\t0\t0\t{metric}\t{mask:08X}\t0\t0\t0\n");
        }
    }
    text
}

fn ipv6_addresses(interfaces: &[Interface]) -> String {
    let mut text = String::new();
    for Interface { name, index, addresses, .. } in interfaces {
        for assigned in addresses {
            let IpAddr::V6(ip) = assigned.address else { continue };
            let scope = 0x10 * u8::from(ip.is_loopback()) + 0x20 * u8::from(is_link_local(assigned.address));
            text +=
                &format!("{:032x} {index:02x} {:02x} {scope:02x} 80 {name:>8}\n", ip.to_bits(), assigned.prefix_len);
        }
    }
    text
}
