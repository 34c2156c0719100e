//! What EFA's provider checks at a post, and what its card puts in a completion.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::Context;
use crate::address::{Gid, Lid};
use crate::control::{Call, Reply};
use crate::topology::{Dialect, EfaRdma};
use crate::verbs::{Completion, Opcode, SendFlags, WcOpcode, WcStatus, Work};
use crate::{VerbError, expect_reply, require};

/// The source of a message from a port that the receiver has no address handle for.
const NO_HANDLE: Lid = Lid(0xffff);

/// How many address handles a context has for each port. A port's number on the board is that of its handles.
pub struct Handles(Box<[AtomicU32]>);

impl Handles {
    pub fn new(ports: u32) -> Self {
        Self((0..ports.min(NO_HANDLE.0.into())).map(|_| AtomicU32::new(0)).collect())
    }
}

/// The card's own status, from `efa_io_comp_status`. After a time-out, `byte_len` says whether the peer ever answered.
fn vendor_err(completion: &Completion) -> u8 {
    match completion.status {
        WcStatus::Success => 0,
        WcStatus::Flushed => 1,
        WcStatus::LocalProtection => 5,
        WcStatus::LocalLength => 6,
        WcStatus::LocalQpOperation => 4,
        WcStatus::RemoteAccess => 7,
        WcStatus::RemoteAbort => 8,
        WcStatus::RemoteInvalidRdRequest => 9,
        WcStatus::RnrRetryExceeded => 10,
        WcStatus::RemoteInvalidRequest => 11,
        WcStatus::BadResponse => 12,
        WcStatus::ResponseTimeout if completion.byte_len != 0 => 13,
        WcStatus::RemoteOperation => 14,
        WcStatus::ResponseTimeout => 15,
        _ => 2,
    }
}

impl Context {
    #[inline]
    pub fn is_efa(&self) -> bool {
        self.opened.dialect == Dialect::Efa
    }

    pub(super) fn check_efa_opcode(&self, opcode: Opcode) -> Result<(), VerbError> {
        let needed = match opcode {
            Opcode::Read => EfaRdma::Read,
            Opcode::Write | Opcode::WriteWithImm => EfaRdma::ReadAndWrite,
            _ => EfaRdma::None,
        };
        require!(self.opened.efa_rdma >= needed, EOPNOTSUPP, "this generation of EFA has no {opcode}");
        Ok(())
    }

    /// An address handle with this number was made, or destroyed.
    pub fn count_handle(&self, number: u16, is_made: bool) {
        if let Some(count) = self.handles.0.get(usize::from(number)) {
            count.fetch_add(if is_made { 1 } else { u32::MAX }, Relaxed);
        }
    }

    /// The GID of a [`Completion::stranger`].
    pub fn gid_of(&self, number: u16) -> Result<Gid, VerbError> {
        expect_reply!(self.call(Call::SourceGid(number))?, Reply::Gid)
    }

    #[inline]
    pub(super) fn as_efa_reports(&self, completion: &Completion) -> Completion {
        let mut reported = Completion { vendor_err: vendor_err(completion), ..*completion };
        let is_known =
            || self.handles.0.get(usize::from(completion.slid.0)).is_some_and(|count| count.load(Relaxed) != 0);
        match completion.opcode {
            WcOpcode::Read => reported.opcode = WcOpcode::Send,
            WcOpcode::Recv | WcOpcode::RecvWriteWithImm if !is_known() => {
                reported.stranger = Some(std::mem::replace(&mut reported.slid, NO_HANDLE).0);
            }
            _ => {}
        }
        reported
    }
}

/// Checks a request that has `entries` buffers, of which the QP takes `most`.
#[inline]
pub(super) fn check_request(work: &Work, signal_all: bool, entries: usize, most: u32) -> Result<(), VerbError> {
    let Work { opcode, flags, .. } = *work;
    require!(signal_all || flags.contains(SendFlags::SIGNALED), EINVAL, "on EFA every request must be signalled");
    require!(!flags.intersects(SendFlags::FENCE | SendFlags::SOLICITED), EINVAL, "EFA has no fence or solicited event");
    require!(entries <= most as usize, EINVAL, "{entries} gather entries, and the QP takes {most}");
    let is_plain = entries == 1 && !flags.contains(SendFlags::INLINE);
    require!(is_plain || opcode.remote_access().is_empty(), EINVAL, "on EFA an {opcode} has one buffer, not inline");
    Ok(())
}
