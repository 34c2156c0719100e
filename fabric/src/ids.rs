//! The names by which the library and the supervisor refer to files, contexts and objects.

use serde::{Deserialize, Serialize};

/// An open connection to the supervisor. It stands for one open file of a node's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(pub u32);

/// An open device, unique in the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ContextId(pub u32);

impl ContextId {
    /// The kernel, when it executes requests itself. Lower numbers are states of a receive.
    pub const KERNEL: Self = Self(2);
}

/// A kernel object, unique in the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Handle(pub u32);

/// What a kernel object is.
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
