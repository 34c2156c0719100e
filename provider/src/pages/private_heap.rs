//! Memory for the thread that holds the record of pins.
//!
//! jemalloc and tcmalloc call `madvise` and `munmap` with their own locks held. A hook that then called `malloc`, or
//! waited for a thread that does, would hang. So that thread's allocations come from here, and all others from the
//! program's allocator, where its sanitizers can see them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::parking;

/// Each segment has twice the size of the one before.
const FIRST_SEGMENT: usize = 256 << 10;
const SEGMENTS: usize = 16;
const MOST_ALIGNED: usize = 16;

/// The thread that allocates here, or 0.
static USER: AtomicUsize = AtomicUsize::new(0);
static STARTS: [AtomicUsize; SEGMENTS] = [const { AtomicUsize::new(0) }; SEGMENTS];
/// The unused end of the newest segment.
static NEXT: AtomicUsize = AtomicUsize::new(0);
static END: AtomicUsize = AtomicUsize::new(0);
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

/// Abandons what is free, in a forked child: another thread of the parent may have been changing it.
pub fn start_afresh() {
    FREE.iter().chain([&USER, &NEXT, &END]).for_each(|word| word.store(0, Relaxed));
}

fn class_of(layout: Layout) -> usize {
    layout.size().max(MOST_ALIGNED).next_power_of_two().ilog2() as usize
}

fn holds(block: *mut u8) -> bool {
    let starts = STARTS.iter().map(|start| start.load(Acquire)).take_while(|start| *start != 0);
    starts.enumerate().any(|(index, start)| block.addr().wrapping_sub(start) < FIRST_SEGMENT << index)
}

fn take(class: usize) -> Option<*mut u8> {
    let free = FREE[class].load(Relaxed);
    if free != 0 {
        // SAFETY: a free block starts with the address of the next.
        FREE[class].store(unsafe { *(free as *const usize) }, Relaxed);
        return Some(free as *mut u8);
    }
    while END.load(Relaxed) - NEXT.load(Relaxed) < 1 << class {
        let index = STARTS.iter().position(|start| start.load(Relaxed) == 0)?;
        let segment = std::mem::ManuallyDrop::new(parking::reserve((FIRST_SEGMENT << index) as u64)?);
        STARTS[index].store(segment.address() as usize, Release);
        NEXT.store(segment.address() as usize, Relaxed);
        END.store(segment.address() as usize + (FIRST_SEGMENT << index), Relaxed);
    }
    Some(NEXT.fetch_add(1 << class, Relaxed) as *mut u8)
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: only the one thread with a `Use` touches the lists, and a block returns to where it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let private = (is_in_use() && layout.align() <= MOST_ALIGNED).then(|| take(class_of(layout)));
        // SAFETY: the caller's layout.
        private.flatten().unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's layout, and a new block has that size.
        unsafe {
            if !is_in_use() {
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
            if !is_in_use() && !holds(block) {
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
        } else if is_in_use() {
            // SAFETY: the block is unused now, and has room for a word.
            unsafe { block.cast::<usize>().write(FREE[class_of(layout)].swap(block as usize, Relaxed)) }
        }
    }
}
