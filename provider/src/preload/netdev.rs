//! The node's network interfaces: those of its sysfs tree, with the addresses that the table of aliases gives them.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use fabric::address::Gid;
use fabric::topology::InterfaceAddress;

use super::table;
use crate::edge::serve;
use crate::ground::path::PathBuffer;

/// One interface.
pub struct Interface {
    pub name: String,
    pub index: u32,
    /// `IFF_*`.
    pub flags: c_int,
    pub mtu: u32,
    /// `ARPHRD_*`.
    pub hardware_type: u16,
    pub hardware_address: Vec<u8>,
    pub hardware_broadcast: Vec<u8>,
    pub addresses: Vec<InterfaceAddress>,
}

/// The length of every interface's transmit queue.
pub const QUEUE_LENGTH: u32 = 1000;

/// The interfaces by their index, or `None` if the host's apply.
pub fn interfaces() -> Option<Vec<Interface>> {
    let own = super::is_active().then(table::known)??.own;
    let read = || {
        let directories = std::fs::read_dir("/sys/class/net").ok()?.flatten();
        let mut interfaces: Vec<_> = directories.filter_map(|entry| Interface::read(&entry.path())).collect();
        interfaces.sort_by_key(|interface| interface.index);
        for interface in &mut interfaces {
            let assigned = own.entries().filter(|entry| entry.ifindex() == interface.index);
            interface.addresses.extend(assigned.map(|entry| entry.assigned()));
        }
        Some(interfaces)
    };
    serve(|| Ok(read())).ok()?
}

/// Whether the node has an interface of this name that is not the host's too.
pub fn is_emulated(name: &[u8]) -> bool {
    let path = PathBuffer::in_node(b"/sys/class/net/");
    !matches!(name, b"" | b"lo") && path.is_ok_and(|mut path| path.push(name).is_ok() && path.exists())
}

impl Interface {
    fn read(directory: &Path) -> Option<Self> {
        let text = |name| std::fs::read_to_string(directory.join(name)).ok().map(|text| text.trim().to_owned());
        let octets = |name| -> Option<_> { text(name)?.split(':').map(|it| u8::from_str_radix(it, 16).ok()).collect() };
        let configured = c_int::from_str_radix(text("flags")?.strip_prefix("0x")?, 16).ok()?;
        let operational = if text("carrier")? == "1" { libc::IFF_RUNNING | libc::IFF_LOWER_UP } else { 0 };
        let loopback = [(Ipv4Addr::LOCALHOST.into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)];
        let loopback = loopback.map(|(address, prefix_len)| InterfaceAddress { address, prefix_len });
        Some(Self {
            name: directory.file_name()?.to_str()?.to_owned(),
            index: text("ifindex")?.parse().ok()?,
            flags: configured | operational,
            mtu: text("mtu")?.parse().ok()?,
            hardware_type: text("type")?.parse().ok()?,
            hardware_address: octets("address")?,
            hardware_broadcast: octets("broadcast")?,
            addresses: if configured & libc::IFF_LOOPBACK == 0 { Vec::new() } else { loopback.into() },
        })
    }

    pub fn is_loopback(&self) -> bool {
        self.flags & libc::IFF_LOOPBACK != 0
    }

    pub fn ipv4_addresses(&self) -> impl Iterator<Item = InterfaceAddress> {
        self.addresses.iter().copied().filter(|assigned| assigned.address.is_ipv4())
    }

    /// The broadcast address of one of the interface's subnets, if it has one.
    pub fn broadcast(&self, assigned: InterfaceAddress) -> Option<IpAddr> {
        (assigned.address.is_ipv4() && !self.is_loopback()).then(|| combine(assigned, |address, mask| address | !mask))
    }
}

/// Combines the bits of an address with those of its subnet's mask.
fn combine(assigned: InterfaceAddress, operation: fn(u128, u128) -> u128) -> IpAddr {
    let width = if assigned.address.is_ipv4() { 32 } else { 128 };
    let mask = u128::MAX.unbounded_shl(width - u32::from(assigned.prefix_len));
    let bits = operation(u128::from_be_bytes(Gid::from_ip(assigned.address).0), mask);
    if assigned.address.is_ipv4() { Ipv4Addr::from_bits(bits as u32).into() } else { Ipv6Addr::from_bits(bits).into() }
}

pub fn netmask(assigned: InterfaceAddress) -> IpAddr {
    combine(assigned, |_, mask| mask)
}

/// The first address of the subnet.
pub fn network(assigned: InterfaceAddress) -> IpAddr {
    combine(assigned, |address, mask| address & mask)
}
