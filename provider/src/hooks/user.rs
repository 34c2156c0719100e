//! The calls by which a daemon gives up root.

use std::ffi::c_int;

use libc::uid_t;

use super::interpose;
use crate::preload::table;

/// A daemon that gives up root can't enter the fabric's directory any more, so the table is mapped before.
fn before_losing_access(change_user: impl FnOnce() -> c_int) -> c_int {
    table::known();
    change_user()
}

interpose! {
    fn setuid, seteuid(user: uid_t) -> c_int = |next| before_losing_access(|| next(user));
    fn setreuid(real: uid_t, effective: uid_t) -> c_int = |next| before_losing_access(|| next(real, effective));
    fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int =
        |next| before_losing_access(|| next(real, effective, saved));
}
