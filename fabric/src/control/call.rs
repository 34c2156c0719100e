//! The verbs that go to the kernel, and what they get back.

use serde::{Deserialize, Serialize};

use crate::VerbError;
use crate::address::{AddressVector, Gid, Key, Lid, Qpn};
use crate::engine::News;
use crate::ids::{ContextId, CqId, DmId, Handle, Kind, MrId, PdId, QpId, QueueId, SrqId, TdId, XrcdId};
use crate::pins::PageNews;
use crate::shm::{BoardSpec, MemorySpec, RqSpec, SqSpec, Tag};
use crate::topology::{Dialect, EfaRdma, Features, Netdev, PortId};
use crate::verbs::{Access, AttrMask, PathId, QpAttrs, QpCaps, Transport, Verb};

/// The number of a device's interrupt vectors.
pub const COMPLETION_VECTORS: u32 = 8;

/// A memory region's range.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Range {
    pub address: u64,
    pub length: u64,
    pub iova: u64,
}

/// A new completion queue.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NewCq {
    pub entries: u32,
    pub vector: u32,
    /// The inode of the completion channel.
    pub channel: Option<u64>,
    /// What its events carry.
    pub cookie: u64,
    pub timestamps: bool,
    pub parent_domain: Option<PdId>,
}

/// A new shared receive queue.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NewSrq {
    pub pd: PdId,
    pub max_wr: u32,
    pub max_sge: u32,
    /// For XRC: its domain and its completion queue.
    pub xrc: Option<(XrcdId, CqId)>,
    pub cookie: u64,
    pub tag: Tag,
}

/// A new queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NewQp {
    pub transport: Transport,
    /// Its PD, or for `XRC_RECV` its XRC domain.
    pub domain: Handle,
    pub send_cq: Option<CqId>,
    pub recv_cq: Option<CqId>,
    pub srq: Option<SrqId>,
    pub caps: QpCaps,
    pub signal_all: bool,
    /// With `ibv_wr_*`: a bit for the code of each opcode that it will post.
    pub opcodes: Option<u32>,
    pub cookie: u64,
    pub send_tag: Tag,
    pub receive_tag: Tag,
}

/// A verb on an open device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Carries the process's memory. The reply carries the arena, the board and the event file.
    OpenDevice(MemorySpec),
    QueryDevice,
    QueryPort(u8),
    /// EFA: the GID of the port with this number.
    SourceGid(u16),
    AllocPd,
    AllocTd,
    AllocParentDomain {
        pd: PdId,
        td: Option<TdId>,
    },
    AllocDm {
        length: u64,
    },
    AllocMw {
        pd: PdId,
        kind: u32,
    },
    RegMr {
        pd: PdId,
        range: Range,
        access: Access,
        dm: Option<DmId>,
    },
    ReregMr {
        mr: MrId,
        pd: Option<PdId>,
        range: Option<Range>,
        access: Option<Access>,
    },
    CreateAh {
        pd: PdId,
        av: AddressVector,
    },
    /// The reply carries the channel.
    CreateCompChannel,
    CreateCq(NewCq),
    ResizeCq {
        cq: CqId,
        entries: u32,
    },
    CreateSrq(NewSrq),
    ModifySrq {
        srq: SrqId,
        limit: Option<u32>,
        max_wr: Option<u32>,
    },
    QuerySrq(SrqId),
    /// `file` is the device and inode that name a shared domain.
    OpenXrcd {
        file: Option<(u64, u64)>,
        create: bool,
        exclusive: bool,
    },
    CreateQp(NewQp),
    OpenQp {
        xrcd: XrcdId,
        qpn: Qpn,
        cookie: u64,
    },
    ModifyQp {
        qp: QpId,
        attrs: QpAttrs,
        mask: AttrMask,
        /// Whether the caller has CAP_NET_RAW.
        privileged: bool,
    },
    QueryQp(QpId),
    AttachMcast {
        qp: QpId,
        gid: Gid,
        lid: Lid,
    },
    DetachMcast {
        qp: QpId,
        gid: Gid,
        lid: Lid,
    },
    Destroy(Kind, Handle),
    /// A verb that the library serves itself, and that the kernel watches.
    Announce(Verb, Handle),
}

impl Call {
    /// The verb, and the object that it acts on if that exists already.
    pub fn subject(&self) -> (Verb, Option<Handle>) {
        match *self {
            Self::OpenDevice(_) => (Verb::OpenDevice, None),
            Self::QueryDevice => (Verb::QueryDevice, None),
            Self::QueryPort(_) | Self::SourceGid(_) => (Verb::QueryPort, None),
            Self::AllocPd => (Verb::AllocPd, None),
            Self::AllocTd => (Verb::AllocTd, None),
            Self::AllocParentDomain { .. } => (Verb::AllocParentDomain, None),
            Self::AllocDm { .. } => (Verb::AllocDm, None),
            Self::AllocMw { .. } => (Verb::AllocMw, None),
            Self::RegMr { .. } => (Verb::RegMr, None),
            Self::ReregMr { mr, .. } => (Verb::ReregMr, Some(mr.into())),
            Self::CreateAh { .. } => (Verb::CreateAh, None),
            Self::CreateCompChannel => (Verb::CreateCompChannel, None),
            Self::CreateCq(_) => (Verb::CreateCq, None),
            Self::ResizeCq { cq, .. } => (Verb::ResizeCq, Some(cq.into())),
            Self::CreateSrq(_) => (Verb::CreateSrq, None),
            Self::ModifySrq { srq, .. } => (Verb::ModifySrq, Some(srq.into())),
            Self::QuerySrq(srq) => (Verb::QuerySrq, Some(srq.into())),
            Self::OpenXrcd { .. } => (Verb::OpenXrcd, None),
            Self::CreateQp(_) => (Verb::CreateQp, None),
            Self::OpenQp { .. } => (Verb::OpenQp, None),
            Self::ModifyQp { qp, .. } => (Verb::ModifyQp, Some(qp.into())),
            Self::QueryQp(qp) => (Verb::QueryQp, Some(qp.into())),
            Self::AttachMcast { qp, .. } => (Verb::AttachMcast, Some(qp.into())),
            Self::DetachMcast { qp, .. } => (Verb::DetachMcast, Some(qp.into())),
            Self::Destroy(kind, handle) => (kind.destructor(), Some(handle)),
            Self::Announce(verb, handle) => (verb, Some(handle)),
        }
    }
}

/// A message to the kernel that gets no reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Doorbell {
    /// From the keeper of the nodes' network stacks: a port's netdevs, before a program changed them and after.
    Netdevs(PortId, [Vec<Netdev>; 2]),
    /// The QP has requests that its owner could not execute.
    Send(QpId),
    /// The QP or SRQ has a receive that the kernel waits for, or must flush.
    Receive(QueueId),
    /// A transfer has set something off, perhaps in a peer's queue.
    News(News),
    /// The owner no longer reads the destroyed queue at this offset.
    Release(u64),
    /// The library is moving pinned pages of the region with this key.
    Pages(Key, PageNews),
    /// The program has touched a buffer that a request owns, as this says.
    Touched(String),
    /// The library refused a verb itself.
    Refused(Verb, Option<Handle>, VerbError),
    /// A survey asked to hear when the CQ is next found empty.
    PolledEmpty(CqId),
    Unacknowledged(Unacknowledged),
}

/// The events that a destructor waits for the program to acknowledge. There are none once it has stopped waiting.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unacknowledged {
    /// As in `cq 3`.
    pub object: String,
    pub verb: Verb,
    pub events: EventCounts,
}

/// An open device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Opened {
    pub context: ContextId,
    pub board: BoardSpec,
    pub iwarp: bool,
    pub atomics: bool,
    pub reads: crate::engine::ReadRules,
    /// Whether the kernel wants to hear of [`Doorbell::Refused`].
    pub reports: bool,
    pub lacks: Features,
    pub dialect: Dialect,
    pub efa_rdma: EfaRdma,
    pub pci_vendor: u16,
    /// Under `--chaos`: the seed of the library's own choices.
    pub chaos: Option<u64>,
    pub strict: bool,
    /// The first and the end of the board's meters that count this node's packets, unless switches spread those over others.
    pub node_meters: Option<(u32, u32)>,
}

/// Misuse of a QP that the library has seen in a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Accusation {
    pub qp: QpId,
    /// Otherwise the call is a post.
    pub is_poll: bool,
    pub what: String,
}

/// A memory region or window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Keyed {
    pub handle: Handle,
    pub key: Key,
}

/// An address handle.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Addressed {
    pub handle: Handle,
    pub path: PathId,
    /// EFA: the number of the port that it leads to.
    pub number: u16,
}

/// A queue pair or a shared receive queue.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Queues {
    pub handle: Handle,
    /// The QPN or the SRQ's number.
    pub number: u32,
    /// The offset of its gate, which starts its block. `XRC_RECV` has none.
    pub gate: Option<u64>,
    pub send: Option<SqSpec>,
    pub receive: Option<RqSpec>,
}

/// The events of a destroyed object that the program has read, and must acknowledge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventCounts {
    pub asynchronous: u32,
    pub completion: u32,
}
