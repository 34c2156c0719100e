//! Remembers by which name a directory of a node's tree was entered.
//!
//! The kernel knows it only by its real name, in the fabric's directory. Entered as part of `/sys` or `/dev`, it
//! leads on to the host's files. Entered by its real name it must not, or `rm -r` of the fabric's directory would
//! go on into the host's `/dev`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::ground::keeping_errno;

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// An open file stores a signal for `O_ASYNC`, which a directory never raises. This one is the mark.
const MARK: c_int = 61;

/// A working directory that the process has inherited counts as part of the node.
static WORKING_IN_REAL_TREE: AtomicBool = AtomicBool::new(false);

/// Notes whether the directory `at`, a descriptor or `AT_FDCWD`, was entered as part of the node.
pub fn note(at: c_int, as_node: bool) {
    if at == libc::AT_FDCWD {
        WORKING_IN_REAL_TREE.store(!as_node, Ordering::Relaxed);
    } else if as_node {
        // SAFETY: the call takes no pointer.
        keeping_errno(|| unsafe { libc::syscall(libc::SYS_fcntl, at, F_SETSIG, MARK) });
    }
}

/// Whether the directory `at` was entered as part of the node. An `O_PATH` descriptor, which has no mark, was.
pub fn is_through_node(at: c_int) -> bool {
    if at == libc::AT_FDCWD {
        return !WORKING_IN_REAL_TREE.load(Ordering::Relaxed);
    }
    // SAFETY: the call takes no pointer.
    matches!(keeping_errno(|| unsafe { libc::syscall(libc::SYS_fcntl, at, F_GETSIG) }) as c_int, MARK | -1)
}
