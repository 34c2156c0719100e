//! What libibverbs itself asks of `/dev/infiniband/uverbsN`, past the driver.

use std::ffi::{c_ulong, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

use fabric::abi::uverbs::decode_create_comp_channel;
use fabric::control::{self, Call, Request};
use fabric::verbs::AsyncEvent;
use fabric::{VerbError, verb_error};

use crate::verbs;

/// Serves one `write`. The only command that no driver callback covers is the one that makes a completion channel.
///
/// # Safety
/// The pointers in `command` are the caller's promise, as they are to the kernel.
pub unsafe fn write(file: BorrowedFd<'_>, command: &[u8]) -> Result<usize, VerbError> {
    let response = decode_create_comp_channel(command)?;
    let (_, mut descriptors) = control::call_with(file, &Request::Verb(Call::CreateCompChannel), &[])?;
    let channel = descriptors.pop().ok_or_else(|| verb_error!(EPROTO, "the reply lacks the channel"))?;
    // SAFETY: the caller's promise.
    unsafe { (response as *mut i32).write_unaligned(channel.into_raw_fd()) };
    Ok(command.len())
}

/// Serves one `ioctl` of RDMA's type, 0x1b. ENOTTY sends libibverbs to `write`, and for GIDs to sysfs.
///
/// # Safety
/// `argument` is the caller's promise, as it is to the kernel.
pub unsafe fn ioctl(_file: BorrowedFd<'_>, _request: c_ulong, _argument: *mut c_void) -> Result<(), VerbError> {
    Err(verb_error!(ENOTTY, "the device takes its commands by write"))
}

/// Called when a `read` of `size_of::<ib_uverbs_async_event_desc>()` bytes met the end of the file. If `fd` is a
/// context's `async_fd`, the device was removed or the supervisor has died: the answer is a fatal-device event if
/// none has come, and EIO after that. For any other descriptor this is `None`, takes no lock and is async-signal-safe.
pub fn async_end_of_file(fd: i32, event: &mut [u8]) -> Option<Result<usize, VerbError>> {
    let record = AsyncEvent::DeviceFatal.record(0);
    let place = event.get_mut(..record.len())?;
    Some(if verbs::fatal_event_is_due(fd)? {
        place.copy_from_slice(&record);
        Ok(record.len())
    } else {
        Err(verb_error!(EIO, "the device is gone"))
    })
}
