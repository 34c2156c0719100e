//! Regions of a dma-buf. Any descriptor that can be mapped stands for one; the library maps it out of the program's sight.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use fabric::shm::page_size;
use fabric::{VerbError, require};
use nix::errno::Errno;

/// A part of a buffer, mapped until this is dropped.
pub struct Mapped {
    start: u64,
    size: u64,
    /// Where the part's first byte is.
    pub address: u64,
}

impl Mapped {
    /// NCCL and UCX pass -1, and take EBADF to mean that the device has such regions.
    pub fn new(fd: c_int, offset: u64, length: u64, iova: u64, is_writable: bool) -> Result<Self, VerbError> {
        require!(fd >= 0, EBADF, "{fd} is no descriptor");
        // SAFETY: the descriptor is only asked about.
        let status = nix::sys::stat::fstat(unsafe { BorrowedFd::borrow_raw(fd) });
        let status = status.map_err(|errno| VerbError::system("the dma-buf", errno))?;
        let within = offset % page_size();
        require!(iova % page_size() == within, EINVAL, "iova {iova:#x} and offset {offset:#x} differ within a page");
        let fits = length != 0 && offset.checked_add(length).is_some_and(|end| end <= status.st_size as u64);
        require!(fits, EINVAL, "{length} bytes at {offset} are not in the buffer, which has {}", status.st_size);
        let (size, rights) = (within + length, libc::PROT_READ | if is_writable { libc::PROT_WRITE } else { 0 });
        // SAFETY: the kernel chooses the address. The raw call passes the hooks of registration caches.
        let start = unsafe {
            libc::syscall(
                libc::SYS_mmap,
                0u64,
                size,
                i64::from(rights),
                i64::from(libc::MAP_SHARED),
                i64::from(fd),
                offset - within,
            )
        };
        require!(
            start != -1,
            EINVAL,
            "descriptor {fd} can't be mapped, so it stands for no dma-buf: {}",
            Errno::last()
        );
        Ok(Self { start: start as u64, size, address: start as u64 + within })
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and its region is gone or was never made.
        unsafe { libc::syscall(libc::SYS_munmap, self.start, self.size) };
    }
}
