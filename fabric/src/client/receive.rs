//! The owner's side of receive queues.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use super::cq::Member;
use super::{CompletionQueue, Context, OwnedTag, loans, lock, unmappable};
use crate::address::Key;
use crate::control::{Call, CqId, Doorbell, Id, Kind, NewSrq, QueueId, Reply, SrqId};
use crate::shm::{Claim, Entry, Gate, Hint, Memory, Outcome, ReceiveQueue, RqSpec, Span};
use crate::verbs::{Completion, QpState, Sge, Verb};
use crate::{VerbError, expect_reply, require, verb_error};

/// What the owner remembers of a posted receive, where no peer can change it.
#[derive(Clone, Copy)]
struct Record {
    position: u32,
    posted: bool,
    wr_id: u64,
    first_buffer: Sge,
}

#[derive(Default)]
struct Slots {
    tail: u32,
    records: Vec<Record>,
    /// Last in, first out, so that a deep queue that is little used touches few pages.
    free: Vec<u32>,
    /// The slot that was polled last. It is free after the next.
    resting: Option<u32>,
    outstanding: u32,
    /// The keys under which the context lists this queue, and the one that was posted last.
    keys: FxHashSet<Key>,
    last_key: Option<Key>,
}

/// A receive queue.
pub struct Receiver {
    context: Arc<Context>,
    handle: QueueId,
    queue: ReceiveQueue,
    slots: Mutex<Slots>,
    /// Where its receives complete, and for how many QPs.
    cqs: Mutex<FxHashMap<CqId, (Weak<CompletionQueue>, u32)>>,
}

impl Drop for Receiver {
    fn drop(&mut self) {
        loans::end_in(self.loans());
        self.context.side.parcels.free_all(self.handle);
        let mut listed = lock(&self.context.receivers);
        for key in &lock(&self.slots).keys {
            if listed.get_mut(key).is_some_and(|queues| queues.remove(&self.handle).is_some() && queues.is_empty()) {
                listed.remove(key);
            }
        }
    }
}

/// Copies `source` to `offset` in `buffer`, whatever the buffer's protection.
fn scatter_through(memory: &Memory, source: Span, buffer: Span, offset: u8) {
    for span in Span::window(&[buffer], offset.into(), source.length) {
        let _ = memory.target(false).write(&[Span { length: span.length, ..source }], &[span]);
    }
}

impl Receiver {
    pub fn open(context: &Arc<Context>, handle: QueueId, spec: RqSpec) -> Result<Arc<Self>, VerbError> {
        let queue = ReceiveQueue::open(&context.side.arena, spec).ok_or_else(unmappable)?;
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            handle,
            queue,
            slots: Mutex::default(),
            cqs: Mutex::default(),
        }))
    }

    fn loans(&self) -> loans::Queue {
        loans::Queue::Receive(self.handle.into())
    }

    pub fn completes_on(&self, cq: &Arc<CompletionQueue>) {
        lock(&self.cqs).entry(cq.handle).or_insert_with(|| (Arc::downgrade(cq), 0)).1 += 1;
    }

    pub fn leaves(&self, cq: CqId) {
        let mut cqs = lock(&self.cqs);
        cqs.entry(cq).and_modify(|(_, users)| *users -= 1);
        if cqs.get(&cq).is_some_and(|(_, users)| *users == 0) {
            cqs.remove(&cq);
        }
    }

    pub fn completion_queues(&self) -> Vec<Arc<CompletionQueue>> {
        lock(&self.cqs).values().filter_map(|(cq, _)| cq.upgrade()).collect()
    }

    #[cold]
    fn note_key(self: &Arc<Self>, slots: &mut Slots, key: Key) {
        slots.last_key = Some(key);
        if slots.keys.insert(key) {
            lock(&self.context.receivers).entry(key).or_default().insert(self.handle, Arc::downgrade(self));
        }
    }

    pub fn has_had(&self, buffer: Span) -> bool {
        lock(&self.slots).records.iter().any(|record| record.first_buffer.span().overlap(buffer).is_some())
    }

    /// The key's region is gone, and the context has stopped listing the queue under it.
    pub fn forget_key(&self, key: Key) {
        let mut slots = lock(&self.slots);
        slots.keys.remove(&key);
        slots.last_key = None;
    }

    #[inline]
    pub fn batch<'a>(self: &'a Arc<Self>, context: &'a Context, gate: Option<&'a Gate>) -> ReceiveBatch<'a> {
        ReceiveBatch { context, gate, receiver: self, slots: lock(&self.slots) }
    }

    /// The posted receive that an entry is about. The kernel may publish one twice, after a sender's death.
    #[inline]
    fn find(slots: &Slots, entry: Entry) -> Option<(Claim, Record)> {
        let record = *slots
            .records
            .get(entry.slot() as usize)
            .filter(|record| record.posted && entry.is_for(record.position))?;
        Some((Claim { position: record.position, slot: entry.slot() }, record))
    }

    /// Scatters an entry's payload before it is polled, if its buffer has this key.
    pub fn settle(&self, entry: Entry, key: Key, memory: &Memory) -> bool {
        let Some((claim, record)) = Self::find(&lock(&self.slots), entry) else { return false };
        if record.first_buffer.lkey != key.0 {
            return false;
        }
        if let Some(Outcome::Completed { completion, offset, length, parcel }) = self.queue.outcome(claim) {
            let payload = self.queue.payload(claim, length);
            let source =
                parcel.map_or(Span::of(&payload[..length.into()]), |it| self.contents(it, &completion, offset));
            // Registration caches deregister memory after it is unmapped, so this goes through the kernel.
            scatter_through(memory, source, record.first_buffer.span(), offset);
        }
        true
    }

    #[inline]
    fn contents(&self, parcel: u8, completion: &Completion, offset: u8) -> Span {
        self.context.side.parcels.span(parcel, completion.byte_len.saturating_sub(offset.into()).into())
    }

    /// Copies a parcel's contents to their place in a receive's first buffer.
    #[inline(never)]
    fn unpack(&self, source: Span, buffer: Span, offset: u8) {
        if !self.context.has_plain_memory() {
            scatter_through(&self.context.own_memory(), source, buffer, offset);
        } else {
            // SAFETY: the parcel is this queue's until it is freed. The program posted the buffer, the sender found it
            // registered, and deregistration scatters first.
            unsafe {
                buffer.store(
                    offset.into(),
                    std::slice::from_raw_parts(source.address as *const u8, source.length as usize),
                )
            };
        }
    }

    /// Takes an entry's completion and frees its slot. `next` learns where the queue's next one will be.
    #[inline(always)]
    pub fn retire(&self, entry: Entry, settled: bool, next: &mut Hint) -> Option<Completion> {
        let mut slots = lock(&self.slots);
        let (claim, record) = Self::find(&slots, entry)?;
        self.queue.prefetch_slot(claim);
        let Outcome::Completed { completion, offset, length, parcel } = self.queue.outcome(claim)? else {
            self.post_again(&mut slots, claim);
            return None;
        };
        if !settled && length != 0 {
            // SAFETY: the program posted this buffer, the sender found it registered, and deregistration scatters first.
            unsafe { self.queue.scatter(claim, length, record.first_buffer.span(), offset) };
        }
        if let Some(parcel) = parcel {
            if !settled {
                self.unpack(self.contents(parcel, &completion, offset), record.first_buffer.span(), offset);
            }
            self.context.side.parcels.free(parcel);
        }
        if self.context.side.shadows.lends() {
            loans::end((self.loans(), claim.slot));
        }
        slots.records[claim.slot as usize].posted = false;
        let rested = slots.resting.replace(claim.slot);
        slots.free.extend(rested);
        slots.outstanding -= 1;
        *next = self.queue.next_outcome(claim);
        Some(Completion { wr_id: record.wr_id, ..completion })
    }

    #[cold]
    fn post_again(&self, slots: &mut Slots, claim: Claim) {
        let list: Vec<Sge> = self.queue.list(claim).collect();
        let record = &mut slots.records[claim.slot as usize];
        record.position = slots.tail;
        self.queue.post(Claim { position: slots.tail, ..claim }, record.wr_id, &list);
        slots.tail = slots.tail.wrapping_add(1);
        // A send may be waiting for it, or the QP may have been flushed since.
        let _ = self.context.ring(Doorbell::Receive(self.handle));
    }

    /// Forgets every receive, after the kernel has discarded them.
    pub fn clear(&self) {
        loans::end_in(self.loans());
        self.context.side.parcels.free_all(self.handle);
        let mut slots = lock(&self.slots);
        *slots = Slots { tail: slots.tail, keys: std::mem::take(&mut slots.keys), ..Slots::default() };
    }
}

/// Receives that are being posted. Each takes effect at once.
pub struct ReceiveBatch<'a> {
    context: &'a Context,
    /// The gate of the queue pair; an SRQ has no state.
    gate: Option<&'a Gate>,
    receiver: &'a Arc<Receiver>,
    slots: MutexGuard<'a, Slots>,
}

impl ReceiveBatch<'_> {
    #[inline(always)]
    pub fn push(&mut self, wr_id: u64, list: &[Sge]) -> Result<(), VerbError> {
        let (queue, slots) = (&self.receiver.queue, &mut *self.slots);
        let RqSpec { capacity, max_sge, .. } = queue.spec;
        require!(self.gate.is_none_or(|gate| gate.state() != QpState::Reset), EINVAL, "the QP is in RESET");
        require!(
            list.len() <= max_sge as usize,
            EINVAL,
            "{} scatter entries, and the queue takes {max_sge}",
            list.len()
        );
        let first_buffer = list.first().copied().unwrap_or_default();
        let record = Record { position: slots.tail, posted: true, wr_id, first_buffer };
        require!(
            slots.outstanding < capacity,
            ENOMEM,
            "the receive queue is full: {capacity} are posted and not polled"
        );
        if slots.last_key != Some(Key(first_buffer.lkey)) {
            self.receiver.note_key(slots, Key(first_buffer.lkey));
        }
        slots.outstanding += 1;
        let slot = slots.free.pop().unwrap_or(slots.records.len() as u32);
        match slots.records.get_mut(slot as usize) {
            Some(used) => *used = record,
            None => slots.records.push(record),
        }
        if self.context.side.shadows.lends() {
            loans::begin(&self.context.side, (self.receiver.loans(), slot), "RECV", wr_id, list.iter().copied());
        }
        queue.post(Claim { position: slots.tail, slot }, wr_id, list);
        slots.tail = slots.tail.wrapping_add(1);
        Ok(())
    }
}

impl Drop for ReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // The kernel sets its word and then looks for receives; this is the mirror image, so one sees the other.
        fence(SeqCst);
        if self.receiver.queue.take_want() || self.gate.is_some_and(|gate| gate.state() == QpState::Error) {
            let _ = self.context.ring(Doorbell::Receive(self.receiver.handle));
        }
    }
}

/// A shared receive queue.
pub struct SharedReceiveQueue {
    pub handle: SrqId,
    pub number: u32,
    pub max_wr: u32,
    pub max_sge: u32,
    pub(super) receiver: Arc<Receiver>,
    block: u64,
    tag: OwnedTag,
    /// An XRC queue's own completion queue.
    cq: Option<Arc<CompletionQueue>>,
}

impl SharedReceiveQueue {
    /// `cq` is the one that `new.xrc` names.
    pub fn create(context: &Arc<Context>, new: NewSrq, cq: Option<Arc<CompletionQueue>>) -> Result<Self, VerbError> {
        let tag = context.new_tag()?;
        let queues = expect_reply!(context.call(Call::CreateSrq(NewSrq { tag: tag.1, ..new }))?, Reply::Queues)?;
        let (spec, block) =
            queues.receive.zip(queues.gate).ok_or_else(|| verb_error!(EPROTO, "an SRQ without a queue"))?;
        let (handle, number) = (SrqId::of(queues.handle), queues.number);
        let receiver = Receiver::open(context, QueueId::Srq(handle), spec).inspect_err(|_| {
            let _ = context.destroy(Kind::Srq, queues.handle);
        })?;
        cq.iter().for_each(|cq| cq.join(tag.1, Member::Receive(Arc::clone(&receiver))));
        Ok(Self { handle, number, max_wr: spec.capacity, max_sge: spec.max_sge, receiver, block, tag, cq })
    }

    #[inline]
    pub fn post(&self) -> Result<ReceiveBatch<'_>, VerbError> {
        self.tag.0.announce(Verb::PostSrqRecv, self.handle)?;
        Ok(self.receiver.batch(&self.tag.0, None))
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        self.cq.iter().for_each(|cq| cq.leave(self.tag.1));
        let _ = self.tag.0.ring(Doorbell::Release(self.block));
    }
}
