//! A few ranges that cover all pinned memory. Any thread can ask without a lock, so `free` stays fast.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use crate::shm::Span;

const MOST_RANGES: usize = 64;

/// Sorted ranges that don't overlap. One thread at a time changes them.
pub struct Summary {
    /// Odd while the ranges are being replaced.
    version: AtomicU64,
    count: AtomicUsize,
    /// Each range's start and end.
    ranges: [[AtomicU64; 2]; MOST_RANGES],
}

impl Summary {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        let ranges = [const { [AtomicU64::new(0), AtomicU64::new(0)] }; MOST_RANGES];
        Self { version: AtomicU64::new(0), count: AtomicUsize::new(0), ranges }
    }

    #[inline]
    fn used(&self) -> &[[AtomicU64; 2]] {
        &self.ranges[..self.count.load(Relaxed).min(MOST_RANGES)]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    /// False only if no byte of `span` is pinned.
    #[inline]
    pub fn may_overlap(&self, span: Span) -> bool {
        let version = self.version.load(Acquire);
        let used = self.used();
        let next = used.get(used.partition_point(|[_, end]| end.load(Relaxed) <= span.address));
        let overlaps = next.is_some_and(|[start, _]| start.load(Relaxed) < span.end());
        fence(Acquire);
        overlaps || version % 2 == 1 || self.version.load(Relaxed) != version
    }

    /// Covers `span` too.
    pub(super) fn widen(&self, span: Span) {
        let read = |[start, end]: &[AtomicU64; 2]| Span::between(start.load(Relaxed), end.load(Relaxed));
        self.replace(&Span::union(self.used().iter().map(read).chain([span]).collect()));
    }

    /// Covers `spans`, which are sorted and apart. If they are too many, the smallest gaps are covered too.
    pub(super) fn replace(&self, spans: &[Span]) {
        let mut starts: Vec<usize> = (1..spans.len()).collect();
        if starts.len() >= MOST_RANGES {
            let gap_before = |index: &usize| spans[*index].address - spans[index - 1].end();
            starts.select_nth_unstable_by_key(MOST_RANGES - 1, |index| std::cmp::Reverse(gap_before(index)));
            starts.truncate(MOST_RANGES - 1);
            starts.sort_unstable();
        }
        let bounds: Vec<usize> =
            if spans.is_empty() { Vec::new() } else { [&[0][..], &starts, &[spans.len()]].concat() };
        // A forked child may inherit an odd version.
        let changing = self.version.load(Relaxed) | 1;
        self.version.store(changing, Relaxed);
        fence(Release);
        for ([start, end], group) in self.ranges.iter().zip(bounds.windows(2)) {
            start.store(spans[group[0]].address, Relaxed);
            end.store(spans[group[1] - 1].end(), Relaxed);
        }
        self.count.store(bounds.len().saturating_sub(1), Relaxed);
        self.version.store(changing + 1, Release);
    }
}
