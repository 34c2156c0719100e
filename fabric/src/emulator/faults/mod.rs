//! Applies faults, so that each shows everywhere at once: sysfs, queries, events, routes and the connection manager.

use std::io;
use std::mem::{discriminant, replace};

use rustc_hash::FxHashSet;

use super::Emulator;
use super::rules::RuleId;
use crate::address::{Lid, Pkey};
use crate::control::{FileId, FileKind};
use crate::fault::Fault;
use crate::topology::{DeviceId, GidEntry, GidType, Link, NodeId, Port, PortId, PortState, Topology};
use crate::verbs::{AsyncEvent, Verb};
use crate::{VerbError, require};

mod schedule;

pub use schedule::Planned;

/// One thing that faults change, with a value for it. Setting the value that it had ends a fault.
enum Setting {
    State(PortId, PortState),
    Present(DeviceId, bool),
    Lid(PortId, Lid),
    Gid(PortId, usize, Option<GidEntry>),
    Pkey(PortId, usize, Pkey),
    Crashed(NodeId, bool),
    Parted([FxHashSet<NodeId>; 2], bool),
    Disarmed(RuleId),
}

impl Setting {
    fn is_about_the_same_as(&self, other: &Self) -> bool {
        use Setting::*;
        discriminant(self) == discriminant(other)
            && match (self, other) {
                (State(a, _) | Lid(a, _), State(b, _) | Lid(b, _)) => a == b,
                (Gid(a, i, _) | Pkey(a, i, _), Gid(b, j, _) | Pkey(b, j, _)) => (a, i) == (b, j),
                (Present(a, _), Present(b, _)) => a == b,
                (Crashed(a, _), Crashed(b, _)) => a == b,
                (Parted(a, _), Parted(b, _)) => is_same_partition(a, b),
                _ => false,
            }
    }
}

fn is_same_partition([a, b]: &[FxHashSet<NodeId>; 2], [c, d]: &[FxHashSet<NodeId>; 2]) -> bool {
    (a, b) == (c, d) || (a, b) == (d, c)
}

impl Emulator {
    /// Applies a fault, and gives what would end it.
    fn apply(&mut self, fault: Fault, shown: &mut io::Result<()>) -> Option<Setting> {
        let setting = match fault {
            Fault::Link(port, up) => Setting::State(port, if up { PortState::Active } else { PortState::Down }),
            Fault::Device(device, present) => Setting::Present(device, present),
            Fault::Lid(port, lid) => Setting::Lid(port, lid),
            Fault::Gid(id, index, gid) => {
                let port = self.topology().port(id);
                let usual = if port.link == Link::Roce { GidType::RoceV2 } else { GidType::Ib };
                let kind = port.gid(index).map_or(usual, |old| old.kind);
                Setting::Gid(id, index, gid.map(|gid| GidEntry { gid, kind }))
            }
            Fault::Pkey(port, index, pkey) => Setting::Pkey(port, index, pkey),
            Fault::Crash(node) => Setting::Crashed(node, true),
            Fault::Boot(node) => Setting::Crashed(node, false),
            Fault::Partition(sides) => Setting::Parted(sides.map(FxHashSet::from_iter), true),
            Fault::Rule(rule) => return Some(Setting::Disarmed(self.rules.arm(rule))),
            Fault::Heal => {
                self.network.partitions.clear();
                self.planned.forget_endings(|ending| matches!(ending, Setting::Parted(..)));
                return None;
            }
            Fault::Clear => {
                self.rules.disarm(None);
                self.planned.forget_starts();
                self.planned.forget_endings(|ending| matches!(ending, Setting::Disarmed(_)));
                return None;
            }
        };
        // The later of two faults on one thing decides when it ends, and the earlier what it returns to.
        let earlier = self.planned.forget_endings(|ending| ending.is_about_the_same_as(&setting));
        let old = self.set(setting, shown);
        Some(earlier.unwrap_or(old))
    }

    /// Makes a change, and gives the setting that it replaced.
    fn set(&mut self, setting: Setting, shown: &mut io::Result<()>) -> Setting {
        match setting {
            Setting::State(id, state) => Setting::State(id, self.set_state(id, state, shown)),
            Setting::Present(id, present) => Setting::Present(id, self.set_present(id, present, shown)),
            Setting::Lid(id, lid) => self.change_port(id, Some(AsyncEvent::LidChange), shown, |port| {
                port.lid = if port.lid == Lid(0) { port.lid } else { lid };
                Setting::Lid(id, replace(&mut port.reserved_lid, lid))
            }),
            Setting::Gid(id, index, entry) => self.change_port(id, Some(AsyncEvent::GidChange), shown, |port| {
                Setting::Gid(id, index, set_slot(&mut port.gids, index, entry))
            }),
            Setting::Pkey(id, index, pkey) => self.change_port(id, Some(AsyncEvent::PkeyChange), shown, |port| {
                Setting::Pkey(id, index, set_slot(&mut port.pkeys, index, pkey))
            }),
            Setting::Crashed(node, true) => Setting::Crashed(node, self.crash(node)),
            Setting::Crashed(node, false) => Setting::Crashed(node, self.network.crashed.remove(&node)),
            Setting::Parted(sides, parted) => {
                let partitions = &mut self.network.partitions;
                let old = partitions.extract_if(.., |other| is_same_partition(other, &sides)).count() != 0;
                partitions.extend(parted.then(|| sides.clone()));
                Setting::Parted(sides, old)
            }
            Setting::Disarmed(rule) => {
                self.rules.disarm(Some(rule));
                setting
            }
        }
    }

    /// Has every route, connection and waiting request take a change into account.
    fn spread_change(&mut self) {
        self.update_watch();
        self.board.advance_epoch();
        self.with_cm(|cm, host| cm.topology_changed(host));
        for key in self.qps.keys().copied().collect::<Vec<_>>() {
            self.wake_if_stalled(key);
        }
    }

    /// Tells the processes which data-path verbs to announce.
    pub(super) fn update_watch(&mut self) {
        let traced = [Verb::PostSend, Verb::PostRecv, Verb::PostSrqRecv, Verb::ReqNotifyCq, Verb::AdviseMr];
        let traced = traced.into_iter().filter(|_| self.settings.trace);
        let audited = [Verb::PostSend, Verb::PollCq].into_iter().filter(|_| self.settings.strict);
        self.board.watch(self.rules.watched().chain(traced).chain(audited).collect());
    }

    /// Refuses a LID that is in use. The grammar can't tell, because LIDs change.
    fn check_fault(&self, fault: &Fault) -> Result<(), VerbError> {
        let Fault::Lid(id, lid) = *fault else { return Ok(()) };
        let (topology, port) = (self.topology(), self.topology().port(id));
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

    /// Changes a node and shows that. The flag is false if nothing changed.
    fn change_node<T>(
        &mut self,
        id: NodeId,
        shown: &mut io::Result<()>,
        change: impl FnOnce(&mut Topology) -> T,
    ) -> (T, bool) {
        let old = self.topology().node(id).clone();
        let result = change(&mut self.network.topology);
        let new = self.network.topology.node(id);
        if *new == old {
            return (result, false);
        }
        *shown = self.environment.node_changed(id, &old, new);
        self.network.sweep();
        // Before any event tells of the change, no route may ignore it.
        self.board.advance_epoch();
        (result, true)
    }

    fn change_port<T>(
        &mut self,
        id: PortId,
        event: Option<AsyncEvent>,
        shown: &mut io::Result<()>,
        change: impl FnOnce(&mut Port) -> T,
    ) -> T {
        let (result, changed) = self.change_node(id.device.node, shown, |topology| change(topology.port_mut(id)));
        if let Some(event) = event.filter(|_| changed) {
            self.raise_on_device(id.device, event, id.number);
        }
        result
    }

    fn set_state(&mut self, id: PortId, state: PortState, shown: &mut io::Result<()>) -> PortState {
        let (topology, port) = (self.topology(), self.topology().port(id));
        let neighbours = topology.ports().filter(|(_, other)| other.network == port.network);
        let manager = neighbours.map(|(_, other)| other.sm_lid).find(|lid| *lid != Lid(0));
        let event = match (port.state, state) {
            (_, PortState::Active) => Some(AsyncEvent::PortActive),
            (PortState::Active, _) => Some(AsyncEvent::PortErr),
            _ => None,
        };
        self.change_port(id, event, shown, |port| {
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

    fn files_where(&self, wanted: impl Fn(FileKind, NodeId) -> bool) -> Vec<FileId> {
        let wanted = |file: &super::File| matches!(file.opened, Some((kind, Some(node))) if wanted(kind, node));
        self.files.iter().filter(|(_, file)| wanted(file)).map(|(id, _)| *id).collect()
    }

    /// As on hardware, a removed device's queue pairs just stop: nothing is flushed.
    fn set_present(&mut self, id: DeviceId, present: bool, shown: &mut io::Result<()>) -> bool {
        let (old, _) =
            self.change_node(id.node, shown, |topology| replace(&mut topology.device_mut(id).present, present));
        if old && !present {
            self.raise_on_device(id, AsyncEvent::DeviceFatal, 0);
            for file in self.files_where(|kind, node| (kind, node) == (FileKind::Uverbs(id.index), id.node)) {
                self.revoke(file, "the device was removed");
            }
        }
        old
    }

    /// The node falls silent before its processes end, so that no farewell gets out. True if it had crashed already.
    fn crash(&mut self, id: NodeId) -> bool {
        let old = !self.network.crashed.insert(id);
        self.spread_change();
        self.environment.node_crashed(id);
        for file in self.files_where(|kind, node| kind != FileKind::Admin && node == id) {
            self.revoke(file, "the node has crashed");
        }
        old
    }
}

/// Sets a slot of a table whose empty end is left out, and gives what it held.
fn set_slot<T: Clone + Default + PartialEq>(table: &mut Vec<T>, index: usize, value: T) -> T {
    if index >= table.len() && value != T::default() {
        table.resize(index + 1, T::default());
    }
    table.get_mut(index).map(|slot| replace(slot, value)).unwrap_or_default()
}
