//! The pages that glibc's allocator gives back to Linux, which it does without passing a hook.
//!
//! A large block has a mapping of its own, and its header says so: its pages are parked like any others. The heap
//! itself shrinks at a moment that only glibc knows, perhaps long after the block at its end was freed. So freeing a
//! pinned block keeps a copy of it, and the regions get that copy if a later look finds the heap shorter.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fabric::pins::PinId;
use fabric::shm::{Loss, Move, Span};

use super::chunk::{self, HEADER, Home, THREAD_HEAP, inspect};
use super::departure::{Departure, Effect, in_hook};
use super::keepsake::Keepsake;
use super::parking::{self, Parked};
use super::record::{self, Regions, SUMMARY};
use super::{page_size, pages_of, round_up, unmapping};

/// A smaller block is worth no look: it can't free a page by itself.
const LARGE: u64 = 4096;

unsafe extern "C" {
    static __curbrk: AtomicU64;
}

/// The end of the main heap.
#[inline]
pub fn program_break() -> u64 {
    // SAFETY: libc stores the word whole.
    unsafe { __curbrk.load(Relaxed) }
}

/// Decides which blocks `free` looks at. While pinned memory lies free in a heap, freeing any block may release it.
pub(super) fn watch(regions: &Regions) {
    chunk::watch(match Keepsake::count() {
        _ if regions.is_empty() => None,
        0 => Some(LARGE),
        _ => Some(1),
    });
}

/// # Safety
/// The block is watched, and `call` frees it.
#[inline(always)]
pub unsafe fn free(block: *mut c_void, call: impl FnOnce()) {
    // SAFETY: the caller's promise.
    unsafe {
        match inspect(block) {
            (_, Home::Mapping(mapping)) => free_mapping(block, mapping, call),
            (bytes, home) => in_heap(bytes, home, call),
        }
    }
}

/// # Safety
/// `call` frees `block`, which has `mapping` to itself.
#[inline(never)]
unsafe fn free_mapping(block: *mut c_void, mapping: Span, call: impl FnOnce()) {
    // SAFETY: the caller's promise. glibc reads the header once more, and parking takes it away with its page.
    unsafe {
        let header = block.cast::<[u64; 2]>().sub(1);
        let words = header.read();
        unmapping::losing(pages_of(mapping), Loss::Freed, None, || {
            header.write(words);
            call();
        });
    }
}

/// # Safety
/// The block is watched, and `call` resizes it to `size` bytes, which is not 0.
#[inline(never)]
pub unsafe fn realloc(block: *mut c_void, size: u64, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    // SAFETY: the caller's promise.
    let mapping = match unsafe { inspect(block) } {
        (_, Home::Mapping(mapping)) => mapping,
        // SAFETY: the caller's promise.
        (bytes, home) => return unsafe { in_heap(bytes, home, call) },
    };
    let Some(mut departure) = Departure::of(mapping) else { return call() };
    // glibc resizes the mapping with mremap, to the pages that the block and two words of padding need.
    let needed = size.saturating_add(HEADER / 2).checked_next_multiple_of(HEADER).unwrap_or(u64::MAX) - HEADER / 2;
    let kept = Span::between(mapping.address, round_up((block as u64).saturating_add(needed)).min(mapping.end()));
    // SAFETY: the program gives up what lies beyond the new size.
    unsafe { departure.park(Span::between(kept.end(), mapping.end()), Effect::Unmap, Loss::Reallocated) };
    let new = call();
    if new.is_null() {
        departure.restore();
    } else if new != block {
        let to = (new as u64).wrapping_sub(block as u64 - mapping.address);
        departure.follow(Move { from: kept, to, loss: Some(Loss::Reallocated) });
    }
    new
}

/// Runs a call that may free `bytes` and shorten their heap.
///
/// # Safety
/// `bytes` is an allocated block in `home`.
#[inline(always)]
unsafe fn in_heap<T>(bytes: Span, home: Home, call: impl FnOnce() -> T) -> T {
    if SUMMARY.may_overlap(bytes) {
        // SAFETY: the caller's promise.
        unsafe { keep(bytes) };
    }
    if let Home::ThreadHeap(start) = home {
        // SAFETY: the caller's promise.
        return unsafe { in_thread_heap(start, call) };
    }
    let (newer, before) = (record::next_id(), program_break());
    let result = call();
    let after = program_break();
    if after < before {
        replace_lost(Span::between(round_up(after), round_up(before)), newer);
    }
    result
}

/// # Safety
/// A thread's heap with an allocated block starts at `start`.
#[inline(never)]
unsafe fn in_thread_heap<T>(start: u64, call: impl FnOnce() -> T) -> T {
    if !SUMMARY.may_overlap(Span { address: start, length: THREAD_HEAP }) || has_smaller_thread_heaps() {
        return call();
    }
    // SAFETY: a heap starts with its arena, the arena's previous heap and its size. Only a heap that has a previous
    // one is ever unmapped, and is then not read again.
    let word = |index| unsafe { (start as *const u64).add(index).read_volatile() };
    let (newer, may_vanish, before) = (record::next_id(), word(1) != 0, word(2));
    let result = call();
    let first_page = Span { address: start, length: page_size() };
    let has_vanished = may_vanish && in_hook(|_| parking::residence(first_page).map(drop)).is_none();
    let after = if has_vanished { 0 } else { word(2) };
    if after < before {
        replace_lost(Span::between(start + after, start + before), newer);
    }
    result
}

/// glibc's tunable for huge pages changes the size of threads' heaps, so that their headers can't be found.
fn has_smaller_thread_heaps() -> bool {
    // SAFETY: the name is a C string, and so is the value.
    let tunables = unsafe { crate::ground::bytes(libc::getenv(c"GLIBC_TUNABLES".as_ptr())) };
    tunables.windows(7).any(|word| word == b"hugetlb")
}

/// Copies the pinned parts of a block that is about to be freed.
///
/// # Safety
/// `block` is readable.
#[cold]
unsafe fn keep(block: Span) {
    in_hook(|regions| {
        for id in regions.within(block).map(|(id, _)| id).collect::<Vec<_>>() {
            let (placement, region) = regions.get_mut(id)?;
            if region.keepsake.is_none() {
                region.keepsake = Some(Keepsake::new(placement.length())?);
            }
            let start = region.keepsake.as_ref()?.address();
            for (offset, piece) in placement.pieces() {
                let Some(part) = piece.span.overlap(block) else { continue };
                // SAFETY: the caller's promise, and the keepsake is as long as the region.
                unsafe { copy(part, start + offset + (part.address - piece.span.address)) };
            }
        }
        watch(regions);
        Some(())
    });
}

/// # Safety
/// `from` is readable, and as many bytes at `to` are ours.
unsafe fn copy(from: Span, to: u64) {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from.address as *const u8, to as *mut u8, from.length as usize) }
}

/// Gives new pages, with what was kept, to the regions whose pages in `lost` are gone already. The heap may have grown
/// again since, so the regions from `newer` on are left alone.
#[cold]
fn replace_lost(lost: Span, newer: PinId) {
    let victims = move |regions: &Regions| Vec::from_iter(regions.within(lost).filter(|(id, _)| *id < newer));
    let departure = SUMMARY
        .may_overlap(lost)
        .then(|| Departure::of_chosen(|regions| victims(regions).into_iter().map(|(id, _)| id).collect()));
    let Some(mut departure) = departure.flatten() else { return };
    in_hook(|regions| {
        let victims = victims(regions);
        for pages in Span::union(victims.iter().map(|(_, span)| pages_of(*span)).collect()) {
            let parked = Parked::empty(pages)?;
            for (id, _) in victims.iter().filter(|(_, span)| span.overlap(pages).is_some()) {
                refill(regions, *id, &parked);
            }
            departure.adopt(regions, parked, Loss::Freed);
        }
        Some(())
    });
}

fn refill(regions: &mut Regions, id: PinId, parked: &Parked) -> Option<()> {
    let (placement, region) = regions.get_mut(id)?;
    let start = region.keepsake.as_ref()?.address();
    for (offset, piece) in placement.pieces() {
        let Some(part) = piece.span.overlap(parked.from) else { continue };
        let kept = Span { address: start + offset + (part.address - piece.span.address), ..part };
        // SAFETY: the keepsake is as long as the region, and the new pages as `parked.from`.
        unsafe { copy(kept, parked.place.address() + (part.address - parked.from.address)) };
    }
    Some(())
}

/// Runs `malloc_trim`, which drops free pages anywhere in the heaps. Those that leave memory meanwhile are lost.
pub fn trim<T>(call: impl FnOnce() -> T) -> T {
    let is_resident = |page: Span| parking::residence(page).is_some_and(|states| states[0] % 2 == 1);
    let single_pages = |pages: Span| {
        (pages.address..pages.end()).step_by(page_size() as usize).map(|address| Span { address, length: page_size() })
    };
    let newer = record::next_id();
    let resident = (Keepsake::count() != 0).then(|| {
        in_hook(|regions| {
            let freed = regions.iter().filter(|(_, _, region)| region.keepsake.is_some());
            let pieces = freed.flat_map(|(_, placement, _)| placement.pieces()).map(|(_, piece)| pages_of(piece.span));
            let pages = Span::union(pieces.collect()).into_iter().flat_map(single_pages);
            Some(pages.filter(|page| is_resident(*page)).collect::<Vec<_>>())
        })
    });
    let result = call();
    let Some(mut resident) = resident.flatten() else { return result };
    let lost = in_hook(|_| {
        resident.retain(|page| !is_resident(*page));
        Some(Span::union(std::mem::take(&mut resident)))
    });
    lost.iter().flatten().for_each(|pages| replace_lost(*pages, newer));
    in_hook(|_| lost.map(drop));
    result
}
