//! What faults change in the network, and what the rest of the emulator must then do.

use std::mem::{discriminant, replace};

use super::netdevs::Transition;
use super::rules::RuleId;
use crate::address::{Lid, Pkey};
use crate::fault::Fault;
use crate::network::{Managed, Network, Partition};
use crate::subnet::{Abilities, Parted, Subnets};
use crate::topology::{Counter, DeviceId, End, GidEntry, Node, NodeId, Port, PortId, PortState, SwitchId, Topology};
use crate::verbs::AsyncEvent;
use crate::{VerbError, require};

/// One thing that faults change, with a value for it. Setting the value that it had ends a fault.
pub enum Setting {
    State(End, PortState),
    Powered(SwitchId, bool),
    Abilities(End, Abilities),
    Present(DeviceId, bool),
    Lid(PortId, Lid),
    Gid(PortId, usize, Option<GidEntry>),
    Pkey(PortId, usize, Pkey),
    Crashed(NodeId, bool),
    Parted(Partition, bool),
    Netdevs(Transition),
    Disarmed(RuleId),
}

/// What follows from a change to the network.
pub enum Consequence {
    /// The node was like this before.
    NodeChanged(NodeId, Box<Node>),
    PortEvent(PortId, AsyncEvent),
    Removed(DeviceId),
    Crashed(NodeId),
    /// A fault has changed netdevs, and the node's own network stack must follow.
    Netdevs(Transition),
}

impl Setting {
    pub fn is_about_the_same_as(&self, other: &Self) -> bool {
        use Setting::*;
        discriminant(self) == discriminant(other)
            && match (self, other) {
                (State(a, _) | Abilities(a, _), State(b, _) | Abilities(b, _)) => a == b,
                (Powered(a, _), Powered(b, _)) => a == b,
                (Lid(a, _), Lid(b, _)) => a == b,
                (Gid(a, i, _) | Pkey(a, i, _), Gid(b, j, _) | Pkey(b, j, _)) => (a, i) == (b, j),
                (Present(a, _), Present(b, _)) => a == b,
                (Crashed(a, _), Crashed(b, _)) => a == b,
                (Parted(a, _), Parted(b, _)) => a == b,
                _ => false,
            }
    }
}

pub type IsHeld<'a> = &'a dyn Fn(PortId, usize) -> bool;

/// Changes a network, and collects the consequences.
pub struct Changer<'a> {
    pub network: &'a mut Network,
    /// Whether an object refers to a slot of a port's GID table.
    pub is_held: IsHeld<'a>,
    pub consequences: Vec<Consequence>,
    /// Whether the switches no longer take some packets where they did, and whether they may take more.
    pub has_cut_off: bool,
    pub has_rerouted: bool,
}

impl<'a> Changer<'a> {
    pub fn new(network: &'a mut Network, is_held: IsHeld<'a>) -> Self {
        Self { network, is_held, consequences: Vec::new(), has_cut_off: false, has_rerouted: false }
    }

    /// Lets `change` work on the InfiniBand subnets.
    pub fn manage<T>(&mut self, change: impl FnOnce(&mut Subnets, &mut Topology, Parted<'_>) -> T) -> T {
        let (result, Managed { nodes, events, has_cut_off, has_rerouted }) = self.network.manage(change);
        self.consequences.extend(nodes.into_iter().map(|(id, old)| Consequence::NodeChanged(id, Box::new(old))));
        self.consequences.extend(events.into_iter().map(|(port, event)| Consequence::PortEvent(port, event)));
        self.has_cut_off |= has_cut_off;
        self.has_rerouted |= has_rerouted;
        result
    }

    /// A port has power while its device is present and its node has not crashed.
    fn follow_power(&mut self, node: NodeId) {
        let is_running = !self.network.has_crashed(node);
        self.manage(|subnets, topology, _| {
            for port in Vec::from_iter(topology.node(node).port_ids(node)) {
                subnets.power_port(topology, port, is_running && topology.device(port.device).present);
            }
        });
    }

    /// Makes a change, and gives the setting that it replaced. Rules are not the network's, and are left alone.
    pub fn set(&mut self, setting: Setting) -> Setting {
        match setting {
            Setting::State(End::Host(id), state) if !self.network.is_managed(id) => {
                Setting::State(End::Host(id), self.set_unmanaged_state(id, state))
            }
            Setting::State(end, state) => {
                Setting::State(end, self.manage(|all, topology, _| all.allow(topology, end, state)))
            }
            Setting::Powered(id, on) => {
                Setting::Powered(id, self.manage(|all, topology, _| all.power_switch(topology, id, on)))
            }
            Setting::Abilities(end, left) => {
                Setting::Abilities(end, self.manage(|all, topology, _| all.impair(topology, end, left)))
            }
            Setting::Present(id, present) => {
                let (old, _) =
                    self.change_node(id.node, |topology| replace(&mut topology.device_mut(id).present, present));
                self.consequences.extend((old && !present).then_some(Consequence::Removed(id)));
                self.follow_power(id.node);
                Setting::Present(id, old)
            }
            Setting::Lid(id, lid) => {
                let old = self.change_port(id, Some(AsyncEvent::LidChange), |port| {
                    port.lid = if port.lid == Lid(0) { port.lid } else { lid };
                    replace(&mut port.reserved_lid, lid)
                });
                self.manage(|subnets, topology, _| subnets.readdress(topology, id));
                Setting::Lid(id, old)
            }
            Setting::Gid(id, index, entry) => self.change_port(id, Some(AsyncEvent::GidChange), |port| {
                Setting::Gid(id, index, set_slot(&mut port.gids, index, entry))
            }),
            Setting::Pkey(id, index, pkey) => self.change_port(id, Some(AsyncEvent::PkeyChange), |port| {
                Setting::Pkey(id, index, set_slot(&mut port.pkeys, index, pkey))
            }),
            Setting::Crashed(node, crashed) => {
                self.consequences.extend(crashed.then_some(Consequence::Crashed(node)));
                let old = self.network.set_crashed(node, crashed);
                self.follow_power(node);
                Setting::Crashed(node, old)
            }
            Setting::Parted(sides, parted) => {
                let old = self.network.set_parted(&sides, parted);
                Setting::Parted(sides, old)
            }
            Setting::Netdevs(transition) => {
                let made = self.follow(&transition);
                self.consequences.push(Consequence::Netdevs(made.clone()));
                Setting::Netdevs(made.reversed())
            }
            Setting::Disarmed(_) => setting,
        }
    }

    /// The flag is false if nothing changed.
    pub(super) fn change_node<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Topology) -> T) -> (T, bool) {
        let (result, old) = self.network.change(id, change);
        let changed = old.is_some();
        self.consequences.extend(old.map(|old| Consequence::NodeChanged(id, Box::new(old))));
        (result, changed)
    }

    fn change_port<T>(&mut self, id: PortId, event: Option<AsyncEvent>, change: impl FnOnce(&mut Port) -> T) -> T {
        let (result, changed) = self.change_node(id.device.node, |topology| change(topology.port_mut(id)));
        self.consequences.extend(event.filter(|_| changed).map(|event| Consequence::PortEvent(id, event)));
        result
    }

    fn set_unmanaged_state(&mut self, id: PortId, state: PortState) -> PortState {
        let port = self.network.topology().port(id);
        if port.state_when_up.is_some() {
            return self.change_port(id, None, |port| port.state_when_up.replace(state)).unwrap_or(state);
        }
        let event = port_event(port.state, state);
        self.network.count(End::Host(id), Counter::LinkDowned, (event == Some(AsyncEvent::PortErr)).into());
        self.change_port(id, event, |port| replace(&mut port.state, state))
    }
}

pub fn port_event(old: PortState, new: PortState) -> Option<AsyncEvent> {
    let event = if new == PortState::Active { AsyncEvent::PortActive } else { AsyncEvent::PortErr };
    (old != new && [old, new].contains(&PortState::Active)).then_some(event)
}

/// Refuses a LID that is in use. The grammar can't tell, because LIDs change.
pub fn check(topology: &Topology, fault: &Fault) -> Result<(), VerbError> {
    let Fault::Lid(id, lid) = *fault else { return Ok(()) };
    let port = topology.port(id);
    let range = |base: Lid, lmc: u8| u32::from(base.0)..u32::from(base.0) + (1 << lmc);
    let new = range(lid, port.lmc);
    for (other_id, other) in
        topology.ports().filter(|(other_id, other)| *other_id != id && other.network == port.network)
    {
        let taken = range(other.reserved_lid, other.lmc);
        require!(
            new.end <= taken.start || taken.end <= new.start,
            EINVAL,
            "LID {lid} belongs to {}",
            topology.port_name(other_id)
        );
    }
    Ok(())
}

/// Sets a slot of a table whose empty end is left out, and gives what it held.
fn set_slot<T: Clone + Default + PartialEq>(table: &mut Vec<T>, index: usize, value: T) -> T {
    if index >= table.len() && value != T::default() {
        table.resize(index + 1, T::default());
    }
    table.get_mut(index).map(|slot| replace(slot, value)).unwrap_or_default()
}
