//! What the whole fabric shares: the kernel's notices, the port counters and the locks of atomic operations.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use serde::{Deserialize, Serialize};

use super::ContextId;
use super::atomic::AtomicU64;
use super::mapping::{self, GRANULE, Mapping, Ref, Shared, Slice, pack, unpack};
use crate::verbs::{Opcode, Verb, VerbSet};

const LOCKS_PER_DEVICE: usize = 64;

/// Only the kernel maps this writable.
#[repr(C)]
struct Notices {
    epoch: AtomicU64,
    watched: AtomicU64,
    counted: AtomicU64,
}

/// Each direction has its own cache line, because a different process writes it.
#[repr(C, align(128))]
struct Counter {
    bytes: AtomicU64,
    packets: AtomicU64,
    /// Of the receiving direction alone.
    served: [AtomicU64; 3],
}

// SAFETY: atomics alone.
unsafe impl Shared for Notices {}
// SAFETY: atomics alone.
unsafe impl Shared for Counter {}

/// The traffic of one port since the fabric started. Bytes are payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub tx_bytes: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub rx_packets: u64,
    /// The writes, reads and atomics that the port was the target of.
    pub served: [u64; 3],
}

/// The size of a board.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BoardSpec {
    pub ports: u32,
    pub devices: u32,
}

impl BoardSpec {
    fn counters(self) -> usize {
        self.ports as usize * 2
    }

    fn locks(self) -> usize {
        self.devices as usize * LOCKS_PER_DEVICE
    }

    fn writable_size(self) -> u64 {
        ((self.counters() * size_of::<Counter>() + self.locks() * size_of::<AtomicU64>()) as u64 + 1)
            .next_multiple_of(GRANULE)
    }
}

/// One process's view of the board.
#[derive(Clone)]
pub struct Board {
    notices: Ref<Notices>,
    counters: Slice<Counter>,
    locks: Slice<AtomicU64>,
}

impl Board {
    /// A new board and its file, for the kernel.
    pub fn create(spec: BoardSpec) -> nix::Result<(Self, OwnedFd)> {
        let file = mapping::create_file(c"fakeverbs-board", GRANULE + spec.writable_size())?;
        Ok((Self::map(std::os::fd::AsFd::as_fd(&file), spec, true)?, file))
    }

    /// A client's view.
    pub fn open(file: BorrowedFd<'_>, spec: BoardSpec) -> nix::Result<Self> {
        Self::map(file, spec, false)
    }

    fn map(file: BorrowedFd<'_>, spec: BoardSpec, kernel: bool) -> nix::Result<Self> {
        let notices = Mapping::of_file(file, 0, GRANULE, kernel)?.one(0);
        let rest = Mapping::of_file(file, GRANULE, spec.writable_size(), true)?;
        let counters = rest.slice(0, spec.counters());
        let locks = rest.slice((spec.counters() * size_of::<Counter>()) as u64, spec.locks());
        let board = || Some(Self { notices: notices?, counters: counters?, locks: locks? });
        board().ok_or(nix::errno::Errno::ERANGE)
    }

    /// Changes whenever any route may have.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.notices.epoch.load(SeqCst)
    }

    /// Makes every route stale. Kernel only.
    pub fn advance_epoch(&self) {
        self.notices.epoch.fetch_add(1, SeqCst);
    }

    /// Whether the kernel wants to hear of each call of a data-path verb.
    #[inline]
    pub fn watches(&self, verb: Verb) -> bool {
        VerbSet(self.notices.watched.load(Relaxed)).contains(verb)
    }

    /// Whether a fault counts the calls of a watched verb.
    pub fn counts(&self, verb: Verb) -> bool {
        VerbSet(self.notices.counted.load(Relaxed)).contains(verb)
    }

    /// Sets the verbs to hear of, and those of them that faults count. Kernel only.
    pub fn watch(&self, verbs: VerbSet, counted: VerbSet) {
        self.notices.counted.store(counted.0, SeqCst);
        self.notices.watched.store(verbs.0, SeqCst);
    }

    /// Counts a message that left port `from`.
    #[inline]
    pub fn count_sent(&self, from: u32, bytes: u64, packets: u32) {
        self.count(from as usize * 2, bytes, packets);
    }

    /// Counts a message that reached port `to`.
    #[inline]
    pub fn count_received(&self, to: u32, bytes: u64, packets: u32) {
        self.count(to as usize * 2 + 1, bytes, packets);
    }

    /// Counts a request at its target, if it is one-sided.
    #[inline]
    pub fn count_served(&self, at: u32, opcode: Opcode) {
        let kind = match opcode {
            Opcode::Write | Opcode::WriteWithImm => 0,
            Opcode::Read => 1,
            _ if opcode.is_atomic() => 2,
            _ => return,
        };
        if let Some(counter) = self.counters.get(at as usize * 2 + 1) {
            counter.served[kind].fetch_add(1, Relaxed);
        }
    }

    #[inline]
    fn count(&self, index: usize, bytes: u64, packets: u32) {
        if let Some(counter) = self.counters.get(index) {
            counter.bytes.fetch_add(bytes, Relaxed);
            counter.packets.fetch_add(packets.into(), Relaxed);
        }
    }

    /// What a port has sent and received.
    pub fn traffic(&self, port: u32) -> Traffic {
        let read = |counter: &Counter| (counter.bytes.load(Relaxed), counter.packets.load(Relaxed));
        let [(tx_bytes, tx_packets), (rx_bytes, rx_packets)] =
            [0, 1].map(|side| read(&self.counters[port as usize * 2 + side]));
        let served = self.counters[port as usize * 2 + 1].served.each_ref().map(|count| count.load(Relaxed));
        Traffic { tx_bytes, rx_bytes, tx_packets, rx_packets, served }
    }

    /// The lock for an atomic operation through `device` on the word at `address`. It depends on the offset in the
    /// page alone, since processes that share a page may map it at different addresses.
    pub fn word_lock(&self, device: u32, address: u64) -> Option<WordLock<'_>> {
        let word = (address % 4096 / 8) as usize;
        self.locks
            .get(device as usize * LOCKS_PER_DEVICE + (word ^ (word / LOCKS_PER_DEVICE)) % LOCKS_PER_DEVICE)
            .map(WordLock)
    }

    /// Frees the locks of `device` whose holders are not `at_work`. Kernel only.
    pub fn free_stale_locks(&self, device: u32, mut at_work: impl FnMut(ContextId) -> bool) {
        for lock in self.locks.iter().skip(device as usize * LOCKS_PER_DEVICE).take(LOCKS_PER_DEVICE) {
            let seen = lock.load(SeqCst);
            let (turn, holder) = unpack(seen);
            if holder != 0 && !at_work(ContextId(holder)) {
                let _ = lock.compare_exchange(seen, pack(turn, 0), SeqCst, Relaxed);
            }
        }
    }
}

/// Makes a read, modify and write of remote memory atomic among the operations of one device.
///
/// Beside its holder it counts its turns, so that a holder who left and came back is not taken for a stale one.
pub struct WordLock<'a>(&'a AtomicU64);

/// A [`WordLock`] that is held until this is dropped.
pub struct HeldWord<'a>(&'a AtomicU64);

impl<'a> WordLock<'a> {
    pub fn try_lock(&self, holder: ContextId) -> Option<HeldWord<'a>> {
        let seen = self.0.load(Relaxed);
        let (turn, other) = unpack(seen);
        let take = || self.0.compare_exchange(seen, pack(turn.wrapping_add(1), holder.0), SeqCst, Relaxed).is_ok();
        (other == 0 && take()).then(|| HeldWord(self.0))
    }
}

impl Drop for HeldWord<'_> {
    fn drop(&mut self) {
        self.0.store(pack(unpack(self.0.load(Relaxed)).0, 0), Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_its_holder_takes_again_is_not_freed_as_stale() {
        let (board, _file) = Board::create(BoardSpec { ports: 1, devices: 1 }).unwrap();
        let lock = board.word_lock(0, 0).unwrap();
        let mut held = lock.try_lock(ContextId(3));
        board.free_stale_locks(0, |holder| {
            held = None;
            held = lock.try_lock(holder);
            false
        });
        assert!(held.is_some() && lock.try_lock(ContextId(4)).is_none());
    }
}
