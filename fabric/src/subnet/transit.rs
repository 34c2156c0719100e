//! Carries a management datagram to its destination, by LID or by directed route, and an agent's answer back.

use super::forward::Lane;
use super::{Subnets, base_lid, end_port, lids};
use crate::address::{Lid, Pkey};
use crate::mad::layout::{common, directed};
use crate::mad::{Class, Datagram, GSI_QKEY, Mad, PERMISSIVE_LID, Refusal};
use crate::topology::{End, NodeId, PortId, PortState, Topology};

/// Whether a fault drops the packets between two nodes.
pub type Parted<'a> = &'a dyn Fn(NodeId, NodeId) -> bool;

/// A directed route has 64 entries, and the first is unused.
const MOST_HOPS: u64 = 63;

/// A datagram at its destination, addressed for an answer.
struct Arrived {
    /// The port by which it came in.
    at: End,
    datagram: Datagram,
}

impl Subnets {
    /// Sends a datagram from a host's port. It and any answer may then be among the arrivals.
    ///
    /// # Errors
    /// With where it or its answer was lost, in words.
    pub fn send(
        &mut self,
        topology: &mut Topology,
        from: PortId,
        mut datagram: Datagram,
        parted: Parted,
    ) -> Result<(), String> {
        if self.serve_as_manager(topology, from, &mut datagram) {
            self.arrivals.push_back((from, datagram));
            return Ok(());
        }
        let Arrived { at, datagram } = self.carry(topology, End::Host(from), datagram)?;
        if let End::Host(to) = at
            && !datagram.mad.class().is_smp()
            && parted(from.device.node, to.device.node)
        {
            let [from, to] = [from, to].map(|port| &topology.node(port.device.node).name);
            return Err(format!("a partition separates {from} from {to}"));
        }
        match at {
            _ if self.is_for_agent(topology, at, &datagram.mad) => self.ask_agent(topology, at, datagram),
            End::Host(port) => {
                self.arrivals.push_back((port, datagram));
                Ok(())
            }
            End::Switch(..) => self.refuse_at(topology, at, datagram),
        }
    }

    /// Answers a datagram that has arrived at a host's port, where no program takes it.
    ///
    /// # Errors
    /// If it is of a kind that gets no such answer, or the answer is lost.
    pub fn refuse(&mut self, topology: &Topology, port: PortId, datagram: Datagram) -> Result<(), String> {
        self.refuse_at(topology, End::Host(port), datagram)
    }

    fn refuse_at(&mut self, topology: &Topology, at: End, mut datagram: Datagram) -> Result<(), String> {
        if !datagram.mad.is_get_or_set() {
            return Err(format!("nothing at {} takes it", topology.end_name(end_port(at))));
        }
        datagram.mad = Mad::packet(datagram.mad.bytes());
        datagram.mad.respond(Err(Refusal::BadAttribute));
        self.deliver(topology, at, datagram)
    }

    /// Sends what a port's own agent has to say. Only a host has any use for that.
    pub(super) fn deliver(&mut self, topology: &Topology, from: End, datagram: Datagram) -> Result<(), String> {
        if let Arrived { at: End::Host(port), datagram } = self.carry(topology, from, datagram)? {
            self.arrivals.push_back((port, datagram));
        }
        Ok(())
    }

    fn ask_agent(&mut self, topology: &mut Topology, at: End, mut request: Datagram) -> Result<(), String> {
        // An agent answers before its port acts, so the answer gets out even if the request takes the link down.
        let mut envelope = request.clone();
        envelope.mad.respond(Ok(()));
        let way_back = self.carry(topology, at, envelope);
        self.serve_as_agent(topology, at, &mut request.mad)?;
        let outcome = way_back.as_ref().map(drop).map_err(|cause| format!("the answer was lost: {cause}"));
        if let Ok(Arrived { at: End::Host(port), mut datagram }) = way_back {
            if request.mad.class() == Class::DIRECTED {
                request.mad.set(directed::HOP_POINTER, 0u8);
            }
            datagram.mad = request.mad;
            self.arrivals.push_back((port, datagram));
        }
        self.send_link_traps(topology);
        self.follow_flows(topology);
        outcome
    }

    fn carry(&mut self, topology: &Topology, from: End, datagram: Datagram) -> Result<Arrived, String> {
        let class = datagram.mad.class();
        if datagram.mad.get(common::BASE_VERSION) != 1 {
            return Err(format!("its base version is {}, not 1", datagram.mad.get(common::BASE_VERSION)));
        }
        if datagram.qpn != u32::from(!class.is_smp()) {
            return Err(format!("class {:#04x} does not go to QP {}", class.0, datagram.qpn));
        }
        match class {
            Class::DIRECTED if datagram.mad.get(directed::RETURNING) == 0 => self.go_out(topology, from, datagram),
            Class::DIRECTED => self.go_back(topology, from, datagram),
            Class::SUBNET => self.go_by_lid(topology, from, datagram, Lane::Management),
            _ => self.go_to_general_services(topology, from, datagram),
        }
    }

    fn go_by_lid(&mut self, topology: &Topology, from: End, sent: Datagram, lane: Lane) -> Result<Arrived, String> {
        let at = self.hop_to(topology, from, sent.lid, lane)?;
        let own = lids(topology, from);
        let lid = Lid(own.start + u16::from(sent.path_bits) % (own.len() as u16).max(1));
        let path_bits = (sent.lid.0 - base_lid(topology, at).0) as u8;
        Ok(Arrived { at, datagram: Datagram { lid, path_bits, ..sent } })
    }

    /// Unlike an SMP, a datagram for QP 1 needs active ports, the Q_Key and a partition in common.
    fn go_to_general_services(&mut self, topology: &Topology, from: End, sent: Datagram) -> Result<Arrived, String> {
        if self.record(end_port(from)).state != PortState::Active {
            return Err(format!("port {} is not active", topology.end_name(from)));
        }
        // A Q_Key with its top bit set stands for the sending QP's own.
        if sent.qkey >> 31 == 0 {
            return Err(format!("its Q_Key is {:#x}, not {GSI_QKEY:#x}", sent.qkey));
        }
        let pkey = self.pkeys(topology, from).get(usize::from(sent.pkey_index)).copied().unwrap_or_default();
        let mut arrived = self.go_by_lid(topology, from, sent, Lane::Data)?;
        let index = self.pkeys(topology, arrived.at).iter().position(|own: &Pkey| own.admits(pkey));
        let refusal = || format!("{} has no pkey that admits {pkey}", topology.end_name(end_port(arrived.at)));
        arrived.datagram.pkey_index = index.ok_or_else(refusal)? as u16;
        Ok(arrived)
    }

    /// Leaves a device or switch by the port that a directed route names.
    fn hop(&self, topology: &Topology, at: End, number: u8, is_first: bool) -> Result<End, String> {
        let name = || topology.end_name(at);
        let way_out = match at {
            End::Host(port) if is_first && number == port.number => at,
            End::Host(_) => return Err(format!("the directed route goes on from {}, which is no switch", name())),
            End::Switch(..) => (self.sibling(at, number))
                .ok_or_else(|| format!("the directed route comes in by {} and names port {number}", name()))?,
        };
        let dead = || format!("the directed route takes {}", self.describe_dead_link(topology, way_out));
        self.far_end(way_out, Lane::Management).ok_or_else(dead)
    }

    /// A directed route may start and end with a stretch that is routed by LID.
    fn go_out(&mut self, topology: &Topology, from: End, mut datagram: Datagram) -> Result<Arrived, String> {
        let hops = checked_hops(&datagram.mad, |_| 0)?;
        let [slid, dlid] = [directed::SLID, directed::DLID].map(|field| Lid(datagram.mad.get(field) as u16));
        let mut at = match slid {
            PERMISSIVE_LID => from,
            _ => self.hop_to(topology, from, datagram.lid, Lane::Management)?,
        };
        for hop in 1..=hops {
            at = self.hop(topology, at, datagram.mad.part(directed::INITIAL_PATH)[hop], hop == 1 && at == from)?;
            datagram.mad.part_mut(directed::RETURN_PATH)[hop] = at.number();
        }
        datagram.mad.set(directed::HOP_POINTER, hops as u8 + 1);
        datagram.lid = PERMISSIVE_LID;
        if dlid != PERMISSIVE_LID {
            datagram.lid = base_lid(topology, at);
            at = self.hop_to(topology, at, dlid, Lane::Management)?;
        }
        Ok(Arrived { at, datagram })
    }

    fn go_back(&mut self, topology: &Topology, from: End, mut datagram: Datagram) -> Result<Arrived, String> {
        let hops = checked_hops(&datagram.mad, |hops| hops + 1)?;
        let [slid, dlid] = [directed::SLID, directed::DLID].map(|field| Lid(datagram.mad.get(field) as u16));
        let mut at = match dlid {
            PERMISSIVE_LID => from,
            _ => self.hop_to(topology, from, datagram.lid, Lane::Management)?,
        };
        for hop in (1..=hops).rev() {
            at = self.hop(topology, at, datagram.mad.part(directed::RETURN_PATH)[hop], hop == hops && at == from)?;
        }
        datagram.mad.set(directed::HOP_POINTER, 0u8);
        datagram.lid = PERMISSIVE_LID;
        if slid != PERMISSIVE_LID {
            datagram.lid = base_lid(topology, at);
            at = self.hop_to(topology, at, slid, Lane::Management)?;
        }
        Ok(Arrived { at, datagram })
    }
}

/// A directed route's length, if its pointer is where one of that length starts.
fn checked_hops(mad: &Mad, start: impl Fn(u64) -> u64) -> Result<usize, String> {
    let (hops, pointer) = (mad.get(directed::HOP_COUNT), mad.get(directed::HOP_POINTER));
    if hops > MOST_HOPS || pointer != start(hops) {
        return Err(format!("its directed route has {hops} hops, and starts at hop {pointer}"));
    }
    Ok(hops as usize)
}
