//! Links going up and down: by faults, by power, and by a manager's order.

use super::manager::Routes;
use super::port::{Abilities, Plug};
use super::{Subnets, end_port};
use crate::address::Lid;
use crate::mad::layout::{port_info, switch_info};
use crate::topology::{Counter, End, Manager, PortId, PortState, SwitchId, Topology};
use crate::verbs::AsyncEvent;

impl Subnets {
    /// Joins the ports that have a cable, and trains the links.
    pub(super) fn plug_in(&mut self, topology: &mut Topology) {
        for (index, cable) in topology.wiring.cables.iter().enumerate() {
            let is_loose =
                topology.wiring.manager == Manager::BuiltIn && cable.ends.iter().all(|end| matches!(end, End::Host(_)));
            let [a, b] = cable.ends;
            for (end, peer) in [(a, b), (b, a)] {
                let record = self.record_mut(end);
                record.plug = Some(Plug { cable: index, peer, is_loose });
                if !is_loose {
                    record.supported = Abilities::up_to(cable.rate);
                    record.enabled = record.supported;
                }
                if let End::Host(host) = peer {
                    port_info::NEIGHBOR_MTU.set(&mut record.info, topology.port(host).active_mtu as u8);
                }
            }
        }
        for index in 0..topology.wiring.cables.len() {
            for end in topology.wiring.cables[index].ends {
                self.train(topology, end);
            }
        }
        self.traps_due.clear();
    }

    /// Cuts a port's cable (`Down`), mends it (`Active`), or mends it and hides the port from the built-in manager
    /// (`Init`). Gives the value that undoes this.
    pub fn allow(&mut self, topology: &mut Topology, end: End, state: PortState) -> PortState {
        let old = self.record(end).allowed;
        let partner = self.record(end).partner();
        let was_cut = partner.is_some_and(|partner| self.record(partner).allowed == PortState::Down);
        self.record_mut(end).allowed = state;
        if state != PortState::Down {
            for end in partner.into_iter().chain([end]) {
                self.set_disabled(topology, end, false);
            }
            if let Some(partner) = partner.filter(|_| was_cut) {
                self.record_mut(partner).allowed = PortState::Active;
            }
        }
        self.train(topology, end);
        if let (End::Host(port), PortState::Init) = (end, state) {
            self.unconfigure(topology, port);
        }
        self.settle(topology, end);
        if was_cut { PortState::Down } else { old }
    }

    fn unconfigure(&mut self, topology: &mut Topology, id: PortId) {
        if self.hosts[&id].is_up() {
            self.set_state(topology, End::Host(id), PortState::Init);
        }
        let port = self.edit(topology, id);
        port.lid = Lid(0);
        port.sm_lid = Lid(0);
    }

    /// Limits the widths and speeds of a port's link, without taking it down. Gives the limit that it had.
    pub fn impair(&mut self, topology: &mut Topology, end: End, left: Abilities) -> Abilities {
        let partner = self.record(end).partner().unwrap_or(end);
        let old = self.record(end).unimpaired;
        for end in [end, partner] {
            self.record_mut(end).unimpaired = left;
        }
        self.train(topology, end);
        self.settle(topology, end);
        old
    }

    /// Says whether a host's port has power: its device is present, and its node has not crashed.
    pub fn power_port(&mut self, topology: &mut Topology, port: PortId, powered: bool) {
        if self.hosts.get(&port).is_some_and(|record| record.powered != powered) {
            self.set_powered(topology, End::Host(port), powered);
            self.settle(topology, End::Host(port));
        }
    }

    /// Turns a switch off, or on with empty tables. Gives whether it was on.
    pub fn power_switch(&mut self, topology: &mut Topology, id: SwitchId, powered: bool) -> bool {
        if topology.switch(id).powered == powered {
            return powered;
        }
        let switch = topology.switch_mut(id);
        switch.powered = powered;
        switch.lid = Lid(0);
        let record = &mut self.switches[id.0];
        record.forwarding.clear();
        record.info.fill(0);
        self.tables.retain(|block, _| end_port(block.port) != End::Switch(id, 0));
        for number in 0..=topology.switch(id).ports {
            self.set_powered(topology, End::Switch(id, number), powered);
        }
        self.settle(topology, End::Switch(id, 0));
        !powered
    }

    fn set_powered(&mut self, topology: &mut Topology, end: End, powered: bool) {
        self.record_mut(end).powered = powered;
        if powered {
            self.set_disabled(topology, end, false);
            self.record_mut(end).reset();
        }
        if end.number() != 0 {
            self.train(topology, end);
        }
        if let (End::Host(port), true) = (end, powered) {
            self.edit(topology, port).state = self.hosts[&port].state;
        }
    }

    /// Follows a change of a port's LID that came from outside.
    pub fn readdress(&mut self, topology: &mut Topology, port: PortId) {
        if self.manages(port) {
            self.settle(topology, End::Host(port));
        }
    }

    pub(super) fn set_disabled(&mut self, topology: &mut Topology, end: End, disabled: bool) {
        let was_disabled = std::mem::replace(&mut self.record_mut(end).disabled, disabled);
        if let (End::Host(port), true) = (end, was_disabled != disabled) {
            self.edit(topology, port).disabled = disabled;
        }
    }

    /// Takes a link down, and lets it come up again if it can.
    pub(super) fn bounce(&mut self, topology: &mut Topology, end: End) {
        for end in self.record(end).partner().into_iter().chain([end]) {
            self.set_state(topology, end, PortState::Down);
        }
        self.train(topology, end);
    }

    /// Brings a link up at the best rate that both ends offer, or takes it down if there is none.
    pub(super) fn train(&mut self, topology: &mut Topology, end: End) {
        let ends = [end, self.record(end).partner().unwrap_or(end)];
        let [near, far] = ends.map(|end| self.record(end).offer());
        let rate = near.zip(far).and_then(|(near, far)| near.and(far).best());
        for end in ends {
            let Some(rate) = rate else {
                self.set_state(topology, end, PortState::Down);
                continue;
            };
            self.record_mut(end).rate = rate;
            if let End::Host(id) = end
                && topology.port(id).rate() != rate
            {
                let port = self.edit(topology, id);
                port.active_width = rate.width;
                port.active_speed = rate.speed;
            }
            if !self.record(end).is_up() {
                self.set_state(topology, end, PortState::Init);
            }
        }
        if let Some(plug) = self.record(end).plug {
            let is_whole = self.record(plug.peer).is_up();
            topology.wiring.cables[plug.cable].active = rate.filter(|_| is_whole);
        }
    }

    pub(super) fn set_state(&mut self, topology: &mut Topology, end: End, state: PortState) {
        let old = std::mem::replace(&mut self.record_mut(end).state, state);
        if old == state {
            return;
        }
        if state == PortState::Down {
            self.count(end, Counter::LinkDowned, 1);
        }
        match end {
            End::Host(_) if !self.record(end).powered => {}
            End::Host(id) => {
                self.edit(topology, id).state = state;
                match (old, state) {
                    (_, PortState::Active) => self.changes.events.push((id, AsyncEvent::PortActive)),
                    (PortState::Active, _) => self.changes.events.push((id, AsyncEvent::PortErr)),
                    _ => {}
                }
            }
            End::Switch(id, _) if [old, state].contains(&PortState::Down) => {
                switch_info::STATE_CHANGE.set(&mut self.switches[id.0].info, true);
                self.traps_due.push(id);
            }
            End::Switch(..) => {}
        }
        self.changes.rerouted = true;
        if old == PortState::Active || state == PortState::Active {
            self.flows.doubt(..);
        }
    }

    /// Lets the subnet's manager react to a change of the links at `end`.
    pub(super) fn settle(&mut self, topology: &mut Topology, end: End) {
        // Routes that still work stay put when a link goes, and are spread out again when one comes.
        let has_new_link = matches!(end, End::Switch(..)) && self.record(end).is_up() && self.record(end).powered;
        let routes = if has_new_link { Routes::Rebalance } else { Routes::Keep };
        self.sweep(topology, self.record(end).subnet, routes);
        self.send_link_traps(topology);
        self.flows.doubt(..);
        self.follow_flows(topology);
    }
}
