//! Commands written to `/dev/infiniband/rdma_cm`.

use std::os::fd::BorrowedFd;

use fabric::{VerbError, verb_error};

/// Serves one `write`.
///
/// # Safety
/// The pointers in `command` are the caller's promise, as they are to the kernel.
pub unsafe fn write(_file: BorrowedFd<'_>, _command: &[u8]) -> Result<usize, VerbError> {
    Err(verb_error!(EINVAL, "unknown command"))
}
