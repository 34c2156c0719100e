//! The IP networks of mount isolation: a bridge for each, in the keeper's namespace, and a veth for each netdev.
//!
//! A node's kernel asks the keeper for a neighbour before it asks on the wire. So a node that nothing has run on is
//! plugged in when it is first addressed, and all entries are permanent: learned ones of all namespaces share one table
//! of 1024, which 32 nodes would fill.
//!
//! On a kernel without `8021q`, a VLAN's netdev is a veth too, on a bridge of that VLAN's own.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use fabric::control::Doorbell;
use fabric::topology::{Netdev, NodeId, PortId, Topology, VlanId, undo};
use nix::net::if_::if_nameindex;
use nix::sched::CloneFlags;

use super::error::{Context, Result};
use super::namespaces::{inside_new, own};
use super::wiring::{self, Jack};
use crate::rtnetlink::{News, Routing, Watch};

const LOOPBACK_INDEX: u32 = 1;

/// The network stack of one node or router.
struct Stack {
    namespace: File,
    routing: Routing,
    watch: Watch,
    /// The index of each veth's bridge port, by its own.
    bridge_ports: HashMap<u32, u32>,
    /// Each jack's netdevs as the kernel last showed them.
    seen: Vec<Vec<Netdev>>,
}

/// The switch, and the nodes that are plugged into it. Routers count as further nodes.
pub(super) struct Network {
    jacks: Vec<Vec<Jack>>,
    first_router: NodeId,
    switch: Switch,
    stacks: BTreeMap<NodeId, Stack>,
}

struct Switch {
    routing: Routing,
    bridges: HashMap<(Option<String>, Option<VlanId>), u32>,
    last_index: u32,
}

impl Network {
    /// Makes this thread's network namespace the switch.
    pub fn new(topology: &Topology) -> Result<Self> {
        tune(&[("ipv6/conf/default/disable_ipv6", "1")]);
        let routing = Routing::open().trying_to("configure a network")?;
        Ok(Self {
            jacks: wiring::jacks(topology),
            first_router: NodeId(topology.nodes.len()),
            // Clear of every node's indexes: the kernel is slow to notice the carrier of a veth whose ends have one index.
            switch: Switch { routing, bridges: HashMap::new(), last_index: 100_000 },
            stacks: BTreeMap::new(),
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
        let is_router = id >= self.first_router;
        let mut stack = inside_new(CloneFlags::CLONE_NEWNET, || new_stack(is_router))?;
        for jack in &self.jacks[id.0] {
            let purpose = format!("make the netdev {} from Linux's `veth` and `bridge`", jack.netdevs[0].name);
            self.switch.follow(&mut stack, jack, &[]).trying_to(purpose)?;
        }
        stack.seen = stack.look(&self.jacks[id.0]).trying_to("list a node's netdevs")?;
        self.stacks.insert(id, stack);
        Ok(())
    }

    /// Plugs or pulls a netdev's cable, now or for when the node is plugged in.
    pub fn set_carrier(&mut self, node: NodeId, netdev: &str, up: bool) -> Result<()> {
        let Some(place) = self.jacks[node.0].iter().position(|jack| jack.netdevs[0].name == netdev) else {
            return Ok(());
        };
        self.jacks[node.0][place].has_carrier = up;
        let Some(stack) = self.stacks.get(&node) else { return Ok(()) };
        let powered = self.switch.power(stack, &self.jacks[node.0][place]);
        powered.trying_to(format_args!("change the carrier of {netdev}"))
    }

    /// Carries a fault out. The supervisor hears nothing of what that changes.
    pub fn set_netdevs(&mut self, port: PortId, netdevs: Vec<Netdev>) -> Result<()> {
        let jacks = &mut self.jacks[port.device.node.0];
        let Some(place) = jacks.iter().position(|jack| jack.port == Some(port)) else { return Ok(()) };
        let before = std::mem::replace(&mut jacks[place].netdevs, netdevs);
        let Some(stack) = self.stacks.get_mut(&port.device.node) else { return Ok(()) };
        let followed = self.switch.follow(stack, &jacks[place], &before);
        stack.seen[place] = stack.look(jacks).trying_to("list a node's netdevs")?.swap_remove(place);
        followed.trying_to(format_args!("change the netdev {}", before[0].name))
    }

    /// For each node that is plugged in, a descriptor that is readable when [`Self::hear`] has work.
    pub fn watches(&self) -> impl Iterator<Item = (NodeId, BorrowedFd<'_>)> {
        self.stacks.iter().map(|(node, stack)| (*node, stack.watch.as_fd()))
    }

    /// Serves a node's kernel, and gives what the supervisor must hear of programs' changes to its netdevs.
    pub fn hear(&mut self, node: NodeId) -> Vec<Doorbell> {
        let News { queries, has_changed } = self.stacks[&node].watch.take();
        let changes = if has_changed { self.take_changes(node).unwrap_or_default() } else { Vec::new() };
        // Where this fails, the kernel asks on the wire.
        for (index, address) in queries {
            if let Some((owner, mac)) = self.neighbour(node, index, address)
                && self.plug_in(owner).is_ok()
            {
                let _ = self.stacks[&node].routing.add_permanent_neighbour(index, address, mac);
            }
        }
        changes
    }

    fn take_changes(&mut self, node: NodeId) -> Option<Vec<Doorbell>> {
        let (stack, jacks) = (self.stacks.get_mut(&node)?, &mut self.jacks[node.0]);
        // A veth that stands in for a VLAN goes up and down with the netdev under it.
        for (then, now) in stack.seen.iter().zip(stack.look(jacks).ok()?) {
            if let (Some(old), [own, vlans @ ..]) = (then.first(), &now[..])
                && old.up != own.up
            {
                let veths = vlans.iter().filter(|vlan| stack.bridge_ports.contains_key(&vlan.ifindex));
                veths.for_each(|veth| {
                    _ = stack.routing.set_up(veth.ifindex, own.up).and_then(|()| stack.routing.settle(veth.ifindex))
                });
            }
        }
        let now = stack.look(jacks).ok()?;
        let then = std::mem::replace(&mut stack.seen, now.clone());
        let changed = jacks.iter_mut().zip(then.into_iter().zip(now)).filter(|(_, (then, now))| then != now);
        let tell = |(jack, (then, now)): (&mut Jack, (Vec<Netdev>, Vec<Netdev>))| {
            let port = jack.port.filter(|_| !then.is_empty() && !now.is_empty())?;
            undo(&mut jack.netdevs, &now, &then);
            Some(Doorbell::Netdevs(port, [then, now]))
        };
        Some(changed.filter_map(tell).collect())
    }

    /// Who has an address on the link of a node's netdev, and its MAC there.
    fn neighbour(&self, node: NodeId, index: u32, address: IpAddr) -> Option<(NodeId, [u8; 6])> {
        let netdevs =
            |node: usize| self.jacks[node].iter().flat_map(|jack| jack.netdevs.iter().map(move |it| (jack, it)));
        let link = netdevs(node.0).find(|(_, it)| it.ifindex == index).map(|(jack, it)| (&jack.network, it.vlan))?;
        (0..self.jacks.len()).find_map(|owner| {
            let found = netdevs(owner).find(|(jack, it)| (&jack.network, it.vlan) == link && it.has(address));
            found.map(|(_, netdev)| (NodeId(owner), netdev.mac))
        })
    }
}

impl Switch {
    /// Turns a stack's netdevs from `before`, which is empty for a new jack, into the jack's.
    fn follow(&mut self, stack: &mut Stack, jack: &Jack, before: &[Netdev]) -> nix::Result<()> {
        let Stack { namespace, routing, bridge_ports, .. } = stack;
        let mut connect = |netdev: &Netdev| {
            self.last_index += 2;
            let (new_bridge, port, link) = (self.last_index - 1, self.last_index, (jack.network.clone(), netdev.vlan));
            if !self.bridges.contains_key(&link) {
                self.routing.add_bridge(new_bridge)?;
            }
            bridge_ports.insert(netdev.ifindex, port);
            self.routing.add_cable(port, *self.bridges.entry(link).or_insert(new_bridge), netdev, namespace)
        };
        if before.is_empty() {
            connect(&jack.netdevs[0])?;
        }
        routing.follow(before, &jack.netdevs, connect)?;
        self.power(stack, jack)
    }

    fn power(&self, stack: &Stack, jack: &Jack) -> nix::Result<()> {
        for port in jack.netdevs.iter().filter_map(|netdev| stack.bridge_ports.get(&netdev.ifindex)) {
            self.routing.set_up(*port, jack.has_carrier)?;
            self.routing.settle(*port)?;
        }
        jack.netdevs.iter().try_for_each(|netdev| stack.routing.settle(netdev.ifindex))
    }
}

impl Stack {
    /// The kernel's netdevs of each jack. One whose own netdev was deleted has none.
    fn look(&self, jacks: &[Jack]) -> nix::Result<Vec<Vec<Netdev>>> {
        let all = self.routing.interfaces()?;
        let of_jack = |jack: &Jack| {
            let index = jack.netdevs[0].ifindex;
            let veths =
                jack.netdevs.iter().filter(|it| self.bridge_ports.contains_key(&it.ifindex)).map_while(|veth| {
                    let found = all.iter().find(|it| it.netdev.ifindex == veth.ifindex);
                    (found.is_some() || veth.vlan.is_some())
                        .then(|| found.map(|it| Netdev { vlan: veth.vlan, ..it.netdev.clone() }))
                });
            veths
                .flatten()
                .chain(all.iter().filter(|it| it.parent == Some(index)).map(|it| it.netdev.clone()))
                .collect()
        };
        Ok(jacks.iter().map(of_jack).collect())
    }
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
        for netdev in ports.flat_map(|port| port.netdev.iter_mut().chain(&mut port.vlans)).chain([&mut node.management])
        {
            netdev.ifindex += taken;
        }
    }
}

/// The stack of this thread's fresh namespace.
fn new_stack(is_router: bool) -> Result<Stack> {
    if is_router {
        // All subnets are on one bridge, and a redirect would let their hosts pass the router by.
        tune(&[("ipv4/conf/all/send_redirects", "0"), ("ipv4/conf/default/send_redirects", "0")]);
        tune(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")]);
    }
    tune(&[
        // These are copied from the host. A node with two ports on one subnet needs them off.
        ("ipv4/conf/all/rp_filter", "0"),
        ("ipv4/conf/default/rp_filter", "0"),
        ("ipv6/conf/default/router_solicitations", "0"),
        ("ipv6/conf/default/accept_dad", "0"),
    ]);
    let group = nix::unistd::getegid();
    tune(&[("ipv4/ping_group_range", &format!("{group} {group}"))]);
    let routing = Routing::open().trying_to("configure a node's network")?;
    routing.set_up(LOOPBACK_INDEX, true).trying_to("bring a node's loopback up")?;
    let watch = Watch::open().trying_to("listen to a node's network")?;
    Ok(Stack { namespace: own("net")?, routing, watch, bridge_ports: HashMap::new(), seen: Vec::new() })
}

/// Sets network sysctls of this thread's namespace. Containers make them read-only, and the fabric works without.
fn tune(settings: &[(&str, &str)]) {
    for (name, value) in settings {
        let _ = fs::write(format!("/proc/sys/net/{name}"), value);
    }
}
