//! The `stat` family.

use std::ffi::{c_char, c_int, c_uint};

use super::descriptor::Role;
use super::{setting};

/// Sysfs and netlink give every device file the number of `/dev/null`.
const MAJOR: c_uint = 1;
const MINOR: c_uint = 3;
const MODE: libc::mode_t = libc::S_IFCHR | 0o666;

fn is_device(fd: c_int, mode: libc::mode_t) -> bool {
    mode & libc::S_IFMT == libc::S_IFSOCK && setting::in_fabric() && Role::ask_kernel(fd).is_some_and(Role::is_device)
}

/// Makes an open device file look like one.
///
/// # Safety
/// `status` was given to a call about `fd` that returned `result`.
#[inline]
unsafe fn disguise(fd: c_int, status: *mut libc::stat, result: c_int) -> c_int {
    // SAFETY: the call succeeded, so the kernel has filled `status`.
    unsafe {
        if result == 0 && is_device(fd, (*status).st_mode) {
            ((*status).st_mode, (*status).st_rdev) = (MODE, libc::makedev(MAJOR, MINOR));
        }
    }
    result
}

interpose! {
    fn fstat, fstat64(fd: c_int, status: *mut libc::stat) -> c_int = |next| disguise(fd, status, next(fd, status));
    fn __fxstat, __fxstat64(version: c_int, fd: c_int, status: *mut libc::stat) -> c_int =
        |next| disguise(fd, status, next(version, fd, status));
    fn fstatat, fstatat64(at: c_int, path: *const c_char, status: *mut libc::stat, flags: c_int) -> c_int =
        |next| disguise(at, status, next(at, path, status, flags));
}
