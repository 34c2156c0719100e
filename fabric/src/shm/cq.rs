//! A completion queue: a ring of one-word references to finished work requests.
//!
//! A completion's details are written into its request's own slot first. One compare-and-swap then publishes it, so a
//! producer that dies or stops at any instruction leaves no gap and holds up no other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use serde::{Deserialize, Serialize};

use super::atomic::AtomicU64;
use super::mapping::{Ref, Shared, Slice, prefetch_for_write};
use super::{Arena, ContextId, Trigger};
use crate::ids::CqId;

/// Names a work queue within its context. Its owner chooses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tag(pub u32);

impl Tag {
    /// How many tags a context has.
    pub const COUNT: u32 = 1 << 20;
}

/// A reference to a finished work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(u64);

impl Entry {
    const BITS: u32 = 48;
    const CHECK: u32 = 0xfff;

    /// The request in `slot` of the queue `tag`, which was the `position`th posted there.
    #[inline]
    pub fn new(tag: Tag, slot: u32, position: u32) -> Self {
        Self(u64::from(tag.0 % Tag::COUNT) << 28 | u64::from(slot & 0xffff) << 12 | u64::from(position & Self::CHECK))
    }

    #[inline]
    pub fn tag(self) -> Tag {
        Tag((self.0 >> 28) as u32)
    }

    #[inline]
    pub fn slot(self) -> u32 {
        (self.0 >> 12) as u32 & 0xffff
    }

    /// Whether the entry is about this use of its slot.
    #[inline]
    pub fn is_for(self, position: u32) -> bool {
        (self.0 as u32 ^ position) & Self::CHECK == 0
    }
}

#[repr(C, align(128))]
struct Producers {
    /// At or before the first free position.
    tail: AtomicU64,
    /// `released` as last read, which spares producers the consumer's cache line.
    released_before: AtomicU64,
}

#[repr(C)]
struct Control {
    producers: Producers,
    trigger: Trigger,
    /// The entries that the program has polled.
    released: AtomicU64,
    /// Set while a survey waits to hear that the queue is polled in vain.
    asked: AtomicU64,
}

// SAFETY: atomics alone.
unsafe impl Shared for Control {}

/// What a producer must tell the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pushed {
    Quietly,
    /// An event is owed.
    Notify,
    /// The queue was full, and the completion is lost.
    Overrun,
}

/// Where a completion queue is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CqSpec {
    pub handle: CqId,
    pub offset: u64,
    /// A power of two.
    pub capacity: u32,
    pub timestamps: bool,
}

/// A view of a completion queue.
#[derive(Clone)]
pub struct CompletionRing {
    pub spec: CqSpec,
    control: Ref<Control>,
    cells: Slice<AtomicU64>,
}

impl CompletionRing {
    /// The bytes that a queue of this capacity takes.
    pub fn size(capacity: u32) -> u64 {
        size_of::<Control>() as u64 + u64::from(capacity) * 8
    }

    pub fn open(arena: &Arena, spec: CqSpec) -> Option<Self> {
        let cells = arena.slice(spec.offset + size_of::<Control>() as u64, spec.capacity as usize)?;
        Some(Self { spec, control: arena.one(spec.offset)?, cells })
    }

    /// The cell of a position, and the mark that it bears once that position is filled.
    #[inline]
    fn cell(&self, position: u64) -> (&AtomicU64, u16) {
        let lap = (position >> self.spec.capacity.trailing_zeros()) as u16;
        (&self.cells[position as usize & (self.cells.len() - 1)], lap.wrapping_add(1))
    }

    /// Prepares for a [`Self::push`].
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch_for_write(self.cell(self.control.producers.tail.load(Relaxed)).0);
    }

    #[inline]
    fn has_room_at(&self, position: u64) -> bool {
        let fits = |released: u64| (position.wrapping_sub(released) as i64) < i64::from(self.spec.capacity);
        let before = &self.control.producers.released_before;
        fits(before.load(Acquire)) || {
            let released = self.control.released.load(Acquire);
            before.store(released, Release);
            fits(released)
        }
    }

    /// Publishes a completion. `solicited` is also true of an error.
    #[inline(always)]
    pub fn push(&self, entry: Entry, solicited: bool, producer: ContextId) -> Pushed {
        let tail = &self.control.producers.tail;
        let mut position = tail.load(Relaxed);
        // Each round loses to another producer, so only a scribbled ring uses them all up.
        for _ in 0..u64::from(self.spec.capacity) + 100_000 {
            let (cell, mark) = self.cell(position);
            let seen = cell.load(Acquire);
            if ((seen >> Entry::BITS) as u16).wrapping_add(1) != mark {
                position = position.wrapping_add(1).max(tail.load(Relaxed));
            } else if !self.has_room_at(position) {
                break;
            } else if cell.compare_exchange(seen, u64::from(mark) << Entry::BITS | entry.0, SeqCst, Relaxed).is_ok() {
                tail.store(position.wrapping_add(1), Relaxed);
                return if self.trigger().fire(solicited, producer) { Pushed::Notify } else { Pushed::Quietly };
            } else {
                continue;
            }
            // A producer that was stopped may have set the tail far back.
            if position.wrapping_sub(tail.load(Relaxed)) > 8 {
                position = position.max((self.control.released.load(Acquire) as i64).max(0) as u64);
            }
        }
        Pushed::Overrun
    }

    /// Whether and how the queue is armed.
    #[inline]
    pub fn trigger(&self) -> &Trigger {
        &self.control.trigger
    }

    /// The entry at `position`, once it is published.
    #[inline]
    pub fn at(&self, position: u64) -> Option<Entry> {
        let (cell, mark) = self.cell(position);
        let seen = cell.load(SeqCst);
        ((seen >> Entry::BITS) as u16 == mark).then_some(Entry(seen & ((1 << Entry::BITS) - 1)))
    }

    /// Says how many entries the program has polled. After a resize that starts below zero.
    #[inline]
    pub fn release(&self, count: u64) {
        self.control.released.store(count, Release);
        if (count as i64) < 0 {
            self.control.producers.released_before.store(count, Release);
        }
    }

    /// What [`Self::release`] last said.
    pub fn polled(&self) -> u64 {
        self.control.released.load(Acquire)
    }

    /// Asks the next thread that finds the queue empty to say so. Supervisor only.
    pub fn ask_poller(&self) {
        self.control.asked.store(1, Relaxed);
    }

    /// Whether that was asked, once for each asking.
    #[inline]
    pub fn take_question(&self) -> bool {
        self.control.asked.load(Relaxed) != 0 && self.control.asked.swap(0, Relaxed) != 0
    }

    /// About how many entries the program has yet to poll.
    pub fn outstanding(&self) -> u64 {
        (self.control.producers.tail.load(SeqCst).wrapping_sub(self.control.released.load(SeqCst)) as i64).max(0) as u64
    }

    /// Whether the entry was published in the last lap.
    pub fn holds(&self, entry: Entry) -> bool {
        let first = (self.control.released.load(SeqCst) as i64).max(0) as u64;
        (first..).take(self.cells.len()).any(|position| self.at(position) == Some(entry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(capacity: u32) -> CompletionRing {
        let spec = CqSpec { handle: CqId(1), offset: 0, capacity, timestamps: false };
        CompletionRing::open(&Arena::create().unwrap(), spec).unwrap()
    }

    #[test]
    fn a_full_ring_overruns_and_keeps_its_entries() {
        let ring = ring(4);
        let pushed: Vec<_> =
            (0..5).map(|slot| ring.push(Entry::new(Tag(1), slot, 0), false, ContextId::KERNEL)).collect();
        assert_eq!(pushed[3..], [Pushed::Quietly, Pushed::Overrun]);
        assert_eq!(
            (0..5).map(|at| ring.at(at).map(Entry::slot)).collect::<Vec<_>>(),
            [Some(0), Some(1), Some(2), Some(3), None]
        );
    }

    #[test]
    fn a_tail_left_far_behind_is_caught_up() {
        let ring = ring(4);
        for position in 0..1001 {
            ring.push(Entry::new(Tag(1), 0, 0), false, ContextId::KERNEL);
            ring.release(position + 1);
        }
        ring.control.producers.tail.store(2, Relaxed);
        assert_eq!(ring.push(Entry::new(Tag(7), 0, 0), false, ContextId::KERNEL), Pushed::Quietly);
        assert_eq!(ring.at(1001).map(Entry::tag), Some(Tag(7)));
    }
}
