//! Tells whether a descriptor is used with the credentials that opened it.
//!
//! Linux compares the two credential objects themselves, not the ids in them, and it makes a new object in `fork`, in
//! `exec` and in most calls that could change an id or a capability. Here a socket carries a hash of what tells those
//! objects apart, so that it follows the open file as the kernel's pointer does.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::descriptor::set_option;
use super::keeping_errno;

/// A number that every socket stores, and that means nothing to a Unix one.
const SO_MAX_PACING_RATE: c_int = 47;
/// What that option holds until it is set.
const UNMARKED: u32 = u32::MAX;

static RENEWALS: AtomicU32 = AtomicU32::new(0);
/// The process that last marked a socket.
static MARKER: AtomicU32 = AtomicU32::new(0);

/// Notes a call after which the process has new credentials. A `vfork` child shares the count, but not those.
pub fn note_renewal() {
    if MARKER.load(Relaxed) == std::process::id() {
        RENEWALS.fetch_add(1, Relaxed);
    }
}

/// This thread's effective, permitted and inheritable capabilities. libcap changes them without passing a hook.
fn capabilities() -> [u32; 6] {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, mut sets) = ([VERSION_3, 0], [0; 6]);
    // SAFETY: the header names this thread and the version whose two sets fill the array.
    keeping_errno(|| unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) });
    sets
}

pub const CAP_NET_RAW: u32 = 13;

/// Whether this thread has one of the first 32 capabilities in effect.
pub fn has_capability(number: u32) -> bool {
    capabilities()[0] >> number & 1 != 0
}

fn current() -> u32 {
    // SAFETY: Linux gives each program 16 random bytes, which stay where they are.
    let image = unsafe { (libc::getauxval(libc::AT_RANDOM) as *const [u8; 16]).as_ref() };
    let mut hasher = DefaultHasher::new();
    (std::process::id(), image, RENEWALS.load(Relaxed), capabilities()).hash(&mut hasher);
    hasher.finish() as u32 >> 1
}

/// Marks a new socket as opened with the current credentials.
pub fn mark(fd: c_int) {
    MARKER.store(std::process::id(), Relaxed);
    set_option(fd, libc::SOL_SOCKET, SO_MAX_PACING_RATE, current());
}

/// Whether the credentials are still those that marked the socket. True if it could not be marked, as under gVisor.
pub fn are_those_of(fd: c_int) -> bool {
    let (mut mark, mut size) = (UNMARKED, size_of::<u32>() as libc::socklen_t);
    // SAFETY: the buffer has the size given.
    keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_getsockopt, fd, libc::SOL_SOCKET, SO_MAX_PACING_RATE, &raw mut mark, &raw mut size)
    });
    mark == UNMARKED || mark == current()
}
