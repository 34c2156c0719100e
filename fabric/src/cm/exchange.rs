//! The messages that ids exchange: how one travels, and what it does on arrival.

use super::channel::Notice;
use super::id::{Id, Key, State};
use super::{ConnectionManager, Detail, EventKind, Host, Offer};
use crate::address::AddressVector;

/// The room for private data in each InfiniBand message. A receiver always gets all of it.
pub mod room {
    pub const REQUEST: usize = 92;
    pub const REPLY: usize = 196;
    pub const REJECT: usize = 148;
    pub const DATAGRAM_REQUEST: usize = 216;
    pub const DATAGRAM_REPLY: usize = 136;
}

/// Why a connection is refused. The discriminants are InfiniBand's reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Timeout = 4,
    NoListener = 8,
    StaleConnection = 10,
    InvalidMtu = 26,
    Consumer = 28,
    VendorOption = 35,
}

#[derive(Clone, Debug)]
pub struct Rejection {
    pub reason: Reason,
    pub private_data: Vec<u8>,
    pub cause: String,
}

impl Rejection {
    pub fn new(reason: Reason, cause: String) -> Self {
        Self { reason, private_data: Vec::new(), cause }
    }
}

/// A message. A request or reply carries the sender's `terms.ours`.
#[derive(Clone, Debug)]
pub enum Message {
    Request,
    Reply,
    ReadyToUse,
    Reject(Rejection),
    DisconnectRequest,
    DisconnectReply,
    /// The end of an iWARP connection's TCP stream.
    Close,
}

pub fn padded(data: &[u8], length: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.resize(length, 0);
    data
}

/// An offer as its receiver reads it.
pub fn as_received(offer: &Offer, private_data: Vec<u8>) -> Offer {
    let (responder_resources, initiator_depth) = (offer.initiator_depth, offer.responder_resources);
    Offer { private_data, responder_resources, initiator_depth, qkey: 0, ..*offer }
}

/// Whether the id's messages reach its remote port now; if not, the cause in words.
pub fn passage(id: &Id, host: &dyn Host) -> Result<(), String> {
    if let Some((binding, header)) = id.binding.zip(id.ip_header()) {
        host.network().ip_destination(binding.station(), header)?;
    }
    let Some((binding, remote)) = id.binding.zip(id.remote) else {
        return Err(format!("no port has the address {}", id.dgid.to_ip()));
    };
    host.network().reachable(binding.port, remote)?;
    let (topology, pkey) = (host.topology(), binding.pkey);
    let (near, far) = (topology.port(binding.port), topology.port(remote));
    let has_gid = |gid| far.gids.iter().flatten().any(|entry| (entry.gid, entry.kind) == (gid, binding.gid_type));
    let obstacle = match id.path {
        _ if near.link != far.link => format!("speaks {:?}, not {:?}", far.link, near.link),
        Some(path) if !id.is_iwarp() && !has_gid(path.dgid) => {
            format!("has no {:?} GID {}", binding.gid_type, path.dgid)
        }
        _ if !super::tables::share_partition(near, far, pkey) => format!("can't be reached in partition {pkey}"),
        _ => return Ok(()),
    };
    Err(format!("{} {obstacle}", topology.port_name(remote)))
}

impl ConnectionManager {
    /// Sends a message, after the sender has entered the state that follows it.
    pub(super) fn send(&mut self, key: Key, message: Message, host: &mut dyn Host) {
        let awaits_answer = self.ids[key].state.awaits_answer();
        self.ids[key].unsent = None;
        match passage(&self.ids[key], host) {
            Ok(()) => {
                if awaits_answer {
                    self.await_answer(key, host);
                }
                self.deliver(key, message, host);
            }
            Err(cause) => {
                self.ids[key].unsent = Some(message);
                if awaits_answer {
                    self.stall(key, cause, host);
                }
            }
        }
    }

    /// Tries again what could not be delivered.
    pub(super) fn resend(&mut self, key: Key, host: &mut dyn Host) {
        if let Some(message) = self.ids.get(key).and_then(|id| id.unsent.clone()) {
            self.send(key, message, host);
        }
    }

    pub(super) fn deliver(&mut self, from: Key, message: Message, host: &mut dyn Host) {
        use State::*;
        self.tap(from, &message, false, host);
        let peer = self.ids[from].peer.and_then(|key| Some((key, self.ids.get(key)?.state)));
        match (message, peer) {
            (Message::Request, _) => self.receive_request(from, host),
            (Message::Reply, Some((to, RequestSent))) => self.receive_reply(from, to, host),
            (Message::Reply, _) if self.ids[from].state == ReplySent => {
                self.stall(from, "the peer gave up before the reply reached it".into(), host);
            }
            (Message::ReadyToUse, Some((to, ReplySent))) => self.established(to, Detail::None, host),
            (Message::Reject(rejection), Some((to, state))) if state.is_live() || state == DisconnectSent => {
                self.rejected(to, rejection, host);
            }
            (Message::DisconnectRequest, Some((to, ReplySent | Established | DisconnectSent))) => {
                self.disarm(to);
                self.ids[to].state = DisconnectReceived;
                self.post(to, Notice::plain(EventKind::Disconnected), host);
            }
            (Message::DisconnectRequest, Some((_, DisconnectReceived | ReplyReceived))) => {}
            // The kernel answers for an id that is finished or gone.
            (Message::DisconnectRequest, _) => {
                self.tap(from, &Message::DisconnectReply, true, host);
                self.receive_disconnect_reply(from, host);
            }
            (Message::DisconnectReply, Some((to, _))) => self.receive_disconnect_reply(to, host),
            (Message::Close, Some((to, Established))) => self.close_stream(to, host),
            _ => {}
        }
    }

    fn receive_reply(&mut self, from: Key, to: Key, host: &mut dyn Host) {
        if self.ids[to].is_iwarp() {
            return self.open_stream(to, from, host);
        }
        self.disarm(to);
        let offer = self.ids[from].terms.ours.clone();
        let id = &mut self.ids[to];
        let notice = if id.is_datagram() {
            id.state = State::Closed;
            let private_data = padded(&offer.private_data, room::DATAGRAM_REPLY);
            let address = id.address_vector(host.topology()).unwrap_or_default();
            let detail = Detail::Datagram { qpn: offer.qpn, qkey: offer.qkey, address, private_data };
            Notice::new(EventKind::Established, detail)
        } else {
            let received = Offer { retry_count: 0, ..as_received(&offer, padded(&offer.private_data, room::REPLY)) };
            (id.state, id.terms.theirs, id.terms.sq_psn) = (State::ReplyReceived, offer, from.psn());
            Notice::new(EventKind::ConnectResponse, Detail::Connection(received))
        };
        self.post(to, notice, host);
    }

    fn receive_disconnect_reply(&mut self, key: Key, host: &mut dyn Host) {
        if self.ids[key].state == State::DisconnectSent {
            self.enter_time_wait(key, host);
            self.post(key, Notice::plain(EventKind::Disconnected), host);
        }
    }

    pub(super) fn established(&mut self, key: Key, detail: Detail, host: &mut dyn Host) {
        self.disarm(key);
        (self.ids[key].state, self.ids[key].unsent) = (State::Established, None);
        self.post(key, Notice::new(EventKind::Established, detail), host);
    }

    /// Reports a rejection in the words of the id's protocol.
    pub(super) fn rejected(&mut self, key: Key, rejection: Rejection, host: &mut dyn Host) {
        const SERVICE_UNSUPPORTED: i32 = 1;
        const SERVICE_REJECTED: i32 = 2;
        let Rejection { reason, private_data, cause } = rejection;
        let id = &self.ids[key];
        let connection = |private_data| Detail::Connection(Offer { private_data, ..Offer::default() });
        let (kind, status, detail) = if id.is_iwarp() {
            (EventKind::Rejected, -libc::ECONNREFUSED, connection(private_data))
        } else if id.is_datagram() {
            let status = if reason == Reason::NoListener { SERVICE_UNSUPPORTED } else { SERVICE_REJECTED };
            (EventKind::Unreachable, status, datagram_data(padded(&private_data, room::DATAGRAM_REPLY)))
        } else {
            (EventKind::Rejected, reason as i32, connection(padded(&private_data, room::REJECT)))
        };
        self.fail(key, Notice { kind, status, detail, cause: Some(cause) }, host);
    }

    /// Ends a connection with an event that says why.
    pub(super) fn fail(&mut self, key: Key, notice: Notice, host: &mut dyn Host) {
        self.disarm(key);
        let id = &mut self.ids[key];
        (id.state, id.unsent, id.ending) = (State::Closed, None, notice.cause.clone());
        self.post(key, notice, host);
    }
}

/// The detail of a datagram id's event that has only private data.
pub fn datagram_data(private_data: Vec<u8>) -> Detail {
    Detail::Datagram { qpn: Default::default(), qkey: 0, address: AddressVector::default(), private_data }
}
