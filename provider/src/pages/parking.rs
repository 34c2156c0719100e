//! Moves pages aside, and leaves their addresses mapped: another thread's `mmap` could take a hole, and the call
//! that the program is about to make would then destroy that thread's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fabric::shm::{Mapping, Span};

use super::maps::Area;
use super::page_size;

/// Parked pages stay this far below the usual mappings, so that they fill no hole that the program expects to reuse.
const DISTANCE: u64 = 64 << 30;

/// Maps zeroed memory out of the program's way.
pub fn reserve(length: u64) -> Option<Mapping> {
    static RESERVED: AtomicU64 = AtomicU64::new(0);
    let depth = DISTANCE + RESERVED.fetch_add(length, Relaxed) % DISTANCE + length;
    let hint = (&raw const RESERVED as u64).saturating_sub(depth);
    Mapping::private((hint - hint % page_size()) as usize, length as usize).ok()
}

/// Pages that are safe from what the program does to their old addresses.
pub struct Parked {
    pub from: Span,
    pub place: Arc<Mapping>,
    /// Whether their old addresses are empty now.
    moved: bool,
}

/// # Safety
/// `to` is ours to replace, and the program is giving `from` up or is getting it back.
unsafe fn remap(from: u64, old_length: u64, to: Span, flags: i32) -> bool {
    let flags = i64::from(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | flags);
    // SAFETY: the caller's promise. The raw call passes the patches of registration caches.
    unsafe { libc::syscall(libc::SYS_mremap, from, old_length, to.length, flags, to.address) != -1 }
}

impl Parked {
    fn new(from: Span, moved: bool, fill: impl FnOnce(Span) -> bool) -> Option<Self> {
        let place = reserve(from.length)?;
        fill(Span { address: place.address(), ..from }).then(|| {
            place.keep_from_children();
            Self { from, place: Arc::new(place), moved }
        })
    }

    /// Zeroed pages for those that are gone already.
    pub fn empty(from: Span) -> Option<Self> {
        Self::new(from, false, |_| true)
    }

    /// Moves the pages themselves, which costs little whatever their number. It needs Linux 5.7.
    ///
    /// # Safety
    /// The program is giving `from` up.
    pub unsafe fn by_moving(from: Span) -> Option<Self> {
        // SAFETY: the caller's promise, and `to` is new.
        Self::new(from, true, |to| unsafe { remap(from.address, from.length, to, libc::MREMAP_DONTUNMAP) })
    }

    /// Maps shared pages a second time.
    pub fn by_sharing(from: Span) -> Option<Self> {
        // SAFETY: an old length of 0 leaves `from` as it is, and `to` is new.
        Self::new(from, false, |to| unsafe { remap(from.address, 0, to, 0) })
    }

    /// Copies pages of `area`. Those that hold only zeroes stay uncommitted.
    pub fn by_copying(from: Span, area: &Area) -> Option<Self> {
        let memory = std::fs::File::open("/proc/thread-self/mem").ok();
        let mut page = vec![0; page_size() as usize];
        Self::new(from, false, |to| {
            for offset in (0..from.length).step_by(page.len()) {
                let source = Span { address: from.address + offset, length: page_size() };
                if read_page(memory.as_ref(), area, source, &mut page) && page.iter().any(|byte| *byte != 0) {
                    // SAFETY: `to` is new, and ours.
                    unsafe { to.store(offset, &page) };
                }
            }
            true
        })
    }

    /// Gives the pages back, because the program's call has failed.
    pub fn restore(&self) {
        // SAFETY: `from` holds only the empty mapping that moving left.
        let _ =
            self.moved && unsafe { remap(self.place.address(), self.from.length, self.from, libc::MREMAP_DONTUNMAP) };
    }
}

/// The file reads any page without a fault. A process that has changed its user can't open it.
fn read_page(memory: Option<&std::fs::File>, area: &Area, source: Span, page: &mut [u8]) -> bool {
    match memory {
        Some(file) => std::os::unix::fs::FileExt::read_exact_at(file, page, source.address).is_ok(),
        // SAFETY: the page is mapped and readable.
        None => area.readable && unsafe { source.load(page) } != 0,
    }
}

/// Whether any of the pages is locked by `mlock`. Moving would unlock their addresses.
pub fn is_locked(pages: Span) -> bool {
    let flags = i64::from(libc::MS_ASYNC | libc::MS_INVALIDATE);
    // SAFETY: with these flags the call only looks at the mappings.
    let result = unsafe { libc::syscall(libc::SYS_msync, pages.address, pages.length, flags) };
    result == -1 && nix::errno::Errno::last() == nix::errno::Errno::EBUSY
}

/// One byte for each of the pages, odd if the page is in memory. `None` unless all are mapped.
pub fn residence(pages: Span) -> Option<Vec<u8>> {
    let mut states = vec![0; (pages.length / page_size()) as usize];
    // SAFETY: `states` has a byte for each page.
    let result = unsafe { libc::syscall(libc::SYS_mincore, pages.address, pages.length, states.as_mut_ptr()) };
    (result == 0).then_some(states)
}
