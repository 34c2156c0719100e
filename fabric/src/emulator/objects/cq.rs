//! Completion queues.

use super::Objects;
use super::context::unmappable;
use super::users::{Settling, Users};
use crate::control::{COMPLETION_VECTORS, CqId, EventCounts, Handle, Id, Kind, NewCq, QpId, QueueId, SrqId};
use crate::emulator::grace::Wait;
use crate::shm::{Block, CompletionRing, ContextId, CqSpec, Pushed};
use crate::site::CallSite;
use crate::verbs::AsyncEvent;
use crate::{VerbError, require};

/// What a ConnectX locks for each entry.
const ENTRY_SIZE: u64 = 64;

pub struct Cq {
    pub ring: CompletionRing,
    failed: bool,
    context: ContextId,
    block: Block,
    pub(super) channel: Option<u64>,
    cookie: u64,
    /// The events that it has raised.
    pub(super) events: u64,
    /// How often a thread has told a survey that it found the queue empty, and where the last one polled.
    pub(super) empty_polls: u64,
    pub(super) polled: CallSite,
}

impl Objects {
    /// A ConnectX's ring is the next power of two above the entries asked for.
    fn cq_capacity(&self, id: ContextId, entries: u32) -> Result<u32, VerbError> {
        let most = self.limits(id).max_cqe;
        require!(
            (1..=most).contains(&entries),
            EINVAL,
            "cqe is {entries}, and must be from 1 to the device's max_cqe, {most}"
        );
        Ok((entries + 1).next_power_of_two())
    }

    fn new_ring(&mut self, id: ContextId, spec: CqSpec) -> Result<(CompletionRing, Block), VerbError> {
        let context = self.context_mut(id);
        let block = context.allocate(CompletionRing::size(spec.capacity))?;
        let ring = CompletionRing::open(&context.side.arena, CqSpec { offset: block.offset, ..spec });
        Ok((ring.ok_or_else(unmappable)?, block))
    }

    pub fn create_cq(&mut self, id: ContextId, new: NewCq) -> Result<CqSpec, VerbError> {
        let capacity = self.cq_capacity(id, new.entries)?;
        require!(
            new.vector < COMPLETION_VECTORS,
            EINVAL,
            "comp_vector is {}, and the device has {COMPLETION_VECTORS}",
            new.vector
        );
        let known = new.channel.is_none_or(|inode| self.contexts[&id].channels.contains_key(&inode));
        require!(known, EINVAL, "the completion channel belongs to another context");
        let parent = new.parent_domain.map(Handle::from);
        parent.map_or(Ok(()), |pd| self.registry.check_kind(id, Kind::ParentDomain, pd))?;
        let handle = self.create(id, parent.as_slice(), u64::from(capacity) * ENTRY_SIZE)?;
        let spec = CqSpec { handle, offset: 0, capacity, timestamps: new.timestamps };
        let (ring, block) = self.new_ring(id, spec).inspect_err(|_| self.forget_object(handle))?;
        let spec = ring.spec;
        self.cqs.insert(
            handle,
            Cq {
                ring,
                failed: false,
                context: id,
                block,
                channel: new.channel,
                cookie: new.cookie,
                events: 0,
                empty_polls: 0,
                polled: CallSite::default(),
            },
        );
        Ok(spec)
    }

    /// Moves the producers to a new ring. The owner reads the old one to its end first.
    pub fn resize_cq(&mut self, id: ContextId, handle: CqId, entries: u32) -> Result<(CqSpec, Wait), VerbError> {
        self.registry.check(id, handle)?;
        let (capacity, old) = (self.cq_capacity(id, entries)?, self.cqs[&handle].ring.clone());
        require!(
            old.outstanding() < capacity.into(),
            EINVAL,
            "{} completions wait, and would not fit",
            old.outstanding()
        );
        self.relock(handle, u64::from(capacity) * ENTRY_SIZE)?;
        let (ring, block) = self.new_ring(id, CqSpec { capacity, ..old.spec })?;
        ring.release(old.outstanding().wrapping_neg());
        old.trigger().hand_over(ring.trigger());
        let (spec, cq) = (ring.spec, self.cqs.get_mut(&handle).expect("the handle was checked"));
        cq.ring = ring;
        let old_block = std::mem::replace(&mut cq.block, block);
        self.context_mut(id).retire(old_block);
        for user in self.users_of_cq(handle) {
            self.restamp(user);
        }
        Ok((spec, self.once_left(self.users(id, Users::All), Settling::Resized(old))))
    }

    /// Raises the event of a completion that went to the old ring during a resize.
    pub(super) fn finish_resize(&mut self, old: &CompletionRing) {
        if let Some(cq) = self.cqs.get(&old.spec.handle) {
            old.trigger().finish_hand_over(cq.ring.trigger());
            self.cq_pushed(old.spec.handle, Pushed::Notify);
        }
    }

    /// A completion queue's ring, unless it has overrun: nothing completes on it after that.
    pub fn working_ring(&self, cq: CqId) -> Option<&CompletionRing> {
        self.cqs.get(&cq).filter(|cq| !cq.failed).map(|cq| &cq.ring)
    }

    /// The QPs and XRC SRQs that complete on a queue.
    fn users_of_cq(&self, cq: CqId) -> Vec<QueueId> {
        let queue = |(kind, handle)| {
            if kind == Kind::Qp { QueueId::Qp(QpId::of(handle)) } else { QueueId::Srq(SrqId::of(handle)) }
        };
        self.registry.children(cq).map(queue).collect()
    }

    pub(super) fn destroy_cq(&mut self, handle: CqId) -> EventCounts {
        let Some(cq) = self.cqs.remove(&handle) else { return EventCounts::default() };
        self.context_mut(cq.context).retire(cq.block);
        let completion = cq.channel.map_or(0, |inode| self.withdraw_events(cq.context, Some(inode), cq.cookie));
        EventCounts { completion, asynchronous: self.withdraw_events(cq.context, None, cq.cookie) }
    }

    pub(super) fn cq_pushed(&mut self, handle: CqId, news: Pushed) {
        let Some(cq) = self.cqs.get_mut(&handle) else { return };
        let (id, cookie, entries) = (cq.context, cq.cookie, cq.ring.spec.capacity - 1);
        match news {
            Pushed::Notify if cq.ring.trigger().collect() => {
                cq.events += 1;
                if let Some(channel) = cq.channel {
                    self.notify(id, channel, cookie);
                }
            }
            Pushed::Overrun if !std::mem::replace(&mut cq.failed, true) => {
                let cause = format!("a completion arrived with all {entries} entries of cq {} unpolled", handle.0);
                self.journal.failure(self.subject(handle), "completion", "overrun", &cause);
                self.raise(id, AsyncEvent::CqErr, Some(handle.into()), cookie);
                for user in self.users_of_cq(handle) {
                    if let QueueId::Qp(qp) = user {
                        self.fail_qp(qp, Some(AsyncEvent::QpFatal), &cause);
                    }
                }
            }
            _ => {}
        }
    }
}
