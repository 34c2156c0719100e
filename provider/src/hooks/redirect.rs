//! Sends a call about a path to the node's file, where the node has one.

use std::ffi::{c_char, c_int};

use crate::ground::path::may_concern_node;
use crate::ground::{Outcome, bytes, fail, setting};
use crate::preload::overlay::{self, Located};

/// Whether the flags of an `*at` function ask to follow a final link.
pub fn follows(flags: c_int) -> bool {
    flags & libc::AT_SYMLINK_NOFOLLOW == 0
}

/// Runs `call` with what `path` leads to on the node, or with `None` if it is the host's business.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn locating<T: Outcome>(
    at: c_int,
    path: *const c_char,
    follow: bool,
    call: impl FnOnce(Option<&Located>) -> T,
) -> T {
    /// Keeps the buffers out of the hook's own frame.
    #[inline(never)]
    fn closely<T: Outcome>(at: c_int, path: &[u8], follow: bool, call: impl FnOnce(Option<&Located>) -> T) -> T {
        match &overlay::locate(at, path, follow) {
            Ok(located) => call(located.as_ref()),
            Err(errno) => fail(*errno),
        }
    }
    // SAFETY: the caller's promise.
    let name = if setting::preloading() { unsafe { bytes(path) } } else { &[] };
    if may_concern_node(at, name) { closely(at, name, follow, call) } else { call(None) }
}

/// Runs `call` with the path that the kernel must be given for `path`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn redirected<T: Outcome>(
    at: c_int,
    path: *const c_char,
    follow: bool,
    call: impl FnOnce(*const c_char) -> T,
) -> T {
    // SAFETY: the caller's promise.
    unsafe { locating(at, path, follow, |located| call(located.map_or(path, Located::real))) }
}
