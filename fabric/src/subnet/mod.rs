//! InfiniBand's subnets: links, switches and their forwarding tables, the agents that answer management datagrams in
//! every port, and the built-in subnet manager and administrator. There is no I/O and no clock here.
//!
//! What a host's port shows to programs stays in the [`Topology`], which this module edits. After each call, its owner
//! takes the [`Changes`] and the datagrams that have arrived, and passes them on.

mod admin;
mod agents;
mod counters;
mod flows;
mod forward;
mod links;
mod manager;
mod port;
#[cfg(test)]
mod tests;
mod transit;

use std::collections::VecDeque;

pub use counters::{Meter, Meters};
pub use port::Abilities;
use port::PortRecord;
use rustc_hash::{FxHashMap, FxHashSet};
pub use transit::Parted;

use crate::address::Lid;
use crate::mad::Datagram;
use crate::mad::layout::switch_info;
use crate::topology::{End, Manager, Port, PortId, PortState, SwitchId, Topology};
use crate::verbs::AsyncEvent;

/// A forwarding table's entry for a LID that leads nowhere.
const NO_PORT: u8 = 255;

/// Every InfiniBand network of a fabric, and the counters of all its ports.
pub struct Subnets {
    subnets: Vec<Subnet>,
    hosts: FxHashMap<PortId, PortRecord>,
    switches: Vec<SwitchRecord>,
    /// The blocks of tables that a manager may write and read back, and that change nothing else.
    tables: FxHashMap<agents::TableBlock, [u8; 64]>,
    counters: counters::Ledger,
    flows: flows::Flows,
    changes: Changes,
    arrivals: VecDeque<(PortId, Datagram)>,
    /// The switches that have yet to tell their manager of a link's change.
    traps_due: Vec<SwitchId>,
    last_trap: u32,
}

/// One network.
#[derive(Default)]
struct Subnet {
    hosts: Vec<PortId>,
    switches: Vec<SwitchId>,
    /// How many ports have their `issm` file open. The built-in manager stands by while any has.
    external_managers: usize,
    /// The LID that the built-in manager gives ports as their SM's.
    manager_lid: Lid,
    /// The built-in manager's sweeps and answers, which `sminfo` shows.
    activity: u32,
    groups: admin::Groups,
}

struct SwitchRecord {
    /// From port 0 on.
    ports: Vec<PortRecord>,
    /// The linear forwarding table: the way out for each LID.
    forwarding: Vec<u8>,
    /// The fields of SwitchInfo that can be written.
    info: [u8; switch_info::SIZE],
    /// The LID that the built-in manager gives it if that is free.
    usual_lid: Lid,
}

/// What the rest of the emulator has to follow.
#[derive(Debug, Default)]
pub struct Changes {
    /// Each host port that was edited, as it was before.
    pub ports: FxHashMap<PortId, Port>,
    /// In the order in which they happened.
    pub events: Vec<(PortId, AsyncEvent)>,
    /// The ports whose packets no longer get to where they did.
    pub cut_off: FxHashSet<PortId>,
    /// Whether any link or table has changed, so that lost packets may get through now.
    pub rerouted: bool,
}

impl Subnets {
    /// Plugs the cables in. With the built-in manager, the subnets are up on return.
    pub fn new(topology: &mut Topology) -> Self {
        let mut all = Self {
            subnets: Vec::new(),
            hosts: FxHashMap::default(),
            switches: Vec::new(),
            tables: FxHashMap::default(),
            counters: counters::Ledger::default(),
            flows: flows::Flows::new(topology),
            changes: Changes::default(),
            arrivals: VecDeque::new(),
            traps_due: Vec::new(),
            last_trap: 0,
        };
        all.enrol(topology);
        all.plug_in(topology);
        for subnet in 0..all.subnets.len() {
            all.sweep(topology, subnet, manager::Routes::Rebalance);
        }
        all.changes = Changes::default();
        all
    }

    /// Makes a record of every port and switch, with all links down.
    fn enrol(&mut self, topology: &Topology) {
        let mut numbers = FxHashMap::default();
        let mut number_of = |network, subnets: &mut Vec<Subnet>| {
            *numbers.entry(network).or_insert_with(|| {
                subnets.push(Subnet::default());
                subnets.len() - 1
            })
        };
        for (id, port) in topology.managed_ports() {
            let number = number_of(&port.network, &mut self.subnets);
            let subnet = &mut self.subnets[number];
            subnet.hosts.push(id);
            if subnet.manager_lid == Lid(0) {
                subnet.manager_lid = port.sm_lid;
            }
            let is_waiting = topology.wiring.manager == Manager::External && port.state == PortState::Init;
            let allowed = if is_waiting { PortState::Active } else { port.state };
            self.hosts.insert(id, PortRecord::new(number, port.rate(), allowed));
        }
        for (index, switch) in topology.wiring.switches.iter().enumerate() {
            let number = number_of(&switch.network, &mut self.subnets);
            self.subnets[number].switches.push(SwitchId(index));
            let mut ports =
                vec![PortRecord::new(number, switch.rate, PortState::Active); usize::from(switch.ports) + 1];
            ports[0].state = PortState::Active;
            let info = [0; switch_info::SIZE];
            self.switches.push(SwitchRecord { ports, forwarding: Vec::new(), info, usual_lid: switch.lid });
        }
    }

    /// Whether a port is on one of the subnets.
    pub fn manages(&self, port: PortId) -> bool {
        self.hosts.contains_key(&port)
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    /// The next datagram that has reached a host's port and is not for the port's own agents.
    pub fn take_arrival(&mut self) -> Option<(PortId, Datagram)> {
        self.arrivals.pop_front()
    }

    fn record(&self, end: End) -> &PortRecord {
        match end {
            End::Host(port) => &self.hosts[&port],
            End::Switch(switch, number) => &self.switches[switch.0].ports[usize::from(number)],
        }
    }

    fn record_mut(&mut self, end: End) -> &mut PortRecord {
        match end {
            End::Host(port) => self.hosts.get_mut(&port).expect("callers name only the ports of a subnet"),
            End::Switch(switch, number) => &mut self.switches[switch.0].ports[usize::from(number)],
        }
    }

    /// Another port of the same device or switch, if it has one with that number on a subnet.
    fn sibling(&self, end: End, number: u8) -> Option<End> {
        let exists = match end.sibling(number) {
            End::Host(port) => self.manages(port),
            End::Switch(switch, _) => usize::from(number) < self.switches[switch.0].ports.len(),
        };
        exists.then(|| end.sibling(number))
    }

    /// A host's port, to be changed.
    fn edit<'a>(&mut self, topology: &'a mut Topology, id: PortId) -> &'a mut Port {
        self.changes.ports.entry(id).or_insert_with(|| topology.port(id).clone());
        topology.port_mut(id)
    }

    /// Whether the built-in manager is in charge of a subnet.
    fn is_built_in(&self, topology: &Topology, subnet: usize) -> bool {
        topology.wiring.manager == Manager::BuiltIn && self.subnets[subnet].external_managers == 0
    }
}

/// The port that holds the LID and the keys: a host's own, or port 0 of a switch.
fn end_port(end: End) -> End {
    match end {
        End::Host(_) => end,
        End::Switch(..) => end.sibling(0),
    }
}

/// The LIDs that a port answers to; none before it was given one.
fn lids(topology: &Topology, end: End) -> std::ops::Range<u16> {
    let (base, lmc) = match end {
        End::Host(port) => (topology.port(port).lid, topology.port(port).lmc),
        End::Switch(switch, _) => (topology.switch(switch).lid, 0),
    };
    if is_unicast(base) { base.0..base.0 + (1 << lmc) } else { 0..0 }
}

fn base_lid(topology: &Topology, end: End) -> Lid {
    Lid(lids(topology, end).start)
}

/// One more than the last unicast LID.
const UNICAST_END: u16 = 0xc000;

fn is_unicast(lid: Lid) -> bool {
    (1..UNICAST_END).contains(&lid.0)
}
