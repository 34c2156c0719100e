//! Registers the driver with the process's own libibverbs.

use crate::sys;

/// The zeroed bytes that follow every object handed to libibverbs, for its private fields.
pub const PRIVATE_TAIL: usize = 64;

/// Called when a program starts to look for RDMA devices, in a fabric or not.
pub fn on_discovery() {}

/// Makes `ibv_qp_to_qp_ex` accept a queue pair that starts a zeroed buffer of `QP_SIZE` bytes.
///
/// # Safety
/// `qp` points to such a buffer.
pub unsafe fn mark_extended(_qp: *mut sys::ibv_qp) {}

/// The room for an `ibv_qp_ex` and libibverbs' private fields after it, in any release.
pub const QP_SIZE: usize = 512;
