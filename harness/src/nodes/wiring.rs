//! What the network stacks of mount isolation have: one stack for each node, and one for each network's router.

use std::collections::{BTreeMap, HashSet};

use fabric::topology::{InterfaceAddress, Netdev, NodeId, PortId, PortState, Topology};

const JUMBO_MTU: u32 = 9216;

/// A netdev with a cable, and the VLANs on it.
pub(super) struct Jack {
    /// The RDMA port behind it.
    pub port: Option<PortId>,
    /// `None` is the management network.
    pub network: Option<String>,
    /// Its own first.
    pub netdevs: Vec<Netdev>,
    pub has_carrier: bool,
}

/// The jacks of each node, and after the nodes those of the routers.
pub(super) fn jacks(topology: &Topology) -> Vec<Vec<Jack>> {
    (0..topology.nodes.len()).map(|node| of_node(topology, NodeId(node))).chain(routers(topology)).collect()
}

/// Each netdev comes once, though several ports may share one.
fn of_node(topology: &Topology, node: NodeId) -> Vec<Jack> {
    let management =
        Jack { port: None, network: None, netdevs: vec![topology.node(node).management.clone()], has_carrier: true };
    let mut seen = HashSet::new();
    let ports =
        topology.ports_of(node).filter(|(_, port)| port.netdev.as_ref().is_some_and(|it| seen.insert(&it.name)));
    let jacks = ports.map(|(id, port)| Jack {
        port: Some(id),
        network: Some(port.network.clone()),
        netdevs: port.netdevs().cloned().collect(),
        has_carrier: port.state != PortState::Down,
    });
    [management].into_iter().chain(jacks).collect()
}

/// A router has one cable, with the addresses of all its network's gateways.
fn routers(topology: &Topology) -> impl Iterator<Item = Vec<Jack>> {
    let mut networks = BTreeMap::<&str, Vec<Netdev>>::new();
    // Clear of the netdevs that tunnel modules put into every namespace.
    let netdev = |place: usize| {
        Netdev::new(format!("lan{place}"), 1000 + place as u32, [2, 0xfa, 0xff, 0xff, 0xff, 0xfe], JUMBO_MTU)
    };
    for gateway in &topology.gateways {
        let netdevs = networks.entry(&gateway.network).or_insert_with(|| vec![netdev(0)]);
        let place = netdevs.iter().position(|netdev| netdev.vlan == gateway.vlan).unwrap_or_else(|| {
            netdevs.push(Netdev { vlan: gateway.vlan, ..netdev(netdevs.len()) });
            netdevs.len() - 1
        });
        netdevs[place].addresses.push(InterfaceAddress { address: gateway.address, ..gateway.subnet });
    }
    let jack =
        |(network, netdevs): (&str, _)| Jack { port: None, network: Some(network.into()), netdevs, has_carrier: true };
    networks.into_iter().map(move |router| vec![jack(router)])
}
