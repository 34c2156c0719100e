//! The fabric's table of loopback aliases, mapped at its first use without a lock or an allocation.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use fabric::loopback::{TABLE_NAME, Table};
use nix::errno::Errno;

use crate::ground::path::PathBuffer;
use crate::ground::{keeping_errno, setting};

static START: AtomicUsize = AtomicUsize::new(0);
static LENGTH: AtomicUsize = AtomicUsize::new(0);

/// The addresses of the fabric, and those of this process's node.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub all: Table<'static>,
    pub own: Table<'static>,
}

/// The addresses, or `None` if the process is not on a node that the library makes. After an error, such as a lack
/// of descriptors, nobody can tell which addresses are the fabric's.
#[inline]
pub fn addresses() -> Result<Option<Addresses>, c_int> {
    if !setting::preloading() {
        return Ok(None);
    }
    if START.load(Ordering::Acquire) == 0 {
        match keeping_errno(map) {
            Ok(()) => {}
            // The fabric is gone, or another user's.
            Err(libc::ENOENT | libc::EACCES) if !super::is_active() => return Ok(None),
            Err(errno) => return Err(errno),
        }
    }
    let (start, length) = (START.load(Ordering::Acquire), LENGTH.load(Ordering::Relaxed));
    // SAFETY: the mapping is never removed, and the file never changes.
    let all = Table::new(unsafe { std::slice::from_raw_parts(start as *const u8, length) });
    Ok(Some(Addresses { all, own: all.of_node(setting::NODE.bytes()) }))
}

/// The addresses, for a caller that only asks about them.
pub fn known() -> Option<Addresses> {
    addresses().ok().flatten()
}

/// Raw calls, because UCX and MPI patch `mmap` to call back into their registration caches.
#[cold]
fn map() -> Result<(), c_int> {
    let mut path = PathBuffer::in_fabric(b"/")?;
    path.push(TABLE_NAME.as_bytes())?;
    let checked = |result: i64| if result == -1 { Err(Errno::last_raw()) } else { Ok(result as usize) };
    // SAFETY: the path is a C string, the descriptor is this function's, and the kernel chooses the address.
    unsafe {
        let fd = checked(libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_CLOEXEC))?;
        let mapped = checked(libc::syscall(libc::SYS_lseek, fd, 0usize, libc::SEEK_END)).and_then(|length| {
            let (protection, flags) = (libc::PROT_READ as usize, libc::MAP_PRIVATE as usize);
            let start = checked(libc::syscall(libc::SYS_mmap, 0usize, length, protection, flags, fd, 0usize))?;
            LENGTH.store(length, Ordering::Relaxed);
            START.store(start, Ordering::Release);
            Ok(())
        });
        libc::syscall(libc::SYS_close, fd);
        mapped
    }
}
