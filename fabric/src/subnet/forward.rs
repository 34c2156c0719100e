//! Follows a packet through the switches' forwarding tables.

use super::{NO_PORT, Subnets, lids};
use crate::address::Lid;
use crate::mad::layout::switch_info;
use crate::topology::{Counter, End, PortId, PortState, SwitchId, Topology};

/// Which links a packet may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    /// Only active ones.
    Data,
    /// VL15, which works as soon as a link is up.
    Management,
}

/// Where a packet was dropped, and why.
#[derive(Clone, Copy, Debug)]
pub(super) enum Loss {
    /// It came into a switch by this port.
    NoRoute(End),
    /// It was to leave by this port.
    DeadLink(End),
    Circle(End),
    /// It reached a host's port that has another LID.
    Misdelivered(End),
}

impl Subnets {
    /// Where a packet for `dlid` ends: the port by which it comes into its destination. `cross` sees each link, as
    /// its way out and its way in. A packet from a switch's port starts inside that switch.
    pub(super) fn walk(
        &self,
        topology: &Topology,
        from: End,
        dlid: Lid,
        lane: Lane,
        mut cross: impl FnMut(End, End),
    ) -> Result<End, Loss> {
        let mut at = from;
        for hop in 0..self.switches.len() + 2 {
            if lids(topology, at).contains(&dlid.0) {
                return Ok(at);
            }
            let way_out = match at {
                End::Host(_) if hop == 0 => at,
                End::Host(_) => return Err(Loss::Misdelivered(at)),
                End::Switch(switch, _) => self.way_out(switch, dlid).ok_or(Loss::NoRoute(at))?,
            };
            at = self.far_end(way_out, lane).ok_or(Loss::DeadLink(way_out))?;
            cross(way_out, at);
        }
        Err(Loss::Circle(at))
    }

    fn way_out(&self, id: SwitchId, dlid: Lid) -> Option<End> {
        let switch = &self.switches[id.0];
        let is_below_top = u64::from(dlid.0) <= switch_info::LINEAR_TOP.get(&switch.info);
        let number = *switch.forwarding.get(usize::from(dlid.0)).filter(|_| is_below_top)?;
        self.sibling(End::Switch(id, 0), number).filter(|_| ![0, NO_PORT].contains(&number))
    }

    /// The other end of a port's cable, if the link carries this lane.
    pub(super) fn far_end(&self, way_out: End, lane: Lane) -> Option<End> {
        let near = self.record(way_out);
        let peer = near.peer()?;
        let far = self.record(peer);
        let passes = match lane {
            Lane::Management => near.is_up() && far.is_up(),
            Lane::Data => near.state == PortState::Active && matches!(far.state, PortState::Armed | PortState::Active),
        };
        passes.then_some(peer)
    }

    /// Checks that data which `from` sends to `dlid` gets to `to`. A switch that drops it counts that.
    ///
    /// # Errors
    /// With where it is lost, in words.
    pub fn forward(&mut self, topology: &Topology, from: PortId, dlid: Lid, to: PortId) -> Result<(), String> {
        if !self.manages(from) {
            return Ok(());
        }
        match self.hop_to(topology, End::Host(from), dlid, Lane::Data)? {
            end if end == End::Host(to) => Ok(()),
            other => Err(format!("the switches take LID {dlid} to {}", topology.end_name(other))),
        }
    }

    /// The port by which a packet comes into its destination.
    pub(super) fn hop_to(&mut self, topology: &Topology, from: End, dlid: Lid, lane: Lane) -> Result<End, String> {
        self.walk(topology, from, dlid, lane, |_, _| {}).map_err(|loss| {
            if lane == Lane::Data {
                self.count_loss(loss);
            }
            self.describe(topology, loss, dlid)
        })
    }

    fn count_loss(&mut self, loss: Loss) {
        match loss {
            Loss::NoRoute(end) | Loss::Circle(end) if end.number() != 0 => {
                self.count(end, Counter::RcvSwitchRelayErrors, 1);
            }
            Loss::DeadLink(end @ End::Switch(..)) => self.count(end, Counter::XmitDiscards, 1),
            _ => {}
        }
    }

    fn describe(&self, topology: &Topology, loss: Loss, dlid: Lid) -> String {
        let unit = |end| match end {
            End::Host(port) => topology.port_name(port),
            End::Switch(switch, _) => format!("switch {}", topology.switch(switch).name),
        };
        match loss {
            Loss::NoRoute(end) => format!("{} has no route to LID {dlid}", unit(end)),
            Loss::Circle(end) => format!("the routes to LID {dlid} run in a circle through {}", unit(end)),
            Loss::Misdelivered(end) => format!("packets for LID {dlid} end at {}, which has another LID", unit(end)),
            Loss::DeadLink(end) => format!("the way to LID {dlid} is {}", self.describe_dead_link(topology, end)),
        }
    }

    pub(super) fn describe_dead_link(&self, topology: &Topology, end: End) -> String {
        let name = topology.end_name(end);
        let Some(peer) = self.record(end).peer() else { return format!("{name}, which has no cable") };
        let is_up = self.far_end(end, Lane::Management).is_some();
        let state = if is_up { "no subnet manager has made active" } else { "is down" };
        format!("the link from {name} to {}, which {state}", topology.end_name(peer))
    }
}
