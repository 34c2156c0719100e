//! The one place where errors and panics become errno values.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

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
        Ok(result) => result.map_err(|error| error.errno),
        Err(_) => Err(libc::EIO),
    };
    // SAFETY: as above.
    unsafe { *errno = *result.as_ref().err().unwrap_or(&saved) };
    result
}

/// Tells the user that the library can't work. Nothing else is printed unasked.
pub fn complain(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("fakeverbs: {message}\n").as_bytes());
}
