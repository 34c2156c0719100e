//! The `stat` functions that glibc before 2.33 does not export.

use std::ffi::{c_char, c_int};

use libc::AT_FDCWD;

/// A function that glibc before 2.33 has only in its static part, where this library's own calls no longer find it.
pub fn substitute(name: &str) -> Option<usize> {
    unsafe extern "C" fn at(at: c_int, path: *const c_char, status: *mut libc::stat, flags: c_int) -> c_int {
        // SAFETY: the arguments are those of the system call.
        unsafe { libc::syscall(libc::SYS_newfstatat, at, path, status, flags) as c_int }
    }
    unsafe extern "C" fn named<const FLAGS: c_int>(path: *const c_char, status: *mut libc::stat) -> c_int {
        // SAFETY: as above.
        unsafe { at(AT_FDCWD, path, status, FLAGS) }
    }
    unsafe extern "C" fn opened(fd: c_int, status: *mut libc::stat) -> c_int {
        // SAFETY: as above.
        unsafe { libc::syscall(libc::SYS_fstat, fd, status) as c_int }
    }
    let function = match name.trim_end_matches("64") {
        "stat" => named::<0> as *const (),
        "lstat" => named::<{ libc::AT_SYMLINK_NOFOLLOW }> as *const (),
        "fstat" => opened as *const (),
        "fstatat" => at as *const (),
        _ => return None,
    };
    Some(function as usize)
}
