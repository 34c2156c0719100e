//! Work requests and their completions.

use serde::{Deserialize, Serialize};

use super::{Access, Transport};
use crate::address::{Key, Lid, Qpn};

/// The most scatter/gather entries that any device takes.
pub const MAX_SGE: usize = 32;
/// The most inline data that any device takes.
pub const MAX_INLINE: usize = 1024;
/// The room that every UD receive leaves for a global route header.
pub const GRH_SIZE: usize = 40;

super::coded! {
    /// `ibv_wr_opcode`.
    Opcode {
        Write = 0 => "RDMA_WRITE",
        WriteWithImm = 1 => "RDMA_WRITE_WITH_IMM",
        Send = 2 => "SEND",
        SendWithImm = 3 => "SEND_WITH_IMM",
        Read = 4 => "RDMA_READ",
        CompareSwap = 5 => "ATOMIC_CMP_AND_SWP",
        FetchAdd = 6 => "ATOMIC_FETCH_AND_ADD",
        LocalInv = 7 => "LOCAL_INV",
        BindMw = 8 => "BIND_MW",
        SendWithInv = 9 => "SEND_WITH_INV",
        AtomicWrite = 15 => "ATOMIC_WRITE",
    }
}

impl Opcode {
    /// The specification's table of operations by transport.
    pub fn works_on(self, transport: Transport) -> bool {
        match transport {
            Transport::Rc | Transport::XrcSend => true,
            Transport::Uc => !self.fetches() && self != Self::AtomicWrite,
            Transport::Ud => matches!(self, Self::Send | Self::SendWithImm),
            Transport::Srd => {
                matches!(self, Self::Send | Self::SendWithImm | Self::Write | Self::WriteWithImm | Self::Read)
            }
            Transport::XrcRecv => false,
        }
    }

    /// Whether iWARP has the operation.
    pub fn works_on_iwarp(self) -> bool {
        !self.is_atomic() && !matches!(self, Self::WriteWithImm | Self::SendWithImm)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd | Self::AtomicWrite)
    }

    /// Whether the request's own buffers are written rather than read.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }

    /// What the responder's QP and key must allow.
    pub fn remote_access(self) -> Access {
        match self {
            Self::Read => Access::REMOTE_READ,
            Self::CompareSwap | Self::FetchAdd => Access::REMOTE_ATOMIC,
            Self::Write | Self::WriteWithImm | Self::AtomicWrite => Access::REMOTE_WRITE,
            _ => Access::empty(),
        }
    }

    /// Whether the request stays on its own device.
    pub fn is_local(self) -> bool {
        matches!(self, Self::LocalInv | Self::BindMw)
    }

    /// The `ibv_wc_opcode` of the requester's completion.
    pub fn completion(self) -> WcOpcode {
        match self {
            Self::Send | Self::SendWithImm | Self::SendWithInv => WcOpcode::Send,
            Self::Write | Self::WriteWithImm => WcOpcode::Write,
            Self::Read => WcOpcode::Read,
            Self::CompareSwap => WcOpcode::CompareSwap,
            Self::FetchAdd => WcOpcode::FetchAdd,
            Self::LocalInv => WcOpcode::LocalInv,
            Self::BindMw => WcOpcode::BindMw,
            Self::AtomicWrite => WcOpcode::AtomicWrite,
        }
    }
}

super::coded! {
    /// `ibv_wc_opcode`.
    WcOpcode {
        Send = 0 => "SEND",
        Write = 1 => "RDMA_WRITE",
        Read = 2 => "RDMA_READ",
        CompareSwap = 3 => "COMP_SWAP",
        FetchAdd = 4 => "FETCH_ADD",
        BindMw = 5 => "BIND_MW",
        LocalInv = 6 => "LOCAL_INV",
        AtomicWrite = 9 => "ATOMIC_WRITE",
        Recv = 128 => "RECV",
        RecvWriteWithImm = 129 => "RECV_RDMA_WITH_IMM",
    }
}

super::coded! {
    /// `ibv_wc_status`.
    WcStatus {
        Success = 0 => "SUCCESS",
        LocalLength = 1 => "LOC_LEN_ERR",
        LocalQpOperation = 2 => "LOC_QP_OP_ERR",
        LocalProtection = 4 => "LOC_PROT_ERR",
        Flushed = 5 => "WR_FLUSH_ERR",
        MwBind = 6 => "MW_BIND_ERR",
        BadResponse = 7 => "BAD_RESP_ERR",
        LocalAccess = 8 => "LOC_ACCESS_ERR",
        RemoteInvalidRequest = 9 => "REM_INV_REQ_ERR",
        RemoteAccess = 10 => "REM_ACCESS_ERR",
        RemoteOperation = 11 => "REM_OP_ERR",
        RetryExceeded = 12 => "RETRY_EXC_ERR",
        RnrRetryExceeded = 13 => "RNR_RETRY_EXC_ERR",
        RemoteInvalidRdRequest = 15 => "REM_INV_RD_REQ_ERR",
        RemoteAbort = 16 => "REM_ABORT_ERR",
        Fatal = 19 => "FATAL_ERR",
        ResponseTimeout = 20 => "RESP_TIMEOUT_ERR",
        General = 21 => "GENERAL_ERR",
    }
}

bitflags::bitflags! {
    /// `ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        const FENCE = 1 << 0;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        const INLINE = 1 << 3;
        /// Not one of the program's: the QP's transport lacks the operation, and its driver let that through.
        const UNFIT = 1 << 7;
    }

    /// `ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct WcFlags: u8 {
        const GRH = 1 << 0;
        const WITH_IMM = 1 << 1;
        const WITH_INV = 1 << 3;
    }
}

/// `ibv_sge`, with its layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub length: u32,
    pub lkey: u32,
}

/// An address vector that the kernel has checked, numbered within its context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PathId(pub u32);

/// The part of a request's destination that its queue pair leaves open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Destination {
    /// UD: the address handle's path.
    pub path: PathId,
    /// UD: the remote QPN. XRC: the remote SRQ's number.
    pub number: u32,
}

/// A send request without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub wr_id: u64,
    pub opcode: Opcode,
    pub flags: SendFlags,
    /// Where a write, read or atomic goes, or where a window starts.
    pub remote_address: u64,
    /// The key for `remote_address`, the key to invalidate, or a window's next key.
    pub rkey: Key,
    /// Immediate data in wire order, or the lkey of the region that a window is bound to.
    pub immediate: u32,
    /// Atomics: compare or add, then swap. Bind: length, then access. UD: the qkey first.
    pub operands: [u64; 2],
    /// For a bind, `number` is the window's handle.
    pub destination: Destination,
}

impl Work {
    /// A request with every operand zero.
    #[inline]
    pub fn new(wr_id: u64, opcode: Opcode, flags: SendFlags) -> Self {
        let (rkey, destination) = Default::default();
        Self { wr_id, opcode, flags, remote_address: 0, rkey, immediate: 0, operands: [0; 2], destination }
    }

    /// The qkey that a datagram carries. One with its top bit set stands for that of the sender's QP.
    #[inline]
    pub fn qkey(&self, own: u32) -> u32 {
        Some(self.operands[0] as u32).filter(|qkey| qkey >> 31 == 0).unwrap_or(own)
    }
}

/// A work completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wr_id: u64,
    pub status: WcStatus,
    pub opcode: WcOpcode,
    pub flags: WcFlags,
    pub byte_len: u32,
    /// Immediate data in wire order, or the invalidated key.
    pub immediate: u32,
    pub qpn: Qpn,
    pub source_qpn: Qpn,
    pub slid: Lid,
    pub sl: u8,
    pub dlid_path_bits: u8,
    /// Nanoseconds of `CLOCK_MONOTONIC`, if the completion queue asked for them.
    pub timestamp: u64,
    pub vendor_err: u8,
    /// EFA: the number of the sender's port, if the receiver has no address handle for it.
    pub stranger: Option<u16>,
}

impl Completion {
    /// A completion with only the fields that are valid after an error.
    #[inline]
    pub fn new(status: WcStatus, opcode: WcOpcode, qpn: Qpn) -> Self {
        Self {
            wr_id: 0,
            status,
            opcode,
            flags: WcFlags::empty(),
            byte_len: 0,
            immediate: 0,
            qpn,
            source_qpn: Qpn(0),
            slid: Lid(0),
            sl: 0,
            dlid_path_bits: 0,
            timestamp: 0,
            vendor_err: 0,
            stranger: None,
        }
    }

    /// Fills the fields that only a datagram's receive defines.
    pub fn spoil_source(&mut self, garbage: u64) {
        self.source_qpn = Qpn(garbage as u32 & 0xff_ffff);
        self.slid = Lid((garbage >> 24) as u16);
        self.sl = (garbage >> 40) as u8;
        self.dlid_path_bits = (garbage >> 48) as u8;
    }

    /// Fills the fields that the specification leaves undefined for this status and opcode.
    pub fn spoil(&mut self, dice: &mut fastrand::Rng) {
        let has_failed = self.status != WcStatus::Success;
        let is_receive = !has_failed && matches!(self.opcode, WcOpcode::Recv | WcOpcode::RecvWriteWithImm);
        let has_length =
            is_receive || matches!(self.opcode, WcOpcode::Read | WcOpcode::CompareSwap | WcOpcode::FetchAdd);
        if has_failed || !has_length {
            self.byte_len = dice.u32(..);
        }
        if !is_receive {
            self.spoil_source(dice.u64(..));
        }
        if !is_receive || !self.flags.intersects(WcFlags::WITH_IMM | WcFlags::WITH_INV) {
            self.immediate = dice.u32(..);
        }
        if has_failed {
            self.opcode = WcOpcode::ALL[dice.usize(..WcOpcode::ALL.len())];
            self.flags = WcFlags::from_bits_truncate(dice.u8(..));
        }
    }
}

/// The device's clock, which ticks in nanoseconds.
pub fn device_clock() -> u64 {
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    now.map_or(0, |now| std::time::Duration::from(now).as_nanos() as u64)
}
