//! What libibverbs itself asks of `/dev/infiniband/uverbsN`, past the driver.

use std::ffi::{c_ulong, c_void};
use std::os::fd::BorrowedFd;

use fabric::{VerbError, verb_error};

/// Serves one `write`.
///
/// # Safety
/// The pointers in `command` are the caller's promise, as they are to the kernel.
pub unsafe fn write(_file: BorrowedFd<'_>, _command: &[u8]) -> Result<usize, VerbError> {
    Err(verb_error!(EOPNOTSUPP, "unknown command"))
}

/// Serves one `ioctl` of RDMA's type, 0x1b.
///
/// # Safety
/// `argument` is the caller's promise, as it is to the kernel.
pub unsafe fn ioctl(_file: BorrowedFd<'_>, _request: c_ulong, _argument: *mut c_void) -> Result<(), VerbError> {
    Err(verb_error!(ENOTTY, "unknown ioctl"))
}

/// Called when a `read` of `size_of::<ib_uverbs_async_event_desc>()` bytes met the end of the file. If `fd` is a
/// context's `async_fd`, the supervisor has died: the answer is a fatal-device event, and EIO after that. For any
/// other descriptor this is `None`, takes no lock and is async-signal-safe.
pub fn async_end_of_file(_fd: i32, _event: &mut [u8]) -> Option<Result<usize, VerbError>> {
    None
}
