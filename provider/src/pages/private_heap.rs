//! Memory that the library must not take from the program's allocator.
//!
//! jemalloc and tcmalloc call `madvise` and `munmap` with their own locks held. A hook that then called `malloc`, or
//! waited for a thread that does, would hang. So the thread that holds the record of pins allocates here. Under
//! `--strict` every thread does: a block that the program has freed must not become the library's, or a transfer into it
//! would go unreported. Other allocations come from the program's allocator, where its sanitizers can see them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::parking;

/// Each segment has twice the size of the one before.
const FIRST_SEGMENT: usize = 256 << 10;
const SEGMENTS: usize = 16;
const MOST_ALIGNED: usize = 16;
/// Nothing here goes back to Linux, so larger blocks come from here only if they must.
const LARGEST_FOR_ALL: usize = 64 << 10;

/// The thread that allocates here, or 0.
static USER: AtomicUsize = AtomicUsize::new(0);
static STARTS: [AtomicUsize; SEGMENTS] = [const { AtomicUsize::new(0) }; SEGMENTS];
/// How far blocks have been cut from the segments, as if those lay end to end.
static USED: AtomicUsize = AtomicUsize::new(0);
static SERVES_ALL: AtomicBool = AtomicBool::new(false);
/// For each power of two, a list of free blocks of that size, linked through their first words.
static FREE: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

fn this_thread() -> usize {
    // SAFETY: the call has no conditions.
    unsafe { libc::pthread_self() as usize }
}

/// Whether this thread allocates here now.
pub fn is_in_use() -> bool {
    let user = USER.load(Relaxed);
    user != 0 && user == this_thread()
}

/// Makes this thread allocate here while it lives.
pub struct Use(());

impl Use {
    /// # Safety
    /// No other thread has one.
    pub unsafe fn begin() -> Self {
        USER.store(this_thread(), Relaxed);
        Self(())
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        USER.store(0, Relaxed);
    }
}

/// Has every thread allocate here from now on.
pub fn serve_all() {
    SERVES_ALL.store(true, Relaxed);
}

/// Forgets the parent's thread, in a forked child.
pub fn start_afresh() {
    USER.store(0, Relaxed);
}

fn serves(layout: Layout) -> bool {
    layout.align() <= MOST_ALIGNED && (is_in_use() || SERVES_ALL.load(Relaxed) && layout.size() <= LARGEST_FOR_ALL)
}

fn class_of(layout: Layout) -> usize {
    layout.size().max(MOST_ALIGNED).next_power_of_two().ilog2() as usize
}

fn holds(block: *mut u8) -> bool {
    let is_in = |(index, start): (usize, &AtomicUsize)| {
        let start = start.load(Acquire);
        start != 0 && block.addr().wrapping_sub(start) < FIRST_SEGMENT << index
    };
    STARTS.iter().enumerate().any(is_in)
}

/// # Safety
/// `block` is an unused one of this class.
unsafe fn give_back(block: usize, class: usize) {
    let _ = FREE[class].fetch_update(AcqRel, Acquire, |next| {
        // SAFETY: the caller's promise, and a block has room for a word.
        unsafe { (block as *mut usize).write(next) };
        Some(block)
    });
}

/// Takes the whole list and returns the rest, which needs no lock that a fork could leave held.
fn reuse(class: usize) -> Option<usize> {
    let block = Some(FREE[class].swap(0, AcqRel)).filter(|block| *block != 0)?;
    // SAFETY: a free block starts with the address of the next, and a list that is swapped out is this thread's.
    unsafe {
        let mut freed_meanwhile = FREE[class].swap(*(block as *const usize), AcqRel);
        while freed_meanwhile != 0 {
            let next = *(freed_meanwhile as *const usize);
            give_back(std::mem::replace(&mut freed_meanwhile, next), class);
        }
    }
    Some(block)
}

fn cut(size: usize) -> Option<usize> {
    loop {
        let position = USED.fetch_add(size, Relaxed);
        let index = (position / FIRST_SEGMENT + 1).ilog2() as usize;
        let (start, length) = (STARTS.get(index)?, FIRST_SEGMENT << index);
        let offset = position - (length - FIRST_SEGMENT);
        if offset + size > length {
            continue;
        }
        if start.load(Acquire) == 0 {
            let segment = parking::reserve(length as u64)?;
            if start.compare_exchange(0, segment.address() as usize, AcqRel, Acquire).is_ok() {
                std::mem::forget(segment);
            }
        }
        return Some(start.load(Acquire) + offset);
    }
}

fn take(class: usize) -> Option<*mut u8> {
    reuse(class).or_else(|| cut(1 << class)).map(|block| block as *mut u8)
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: a block is handed out once until it is freed, and returns to where it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let private = serves(layout).then(|| take(class_of(layout)));
        // SAFETY: the caller's layout.
        private.flatten().unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's layout, and a new block has that size.
        unsafe {
            if !serves(layout) {
                return System.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's block, layout and size.
        unsafe {
            if !serves(layout) && !holds(block) {
                return System.realloc(block, layout, size);
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            new
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !holds(block) {
            // SAFETY: the block is not ours, so it is the system's.
            unsafe { System.dealloc(block, layout) }
        } else {
            // SAFETY: the block is unused now.
            unsafe { give_back(block as usize, class_of(layout)) }
        }
    }
}
