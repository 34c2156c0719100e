//! libibverbs' private fields, which follow the public part of each object.

use std::ffi::c_int;

use super::context;
use crate::sys;

/// The zeroed bytes that follow every object handed to libibverbs, for its private fields.
pub const PRIVATE_TAIL: usize = 64;

/// The room for an `ibv_qp_ex` and libibverbs' private fields after it, in any release.
pub const QP_SIZE: usize = 512;

/// `VERBS_QP_EX`, in `verbs_qp.comp_mask`.
pub const QP_EXTENDED: u32 = 1 << 1;

/// Makes `ibv_qp_to_qp_ex` accept a queue pair that starts a buffer of `QP_SIZE` bytes.
///
/// # Safety
/// `qp` points to such a buffer, and its context is set. So are its `wr_*` members, because the flag of an old
/// release lies where a newer one has the last of them.
pub unsafe fn mark_extended(qp: *mut sys::ibv_qp) {
    // SAFETY: the context is one of ours, and the measured offset is aligned and within `QP_SIZE`.
    unsafe { qp.byte_add(context::qp_mask_offset((*qp).context)).cast::<u32>().write(QP_EXTENDED) }
}

/// Fills in the private fields by which libibverbs decides whether a region's pages need fork protection.
///
/// # Safety
/// `mr` is followed by [`PRIVATE_TAIL`] bytes.
pub unsafe fn describe_mr(mr: *mut sys::ibv_mr, is_host_memory: bool, access: c_int) {
    // `verbs_mr` adds `mr_type`, where 0 is a plain region and 1 a null one, and `access`.
    // SAFETY: the tail has room for both.
    unsafe { mr.add(1).cast::<[c_int; 2]>().write([c_int::from(!is_host_memory), access]) }
}
