//! The calls that give an open file another number.

use std::ffi::{c_int, c_ulong};

use super::interpose;
use crate::ground::descriptor::copied;

interpose! {
    fn dup(fd: c_int) -> c_int = |next| copied(fd, next(fd));
    fn dup2(fd: c_int, to: c_int) -> c_int = |next| copied(fd, next(fd, to));
    fn dup3(fd: c_int, to: c_int, flags: c_int) -> c_int = |next| copied(fd, next(fd, to, flags));
    fn fcntl, fcntl64(fd: c_int, command: c_int, argument: c_ulong) -> c_int = |next| match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => copied(fd, next(fd, command, argument)),
        _ => next(fd, command, argument),
    };
}
