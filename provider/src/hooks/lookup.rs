//! `dlsym`, so that registration caches find libc's memory calls behind this library's.
//!
//! UCX, Open MPI and libfabric look `munmap` and its kin up, and overwrite the first instructions of what they find.
//! If that were a hook here, they would miss the calls that libc's allocator makes, and use stale registrations.

use std::ffi::{c_char, c_void};

use crate::ground::bytes;
use crate::ground::next::Symbol;

static PATCHED: [Symbol; 8] = [
    Symbol::new("mmap"),
    Symbol::new("munmap"),
    Symbol::new("mremap"),
    Symbol::new("madvise"),
    Symbol::new("shmat"),
    Symbol::new("shmdt"),
    Symbol::new("brk"),
    Symbol::new("sbrk"),
];

/// What the look-up should give in place of a hook, if it could end at one.
///
/// # Safety
/// `name` is a C string.
unsafe fn behind_hook(handle: *mut c_void, name: *const c_char) -> Option<usize> {
    // SAFETY: the caller's promise.
    let symbol = PATCHED.iter().find(|symbol| symbol.name().as_bytes() == unsafe { bytes(name) })?;
    // Whoever interposes the function before or behind this library must still reach the next definition.
    let is_global = handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT && symbol.is_libcs();
    symbol.address().filter(|_| is_global && !symbol.is_defined_earlier())
}

/// # Safety
/// `name` is a C string.
unsafe extern "C" fn answer(handle: *mut c_void, name: *const c_char) -> usize {
    // SAFETY: the caller's promise.
    unsafe { behind_hook(handle, name) }.unwrap_or(0)
}

/// The function that serves this look-up.
///
/// # Safety
/// `name` is a C string.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> usize {
    // Before glibc 2.34 it is in libdl, which may come after libc.
    static DLSYM: Symbol = Symbol::of_any_library("dlsym");
    // SAFETY: the caller's promise.
    let real = if unsafe { behind_hook(handle, name) }.is_none() { DLSYM.address() } else { None };
    real.unwrap_or(answer as *const () as usize)
}

/// The real `dlsym` tells its caller by the return address, so this one has to jump to it.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rax", "call {}", "pop rcx", "pop rsi", "pop rdi", "jmp rax",
        sym choose
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x29, x30, [sp, #-32]!", "stp x0, x1, [sp, #16]", "bl {}", "mov x16, x0",
        "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #32", "br x16",
        sym choose
    );
    #[cfg(target_arch = "riscv64")]
    std::arch::naked_asm!(
        "addi sp, sp, -32", "sd ra, 0(sp)", "sd a0, 8(sp)", "sd a1, 16(sp)", "call {}", "mv t1, a0",
        "ld ra, 0(sp)", "ld a0, 8(sp)", "ld a1, 16(sp)", "addi sp, sp, 32", "jr t1",
        sym choose
    );
}
