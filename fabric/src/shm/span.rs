//! Ranges of addresses.

use serde::{Deserialize, Serialize};

/// A range of addresses, laid out as `iovec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Span {
    pub address: u64,
    pub length: u64,
}

const _: () = assert!(size_of::<Span>() == size_of::<libc::iovec>(), "fakeverbs needs a 64-bit target");

impl Span {
    /// The addresses from `start` up to `end`. None if `end` is not the later.
    #[inline]
    pub fn between(start: u64, end: u64) -> Self {
        Self { address: start, length: end.saturating_sub(start) }
    }

    /// The address after the last.
    #[inline]
    pub fn end(self) -> u64 {
        self.address.saturating_add(self.length)
    }

    /// The addresses that both have, if there are any.
    #[inline]
    pub fn overlap(self, other: Self) -> Option<Self> {
        Some(Self::between(self.address.max(other.address), self.end().min(other.end()))).filter(|it| it.length != 0)
    }

    /// The fewest spans that cover `spans`, in the order of their addresses.
    pub fn union(mut spans: Vec<Self>) -> Vec<Self> {
        spans.sort_unstable_by_key(|span| span.address);
        spans.dedup_by(|next, last| {
            let joins = next.address <= last.end();
            if joins {
                *last = Self::between(last.address, last.end().max(next.end()));
            }
            joins
        });
        spans
    }

    /// The span of a buffer in this process.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, length: bytes.len() as u64 }
    }

    /// The span of a buffer in this process that a copy will fill.
    #[inline]
    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, length: bytes.len() as u64 }
    }

    /// The parts of `spans` that hold bytes `skip..skip + take` of their concatenation.
    #[inline]
    pub fn window(spans: &[Self], mut skip: u64, mut take: u64) -> impl Iterator<Item = Self> {
        spans.iter().filter_map(move |span| {
            let skipped = skip.min(span.length);
            let length = (span.length - skipped).min(take);
            (skip, take) = (skip - skipped, take - length);
            (length != 0).then_some(Self { address: span.address.wrapping_add(skipped), length })
        })
    }

    /// Copies the span's bytes from this process into `bytes`, as far as they fit, and gives their count.
    ///
    /// # Safety
    /// The span is readable.
    #[inline]
    pub unsafe fn load(self, bytes: &mut [u8]) -> usize {
        let length = bytes.len().min(self.length as usize);
        // SAFETY: the caller's promise, and `length` fits both.
        unsafe { std::ptr::copy_nonoverlapping(self.address as *const u8, bytes.as_mut_ptr(), length) };
        length
    }

    /// Copies `bytes` to `offset` in this process's span, if they fit.
    ///
    /// # Safety
    /// The span is the caller's to overwrite.
    #[inline]
    pub unsafe fn store(self, offset: u64, bytes: &[u8]) {
        if offset + bytes.len() as u64 <= self.length {
            // SAFETY: the caller's promise, and the range is inside the span.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), (self.address + offset) as *mut u8, bytes.len()) };
        }
    }

    #[inline]
    pub fn total(spans: &[Self]) -> u64 {
        spans.iter().map(|span| span.length).sum()
    }
}

impl crate::verbs::Sge {
    #[inline]
    pub fn span(self) -> Span {
        Span { address: self.address, length: self.length.into() }
    }
}
