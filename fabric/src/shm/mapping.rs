//! Shared mappings, and typed references into them.

use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::atomic::{AtomicU32, AtomicU64};
use crate::verbs::Sge;

/// The granule of allocation and mapping: a multiple of every page size.
pub const GRANULE: u64 = 64 << 10;

/// The size of the machine's pages.
pub fn page_size() -> u64 {
    // SAFETY: the call reads a value that the loader was given.
    unsafe { libc::getauxval(libc::AT_PAGESZ) }
}

/// A type that may live in shared memory.
///
/// # Safety
/// It consists of atomics and padding alone, so that any bytes are valid and may change at any time.
pub unsafe trait Shared: Sync {}

// SAFETY: an atomic.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an array adds nothing to its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// A memfd that can never shrink, so that no holder can make another's mapping fault.
pub fn create_file(name: &std::ffi::CStr, size: u64) -> nix::Result<OwnedFd> {
    let file = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    nix::unistd::ftruncate(&file, size as i64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
    Ok(file)
}

/// A range of address space. It uses raw system calls, because UCX and libfabric patch libc's `mmap` and `munmap`
/// to call into their registration caches, and those call verbs.
pub struct Mapping {
    base: NonNull<u8>,
    length: usize,
}

// SAFETY: the memory is reached only as `Shared` types.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps part of a file from [`create_file`].
    pub fn of_file(file: BorrowedFd<'_>, offset: u64, length: u64, writable: bool) -> nix::Result<Arc<Self>> {
        if (nix::sys::stat::fstat(file)?.st_size as u64) < offset + length {
            return Err(Errno::ERANGE);
        }
        Self::of_any_file(file, offset, length, writable).map(Arc::new)
    }

    /// Maps part of a file that may be shorter, now or later. Touching what it lacks raises SIGBUS.
    pub(super) fn of_any_file(file: BorrowedFd<'_>, offset: u64, length: u64, writable: bool) -> nix::Result<Self> {
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        Self::map(0, length as usize, protection, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    /// Maps private, zeroed memory, at `hint` if that is free.
    pub fn private(hint: usize, length: usize) -> nix::Result<Self> {
        Self::map(hint, length, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    fn map(hint: usize, length: usize, protection: i32, flags: i32, fd: i32, offset: u64) -> nix::Result<Self> {
        let (protection, flags, fd) = (i64::from(protection), i64::from(flags), i64::from(fd));
        // SAFETY: without MAP_FIXED, a new mapping replaces nothing.
        let address =
            Errno::result(unsafe { libc::syscall(libc::SYS_mmap, hint, length, protection, flags, fd, offset) })?;
        Ok(Self { base: NonNull::new(address as *mut u8).ok_or(Errno::ENOMEM)?, length })
    }

    pub fn address(&self) -> u64 {
        self.base.as_ptr() as u64
    }

    /// Leaves the mapping out of forked children.
    pub fn keep_from_children(&self) {
        // SAFETY: the advice changes nothing in this process.
        unsafe { libc::syscall(libc::SYS_madvise, self.base.as_ptr(), self.length, i64::from(libc::MADV_DONTFORK)) };
    }

    /// `count` values at `offset`, if they are aligned and inside the mapping.
    #[inline]
    pub fn get<T: Shared>(&self, offset: u64, count: usize) -> Option<&[T]> {
        let offset = usize::try_from(offset).ok()?;
        let end = offset.checked_add(count.checked_mul(size_of::<T>())?)?;
        // SAFETY: the range is inside the mapping and aligned, and `T` is valid for any bytes.
        (end <= self.length && offset.is_multiple_of(align_of::<T>()))
            .then(|| unsafe { std::slice::from_raw_parts(self.base.add(offset).cast().as_ptr(), count) })
    }

    /// As [`Self::get`], keeping the mapping alive.
    pub fn slice<T: Shared>(self: &Arc<Self>, offset: u64, count: usize) -> Option<Slice<T>> {
        Some(Ref { target: NonNull::from(self.get(offset, count)?), _mapping: Arc::clone(self) })
    }

    /// One value, keeping the mapping alive.
    pub fn one<T: Shared>(self: &Arc<Self>, offset: u64) -> Option<Ref<T>> {
        Some(Ref { target: NonNull::from(&self.get(offset, 1)?[0]), _mapping: Arc::clone(self) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every reference into it borrows or owns `self`.
        unsafe { libc::syscall(libc::SYS_munmap, self.base.as_ptr(), self.length) };
    }
}

/// A value in shared memory.
pub struct Ref<T: ?Sized> {
    target: NonNull<T>,
    _mapping: Arc<Mapping>,
}

/// An array in shared memory.
pub type Slice<T> = Ref<[T]>;

// SAFETY: a `Ref` is a shared reference that keeps its target alive.
unsafe impl<T: ?Sized + Sync> Send for Ref<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Sync> Sync for Ref<T> {}

impl<T: ?Sized> Clone for Ref<T> {
    fn clone(&self) -> Self {
        Self { target: self.target, _mapping: Arc::clone(&self._mapping) }
    }
}

impl<T: ?Sized> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the target came from `Mapping::get`, and the mapping is alive.
        unsafe { self.target.as_ref() }
    }
}

/// Starts to fetch a cache line that is about to be written, so that several misses overlap.
#[inline]
pub fn prefetch_for_write<T>(target: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect on the program's state.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) target, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = target;
}

/// A cache line that is likely to be read soon. It may have been unmapped since.
#[derive(Clone, Copy)]
pub struct Hint(usize);

impl Hint {
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn of<T>(target: &T) -> Self {
        Self(std::ptr::from_ref(target).addr())
    }

    /// Starts to fetch the line.
    #[inline]
    pub fn follow(self) {
        #[cfg(target_arch = "x86_64")]
        if self.0 != 0 {
            // SAFETY: a prefetch never faults, and has no effect on the program's state.
            unsafe { std::arch::asm!("prefetcht0 [{}]", in(reg) self.0, options(nostack, readonly, preserves_flags)) };
        }
    }
}

/// Stores `bytes` in `words`, as far as they fit.
#[inline(always)]
pub fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks::<8>();
    for (word, chunk) in words.iter().zip(whole) {
        word.store(u64::from_le_bytes(*chunk), Relaxed);
    }
    if let Some(word) = words.get(whole.len()).filter(|_| !rest.is_empty()) {
        let last = rest.iter().rev().fold(0, |last, byte| last << 8 | u64::from(*byte));
        word.store(last, Relaxed);
    }
}

/// Fills `bytes` from `words`, in whole words, as far as they go.
#[inline]
pub fn load_bytes(words: &[AtomicU64], bytes: &mut [u8]) {
    for (word, chunk) in words.iter().zip(bytes.as_chunks_mut::<8>().0) {
        *chunk = word.load(Relaxed).to_le_bytes();
    }
}

/// Stores a scatter/gather list, two words for each entry, as far as it fits.
#[inline]
pub fn store_list(words: &[AtomicU64], list: &[Sge]) {
    for ([address, rest], sge) in words.as_chunks().0.iter().zip(list) {
        address.store(sge.address, Relaxed);
        rest.store(pack(sge.length, sge.lkey), Relaxed);
    }
}

/// One entry of what [`store_list`] stored.
#[inline]
pub fn load_sge([address, rest]: &[AtomicU64; 2]) -> Sge {
    let (length, lkey) = unpack(rest.load(Relaxed));
    Sge { address: address.load(Relaxed), length, lkey }
}

/// Two halves as one word.
#[inline]
pub fn pack(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// The high and low halves of a word.
#[inline]
pub fn unpack(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}
