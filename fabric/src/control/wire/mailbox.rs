//! Replies that need no descriptor at either end.
//!
//! A slot of shared memory is faster than a fresh socket, and on Linux most verbs work in a process that has no
//! descriptor left. A fabric has one mailbox, which a process maps when it first opens a device file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use crate::shm::atomic::{AtomicU32, AtomicU64};
use crate::shm::{Mapping, Ref, Shared, create_file, load_bytes, store_bytes};

const SLOTS: usize = 64;
const SLOT_WORDS: usize = 4094;

#[repr(C)]
struct Slot {
    /// The [`Claim::token`] of the caller that holds it, or 0.
    holder: AtomicU64,
    /// The reply's length, or 0 until it is there.
    length: AtomicU32,
    words: [AtomicU64; SLOT_WORDS],
}

#[repr(C)]
struct Layout {
    /// Whether requests should say where the program made them.
    wants_sites: AtomicU64,
    slots: [Slot; SLOTS],
}

// SAFETY: atomics alone.
unsafe impl Shared for Layout {}

/// One use of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    slot: u8,
    token: u64,
}

impl Claim {
    /// The slot's number. Each has one claim at a time.
    pub fn slot(self) -> u8 {
        self.slot
    }
}

/// A view of a fabric's mailbox.
pub struct Mailbox(Ref<Layout>);

impl Mailbox {
    /// A new mailbox, and the file through which processes map it.
    pub fn create(wants_sites: bool) -> nix::Result<(Self, OwnedFd)> {
        let file = create_file(c"fakeverbs-replies", size_of::<Layout>() as u64)?;
        let mailbox = Self::open(file.as_fd())?;
        mailbox.0.wants_sites.store(wants_sites.into(), Relaxed);
        Ok((mailbox, file))
    }

    pub(super) fn open(file: BorrowedFd<'_>) -> nix::Result<Self> {
        Mapping::of_file(file, 0, size_of::<Layout>() as u64, true)?.one(0).map(Self).ok_or(nix::Error::ERANGE)
    }

    pub(super) fn wants_sites(&self) -> bool {
        self.0.wants_sites.load(Relaxed) != 0
    }

    fn slot(&self, claim: Claim) -> &Slot {
        &self.0.slots[usize::from(claim.slot) % SLOTS]
    }

    /// Takes a free slot.
    pub(super) fn claim(&self) -> Option<Claim> {
        static CLAIMS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        let token = u64::from(std::process::id()) << 32 | u64::from(CLAIMS.fetch_add(1, Relaxed));
        let take = |slot: &Slot| slot.holder.compare_exchange(0, token, Acquire, Relaxed).is_ok();
        let claim = Claim { slot: self.0.slots.iter().position(take)? as u8, token };
        self.slot(claim).length.store(0, Relaxed);
        Some(claim)
    }

    /// Whether the claim still holds its slot.
    pub fn holds(&self, claim: Claim) -> bool {
        self.slot(claim).holder.load(Acquire) == claim.token
    }

    /// Frees the slot, if the claim still holds it. The supervisor does that for a caller that has died.
    pub fn release(&self, claim: Claim) {
        let _ = self.slot(claim).holder.compare_exchange(claim.token, 0, Release, Relaxed);
    }

    /// Leaves a reply, which is not empty, and wakes the caller. False if it doesn't fit.
    pub(super) fn deliver(&self, claim: Claim, reply: &[u8]) -> bool {
        let (slot, fits) = (self.slot(claim), reply.len() <= SLOT_WORDS * 8);
        if fits && self.holds(claim) {
            store_bytes(&slot.words, reply);
            slot.length.store(reply.len() as u32, Release);
            futex(&slot.length, libc::FUTEX_WAKE, 1, Duration::ZERO);
        }
        fits
    }

    /// The reply, if it comes in time.
    pub(super) fn collect(&self, claim: Claim, patience: Duration) -> Option<Vec<u8>> {
        let slot = self.slot(claim);
        futex(&slot.length, libc::FUTEX_WAIT, 0, patience);
        let length = (slot.length.load(Acquire) as usize).min(SLOT_WORDS * 8);
        let mut reply = vec![0; length.next_multiple_of(8)];
        load_bytes(&slot.words, &mut reply);
        (length != 0).then_some(reply)
    }
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32, timeout: Duration) {
    let timeout = TimeSpec::from(timeout);
    // SAFETY: waiting and waking only read the word and the time, and both are alive.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout.as_ref()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_reply_to_a_dead_caller_does_not_reach_the_next_holder_of_its_slot() {
        let (mailbox, _file) = Mailbox::create(false).unwrap();
        let dead = mailbox.claim().unwrap();
        mailbox.release(dead);
        let next = mailbox.claim().unwrap();
        assert_eq!(next.slot, dead.slot);
        mailbox.deliver(dead, b"too late");
        mailbox.release(dead);
        assert_eq!(mailbox.collect(next, Duration::ZERO), None);
        mailbox.deliver(next, b"for next");
        assert_eq!(mailbox.collect(next, Duration::ZERO).unwrap(), b"for next");
    }
}
