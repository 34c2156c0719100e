//! The calls that decide what SIGBUS does, which copies into a peer's shared file depend on.

use std::ffi::{c_int, c_void};

use fabric::shm::note_signal_change;
use libc::sigset_t;

use crate::ground::next::Symbol;

fn noting<T>(concerns_sigbus: bool, call: impl FnOnce() -> T) -> T {
    let result = call();
    if concerns_sigbus {
        note_signal_change();
    }
    result
}

/// # Safety
/// `set` is NULL or readable.
unsafe fn may_change_sigbus(how: c_int, set: *const sigset_t) -> bool {
    // SAFETY: the caller's promise.
    !set.is_null() && (how == libc::SIG_SETMASK || unsafe { libc::sigismember(set, libc::SIGBUS) } == 1)
}

super::interpose! {
    fn sigaction(number: c_int, action: *const c_void, old: *mut c_void) -> c_int =
        |next| noting(number == libc::SIGBUS && !action.is_null(), || next(number, action, old));
    fn signal, sysv_signal, __sysv_signal, sigset(number: c_int, handler: *mut c_void) -> *mut c_void =
        |next| noting(number == libc::SIGBUS, || next(number, handler));
    fn sigprocmask(how: c_int, set: *const sigset_t, old: *mut sigset_t) -> c_int =
        |next| noting(may_change_sigbus(how, set), || next(how, set, old));
}

/// Before glibc 2.32 this is in libpthread, which may come after libc.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_sigmask(how: c_int, set: *const sigset_t, old: *mut sigset_t) -> c_int {
    type Function = unsafe extern "C-unwind" fn(c_int, *const sigset_t, *mut sigset_t) -> c_int;
    static HIDDEN: Symbol = Symbol::of_any_library("pthread_sigmask");
    let Some(address) = HIDDEN.address() else { return libc::ENOSYS };
    // SAFETY: the hidden function has this signature, and the arguments are the caller's promise to it.
    unsafe { noting(may_change_sigbus(how, set), || std::mem::transmute::<usize, Function>(address)(how, set, old)) }
}
