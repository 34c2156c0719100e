//! Why a request did not go through, and what each end then sees.

use std::fmt;

use crate::address::Key;
use crate::shm::{CopyError, Denial, Span};
use crate::verbs::{Access, WcStatus, flag_names};

/// A key that does not open a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyFault {
    pub key: Key,
    pub range: Span,
    pub denial: Denial,
}

impl fmt::Display for KeyFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, range: Span { address, length }, denial } = *self;
        match denial {
            Denial::Unknown => write!(f, "{key} is not a valid key there"),
            Denial::Moving => write!(f, "{key} has pages that its program is just giving up"),
            Denial::OtherDomain => write!(f, "{key} belongs to another PD than the queue"),
            Denial::Lacks(access) => write!(f, "{key} was registered without {}", flag_names(&access)),
            Denial::Outside { iova, length: size } => {
                write!(f, "{key} covers {size} bytes at {iova:#x}, not {length} bytes at {address:#x}")
            }
            Denial::NotAnLkey => write!(f, "{key} is a memory window's, which works only as an rkey"),
            Denial::OtherQp(qpn) => write!(f, "{key} is a type 2 window's, bound through qp {qpn}"),
        }
    }
}

/// Why a request did not go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stall {
    #[error("only the kernel executes this request")]
    KernelOnly,
    #[error("another sender is using the same receive queue or atomic word, or a region's pages are moving")]
    Busy,
    #[error("the peer has no receive posted")]
    NoReceive,
    #[error("the peer's process has ended")]
    Gone,

    #[error("lkey {0}")]
    LocalKey(KeyFault),
    #[error("the request's buffer is registered but not mapped")]
    LocalMemory,
    #[error("an atomic needs 8 bytes of buffer, not {0}")]
    AtomicLength(u64),
    #[error("a read's scatter list can have {0} entries, the device's max_sge_rd")]
    ReadList(u32),

    #[error("{length} bytes don't fit the smaller of two different path MTUs, {limit}")]
    TooLong { length: u64, limit: u32 },
    #[error("qkey {sent:#x} is not the destination's, {expected:#x}")]
    Qkey { sent: u32, expected: u32 },
    #[error("the peer's QP does not allow {} (see its qp_access_flags and max_dest_rd_atomic)", flag_names(.0))]
    QpAccess(Access),
    #[error("an atomic's address must be a multiple of 8, and {0:#x} is not")]
    Misaligned(u64),
    #[error("rkey {0}")]
    RemoteKey(KeyFault),
    #[error("the remote range is registered but not mapped")]
    RemoteMemory,

    #[error("the receive's lkey {0}")]
    ReceiveKey(KeyFault),
    #[error("the receive's buffer is registered but not mapped")]
    ReceiveMemory,
    #[error("the message needs {needed} bytes{} and the receive has {room}", if *.datagram { ", with 40 for the GRH," } else { "" })]
    ReceiveShort { needed: u64, room: u64, datagram: bool },
}

impl Stall {
    pub(super) fn of_remote_copy(error: CopyError) -> Self {
        match error {
            CopyError::Gone => Self::Gone,
            CopyError::Here => Self::LocalMemory,
            CopyError::There => Self::RemoteMemory,
        }
    }

    /// The status of a fault that the requester finds itself, on any transport.
    pub fn local_status(self) -> Option<WcStatus> {
        match self {
            Self::LocalKey(_) | Self::LocalMemory => Some(WcStatus::LocalProtection),
            Self::ReadList(_) => Some(WcStatus::LocalQpOperation),
            Self::AtomicLength(_) => Some(WcStatus::LocalLength),
            _ => None,
        }
    }

    /// The status of a fault that the responder finds, and reports on a reliable transport.
    pub fn remote_status(self) -> Option<WcStatus> {
        match self {
            Self::RemoteKey(_) | Self::RemoteMemory => Some(WcStatus::RemoteAccess),
            Self::TooLong { .. } | Self::QpAccess(_) | Self::Misaligned(_) | Self::ReceiveShort { .. } => {
                Some(WcStatus::RemoteInvalidRequest)
            }
            Self::ReceiveKey(_) | Self::ReceiveMemory => Some(WcStatus::RemoteOperation),
            _ => None,
        }
    }

    /// The status of the receive, if that was at fault.
    pub fn receive_status(self) -> Option<WcStatus> {
        match self {
            Self::ReceiveKey(_) | Self::ReceiveMemory => Some(WcStatus::LocalProtection),
            Self::ReceiveShort { .. } => Some(WcStatus::LocalLength),
            _ => None,
        }
    }
}
