//! The library's own shadow of the heap, which it keeps under `--strict`.
//!
//! The allocator's hooks write it, so nothing here takes a lock or allocates. It is sparse: a directory leads to a leaf
//! for each part of the address space that has ever had a mark.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use super::atomic::AtomicU64;
use super::shadow::{FREED, GRANULE, HEAP_REDZONE, LENT, POISONED_BY_HAND, SCRATCH, Shadows};
use super::{Mapping, Span};

/// The addresses that one leaf describes.
const LEAF: u64 = 256 << 20;
const LEAVES: u64 = (1 << 48) / LEAF;
pub(super) const DIRECTORY_SIZE: u64 = LEAVES * 8;
/// Shadow is given back to Linux in aligned pieces of this size, which is a multiple of every page size.
const PIECE: usize = 64 << 10;

static OWN: OnceLock<Marks> = OnceLock::new();

/// This process's marks.
pub struct Marks(Mapping);

/// Where the mark of `address` is in a process whose directory is at `directory`, unless it has no leaf there.
pub(super) fn locate(directory: u64, address: u64, read: impl Fn(u64, &mut [u8]) -> bool) -> Option<u64> {
    let mut leaf = [0; 8];
    let found = address / LEAF < LEAVES && read(directory + address / LEAF * 8, &mut leaf) && leaf != [0; 8];
    found.then(|| u64::from_ne_bytes(leaf).wrapping_add(address % LEAF / GRANULE))
}

impl Marks {
    /// Starts to keep marks, unless the process has no address space for them.
    pub fn start() {
        let _ = Mapping::private(0, DIRECTORY_SIZE as usize).map(|directory| OWN.set(Self(directory)));
    }

    #[inline]
    pub fn own() -> Option<&'static Self> {
        OWN.get()
    }

    pub(super) fn address(&self) -> u64 {
        self.0.address()
    }

    fn leaf(&self, index: u64, create: bool) -> Option<&[AtomicU8]> {
        const SIZE: usize = (LEAF / GRANULE) as usize;
        let entry = &self.0.get::<AtomicU64>(index * 8, 1)?[0];
        if create && entry.load(Acquire) == 0 {
            let new = Mapping::private(0, SIZE).ok()?;
            if entry.compare_exchange(0, new.address(), AcqRel, Acquire).is_ok() {
                std::mem::forget(new);
            }
        }
        let leaf = entry.load(Acquire) as *const AtomicU8;
        // SAFETY: an entry is the address of a mapping of this size that is never unmapped.
        (!leaf.is_null()).then(|| unsafe { std::slice::from_raw_parts(leaf, SIZE) })
    }

    /// The marks of the granules that `span` touches, leaf by leaf.
    fn of(&self, span: Span, create: bool) -> impl Iterator<Item = &[AtomicU8]> {
        (span.address / LEAF..span.end().div_ceil(LEAF).min(LEAVES)).filter_map(move |index| {
            let part = span.overlap(Span { address: index * LEAF, length: LEAF })?;
            let start = part.address % LEAF;
            let granules = (start / GRANULE) as usize..(start + part.length).div_ceil(GRANULE) as usize;
            Some(&self.leaf(index, create)?[granules])
        })
    }

    fn one(&self, address: u64, create: bool) -> Option<&AtomicU8> {
        self.leaf(address / LEAF, create)?.get((address % LEAF / GRANULE) as usize)
    }

    fn fill(&self, span: Span, value: u8) {
        self.of(span, true).flatten().for_each(|mark| mark.store(value, Relaxed));
    }

    /// Notes a new block, of which the program asked for `size` bytes. The rest of `room` is the allocator's.
    pub fn allocated(&self, room: Span, size: u64) {
        self.of(room, false).for_each(clear);
        let end = room.address + size;
        self.fill(Span::between(end, room.end()), HEAP_REDZONE);
        if !end.is_multiple_of(GRANULE) {
            self.fill(Span { address: end, length: 1 }, (end % GRANULE) as u8);
        }
    }

    /// Takes a block's end away: the block is about to go, or the program may use all of it.
    pub fn forget_end(&self, room: Span) {
        let granules = (room.address / GRANULE..room.end() / GRANULE).rev();
        let marks = granules.map_while(|granule| self.one(granule * GRANULE, false));
        marks.take_while(|mark| mark.load(Relaxed) != 0).for_each(|mark| mark.store(0, Relaxed));
    }

    /// Notes that registered bytes are about to be freed.
    pub fn freed(&self, bytes: Span) {
        self.fill(bytes, FREED);
    }

    /// Notes that a range is being registered, perhaps for a new use. What was freed there may have gone back to Linux, and have come again
    /// in a mapping that is not the allocator's.
    pub fn registered(&self, range: Span) {
        for mark in self.of(range, false).flatten() {
            let _ = mark.fetch_update(Relaxed, Relaxed, |value| matches!(value, FREED | SCRATCH).then_some(0));
        }
    }

    /// Each whole granule of `buffer`: its mark, and its byte of AddressSanitizer's shadow.
    fn with_sanitizers(&self, buffer: Span) -> impl Iterator<Item = (&AtomicU8, &AtomicU8)> {
        let granules = buffer.address.div_ceil(GRANULE)..buffer.end() / GRANULE;
        let offset = Shadows::own().sanitizer;
        granules.map_while(move |granule| {
            // SAFETY: the sanitizer maps a shadow for all memory of the program, and the callers pass only such.
            let shadow = unsafe { &*((offset? + granule) as *const AtomicU8) };
            Some((self.one(granule * GRANULE, true)?, shadow))
        })
    }

    /// Has AddressSanitizer catch the program if it touches `buffer`. If any of it is lent already, it is scratch space
    /// that several requests share: then it is never lent again, and this is false.
    ///
    /// # Safety
    /// `buffer` is memory of the program.
    pub unsafe fn lend(&self, buffer: Span) -> bool {
        if self.with_sanitizers(buffer).any(|(mark, _)| matches!(mark.load(Relaxed), LENT | SCRATCH)) {
            // SAFETY: the caller's promise.
            unsafe { self.take_back(buffer) };
            self.with_sanitizers(buffer).for_each(|(mark, _)| mark.store(SCRATCH, SeqCst));
            return false;
        }
        for (mark, shadow) in self.with_sanitizers(buffer).filter(|(_, shadow)| shadow.load(Relaxed) == 0) {
            mark.store(LENT, SeqCst);
            let _ = shadow.compare_exchange(0, POISONED_BY_HAND, SeqCst, Relaxed);
        }
        true
    }

    /// Undoes [`Self::lend`]. Memory that has been freed since stays poisoned.
    ///
    /// # Safety
    /// `buffer` is or was memory of the program.
    pub unsafe fn take_back(&self, buffer: Span) {
        for (mark, shadow) in self.with_sanitizers(buffer).filter(|(mark, _)| mark.load(Relaxed) == LENT) {
            let _ = shadow.compare_exchange(POISONED_BY_HAND, 0, SeqCst, Relaxed);
            mark.store(0, SeqCst);
        }
    }
}

/// Zeroes marks, and commits no memory for those of a large block.
fn clear(marks: &[AtomicU8]) {
    let (head, rest) = marks.split_at(marks.as_ptr().align_offset(PIECE).min(marks.len()));
    let (pieces, tail) = rest.split_at(rest.len() - rest.len() % PIECE);
    let advice = i64::from(libc::MADV_DONTNEED);
    // SAFETY: the pages are a leaf's, and read as zeroes afterwards. The raw call passes the hooks.
    let dropped =
        pieces.is_empty() || unsafe { libc::syscall(libc::SYS_madvise, pieces.as_ptr(), pieces.len(), advice) } == 0;
    for part in [head, tail, if dropped { &[] } else { pieces }] {
        part.iter().for_each(|mark| mark.store(0, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::{Flaw, Loss};

    fn flaw(address: u64, length: u64) -> Option<Flaw> {
        // SAFETY: a test has no sanitizer, and marks can be read for any address.
        unsafe { Shadows::own().inspect_own(Span { address, length }) }
    }

    fn marks() -> &'static Marks {
        Marks::start();
        Marks::own().unwrap()
    }

    #[test]
    fn a_block_across_two_leaves_is_good_up_to_the_size_that_was_asked_for() {
        let room = Span { address: 5 * LEAF - 4096, length: (2 << 20) + 32 };
        marks().allocated(room, (2 << 20) + 3);
        assert_eq!(flaw(room.address, (2 << 20) + 3), None);
        assert_eq!(flaw(room.address + 1, (2 << 20) + 3), Some(Flaw::PastBlock((2 << 20) + 2)));
        marks().forget_end(room);
        assert_eq!(flaw(room.address, room.length), None);
    }

    #[test]
    fn freed_memory_is_good_again_once_it_is_allocated_or_registered() {
        let (room, half) = (Span { address: 9 * LEAF, length: 4 << 20 }, 2 << 20);
        marks().freed(room);
        assert_eq!(flaw(room.address, 1), Some(Flaw::Lost(Loss::Freed)));
        marks().allocated(Span { length: half, ..room }, half);
        assert_eq!((flaw(room.address, half), flaw(room.address, half + 1)), (None, Some(Flaw::Lost(Loss::Freed))));
        marks().registered(room);
        assert_eq!(flaw(room.address, room.length), None);
    }
}
