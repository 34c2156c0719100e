//! Changes to a port's netdevs, and what the port makes of them.

use super::setting::{Changer, Consequence, port_event};
use crate::topology::{Counter, End, Netdev, NetdevChange, PortId, PortState, Topology, VlanId, undo};
use crate::verbs::AsyncEvent;

/// A port's netdevs before a change and after it, each with the port's own first.
#[derive(Clone)]
pub struct Transition {
    pub port: PortId,
    pub before: Vec<Netdev>,
    pub after: Vec<Netdev>,
}

impl Transition {
    /// What a change would make of the netdevs as they are now, or why Linux would refuse it.
    pub fn of(topology: &Topology, port: PortId, vlan: Option<VlanId>, change: NetdevChange) -> Result<Self, String> {
        let before: Vec<Netdev> = topology.port(port).netdevs().cloned().collect();
        let target = before.iter().position(|netdev| netdev.vlan == vlan).ok_or("the netdev is gone")?;
        let node = topology.node(port.device.node);
        let highest = node.port_netdevs().map(|netdev| netdev.ifindex).fold(node.management.ifindex, u32::max);
        let mut after = before.clone();
        change.apply(&mut after, target, highest + 1)?;
        Ok(Self { port, before, after })
    }

    pub fn reversed(self) -> Self {
        Self { before: self.after, after: self.before, ..self }
    }
}

impl Changer<'_> {
    /// Makes the changes that a transition shows, and leaves all else as it is. Gives what that came to.
    pub fn follow(&mut self, Transition { port: id, before, after }: &Transition) -> Transition {
        let (id, old) = (*id, self.network.topology().port(*id));
        let (old_state, then): (_, Vec<Netdev>) = (old.state, old.netdevs().cloned().collect());
        let (mut now, is_held) = (then.clone(), self.is_held);
        undo(&mut now, after, before);
        let adopt = |topology: &mut Topology| topology.port_mut(id).adopt(now.clone(), |slot| is_held(id, slot));
        let (written, _) = self.change_node(id.device.node, adopt);
        let event = port_event(old_state, self.network.topology().port(id).state);
        let is_down = old_state == PortState::Active && event.is_some();
        self.network.count(End::Host(id), Counter::LinkDowned, is_down.into());
        let events = event.into_iter().chain(std::iter::repeat_n(AsyncEvent::GidChange, written));
        self.consequences.extend(events.map(|event| Consequence::PortEvent(id, event)));
        Transition { port: id, before: then, after: now }
    }
}
