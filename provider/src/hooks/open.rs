//! The `open` family.

use std::ffi::{c_char, c_int, c_uint};

use fabric::control::Request;

use super::{bytes, device, fail, keeping_errno, serve, setting};

fn contains(path: &[u8], part: &[u8]) -> bool {
    path.windows(part.len()).any(|window| window == part)
}

/// Does what must precede opening `path`.
fn prepare(path: &[u8]) {
    if contains(path, b"class/infiniband_verbs") {
        let _ = serve(|| {
            crate::driver::on_discovery();
            Ok(())
        });
    }
    if path.starts_with(b"/sys/") && contains(path, b"/counters/") && setting::in_fabric() {
        let refresh = || crate::membership::current().map(|node| node.ask(&Request::RefreshCounters)).transpose();
        let _ = keeping_errno(|| serve(refresh));
    }
}

/// # Safety
/// `path` is null or a C string.
unsafe fn open_path(path: *const c_char, flags: c_int, open: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    let name = unsafe { bytes(path) };
    prepare(name);
    match name.strip_prefix(b"/dev/infiniband/").and_then(device::named) {
        Some(kind) if setting::in_fabric() && flags & libc::O_PATH == 0 => {
            // SAFETY: the caller's promise.
            if unsafe { libc::access(path, libc::F_OK) } == 0 { device::open(kind, flags) } else { fail(libc::ENOENT) }
        }
        _ => open(),
    }
}

interpose! {
    fn open, open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |next| open_path(path, flags, || next(path, flags, mode));
    fn __open_2, __open64_2(path: *const c_char, flags: c_int) -> c_int =
        |next| open_path(path, flags, || next(path, flags));
    fn openat, openat64(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |next| open_path(path, flags, || next(at, path, flags, mode));
    fn __openat_2, __openat64_2(at: c_int, path: *const c_char, flags: c_int) -> c_int =
        |next| open_path(path, flags, || next(at, path, flags));
    fn opendir(path: *const c_char) -> *mut libc::DIR = |next| { prepare(bytes(path)); next(path) };
    fn fopen, fopen64(path: *const c_char, mode: *const c_char) -> *mut libc::FILE =
        |next| { prepare(bytes(path)); next(path, mode) };
}
