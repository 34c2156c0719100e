//! The names by which the library and the supervisor refer to files, contexts and objects.

use serde::{Deserialize, Serialize};

/// An open connection to the supervisor. It stands for one open file of a node's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(pub u32);

/// An open device, unique in the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ContextId(pub u32);

impl ContextId {
    /// The supervisor, when it executes requests itself. Lower numbers are states of a receive.
    pub const KERNEL: Self = Self(2);
}

/// An object of any kind, unique in the fabric. Where the kind is known, its own type stands instead, such as [`QpId`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Handle(pub u32);

/// The handle of an object of one kind.
pub trait Id: Copy + Into<Handle> {
    const KIND: Kind;

    /// Takes the caller's word for the kind. The supervisor checks it before use.
    fn of(handle: Handle) -> Self;
}

macro_rules! typed_ids {
    ($($(#[$doc:meta])* $name:ident: $kind:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl From<$name> for Handle {
            #[inline]
            fn from(id: $name) -> Self {
                Self(id.0)
            }
        }

        impl Id for $name {
            const KIND: Kind = Kind::$kind;

            fn of(handle: Handle) -> Self {
                Self(handle.0)
            }
        }
    )+};
}

typed_ids! {
    /// A protection domain, or a parent domain that stands for one.
    PdId: Pd,
    /// A thread domain.
    TdId: Td,
    /// A memory region.
    MrId: Mr,
    /// A memory window.
    MwId: Mw,
    /// A block of device memory.
    DmId: Dm,
    /// An address handle.
    AhId: Ah,
    /// A completion queue.
    CqId: Cq,
    /// A shared receive queue.
    SrqId: Srq,
    /// A queue pair.
    QpId: Qp,
    /// An XRC domain.
    XrcdId: Xrcd,
}

/// What can have a receive queue, and a number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum QueueId {
    Qp(QpId),
    Srq(SrqId),
}

impl From<QueueId> for Handle {
    fn from(id: QueueId) -> Self {
        match id {
            QueueId::Qp(qp) => qp.into(),
            QueueId::Srq(srq) => srq.into(),
        }
    }
}

/// What an object is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Pd,
    ParentDomain,
    Td,
    Mr,
    Mw,
    Dm,
    Ah,
    Cq,
    Srq,
    Qp,
    Xrcd,
}

impl Kind {
    /// The name in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pd => "pd",
            Self::ParentDomain => "parent domain",
            Self::Td => "td",
            Self::Mr => "mr",
            Self::Mw => "mw",
            Self::Dm => "dm",
            Self::Ah => "ah",
            Self::Cq => "cq",
            Self::Srq => "srq",
            Self::Qp => "qp",
            Self::Xrcd => "xrcd",
        }
    }
}
