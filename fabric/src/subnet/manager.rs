//! The built-in subnet manager: it gives out LIDs, makes ports active, and routes by the fewest hops.
//!
//! It needs no datagrams and no time, so it also looks after the parts of a subnet that are cut off from its port.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{NO_PORT, Subnets, UNICAST_END, base_lid, lids};
use crate::address::Lid;
use crate::mad::layout::{port_info, switch_info};
use crate::topology::{End, PortId, PortState, SwitchId, Topology};

/// What a sweep does with routes that are still among the shortest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routes {
    Keep,
    Rebalance,
}

/// A switch as routing sees it. Switches go by their place in the subnet's list.
#[derive(Default)]
struct Junction {
    /// Each active port that leads to a switch, with that switch.
    neighbours: Vec<(u8, usize)>,
    /// Each LID that ends here, with its port.
    lids: Vec<(u16, u8)>,
}

impl Subnets {
    /// Configures a subnet for its links as they are now, unless another manager is in charge.
    pub(super) fn sweep(&mut self, topology: &mut Topology, subnet: usize, routes: Routes) {
        if !self.is_built_in(topology, subnet) {
            return;
        }
        self.subnets[subnet].activity = self.subnets[subnet].activity.wrapping_add(1);
        let (hosts, switches) = (self.subnets[subnet].hosts.clone(), self.subnets[subnet].switches.clone());
        for &port in &hosts {
            if self.awaits_activation(End::Host(port)) {
                self.activate_host(topology, subnet, port);
            }
        }
        self.address_switches(topology, subnet);
        for &switch in &switches {
            for end in (1..=topology.switch(switch).ports).map(|number| End::Switch(switch, number)) {
                if self.awaits_activation(end) {
                    self.set_state(topology, end, PortState::Active);
                }
            }
            switch_info::STATE_CHANGE.set(&mut self.switches[switch.0].info, false);
        }
        self.traps_due.retain(|switch| self.switches[switch.0].ports[0].subnet != subnet);
        self.route(topology, &switches, routes);
    }

    fn awaits_activation(&self, end: End) -> bool {
        let record = self.record(end);
        let is_allowed = |end| self.record(end).allowed == PortState::Active;
        matches!(record.state, PortState::Init | PortState::Armed)
            && is_allowed(end)
            && record.partner().is_none_or(is_allowed)
    }

    fn activate_host(&mut self, topology: &mut Topology, subnet: usize, id: PortId) {
        if lids(topology, End::Host(id)).is_empty() {
            let lid = self.lid_for_host(topology, subnet, id);
            let port = self.edit(topology, id);
            port.lid = lid;
            port.reserved_lid = lid;
        }
        let manager_lid = &mut self.subnets[subnet].manager_lid;
        if *manager_lid == Lid(0) {
            *manager_lid = topology.port(id).lid;
        }
        if topology.port(id).sm_lid == Lid(0) {
            self.edit(topology, id).sm_lid = *manager_lid;
        }
        self.set_state(topology, End::Host(id), PortState::Active);
    }

    /// The port's reserved LID, unless another manager has given that away meanwhile.
    fn lid_for_host(&self, topology: &Topology, subnet: usize, id: PortId) -> Lid {
        let others = self.subnets[subnet].hosts.iter().filter(|other| **other != id);
        let taken: FxHashSet<u16> = others.flat_map(|other| claimed_lids(topology, *other)).collect();
        let count = 1 << topology.port(id).lmc;
        let candidates =
            [topology.port(id).reserved_lid.0].into_iter().chain((count..UNICAST_END).step_by(count.into()));
        let is_free = |base: &u16| *base != 0 && (*base..*base + count).all(|lid| !taken.contains(&lid));
        Lid(candidates.filter(|base| *base < UNICAST_END).find(is_free).unwrap_or(0))
    }

    /// Switches yield to hosts, whose LIDs programs depend on.
    fn address_switches(&mut self, topology: &mut Topology, subnet: usize) {
        let subnet = &self.subnets[subnet];
        let mut taken: FxHashSet<u16> = subnet.hosts.iter().flat_map(|port| claimed_lids(topology, *port)).collect();
        let mut lacking = Vec::new();
        for &id in &subnet.switches {
            let lid = topology.switch(id).lid;
            let wanted = if lid == Lid(0) { self.switches[id.0].usual_lid } else { lid };
            if wanted == Lid(0) || !taken.insert(wanted.0) {
                lacking.push(id);
            }
            self.switches[id.0].usual_lid = wanted;
        }
        // A stated `sm_lid` that no host has is that of a manager in a switch.
        let candidates = [subnet.manager_lid.0].into_iter().chain(1..UNICAST_END);
        let mut free = candidates.filter(|lid| (1..UNICAST_END).contains(lid) && taken.insert(*lid));
        for id in lacking {
            self.switches[id.0].usual_lid = Lid(free.next().unwrap_or(0));
        }
        for &id in &subnet.switches {
            let record = &mut self.switches[id.0];
            if topology.switch(id).powered {
                topology.switch_mut(id).lid = record.usual_lid;
                port_info::SM_LID.set(&mut record.ports[0].info, subnet.manager_lid.0);
            }
        }
    }

    fn junctions(&self, topology: &Topology, switches: &[SwitchId]) -> Vec<Junction> {
        let places: FxHashMap<SwitchId, usize> = switches.iter().copied().zip(0..).collect();
        let junction = |&id: &SwitchId| {
            let mut junction = Junction::default();
            junction.lids.extend(lids(topology, End::Switch(id, 0)).map(|lid| (lid, 0)));
            for (port, number) in self.switches[id.0].ports.iter().zip(0..=u8::MAX) {
                match port.peer().filter(|_| port.state == PortState::Active) {
                    Some(End::Switch(other, _)) => junction.neighbours.push((number, places[&other])),
                    Some(host) => junction.lids.extend(lids(topology, host).map(|lid| (lid, number))),
                    None => {}
                }
            }
            junction
        };
        switches.iter().map(junction).collect()
    }

    /// Fills the forwarding tables. Where several ways are equally short, successive LIDs take them in turn.
    fn route(&mut self, topology: &Topology, switches: &[SwitchId], routes: Routes) {
        let junctions = self.junctions(topology, switches);
        let top = junctions.iter().flat_map(|junction| &junction.lids).map(|(lid, _)| *lid).max().unwrap_or(0);
        let mut tables = vec![vec![NO_PORT; usize::from(top) + 1]; switches.len()];
        let (mut turn, mut ways) = (0, Vec::new());
        for (goal, ending) in junctions.iter().enumerate() {
            let hops = hops_to(&junctions, goal);
            for (place, (junction, table)) in junctions.iter().zip(&mut tables).enumerate() {
                ways.clear();
                ways.extend(junction.neighbours.iter().filter(|(_, next)| hops[*next] < hops[place]).map(|way| way.0));
                let old = &self.switches[switches[place].0].forwarding;
                for (&(lid, last_port), turn) in ending.lids.iter().zip(turn..) {
                    let kept = old.get(usize::from(lid)).filter(|port| routes == Routes::Keep && ways.contains(port));
                    table[usize::from(lid)] = match kept {
                        _ if place == goal => last_port,
                        Some(port) => *port,
                        None if ways.is_empty() => NO_PORT,
                        None => ways[turn % ways.len()],
                    };
                }
            }
            // The switch's own LID carries no data, so the next switch's hosts carry on where these left off.
            turn += ending.lids.len().saturating_sub(1);
        }
        for (&id, table) in switches.iter().zip(tables).filter(|(id, _)| topology.switch(**id).powered) {
            let record = &mut self.switches[id.0];
            record.forwarding = table;
            switch_info::LINEAR_TOP.set(&mut record.info, top);
        }
    }

    /// The port that the built-in manager is said to run on.
    pub(super) fn manager_port(&self, topology: &Topology, subnet: usize) -> Option<End> {
        let lid = self.subnets[subnet].manager_lid;
        let mut ports = self.end_ports(subnet);
        ports.find(|end| base_lid(topology, *end) == lid).or_else(|| self.end_ports(subnet).next())
    }

    /// The ports that have LIDs: the hosts', and port 0 of each switch.
    pub(super) fn end_ports(&self, subnet: usize) -> impl Iterator<Item = End> {
        let subnet = &self.subnets[subnet];
        let switches = subnet.switches.iter().map(|id| End::Switch(*id, 0));
        subnet.hosts.iter().copied().map(End::Host).chain(switches)
    }
}

/// The LIDs that a host's port has, or else will have when it comes up.
fn claimed_lids(topology: &Topology, id: PortId) -> std::ops::Range<u16> {
    let (port, own) = (topology.port(id), lids(topology, End::Host(id)));
    if own.is_empty() { port.reserved_lid.0..port.reserved_lid.0.saturating_add(1 << port.lmc) } else { own }
}

/// How many links lie between each switch and `goal`.
fn hops_to(junctions: &[Junction], goal: usize) -> Vec<usize> {
    let mut hops = vec![usize::MAX; junctions.len()];
    hops[goal] = 0;
    let mut queue = VecDeque::from([goal]);
    while let Some(place) = queue.pop_front() {
        for &(_, next) in &junctions[place].neighbours {
            if hops[next] == usize::MAX {
                hops[next] = hops[place] + 1;
                queue.push_back(next);
            }
        }
    }
    hops
}
