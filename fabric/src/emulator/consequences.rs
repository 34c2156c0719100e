//! Has a fault show everywhere at once: in sysfs, queries, events, routes and the connection manager.

use std::io;

use super::Emulator;
use super::faults::{Action, Changer, Consequence, Origin, Transition};
use crate::VerbError;
use crate::control::FileKind;
use crate::topology::{Netdev, PortId};
use crate::verbs::{AsyncEvent, Verb};

impl Emulator {
    /// Applies or plans a fault, given in the words of `fakeverbs fault`.
    pub(super) fn fault(&mut self, words: &[String], origin: Origin) -> Result<(), VerbError> {
        let action = self.faults.plan(self.network.topology(), words, origin)?;
        action.map_or(Ok(()), |action| self.act(action, &words.join(" ")))
    }

    pub(super) fn run_planned_faults(&mut self) {
        if self.faults.rules.take_spent() {
            self.update_watch();
        }
        if self.objects.has_been_used() {
            self.faults.start_clock(self.now);
        }
        while let Some((action, text)) = self.faults.take_due(self.now) {
            if let Err(error) = self.act(action, &text) {
                self.journal.fault(&text, Some(error.cause.clone()));
                self.warnings.push(format!("the fault \"{text}\" failed: {}", error.cause));
            }
        }
    }

    fn act(&mut self, action: Action, text: &str) -> Result<(), VerbError> {
        let is_held = |port, slot| self.objects.holds_gid(port, slot) || self.cm.holds_gid(port, slot);
        let consequences = self.faults.act(self.now, Changer::new(&mut self.network, &is_held), action, text)?;
        self.journal.fault(text, None);
        self.update_watch();
        self.spread(consequences)
            .map_err(|error| VerbError::system("the fault is in effect, but sysfs does not show it", error))
    }

    /// A program has changed a port's netdevs in the node's own network stack.
    pub(super) fn follow_netdevs(&mut self, port: PortId, [before, after]: [Vec<Netdev>; 2]) {
        let node = self.network.topology().nodes.get(port.device.node.0);
        let known = node.and_then(|node| node.devices.get(port.device.index)?.port(port.number));
        let keeps_own = |netdevs: &[Netdev]| netdevs.first().is_some_and(|own| own.vlan.is_none());
        if known.is_none_or(|port| port.netdev.is_none()) || !keeps_own(&before) || !keeps_own(&after) {
            return;
        }
        let is_held = |port, slot| self.objects.holds_gid(port, slot) || self.cm.holds_gid(port, slot);
        let mut changer = Changer::new(&mut self.network, &is_held);
        changer.follow(&Transition { port, before, after });
        let consequences = changer.consequences;
        // Trees that can't be written now are repaired later.
        let _ = self.spread(consequences);
    }

    /// Carries out what follows from a change to the network. It never waits for a program, which may be stopped.
    pub(super) fn spread(&mut self, consequences: Vec<Consequence>) -> io::Result<()> {
        // Before any event tells of the change, no route may ignore it.
        self.board.advance_epoch();
        let mut shown = Ok(());
        for consequence in consequences {
            match consequence {
                Consequence::NodeChanged(id, old) => {
                    shown = shown.and(self.environment.node_changed(id, &old, self.network.topology().node(id)));
                }
                Consequence::Netdevs(Transition { port, after, .. }) => self.environment.netdevs_changed(port, after),
                Consequence::PortEvent(port, event) => self.objects.raise_on_device(port.device, event, port.number),
                // As on hardware, its queue pairs just stop: nothing is flushed.
                Consequence::Removed(device) => {
                    self.objects.raise_on_device(device, AsyncEvent::DeviceFatal, 0);
                    let is_its = |kind| {
                        let port = self.management_port(device.node, kind);
                        kind == FileKind::Uverbs(device.index) || port.is_some_and(|port| port.device == device)
                    };
                    for file in self.files.on_node(device.node, is_its) {
                        self.revoke(file, "the device was removed");
                    }
                }
                // The node falls silent before its processes end, so that no farewell gets out.
                Consequence::Crashed(node) => {
                    self.with_cm(|cm, host| cm.topology_changed(host));
                    self.environment.node_crashed(node);
                    for file in self.files.on_node(node, |kind| kind != FileKind::Admin) {
                        self.revoke(file, "the node has crashed");
                    }
                }
            }
        }
        self.try_lost_ways();
        self.pass_datagrams();
        shown
    }

    /// Packets that were lost may get through now.
    pub(super) fn try_lost_ways(&mut self) {
        self.with_cm(|cm, host| cm.topology_changed(host));
        self.queues.wake_stalled(self.now);
    }

    /// Tells the processes which data-path verbs to announce.
    pub(super) fn update_watch(&mut self) {
        let traced = [Verb::PostSend, Verb::PostRecv, Verb::PostSrqRecv, Verb::ReqNotifyCq, Verb::AdviseMr];
        let traced = traced.into_iter().filter(|_| self.settings.trace);
        // Without chaos a captured request is done when its post returns, as any other is.
        let captured = (self.settings.pcap && !self.settings.chaos).then_some(Verb::PostSend);
        let counted = || self.faults.rules.watched();
        self.board.watch(counted().chain(traced).chain(captured).collect(), counted().collect());
    }
}
