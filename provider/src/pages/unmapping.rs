//! The system calls that take pages from their addresses, and which pages each one takes.
//!
//! Each function runs `call`, the program's own call with these arguments. That is its safety condition too.

use std::ffi::{c_int, c_void};

use fabric::shm::{Loss, Move, Span};
use nix::errno::Errno;

use super::departure::{Departure, Effect, in_hook, pinned_pages};
use super::record::SUMMARY;
use super::{maps, page_size, round_up};

const MADV_DONTNEED_LOCKED: c_int = 24;
const MADV_GUARD_INSTALL: c_int = 102;

/// Whether any memory is pinned. Until then a hook only passes its call on.
#[inline]
pub fn is_watched() -> bool {
    !SUMMARY.is_empty()
}

/// The pages that a call means. Linux refuses an unaligned address, so that means none.
fn pages(address: u64, length: u64) -> Span {
    let is_valid = address.is_multiple_of(page_size()) && address.checked_add(round_up(length)).is_some();
    Span { address, length: if is_valid { round_up(length) } else { 0 } }
}

/// Runs a call that unmaps `range`, unless it returns `failure`.
///
/// # Safety
/// The program is giving `range` up.
pub(super) unsafe fn losing<T: PartialEq>(range: Span, loss: Loss, failure: Option<T>, call: impl FnOnce() -> T) -> T {
    let Some(mut departure) = Departure::of(range) else { return call() };
    // SAFETY: the caller's promise.
    unsafe { departure.park(range, Effect::Unmap, loss) };
    let result = call();
    if failure.as_ref() == Some(&result) {
        departure.restore();
    }
    result
}

/// # Safety
/// `call` is `munmap` of this range.
pub unsafe fn munmap(address: u64, length: u64, call: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the call gives the range up.
    unsafe { losing(pages(address, length), Loss::Unmapped, Some(-1), call) }
}

/// # Safety
/// `call` is `mmap` of this range with these flags.
pub unsafe fn mmap(address: u64, length: u64, flags: c_int, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != libc::MAP_FIXED {
        return call();
    }
    // SAFETY: the call replaces the range.
    unsafe { losing(pages(address, length), Loss::MappedOver, Some(libc::MAP_FAILED), call) }
}

/// Pages that move are still the pinned ones, so their keys follow them.
///
/// # Safety
/// `call` is `mremap` of `old` to `length` bytes, which replaces what is at `target`.
pub unsafe fn mremap(old: Span, length: u64, target: Option<u64>, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let (old, failure) = (pages(old.address, old.length), Some(libc::MAP_FAILED));
    let kept = Span { length: old.length.min(round_up(length)), ..old };
    let moving = || {
        let departure = Departure::of(kept);
        let new = call();
        if let Some(departure) = departure.filter(|_| new != libc::MAP_FAILED && new as u64 != old.address) {
            departure.follow(Move { from: kept, to: new as u64, loss: None });
        }
        new
    };
    let replaced = target.map_or_else(Span::default, |target| pages(target, length));
    // SAFETY: the call replaces its target, and gives up what lies beyond the new length.
    unsafe {
        losing(replaced, Loss::MappedOver, failure, || {
            losing(Span::between(kept.end(), old.end()), Loss::Unmapped, failure, moving)
        })
    }
}

/// # Safety
/// `call` is `madvise` of this range with this advice.
pub unsafe fn madvise(address: u64, length: u64, advice: c_int, call: impl FnOnce() -> c_int) -> c_int {
    // Shared pages survive MADV_DONTNEED, and Linux doesn't reclaim a pinned page after MADV_FREE.
    let shared = match advice {
        libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL => false,
        libc::MADV_REMOVE => true,
        _ => return call(),
    };
    let (range, mut dropped) = (pages(address, length), Vec::new());
    let departure = SUMMARY.may_overlap(range).then(|| {
        Departure::of_chosen(|regions| {
            let pinned = pinned_pages(regions, range);
            let areas = pinned.first().and_then(|_| maps::overlapping(range).ok()).into_iter().flatten();
            dropped.extend(areas.filter(|area| area.shared == shared).filter_map(|area| area.span.overlap(range)));
            dropped.iter().flat_map(|span| regions.within(*span)).map(|(id, _)| id).collect()
        })
    });
    let mut departure = departure.flatten();
    if let Some(departure) = &mut departure {
        // SAFETY: the call drops these pages.
        dropped.iter().for_each(|span| unsafe { departure.park(*span, Effect::Drop, Loss::Discarded) });
    }
    if dropped.capacity() != 0 {
        in_hook(|_| Some(std::mem::take(&mut dropped).len()));
    }
    let result = call();
    // With ENOMEM the range has a hole, and the rest was dropped all the same.
    if let Some(departure) = departure.filter(|_| result != 0 && Errno::last() != Errno::ENOMEM) {
        departure.restore();
    }
    result
}

/// # Safety
/// `call` is `shmdt` of this address.
pub unsafe fn shmdt(address: u64, call: impl FnOnce() -> c_int) -> c_int {
    let segment = in_hook(|_| {
        let areas = maps::overlapping(Span::between(address, u64::MAX)).ok()?;
        let mut parts = areas.take_while(|area| area.is_system_v && area.span.address == address + area.offset);
        let first = parts.next()?;
        Some(Span::between(
            address,
            parts.take_while(|area| area.inode == first.inode).last().unwrap_or(first).span.end(),
        ))
    });
    // SAFETY: the call gives the segment up.
    unsafe { losing(segment.unwrap_or_default(), Loss::Unmapped, Some(-1), call) }
}

/// # Safety
/// `call` is `shmat` with these arguments.
pub unsafe fn shmat(id: c_int, address: u64, flags: c_int, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    // SAFETY: zeroes are valid for the structure, and the call only fills it.
    let size = crate::ground::keeping_errno(|| unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        (flags & libc::SHM_REMAP != 0 && libc::shmctl(id, libc::IPC_STAT, &mut status) == 0).then_some(status.shm_segsz)
    });
    let address = if flags & libc::SHM_RND == 0 { address } else { address - address % page_size() };
    // SAFETY: with SHM_REMAP the call replaces the range.
    unsafe { losing(pages(address, size.unwrap_or(0) as u64), Loss::MappedOver, Some(libc::MAP_FAILED), call) }
}

/// # Safety
/// `call` moves the program break from `old` to `new`, unless it returns `failure`.
pub unsafe fn move_break<T: PartialEq>(old: u64, new: u64, failure: T, call: impl FnOnce() -> T) -> T {
    // brk(0) only asks.
    let released = if new == 0 { Span::default() } else { Span::between(round_up(new), round_up(old)) };
    // SAFETY: the call gives the range up.
    unsafe { losing(released, Loss::Unmapped, Some(failure), call) }
}

/// Hears of an `mprotect`, which may be in a signal handler.
pub fn protect(address: u64, length: u64, rights: c_int) {
    if rights & libc::PROT_WRITE == 0 && SUMMARY.may_overlap(pages(address, length)) {
        fabric::shm::note_guarded_memory();
    }
}
