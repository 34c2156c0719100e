//! Room for a copy of the parts of a region that were freed, in case the heap gives their pages back later.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fabric::shm::Mapping;

use super::{parking, round_up};

static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Holds the bytes at their offsets in the region.
pub struct Keepsake(Mapping);

impl Keepsake {
    pub fn new(length: u64) -> Option<Self> {
        let mapping = parking::reserve(round_up(length))?;
        COUNT.fetch_add(1, Relaxed);
        Some(Self(mapping))
    }

    /// How many the process has.
    pub fn count() -> usize {
        COUNT.load(Relaxed)
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }
}

impl Drop for Keepsake {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}
