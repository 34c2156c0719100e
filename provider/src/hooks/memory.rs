//! The calls by which a program gives memory up, or its rights to it. While no region is registered, each only passes its call on.

use std::ffi::{c_int, c_void};

use fabric::shm::Span;

use crate::pages::{heap, unmapping};

super::interpose! {
    fn munmap(address: *mut c_void, length: usize) -> c_int = |next| {
        let call = || next(address, length);
        if unmapping::is_watched() { unmapping::munmap(address as u64, length as u64, call) } else { call() }
    };
    fn mmap, mmap64(address: *mut c_void, length: usize, rights: c_int, flags: c_int, fd: c_int, offset: i64)
        -> *mut c_void = |next| {
        let call = || next(address, length, rights, flags, fd, offset);
        if unmapping::is_watched() { unmapping::mmap(address as u64, length as u64, flags, call) } else { call() }
    };
    fn mremap(address: *mut c_void, length: usize, new_length: usize, flags: c_int, target: *mut c_void)
        -> *mut c_void = |next| {
        let call = || next(address, length, new_length, flags, target);
        if !unmapping::is_watched() {
            return call();
        }
        let old = Span { address: address as u64, length: length as u64 };
        unmapping::mremap(old, new_length as u64, (flags & libc::MREMAP_FIXED != 0).then_some(target as u64), call)
    };
    fn mprotect(address: *mut c_void, length: usize, rights: c_int) -> c_int = |next| {
        if unmapping::is_watched() {
            unmapping::protect(address as u64, length as u64, rights);
        }
        next(address, length, rights)
    };
    fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int = |next| {
        let call = || next(address, length, advice);
        if unmapping::is_watched() { unmapping::madvise(address as u64, length as u64, advice, call) } else { call() }
    };
    fn shmat(id: c_int, address: *mut c_void, flags: c_int) -> *mut c_void = |next| {
        let call = || next(id, address, flags);
        if unmapping::is_watched() { unmapping::shmat(id, address as u64, flags, call) } else { call() }
    };
    fn shmdt(address: *mut c_void) -> c_int = |next| {
        if unmapping::is_watched() { unmapping::shmdt(address as u64, || next(address)) } else { next(address) }
    };
    fn brk(end: *mut c_void) -> c_int = |next| {
        let call = || next(end);
        if unmapping::is_watched() { unmapping::move_break(heap::program_break(), end as u64, -1, call) } else { call() }
    };
    fn sbrk(increment: isize) -> *mut c_void = |next| {
        if increment >= 0 || !unmapping::is_watched() {
            return next(increment);
        }
        let old = heap::program_break();
        unmapping::move_break(old, old.saturating_add_signed(increment as i64), libc::MAP_FAILED, || next(increment))
    };
}
