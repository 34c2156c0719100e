//! Has a thread that waits for a spin lock give its core away.
//!
//! Programs make verbs under such locks. Here a verb waits for the supervisor, which needs a core: with more ranks than
//! cores, the waiters would spin away the time that it and the lock's holder need.

use std::ffi::c_int;

use libc::pthread_spinlock_t;

use crate::ground::next::Symbol;
use crate::ground::{keeping_errno, setting};

/// Longer than a holder that has a core keeps such a lock.
const SPINS: u32 = 200;

type Function = unsafe extern "C-unwind" fn(*mut pthread_spinlock_t) -> c_int;

/// Before glibc 2.34 these are in libpthread, which may come after libc.
static LOCK: Symbol = Symbol::of_any_library("pthread_spin_lock");
static TRY_LOCK: Symbol = Symbol::of_any_library("pthread_spin_trylock");

/// # Safety
/// `symbol` is one of the two above, and `lock` is valid.
#[inline]
unsafe fn call(symbol: &Symbol, lock: *mut pthread_spinlock_t) -> c_int {
    // SAFETY: the caller's promise.
    symbol.address().map_or(libc::ENOSYS, |address| unsafe { std::mem::transmute::<usize, Function>(address)(lock) })
}

/// # Safety
/// `lock` is valid.
#[cold]
unsafe fn wait_for(lock: *mut pthread_spinlock_t) -> c_int {
    let mut spins = 0;
    while setting::in_fabric() {
        // SAFETY: the caller's promise.
        match unsafe { call(&TRY_LOCK, lock) } {
            libc::EBUSY if spins < SPINS => spins += 1,
            libc::EBUSY => keeping_errno(std::thread::yield_now),
            result => return result,
        }
        std::hint::spin_loop();
    }
    // SAFETY: the caller's promise.
    unsafe { call(&LOCK, lock) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_spin_lock(lock: *mut pthread_spinlock_t) -> c_int {
    // SAFETY: the argument is the caller's promise to libc.
    unsafe { if call(&TRY_LOCK, lock) == 0 { 0 } else { wait_for(lock) } }
}
