//! A context's pool of buffers for sends that are too long for a completion. `poll_cq` copies them out, as a receive's
//! own buffer means nothing until then. So neither side makes a system call.
//!
//! A sender takes a parcel in the name of the receive queue, and the queue's owner frees it. One that a killed sender
//! took is lost until that queue is reset or destroyed; with none free, a send is copied straight to its buffer.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomic::{AtomicU32, AtomicU64};
use super::mapping::Shared;
use super::{Header, Span};
use crate::ids::{Handle, QueueId};

/// The longest message that a parcel holds.
pub const PARCEL_SIZE: usize = 8192;
const PARCELS: usize = 32;

static IS_GUARDED: AtomicBool = AtomicBool::new(false);

/// Notes that this process may have taken its own rights to registered memory away. A card would not notice, so from
/// now on parcels are not filled, and are emptied through the kernel.
pub fn note_guarded_memory() {
    IS_GUARDED.store(true, Relaxed);
}

#[inline]
pub fn has_guarded_memory() -> bool {
    IS_GUARDED.load(Relaxed)
}

#[repr(C, align(128))]
struct Contents([AtomicU64; PARCEL_SIZE / 8]);

#[repr(C)]
pub struct Parcels {
    /// The handle of each parcel's queue plus one, or 0 if it is free.
    holders: [AtomicU32; PARCELS],
    contents: [Contents; PARCELS],
}

// SAFETY: atomics alone.
unsafe impl Shared for Parcels {}

#[inline]
fn name(queue: QueueId) -> u32 {
    Handle::from(queue).0.wrapping_add(1)
}

impl Parcels {
    /// Where the pool is in every arena, and where it ends.
    pub const OFFSET: u64 = size_of::<Header>().next_multiple_of(4096) as u64;
    pub const END: u64 = Self::OFFSET + size_of::<Self>() as u64;

    /// Takes the first free one, so that few pages are ever touched.
    #[inline]
    pub fn take(&self, queue: QueueId) -> Option<u8> {
        let take = |holder: &AtomicU32| {
            holder.load(Relaxed) == 0 && holder.compare_exchange(0, name(queue), Acquire, Relaxed).is_ok()
        };
        self.holders.iter().position(take).map(|parcel| parcel as u8)
    }

    /// The first `length` bytes of a parcel, in this process.
    #[inline]
    pub fn span(&self, parcel: u8, length: u64) -> Span {
        let address = self.contents[usize::from(parcel) % PARCELS].0.as_ptr() as u64;
        Span { address, length: length.min(PARCEL_SIZE as u64) }
    }

    #[inline]
    pub fn free(&self, parcel: u8) {
        self.holders[usize::from(parcel) % PARCELS].store(0, Release);
    }

    /// Frees those of a queue that no sender is in any more.
    pub fn free_all(&self, queue: QueueId) {
        self.holders.iter().for_each(|holder| _ = holder.compare_exchange(name(queue), 0, Release, Relaxed));
    }
}
