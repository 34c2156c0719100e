//! The consumer's side of a completion queue.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::receive::Receiver;
use super::send::Requester;
use super::{Context, audit, idle, lock, unmappable};
use crate::address::Key;
use crate::control::{Call, CqId, Doorbell, Kind, NewCq, Reply};
use crate::engine::News;
use crate::shm::{Arming, CompletionRing, Entry, Hint, Memory, Pushed, Tag};
use crate::verbs::{Completion, Verb};
use crate::{VerbError, expect_reply, require};

/// A work queue that completes here.
pub enum Member {
    Send(Arc<Requester>),
    Receive(Arc<Receiver>),
}

struct Consumer {
    ring: CompletionRing,
    /// The next position in the ring.
    read: u64,
    /// Entries taken from the ring and not polled yet, and whether their payloads are scattered.
    held: VecDeque<(Entry, bool)>,
    members: FxHashMap<Tag, Member>,
    /// The likely next completion. Polling it along with the ring makes the two cache misses overlap.
    expected: Hint,
    /// Under `--chaos`.
    dice: Option<fastrand::Rng>,
    /// Whether the program has taken an event, and has neither polled nor armed since.
    is_just_woken: bool,
}

impl Consumer {
    #[inline]
    fn read_ring(&mut self) -> Option<Entry> {
        let entry = self.ring.at(self.read)?;
        self.read += 1;
        Some(entry)
    }

    fn hold_all(&mut self) {
        for _ in 0..self.ring.spec.capacity {
            let Some(entry) = self.read_ring() else { return };
            self.held.push_back((entry, false));
        }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.held.is_empty() && self.ring.at(self.read).is_none()
    }

    fn has_more_than(&self, count: usize) -> bool {
        count.checked_sub(self.held.len()).is_none_or(|more| self.ring.at(self.read + more as u64).is_some())
    }

    #[inline]
    fn release(&self) {
        self.ring.release(self.read.wrapping_sub(self.held.len() as u64));
    }

    /// Takes up to `limit` completions. `polled` sees each one's queue.
    #[inline]
    fn take(
        &mut self,
        limit: usize,
        mut each: impl FnMut(usize, &Completion),
        mut polled: impl FnMut(&Member),
    ) -> usize {
        let mut count = 0;
        while count < limit {
            let Some((entry, settled)) = self.held.pop_front().or_else(|| Some((self.read_ring()?, false))) else {
                break;
            };
            // The entry makes room here before its slot can be posted again, and complete again.
            self.release();
            let Some(member) = self.members.get(&entry.tag()) else { continue };
            let completion = match member {
                Member::Send(requester) => requester.retire(entry),
                Member::Receive(receiver) => receiver.retire(entry, settled, &mut self.expected),
            };
            if let Some(completion) = completion {
                each(count, &completion);
                polled(member);
                count += 1;
            }
        }
        count
    }

    /// Drops a queue's completions, as a driver does when the queue is reset or destroyed.
    fn purge(&mut self, tag: Tag) {
        self.hold_all();
        let member = self.members.get(&tag);
        self.held.retain(|&(entry, _)| {
            if let (true, Some(Member::Receive(receiver))) = (entry.tag() == tag, member) {
                receiver.retire(entry, true, &mut self.expected);
            }
            entry.tag() != tag
        });
        self.release();
    }
}

/// A completion queue.
pub struct CompletionQueue {
    pub handle: CqId,
    context: Arc<Context>,
    consumer: Mutex<Consumer>,
}

impl CompletionQueue {
    pub fn create(context: &Arc<Context>, new: NewCq) -> Result<Arc<Self>, VerbError> {
        let spec = expect_reply!(context.call(Call::CreateCq(new))?, Reply::Cq)?;
        let Some(ring) = CompletionRing::open(&context.side.arena, spec) else {
            context.destroy(Kind::Cq, spec.handle)?;
            return Err(unmappable());
        };
        let consumer = Mutex::new(Consumer {
            ring,
            read: 0,
            held: VecDeque::new(),
            members: FxHashMap::default(),
            expected: Hint::NONE,
            dice: context.opened.chaos.map(|seed| fastrand::Rng::with_seed(seed ^ u64::from(spec.handle.0) << 32)),
            is_just_woken: false,
        });
        Ok(Arc::new(Self { handle: spec.handle, context: Arc::clone(context), consumer }))
    }

    /// The size to report. A ConnectX holds one more than that, and so does this.
    pub fn entries(&self) -> u32 {
        lock(&self.consumer).ring.spec.capacity - 1
    }

    /// Hands up to `limit` completions to `each`, with their indexes, and gives their number.
    #[inline]
    pub fn poll(&self, limit: usize, each: impl FnMut(usize, &Completion)) -> Result<usize, VerbError> {
        let mut consumer = lock(&self.consumer);
        consumer.expected.follow();
        consumer.is_just_woken = false;
        if consumer.is_empty() {
            let is_asked = consumer.ring.take_question();
            drop(consumer);
            if is_asked {
                self.context.tell_of_wait(Doorbell::PolledEmpty(self.handle));
            }
            let Some(pauses) = idle::tick() else { return Ok(0) };
            require!(!pauses.is_multiple_of(64) || !self.context.is_orphaned(), EIO, "the fabric's supervisor is gone");
            // "Empty" must not be a time slice old: libfabric would see its peer's disconnection next, and drop the
            // completions that came before it.
            consumer = lock(&self.consumer);
            if consumer.is_empty() {
                return Ok(0);
            }
        }
        idle::reset();
        self.context.announce(Verb::PollCq, self.handle)?;
        if self.context.opened.strict || consumer.dice.is_some() || self.context.is_efa() {
            return Ok(self.poll_slowly(&mut consumer, limit, each));
        }
        Ok(consumer.take(limit, each, |_| {}))
    }

    #[inline(never)]
    fn poll_slowly(&self, consumer: &mut Consumer, limit: usize, mut each: impl FnMut(usize, &Completion)) -> usize {
        let mut dice = consumer.dice.as_mut().map(fastrand::Rng::fork);
        let comes_back_short = dice.as_mut().is_some_and(fastrand::Rng::bool);
        let spoiled = |index, completion: &Completion| {
            // EFA fills in every field, and libfabric reads them after a failure too.
            if self.context.is_efa() {
                return each(index, &self.context.as_efa_reports(completion));
            }
            let mut completion = *completion;
            dice.iter_mut().for_each(|dice| completion.spoil(dice));
            each(index, &completion);
        };
        consumer.take(if comes_back_short { limit.min(1) } else { limit }, spoiled, |member| match member {
            Member::Send(requester) => requester.audit_polled(&self.context),
            Member::Receive(_) if self.context.opened.strict => audit::note_receive(),
            Member::Receive(_) => {}
        })
    }

    /// The program has taken one of this queue's events.
    pub fn note_event(&self) {
        lock(&self.consumer).is_just_woken = true;
    }

    /// Asks for an event at the next completion. To a ConnectX that may be one that has arrived already: UCX polls, arms
    /// and then sleeps. It is not the one that raised the last event: perftest takes an event, arms and then polls.
    pub fn arm(&self, arming: Arming) -> Result<(), VerbError> {
        self.context.announce(Verb::ReqNotifyCq, self.handle)?;
        let mut consumer = lock(&self.consumer);
        consumer.ring.trigger().arm(arming);
        let reported = usize::from(std::mem::take(&mut consumer.is_just_woken));
        if consumer.has_more_than(reported) && consumer.ring.trigger().fire(false, self.context.side.id) {
            return self.context.ring(Doorbell::News(News::Pushed(self.handle, Pushed::Notify)));
        }
        Ok(())
    }

    /// Resizes the kernel's object, which the program knows as `handle`.
    pub fn resize(&self, handle: CqId, entries: u32) -> Result<(), VerbError> {
        let mut consumer = lock(&self.consumer);
        let spec = expect_reply!(self.context.call(Call::ResizeCq { cq: handle, entries })?, Reply::Cq)?;
        let ring = CompletionRing::open(&self.context.side.arena, spec).ok_or_else(unmappable)?;
        consumer.hold_all();
        let old = std::mem::replace(&mut consumer.ring, ring);
        consumer.read = 0;
        consumer.release();
        self.context.ring(Doorbell::Release(old.spec.offset))
    }

    pub(super) fn settle(&self, key: Key, memory: &Memory) {
        let consumer = &mut *lock(&self.consumer);
        consumer.hold_all();
        for (entry, settled) in consumer.held.iter_mut().filter(|(_, settled)| !settled) {
            if let Some(Member::Receive(receiver)) = consumer.members.get(&entry.tag()) {
                *settled = receiver.settle(*entry, key, memory);
            }
        }
    }

    pub(super) fn join(self: &Arc<Self>, tag: Tag, member: Member) {
        if let Member::Receive(receiver) = &member {
            receiver.completes_on(self);
        }
        lock(&self.consumer).members.insert(tag, member);
    }

    pub(super) fn purge(&self, tag: Tag) {
        lock(&self.consumer).purge(tag);
    }

    pub(super) fn leave(&self, tag: Tag) {
        let mut consumer = lock(&self.consumer);
        consumer.purge(tag);
        let member = consumer.members.remove(&tag);
        drop(consumer);
        if let Some(Member::Receive(receiver)) = member {
            receiver.leaves(self.handle);
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let _ = self.context.ring(Doorbell::Release(lock(&self.consumer).ring.spec.offset));
    }
}
