//! The IP networks of mount isolation: a bridge for each, in the keeper's namespace, and a veth for each netdev.
//!
//! A node's kernel asks the keeper for a neighbour before it asks on the wire. So a node that nothing has run on is
//! plugged in when it is first addressed, and all entries are permanent: learned ones of all namespaces share one table
//! of 1024, which 32 nodes would fill.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use fabric::topology::{Netdev, Node, NodeId, PortState, Topology};
use nix::errno::Errno;
use nix::net::if_::if_nameindex;
use nix::sched::CloneFlags;

use super::error::{Context, Result};
use super::namespaces::{inside_new, own};
use super::rtnetlink::{NeighbourQueries, Routing};

const LOOPBACK_INDEX: u32 = 1;

/// The network that a netdev is on; `None` is the management network.
type Segment<'a> = Option<&'a str>;

/// One netdev, and its connection to the switch.
struct Cable<'a> {
    netdev: &'a Netdev,
    segment: Segment<'a>,
    /// The index of the bridge's port.
    port: u32,
}

/// The network stack of one node.
struct Stack<'a> {
    namespace: File,
    routing: Routing,
    queries: NeighbourQueries,
    cables: Vec<Cable<'a>>,
}

/// The switch, and the nodes that are plugged into it.
pub(super) struct Network<'a> {
    topology: &'a Topology,
    switch: Routing,
    bridges: HashMap<Segment<'a>, u32>,
    last_index: u32,
    stacks: BTreeMap<NodeId, Stack<'a>>,
    without_carrier: HashSet<(NodeId, String)>,
}

impl<'a> Network<'a> {
    /// Makes this thread's network namespace the switch.
    pub fn new(topology: &'a Topology) -> Result<Self> {
        tune(&[("ipv6/conf/default/disable_ipv6", "1")]);
        let down = topology.ports().filter(|(_, port)| port.state == PortState::Down);
        let down = down.filter_map(|(id, port)| Some((id.device.node, port.netdev.as_ref()?.name.clone())));
        Ok(Self {
            topology,
            switch: Routing::open().trying_to("configure a network")?,
            bridges: HashMap::new(),
            // Clear of every node's indexes: the kernel is slow to notice the carrier of a veth whose ends have one index.
            last_index: 100_000,
            stacks: BTreeMap::new(),
            without_carrier: down.collect(),
        })
    }

    /// The namespace of a node that is plugged in.
    pub fn namespace(&self, node: NodeId) -> &File {
        &self.stacks[&node].namespace
    }

    /// Gives a node its network stack, unless it has one.
    pub fn plug_in(&mut self, id: NodeId) -> Result<()> {
        if self.stacks.contains_key(&id) {
            return Ok(());
        }
        let node = self.topology.node(id);
        let mut stack = inside_new(CloneFlags::CLONE_NEWNET, new_stack)?;
        for (netdev, segment) in netdevs(node) {
            let purpose = format!("make the netdev {} of {}", netdev.name, node.name);
            let carrier = !self.without_carrier.contains(&(id, netdev.name.clone()));
            let port = self.connect(&stack, netdev, segment, carrier).trying_to(purpose)?;
            stack.cables.push(Cable { netdev, segment, port });
        }
        self.stacks.insert(id, stack);
        Ok(())
    }

    /// Plugs or pulls a netdev's cable, now or for when the node is plugged in.
    pub fn set_carrier(&mut self, node: NodeId, netdev: &str, up: bool) -> Result<()> {
        let key = (node, netdev.to_owned());
        _ = if up { self.without_carrier.remove(&key) } else { self.without_carrier.insert(key) };
        let Some(stack) = self.stacks.get(&node) else { return Ok(()) };
        let Some(cable) = stack.cables.iter().find(|cable| cable.netdev.name == netdev) else { return Ok(()) };
        self.power(stack, cable.netdev, cable.port, up).trying_to(format_args!("change the carrier of {netdev}"))
    }

    /// For each node that is plugged in, a descriptor that is readable when [`Self::answer_queries`] has work.
    pub fn queries(&self) -> impl Iterator<Item = (NodeId, BorrowedFd<'_>)> {
        self.stacks.iter().map(|(node, stack)| (*node, stack.queries.as_fd()))
    }

    /// Tells a node the hardware addresses that it has asked for. Where that fails, it asks on the wire.
    pub fn answer_queries(&mut self, node: NodeId) {
        while let Some((index, address)) = self.stacks[&node].queries.next() {
            let cable = self.stacks[&node].cables.iter().find(|cable| cable.netdev.ifindex == index);
            if let Some((owner, netdev)) = cable.and_then(|cable| owner_of(self.topology, cable.segment, address))
                && self.plug_in(owner).is_ok()
            {
                let _ = self.stacks[&node].routing.add_permanent_neighbour(index, address, netdev.mac);
            }
        }
    }

    /// Returns the index of the bridge's port.
    fn connect(&mut self, stack: &Stack, netdev: &Netdev, segment: Segment<'a>, carrier: bool) -> nix::Result<u32> {
        self.last_index += 2;
        let (new_bridge, port) = (self.last_index - 1, self.last_index);
        if !self.bridges.contains_key(&segment) {
            self.switch.add_bridge(new_bridge)?;
        }
        let bridge = *self.bridges.entry(segment).or_insert(new_bridge);
        self.switch.add_cable(port, bridge, netdev, &stack.namespace)?;
        // A kernel without IPv6, or an MTU below 1280, leaves the netdev with IPv4 alone.
        let has_ipv6 = stack.routing.forgo_link_local(netdev.ifindex).is_ok();
        stack.routing.query_user_space(netdev.ifindex, has_ipv6)?;
        stack.routing.set_up(netdev.ifindex, true)?;
        for address in netdev.addresses.iter().filter(|own| own.address.is_ipv4() || has_ipv6) {
            match stack.routing.add_address(netdev.ifindex, *address) {
                Err(Errno::EACCES) if address.address.is_ipv6() => {}
                result => result?,
            }
        }
        self.power(stack, netdev, port, carrier).map(|()| port)
    }

    fn power(&self, stack: &Stack, netdev: &Netdev, port: u32, up: bool) -> nix::Result<()> {
        self.switch.set_up(port, up)?;
        self.switch.settle(port)?;
        stack.routing.settle(netdev.ifindex)
    }
}

/// A node's netdevs, each once, though several ports may share one.
fn netdevs(node: &Node) -> Vec<(&Netdev, Segment<'_>)> {
    let ports = node.devices.iter().flat_map(|device| &device.ports);
    let mut all = vec![(&node.management, None)];
    all.extend(ports.filter_map(|port| Some((port.netdev.as_ref()?, Some(port.network.as_str())))));
    let mut seen = HashSet::new();
    all.retain(|(netdev, _)| seen.insert(&netdev.name));
    all
}

/// How many indexes after loopback's a new namespace has used, as this thread's: tunnel modules put a netdev in each.
pub(super) fn taken_indexes() -> Result<u32> {
    let highest = if_nameindex().trying_to("list netdevs")?.iter().map(|netdev| netdev.index()).max();
    Ok(highest.map_or(0, |highest| highest - LOOPBACK_INDEX))
}

/// Moves every netdev past the indexes that are taken.
pub(super) fn make_room(topology: &mut Topology, taken: u32) {
    for node in &mut topology.nodes {
        let ports = node.devices.iter_mut().flat_map(|device| &mut device.ports);
        for netdev in ports.filter_map(|port| port.netdev.as_mut()).chain([&mut node.management]) {
            netdev.ifindex += taken;
        }
    }
}

/// The stack of this thread's fresh namespace.
fn new_stack<'a>() -> Result<Stack<'a>> {
    tune(&[
        // These are copied from the host. A node with two ports on one subnet needs them off.
        ("ipv4/conf/all/rp_filter", "0"),
        ("ipv4/conf/default/rp_filter", "0"),
        ("ipv6/conf/default/router_solicitations", "0"),
    ]);
    let group = nix::unistd::getegid();
    tune(&[("ipv4/ping_group_range", &format!("{group} {group}"))]);
    let routing = Routing::open().trying_to("configure a node's network")?;
    routing.set_up(LOOPBACK_INDEX, true).trying_to("bring a node's loopback up")?;
    let queries = NeighbourQueries::open().trying_to("listen to a node's network")?;
    Ok(Stack { namespace: own("net")?, routing, queries, cables: Vec::new() })
}

/// Sets network sysctls of this thread's namespace. Containers make them read-only, and the fabric works without.
fn tune(settings: &[(&str, &str)]) {
    for (name, value) in settings {
        let _ = fs::write(format!("/proc/sys/net/{name}"), value);
    }
}

/// The node and the netdev that have an address on a network.
fn owner_of<'a>(topology: &'a Topology, segment: Segment, address: IpAddr) -> Option<(NodeId, &'a Netdev)> {
    topology.nodes.iter().enumerate().find_map(|(index, node)| {
        let mut on_segment = netdevs(node).into_iter().filter(|(_, theirs)| *theirs == segment);
        let (netdev, _) = on_segment.find(|(netdev, _)| netdev.addresses.iter().any(|own| own.address == address))?;
        Some((NodeId(index), netdev))
    })
}
