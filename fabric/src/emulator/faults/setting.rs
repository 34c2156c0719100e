//! What faults change in the network, and what the rest of the emulator must then do.

use std::mem::{discriminant, replace};

use super::rules::RuleId;
use crate::address::{Lid, Pkey};
use crate::fault::Fault;
use crate::network::{Network, Partition};
use crate::topology::{DeviceId, GidEntry, Link, Node, NodeId, Port, PortId, PortState, Topology};
use crate::verbs::AsyncEvent;
use crate::{VerbError, require};

/// One thing that faults change, with a value for it. Setting the value that it had ends a fault.
pub enum Setting {
    State(PortId, PortState),
    Present(DeviceId, bool),
    Lid(PortId, Lid),
    Gid(PortId, usize, Option<GidEntry>),
    Pkey(PortId, usize, Pkey),
    Crashed(NodeId, bool),
    Parted(Partition, bool),
    Disarmed(RuleId),
}

/// What follows from a change to the network.
pub enum Consequence {
    /// The node was like this before.
    NodeChanged(NodeId, Box<Node>),
    PortEvent(PortId, AsyncEvent),
    Removed(DeviceId),
    Crashed(NodeId),
}

impl Setting {
    pub fn is_about_the_same_as(&self, other: &Self) -> bool {
        use Setting::*;
        discriminant(self) == discriminant(other)
            && match (self, other) {
                (State(a, _) | Lid(a, _), State(b, _) | Lid(b, _)) => a == b,
                (Gid(a, i, _) | Pkey(a, i, _), Gid(b, j, _) | Pkey(b, j, _)) => (a, i) == (b, j),
                (Present(a, _), Present(b, _)) => a == b,
                (Crashed(a, _), Crashed(b, _)) => a == b,
                (Parted(a, _), Parted(b, _)) => a == b,
                _ => false,
            }
    }
}

/// Changes a network, and collects the consequences.
pub struct Changer<'a> {
    pub network: &'a mut Network,
    pub consequences: Vec<Consequence>,
}

impl Changer<'_> {
    /// Makes a change, and gives the setting that it replaced. Rules are not the network's, and are left alone.
    pub fn set(&mut self, setting: Setting) -> Setting {
        match setting {
            Setting::State(id, state) => Setting::State(id, self.set_state(id, state)),
            Setting::Present(id, present) => {
                let (old, _) =
                    self.change_node(id.node, |topology| replace(&mut topology.device_mut(id).present, present));
                self.consequences.extend((old && !present).then_some(Consequence::Removed(id)));
                Setting::Present(id, old)
            }
            Setting::Lid(id, lid) => self.change_port(id, Some(AsyncEvent::LidChange), |port| {
                port.lid = if port.lid == Lid(0) { port.lid } else { lid };
                Setting::Lid(id, replace(&mut port.reserved_lid, lid))
            }),
            Setting::Gid(id, index, entry) => self.change_port(id, Some(AsyncEvent::GidChange), |port| {
                Setting::Gid(id, index, set_slot(&mut port.gids, index, entry))
            }),
            Setting::Pkey(id, index, pkey) => self.change_port(id, Some(AsyncEvent::PkeyChange), |port| {
                Setting::Pkey(id, index, set_slot(&mut port.pkeys, index, pkey))
            }),
            Setting::Crashed(node, crashed) => {
                self.consequences.extend(crashed.then_some(Consequence::Crashed(node)));
                Setting::Crashed(node, self.network.set_crashed(node, crashed))
            }
            Setting::Parted(sides, parted) => {
                let old = self.network.set_parted(&sides, parted);
                Setting::Parted(sides, old)
            }
            Setting::Disarmed(_) => setting,
        }
    }

    /// The flag is false if nothing changed.
    fn change_node<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Topology) -> T) -> (T, bool) {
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

    fn set_state(&mut self, id: PortId, state: PortState) -> PortState {
        let (topology, port) = (self.network.topology(), self.network.topology().port(id));
        let neighbours = topology.ports().filter(|(_, other)| other.network == port.network);
        let manager = neighbours.map(|(_, other)| other.sm_lid).find(|lid| *lid != Lid(0));
        let event = match (port.state, state) {
            (_, PortState::Active) => Some(AsyncEvent::PortActive),
            (PortState::Active, _) => Some(AsyncEvent::PortErr),
            _ => None,
        };
        self.change_port(id, event, |port| {
            match state {
                PortState::Active if port.link == Link::Infiniband && port.lid == Lid(0) => {
                    (port.lid, port.sm_lid) = (port.reserved_lid, manager.unwrap_or(port.reserved_lid));
                }
                PortState::Init => (port.lid, port.sm_lid) = (Lid(0), Lid(0)),
                _ => {}
            }
            replace(&mut port.state, state)
        })
    }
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
