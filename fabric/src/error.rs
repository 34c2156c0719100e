//! A failed verb: its errno and its cause.

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// Why a verb or a command failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{:?}: {cause}", Errno::from_raw(*errno))]
pub struct VerbError {
    /// What the kernel or the card would answer.
    pub errno: i32,
    /// The cause in words, with the offending values.
    pub cause: String,
    /// Whether the kernel has seen it, and so has explained it if asked to.
    pub from_kernel: bool,
    /// Whether the emulator itself has run short, so that the errno alone would blame the program.
    pub is_own_shortage: bool,
}

impl VerbError {
    /// An error from its parts.
    #[cold]
    pub fn new(errno: i32, cause: impl Into<String>) -> Self {
        Self { errno, cause: cause.into(), from_kernel: false, is_own_shortage: false }
    }

    /// Keeps the making of an error, and the values that it spills to the stack, out of its caller's code.
    #[cold]
    #[inline(never)]
    pub fn build(make: impl FnOnce() -> Self) -> Self {
        make()
    }

    /// A failed system call, with what it was for.
    #[cold]
    pub fn system(purpose: &str, error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        Self::new(error.raw_os_error().unwrap_or(libc::EIO), format!("{purpose}: {error}"))
    }
}

/// A [`VerbError`] from an errno name and a format string.
#[macro_export]
macro_rules! verb_error {
    ($errno:ident, $($cause:tt)+) => {
        $crate::VerbError::new(libc::$errno, format!($($cause)+))
    };
}

/// Returns a [`VerbError`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $errno:ident, $($cause:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::VerbError::build(move || $crate::verb_error!($errno, $($cause)+)));
        }
    };
}
