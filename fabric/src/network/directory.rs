//! Finds ports by address, across the fabric.

use std::fmt;
use std::net::IpAddr;

use rustc_hash::FxHashMap;

use crate::address::{Gid, Lid};
use crate::topology::{DeviceId, Link, Node, NodeId, Port, PortId};

/// What a port can be found by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Lid(Lid),
    Gid(Gid),
    Ip(IpAddr),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lid(lid) => lid.fmt(f),
            Self::Gid(gid) => gid.fmt(f),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

fn addresses(port: &Port) -> impl Iterator<Item = Address> {
    let count = if port.link == Link::Infiniband && port.lid != Lid(0) { 1u16 << port.lmc.min(7) } else { 0 };
    let lids = (0..count).map(|bits| Address::Lid(Lid(port.lid.0.wrapping_add(bits))));
    let gids = port.gids.iter().flatten().map(|entry| Address::Gid(entry.gid));
    let ips = port.netdevs().flat_map(|netdev| &netdev.addresses).map(|own| Address::Ip(own.address));
    lids.chain(gids).chain(ips)
}

fn entries(id: NodeId, node: &Node) -> impl Iterator<Item = (Address, PortId)> {
    node.devices.iter().enumerate().flat_map(move |(index, device)| {
        let ids = (1..=u8::MAX).map(move |number| PortId { device: DeviceId { node: id, index }, number });
        device.ports.iter().zip(ids).flat_map(|(port, id)| addresses(port).map(move |address| (address, id)))
    })
}

/// The ports with each address, in the topology's order and on whatever network.
#[derive(Default)]
pub struct Directory(FxHashMap<Address, Vec<PortId>>);

impl Directory {
    pub fn add(&mut self, id: NodeId, node: &Node) {
        for (address, port) in entries(id, node) {
            let owners = self.0.entry(address).or_default();
            if let Err(place) = owners.binary_search(&port) {
                owners.insert(place, port);
            }
        }
    }

    pub fn remove(&mut self, id: NodeId, node: &Node) {
        for (address, port) in entries(id, node) {
            let Some(owners) = self.0.get_mut(&address) else { continue };
            owners.retain(|owner| *owner != port);
            if owners.is_empty() {
                self.0.remove(&address);
            }
        }
    }

    pub fn owners(&self, address: Address) -> &[PortId] {
        self.0.get(&address).map_or(&[], Vec::as_slice)
    }
}
