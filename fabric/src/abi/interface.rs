//! A network interface, as Linux describes one.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::address::Gid;
use crate::topology::{InterfaceAddress, IpRoute};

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
    /// Besides those to the subnets of its addresses.
    pub routes: Vec<IpRoute>,
}

/// The length of every interface's transmit queue.
pub const QUEUE_LENGTH: u32 = 1000;

impl Interface {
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

pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
