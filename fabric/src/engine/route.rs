//! The two ends of a transfer, as an engine sees them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{GrhSpec, Stall};
use crate::address::{Lid, Mtu, Qpn};
use crate::ids::{PdId, QueueId};
use crate::shm::{
    Arena, Board, CompletionRing, ContextId, CqSpec, Gate, Header, KeyTable, Memory, MemorySpec, Parcels, ReceiveQueue,
    Ref, RqSpec, SendQueue, Shadows, Tag, Target,
};
use crate::verbs::{Access, Opcode, Sge, Transport, Work};

/// One context's queues, keys and memory.
pub struct Side {
    pub id: ContextId,
    pub arena: Arc<Arena>,
    pub header: Ref<Header>,
    pub parcels: Ref<Parcels>,
    /// `None` in the context's own view: the memory is this process's.
    pub memory: Option<Memory>,
    pub shadows: Shadows,
}

impl Side {
    pub fn new(id: ContextId, arena: impl Into<Arc<Arena>>, memory: Option<Memory>) -> Option<Self> {
        let arena = arena.into();
        let shadows = memory.as_ref().map_or_else(Shadows::own, |memory| memory.spec().shadows);
        Some(Self { id, header: arena.one(0)?, parcels: arena.one(Parcels::OFFSET)?, arena, memory, shadows })
    }

    #[inline]
    pub fn keys(&self) -> KeyTable<'_> {
        KeyTable { arena: &self.arena, header: &self.header, context: self.id }
    }
}

/// The requester's end.
#[derive(Clone)]
pub struct Sender {
    pub side: Arc<Side>,
    pub queue: SendQueue,
    pub tag: Tag,
    pub pd: PdId,
    pub reads: ReadRules,
}

/// What a device asks of the buffers of a read or an atomic.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReadRules {
    /// iWARP's read response is a remote write.
    pub sink_access: Access,
    pub max_sge: u32,
    /// Whether an atomic's buffer counts as 8 bytes, whatever its length says.
    pub atomics_take_eight: bool,
}

impl ReadRules {
    /// A list's entry as the device reads it.
    #[inline]
    pub fn entry(&self, opcode: Opcode, sge: Sge) -> Sge {
        if self.atomics_take_eight && opcode.is_atomic() && sge.length != 0 { Sge { length: 8, ..sge } } else { sge }
    }
}

/// Where a responder takes its receives from, and completes them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InboxSpec {
    /// The QP or SRQ that owns the queue.
    pub owner: QueueId,
    pub queue: RqSpec,
    pub cq: CqSpec,
    pub tag: Tag,
    /// The PD of the receives' keys.
    pub pd: PdId,
}

/// A view of an [`InboxSpec`].
#[derive(Clone)]
pub struct Inbox {
    pub spec: InboxSpec,
    pub queue: ReceiveQueue,
    pub cq: CompletionRing,
}

impl Inbox {
    pub fn open(arena: &Arena, spec: InboxSpec) -> Option<Self> {
        Some(Self { spec, queue: ReceiveQueue::open(arena, spec.queue)?, cq: CompletionRing::open(arena, spec.cq)? })
    }
}

/// The kernel's finding that requests get through, with all that executing them needs. Addresses, ports, partitions,
/// states and sequence numbers are checked once, here, and it holds until the epoch or either stamp changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteSpec {
    pub epoch: u64,
    pub own_stamp: u64,
    pub send_cq: CqSpec,
    pub transport: Transport,
    pub own_qpn: Qpn,
    pub peer: ContextId,
    pub peer_memory: MemorySpec,
    /// The offset, the stamp and the number of the responder's gate: its QP's, or with XRC its SRQ's.
    pub gate: u64,
    pub stamp: u64,
    pub object: u32,
    pub qpn: Qpn,
    pub pd: PdId,
    pub access: Access,
    pub qkey: u32,
    /// The sender's own qkey, which stands in for one with its top bit set.
    pub own_qkey: u32,
    pub inbox: InboxSpec,
    /// The longest message that gets through.
    pub max_length: u32,
    /// The longest read or write, which only on SRD is another.
    pub max_rdma: u32,
    pub mtu: Mtu,
    pub slid: Lid,
    pub sl: u8,
    pub dlid_path_bits: u8,
    pub grh: Option<GrhSpec>,
    /// Indexes on the board.
    pub own_port: u32,
    pub peer_port: u32,
    pub device: u32,
}

impl RouteSpec {
    #[inline]
    pub fn check_qkey(&self, work: &Work) -> Result<(), Stall> {
        let (sent, expected) = (work.qkey(self.own_qkey), self.qkey);
        if self.transport.is_datagram() && sent != expected { Err(Stall::Qkey { sent, expected }) } else { Ok(()) }
    }

    /// The packets that a message takes.
    #[inline]
    pub fn packets(&self, length: u64) -> u32 {
        packets(length, self.mtu)
    }
}

/// The packets that a message takes at this MTU.
#[inline]
pub fn packets(length: u64, mtu: Mtu) -> u32 {
    (length.saturating_sub(1) >> mtu.bytes().trailing_zeros()) as u32 + 1
}

/// A view of a [`RouteSpec`].
pub struct Route {
    pub spec: RouteSpec,
    pub peer: Arc<Side>,
    pub inbox: Inbox,
    pub send_cq: CompletionRing,
    gate: Ref<Gate>,
}

impl Route {
    pub fn open(spec: RouteSpec, own: &Side, peer: Arc<Side>) -> Option<Self> {
        peer.memory.as_ref()?;
        let (inbox, gate) = (Inbox::open(&peer.arena, spec.inbox)?, peer.arena.one(spec.gate)?);
        Some(Self { send_cq: CompletionRing::open(&own.arena, spec.send_cq)?, inbox, gate, peer, spec })
    }

    /// Whether the route still holds. The answer lasts only while a hazard is held.
    #[inline]
    pub fn is_current(&self, board: &Board, own: &Gate) -> bool {
        self.spec.epoch == board.epoch() && self.spec.own_stamp == own.stamp() && self.spec.stamp == self.gate.stamp()
    }

    #[inline]
    pub fn memory(&self, paged: bool) -> Target<'_> {
        self.peer.memory.as_ref().expect("checked when the route was opened").target(paged)
    }
}
