//! A send queue: the owner appends requests, and either the owner or the kernel executes them, in order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use serde::{Deserialize, Serialize};

use super::Arena;
use super::atomic::{AtomicU32, AtomicU64};
use super::mapping::{Ref, Shared, Slice, load_bytes, load_sge, pack, store_bytes, store_list, unpack};
use crate::address::{Key, Psn, Qpn};
use crate::verbs::{Completion, Destination, Opcode, PathId, SendFlags, Sge, WcStatus, Work};

// The words of a slot.
const WR_ID: usize = 0;
const CODES: usize = 1;
const REMOTE_ADDRESS: usize = 2;
const KEYS: usize = 3;
const OPERANDS: usize = 4;
const DESTINATION: usize = 6;
const RESULT: usize = 7;
const TIMESTAMP: usize = 8;
const BODY: usize = 9;

#[repr(C, align(128))]
struct Control {
    holder: AtomicU32,
    /// Set while the kernel knows that it has work here.
    scheduled: AtomicU32,
    posted: AtomicU32,
    executed: AtomicU32,
    psn: AtomicU32,
    retired: AtomicU32,
}

// SAFETY: atomics alone.
unsafe impl Shared for Control {}

/// Who executes a queue's requests. Neither ever waits for the other.
#[derive(Clone, Copy, Debug)]
pub enum Holder {
    Owner = 1,
    Kernel = 2,
}

/// Where a send queue is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SqSpec {
    pub offset: u64,
    pub capacity: u32,
    pub max_sge: u32,
    pub max_inline: u32,
}

impl SqSpec {
    fn ring_length(self) -> usize {
        (self.capacity as usize).next_power_of_two()
    }

    fn stride(self) -> usize {
        (BODY + (2 * self.max_sge as usize).max((self.max_inline as usize).div_ceil(8))).next_multiple_of(8)
    }

    /// The bytes that the queue takes.
    pub fn size(self) -> u64 {
        (size_of::<Control>() + self.ring_length() * self.stride() * 8).next_multiple_of(128) as u64
    }
}

/// A request in its slot.
#[derive(Clone, Copy)]
pub struct Posted<'a> {
    pub work: Work,
    pub position: u32,
    /// The entries in the list, or the bytes of inline data.
    count: usize,
    words: &'a [AtomicU64],
}

impl Posted<'_> {
    /// The gather list; empty for inline data.
    #[inline]
    pub fn list(&self) -> impl Iterator<Item = Sge> {
        let count = if self.work.flags.contains(SendFlags::INLINE) { 0 } else { self.count };
        self.words[BODY..].as_chunks().0.iter().take(count).map(load_sge)
    }

    /// The gather list's entry, if it has just one.
    #[inline(always)]
    pub fn only_entry(&self) -> Option<Sge> {
        self.words[BODY..].first_chunk().filter(|_| self.count == 1).map(load_sge)
    }

    /// Copies the inline data out, as far as it fits, and gives its length.
    #[inline]
    pub fn read_inline<const SIZE: usize>(&self, buffer: &mut [u8; SIZE]) -> usize {
        let length = self.count.min(SIZE);
        load_bytes(&self.words[BODY..], &mut buffer[..length.next_multiple_of(8)]);
        length
    }

    /// The bytes that the request moves.
    pub fn length(&self) -> u64 {
        if self.work.flags.contains(SendFlags::INLINE) {
            self.count as u64
        } else {
            self.list().map(|sge| u64::from(sge.length)).sum()
        }
    }
}

pub struct HeldQueue<'a>(&'a SendQueue);

impl Drop for HeldQueue<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.let_go();
    }
}

/// A view of a send queue.
#[derive(Clone)]
pub struct SendQueue {
    pub spec: SqSpec,
    stride: usize,
    mask: u32,
    control: Ref<Control>,
    slots: Slice<AtomicU64>,
}

impl SendQueue {
    pub fn open(arena: &Arena, spec: SqSpec) -> Option<Self> {
        let slots = arena.slice(spec.offset + size_of::<Control>() as u64, spec.ring_length() * spec.stride())?;
        let mask = spec.ring_length() as u32 - 1;
        Some(Self { spec, stride: spec.stride(), mask, control: arena.one(spec.offset)?, slots })
    }

    #[inline]
    pub fn slot(&self, position: u32) -> u32 {
        position & self.mask
    }

    /// The first position from `from` on that uses `slot`.
    #[inline]
    pub fn position_of(&self, slot: u32, from: u32) -> u32 {
        from.wrapping_add(slot.wrapping_sub(from) & self.mask)
    }

    #[inline]
    fn words(&self, position: u32) -> &[AtomicU64] {
        &self.slots[self.slot(position) as usize * self.stride..][..self.stride]
    }

    #[inline]
    fn write_head(&self, position: u32, work: &Work, count: usize) -> &[AtomicU64] {
        let words = self.words(position);
        let head = &words[..BODY];
        head[WR_ID].store(work.wr_id, Relaxed);
        head[CODES]
            .store(pack(count as u32, u32::from_le_bytes([work.opcode as u8, work.flags.bits(), 0, 0])), Relaxed);
        head[REMOTE_ADDRESS].store(work.remote_address, Relaxed);
        head[KEYS].store(pack(work.rkey.0, work.immediate), Relaxed);
        head[OPERANDS].store(work.operands[0], Relaxed);
        head[OPERANDS + 1].store(work.operands[1], Relaxed);
        head[DESTINATION].store(pack(work.destination.path.0, work.destination.number), Relaxed);
        &words[BODY..]
    }

    /// Fills a slot with a request and its gather list. Owner only.
    #[inline]
    pub fn write(&self, position: u32, work: &Work, list: &[Sge]) {
        store_list(self.write_head(position, work, list.len()), list);
    }

    /// Fills a slot with a request that has [`SendFlags::INLINE`], and its data. Owner only.
    #[inline]
    pub fn write_inline(&self, position: u32, work: &Work, data: &[u8]) {
        store_bytes(self.write_head(position, work, data.len()), data);
    }

    /// Makes the requests before `end` visible. Owner only.
    #[inline]
    pub fn publish(&self, end: u32) {
        self.control.posted.store(end, Release);
    }

    /// The positions that are posted and not executed. A scribbled queue has none.
    #[inline]
    pub fn pending(&self) -> (u32, u32) {
        let (first, end) = (self.control.executed.load(Acquire), self.control.posted.load(SeqCst));
        (first, if end.wrapping_sub(first) > self.spec.capacity { first } else { end })
    }

    /// The position after the last request whose completion was polled. Only that frees a slot.
    #[inline]
    pub fn retired(&self) -> u32 {
        self.control.retired.load(Acquire)
    }

    /// Owner only.
    #[inline]
    pub fn retire(&self, end: u32) {
        self.control.retired.store(end, Release);
    }

    /// The requests that are posted and not executed.
    pub fn pending_requests(&self) -> impl Iterator<Item = Posted<'_>> {
        let (first, end) = self.pending();
        (0..end.wrapping_sub(first)).map(move |step| self.read(first.wrapping_add(step)))
    }

    /// The requests that the program has not seen end.
    pub fn unpolled_requests(&self) -> impl Iterator<Item = Posted<'_>> {
        let (first, (_, end)) = (self.retired(), self.pending());
        (0..end.wrapping_sub(first).min(self.spec.capacity)).map(move |step| self.read(first.wrapping_add(step)))
    }

    /// The request at `position`. An opcode that was scribbled on reads as an invalidation of no key.
    #[inline(always)]
    pub fn read(&self, position: u32) -> Posted<'_> {
        let words = self.words(position);
        let head = &words[..BODY];
        let (count, codes) = unpack(head[CODES].load(Relaxed));
        let [opcode, flags, ..] = codes.to_le_bytes();
        let (rkey, immediate) = unpack(head[KEYS].load(Relaxed));
        let (path, number) = unpack(head[DESTINATION].load(Relaxed));
        let work = Work {
            wr_id: head[WR_ID].load(Relaxed),
            opcode: Opcode::from_code(opcode.into()).unwrap_or(Opcode::LocalInv),
            flags: SendFlags::from_bits_truncate(flags),
            remote_address: head[REMOTE_ADDRESS].load(Relaxed),
            rkey: Key(rkey),
            immediate,
            operands: [head[OPERANDS].load(Relaxed), head[OPERANDS + 1].load(Relaxed)],
            destination: Destination { path: PathId(path), number },
        };
        Posted { work, position, count: count as usize, words }
    }

    /// Records a request's result, and moves on to the next. Holder only.
    #[inline]
    pub fn finish(&self, request: &Posted<'_>, status: WcStatus, length: u32, timestamp: u64) {
        request.words[RESULT].store(pack(status as u32, length), Relaxed);
        request.words[TIMESTAMP].store(timestamp, Relaxed);
        self.skip_to(request.position.wrapping_add(1));
    }

    /// Counts the requests before `position` as executed. Holder only.
    #[inline]
    pub fn skip_to(&self, position: u32) {
        self.control.executed.store(position, Release);
    }

    /// The completion of a finished request.
    #[inline]
    pub fn completion(&self, position: u32, qpn: Qpn) -> Completion {
        let head = &self.words(position)[..BODY];
        let (status, byte_len) = unpack(head[RESULT].load(Relaxed));
        let opcode = Opcode::from_code(head[CODES].load(Relaxed) as u32 & 0xff).unwrap_or(Opcode::Send).completion();
        let status = WcStatus::from_code(status).unwrap_or(WcStatus::General);
        let (wr_id, timestamp) = (head[WR_ID].load(Relaxed), head[TIMESTAMP].load(Relaxed));
        Completion { wr_id, byte_len, timestamp, ..Completion::new(status, opcode, qpn) }
    }

    #[inline]
    pub fn try_hold(&self, holder: Holder) -> bool {
        self.control.holder.compare_exchange(0, holder as u32, SeqCst, SeqCst).is_ok()
    }

    /// Holds the queue for its owner until the result is dropped, unless the supervisor has it.
    #[inline]
    pub fn hold_as_owner(&self) -> Option<HeldQueue<'_>> {
        self.try_hold(Holder::Owner).then(|| HeldQueue(self))
    }

    #[inline]
    pub fn let_go(&self) {
        self.control.holder.store(0, Release);
    }

    /// Says whether the kernel knows of work here, and gives the old answer.
    pub fn set_scheduled(&self, scheduled: bool) -> bool {
        self.control.scheduled.swap(scheduled.into(), SeqCst) != 0
    }

    pub fn is_scheduled(&self) -> bool {
        self.control.scheduled.load(SeqCst) != 0
    }

    /// The sequence number of the next packet.
    #[inline]
    pub fn psn(&self) -> Psn {
        Psn(self.control.psn.load(Relaxed) & 0xff_ffff)
    }

    #[inline]
    pub fn set_psn(&self, psn: Psn) {
        self.control.psn.store(psn.0, Relaxed);
    }
}
