//! The `stat` family.

use std::ffi::{c_char, c_int, c_uint};

use libc::AT_FDCWD;

use super::interpose;
use super::redirect::{follows, redirected};
use crate::ground::descriptor::Role;
use crate::ground::setting;

/// Sysfs and netlink give every device file the number of `/dev/null`.
const MAJOR: c_uint = 1;
const MINOR: c_uint = 3;
const MODE: libc::mode_t = libc::S_IFCHR | 0o666;

/// Whether a call about `fd`, or about a path from it, found a device file. A socket has no paths from it.
fn is_device(fd: c_int, mode: libc::mode_t) -> bool {
    let is_socket = mode & libc::S_IFMT == libc::S_IFSOCK && fd >= 0;
    is_socket && setting::in_fabric() && Role::ask_kernel(fd).is_some_and(Role::is_device)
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

// Programs built against glibc before 2.33 call the `__xstat` spellings.
interpose! {
    fn fstat, fstat64(fd: c_int, status: *mut libc::stat) -> c_int = |next| disguise(fd, status, next(fd, status));
    fn __fxstat, __fxstat64(version: c_int, fd: c_int, status: *mut libc::stat) -> c_int =
        |next| disguise(fd, status, next(version, fd, status));
    fn stat, stat64(path: *const c_char, status: *mut libc::stat) -> c_int =
        |next| redirected(AT_FDCWD, path, true, |path| next(path, status));
    fn __xstat, __xstat64(version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int =
        |next| redirected(AT_FDCWD, path, true, |path| next(version, path, status));
    fn lstat, lstat64(path: *const c_char, status: *mut libc::stat) -> c_int =
        |next| redirected(AT_FDCWD, path, false, |path| next(path, status));
    fn __lxstat, __lxstat64(version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int =
        |next| redirected(AT_FDCWD, path, false, |path| next(version, path, status));
    fn fstatat, fstatat64(at: c_int, path: *const c_char, status: *mut libc::stat, flags: c_int) -> c_int =
        |next| disguise(at, status, redirected(at, path, follows(flags), |path| next(at, path, status, flags)));
    fn __fxstatat, __fxstatat64(
        version: c_int, at: c_int, path: *const c_char, status: *mut libc::stat, flags: c_int
    ) -> c_int = |next| {
        disguise(at, status, redirected(at, path, follows(flags), |path| next(version, at, path, status, flags)))
    };
    fn statx(at: c_int, path: *const c_char, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int = |next| {
        let result = redirected(at, path, follows(flags), |path| next(at, path, flags, mask, status));
        if result == 0 && is_device(at, (*status).stx_mode.into()) {
            ((*status).stx_mode, (*status).stx_rdev_major, (*status).stx_rdev_minor) = (MODE as u16, MAJOR, MINOR);
        }
        result
    };
}
