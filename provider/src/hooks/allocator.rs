//! The allocator's calls. Giving a block back may take pinned pages away, and `--strict` wants to know every block.

use std::ffi::{c_int, c_void};

use crate::pages::{blocks, chunk, heap};

/// Kept out of `free`, so that a small block passes through that without a stack frame.
///
/// # Safety
/// `block` is watched, and `next` is `free`.
#[inline(never)]
unsafe extern "C-unwind" fn free_watched(block: *mut c_void, next: unsafe extern "C-unwind" fn(*mut c_void)) {
    // SAFETY: the caller's promise.
    unsafe {
        blocks::note_end(block);
        heap::free(block, || next(block));
    }
}

/// # Safety
/// `block` is watched, and `call` is `realloc` of it to `size` bytes.
#[inline(never)]
unsafe fn realloc_watched(block: *mut c_void, size: usize, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    // SAFETY: the caller's promise. To glibc a size of 0 means `free`.
    unsafe {
        blocks::note_end(block);
        if size == 0 {
            heap::free(block, || _ = call());
            return std::ptr::null_mut();
        }
        let new = heap::realloc(block, size as u64, call);
        blocks::note_start(if new.is_null() { block } else { new }, (!new.is_null()).then_some(size));
        new
    }
}

// A sanitizer's or jemalloc's functions may come before these, and then the library's own blocks must be theirs too.
super::interpose! {
    behind_jumps:
    fn free(block: *mut c_void) -> () = |next| {
        if chunk::is_watched(block) { free_watched(block, next) } else { next(block) }
    };
    fn realloc(block: *mut c_void, size: usize) -> *mut c_void = |next| {
        let call = move || next(block, size);
        if chunk::is_watched(block) { realloc_watched(block, size, call) } else { blocks::allocate(Some(size), call) }
    };
    fn malloc_trim(padding: usize) -> c_int = |next| heap::trim(|| next(padding));

    fn malloc, valloc(size: usize) -> *mut c_void = |next| blocks::allocate(Some(size), move || next(size));
    fn pvalloc(size: usize) -> *mut c_void = |next| blocks::allocate(None, move || next(size));
    fn calloc(count: usize, size: usize) -> *mut c_void = |next| {
        blocks::allocate(Some(count.wrapping_mul(size)), move || next(count, size))
    };
    fn memalign, aligned_alloc(alignment: usize, size: usize) -> *mut c_void = |next| {
        blocks::allocate(Some(size), move || next(alignment, size))
    };
    fn posix_memalign(block: *mut *mut c_void, alignment: usize, size: usize) -> c_int = |next| {
        let result = next(block, alignment, size);
        if result == 0 {
            blocks::allocate(Some(size), || *block);
        }
        result
    };
    fn malloc_usable_size(block: *mut c_void) -> isize = |next| {
        blocks::note_start(block, None);
        next(block)
    };
}
