//! The driver's callbacks: each converts from C, calls `fabric`, and converts back.

mod ops;

pub use ops::Op;

use std::ffi::{c_int, c_void};

use crate::sys;

/// The zeroed bytes that the driver must leave after `ibv_context` for this module.
pub const CONTEXT_TAIL: usize = 64;

/// Sets up a new context on the open uverbs file `cmd_fd`, with its `async_fd` and `num_comp_vectors`.
///
/// # Safety
/// `context` is initialised by libibverbs and is followed by [`CONTEXT_TAIL`] bytes.
pub unsafe fn open_context(_context: *mut sys::ibv_context, _cmd_fd: c_int) -> Result<(), fabric::VerbError> {
    Ok(())
}

/// Undoes [`open_context`]. It closes neither `cmd_fd` nor `async_fd`: libibverbs does.
///
/// # Safety
/// `context` was opened, and nothing uses it any more.
pub unsafe fn close_context(_context: *mut sys::ibv_context) {}

/// The C function for an operation, with the signature that today's `verbs_context_ops` gives it.
pub fn callback(_op: Op) -> *const c_void {
    std::ptr::null()
}
