//! Applies faults, so that each shows everywhere at once: sysfs, queries, events, routes and the connection manager.

use std::collections::BTreeMap;
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::Kernel;
use super::rules::RuleId;
use crate::address::Lid;
use crate::control::{FileId, FileKind};
use crate::fault::{self, Fault, Plan};
use crate::topology::{DeviceId, GidEntry, GidType, Link, NodeId, PortId, PortState};
use crate::verbs::{AsyncEvent, Verb};
use crate::{VerbError, require};

enum Action {
    Start(Plan),
    /// The end of a fault that had `--for`.
    Apply(Fault),
    Disarm(RuleId),
    Rejoin([FxHashSet<NodeId>; 2]),
}

/// The faults that are still to start or to end.
#[derive(Default)]
pub struct Planned {
    actions: BTreeMap<(Instant, u64), (Action, String)>,
    count: u64,
}

impl Planned {
    fn add(&mut self, due: Instant, action: Action, text: String) {
        self.count += 1;
        self.actions.insert((due, self.count), (action, text));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.actions.first_key_value().map(|((due, _), _)| *due)
    }
}

impl Kernel {
    /// Applies or plans a fault, given in the words of `fakeverbs fault`.
    pub(super) fn fault(&mut self, words: &[String]) -> Result<(), VerbError> {
        let plan =
            fault::parse(words, self.topology()).map_err(|error| VerbError::new(libc::EINVAL, error.to_string()))?;
        let text = words.join(" ");
        match plan.after {
            Some(after) => self.planned.add(Instant::now() + after, Action::Start(plan), text),
            None => return self.act(Action::Start(plan), &text),
        }
        Ok(())
    }

    pub(super) fn run_planned_faults(&mut self, now: Instant) {
        while let Some(first) = self.planned.actions.first_entry().filter(|first| first.key().0 <= now) {
            let (action, text) = first.remove();
            if let Err(error) = self.act(action, &text) {
                self.record_fault(&text, Some(error.cause));
            }
        }
    }

    fn act(&mut self, action: Action, text: &str) -> Result<(), VerbError> {
        if let Action::Start(Plan { fault: Fault::Lid(port, lid), .. }) = action {
            self.check_lid(port, lid)?;
        }
        self.record_fault(text, None);
        let mut shown = Ok(());
        match action {
            Action::Start(plan) => {
                let ending = self.apply(plan.fault, &mut shown);
                if let Some((lasting, ending)) = plan.lasting.zip(ending) {
                    self.planned.add(Instant::now() + lasting, ending, format!("end of {text}"));
                }
            }
            Action::Apply(fault) => _ = self.apply(fault, &mut shown),
            Action::Disarm(rule) => self.rules.disarm(Some(rule)),
            Action::Rejoin(sides) => self.network.partitions.retain(|other| *other != sides),
        }
        self.update_watch();
        self.board.advance_epoch();
        self.with_cm(|cm, host| cm.topology_changed(host));
        for key in self.qps.keys().copied().collect::<Vec<_>>() {
            self.wake_if_stalled(key);
        }
        shown.map_err(|error| VerbError::system("the fault is in effect, but sysfs does not show it", error))
    }

    /// Tells the processes which data-path verbs to announce.
    pub(super) fn update_watch(&mut self) {
        let traced = [Verb::PostSend, Verb::PostRecv, Verb::PostSrqRecv, Verb::ReqNotifyCq, Verb::AdviseMr];
        let traced = traced.into_iter().filter(|_| self.settings.trace);
        let audited = [Verb::PostSend, Verb::PollCq].into_iter().filter(|_| self.settings.strict);
        self.board.watch(self.rules.watched().chain(traced).chain(audited).collect());
    }

    fn check_lid(&self, id: PortId, lid: Lid) -> Result<(), VerbError> {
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

    /// Applies a fault, and gives what would end it.
    fn apply(&mut self, fault: Fault, shown: &mut std::io::Result<()>) -> Option<Action> {
        let ending = match fault {
            Fault::Link(port, up) => {
                self.set_link(port, up, shown);
                Fault::Link(port, !up)
            }
            Fault::Device(device, present) => {
                self.set_present(device, present, shown);
                Fault::Device(device, !present)
            }
            Fault::Lid(id, lid) => {
                let old = self.topology().port(id).reserved_lid;
                self.change_port(id, AsyncEvent::LidChange, shown, |port| {
                    port.reserved_lid = lid;
                    port.lid = if port.lid == Lid(0) { port.lid } else { lid };
                });
                Fault::Lid(id, old)
            }
            Fault::Gid(id, index, gid) => {
                let old = self.topology().port(id).gid(index);
                self.change_port(id, AsyncEvent::GidChange, shown, |port| {
                    let kind =
                        old.map_or(if port.link == Link::Roce { GidType::RoceV2 } else { GidType::Ib }, |old| old.kind);
                    port.gids.resize(port.gids.len().max(index + 1), None);
                    port.gids[index] = gid.map(|gid| GidEntry { gid, kind });
                });
                Fault::Gid(id, index, old.map(|old| old.gid))
            }
            Fault::Pkey(id, index, pkey) => {
                let old = self.topology().port(id).pkeys.get(index).copied().unwrap_or_default();
                self.change_port(id, AsyncEvent::PkeyChange, shown, |port| {
                    port.pkeys.resize(port.pkeys.len().max(index + 1), Default::default());
                    port.pkeys[index] = pkey;
                });
                Fault::Pkey(id, index, old)
            }
            Fault::Crash(node) => {
                self.crash(node);
                Fault::Boot(node)
            }
            Fault::Partition(sides) => {
                let sides = sides.map(FxHashSet::from_iter);
                self.network.partitions.push(sides.clone());
                return Some(Action::Rejoin(sides));
            }
            Fault::Rule(rule) => return Some(Action::Disarm(self.rules.arm(rule))),
            Fault::Boot(node) => {
                self.network.crashed.remove(&node);
                return None;
            }
            Fault::Heal => {
                self.network.partitions.clear();
                return None;
            }
            Fault::Clear => {
                self.rules.disarm(None);
                return None;
            }
        };
        Some(Action::Apply(ending))
    }

    /// Changes a node and shows that. False if nothing changed.
    fn change_node(
        &mut self,
        id: NodeId,
        shown: &mut std::io::Result<()>,
        change: impl FnOnce(&mut crate::topology::Topology),
    ) -> bool {
        let old = self.topology().node(id).clone();
        change(&mut self.network.topology);
        let new = self.network.topology.node(id);
        if *new == old {
            return false;
        }
        *shown = self.environment.node_changed(id, &old, new);
        self.network.sweep();
        // Before any event tells of the change, no route may ignore it.
        self.board.advance_epoch();
        true
    }

    fn change_port(
        &mut self,
        id: PortId,
        event: AsyncEvent,
        shown: &mut std::io::Result<()>,
        change: impl FnOnce(&mut crate::topology::Port),
    ) {
        if self.change_node(id.device.node, shown, |topology| change(topology.port_mut(id))) {
            self.raise_on_device(id.device, event, id.number);
        }
    }

    fn set_link(&mut self, id: PortId, up: bool, shown: &mut std::io::Result<()>) {
        let network = &self.topology().port(id).network;
        let managers =
            self.topology().ports().filter(|(_, other)| other.network == *network).map(|(_, other)| other.sm_lid);
        let manager = managers.into_iter().find(|lid| *lid != Lid(0));
        let event = if up { AsyncEvent::PortActive } else { AsyncEvent::PortErr };
        self.change_port(id, event, shown, |port| {
            port.state = if up { PortState::Active } else { PortState::Down };
            if up && port.link == Link::Infiniband && port.lid == Lid(0) {
                (port.lid, port.sm_lid) = (port.reserved_lid, manager.unwrap_or(port.reserved_lid));
            }
        });
    }

    fn files_where(&self, wanted: impl Fn(FileKind, NodeId) -> bool) -> Vec<FileId> {
        let wanted = |file: &super::File| matches!(file.opened, Some((kind, Some(node))) if wanted(kind, node));
        self.files.iter().filter(|(_, file)| wanted(file)).map(|(id, _)| *id).collect()
    }

    /// As on hardware, a removed device's queue pairs just stop: nothing is flushed.
    fn set_present(&mut self, id: DeviceId, present: bool, shown: &mut std::io::Result<()>) {
        if self.change_node(id.node, shown, |topology| topology.device_mut(id).present = present) && !present {
            self.raise_on_device(id, AsyncEvent::DeviceFatal, 0);
            for file in self.files_where(|kind, node| (kind, node) == (FileKind::Uverbs(id.index), id.node)) {
                self.revoke(file, "the device was removed");
            }
        }
    }

    /// The node falls silent before its processes end, so that no farewell gets out.
    fn crash(&mut self, id: NodeId) {
        self.network.crashed.insert(id);
        self.board.advance_epoch();
        self.with_cm(|cm, host| cm.topology_changed(host));
        self.environment.node_crashed(id);
        for file in self.files_where(|kind, node| kind != FileKind::Admin && node == id) {
            self.revoke(file, "the node has crashed");
        }
    }
}
