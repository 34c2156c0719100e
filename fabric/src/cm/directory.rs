//! Where addresses are: a node's routing table, and what ARP and the subnet manager would answer.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::id::Binding;
use crate::address::{Gid, Pkey};
use crate::topology::{GidEntry, GidType, InterfaceAddress, Link, Netdev, NodeId, Port, PortId, Topology};
use crate::{VerbError, verb_error};

const DEFAULT_PKEY: Pkey = Pkey(0xffff);
const FULL_MEMBER: u16 = 0x8000;

/// A network interface of a node, with the RDMA port behind it.
#[derive(Clone, Copy)]
pub struct Interface<'a> {
    pub netdev: &'a Netdev,
    pub port: Option<PortId>,
}

impl Interface<'_> {
    pub fn has(&self, address: IpAddr) -> bool {
        self.netdev.addresses.iter().any(|own| own.address == address)
    }

    /// The most specific of the interface's subnets that holds `destination`; among equals, the first.
    pub fn subnet_of(&self, destination: IpAddr) -> Option<InterfaceAddress> {
        let subnets = self.netdev.addresses.iter().filter(|own| own.contains(destination));
        subnets.min_by_key(|own| std::cmp::Reverse(own.prefix_len)).copied()
    }

    /// The address that packets to `destination` leave with.
    pub fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        if self.has(destination) {
            return Some(destination);
        }
        let mut same_family = self.netdev.addresses.iter().filter(|own| own.address.is_ipv4() == destination.is_ipv4());
        self.subnet_of(destination).or_else(|| same_family.next().copied()).map(|own| own.address)
    }

    /// The RDMA port, or the reason why `address` is of no use without one.
    pub fn rdma_port(&self, address: IpAddr) -> Result<PortId, VerbError> {
        let name = &self.netdev.name;
        self.port.ok_or_else(|| verb_error!(ENODEV, "{address} is on the network of {name}, which has no RDMA device"))
    }
}

pub fn interfaces(topology: &Topology, node: NodeId) -> impl Iterator<Item = Interface<'_>> {
    let management = Interface { netdev: &topology.node(node).management, port: None };
    let ports = topology.ports_of(node);
    ports.filter_map(|(id, port)| Some(Interface { netdev: port.netdev.as_ref()?, port: Some(id) })).chain([management])
}

/// The node's addresses in words, for an error that says what would have worked.
pub fn describe_addresses(topology: &Topology, node: NodeId) -> String {
    let describe = |interface: Interface<'_>| {
        let usable = |own: &&InterfaceAddress| !matches!(own.address, IpAddr::V6(v6) if v6.is_unicast_link_local());
        let text = |own: &InterfaceAddress| format!("{}/{} on {}", own.address, own.prefix_len, interface.netdev.name);
        interface.netdev.addresses.iter().filter(usable).map(text).collect::<Vec<_>>()
    };
    let known: Vec<_> = interfaces(topology, node).filter(|found| found.port.is_some()).flat_map(describe).collect();
    let name = &topology.node(node).name;
    if known.is_empty() {
        format!("no RDMA port of {name} has an IP address")
    } else {
        format!("the RDMA addresses of {name} are {}", known.join(", "))
    }
}

/// The interface through which a node reaches `destination`. Nodes have no default route.
pub fn route(topology: &Topology, node: NodeId, destination: IpAddr) -> Option<Interface<'_>> {
    let closeness = |interface: &Interface<'_>| {
        Some(if interface.has(destination) { u8::MAX } else { interface.subnet_of(destination)?.prefix_len })
    };
    let candidates = interfaces(topology, node).filter(|interface| closeness(interface).is_some());
    candidates.min_by_key(|interface| std::cmp::Reverse(closeness(interface)))
}

/// The index of the port's entry for a partition, preferring full membership.
pub fn pkey_index(port: &Port, pkey: Pkey) -> Option<usize> {
    let position = |wanted: u16| port.pkeys.iter().position(|own| own.0 == wanted && own.partition() != 0);
    position(pkey.0 | FULL_MEMBER).or_else(|| position(pkey.partition()))
}

/// Whether a port of each can talk to the other in a partition.
pub fn share_partition(a: &Port, b: &Port, pkey: Pkey) -> bool {
    let own = |port: &Port| pkey_index(port, pkey).map(|index| port.pkeys[index]);
    a.link != Link::Infiniband || own(a).zip(own(b)).is_some_and(|(a, b)| a.admits(b))
}

pub fn gid_index(port: &Port, gid: Gid, kind: GidType) -> Option<usize> {
    port.gids.iter().position(|entry| *entry == Some(GidEntry { gid, kind }))
}

/// The partition of the port's IP interface.
pub fn interface_pkey(port: &Port) -> Pkey {
    match (port.link, port.pkeys.first()) {
        (Link::Infiniband, Some(first)) => Pkey(first.0 | FULL_MEMBER),
        _ => DEFAULT_PKEY,
    }
}

/// The identity that a port has for one of its addresses, or for none in particular. RoCE prefers version 2.
pub fn binding(topology: &Topology, id: PortId, address: Option<IpAddr>) -> Result<Binding, VerbError> {
    let port = topology.port(id);
    let wanted = address.filter(|_| port.link == Link::Roce).map(Gid::from_ip);
    let entries = port.gids.iter().flatten().filter(|entry| wanted.is_none_or(|gid| entry.gid == gid));
    let Some(entry) = entries.min_by_key(|entry| entry.kind != GidType::RoceV2) else {
        let name = topology.port_name(id);
        return Err(match wanted {
            Some(gid) => verb_error!(ENODEV, "the GID table of {name} has no entry for {}", gid.to_ip()),
            None => verb_error!(ENODEV, "the GID table of {name} is empty"),
        });
    };
    Ok(Binding { port: id, link: port.link, sgid: entry.gid, gid_type: entry.kind, pkey: interface_pkey(port) })
}

/// Finds ports by address across the fabric. It is built on first use and again after a change.
#[derive(Default)]
pub struct Directory(Option<Owners>);

#[derive(Default)]
struct Owners {
    by_ip: FxHashMap<IpAddr, Vec<PortId>>,
    by_gid: FxHashMap<Gid, Vec<PortId>>,
}

impl Directory {
    pub fn forget(&mut self) {
        self.0 = None;
    }

    fn owners(&mut self, topology: &Topology) -> &Owners {
        self.0.get_or_insert_with(|| {
            let mut owners = Owners::default();
            for (id, port) in topology.ports() {
                for own in port.netdev.iter().flat_map(|netdev| &netdev.addresses) {
                    owners.by_ip.entry(own.address).or_default().push(id);
                }
                for entry in port.gids.iter().flatten() {
                    owners.by_gid.entry(entry.gid).or_default().push(id);
                }
            }
            owners
        })
    }

    /// The port that has `address` on the network of `from`, or the cause in words.
    pub fn neighbour(&mut self, topology: &Topology, from: PortId, address: IpAddr) -> Result<PortId, String> {
        on_network(topology, from, self.owners(topology).by_ip.get(&address), &address)
    }

    /// The port that has `gid` on the network of `from`, or the cause in words.
    pub fn owner_of_gid(&mut self, topology: &Topology, from: PortId, gid: Gid) -> Result<PortId, String> {
        on_network(topology, from, self.owners(topology).by_gid.get(&gid), &gid)
    }
}

fn on_network(
    topology: &Topology,
    from: PortId,
    owners: Option<&Vec<PortId>>,
    address: &dyn std::fmt::Display,
) -> Result<PortId, String> {
    let network = &topology.port(from).network;
    let owners = owners.map_or(&[][..], Vec::as_slice);
    let near = owners.iter().filter(|owner| topology.port(**owner).network == *network);
    // Ports of a bond share their addresses.
    near.min_by_key(|owner| **owner != from).copied().ok_or_else(|| match owners.first() {
        Some(&far) => format!(
            "{address} belongs to {} on network \"{}\", but {} is on \"{network}\"",
            topology.port_name(far),
            topology.port(far).network,
            topology.port_name(from)
        ),
        None => format!("no port on network \"{network}\" has the address {address}"),
    })
}
