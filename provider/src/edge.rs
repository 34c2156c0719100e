//! The one place where errors and panics become errno values.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fabric::VerbError;
use nix::errno::Errno;

/// Runs `body` for a C caller. Success leaves errno as it was; failure sets it, and a panic is EIO.
#[inline]
pub fn guard<T>(body: impl FnOnce() -> Result<T, VerbError>) -> Result<T, c_int> {
    let saved = Errno::last_raw();
    let result = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result.map_err(|error| error.errno),
        Err(_) => Err(libc::EIO),
    };
    Errno::set_raw(*result.as_ref().err().unwrap_or(&saved));
    result
}

/// Tells the user that the library can't work. Nothing else is printed unasked.
pub fn complain(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("fakeverbs: {message}\n").as_bytes());
}
