//! The requests that the supervisor serves, and its replies.

use serde::{Deserialize, Serialize};

use super::{
    Accusation, Addressed, Call, Doorbell, EventCounts, FileId, Handle, Keyed, MrId, Opened, QpId, Queues, Status,
};
use crate::address::{Gid, Key};
use crate::engine::RouteSpec;
use crate::resources::Resources;
use crate::shm::{ContextId, CqSpec, MemorySpec, ShareSpec};
use crate::survey::Survey;
use crate::topology::{Device, Node, Topology};
use crate::verbs::{Destination, QpAttrs};
use crate::{cm, mad};

/// What a connection stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    /// No device file: questions about the fabric, and changes to it.
    Admin,
    /// `/dev/infiniband/uverbsN`.
    Uverbs(usize),
    /// `/dev/infiniband/rdma_cm`.
    RdmaCm,
    /// `/dev/infiniband/umadN`.
    Umad(usize),
    /// `/dev/infiniband/issmN`.
    Issm(usize),
}

/// A message to the supervisor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// The first message of a connection. It stays first, so that any two builds can tell that they differ.
    Hello { build: String, kind: FileKind, node: String },
    /// The connection's id, as [`Reply::File`].
    Identify,
    /// The live state of the connection's node, as [`Reply::Node`].
    Node,
    /// The live state of every node, as [`Reply::Topology`].
    Topology,
    /// Renders the named node's trees under [`super::node_root`] and keeps them current from then on.
    PrepareNode(String),
    /// Brings the port counters in the sysfs tree of the connection's node up to date.
    RefreshCounters,
    /// As [`Reply::Status`].
    Status,
    /// Applies a fault, given in the words of `fakeverbs fault`.
    Fault(Vec<String>),
    /// A command on an `rdma_cm` file, answered by [`Reply::Cm`].
    Cm(cm::Command),
    /// A verb on a uverbs file.
    Verb(Call),
    /// Where a QP's requests go, as [`Reply::Route`]: `None` if the kernel must execute them.
    Resolve(QpId, Destination),
    /// The arena and the memory of a context that a route leads to, as descriptors.
    Attach(ContextId),
    /// A forked child takes the context over. Carries its memory.
    Adopt(MemorySpec),
    /// The process with this memory is closing the device. On return nothing writes to its regions any more.
    Close(MemorySpec),
    /// The QP has new requests, and the supervisor wants to see each post.
    Posted(QpId),
    /// A finding of `--strict`.
    Accuse(Accusation),
    /// The packets that the connection's node has received, as [`Reply::Count`].
    Heard,
    /// A region starts at this offset of a file in memory, which has this device and inode. Carries a path descriptor.
    Share { mr: MrId, file: (u64, u64), offset: u64 },
    /// The file behind a key of a context that a route leads to, as [`Reply::Share`] and a path descriptor.
    Map(ContextId, Key),
    /// The only request that gets no reply, and so carries no socket for one.
    Doorbell(Doorbell),
    /// As [`Reply::Survey`].
    Survey,
    /// A command on a `umad` file, answered by [`Reply::Mad`].
    Mad(mad::file::Command),
    /// The objects and the counters of the connection's node, as [`Reply::Resources`].
    Resources,
}

/// The answer to a [`Request`] that succeeded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    File(FileId),
    Node(Box<Node>),
    Topology(Topology),
    Status(Status),
    Survey(Survey),
    Cm(cm::Response),
    Mad(mad::file::Response),
    Resources(Resources),
    Opened(Opened),
    Device(Box<Device>),
    Handle(Handle),
    Gid(Gid),
    Keyed(Keyed),
    Addressed(Addressed),
    Cq(CqSpec),
    Queues(Queues),
    SrqLimit(u32),
    Count(u64),
    Share(ShareSpec),
    QpAttrs(QpAttrs),
    Destroyed(EventCounts),
    Route(Option<Box<RouteSpec>>),
}

/// The payload of the expected [`Reply`] variant, or EPROTO.
#[macro_export]
macro_rules! expect_reply {
    ($reply:expr, $variant:path) => {
        match $reply {
            $variant(payload) => Ok(payload),
            other => Err($crate::verb_error!(EPROTO, "the supervisor answered out of turn: {other:?}")),
        }
    };
}
