//! A context's shared memory: one sparse file, mapped on demand in segments that double in size.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use nix::fcntl::{FallocateFlags, fallocate};
use rustc_hash::FxHashMap;

use super::atomic::AtomicU64;
use super::mapping::{self, GRANULE, Mapping, Ref, Shared, Slice};
use crate::{VerbError, require};

const FIRST_SEGMENT: u64 = 16 * GRANULE;
const SEGMENTS: usize = 20;
const SMALLEST_BLOCK: u64 = 4096;

/// Where segment `index` starts in the file.
fn segment_start(index: usize) -> u64 {
    FIRST_SEGMENT * ((1 << index) - 1)
}

#[inline]
fn segment_of(offset: u64) -> usize {
    (offset / FIRST_SEGMENT + 1).ilog2() as usize
}

/// One process's view of a context's shared memory.
pub struct Arena {
    file: OwnedFd,
    segments: [OnceLock<Arc<Mapping>>; SEGMENTS],
}

impl Arena {
    /// A view of the arena in `file`.
    pub fn new(file: OwnedFd) -> Self {
        Self { file, segments: Default::default() }
    }

    /// A new, empty arena.
    pub fn create() -> Result<Self, VerbError> {
        let file = mapping::create_file(c"fakeverbs-queues", FIRST_SEGMENT);
        Ok(Self::new(file.map_err(|errno| VerbError::system("creating shared queues", errno))?))
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    fn locate(&self, offset: u64) -> Option<(&Arc<Mapping>, u64)> {
        let index = segment_of(offset);
        let segment = self.segments.get(index)?;
        Some((segment.get().or_else(|| self.map(index))?, offset - segment_start(index)))
    }

    #[cold]
    fn map(&self, index: usize) -> Option<&Arc<Mapping>> {
        let mapping = Mapping::of_file(self.file(), segment_start(index), FIRST_SEGMENT << index, true).ok()?;
        Some(self.segments[index].get_or_init(|| mapping))
    }

    /// The value at `offset`. `None` if the offset is wild, or the process is out of address space.
    #[inline]
    pub fn get<T: Shared>(&self, offset: u64) -> Option<&T> {
        let (segment, inner) = self.locate(offset)?;
        segment.get(inner, 1)?.first()
    }

    /// As [`Self::get`], for keeping.
    pub fn one<T: Shared>(&self, offset: u64) -> Option<Ref<T>> {
        let (segment, inner) = self.locate(offset)?;
        segment.one(inner)
    }

    /// The array at `offset`, for keeping.
    pub fn slice<T: Shared>(&self, offset: u64, count: usize) -> Option<Slice<T>> {
        let (segment, inner) = self.locate(offset)?;
        segment.slice(inner, count)
    }
}

/// An allocated range of an arena. It starts zeroed, and its pages cost nothing until they are touched.
#[derive(Debug)]
pub struct Block {
    pub offset: u64,
    size: u64,
}

/// The kernel's record of what is free in one arena.
#[derive(Default)]
pub struct Allocator {
    end: u64,
    free: FxHashMap<u64, Vec<u64>>,
}

impl Allocator {
    /// Allocates `size` bytes within one segment. The first block is at offset 0.
    pub fn allocate(&mut self, arena: &Arena, size: u64) -> Result<Block, VerbError> {
        // Four sizes for each power of two bound both the waste and the number of free lists.
        let size = size.next_multiple_of((size.next_power_of_two() / 8).max(SMALLEST_BLOCK));
        if let Some(offset) = self.free.get_mut(&size).and_then(Vec::pop) {
            return Ok(Block { offset, size });
        }
        let mut offset = self.end;
        while segment_of(offset) != segment_of(offset + size - 1) {
            offset = segment_start(segment_of(offset) + 1);
        }
        let segment = segment_of(offset);
        require!(segment < SEGMENTS, ENOMEM, "the context's queues would exceed {} GiB", segment_start(SEGMENTS) >> 30);
        if arena.segments[segment].get().is_none() {
            let grown = nix::unistd::ftruncate(arena.file(), segment_start(segment + 1) as i64);
            grown.map_err(|errno| VerbError::new(libc::ENOMEM, format!("growing the shared queues: {errno}")))?;
            require!(arena.map(segment).is_some(), ENOMEM, "the supervisor can't map {size} more bytes of queues");
        }
        self.end = offset + size;
        Ok(Block { offset, size })
    }

    /// Gives a block's pages back to the system.
    pub fn free(&mut self, arena: &Arena, block: Block) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // gVisor punches no holes. Reading first leaves the pages alone that were never written.
        if fallocate(arena.file(), mode, block.offset as i64, block.size as i64).is_err() {
            let Some(words) = arena.slice::<AtomicU64>(block.offset, block.size as usize / 8) else { return };
            words.iter().filter(|word| word.load(Relaxed) != 0).for_each(|word| word.store(0, Relaxed));
        }
        self.free.entry(block.size).or_default().push(block.offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_larger_than_a_segment_is_mapped_whole() {
        let (arena, mut allocator) = (Arena::create().unwrap(), Allocator::default());
        let block = allocator.allocate(&arena, 5 << 20).unwrap();
        assert!(arena.slice::<AtomicU64>(block.offset, (5 << 20) / 8).is_some());
    }

    #[test]
    fn a_reused_block_is_zeroed() {
        let (arena, mut allocator) = (Arena::create().unwrap(), Allocator::default());
        let first = allocator.allocate(&arena, 100).unwrap();
        let offset = first.offset;
        arena.get::<AtomicU64>(offset).unwrap().store(7, Relaxed);
        allocator.free(&arena, first);
        assert_eq!(allocator.allocate(&arena, 100).unwrap().offset, offset);
        assert_eq!(arena.get::<AtomicU64>(offset).unwrap().load(Relaxed), 0);
    }

    #[test]
    fn wild_offsets_give_nothing() {
        let arena = Arena::create().unwrap();
        for offset in [3, FIRST_SEGMENT, 1 << 50, u64::MAX - 7] {
            assert!(arena.get::<AtomicU64>(offset).is_none(), "{offset:#x}");
        }
    }
}
