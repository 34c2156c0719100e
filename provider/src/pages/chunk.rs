//! What the header of one of glibc's blocks says, and which blocks are worth reading it.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use fabric::shm::Span;

use crate::ground::next::Symbol;

/// The words before a block: the size of the previous one, or the offset in its own mapping; and its size and flags.
pub const HEADER: u64 = 16;
/// In a heap, a block's bytes end at the second word of the next one's header.
pub const SIZE_WORD: u64 = 8;
/// The size and the alignment of the heaps that threads use.
pub const THREAD_HEAP: u64 = 64 << 20;

const IS_MAPPED: u64 = 2;
const IN_THREAD_HEAP: u64 = 4;
const FLAGS: u64 = 7;

/// Blocks from this size on are looked at. 0 while there is nothing to look for, or the allocator is not glibc's.
static WATCHED_FROM: AtomicU64 = AtomicU64::new(0);
static WATCHES_ALL: AtomicBool = AtomicBool::new(false);

/// Whether blocks come from glibc's allocator, and have its headers.
pub fn is_glibcs() -> bool {
    static FREE: Symbol = Symbol::new("free");
    // Before glibc 2.34, UCX could put its own allocator behind libc's functions.
    static HOOK: Symbol = Symbol::new("__free_hook");
    // SAFETY: the symbol is a pointer variable.
    FREE.is_libcs() && HOOK.address().is_none_or(|hook| unsafe { *(hook as *const usize) } == 0)
}

/// Has the blocks from a size on looked at, or none.
pub fn watch(least: Option<u64>) {
    let least = if WATCHES_ALL.load(Relaxed) { Some(1) } else { least };
    WATCHED_FROM.store(least.filter(|_| is_glibcs()).unwrap_or(0), Relaxed);
}

/// Has every block looked at from now on.
pub fn watch_all() {
    WATCHES_ALL.store(true, Relaxed);
    watch(None);
}

/// Whether giving `block` back needs a look. If so, it is glibc's.
///
/// # Safety
/// `block` is null or allocated.
#[inline(always)]
pub unsafe fn is_watched(block: *mut c_void) -> bool {
    let least = WATCHED_FROM.load(Relaxed);
    // SAFETY: the caller's promise, and the allocator is glibc's.
    least != 0 && !block.is_null() && unsafe { *block.cast::<u64>().sub(1) } >= least
}

/// Where a block lives.
#[derive(Clone, Copy)]
pub enum Home {
    Mapping(Span),
    MainHeap,
    ThreadHeap(u64),
}

/// A block's bytes and its home.
///
/// # Safety
/// glibc has allocated the block.
#[inline(always)]
pub unsafe fn inspect(block: *mut c_void) -> (Span, Home) {
    // SAFETY: the caller's promise.
    let word = unsafe { *block.cast::<u64>().sub(1) };
    let (address, size) = (block as u64, word & !FLAGS);
    if word & IS_MAPPED != 0 {
        // SAFETY: as above.
        let offset = unsafe { *block.cast::<u64>().sub(2) };
        let mapping = Span { address: (address - HEADER).wrapping_sub(offset), length: size.wrapping_add(offset) };
        return (Span { address, length: size.saturating_sub(HEADER) }, Home::Mapping(mapping));
    }
    let home =
        if word & IN_THREAD_HEAP == 0 { Home::MainHeap } else { Home::ThreadHeap(address - address % THREAD_HEAP) };
    (Span { address, length: size.saturating_sub(SIZE_WORD) }, home)
}
