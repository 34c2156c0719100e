//! Queue pair types, states and attributes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::address::{AddressVector, Psn, Qpn};

super::coded! {
    /// `ibv_qp_type`.
    Transport {
        Rc = 2 => "RC",
        Uc = 3 => "UC",
        Ud = 4 => "UD",
        XrcSend = 9 => "XRC_SEND",
        XrcRecv = 10 => "XRC_RECV",
        Srd = 255 => "SRD",
    }
}

impl Transport {
    /// Whether the responder acknowledges, so that the requester learns of failures.
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    /// Whether each request names its own destination.
    #[inline]
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Ud | Self::Srd)
    }

    /// The transport of the queue pairs that this one's requests can reach.
    pub fn responder(self) -> Self {
        if self == Self::XrcSend { Self::XrcRecv } else { self }
    }
}

super::coded! {
    /// `ibv_qp_state`.
    QpState {
        Reset = 0 => "RESET",
        Init = 1 => "INIT",
        Rtr = 2 => "RTR",
        Rts = 3 => "RTS",
        Sqd = 4 => "SQD",
        Sqe = 5 => "SQE",
        Error = 6 => "ERR",
    }
}

impl QpState {
    /// Whether incoming packets are served.
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

bitflags::bitflags! {
    /// `ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct AttrMask: u32 {
        const STATE = 1 << 0;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
    }

    /// `ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1 << 0;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGETLB = 1 << 7;
        const RELAXED_ORDERING = 1 << 20;
    }
}

impl Access {
    /// The rest of the bits up to `IBV_ACCESS_OPTIONAL_LAST`, which a device ignores unless it knows them.
    const OPTIONAL: u32 = 0x1ff << 21;

    /// The flags of a C caller. Unknown ones are kept, for the kernel to refuse.
    pub fn from_caller(bits: u32) -> Self {
        Self::from_bits_retain(bits & !Self::OPTIONAL)
    }

    /// Whether the device may write to memory registered this way.
    pub fn writes(self) -> bool {
        self.intersects(Self::LOCAL_WRITE | Self::REMOTE_WRITE | Self::REMOTE_ATOMIC | Self::MW_BIND)
    }
}

/// `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpCaps {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// `ibv_qp_attr`. States and the MTU are raw, because a caller may pass anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAttrs {
    pub state: u32,
    pub cur_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub dest_qpn: Qpn,
    pub access: Access,
    pub av: AddressVector,
    pub pkey_index: u16,
    pub notify_drained: bool,
    pub sq_draining: bool,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

impl QpAttrs {
    /// How long a request is sent again without an answer: 4.096 µs × 2^timeout for each attempt. `None` is forever.
    pub fn retry_budget(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << self.timeout) * (u32::from(self.retry_cnt) + 1))
    }
}

/// How long a responder with this `min_rnr_timer` asks a requester to wait after an RNR NAK.
pub fn rnr_delay(timer: u8) -> Duration {
    // The specification's table of encodings, in units of 10 µs.
    const DELAYS: [u32; 32] = [
        65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072,
        4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
    ];
    Duration::from_micros(10) * DELAYS[usize::from(timer & 31)]
}
