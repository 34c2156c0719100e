//! The calls that change a process's credentials, by which a daemon gives up root, and who may trace it.

use std::ffi::{c_char, c_int, c_void};

use libc::{gid_t, uid_t};

use super::interpose;
use crate::ground::credentials;
use crate::preload::table;
use crate::ptracer;

/// Runs a call that makes new credentials if it succeeds, even with the same ids.
fn renewing(call: impl FnOnce() -> c_int) -> c_int {
    let result = call();
    if result == 0 {
        credentials::note_renewal();
    }
    result
}

/// Runs a call that makes new credentials only if it changes an id.
fn changing(call: impl FnOnce() -> c_int) -> c_int {
    let ids = || (nix::unistd::getresuid(), nix::unistd::getresgid());
    let (before, result) = (ids(), call());
    if ids() != before {
        credentials::note_renewal();
    }
    result
}

/// A daemon that gives up root can't enter the fabric's directory any more, so the table is mapped before.
fn before_losing_access(change_user: impl FnOnce() -> c_int) -> c_int {
    table::known();
    change_user()
}

interpose! {
    fn setuid(user: uid_t) -> c_int = |next| before_losing_access(|| renewing(|| next(user)));
    fn seteuid(user: uid_t) -> c_int = |next| before_losing_access(|| changing(|| next(user)));
    fn setreuid(real: uid_t, effective: uid_t) -> c_int =
        |next| before_losing_access(|| renewing(|| next(real, effective)));
    fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int =
        |next| before_losing_access(|| changing(|| next(real, effective, saved)));
    fn setgid(group: gid_t) -> c_int = |next| renewing(|| next(group));
    fn setegid(group: gid_t) -> c_int = |next| changing(|| next(group));
    fn setregid(real: gid_t, effective: gid_t) -> c_int = |next| renewing(|| next(real, effective));
    fn setresgid(real: gid_t, effective: gid_t, saved: gid_t) -> c_int =
        |next| changing(|| next(real, effective, saved));
    fn setgroups(count: usize, groups: *const gid_t) -> c_int = |next| renewing(|| next(count, groups));
    fn initgroups(user: *const c_char, group: gid_t) -> c_int = |next| renewing(|| next(user, group));
    fn prctl(option: c_int, a: u64, b: u64, c: u64, d: u64) -> c_int = |next| {
        if option == libc::PR_SET_PTRACER {
            ptracer::note_programs_choice();
        }
        next(option, a, b, c, d)
    };
    fn capset(header: *mut c_void, sets: *const c_void) -> c_int = |next| renewing(|| next(header, sets));
}
