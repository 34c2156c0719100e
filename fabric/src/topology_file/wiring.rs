//! `[[switch]]` and `[[cable]]`, and the wiring of the InfiniBand networks that state neither.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::document::{Result, Table, Value, quoted};
use super::hostlist::Hostlist;
use super::{device, hardware, spelling};
use crate::address::{Guid, Lid};
use crate::topology::{Cable, End, Link, NodeId, PortId, PortState, Rate, Switch, SwitchId, Topology};

/// The most switches in a topology. With the most ports, they still have enough LIDs.
pub const MAX_SWITCHES: usize = 4096;
/// The most cables in a topology.
pub const MAX_CABLES: usize = 1 << 17;
/// Port numbers have eight bits, and 0 and 255 are reserved.
const MOST_PORTS: u8 = 254;
const USUAL_PORTS: u8 = 36;
const EDR: Rate = Rate { width: 2, speed: 32 };

const SWITCH_KEYS: &[&str] =
    &["name", "ports", "rate", "network", "guid", "sys_image_guid", "node_desc", "lid", "vendor_id", "device_id"];

/// A port, or a switch whose next free port is meant.
#[derive(Clone, Copy)]
enum Socket {
    Port(End),
    AnyOf(SwitchId),
}

/// A cable as the file states it.
struct Wish<'a> {
    table: Table<'a>,
    sockets: [Socket; 2],
    rate: Option<Rate>,
}

/// What a name in a cable stands for.
#[derive(Clone, Copy)]
enum Unit {
    Node(NodeId),
    Switch(SwitchId),
}

/// Adds the stated switches and cables.
pub fn read(root: Table, topology: &mut Topology) -> Result<()> {
    let tables = read_switches(root, topology)?;
    let nodes = topology.nodes.iter().enumerate().map(|(id, node)| (node.name.clone(), Unit::Node(NodeId(id))));
    let mut units: FxHashMap<String, Unit> = nodes.collect();
    for ((id, switch), table) in topology.wiring.switches.iter().enumerate().zip(&tables) {
        if units.insert(switch.name.clone(), Unit::Switch(SwitchId(id))).is_some() {
            return table
                .refuse("name", format!("duplicate name: there already is a node or switch {:?}", switch.name));
        }
    }
    let mut wishes = Vec::new();
    for table in root.tables("cable", MAX_CABLES)? {
        read_cables(table, topology, &units, &mut wishes)?;
    }
    lay(&wishes, &tables, topology)?;
    check_identities(&tables, topology)
}

fn new_switch(index: usize, name: String, network: String, rate: Rate) -> Switch {
    let guid = Guid(0x02fa_6e01_0000_0001 + index as u64);
    Switch {
        node_desc: name.clone(),
        name,
        network,
        guid,
        sys_image_guid: guid,
        vendor_id: 0xfa6e,
        device_id: 2,
        ports: USUAL_PORTS,
        rate,
        lid: Lid(0),
        powered: true,
        implied: false,
    }
}

fn read_switches<'a>(root: Table<'a>, topology: &mut Topology) -> Result<Vec<Table<'a>>> {
    let rates = topology.managed_ports().map(|(_, port)| port.rate());
    let fastest = rates.max_by_key(|rate| rate.megabits()).unwrap_or(EDR);
    let mut tables = Vec::new();
    for table in root.tables("switch", MAX_SWITCHES)? {
        table.allow("switch key", &[SWITCH_KEYS])?;
        let Some(value) = table.get("name") else { return table.refuse("name", "a switch needs a name") };
        let names = Hostlist::parse(value.verbatim(4096)?.trim()).or_else(|cause| value.refuse(cause))?;
        let count = tables.len() as u64 + names.count();
        if count > MAX_SWITCHES as u64 {
            return value.refuse(format!("this makes {count} switches; at most {MAX_SWITCHES} are supported"));
        }
        for (name, n) in names.names() {
            if !spelling::is_name(&name, 64) {
                return value.refuse(format!("{} can't be a switch's name: {}", quoted(&name), spelling::NAME_RULE));
            }
            let table = table.numbered(n.unwrap_or(tables.len() as u32 + 1));
            let mut switch = new_switch(tables.len(), name, Link::Infiniband.name().to_owned(), fastest);
            table.set("network", &mut switch.network, |value| value.name(63))?;
            table.set("ports", &mut switch.ports, |value| value.within(1..=MOST_PORTS))?;
            table.set("rate", &mut switch.rate, hardware::rate)?;
            table.set("guid", &mut switch.guid, device::guid)?;
            switch.sys_image_guid = table.read("sys_image_guid", device::guid)?.unwrap_or(switch.guid);
            table.set("node_desc", &mut switch.node_desc, |value| value.verbatim(64))?;
            table.set("lid", &mut switch.lid, |value| value.within(1..=0xbfff).map(Lid))?;
            table.set("vendor_id", &mut switch.vendor_id, |value| value.within(0..=0xff_ffff))?;
            table.set("device_id", &mut switch.device_id, |value| value.within(0..=u16::MAX))?;
            topology.wiring.switches.push(switch);
            tables.push(table);
        }
    }
    Ok(tables)
}

fn read_cables<'a>(
    table: Table<'a>,
    topology: &Topology,
    units: &FxHashMap<String, Unit>,
    wishes: &mut Vec<Wish<'a>>,
) -> Result<()> {
    table.allow("cable key", &[&["from", "to", "to_each", "count", "rate"]])?;
    let read = |key| table.read(key, |value| sockets(value, topology, units));
    let (from, to, to_each) = match (read("from")?, read("to")?, read("to_each")?) {
        (Some(from), Some(to), None) => (from, to, false),
        (Some(from), None, Some(to)) => (from, to, true),
        _ => return table.refuse("to_each", "a cable needs from, and either to or to_each"),
    };
    let count = table.read("count", |value| value.within(1..=usize::from(MOST_PORTS)))?.unwrap_or(1);
    let rate = table.read("rate", hardware::rate)?;
    let pairs = if to_each { from.len() * to.len() } else { from.len().max(to.len()) };
    let total = wishes.len() + pairs * count;
    if total > MAX_CABLES {
        return table.refuse("from", format!("this makes {total} cables; at most {MAX_CABLES} are supported"));
    }
    // The longer side is dealt out to the shorter in equal runs, of which the last may be short.
    let dealt = |side: &[Socket], pair: usize| side[pair / pairs.div_ceil(side.len())];
    for pair in 0..pairs {
        let sockets = match to_each {
            true => [from[pair / to.len()], to[pair % to.len()]],
            false => [dealt(&from, pair), dealt(&to, pair)],
        };
        wishes.extend((0..count).map(|_| Wish { table, sockets, rate }));
    }
    Ok(())
}

/// The ports that one side of a `[[cable]]` names.
fn sockets(value: Value, topology: &Topology, units: &FxHashMap<String, Unit>) -> Result<Vec<Socket>> {
    let mut all = Vec::new();
    value.list(MAX_CABLES, |item| {
        let names = Hostlist::parse(item.verbatim(4096)?.trim()).or_else(|cause| item.refuse(cause))?;
        if all.len() as u64 + names.count() > MAX_CABLES as u64 {
            return item.refuse(format!("this names more than the {MAX_CABLES} cables that are supported"));
        }
        for (name, _) in names.names() {
            all.push(socket(&name, topology, units).or_else(|cause| item.refuse(cause))?);
        }
        Ok(())
    })?;
    if all.is_empty() { value.refuse("this end of the cable names no port") } else { Ok(all) }
}

/// `SWITCH[/PORT]` or `NODE[/DEVICE[/PORT]]`. What is left out of a node's must leave one InfiniBand port.
fn socket(name: &str, topology: &Topology, units: &FxHashMap<String, Unit>) -> std::result::Result<Socket, String> {
    let parts: Vec<&str> = name.split('/').map(str::trim).collect();
    let unit = units.get(parts[0]).ok_or_else(|| format!("no node or switch is named {}", quoted(parts[0])))?;
    match (*unit, &parts[1..]) {
        (Unit::Switch(id), []) => Ok(Socket::AnyOf(id)),
        (Unit::Switch(id), rest) => {
            let number = rest.join("/").parse().ok().filter(|number| (1..=MOST_PORTS).contains(number));
            let refusal = || format!("{} is no port of a switch; write {}/N, with N from 1", quoted(name), parts[0]);
            number.map(|number| Socket::Port(End::Switch(id, number))).ok_or_else(refusal)
        }
        (Unit::Node(node), rest) => {
            let ports = topology.ports_of(node).filter(|(id, port)| topology.device(id.device).is_managed(port));
            let ports: Vec<PortId> = ports.map(|(id, _)| id).collect();
            let is_named = |id: &&PortId| {
                rest.len() <= 2
                    && rest.first().is_none_or(|device| *device == topology.device(id.device).name)
                    && rest.get(1).is_none_or(|number| number.parse() == Ok(id.number))
            };
            let choices = || ports.iter().map(|id| topology.port_name(*id)).collect::<Vec<_>>().join(", ");
            match ports.iter().filter(is_named).collect::<Vec<_>>()[..] {
                [port] => Ok(Socket::Port(End::Host(*port))),
                _ if ports.is_empty() => Err(format!("{} has no InfiniBand port for a cable", parts[0])),
                _ => Err(format!("{} must name one of the InfiniBand ports {}", quoted(name), choices())),
            }
        }
    }
}

/// Gives each cable its ports: first those that it names, then the lowest free ones in the file's order.
fn lay(wishes: &[Wish], switch_tables: &[Table], topology: &mut Topology) -> Result<()> {
    let mut taken = FxHashSet::default();
    for wish in wishes {
        for socket in wish.sockets {
            if let Socket::Port(end) = socket
                && !taken.insert(end)
            {
                return wish.table.refuse("from", format!("{} would have two cables", topology.end_name(end)));
            }
        }
    }
    let mut next_ports = vec![1u8; switch_tables.len()];
    for wish in wishes {
        let mut plug = |socket| match socket {
            Socket::Port(end) => Ok(end),
            Socket::AnyOf(id) => {
                let free = (next_ports[id.0]..=MOST_PORTS).find(|number| !taken.contains(&End::Switch(id, *number)));
                let Some(number) = free else {
                    let name = &topology.switch(id).name;
                    return wish.table.refuse("from", format!("{name} would need more than {MOST_PORTS} ports"));
                };
                next_ports[id.0] = number + 1;
                Ok(End::Switch(id, number))
            }
        };
        let ends = [plug(wish.sockets[0])?, plug(wish.sockets[1])?];
        for end in ends {
            let End::Switch(id, number) = end else { continue };
            let switch = topology.switch_mut(id);
            if number > switch.ports && switch_tables[id.0].get("ports").is_some() {
                let Switch { name, ports, .. } = switch;
                return wish
                    .table
                    .refuse("from", format!("this needs port {number} of {name}, which has {ports} ports"));
            }
            switch.ports = switch.ports.max(number);
        }
        if topology.network_of(ends[0]) != topology.network_of(ends[1]) {
            let [a, b] = ends.map(|end| format!("{} is on {:?}", topology.end_name(end), topology.network_of(end)));
            return wish.table.refuse("from", format!("a cable stays within one network, but {a} and {b}"));
        }
        join(topology, ends, wish.rate);
    }
    Ok(())
}

/// Unless stated, a cable runs at the rate of its slower host, or else of its slower switch.
fn join(topology: &mut Topology, ends: [End; 2], rate: Option<Rate>) {
    let [near, far] = ends.map(|end| match end {
        End::Host(port) => (false, topology.port(port).rate()),
        End::Switch(id, _) => (true, topology.switch(id).rate),
    });
    let rate = rate.unwrap_or(std::cmp::min_by_key(near, far, |(is_switch, rate)| (*is_switch, rate.megabits())).1);
    let is_dead = |end: &End| matches!(end, End::Host(port) if topology.port(*port).state == PortState::Down);
    let active = (!ends.iter().any(is_dead)).then_some(rate);
    topology.wiring.cables.push(Cable { ends, rate, active });
}

/// A switch shares neither its GUID, nor its LID within a network, and its network is InfiniBand.
fn check_identities(tables: &[Table], topology: &Topology) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let (mut guids, mut lids, mut ethernet) = (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
    for (id, port) in topology.ports() {
        guids.extend([port.guid, topology.device(id.device).node_guid].map(|guid| (guid, End::Host(id))));
        let first = port.reserved_lid.0;
        let own = (first..first.saturating_add(1 << port.lmc)).filter(|_| first != 0);
        lids.extend(own.map(|lid| ((&port.network, Lid(lid)), End::Host(id))));
        if port.link != Link::Infiniband {
            ethernet.insert(&port.network, id);
        }
    }
    let owner = |end| match end {
        End::Host(port) => topology.port_name(port),
        End::Switch(id, _) => topology.switch(id).name.clone(),
    };
    for ((index, switch), table) in topology.wiring.switches.iter().enumerate().zip(tables) {
        let (own, name) = (End::Switch(SwitchId(index), 0), &switch.name);
        if let Some(port) = ethernet.get(&switch.network) {
            let port = topology.port_name(*port);
            return table.refuse("network", format!("switches are InfiniBand, but {port} on their network is not"));
        }
        if let Some(first) = guids.insert(switch.guid, own) {
            return table.refuse("guid", format!("duplicate GUID {} on {} and {name}", switch.guid, owner(first)));
        }
        if let Some(first) = lids.insert((&switch.network, switch.lid), own).filter(|_| switch.lid != Lid(0)) {
            return table.refuse("lid", format!("duplicate LID {} on {} and {name}", switch.lid.0, owner(first)));
        }
    }
    Ok(())
}

/// Makes the hosts' ports agree with the stated cables, and wires the networks that have none. `port_table` finds
/// where a port is described.
pub fn complete<'a>(topology: &mut Topology, port_table: impl Fn(PortId) -> Result<Table<'a>>) -> Result<()> {
    let mut cabled = FxHashMap::default();
    let mut wired: FxHashSet<String> = topology.wiring.switches.iter().map(|switch| switch.network.clone()).collect();
    for cable in &topology.wiring.cables {
        cabled.extend(cable.ends.map(|end| (end, cable.active)));
        if !wired.contains(topology.network_of(cable.ends[0])) {
            wired.insert(topology.network_of(cable.ends[0]).to_owned());
        }
    }
    let mut unwired: BTreeMap<String, Vec<End>> = BTreeMap::new();
    for id in topology.managed_ports().map(|(id, _)| id).collect::<Vec<_>>() {
        let port = topology.port_mut(id);
        match cabled.get(&End::Host(id)) {
            _ if !wired.contains(&port.network) => unwired.entry(port.network.clone()).or_default().push(End::Host(id)),
            Some(Some(rate)) => {
                port.active_width = rate.width;
                port.active_speed = rate.speed;
            }
            None if port.state != PortState::Down && port_table(id)?.get("state").is_some() => {
                return port_table(id)?
                    .refuse("state", format!("{} has no cable, so it is down", topology.port_name(id)));
            }
            _ => port.state = PortState::Down,
        }
    }
    unwired.into_iter().for_each(|(network, ports)| imply(topology, &network, &ports));
    Ok(())
}

/// Two devices get a cable, and any other ports a switch. If one switch is too small, it gets a row below it.
fn imply(topology: &mut Topology, network: &str, ports: &[End]) {
    if let [a, b] = *ports
        && a.sibling(0) != b.sibling(0)
    {
        return join(topology, [a, b], None);
    }
    let rates = ports.iter().map(|end| match *end {
        End::Host(port) => topology.port(port).rate(),
        End::Switch(id, _) => topology.switch(id).rate,
    });
    let rate = rates.max_by_key(|rate| rate.megabits()).unwrap_or(EDR);
    let mut add = |name: String, below: &[End], uplinks: u8| {
        let id = SwitchId(topology.wiring.switches.len());
        let ports = (below.len() as u8 + uplinks).max(USUAL_PORTS);
        topology.wiring.switches.push(Switch { ports, implied: true, ..new_switch(id.0, name, network.into(), rate) });
        below.iter().zip(1..).for_each(|(end, number)| join(topology, [*end, End::Switch(id, number)], None));
        End::Switch(id, ports)
    };
    if ports.len() <= MOST_PORTS.into() {
        add(format!("{network}-switch"), ports, 0);
    } else {
        let rows = ports.chunks(usize::from(MOST_PORTS) - 1).zip(1..);
        let uplinks: Vec<End> = rows.map(|(row, number)| add(format!("{network}-switch{number}"), row, 1)).collect();
        add(format!("{network}-switch"), &uplinks, 0);
    }
}
