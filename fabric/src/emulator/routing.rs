//! Finds the responder of a request, with every check that does not depend on the request itself.

use super::Emulator;
use super::qp::Qp;
use crate::address::{AddressVector, Lid, Mtu, Pkey, Qpn};
use crate::control::Handle;
use crate::engine::{GrhSpec, Route, RouteSpec};
use crate::topology::{Link, PortId};
use crate::verbs::{AsyncEvent, Destination, QpState, Transport};

/// Why a request has no route.
pub enum Unrouted {
    /// Its packets are dropped, so nothing answers.
    Silence(String),
    /// The `XRC_RECV` queue pair refuses it.
    Invalid(Handle, String),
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

impl Emulator {
    /// The route that a QP's owner may use itself.
    pub(super) fn route_for_owner(&mut self, key: Handle, destination: Destination) -> Option<RouteSpec> {
        let qp = self.qps.get(&key).filter(|qp| qp.state == QpState::Rts && qp.queues.is_some())?;
        let responder = match qp.transport {
            Transport::Ud => self.datagram_responder(qp, destination).ok()?,
            _ => self.connect_responder(key).ok()?,
        };
        self.route_spec(key, responder, destination).ok()
    }

    /// The kernel's own view of a route.
    pub(super) fn open_route(
        &self,
        key: Handle,
        responder: Handle,
        destination: Destination,
    ) -> Result<Route, Unrouted> {
        let spec = self.route_spec(key, responder, destination)?;
        let own = &self.contexts[&self.qps[&key].users[0].context].side;
        let peer = self.contexts[&spec.peer].side.clone();
        Ok(Route::open(spec, own, peer).ok_or_else(|| "the supervisor can't map the peer's queues".to_string())?)
    }

    /// The port that a connected QP's address names.
    pub(super) fn addressee(&self, qp: &Qp) -> Option<PortId> {
        qp.iwarp_peer.or_else(|| self.network.addressee(qp.port(), &qp.attrs.av).ok())
    }

    pub(super) fn qp_name(&self, qp: &Qp) -> String {
        format!("{} qp {}", self.topology().device_name(qp.device), qp.qpn)
    }

    /// The QP with this number on a port, if it takes packets from `qp`.
    pub(super) fn responder_at(&self, qp: &Qp, port: PortId, qpn: Qpn) -> Result<Handle, String> {
        let found = self.qp_numbered(port.device, qpn);
        let (key, responder) =
            found.ok_or_else(|| format!("{} has no qp {qpn}", self.topology().device_name(port.device)))?;
        let pkey =
            |qp: &Qp| *self.topology().port(qp.port()).pkeys.get(usize::from(qp.attrs.pkey_index)).unwrap_or(&Pkey(0));
        let problem = if responder.transport != qp.transport.responder() {
            format!("is {}, not {}", responder.transport, qp.transport.responder())
        } else if !responder.state.receives() {
            format!("is in {}", responder.state)
        } else if responder.port() != port {
            format!("is on port {}, not {}", responder.attrs.port, port.number)
        } else if qp.iwarp_peer.is_none() && !pkey(qp).admits(pkey(responder)) {
            format!("has pkey {}, which does not admit this QP's, {}", pkey(responder), pkey(qp))
        } else {
            return Ok(key);
        };
        Err(format!("{} {problem}", self.qp_name(responder)))
    }

    /// Finds a connected QP's responder, and joins their sequence numbers on first contact.
    pub(super) fn connect_responder(&mut self, key: Handle) -> Result<Handle, String> {
        let qp = &self.qps[&key];
        let port = match qp.iwarp_peer {
            Some(port) => self.network.reachable(qp.port(), port).map(|()| port)?,
            None if self.is_iwarp(qp.device) => {
                return Err("an iWARP QP is connected by rdma_cm, and this one is not".into());
            }
            None => self.network.deliver(qp.port(), &qp.attrs.av)?,
        };
        let found = self.responder_at(qp, port, qp.attrs.dest_qpn)?;
        let responder = &self.qps[&found];
        if qp.iwarp_peer.is_none() {
            self.network.check_gid_types([(qp.port(), &qp.attrs.av), (port, &responder.attrs.av)])?;
        }
        // Nothing goes back on an unreliable connection, and its responder takes up any sequence number.
        if qp.transport.is_reliable() {
            self.check_way_back(qp, responder)?;
            if responder.source != Some(key) {
                let (sent, expected) = (self.query_qp(key).sq_psn, self.query_qp(found).rq_psn);
                if sent != expected {
                    return Err(format!("sq_psn is {sent}, and {} expects {expected}", self.qp_name(responder)));
                }
                self.join_sequences(key, found);
            }
        }
        let responder = self.qp_mut(found);
        if !std::mem::replace(&mut responder.contacted, true) && responder.state == QpState::Rtr {
            self.raise_on_qp(found, AsyncEvent::CommEst);
        }
        Ok(found)
    }

    fn join_sequences(&mut self, requester: Handle, responder: Handle) {
        if let Some(old) = self.qp_mut(requester).target.replace(responder) {
            self.qp_mut(old).source = None;
        }
        if let Some(old) = self.qp_mut(responder).source.replace(requester) {
            self.qp_mut(old).target = None;
            self.restamp(old);
        }
    }

    fn check_way_back(&self, qp: &Qp, responder: &Qp) -> Result<(), String> {
        let lost = |cause: String| format!("the acknowledgements of {} are lost: {cause}", self.qp_name(responder));
        let back = match responder.iwarp_peer {
            Some(port) => port,
            None => self.network.deliver(responder.port(), &responder.attrs.av).map_err(lost)?,
        };
        if (back, responder.attrs.dest_qpn) != (qp.port(), qp.qpn) {
            return Err(lost(format!(
                "it is connected to {} qp {}",
                self.topology().port_name(back),
                responder.attrs.dest_qpn
            )));
        }
        Ok(())
    }

    /// The address vector that a request goes by.
    pub(super) fn address_of(&self, qp: &Qp, destination: Destination) -> Result<AddressVector, String> {
        if qp.transport != Transport::Ud {
            return Ok(qp.attrs.av);
        }
        let path = self.contexts[&qp.users[0].context].paths.get(destination.path);
        path.ok_or_else(|| "the address handle is not one of this context's".into())
    }

    pub(super) fn datagram_responder(&self, qp: &Qp, destination: Destination) -> Result<Handle, String> {
        let port = self.network.deliver(qp.port(), &self.address_of(qp, destination)?)?;
        self.responder_at(qp, port, Qpn(destination.number))
    }

    /// The longest message that a QP can send.
    pub(super) fn max_message(&self, qp: &Qp) -> u32 {
        match qp.transport {
            Transport::Ud => self.topology().port(qp.port()).active_mtu.bytes(),
            _ => self.topology().device(qp.device).limits.max_msg_sz,
        }
    }

    fn route_spec(&self, key: Handle, found: Handle, destination: Destination) -> Result<RouteSpec, Unrouted> {
        let (qp, responder, topology) = (&self.qps[&key], &self.qps[&found], self.topology());
        let (owner, peer, gate, stamp, object, pd) = match &responder.queues {
            Some(queues) => (
                found,
                responder.users[0].context,
                queues.block.offset,
                responder.stamp,
                responder.qpn.0,
                responder.domain,
            ),
            None => {
                let number = destination.number;
                let srq = self
                    .numbers
                    .get(&(responder.device, number))
                    .and_then(|handle| Some((*handle, self.srqs.get(handle)?)));
                let srq = srq.filter(|(_, srq)| srq.xrc.is_some_and(|xrc| xrc.domain == responder.domain));
                let (handle, srq) = srq
                    .ok_or_else(|| Unrouted::Invalid(found, format!("the peer's XRC domain has no SRQ {number:#x}")))?;
                (handle, srq.context, srq.block.offset, srq.stamp, number, srq.pd)
            }
        };
        let inbox = self.inbox_of(owner).ok_or_else(|| format!("{} is being destroyed", self.qp_name(responder)))?;
        let send_cq = qp.queues.as_ref().and_then(|queues| self.cqs.get(&queues.send_cq));
        let send_cq = send_cq.ok_or_else(|| "the QP is being destroyed".to_string())?.ring.spec;

        let (from, to, av) =
            (topology.port(qp.port()), topology.port(responder.port()), self.address_of(qp, destination)?);
        let datagram = qp.transport == Transport::Ud;
        let (mtu, peer_mtu): (Mtu, Mtu) =
            if datagram { (from.active_mtu, to.active_mtu) } else { (qp.path_mtu(), responder.path_mtu()) };
        // A packet above a port's MTU is dropped, and the two ends must cut a longer message alike.
        let smallest = mtu.min(peer_mtu).min(from.active_mtu).min(to.active_mtu);
        let max_length =
            if datagram || smallest != mtu || mtu != peer_mtu { smallest.bytes() } else { self.max_message(qp) };
        let source = if datagram { self.network.source_gid(qp.port(), &av)? } else { None };
        let grh = source.zip(av.grh).map(|(source, route)| GrhSpec { source: source.gid, kind: source.kind, route });
        let path_bits = |lmc: u8| (1u16 << lmc.min(7)) - 1;
        let infiniband = from.link == Link::Infiniband;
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
            access: self.remote_access(responder),
            qkey: responder.attrs.qkey,
            own_qkey: qp.attrs.qkey,
            inbox,
            max_length,
            mtu,
            slid: if infiniband { Lid(from.lid.0 | u16::from(av.src_path_bits) & path_bits(from.lmc)) } else { Lid(0) },
            sl: grh.and_then(|grh| grh.packet_type()).unwrap_or(if infiniband { av.sl & 0xf } else { 0 }),
            dlid_path_bits: if infiniband && !av.dlid.is_multicast() {
                (av.dlid.0 & path_bits(to.lmc)) as u8
            } else {
                0
            },
            grh,
            own_port: self.network.port_index(qp.port()),
            peer_port: self.network.port_index(responder.port()),
            device: self.network.device_index(responder.device),
        })
    }
}
