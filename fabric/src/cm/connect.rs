//! The commands that make and end a connection.

use super::endpoint::Family;
use super::exchange::{Message, Reason, Rejection, room};
use super::id::{Id, Key, State};
use super::listen::IP_HEADER_LENGTH;
use super::{ConnectionManager, Detail, Host, Offer, Transport, injected};
use crate::fault::{Injected, Step};
use crate::{VerbError, require, verb_error};

/// `IBV_EVENT_COMM_EST`.
const COMMUNICATION_ESTABLISHED: u32 = 4;
/// Retry counts have three bits on the wire.
const MAX_RETRIES: u8 = 7;

fn is_native(id: &Id) -> bool {
    id.source.is_some_and(|source| source.family() == Family::Ib)
}

/// The id's address, as its peer would name it.
fn describe(id: &Id) -> String {
    id.source.map(|source| source.to_string()).unwrap_or_default()
}

impl ConnectionManager {
    pub(super) fn connect(&mut self, key: Key, offer: Offer, host: &mut dyn Host) -> Result<(), VerbError> {
        let id = &self.ids[key];
        let binding = id.bound()?;
        id.expect(&[State::RouteResolved])?;
        let connects = !matches!(id.transport, Transport::XrcRecv | Transport::Unspecified);
        require!(connects, EINVAL, "an id for a {:?} queue pair can't be the active side", id.transport);
        let room = if id.is_datagram() { room::DATAGRAM_REQUEST } else { room::REQUEST };
        id.check_private_data(&offer.private_data, if is_native(id) { room } else { room - IP_HEADER_LENGTH })?;
        if id.is_iwarp() {
            host.check_iwarp_qp(binding.port, offer.qpn)?;
        }
        let (node, conflict) = (id.node, self.stale_connection(id, &offer));
        self.make_offer(key, offer);
        self.ids[key].state = State::RequestSent;
        match (host.injected(node, Step::Connect), conflict) {
            (Some(Injected::Timeout), _) => self.stall(key, "an injected fault lost the request".into(), host),
            (Some(_), _) => self.rejected(key, injected::rejection(), host),
            (None, Some(rejection)) => self.rejected(key, rejection, host),
            (None, None) => self.send(key, Message::Request, host),
        }
        Ok(())
    }

    /// A node refuses a request from a queue pair that it is connected to already. That is why programs that connect
    /// their queue pairs by themselves give each id a dummy one.
    fn stale_connection(&self, id: &Id, offer: &Offer) -> Option<Rejection> {
        let other = self.ids.get(*self.offered.get(&(id.binding?.port.device, offer.qpn))?)?;
        let same_node = other.remote?.device.node == id.remote?.device.node;
        let cause = || format!("qp {} is in the connection of id {} to that node already", offer.qpn, other.handle);
        let stale = same_node && other.state.is_live() && !id.is_datagram() && !id.is_iwarp();
        stale.then(|| Rejection::new(Reason::StaleConnection, cause()))
    }

    fn make_offer(&mut self, key: Key, mut offer: Offer) {
        let id = &mut self.ids[key];
        offer.retry_count = offer.retry_count.min(MAX_RETRIES);
        offer.rnr_retry_count = offer.rnr_retry_count.min(MAX_RETRIES);
        if offer.qkey == 0 || !is_native(id) {
            offer.qkey = id.qkey();
        }
        if let Some(binding) = id.binding.filter(|_| !id.is_datagram()) {
            self.offered.insert((binding.port.device, offer.qpn), key);
        }
        id.terms.ours = offer;
    }

    pub(super) fn accept(&mut self, key: Key, uid: u64, offer: Offer, host: &mut dyn Host) -> Result<(), VerbError> {
        let id = &self.ids[key];
        let binding = id.bound()?;
        id.expect(&[State::RequestReceived])?;
        let room = if id.is_datagram() { room::DATAGRAM_REPLY } else { room::REPLY };
        let mut checked = id.check_private_data(&offer.private_data, room);
        if id.is_iwarp() {
            checked = checked.and_then(|()| host.check_iwarp_qp(binding.port, offer.qpn));
        }
        if let Err(error) = checked {
            let cause = format!("rdma_accept failed at {}: {error}", describe(id));
            self.refuse(key, Rejection::new(Reason::Consumer, cause), host);
            return Err(error);
        }
        self.make_offer(key, offer);
        let id = &mut self.ids[key];
        id.uid = uid;
        id.state = if id.is_datagram() { State::Closed } else { State::ReplySent };
        self.send_reply(key, host);
        Ok(())
    }

    pub(super) fn establish(&mut self, key: Key, host: &mut dyn Host) -> Result<(), VerbError> {
        self.ids[key].expect(&[State::ReplyReceived])?;
        self.ids[key].state = State::Established;
        self.send_ready_to_use(key, host);
        Ok(())
    }

    pub(super) fn reject(&mut self, key: Key, reason: u8, data: Vec<u8>, host: &mut dyn Host) -> Result<(), VerbError> {
        let reason = match reason {
            0 | 28 => Reason::Consumer,
            35 => Reason::VendorOption,
            other => return Err(verb_error!(EINVAL, "a program can't give {other} as its reason, only 28 or 35")),
        };
        let id = &self.ids[key];
        if id.is_datagram() || id.is_iwarp() {
            id.expect(&[State::RequestReceived])?;
        } else {
            id.expect(&[State::RequestSent, State::RequestReceived, State::ReplySent, State::ReplyReceived])?;
        }
        id.check_private_data(&data, if id.is_datagram() { room::DATAGRAM_REPLY } else { room::REJECT })?;
        let cause = format!("the program at {} called rdma_reject", describe(id));
        self.refuse(key, Rejection { reason, private_data: data, cause }, host);
        Ok(())
    }

    fn refuse(&mut self, key: Key, rejection: Rejection, host: &mut dyn Host) {
        self.disarm(key);
        (self.ids[key].state, self.ids[key].ending) = (State::Closed, Some(rejection.cause.clone()));
        self.send(key, Message::Reject(rejection), host);
    }

    /// Like the kernel's, this succeeds and does nothing while a connection is being set up or is over.
    pub(super) fn disconnect(&mut self, key: Key, host: &mut dyn Host) -> Result<(), VerbError> {
        let id = &mut self.ids[key];
        match id.state {
            State::Established if id.is_iwarp() => self.hang_up(key, host),
            State::Established => {
                id.state = State::DisconnectSent;
                self.send(key, Message::DisconnectRequest, host);
            }
            State::DisconnectReceived => {
                self.enter_time_wait(key, host);
                self.send(key, Message::DisconnectReply, host);
            }
            State::Listening if id.binding.is_some() && !id.is_iwarp() => {}
            state if state.has_connection() => {}
            _ => return Err(id.out_of_turn()),
        }
        Ok(())
    }

    /// Data that arrives before the peer's confirmation proves the connection just as well.
    pub(super) fn notify(&mut self, key: Key, event: u32, host: &mut dyn Host) -> Result<(), VerbError> {
        let id = &self.ids[key];
        if id.is_iwarp() && id.state.has_connection() {
            return Ok(());
        }
        require!(event == COMMUNICATION_ESTABLISHED, EINVAL, "event {event} is not IBV_EVENT_COMM_EST");
        require!(id.state != State::Established, EISCONN, "the id is connected already");
        id.expect(&[State::ReplySent])?;
        self.established(key, Detail::None, host);
        Ok(())
    }

    /// Takes an id off the network, when it is destroyed or its device is removed. Its last message gets one try.
    pub(super) fn withdraw(&mut self, key: Key, host: &mut dyn Host) {
        self.disarm(key);
        self.free_port(key);
        let id = &mut self.ids[key];
        let device_gone = id.binding.is_some_and(|binding| !host.topology().device(binding.port.device).present);
        let abandoned = |reason| {
            let how = if device_gone { "lost its device" } else { "was destroyed, or its process ended," };
            Message::Reject(Rejection::new(reason, format!("the id at {} {how} while connecting", describe(id))))
        };
        let farewell = match id.state {
            State::RequestSent if id.is_datagram() => None,
            State::RequestSent => Some(abandoned(Reason::Timeout)),
            State::RequestReceived | State::ReplySent | State::ReplyReceived => Some(abandoned(Reason::Consumer)),
            State::Established if id.is_iwarp() => Some(Message::Close),
            // An XRC target belongs to its domain, and outlives the process that connected it.
            State::Established if id.transport == Transport::XrcRecv => None,
            State::Established => Some(Message::DisconnectRequest),
            State::DisconnectReceived => Some(Message::DisconnectReply),
            _ => None,
        };
        (id.state, id.unsent) = (State::Closed, None);
        if let Some(binding) = id.binding {
            let queue_pair = (binding.port.device, id.terms.ours.qpn);
            if self.offered.get(&queue_pair) == Some(&key) {
                self.offered.remove(&queue_pair);
                if matches!(farewell, Some(Message::Close)) {
                    host.close_iwarp(binding.port, queue_pair.1);
                }
            }
        }
        match farewell {
            // The kernel closes a device's ids before it lets the device go.
            Some(message) if device_gone && !id.cut_off => self.deliver(key, message, host),
            Some(message) => self.send(key, message, host),
            None => {}
        }
        self.ids[key].unsent = None;
        for requester in std::mem::take(&mut self.ids[key].turned_away) {
            self.resend(requester, host);
        }
    }
}
