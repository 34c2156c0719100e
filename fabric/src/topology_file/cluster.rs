//! The top level of a topology file and its `[[node]]` tables, and the defaults that depend on the whole cluster.

use std::net::{IpAddr, Ipv4Addr};

use rustc_hash::FxHashMap;

use super::document::{Problem, Result, Table, Value, quoted};
use super::hostlist::Hostlist;
use super::port::{Interfaces, Position};
use super::{device, ethernet, spelling, sriov, uniqueness, wiring};
use crate::address::Lid;
use crate::fault;
use crate::topology::{
    Device, InterfaceAddress, Link, Manager, Netdev, Node, NodeType, Port, PortId, PortState, Sriov, Topology, Wiring,
    eui64, link_local,
};

/// The most nodes in a topology.
pub const MAX_NODES: usize = 16384;
/// The most ports in a topology, over all nodes. There are enough unicast LIDs for them.
pub const MAX_PORTS: usize = 32768;
/// Each device has a PCI bus of its own.
const MAX_NODE_DEVICES: usize = 255;
const MAX_FAULTS: usize = 4096;
const FIRST_MULTICAST_LID: usize = 0xc000;

/// Reserved for documentation.
const SMALL_MANAGEMENT_SUBNET: (Ipv4Addr, u8) = (Ipv4Addr::new(192, 0, 2, 0), 24);
/// Reserved for benchmarks.
const LARGE_MANAGEMENT_SUBNET: (Ipv4Addr, u8) = (Ipv4Addr::new(198, 18, 0, 0), 15);

pub fn build(root: Table) -> Result<Topology> {
    root.allow("key", &[&["version", "subnet_manager", "faults", "node", "switch", "cable"]])?;
    root.read("version", |value| value.spelled("1 for this fakeverbs", |text| (text == "1").then_some(())))?;

    let (mut nodes, mut tables) = (Vec::new(), Vec::new());
    for (table, names) in node_groups(root)? {
        for (name, n) in names.names() {
            let table = table.numbered(n.unwrap_or(nodes.len() as u32 + 1));
            nodes.push(node(table, name, nodes.len())?);
            tables.push(table);
        }
    }
    let managers = [("built-in", Manager::BuiltIn), ("external", Manager::External)];
    let manager = root.read("subnet_manager", |value| value.choice(&managers))?.unwrap_or_default();
    let mut topology =
        Topology { nodes, wiring: Wiring { manager, ..Wiring::default() }, faults: Vec::new(), gateways: Vec::new() };
    ethernet::place_routers(&mut topology);
    uniqueness::check(&topology, &tables)?;
    wiring::read(root, &mut topology)?;
    wiring::complete(&mut topology, |port| port_table(&tables, port))?;
    assign_management_addresses(&mut topology, &tables)?;
    assign_lids(&mut topology).or_else(|cause| root.refuse("node", cause))?;
    let faults = root.read("faults", |value| value.list(MAX_FAULTS, |line| checked_fault(line, &topology)))?;
    Ok(Topology { faults: faults.unwrap_or_default(), ..topology })
}

fn checked_fault(value: Value, topology: &Topology) -> Result<String> {
    let line = value.verbatim(1024)?;
    fault::parse(&fault::split(&line), topology).or_else(|error| value.refuse(error))?;
    Ok(line)
}

/// The `[[node]]` tables with their names, counted before any range is expanded.
fn node_groups(root: Table) -> Result<Vec<(Table, Hostlist)>> {
    let (mut groups, mut nodes, mut ports) = (Vec::new(), 0, 0);
    for table in root.tables("node", MAX_NODES)? {
        table.allow("node key", &[&["name", "memlock", "device"]])?;
        let Some(name) = table.get("name") else { return table.refuse("name", "a node needs a name") };
        let names = Hostlist::parse(name.verbatim(4096)?.trim()).or_else(|cause| name.refuse(cause))?;
        nodes += names.count();
        if nodes > MAX_NODES as u64 {
            return name.refuse(format!("this makes {nodes} nodes; at most {MAX_NODES} are supported"));
        }
        for device in table.tables("device", MAX_NODE_DEVICES)? {
            ports += names.count() * device::port_tables(device)?.len() as u64;
        }
        if ports > MAX_PORTS as u64 {
            return name.refuse(format!("this makes {ports} ports; at most {MAX_PORTS} are supported"));
        }
        groups.push((table, names));
    }
    if groups.is_empty() {
        return Err(Problem { at: 0, cause: "the topology has no nodes; add a [[node]] with a name".to_owned() });
    }
    Ok(groups)
}

fn node(table: Table, name: String, index: usize) -> Result<Node> {
    if !spelling::is_name(&name, 64) {
        return table.refuse("name", format!("{} can't be a node's name: {}", quoted(&name), spelling::NAME_RULE));
    }
    if name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok() {
        return table.refuse("name", format!("{name:?} can't be a node's name: it already stands for an address"));
    }
    let device_tables = table.tables("device", MAX_NODE_DEVICES)?;
    let mut interfaces = Interfaces::new(&device_tables)?;
    let mut devices = Vec::with_capacity(device_tables.len());
    for table in &device_tables {
        devices.push(device::build(*table, (index, &name), &devices, &mut interfaces)?);
    }
    assign_pci_buses(&mut devices);
    sriov::connect(&mut devices, &device_tables)?;

    let mac = Position { node: index, device: MAX_NODE_DEVICES, port: 0 }.mac();
    let addresses = vec![link_local(eui64(mac))];
    let management = Netdev { addresses, ..Netdev::new(interfaces.management_name(), 2, mac, 1500) };
    let (memlock, follows_ulimit) = table.read("memlock", memlock)?.unwrap_or_default();
    Ok(Node { name, management, memlock, follows_ulimit, devices })
}

/// The limit, and whether it is each process's own.
fn memlock(value: Value) -> Result<(Option<u64>, bool)> {
    value.spelled("a size such as \"64 KiB\", \"unlimited\" or \"ulimit\"", |text| {
        let is_unlimited = ["unlimited", "infinity", "-1"].iter().any(|word| word.eq_ignore_ascii_case(text));
        let is_own = text.eq_ignore_ascii_case("ulimit");
        if is_unlimited || is_own { Some((None, is_own)) } else { spelling::size(text).map(|size| (Some(size), false)) }
    })
}

fn assign_pci_buses(devices: &mut [Device]) {
    let taken: Vec<u8> = devices.iter().map(|device| device.pci.address.bus).collect();
    let free = (1..=u8::MAX).filter(|bus| !taken.contains(bus));
    let cards = devices.iter_mut().filter(|device| !matches!(device.pci.sriov, Sriov::Virtual { .. }));
    for (device, bus) in cards.filter(|device| device.pci.address.bus == 0).zip(free) {
        device.pci.address.bus = bus;
    }
}

/// `tables` are those of the nodes.
fn port_table<'a>(tables: &[Table<'a>], id: PortId) -> Result<Table<'a>> {
    let device = tables[id.device.node.0].tables("device", MAX_NODE_DEVICES)?[id.device.index];
    Ok(device::port_tables(device)?[usize::from(id.number) - 1])
}

/// `tables` are those of the nodes.
fn assign_management_addresses(topology: &mut Topology, tables: &[Table]) -> Result<()> {
    let clash = |(base, prefix_len): (Ipv4Addr, u8)| {
        let subnet = InterfaceAddress { address: base.into(), prefix_len };
        let overlaps = |used: &InterfaceAddress| used.contains(subnet.address) || subnet.contains(used.address);
        topology.ports().find(|(_, port)| port.netdevs().flat_map(|netdev| &netdev.addresses).any(overlaps))
    };
    let (base, prefix_len) = if topology.nodes.len() <= 254 && clash(SMALL_MANAGEMENT_SUBNET).is_none() {
        SMALL_MANAGEMENT_SUBNET
    } else if let Some((id, _)) = clash(LARGE_MANAGEMENT_SUBNET) {
        let cause = "this subnet overlaps 198.18.0.0/15, which the nodes' management interfaces need";
        return port_table(tables, id)?.refuse("addresses", cause);
    } else {
        LARGE_MANAGEMENT_SUBNET
    };
    for (node, host) in topology.nodes.iter_mut().zip(1..) {
        let address = Ipv4Addr::from_bits(base.to_bits() + host).into();
        node.management.addresses.insert(0, InterfaceAddress { address, prefix_len });
    }
    Ok(())
}

/// The ports that a subnet manager looks after.
fn managed_ports(topology: &mut Topology) -> impl Iterator<Item = &mut Port> {
    let devices = topology.nodes.iter_mut().flat_map(|node| &mut node.devices);
    let ports = devices.filter(|device| device.node_type != NodeType::Unspecified).flat_map(|device| &mut device.ports);
    ports.filter(|port| port.link == Link::Infiniband)
}

/// Plays subnet manager, on the first active port of each network. LIDs count up from 1, around the stated ones.
/// The ports that an external manager will bring up only have theirs reserved.
fn assign_lids(topology: &mut Topology) -> std::result::Result<(), String> {
    let mut taken = vec![false; 1 << 16];
    for port in managed_ports(topology).filter(|port| port.reserved_lid != Lid(0)) {
        taken[usize::from(port.reserved_lid.0)..][..1 << port.lmc].fill(true);
    }
    topology.wiring.switches.iter().for_each(|switch| taken[usize::from(switch.lid.0)] = true);
    let is_external = topology.wiring.manager == Manager::External;
    if is_external {
        topology.wiring.switches.iter_mut().for_each(|switch| switch.lid = Lid(0));
    }
    let (mut next, mut managers) = (1usize, FxHashMap::default());
    for port in managed_ports(topology) {
        if port.reserved_lid == Lid(0) {
            let count = 1 << port.lmc;
            let mut candidates = (next.next_multiple_of(count)..FIRST_MULTICAST_LID).step_by(count);
            let base = (candidates.find(|base| !taken[*base..][..count].contains(&true)))
                .ok_or("the ports need more LIDs than a subnet has; lower their lmc")?;
            (port.reserved_lid, next) = (Lid(base as u16), base + count);
        }
        if is_external {
            port.lid = Lid(0);
            port.sm_lid = Lid(0);
            port.state = if port.state == PortState::Down { PortState::Down } else { PortState::Init };
        } else if port.state == PortState::Active {
            port.lid = port.reserved_lid;
            let manager = *managers.entry(port.network.clone()).or_insert(port.lid);
            if port.sm_lid == Lid(0) {
                port.sm_lid = manager;
            }
        }
    }
    Ok(())
}
