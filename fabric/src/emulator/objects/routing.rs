//! Finds the responder of a request, with every check that does not depend on the request itself.

use super::Objects;
use super::qp::Qp;
use crate::address::{AddressVector, Lid, Mtu, Pkey, Qpn};
use crate::engine::{GrhSpec, Route, RouteSpec};
use crate::ids::{QpId, QueueId};
use crate::network::Network;
use crate::tap::Envelope;
use crate::topology::{Link, PortId, efa};
use crate::verbs::{Access, AsyncEvent, Destination, QpState, Transport, Work};

/// Why a request has no route.
pub enum Unrouted {
    /// Its packets are dropped, so nothing answers.
    Silence(String),
    /// The `XRC_RECV` queue pair refuses it.
    Invalid(QpId, String),
}

impl From<String> for Unrouted {
    fn from(cause: String) -> Self {
        Self::Silence(cause)
    }
}

impl Unrouted {
    pub fn into_cause(self) -> String {
        let (Self::Silence(cause) | Self::Invalid(_, cause)) = self;
        cause
    }
}

impl Qp {
    /// The port that a connected QP's address names.
    pub fn addressee(&self, network: &Network) -> Option<PortId> {
        self.iwarp_peer.or_else(|| network.addressee(self.port(), &self.attrs.av).ok())
    }

    pub fn pkey(&self, network: &Network) -> Pkey {
        *network.topology().port(self.port()).pkeys.get(usize::from(self.attrs.pkey_index)).unwrap_or(&Pkey(0))
    }

    /// The headers of its packets to the QP `to` at `av`.
    pub fn envelope(&self, network: &Network, av: &AddressVector, to: Qpn) -> Envelope {
        let far = self.iwarp_peer.or_else(|| network.addressee(self.port(), av).ok());
        Envelope::new(network, (self.port(), far), av, self.pkey(network), [self.qpn, to])
    }

    pub fn name(&self, network: &Network) -> String {
        format!("{} qp {}", network.topology().device_name(self.device), self.qpn)
    }

    /// The longest message that it can send.
    pub fn max_message(&self, network: &Network) -> u32 {
        match self.transport {
            Transport::Ud => network.topology().port(self.port()).active_mtu.bytes(),
            _ => network.topology().device(self.device).limits.max_msg_sz,
        }
    }
}

impl Objects {
    /// The route that a QP's owner may use itself.
    pub fn route_for_owner(&mut self, network: &Network, qp_id: QpId, destination: Destination) -> Option<RouteSpec> {
        let qp = self.qps.get(&qp_id).filter(|qp| qp.state == QpState::Rts && qp.queues.is_some())?;
        let responder = match qp.transport {
            Transport::Ud | Transport::Srd => self.datagram_responder(network, qp, destination).ok()?,
            _ => self.connect_responder(network, qp_id).ok()?,
        };
        let route = self.route_spec(network, qp_id, responder, destination).ok()?;
        self.note_answer(qp_id, destination.path, true);
        self.admit(self.qps[&qp_id].context(), route.peer);
        Some(route)
    }

    /// The supervisor's own view of a route.
    pub fn open_route(
        &self,
        network: &Network,
        qp_id: QpId,
        responder: QpId,
        destination: Destination,
    ) -> Result<Route, Unrouted> {
        let spec = self.route_spec(network, qp_id, responder, destination)?;
        let own = &self.contexts[&self.qps[&qp_id].context()].side;
        let peer = self.contexts[&spec.peer].side.clone();
        Ok(Route::open(spec, own, peer).ok_or_else(|| "the supervisor can't map the peer's queues".to_string())?)
    }

    /// The QP with this number on a port, if it takes packets from `qp`.
    pub fn responder_at(&self, network: &Network, qp: &Qp, port: PortId, qpn: Qpn) -> Result<QpId, String> {
        let found = self.qp_numbered(port.device, qpn);
        let (qp_id, responder) =
            found.ok_or_else(|| format!("{} has no qp {qpn}", network.topology().device_name(port.device)))?;
        let pkey = |qp: &Qp| qp.pkey(network);
        let problem = if responder.transport != qp.transport.responder() {
            format!("is {}, not {}", responder.transport, qp.transport.responder())
        } else if !responder.state.receives() {
            format!("is in {}", responder.state)
        } else if responder.port() != port {
            format!("is on port {}, not {}", responder.attrs.port, port.number)
        } else if qp.iwarp_peer.is_none() && !pkey(qp).admits(pkey(responder)) {
            format!("has pkey {}, which does not admit this QP's, {}", pkey(responder), pkey(qp))
        } else {
            return Ok(qp_id);
        };
        Err(format!("{} {problem}", responder.name(network)))
    }

    /// Finds a connected QP's responder, and joins their sequence numbers on first contact.
    pub fn connect_responder(&mut self, network: &Network, qp_id: QpId) -> Result<QpId, String> {
        let qp = &self.qps[&qp_id];
        let port = match qp.iwarp_peer {
            Some(port) => network.reachable(qp.port(), port).map(|()| port)?,
            None if self.contexts[&qp.context()].iwarp => {
                return Err("an iWARP QP is connected by rdma_cm, and this one is not".into());
            }
            None => network.deliver(qp.port(), &qp.attrs.av)?,
        };
        let found = self.responder_at(network, qp, port, qp.attrs.dest_qpn)?;
        let responder = &self.qps[&found];
        if qp.iwarp_peer.is_none() {
            network.check_gid_types([(qp.port(), &qp.attrs.av), (port, &responder.attrs.av)])?;
        }
        // Nothing goes back on an unreliable connection, and its responder takes up any sequence number.
        if qp.transport.is_reliable() {
            self.check_way_back(network, qp, responder)?;
            if responder.source != Some(qp_id) {
                let (sent, expected) = (self.query_qp(qp_id).sq_psn, self.query_qp(found).rq_psn);
                if sent != expected {
                    return Err(format!("sq_psn is {sent}, and {} expects {expected}", responder.name(network)));
                }
                self.join_sequences(qp_id, found);
            }
        }
        let responder = self.qp_mut(found);
        if !std::mem::replace(&mut responder.contacted, true) && responder.state == QpState::Rtr {
            self.raise_on_qp(found, AsyncEvent::CommEst);
        }
        Ok(found)
    }

    fn join_sequences(&mut self, requester: QpId, responder: QpId) {
        if let Some(old) = self.qp_mut(requester).target.replace(responder) {
            self.qp_mut(old).source = None;
        }
        if let Some(old) = self.qp_mut(responder).source.replace(requester) {
            self.qp_mut(old).target = None;
            self.restamp_qp(old);
        }
    }

    fn check_way_back(&self, network: &Network, qp: &Qp, responder: &Qp) -> Result<(), String> {
        let lost = |cause: String| format!("the acknowledgements of {} are lost: {cause}", responder.name(network));
        let back = match responder.iwarp_peer {
            Some(port) => port,
            None => network.deliver(responder.port(), &responder.attrs.av).map_err(lost)?,
        };
        if (back, responder.attrs.dest_qpn) != (qp.port(), qp.qpn) {
            return Err(lost(format!(
                "it is connected to {} qp {}",
                network.topology().port_name(back),
                responder.attrs.dest_qpn
            )));
        }
        Ok(())
    }

    /// The QP that a request is addressed to, whether or not it gets there.
    pub fn peer_name(&self, network: &Network, qp_id: QpId, work: &Work) -> Option<String> {
        let qp = self.qps.get(&qp_id).filter(|_| !work.opcode.is_local())?;
        let port = qp
            .iwarp_peer
            .or_else(|| network.addressee(qp.port(), &self.address_of(qp, work.destination).ok()?).ok())?;
        let qpn = if qp.transport.is_datagram() { Qpn(work.destination.number) } else { qp.attrs.dest_qpn };
        Some(format!("{} qp {qpn}", network.topology().device_name(port.device)))
    }

    /// The address vector that a request goes by.
    pub fn address_of(&self, qp: &Qp, destination: Destination) -> Result<AddressVector, String> {
        if !qp.transport.is_datagram() {
            return Ok(qp.attrs.av);
        }
        let path = self.contexts[&qp.context()].paths.get(destination.path);
        path.ok_or_else(|| "the address handle is not one of this context's".into())
    }

    pub fn datagram_responder(&self, network: &Network, qp: &Qp, destination: Destination) -> Result<QpId, String> {
        let port = network.deliver(qp.port(), &self.address_of(qp, destination)?)?;
        self.responder_at(network, qp, port, Qpn(destination.number))
    }

    /// An SRD QP has no access flags. It serves those for whom its context has an address handle.
    fn srd_access(&self, network: &Network, qp: &Qp, responder: &Qp) -> Access {
        let gid = network.topology().port(qp.port()).gid(0).map(|entry| entry.gid);
        let is_known = self.contexts[&responder.context()].paths.held().any(|av| av.grh.map(|grh| grh.dgid) == gid);
        if is_known { Access::REMOTE_READ | Access::REMOTE_WRITE } else { Access::empty() }
    }

    fn route_spec(
        &self,
        network: &Network,
        qp_id: QpId,
        found: QpId,
        destination: Destination,
    ) -> Result<RouteSpec, Unrouted> {
        let (qp, responder, topology) = (&self.qps[&qp_id], &self.qps[&found], network.topology());
        let (owner, peer, gate, stamp, object, pd) = match &responder.queues {
            Some(queues) => (
                QueueId::Qp(found),
                responder.context(),
                queues.block.offset,
                responder.stamp,
                responder.qpn.0,
                responder.pd,
            ),
            None => {
                let number = destination.number;
                let srq = self.numbers.get(&(responder.device, number)).and_then(|queue| match queue {
                    QueueId::Srq(srq) => Some((*queue, self.srqs.get(srq)?)),
                    QueueId::Qp(_) => None,
                });
                let srq = srq.filter(|(_, srq)| srq.xrc.is_some_and(|xrc| Some(xrc.domain) == responder.xrcd));
                let (handle, srq) = srq
                    .ok_or_else(|| Unrouted::Invalid(found, format!("the peer's XRC domain has no SRQ {number:#x}")))?;
                (handle, srq.context, srq.block.offset, srq.stamp, number, srq.pd)
            }
        };
        let inbox = self.inbox_of(owner).ok_or_else(|| format!("{} is being destroyed", responder.name(network)))?;
        let send_cq = qp.queues.as_ref().and_then(|queues| self.cqs.get(&queues.send_cq));
        let send_cq = send_cq.ok_or_else(|| "the QP is being destroyed".to_string())?.ring.spec;

        let (from, to, av) =
            (topology.port(qp.port()), topology.port(responder.port()), self.address_of(qp, destination)?);
        let (datagram, is_srd) = (qp.transport == Transport::Ud, qp.transport == Transport::Srd);
        let (mtu, peer_mtu): (Mtu, Mtu) =
            if datagram || is_srd { (from.active_mtu, to.active_mtu) } else { (qp.path_mtu(), responder.path_mtu()) };
        // A packet above a port's MTU is dropped, and the two ends must cut a longer message alike.
        let smallest = mtu.min(peer_mtu).min(from.active_mtu).min(to.active_mtu);
        let max_length =
            if datagram || smallest != mtu || mtu != peer_mtu { smallest.bytes() } else { qp.max_message(network) };
        let max_length = if is_srd { qp.max_message(network) } else { max_length };
        let is_efa = topology.device(qp.device).is_efa();
        let source = if datagram && !is_efa { network.source_gid(qp.port(), &av)? } else { None };
        let grh = source.zip(av.grh).map(|(source, route)| GrhSpec { source: source.gid, kind: source.kind, route });
        let path_bits = |lmc: u8| (1u16 << lmc.min(7)) - 1;
        let infiniband = from.link == Link::Infiniband;
        let slid =
            if infiniband { Lid(from.lid.0 | u16::from(av.src_path_bits) & path_bits(from.lmc)) } else { Lid(0) };
        Ok(RouteSpec {
            epoch: self.board.epoch(),
            own_stamp: qp.stamp,
            send_cq,
            transport: qp.transport,
            own_qpn: qp.qpn,
            peer,
            peer_memory: self.contexts[&peer].memory().spec(),
            gate,
            stamp,
            object,
            qpn: responder.qpn,
            pd,
            access: if is_srd { self.srd_access(network, qp, responder) } else { self.remote_access(responder) },
            qkey: responder.attrs.qkey,
            own_qkey: qp.attrs.qkey,
            inbox,
            max_length,
            max_rdma: if is_srd { efa::MAX_RDMA_SIZE } else { max_length },
            mtu,
            slid: if is_efa { Lid(network.port_index(qp.port()) as u16) } else { slid },
            sl: grh.and_then(|grh| grh.packet_type()).unwrap_or(if infiniband { av.sl & 0xf } else { 0 }),
            dlid_path_bits: if infiniband && !av.dlid.is_multicast() {
                (av.dlid.0 & path_bits(to.lmc)) as u8
            } else {
                0
            },
            grh,
            own_port: network.meter(qp.port(), av.dlid),
            peer_port: network.meter(responder.port(), slid),
            device: network.device_index(responder.device),
        })
    }
}
