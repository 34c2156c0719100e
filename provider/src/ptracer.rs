//! Lets the fabric's processes use `process_vm_writev` on this one under Yama's `ptrace_scope` 1.
//!
//! That setting allows it only to a process's ancestors, and to the descendants of one more that it names. Naming the
//! supervisor gives nobody a new right: those processes can ask it for this one's `/proc/self/mem` anyway.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

/// The process that has made a choice of its own. There is room for one, and UCX and Open MPI need theirs.
static CHOOSER: AtomicU32 = AtomicU32::new(0);

pub fn note_programs_choice() {
    CHOOSER.store(std::process::id(), Relaxed);
}

/// Names the process at the other end of a device file. Without Yama the call fails, and nothing is needed.
pub fn name_supervisor(file: BorrowedFd<'_>) {
    let supervisor = getsockopt(&file, PeerCredentials).map_or(0, |peer| peer.pid());
    if supervisor != 0 && CHOOSER.load(Relaxed) != std::process::id() {
        // SAFETY: the call takes no pointer. The raw one passes the hook.
        unsafe { libc::syscall(libc::SYS_prctl, libc::PR_SET_PTRACER, i64::from(supervisor), 0u64, 0u64, 0u64) };
    }
}
