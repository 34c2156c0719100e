//! What a change of the fabric does to the ids in it.

use super::channel::Notice;
use super::exchange::passage;
use super::id::{Binding, Key, State};
use super::{ConnectionManager, EventKind, Host};
use crate::topology::{Link, PortId};

impl ConnectionManager {
    /// A fault changed the topology or what reaches what.
    pub fn topology_changed(&mut self, host: &mut dyn Host) {
        let keys = self.ids.keys();
        for &key in &keys {
            if let Some(binding) = self.ids[key].binding {
                self.check_binding(key, binding, host);
            }
        }
        for key in keys {
            self.check_passage(key, host);
        }
    }

    /// Whether an id refers to a slot of a port's GID table.
    pub fn holds_gid(&self, port: PortId, slot: usize) -> bool {
        self.ids.iter().filter_map(|id| id.binding).any(|binding| (binding.port, binding.slot) == (port, slot))
    }

    fn check_binding(&mut self, key: Key, binding: Binding, host: &mut dyn Host) {
        let topology = host.topology();
        if !topology.device(binding.port.device).present {
            let cause = format!("{} was removed", topology.device_name(binding.port.device));
            self.withdraw(key, host);
            (self.ids[key].state, self.ids[key].binding) = (State::DeviceRemoved, None);
            return self.post(key, Notice::failure(EventKind::DeviceRemoval, 0, cause), host);
        }
        let changed = binding.gid_index(topology).is_none();
        // Linux tells no id that its address was taken off the netdev.
        let netdev = topology.port(binding.port).netdev_on(binding.vlan);
        let is_told = binding.link != Link::Roce || netdev.is_some_and(|netdev| netdev.has(binding.sgid.to_ip()));
        if !std::mem::replace(&mut self.ids[key].address_changed, changed) && changed && is_told {
            let cause = format!("{} no longer has the GID {}", topology.port_name(binding.port), binding.sgid);
            self.post(key, Notice::failure(EventKind::AddrChange, 0, cause), host);
        }
        self.lose_memberships(key, binding, host);
    }

    /// Retries what was waiting for a way, and shortens the wait for an answer that can no longer come.
    fn check_passage(&mut self, key: Key, host: &mut dyn Host) {
        let id = &self.ids[key];
        if matches!(id.state, State::ResolvingAddress | State::ResolvingRoute) {
            if let Some((cause, timer)) = self.try_resolving(key, host).zip(self.ids[key].timer.as_mut()) {
                timer.cause = cause;
            }
            return;
        }
        if id.remote.is_none() || id.binding.is_none() {
            return;
        }
        let passage = passage(id, host);
        let peer = id.peer.and_then(|peer| self.ids.get(peer));
        let peer_may_answer = peer.is_some_and(|peer| peer.state != State::Closed || peer.unsent.is_some());
        let (awaits_answer, has_unsent) = (id.state.awaits_answer(), id.unsent.is_some());
        let stalled = id.timer.as_ref().is_some_and(|timer| timer.stalled);
        self.ids[key].cut_off = passage.is_err();
        match passage {
            _ if has_unsent => self.resend(key, host),
            Err(cause) if awaits_answer => self.stall(key, cause, host),
            Ok(()) if awaits_answer && stalled && peer_may_answer => self.await_answer(key, host),
            _ => {}
        }
    }
}
