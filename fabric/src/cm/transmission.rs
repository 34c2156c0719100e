//! A message as it crosses the wire, for a capture.

use super::exchange::Message;
use super::id::Key;
use super::{ConnectionManager, Endpoint, Host, Offer, Path, ServiceId, Transport, listen};
use crate::address::{AddressVector, Guid, Psn};
use crate::topology::PortId;

/// A message, and all that one of its ends knows of the connection.
#[derive(Clone, Debug)]
pub struct Transmission {
    pub message: Message,
    /// Whether the other end sends it: its kernel answers where no id does.
    pub is_incoming: bool,
    /// This end's and the other's.
    pub ports: (PortId, Option<PortId>),
    pub ids: [u32; 2],
    pub endpoints: [Option<Endpoint>; 2],
    pub offers: [Offer; 2],
    pub guid: Guid,
    pub av: AddressVector,
    pub path: Option<Path>,
    pub service: ServiceId,
    pub transport: Transport,
    /// The first sequence number that this end expects.
    pub psn: Psn,
    pub ack_timeout: u8,
    /// Of a request, with rdma_cm's header.
    pub request_data: Vec<u8>,
}

impl ConnectionManager {
    /// Shows the host a message that an id sends or gets.
    pub(super) fn tap(&self, key: Key, message: &Message, is_incoming: bool, host: &mut dyn Host) {
        let id = &self.ids[key];
        let Some(binding) = id.binding.filter(|_| host.taps()) else { return };
        host.tap(Transmission {
            message: message.clone(),
            is_incoming,
            ports: (binding.port, id.remote),
            ids: [key.number(), id.peer.map_or(0, Key::number)],
            endpoints: [id.source, id.destination],
            offers: [id.terms.ours.clone(), id.terms.theirs.clone()],
            guid: host.topology().device(binding.port.device).node_guid,
            av: id.address_vector(host.topology()).unwrap_or_default(),
            path: id.path,
            service: id.destination.map(|destination| destination.service(id.space)).unwrap_or_default(),
            transport: id.transport,
            psn: key.psn(),
            ack_timeout: id.ack_timeout(),
            request_data: listen::request_data(id),
        });
    }
}
