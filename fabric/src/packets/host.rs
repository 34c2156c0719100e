//! What a session needs from the queues, the memory and the network around it.

use std::time::Duration;

use super::{Packet, Request};
use crate::verbs::{AsyncEvent, WcStatus};

/// Why a request does not go on.
#[derive(Clone, Debug)]
pub enum Trouble {
    /// Something that no card would notice is in the way for a moment.
    Busy,
    /// The packet is dropped, for this reason.
    Silent(String),
    /// With the responder's `min_rnr_timer`.
    NoReceive {
        timer: u8,
        cause: String,
    },
    Fault(Failure),
}

/// The end of a request that failed.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: WcStatus,
    pub cause: String,
    pub blame: Blame,
}

/// Whether the responder's QP fails too.
#[derive(Clone, Copy, Debug)]
pub enum Blame {
    Requester,
    /// Without an event, a receive's completion tells its program.
    Responder(Option<AsyncEvent>),
}

impl Failure {
    pub fn of_requester(status: WcStatus, cause: impl Into<String>) -> Self {
        Self { status, cause: cause.into(), blame: Blame::Requester }
    }

    pub fn of_responder(status: WcStatus, event: Option<AsyncEvent>, cause: impl Into<String>) -> Self {
        Self { status, cause: cause.into(), blame: Blame::Responder(event) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Requester,
    Responder,
}

/// What the link makes of a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Arrives,
    ArrivesTwice,
    Lost(String),
}

/// What a card would count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incident {
    Duplicate,
    OutOfSequence,
    SequenceNak,
    ImpliedNak,
    NoReceive,
    AckTimeout,
}

/// The two QPs of a session, and the link between them.
pub trait Host {
    /// The request at this place of the send queue, if it may start before the earlier ones have ended.
    fn posted(&mut self, position: u32) -> Option<Request>;

    /// Fills `data` from the request's buffers.
    fn gather(&mut self, request: &Request, offset: u64, data: &mut [u8]) -> Result<(), Trouble>;

    /// Puts the answer of a read or an atomic into its buffers.
    fn scatter(&mut self, request: &Request, offset: u64, data: &[u8]) -> Result<(), Trouble>;

    /// Ends the oldest request, with the sequence numbers that it took.
    fn complete(&mut self, request: &Request, result: Result<u32, Failure>);

    /// Notes why the oldest request waits, and gives how long it has.
    fn wait(&mut self, request: &Request, trouble: &Trouble) -> Duration;

    fn carry(&mut self, from: End, packet: &Packet) -> Fate;

    fn note(&mut self, incident: Incident);

    /// Whether a responder takes the request's packets. If so, this gives the reads and atomics that it has room for.
    fn reach(&mut self, request: &Request) -> Result<u8, Trouble>;

    /// Places part of a send or a write. The last part completes the receive, if the message needs one.
    fn land(&mut self, request: &Request, offset: u64, data: &[u8]) -> Result<(), Trouble>;

    /// Whether a write is allowed, and goes to a region with relaxed ordering.
    fn is_relaxed(&mut self, request: &Request) -> bool;

    /// Checks the key and the range of a read or an atomic.
    fn permit(&mut self, request: &Request) -> Result<(), Trouble>;

    fn read(&mut self, request: &Request, offset: u64, data: &mut [u8]) -> Result<(), Trouble>;

    /// Does an atomic, and gives the word's old bytes.
    fn modify(&mut self, request: &Request) -> Result<[u8; 8], Trouble>;

    /// The responder has taken a whole message, or on an unreliable connection has dropped it.
    fn account(&mut self, request: &Request, dropped: Option<&str>);

    /// The responder is sending the NAK that ends it.
    fn refuse(&mut self, failure: &Failure);
}
