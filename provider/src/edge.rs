//! The one place where errors and panics become errno values.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fabric::VerbError;

/// Runs `body` for a C caller. Success leaves errno as it was; failure sets it, and a panic is EIO.
#[inline]
pub fn guard<T>(body: impl FnOnce() -> Result<T, VerbError>) -> Result<T, c_int> {
    // SAFETY: the thread's errno is valid while the thread runs.
    let (errno, saved) = unsafe {
        let errno = libc::__errno_location();
        (errno, *errno)
    };
    let result = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result.map_err(into_errno),
        Err(_) => Err(libc::EIO),
    };
    // SAFETY: as above.
    unsafe { *errno = *result.as_ref().err().unwrap_or(&saved) };
    result
}

/// Runs code that is free to allocate, panic and talk to the supervisor. A cancellation waits until it is over,
/// because one that met `catch_unwind` would abort the process.
pub fn serve<T>(body: impl FnOnce() -> Result<T, VerbError>) -> Result<T, c_int> {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C-unwind" {
        fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
    }
    let mut state = 0;
    // SAFETY: the state is a valid one, and so is the pointer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = guard(body);
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

#[cold]
fn into_errno(error: VerbError) -> c_int {
    if error.is_own_shortage {
        complain_of_shortage(format_args!("{}", error.cause));
    }
    error.errno
}

/// As [`complain`], but once in a process: a program that retries meets the same shortage again.
pub fn complain_of_shortage(message: std::fmt::Arguments<'_>) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Relaxed) {
        complain(message);
    }
}

/// Tells the user that the library can't work. Nothing else is printed unasked.
pub fn complain(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("fakeverbs: {message}\n").as_bytes());
}
