//! The start of a context's arena, and the words by which the kernel keeps posting threads out of dying objects.
//!
//! A thread announces in a [`Hazard`] of its own context what it is about to touch, and then checks that object's
//! [`Gate`] or key. The kernel changes the gate or key, and then waits for the hazards that name it. One of the two
//! always sees the other, and neither ever blocks.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::atomic::{AtomicU32, AtomicU64};
use super::mapping::{Shared, pack, unpack};
use super::{Claim, keys};
use crate::address::Key;
use crate::ids::ContextId;
use crate::verbs::QpState;

/// The threads of one context that can execute requests at once; the kernel serves any more.
const HAZARDS: usize = 32;

/// The first block of every arena.
#[repr(C)]
pub struct Header {
    ended: AtomicU32,
    /// The owner's last announcement of a move of pages that no copy is in the way of.
    held: AtomicU64,
    pub(super) key_chunks: [AtomicU64; keys::CHUNKS],
    hazards: [Hazard; HAZARDS],
}

// SAFETY: atomics alone.
unsafe impl Shared for Header {}

impl Header {
    /// Whether the context was closed, or its device removed.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Relaxed) != 0
    }

    pub fn end(&self) {
        self.ended.store(1, SeqCst);
    }

    pub fn has_held(&self, ticket: u64) -> bool {
        self.held.load(SeqCst) >= ticket
    }

    pub fn note_held(&self, ticket: u64) {
        self.held.fetch_max(ticket, SeqCst);
    }

    pub fn hazards(&self) -> &[Hazard] {
        &self.hazards
    }

    /// Announces work on the QP or SRQ `object` of context `peer`. `hint` spreads the threads over the hazards.
    #[inline]
    pub fn enter(&self, hint: u32, peer: ContextId, object: u32) -> Option<Entered<'_>> {
        let target = Presence::BUSY | Presence::target(peer, object);
        let free = (0..HAZARDS).map(|step| &self.hazards[(hint as usize + step) % HAZARDS]).find(|hazard| {
            let idle = hazard.word.load(Relaxed);
            idle & Presence::BUSY == 0
                && hazard.word.compare_exchange(idle, idle & Presence::TURN | target, SeqCst, Relaxed).is_ok()
        });
        free.map(Entered)
    }
}

/// A hazard that is left when this is dropped, also by a panic.
pub struct Entered<'a>(&'a Hazard);

impl std::ops::Deref for Entered<'_> {
    type Target = Hazard;

    #[inline]
    fn deref(&self) -> &Hazard {
        self.0
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.leave();
    }
}

/// What one thread is doing in another context.
#[repr(C, align(128))]
pub struct Hazard {
    word: AtomicU64,
    /// The one key in use; 0 for any.
    key: AtomicU64,
    claim: AtomicU64,
}

/// One reading of a busy [`Hazard`]. It differs from the next use of the same hazard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Presence(u64);

impl Presence {
    const BUSY: u64 = 1 << 48;
    const TURN: u64 = u64::MAX << 49;
    const FIELD: u32 = 0xff_ffff;

    #[inline]
    fn target(peer: ContextId, object: u32) -> u64 {
        u64::from(peer.0 & Self::FIELD) << 24 | u64::from(object & Self::FIELD)
    }

    pub fn is_in(self, context: ContextId) -> bool {
        (self.0 >> 24) as u32 & Self::FIELD == context.0 & Self::FIELD
    }

    /// The number of the QP or SRQ.
    pub fn object(self) -> u32 {
        self.0 as u32 & Self::FIELD
    }
}

impl Hazard {
    #[inline]
    pub fn leave(&self) {
        self.key.store(0, Relaxed);
        let turn = self.word.load(Relaxed) & Presence::TURN;
        self.word.store(turn.wrapping_add(1 << 49), Release);
    }

    /// Says that no key but this one is in use, so that a long copy holds up no other deregistration.
    #[inline]
    pub fn narrow(&self, key: Key) {
        self.key.store(key.0.into(), Relaxed);
    }

    /// Notes the receive that is about to be claimed, for the kernel to recover if this process dies.
    #[inline]
    pub fn note(&self, claim: Claim) {
        self.claim.store(pack(claim.position, claim.slot), Relaxed);
    }

    pub fn presence(&self) -> Option<Presence> {
        Some(self.word.load(SeqCst)).filter(|word| word & Presence::BUSY != 0).map(Presence)
    }

    pub fn may_use(&self, key: Key) -> bool {
        [0, key.0.into()].contains(&self.key.load(SeqCst))
    }

    pub fn noted(&self) -> Claim {
        let (position, slot) = unpack(self.claim.load(SeqCst));
        Claim { position, slot }
    }
}

/// The kernel's word on a QP or SRQ. A route through it holds while its stamp stays the same.
#[repr(C, align(128))]
pub struct Gate {
    stamp: AtomicU64,
    state: AtomicU32,
}

// SAFETY: atomics alone.
unsafe impl Shared for Gate {}

impl Gate {
    #[inline]
    pub fn stamp(&self) -> u64 {
        self.stamp.load(SeqCst)
    }

    #[inline]
    pub fn state(&self) -> QpState {
        QpState::from_code(self.state.load(SeqCst)).unwrap_or(QpState::Error)
    }

    /// Kernel only. A stamp is never used twice in a fabric, so a gate whose memory was reused matches no route.
    pub fn set(&self, stamp: u64, state: QpState) {
        self.state.store(state as u32, SeqCst);
        self.stamp.store(stamp, SeqCst);
    }
}
