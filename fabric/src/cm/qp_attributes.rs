//! The attributes with which a program moves its queue pair along with an id. The manager modifies none itself.

use super::id::{Binding, Id, Key, State};
use super::{ConnectionManager, Host, PortSpace, QpAttributes, RemoteAccess, Transport, tables};
use crate::address::{AddressVector, Gid, GlobalRoute};
use crate::topology::{Link, Topology};
use crate::{VerbError, require, verb_error};

// Values of `ibv_qp_state`.
const INIT: u32 = 1;
const RTR: u32 = 2;
const RTS: u32 = 3;
const ERROR: u32 = 6;

/// `RDMA_UDP_QKEY`.
const UDP_QKEY: u32 = 0x0123_4567;
/// What subnet managers give the IPoIB broadcast group.
const IPOIB_QKEY: u32 = 0x0b1b;

impl Binding {
    /// A global route from this identity, as the port's GID table is now.
    pub fn global_route(&self, topology: &Topology, dgid: Gid, hop_limit: u8) -> Result<GlobalRoute, VerbError> {
        let index = self.gid_index(topology);
        let sgid_index = index.and_then(|index| u8::try_from(index).ok()).ok_or_else(|| {
            verb_error!(EINVAL, "{} has lost the id's GID, {}", topology.port_name(self.port), self.sgid)
        })?;
        Ok(GlobalRoute { dgid, sgid_index, hop_limit, ..GlobalRoute::default() })
    }
}

impl Id {
    pub fn qkey(&self) -> u32 {
        if self.space == PortSpace::Ipoib { IPOIB_QKEY } else { UDP_QKEY }
    }

    /// The exponent of the queue pair's acknowledgement time-out.
    pub fn ack_timeout(&self) -> u8 {
        let round_trip = self.path.map_or(0, |path| path.packet_life_time.saturating_add(1).min(31));
        self.options.ack_timeout.unwrap_or(round_trip)
    }

    /// The id's path as a queue pair or an address handle takes it.
    pub fn address_vector(&self, topology: &Topology) -> Result<AddressVector, VerbError> {
        let (binding, path) = (self.bound()?, self.path.ok_or_else(|| self.out_of_turn())?);
        let mut address =
            AddressVector { dlid: path.dlid, sl: path.sl, port: binding.port.number, ..AddressVector::default() };
        let demands_grh = |port| topology.port(port).grh_required;
        let ends = [Some(binding.port), self.remote];
        if binding.link == Link::Roce || path.hop_limit > 0 || ends.into_iter().flatten().any(demands_grh) {
            let route = binding.global_route(topology, path.dgid, path.hop_limit.max(1))?;
            address.grh = Some(GlobalRoute { flow_label: path.flow_label, traffic_class: path.traffic_class, ..route });
        }
        Ok(address)
    }

    /// How many reads this side serves and how many it starts. The reply has the last word.
    fn depths(&self) -> (u8, u8) {
        let (ours, theirs) = (&self.terms.ours, &self.terms.theirs);
        match self.state {
            State::RequestSent => (ours.responder_resources, ours.initiator_depth),
            State::ReplySent | State::Established if self.is_passive => {
                (ours.responder_resources, ours.initiator_depth)
            }
            _ => (theirs.initiator_depth, theirs.responder_resources),
        }
    }
}

impl ConnectionManager {
    pub(super) fn qp_attributes(&self, key: Key, state: u32, host: &dyn Host) -> Result<QpAttributes, VerbError> {
        let (id, topology) = (&self.ids[key], host.topology());
        require!(state <= ERROR, EINVAL, "{state} is no queue pair state");
        let binding = id.bound()?;
        let is_early = !id.state.has_connection() || id.is_datagram();
        require!(is_early || (INIT..=RTS).contains(&state), EINVAL, "state {state} is none of INIT, RTR and RTS");
        let base = QpAttributes { changes_state: true, ..QpAttributes::default() };
        let port = Some(binding.port.number);
        if id.is_iwarp() {
            let access = Some(RemoteAccess { write: !is_early, read: !is_early, atomic: false });
            // The driver takes the queue pair to RTS.
            let stays = !is_early && state == RTS;
            return Ok(if stays {
                QpAttributes { port, ..Default::default() }
            } else {
                QpAttributes { access, port, ..base }
            });
        }
        if !is_early && (!id.state.is_live() || id.state == State::RequestSent && state != INIT) {
            return Err(id.out_of_turn());
        }
        let (responder_resources, initiator_depth) = id.depths();
        let is = |transports: [Transport; 2]| transports.contains(&id.transport);
        let (responds, requests) = (is([Transport::Rc, Transport::XrcRecv]), is([Transport::Rc, Transport::XrcSend]));
        Ok(if is_early || state == INIT {
            let index = tables::pkey_index(topology.port(binding.port), binding.pkey).ok_or_else(|| {
                verb_error!(ENOENT, "{} is not in partition {}", topology.port_name(binding.port), binding.pkey)
            })?;
            let reads = !is_early && responder_resources > 0;
            let access = (!id.is_datagram()).then_some(RemoteAccess { write: !is_early, read: reads, atomic: reads });
            let qkey = id.is_datagram().then(|| id.qkey());
            QpAttributes { pkey_index: Some(index as u16), port, access, qkey, ..base }
        } else if state == RTR {
            QpAttributes {
                address: Some(id.address_vector(topology)?),
                path_mtu: id.path.map(|path| path.mtu),
                dest_qpn: Some(id.terms.theirs.qpn),
                rq_psn: Some(key.psn()),
                max_dest_rd_atomic: responds.then_some(responder_resources),
                min_rnr_timer: responds.then_some(0),
                ..base
            }
        } else {
            let request = if id.is_passive { &id.terms.theirs } else { &id.terms.ours };
            QpAttributes {
                sq_psn: Some(id.terms.sq_psn),
                timeout: (responds || requests).then(|| id.ack_timeout()),
                retry_count: requests.then_some(request.retry_count),
                rnr_retry: requests.then_some(id.terms.theirs.rnr_retry_count),
                max_rd_atomic: requests.then_some(initiator_depth),
                ..base
            }
        })
    }
}
