//! A node's network interfaces, and its routing table.

use std::net::IpAddr;

use crate::topology::{InterfaceAddress, Netdev, NodeId, PortId, Topology};
use crate::{VerbError, verb_error};

/// A network interface of a node, with the RDMA port behind it.
#[derive(Clone, Copy)]
pub struct Interface<'a> {
    pub netdev: &'a Netdev,
    pub port: Option<PortId>,
}

impl Interface<'_> {
    /// The RDMA port, or the reason why `address` is of no use without one.
    pub fn rdma_port(&self, address: IpAddr) -> Result<PortId, VerbError> {
        let name = &self.netdev.name;
        self.port.ok_or_else(|| verb_error!(ENODEV, "{address} is on the network of {name}, which has no RDMA device"))
    }
}

pub fn of_node(topology: &Topology, node: NodeId) -> impl Iterator<Item = Interface<'_>> {
    let management = Interface { netdev: &topology.node(node).management, port: None };
    let ports = topology.ports_of(node);
    ports
        .flat_map(|(id, port)| port.netdevs().map(move |netdev| Interface { netdev, port: Some(id) }))
        .chain([management])
}

/// The node's addresses in words, for an error that says what would have worked.
pub fn describe_addresses(topology: &Topology, node: NodeId) -> String {
    let describe = |interface: Interface<'_>| {
        let usable = |own: &&InterfaceAddress| !matches!(own.address, IpAddr::V6(v6) if v6.is_unicast_link_local());
        let text = |own: &InterfaceAddress| format!("{}/{} on {}", own.address, own.prefix_len, interface.netdev.name);
        interface.netdev.addresses.iter().filter(usable).map(text).collect::<Vec<_>>()
    };
    let known: Vec<_> = of_node(topology, node).filter(|found| found.port.is_some()).flat_map(describe).collect();
    let name = &topology.node(node).name;
    if known.is_empty() {
        format!("no RDMA port of {name} has an IP address")
    } else {
        format!("the RDMA addresses of {name} are {}", known.join(", "))
    }
}

/// The interface through which a node reaches `destination`.
pub fn route(topology: &Topology, node: NodeId, destination: IpAddr) -> Option<Interface<'_>> {
    let routed = of_node(topology, node).filter_map(|it| Some((it, it.netdev.route_to(destination)?)));
    routed.min_by_key(|(it, route)| (!it.netdev.has(destination), route.rank())).map(|(interface, _)| interface)
}
