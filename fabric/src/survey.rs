//! One look at every queue of a fabric and at what waits. Two that are alike show a hang.

use serde::{Deserialize, Serialize};

use crate::address::Qpn;
use crate::shm::{Arming, ReceiveQueue};
use crate::site::CallSite;
use crate::verbs::QpState;

/// The answer to `Request::Survey`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub contexts: Vec<ContextUse>,
    pub handshakes: Vec<Handshake>,
    pub releases: Vec<Release>,
    /// The process whose call a fault on single operations struck first.
    pub struck: Option<u32>,
}

/// One open device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ContextUse {
    /// Unique in the fabric.
    pub id: u32,
    pub node: String,
    pub device: String,
    pub pid: u32,
    pub qps: Vec<QpUse>,
    pub cqs: Vec<CqUse>,
    pub srqs: Vec<SrqUse>,
    pub destroys: Vec<WaitingDestroy>,
}

/// How full a queue is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    pub depth: u32,
    pub used: u32,
    /// Changes whenever an entry passes through.
    pub progress: u64,
}

impl Fill {
    /// The used entries are the receives that no message has taken yet.
    pub fn of_receives(queue: &ReceiveQueue) -> Self {
        let progress = queue.waiting().next().map_or(0, |claim| claim.position.into());
        Self { depth: queue.spec.capacity, used: queue.waiting().count() as u32, progress }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QpUse {
    pub qpn: Qpn,
    pub state: QpState,
    pub send: SendUse,
    /// Its own receive queue.
    pub receive: Option<Fill>,
    pub srq: Option<u32>,
    pub recv_cq: Option<u32>,
    /// Why nothing can come from the QP that it is connected to.
    pub peer_trouble: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SendUse {
    pub cq: u32,
    /// A request uses its slot until its own completion, or a later one, is polled.
    pub fill: Fill,
    /// The requests that have not ended.
    pub unfinished: u32,
    /// How many requests were posted after the last signalled one.
    pub unsignalled: u32,
    /// Where the last request was posted, if that is known.
    pub last_post: CallSite,
    pub stall: Option<Stall>,
}

/// The first unfinished request of a send queue, while it can't go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// As in `SEND wr_id 0x1`.
    pub request: String,
    /// Otherwise it waits for an acknowledgement.
    pub needs_receive: bool,
    pub cause: String,
    pub posted: CallSite,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CqUse {
    pub handle: u32,
    pub fill: Fill,
    pub channel: Option<ChannelUse>,
    /// Each survey asks the next thread that finds the CQ empty to say so. This counts the answers.
    pub empty_polls: u64,
    /// Where the last of them polled.
    pub polled: CallSite,
    pub created: CallSite,
}

/// A CQ's part in its completion channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChannelUse {
    pub arming: Option<Arming>,
    /// The events that the CQ has raised.
    pub events: u64,
    /// Whether the channel is readable.
    pub is_unread: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SrqUse {
    pub handle: u32,
    pub fill: Fill,
    /// Where an XRC one completes.
    pub cq: Option<u32>,
}

/// A destructor that waits in the library until the program acknowledges the object's events.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitingDestroy {
    /// As in `cq 3`.
    pub object: String,
    pub verb: String,
    pub completion_events: u32,
    pub async_events: u32,
    pub called: CallSite,
}

/// An rdma_cm id that waits for its peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handshake {
    pub node: String,
    pub pid: u32,
    pub id: u32,
    pub awaiting: Awaiting,
    /// What it waits for, and why that doesn't come.
    pub words: String,
    /// The call that began the wait.
    pub called: CallSite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Awaiting {
    Request,
    Answer,
    /// Its connection is over.
    Nothing,
}

/// An event channel's latest `rdma_destroy_id`. librdmacm then waits until the id's events are acknowledged, and
/// tells nobody when it stops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub node: String,
    pub pid: u32,
    pub id: u32,
    /// Of librdmacm's structure for the id.
    pub address: u64,
    pub called: CallSite,
}
