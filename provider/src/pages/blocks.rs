//! Under `--strict`: marks where each of glibc's blocks ends, and which registered ones are free.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use fabric::control::STRICT_NAME;
use fabric::pins::PageNews;
use fabric::shm::{Marks, Span};
use fabric::site::CallSite;

use super::chunk::{self, Home};
use super::departure::in_hook;
use super::record::SUMMARY;
use crate::ground::next::Symbol;
use crate::ground::{keeping_errno, setting};

const OFF: u8 = 0;
const UNKNOWN: u8 = 1;
const ON: u8 = 2;

static MARKING: AtomicU8 = AtomicU8::new(UNKNOWN);

/// Whether the fabric's directory holds the file that says so.
fn is_fabric_strict() -> bool {
    let mut path = [0u8; libc::PATH_MAX as usize];
    let bytes = setting::FABRIC.bytes().chain(*b"/").chain(STRICT_NAME.bytes());
    path.iter_mut().take(libc::PATH_MAX as usize - 1).zip(bytes).for_each(|(place, byte)| *place = byte);
    // SAFETY: the path ends in a zero. The raw call passes the hooks.
    unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, path.as_ptr(), libc::F_OK) == 0 }
}

#[cold]
fn decide() {
    // A block that came from elsewhere would keep the marks of the one that was there before.
    static MALLOC: Symbol = Symbol::new("malloc");
    if !setting::is_known() {
        return;
    }
    keeping_errno(|| {
        if setting::in_fabric() && is_fabric_strict() {
            Marks::start();
        }
        let sees_all = || chunk::is_glibcs() && MALLOC.is_libcs() && !MALLOC.is_defined_earlier();
        let is_on = Marks::own().is_some() && sees_all();
        if is_on {
            chunk::watch_all();
            super::private_heap::serve_all();
        }
        MARKING.store(if is_on { ON } else { OFF }, Relaxed);
    });
}

/// Starts to keep marks if the fabric wants them. The first allocation does so too, unless it passes the hooks by.
pub fn prepare() {
    if MARKING.load(Relaxed) == UNKNOWN {
        decide();
    }
}

fn marks() -> Option<&'static Marks> {
    Marks::own().filter(|_| MARKING.load(Relaxed) == ON)
}

/// Runs an allocation of `size` bytes. `None` is whatever the block has room for.
///
/// # Safety
/// `call` gives null or a new block of the next allocator's.
#[inline(always)]
pub unsafe fn allocate(size: Option<usize>, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
    /// # Safety
    /// As above.
    #[cold]
    #[inline(never)]
    unsafe fn marking(size: Option<usize>, call: impl FnOnce() -> *mut c_void) -> *mut c_void {
        prepare();
        let block = call();
        // SAFETY: the caller's promise.
        unsafe { note_start(block, size) };
        block
    }
    // SAFETY: the caller's promise.
    if MARKING.load(Relaxed) == OFF { call() } else { unsafe { marking(size, call) } }
}

/// The addresses up to the next block's, or to the end of the block's own mapping.
fn room(bytes: Span, home: Home) -> Span {
    match home {
        Home::Mapping(mapping) => Span::between(bytes.address, mapping.end()),
        _ => Span { length: bytes.length + chunk::SIZE_WORD, ..bytes },
    }
}

/// Notes that the program may use `size` bytes of a block, or with `None` all of it.
///
/// # Safety
/// `block` is null or allocated.
pub unsafe fn note_start(block: *mut c_void, size: Option<usize>) {
    if let Some(marks) = marks().filter(|_| !block.is_null()) {
        // SAFETY: the caller's promise, and marks are kept for glibc's allocator alone.
        let (bytes, home) = unsafe { chunk::inspect(block) };
        keeping_errno(|| marks.allocated(room(bytes, home), size.map_or(bytes.length, |size| size as u64)));
    }
}

/// Notes that a block is about to be freed.
///
/// # Safety
/// `block` is watched.
#[inline]
pub unsafe fn note_end(block: *mut c_void) {
    let Some(marks) = marks() else { return };
    // SAFETY: the caller's promise.
    let (bytes, home) = unsafe { chunk::inspect(block) };
    marks.forget_end(room(bytes, home));
    // A mapping's pages are parked, which says as much.
    if matches!(home, Home::Mapping(_)) || !SUMMARY.may_overlap(bytes) {
        return;
    }
    in_hook(|regions| {
        for (id, part) in regions.within(bytes).collect::<Vec<_>>() {
            marks.freed(part);
            let (_, region) = regions.get_mut(id)?;
            region.context.tell(region.key, PageNews::Losing(CallSite::here()));
        }
        Some(())
    });
}
