//! How a libc function reports failure.

use std::ffi::c_int;

use nix::errno::Errno;

/// What a libc function returns, with its way to say that it failed.
pub trait Outcome: Copy + PartialEq {
    const FAILED: Self;
}

impl Outcome for c_int {
    const FAILED: Self = -1;
}

impl Outcome for isize {
    const FAILED: Self = -1;
}

impl Outcome for i64 {
    const FAILED: Self = -1;
}

impl Outcome for u32 {
    const FAILED: Self = 0;
}

impl Outcome for () {
    const FAILED: Self = ();
}

impl<T> Outcome for *mut T {
    const FAILED: Self = std::ptr::null_mut();
}

/// Fails as libc does.
pub fn fail<T: Outcome>(errno: c_int) -> T {
    Errno::set_raw(errno);
    T::FAILED
}

/// Runs system calls of the hooks' own, which must not show in the caller's errno.
pub fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    let saved = Errno::last_raw();
    let result = body();
    Errno::set_raw(saved);
    result
}
