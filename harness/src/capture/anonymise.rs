//! Replaces what identifies a host. Equal values stay equal, addresses stay in or out of each other's subnets, and an
//! identifier that was made from a MAC is made from its replacement.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fabric::address::{Gid, Guid};
use fabric::topology::{InterfaceAddress, eui64, is_link_local};

use super::host::{Host, Netdev, Port};

/// The bit of an EUI-64 that IPv6 inverts.
const LOCAL_BIT: u64 = 2 << 56;

#[derive(Default)]
struct Replacements {
    macs: HashMap<[u8; 6], [u8; 6]>,
    /// GUIDs, and the low halves of link-local addresses and GIDs.
    identifiers: HashMap<u64, u64>,
    subnet_prefixes: HashMap<u64, u64>,
    addresses: HashMap<IpAddr, IpAddr>,
    subnets: Vec<Subnet>,
    /// How much of 10.0.0.0/8 the subnets have taken.
    ipv4_used: u32,
    names: HashMap<String, String>,
}

struct Subnet {
    original: InterfaceAddress,
    base: InterfaceAddress,
    hosts: u32,
}

pub fn host(host: &mut Host) {
    let mut new = Replacements::default();
    host.name = None;
    host.notes.iter_mut().for_each(hide_identifiers);
    host.notes.push("the host's name, node descriptions, GUIDs, MACs, addresses and routes are replaced".to_owned());

    // MACs come first, as other identifiers follow from them; and wide subnets before those inside them.
    let netdevs = || host.devices.iter().flat_map(|device| &device.ports).flat_map(Port::netdevs);
    netdevs().filter_map(|netdev| netdev.mac).for_each(|mac| _ = new.mac(mac));
    let mut addresses: Vec<_> = netdevs().flat_map(|netdev| netdev.addresses.clone()).collect();
    addresses.sort_by_key(|entry| entry.prefix_len);
    addresses.into_iter().for_each(|entry| _ = new.interface_address(entry));

    for device in &mut host.devices {
        device.node_desc = None;
        device.notes.iter_mut().for_each(hide_identifiers);
        new.name(&mut device.name, "rdma");
        for guid in [&mut device.node_guid, &mut device.sys_image_guid].into_iter().flatten() {
            *guid = Guid(new.identifier(guid.0));
        }
        let has_ip_gids: Vec<_> = device.ports.iter().map(|port| device.has_ip_gids(port)).collect();
        for (port, has_ip_gids) in device.ports.iter_mut().zip(has_ip_gids) {
            port.notes.iter_mut().for_each(hide_identifiers);
            for slot in &mut port.gids {
                slot.gid = if has_ip_gids { Gid::from_ip(new.address(slot.gid.to_ip())) } else { new.gid(slot.gid) };
            }
            port.gids.iter_mut().flat_map(|slot| &mut slot.netdev).for_each(|name| new.name(name, "net"));
            port.netdevs_mut().for_each(|netdev| new.netdev(netdev));
        }
    }
}

/// udev can put a MAC or a GUID in a name, as in `enx0002c9f9bfa0`.
fn has_identifier(name: &str) -> bool {
    name.split(|c: char| !c.is_ascii_hexdigit()).any(|run| run.len() >= 12)
}

/// A note may quote such a name, or a damaged GUID or GID.
fn hide_identifiers(note: &mut String) {
    let is_telling = |word: &str| has_identifier(word) || word.trim_end_matches(':').contains(':');
    *note = note.split(' ').map(|word| if is_telling(word) { "(hidden)" } else { word }).collect::<Vec<_>>().join(" ");
}

impl Replacements {
    fn netdev(&mut self, netdev: &mut Netdev) {
        std::iter::once(&mut netdev.name).chain(&mut netdev.bond_links).for_each(|name| self.name(name, "net"));
        netdev.mac = netdev.mac.map(|mac| self.mac(mac));
        netdev.addresses.iter_mut().for_each(|entry| *entry = self.interface_address(*entry));
        for route in &mut netdev.routes {
            route.via = route.via.map(|via| self.address(via));
            if route.to.prefix_len != 0 {
                route.to = self.interface_address(route.to).subnet();
            }
        }
    }

    fn name(&mut self, name: &mut String, prefix: &str) {
        if has_identifier(name) {
            let fresh = format!("{prefix}_{}", self.names.len());
            *name = self.names.entry(name.clone()).or_insert(fresh).clone();
        }
    }

    fn mac(&mut self, mac: [u8; 6]) -> [u8; 6] {
        let [a, b, c, d] = (self.macs.len() as u32 + 1).to_be_bytes();
        let new = *self.macs.entry(mac).or_insert([2, 0, a, b, c, d]);
        for bit in [0, LOCAL_BIT] {
            self.identifiers.insert(eui64(mac) ^ bit, eui64(new) ^ bit);
        }
        new
    }

    /// Zero identifies nothing, and may be the very fault.
    fn identifier(&mut self, id: u64) -> u64 {
        let fresh = LOCAL_BIT | (1 << 32) | (self.identifiers.len() as u64 + 1);
        if id == 0 { 0 } else { *self.identifiers.entry(id).or_insert(fresh) }
    }

    /// A GID that is no IP address: a prefix and an identifier, or on iWARP a MAC and zeros.
    fn gid(&mut self, gid: Gid) -> Gid {
        if let [a, b, c, d, e, f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] = gid.0 {
            let mut new = Gid::default();
            new.0[..6].copy_from_slice(&self.mac([a, b, c, d, e, f]));
            return new;
        }
        let bits = u128::from_be_bytes(gid.0);
        let (prefix, fresh) = ((bits >> 64) as u64, (0xfe80 << 48) | (self.subnet_prefixes.len() as u64 + 1));
        let prefix = if prefix == 0xfe80 << 48 { prefix } else { *self.subnet_prefixes.entry(prefix).or_insert(fresh) };
        Gid(((u128::from(prefix) << 64) | u128::from(self.identifier(bits as u64))).to_be_bytes())
    }

    fn address(&mut self, address: IpAddr) -> IpAddr {
        self.interface_address(InterfaceAddress { address, prefix_len: if address.is_ipv4() { 24 } else { 64 } })
            .address
    }

    fn interface_address(&mut self, entry: InterfaceAddress) -> InterfaceAddress {
        if is_link_local(entry.address) {
            return InterfaceAddress { address: self.gid(Gid::from_ip(entry.address)).to_ip(), ..entry };
        }
        let known = self.subnets.iter().position(|subnet| subnet.original.contains(entry.address));
        let index = known.unwrap_or_else(|| self.add_subnet(entry));
        let subnet = &mut self.subnets[index];
        let address = *self.addresses.entry(entry.address).or_insert_with(|| {
            subnet.hosts += 1;
            match subnet.base.address {
                IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() + subnet.hosts).into(),
                IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() + u128::from(subnet.hosts)).into(),
            }
        });
        InterfaceAddress { address, prefix_len: entry.prefix_len.max(subnet.base.prefix_len) }
    }

    /// IPv4 subnets go to 10.0.0.0/8, and IPv6 ones to the range for documentation. The widest are narrowed to fit.
    fn add_subnet(&mut self, original: InterfaceAddress) -> usize {
        let base = if original.address.is_ipv4() {
            let prefix_len = original.prefix_len.clamp(16, 24);
            let start = self.ipv4_used.next_multiple_of(1 << (32 - prefix_len));
            self.ipv4_used = (start + (1 << (32 - prefix_len))) % (1 << 24);
            InterfaceAddress { address: Ipv4Addr::from_bits((10 << 24) | start).into(), prefix_len }
        } else {
            let address = Ipv6Addr::new(0x2001, 0xdb8, self.subnets.len() as u16, 0, 0, 0, 0, 0).into();
            InterfaceAddress { address, prefix_len: 48 }
        };
        self.subnets.push(Subnet { original, base, hosts: 0 });
        self.subnets.len() - 1
    }
}
