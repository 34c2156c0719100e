//! A copy that fails, instead of killing the process, when a file is truncated under its mapping.
//!
//! Linux tells of that with SIGBUS. So the first view installs a handler, and a thread copies only while that handler is
//! the process's and the signal is not blocked. The library's hooks say when to look again.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};

/// What the program had for SIGBUS.
static DISPLACED: OnceLock<Option<SigAction>> = OnceLock::new();
/// Counts what may have taken the handler out of service. 0 until there is one.
static CHANGES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The count at which this thread last looked, and whether the handler would have run.
    static VERDICT: Cell<(u64, bool)> = const { Cell::new((0, false)) };
}

/// The program has changed how SIGBUS is handled, or whether it is blocked.
#[inline]
pub fn note_signal_change() {
    if CHANGES.load(SeqCst) != 0 {
        CHANGES.fetch_add(1, SeqCst);
    }
}

/// Copies `count` bytes, and gives how many are left. The instruction that can fault is its first, and two bytes long.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn move_bytes(to: u64, from: u64, _: u64, count: u64) -> u64 {
    std::arch::naked_asm!("rep movsb", "mov rax, rcx", "ret")
}

/// Has an interrupted thread give up its copy. False if it was doing something else.
///
/// # Safety
/// `context` is a signal handler's third argument.
#[cfg(target_arch = "x86_64")]
unsafe fn end_copy(context: *mut c_void) -> bool {
    // SAFETY: the caller's promise.
    let place = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_RIP as usize] };
    let is_ours = *place == move_bytes as *const () as i64;
    *place += if is_ours { 2 } else { 0 };
    is_ours
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn move_bytes(_: u64, _: u64, _: u64, count: u64) -> u64 {
    count
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn end_copy(_: *mut c_void) -> bool {
    false
}

/// Any other SIGBUS is the program's. It gets its own action back, for good, and then the signal again.
extern "C" fn handle(_: c_int, details: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: Linux passes both, and the action is one that the program had installed.
    unsafe {
        let is_fault = (*details).si_code > 0;
        if is_fault && end_copy(context) {
            return;
        }
        let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
        let _ = signal::sigaction(Signal::SIGBUS, &DISPLACED.get().copied().flatten().unwrap_or(default));
        note_signal_change();
        if !is_fault {
            let _ = signal::raise(Signal::SIGBUS);
        }
    }
}

/// Installs the handler, once. False if [`copy`] would not work in this thread.
pub(super) fn prepare() -> bool {
    let install = || {
        let action =
            SigAction::new(SigHandler::SigAction(handle), SaFlags::SA_ONSTACK | SaFlags::SA_RESTART, SigSet::empty());
        CHANGES.store(1, SeqCst);
        // SAFETY: the handler makes only calls that a handler may make.
        unsafe { signal::sigaction(Signal::SIGBUS, &action) }.ok()
    };
    cfg!(target_arch = "x86_64") && DISPLACED.get_or_init(install).is_some() && is_ready()
}

#[cold]
fn would_be_handled() -> bool {
    // SAFETY: zeroes are a valid action, and the call only fills it in.
    let handler = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    handler == handle as *const () as usize
        && SigSet::thread_get_mask().is_ok_and(|mask| !mask.contains(Signal::SIGBUS))
}

/// Whether this thread may call [`copy`].
#[inline]
pub(super) fn is_ready() -> bool {
    let (changes, (seen, verdict)) = (CHANGES.load(SeqCst), VERDICT.get());
    if changes == seen {
        return verdict;
    }
    let verdict = would_be_handled();
    VERDICT.set((changes, verdict));
    verdict
}

/// Copies within this process, after every earlier copy. False if a page of either range has lost its file.
///
/// # Safety
/// [`is_ready`] was true, both ranges are mapped, and `to` is the caller's to overwrite.
#[inline]
pub(super) unsafe fn copy(to: u64, from: u64, count: u64) -> bool {
    // SAFETY: the caller's promise.
    unsafe { move_bytes(to, from, 0, count) == 0 }
}
