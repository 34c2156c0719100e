//! A receive queue, shared or not.
//!
//! The owner fills a free slot and lists it in a ring. Whoever executes a send claims the slot at the head, fills the
//! buffers, writes the outcome beside it and publishes a completion. The slot is free again once that is polled.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use serde::{Deserialize, Serialize};

use super::atomic::{AtomicU32, AtomicU64};
use super::mapping::{
    Hint, Ref, Shared, Slice, load_bytes, load_sge, pack, prefetch_for_write, store_bytes, store_list, unpack,
};
use super::{Arena, ContextId, Span};
use crate::address::{Lid, Qpn};
use crate::verbs::{Completion, Sge, WcFlags, WcOpcode, WcStatus};

/// A message of up to this size rides in its completion, and `poll_cq` scatters it.
pub const SCATTER_MAX: usize = 64;

/// The low half of a slot's state while it waits; after that it is the claimer's [`ContextId`].
const POSTED: u32 = 1;
/// A slot's words before its scatter list: state, `wr_id`, the list's length.
const SLOT_HEAD: usize = 3;
/// In place of a status: the claimer gave up, and the owner must post the receive again.
const RETURNED: u8 = 0xff;
const CELLS_PER_LINE: usize = size_of::<Line>() / 8;

#[repr(C, align(128))]
struct Line(AtomicU32);

#[repr(C)]
struct Control {
    head: Line,
    /// The SRQ's armed limit, or 0.
    limit: AtomicU32,
    /// Set while the kernel holds a send that waits for a receive.
    wanted: AtomicU32,
}

#[repr(C, align(128))]
struct Report {
    /// The position that this is about, plus one; then status, opcode, flags and SL. Written last.
    summary: AtomicU64,
    length_and_immediate: AtomicU64,
    qpns: AtomicU64,
    /// SLID, path bits, and the offset and length of the payload, and its parcel plus one.
    details: AtomicU64,
    timestamp: AtomicU64,
    payload: [AtomicU64; SCATTER_MAX / 8],
}

// SAFETY: atomics alone.
unsafe impl Shared for Control {}
// SAFETY: atomics alone.
unsafe impl Shared for Report {}

/// Where a receive queue is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RqSpec {
    pub offset: u64,
    pub capacity: u32,
    pub max_sge: u32,
    /// An SRQ's receives may complete out of order, so one claim does not wait for another.
    pub shared: bool,
}

impl RqSpec {
    /// One more than can be posted, so that a slot can rest while its cache line comes back from its claimer.
    #[inline]
    pub fn slots(self) -> u32 {
        self.capacity + 1
    }

    /// With room to spare, or refilling a full queue would take the cache line of its head from the sender.
    fn ring_length(self) -> usize {
        (self.capacity as usize + CELLS_PER_LINE).next_power_of_two()
    }

    fn stride(self) -> usize {
        (SLOT_HEAD + 2 * self.max_sge as usize).next_multiple_of(8)
    }

    /// The offsets of the ring, the slots, the reports and the end.
    fn layout(self) -> [u64; 4] {
        let ring = size_of::<Control>();
        let slots = (ring + self.ring_length() * 8).next_multiple_of(128);
        let reports = (slots + self.slots() as usize * self.stride() * 8).next_multiple_of(128);
        [ring, slots, reports, reports + self.slots() as usize * size_of::<Report>()].map(|offset| offset as u64)
    }

    /// The bytes that the queue takes.
    pub fn size(self) -> u64 {
        self.layout()[3]
    }
}

/// One posting of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub position: u32,
    pub slot: u32,
}

/// What is at the head of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Empty,
    Ready(Claim),
    /// Another sender is filling it.
    Busy(Claim),
}

/// What `poll_cq` copies to `offset` in a receive's first buffer.
#[derive(Clone, Copy, Default)]
pub struct Cargo<'a> {
    pub offset: u8,
    /// Up to [`SCATTER_MAX`].
    pub bytes: &'a [u8],
    /// In place of `bytes`: the parcel that holds the rest of the completion's `byte_len`.
    pub parcel: Option<u8>,
}

/// How a receive ended.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// With a payload for `offset..offset + length` of the first buffer, or with a parcel.
    Completed { completion: Completion, offset: u8, length: u8, parcel: Option<u8> },
    /// It must be posted again.
    Returned,
}

/// A view of a receive queue.
#[derive(Clone)]
pub struct ReceiveQueue {
    pub spec: RqSpec,
    stride: usize,
    control: Ref<Control>,
    ring: Slice<AtomicU64>,
    slots: Slice<AtomicU64>,
    reports: Slice<Report>,
}

impl ReceiveQueue {
    pub fn open(arena: &Arena, spec: RqSpec) -> Option<Self> {
        let [ring, slots, reports, _] = spec.layout().map(|offset| spec.offset + offset);
        Some(Self {
            spec,
            stride: spec.stride(),
            control: arena.one(spec.offset)?,
            ring: arena.slice(ring, spec.ring_length())?,
            slots: arena.slice(slots, spec.slots() as usize * spec.stride())?,
            reports: arena.slice(reports, spec.slots() as usize)?,
        })
    }

    /// A slot's words. Claims come from [`Self::listed`] or the owner's own records, so they are in range.
    #[inline(always)]
    fn words(&self, claim: Claim) -> &[AtomicU64] {
        &self.slots[claim.slot as usize * self.stride..][..self.stride]
    }

    #[inline]
    fn cell(&self, position: u32) -> &AtomicU64 {
        &self.ring[position as usize & (self.ring.len() - 1)]
    }

    /// The receive that was posted at `position`, if it has been.
    #[inline(always)]
    fn listed(&self, position: u32) -> Option<Claim> {
        let (mark, slot) = unpack(self.cell(position).load(SeqCst));
        (mark == position.wrapping_add(1) && slot < self.spec.slots()).then_some(Claim { position, slot })
    }

    /// Posts a receive. Owner only.
    #[inline(always)]
    pub fn post(&self, claim: Claim, wr_id: u64, list: &[Sge]) {
        let words = self.words(claim);
        words[1].store(wr_id, Relaxed);
        words[2].store(list.len() as u64, Relaxed);
        store_list(&words[SLOT_HEAD..], list);
        words[0].store(pack(claim.position, POSTED), Release);
        self.cell(claim.position).store(pack(claim.position.wrapping_add(1), claim.slot), Release);
    }

    #[inline]
    pub fn wr_id(&self, claim: Claim) -> u64 {
        self.words(claim)[1].load(Relaxed)
    }

    /// A receive's scatter list. It is stable if the claim succeeds afterwards.
    #[inline]
    pub fn list(&self, claim: Claim) -> impl Iterator<Item = Sge> {
        let words = self.words(claim);
        let count = words[2].load(Relaxed).min(self.spec.max_sge.into());
        words[SLOT_HEAD..].as_chunks().0.iter().take(count as usize).map(load_sge)
    }

    /// The first entry of [`Self::list`].
    #[inline(always)]
    pub fn first_entry(&self, claim: Claim) -> Option<Sge> {
        let words = self.words(claim);
        words[SLOT_HEAD..].first_chunk().filter(|_| words[2].load(Relaxed) != 0).map(load_sge)
    }

    /// Looks at the head.
    #[inline(always)]
    pub fn next(&self) -> Next {
        for _ in 0..64 {
            let head = self.control.head.0.load(Acquire);
            let Some(claim) = self.listed(head) else {
                // The cell is also reused once its receive is polled; the head has moved on by then, or must.
                let (mark, _) = unpack(self.cell(head).load(Acquire));
                if (mark.wrapping_sub(head) as i32) > 1 {
                    self.pass(head);
                } else if self.control.head.0.load(Acquire) == head {
                    return Next::Empty;
                }
                continue;
            };
            match unpack(self.words(claim)[0].load(Acquire)) {
                (position, POSTED) if position == head => return Next::Ready(claim),
                (position, _) if position == head && !self.spec.shared => return Next::Busy(claim),
                _ => self.pass(head),
            }
        }
        Next::Busy(Claim { position: self.control.head.0.load(Relaxed), slot: 0 })
    }

    /// Takes the receive, unless another sender just has.
    #[inline(always)]
    pub fn claim(&self, claim: Claim, claimer: ContextId) -> bool {
        prefetch_for_write(&self.reports[claim.slot as usize]);
        let (posted, claimed) = (pack(claim.position, POSTED), pack(claim.position, claimer.0));
        self.words(claim)[0].compare_exchange(posted, claimed, SeqCst, Relaxed).is_ok()
    }

    /// Prepares for posting a slot again, which its claimer wrote last.
    #[inline]
    pub fn prefetch_slot(&self, claim: Claim) {
        prefetch_for_write(&self.words(claim)[0]);
    }

    /// Where the outcome of the receive after `claim` will be, if that is posted.
    #[inline]
    pub fn next_outcome(&self, claim: Claim) -> Hint {
        self.listed(claim.position.wrapping_add(1))
            .map_or(Hint::NONE, |next| Hint::of(&self.reports[next.slot as usize]))
    }

    /// Moves the head past `position`, if it is there.
    #[inline]
    pub fn pass(&self, position: u32) {
        let next = position.wrapping_add(1);
        let _ = self.control.head.0.compare_exchange(position, next, Release, Relaxed);
        if let Some(claim) = self.listed(next) {
            self.prefetch_slot(claim);
        }
    }

    /// Writes a claimed receive's outcome.
    #[inline(always)]
    pub fn finish(&self, claim: Claim, completion: &Completion, Cargo { offset, bytes: payload, parcel }: Cargo<'_>) {
        let report = &self.reports[claim.slot as usize];
        store_bytes(&report.payload, payload);
        report.length_and_immediate.store(pack(completion.byte_len, completion.immediate), Relaxed);
        report.qpns.store(pack(completion.qpn.0, completion.source_qpn.0), Relaxed);
        let small =
            u32::from_le_bytes([completion.dlid_path_bits, offset, payload.len() as u8, parcel.map_or(0, |it| it + 1)]);
        report.details.store(pack(completion.slid.0.into(), small), Relaxed);
        report.timestamp.store(completion.timestamp, Relaxed);
        let codes = [completion.status as u8, completion.opcode as u8, completion.flags.bits(), completion.sl];
        report.summary.store(pack(claim.position.wrapping_add(1), u32::from_le_bytes(codes)), Release);
    }

    /// Gives a claimed receive up. If that is true, a completion must be published for the owner to post it again.
    pub fn abandon(&self, claim: Claim) -> bool {
        if !self.spec.shared && self.control.head.0.load(SeqCst) == claim.position {
            self.words(claim)[0].store(pack(claim.position, POSTED), SeqCst);
            return false;
        }
        let summary = pack(claim.position.wrapping_add(1), RETURNED.into());
        self.reports[claim.slot as usize].summary.store(summary, Release);
        true
    }

    /// Whether `claimer` holds, or last held, this receive.
    pub fn is_claimed_by(&self, claim: Claim, claimer: ContextId) -> bool {
        claim.slot < self.spec.slots() && self.words(claim)[0].load(SeqCst) == pack(claim.position, claimer.0)
    }

    /// How a receive ended, once it has.
    #[inline(always)]
    pub fn outcome(&self, claim: Claim) -> Option<Outcome> {
        let report = &self.reports[claim.slot as usize];
        let (mark, codes) = unpack(report.summary.load(Acquire));
        let [status, opcode, flags, sl] = codes.to_le_bytes();
        if mark != claim.position.wrapping_add(1) {
            return None;
        } else if status == RETURNED {
            return Some(Outcome::Returned);
        }
        let (byte_len, immediate) = unpack(report.length_and_immediate.load(Relaxed));
        let (qpn, source_qpn) = unpack(report.qpns.load(Relaxed));
        let (slid, small) = unpack(report.details.load(Relaxed));
        let [dlid_path_bits, offset, length, parcel] = small.to_le_bytes();
        let completion = Completion {
            wr_id: 0,
            status: WcStatus::from_code(status.into()).unwrap_or(WcStatus::General),
            opcode: if opcode == WcOpcode::RecvWriteWithImm as u8 {
                WcOpcode::RecvWriteWithImm
            } else {
                WcOpcode::Recv
            },
            flags: WcFlags::from_bits_truncate(flags),
            byte_len,
            immediate,
            qpn: Qpn(qpn),
            source_qpn: Qpn(source_qpn),
            slid: Lid(slid as u16),
            sl,
            dlid_path_bits,
            timestamp: report.timestamp.load(Relaxed),
            stranger: None,
            vendor_err: 0,
        };
        Some(Outcome::Completed {
            completion,
            offset,
            length: length.min(SCATTER_MAX as u8),
            parcel: parcel.checked_sub(1),
        })
    }

    /// The first `length` bytes of the payload that rode in a completion.
    #[inline]
    pub fn payload(&self, claim: Claim, length: u8) -> [u8; SCATTER_MAX] {
        let mut bytes = [0; SCATTER_MAX];
        load_bytes(&self.reports[claim.slot as usize].payload[..usize::from(length).div_ceil(8)], &mut bytes);
        bytes
    }

    /// Copies the first `length` bytes of the payload that rode in a completion to `offset` in `buffer`.
    ///
    /// # Safety
    /// The buffer is the caller's to overwrite.
    #[inline]
    pub unsafe fn scatter(&self, claim: Claim, length: u8, buffer: Span, offset: u8) {
        let words = &self.reports[claim.slot as usize].payload;
        let (whole, rest) = (usize::from(length / 8), usize::from(length % 8));
        let at = |index: usize| u64::from(offset) + 8 * index as u64;
        // SAFETY: the caller's promise.
        unsafe {
            for (index, word) in words[..whole].iter().enumerate() {
                buffer.store(at(index), &word.load(Relaxed).to_le_bytes());
            }
            if rest != 0 {
                buffer.store(at(whole), &words[whole].load(Relaxed).to_le_bytes()[..rest]);
            }
        }
    }

    /// The receives that wait, oldest first.
    pub fn waiting(&self) -> impl Iterator<Item = Claim> {
        let head = self.control.head.0.load(Acquire);
        (0..self.spec.capacity).map_while(move |step| self.listed(head.wrapping_add(step)))
    }

    /// Disarms the limit if taking `claim` left fewer receives than that.
    #[inline]
    pub fn reached_limit(&self, claim: Claim) -> bool {
        let limit = self.control.limit.load(Relaxed);
        limit != 0
            && self.listed(claim.position.wrapping_add(limit)).is_none()
            && self.control.limit.swap(0, SeqCst) != 0
    }

    pub fn limit(&self) -> u32 {
        self.control.limit.load(SeqCst)
    }

    pub fn set_limit(&self, limit: u32) {
        self.control.limit.store(limit, SeqCst);
    }

    /// Asks the owner to ring after its next post. Kernel only.
    pub fn want(&self) {
        self.control.wanted.store(1, SeqCst);
    }

    /// Whether the kernel asked to hear of a post, once for each asking.
    #[inline]
    pub fn take_want(&self) -> bool {
        self.control.wanted.load(SeqCst) != 0 && self.control.wanted.swap(0, SeqCst) != 0
    }
}
