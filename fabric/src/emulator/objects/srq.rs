//! Shared receive queues, and the XRC domains that some belong to.

use rustc_hash::FxHashMap;

use super::context::unmappable;
use super::users::Users;
use super::{Change, Objects};
use crate::control::{CqId, EventCounts, Handle, NewSrq, PdId, QueueId, Queues, SrqId, XrcdId};
use crate::emulator::grace::Wait;
use crate::shm::{Block, ContextId, Gate, ReceiveQueue, Ref, RqSpec, Tag};
use crate::topology::DeviceId;
use crate::verbs::{AsyncEvent, MAX_SGE, QpState};
use crate::{VerbError, require};

pub struct Srq {
    pub context: ContextId,
    pub number: u32,
    pub pd: PdId,
    pub queue: ReceiveQueue,
    pub gate: Ref<Gate>,
    pub stamp: u64,
    pub block: Block,
    pub xrc: Option<XrcInbox>,
    /// Whether a limit was set whose event has not been raised.
    limited: bool,
    cookie: u64,
}

#[derive(Clone, Copy)]
pub struct XrcInbox {
    pub domain: XrcdId,
    pub cq: CqId,
    pub tag: Tag,
}

/// A device, and the device and inode of a file.
type DomainName = (DeviceId, (u64, u64));

#[derive(Default)]
pub struct XrcDomains {
    /// The domain that each handle stands for. A domain goes by its first handle.
    handles: FxHashMap<XrcdId, (XrcdId, Option<DomainName>)>,
    /// The named domains, and how many handles each has.
    named: FxHashMap<DomainName, (XrcdId, usize)>,
}

impl XrcDomains {
    pub fn close(&mut self, handle: XrcdId) {
        if let Some((_, Some(name))) = self.handles.remove(&handle) {
            self.named.entry(name).and_modify(|(_, handles)| *handles -= 1);
            if self.named.get(&name).is_some_and(|(_, handles)| *handles == 0) {
                self.named.remove(&name);
            }
        }
    }
}

/// A ConnectX rounds a queue up to a power of two.
pub fn queue_depth(asked: u32, most: u32) -> u32 {
    if asked == 0 { 0 } else { asked.checked_next_power_of_two().unwrap_or(most).min(most) }
}

/// What a ConnectX locks for a receive queue.
pub fn receive_bytes(spec: RqSpec) -> u64 {
    u64::from(spec.capacity) * u64::from(spec.max_sge.next_power_of_two()) * 16
}

impl Objects {
    pub fn xrc_domain(&self, id: ContextId, xrcd: XrcdId) -> Result<XrcdId, VerbError> {
        self.registry.check(id, xrcd).map(|()| self.xrc.handles[&xrcd].0)
    }

    pub fn open_xrcd(
        &mut self,
        id: ContextId,
        file: Option<(u64, u64)>,
        create: bool,
        exclusive: bool,
    ) -> Result<XrcdId, VerbError> {
        let name = file.map(|file| (self.contexts[&id].device, file));
        let exists = name.is_some_and(|name| self.xrc.named.contains_key(&name));
        require!(
            exists || create || name.is_none(),
            EAGAIN,
            "the file names no XRC domain yet, and oflags lack O_CREAT"
        );
        require!(!exists || !exclusive, EINVAL, "the file names an XRC domain already, and oflags have O_EXCL");
        let handle = self.create(id, &[], 0)?;
        let domain = name.map_or(handle, |name| {
            let (domain, handles) = self.xrc.named.entry(name).or_insert((handle, 0));
            *handles += 1;
            *domain
        });
        self.xrc.handles.insert(handle, (domain, name));
        Ok(handle)
    }

    pub fn srq_of(&self, id: ContextId, srq: SrqId) -> Result<&Srq, VerbError> {
        self.registry.check(id, srq).map(|()| &self.srqs[&srq])
    }

    pub fn create_srq(&mut self, id: ContextId, new: NewSrq) -> Result<Queues, VerbError> {
        let pd = self.registry.domain(id, new.pd)?;
        let limits = self.limits(id);
        require!(limits.max_srq != 0, EOPNOTSUPP, "the device has no SRQs");
        let (most, most_sge) = (limits.max_srq_wr, limits.max_srq_sge.min(MAX_SGE as u32));
        require!(
            (1..=most).contains(&new.max_wr),
            EINVAL,
            "max_wr is {}, and must be from 1 to max_srq_wr, {most}",
            new.max_wr
        );
        require!(
            new.max_sge <= most_sge,
            EINVAL,
            "max_sge is {}, and the device's max_srq_sge is {most_sge}",
            new.max_sge
        );
        // A ConnectX keeps one entry of the ring free.
        let capacity = ((new.max_wr + 1).next_power_of_two() - 1).min(most);
        let spec = RqSpec { offset: 0, capacity, max_sge: new.max_sge.max(1), shared: true };
        let mut parents = vec![Handle::from(new.pd)];
        let xrc = match new.xrc {
            Some((xrcd, cq)) => {
                self.registry.check(id, cq)?;
                parents.extend([Handle::from(xrcd), cq.into()]);
                Some(XrcInbox { domain: self.xrc_domain(id, xrcd)?, cq, tag: new.tag })
            }
            None => None,
        };

        let handle: SrqId = self.create(id, &parents, receive_bytes(spec))?;
        let context = self.context_mut(id);
        let allocated = context.allocate(size_of::<Gate>() as u64 + spec.size()).and_then(|block| {
            let (arena, offset) = (&context.side.arena, block.offset + size_of::<Gate>() as u64);
            let views = arena.one(block.offset).zip(ReceiveQueue::open(arena, RqSpec { offset, ..spec }));
            Ok((views.ok_or_else(unmappable)?, block))
        });
        let ((gate, queue), block) = allocated.inspect_err(|_| self.forget_object(handle))?;
        let number = self.new_number(id, QueueId::Srq(handle));
        let queues =
            Queues { handle: handle.into(), number, gate: Some(block.offset), send: None, receive: Some(queue.spec) };
        let srq =
            Srq { context: id, number, pd, queue, gate, stamp: 0, block, xrc, limited: false, cookie: new.cookie };
        self.srqs.insert(handle, srq);
        self.restamp(QueueId::Srq(handle));
        Ok(queues)
    }

    pub fn modify_srq(
        &mut self,
        id: ContextId,
        srq: SrqId,
        limit: Option<u32>,
        max_wr: Option<u32>,
    ) -> Result<(), VerbError> {
        let queue = &self.srq_of(id, srq)?.queue;
        require!(max_wr.is_none(), EINVAL, "an SRQ can't be resized: the device lacks IBV_DEVICE_SRQ_RESIZE");
        if let Some(limit) = limit {
            require!(limit <= queue.spec.capacity, EINVAL, "srq_limit {limit} exceeds max_wr, {}", queue.spec.capacity);
            queue.set_limit(limit);
            self.srqs.entry(srq).and_modify(|srq| srq.limited = limit != 0);
        }
        Ok(())
    }

    pub(super) fn destroy_srq(&mut self, handle: SrqId) -> (EventCounts, Wait) {
        self.changes.push_back(Change::SrqDestroyed(handle));
        let stamp = self.new_stamp();
        let Some(srq) = self.srqs.remove(&handle) else { return Default::default() };
        srq.gate.set(stamp, QpState::Reset);
        self.numbers.remove(&(self.contexts[&srq.context].device, srq.number));
        self.context_mut(srq.context).retire(srq.block);
        let counts = EventCounts { asynchronous: self.withdraw_events(srq.context, None, srq.cookie), completion: 0 };
        (counts, self.users(srq.context, Users::Of(srq.number)))
    }

    pub(super) fn srq_limit_reached(&mut self, handle: SrqId) {
        if let Some(srq) = self.srqs.get_mut(&handle) {
            srq.limited &= srq.queue.limit() != 0;
            let (context, cookie) = (srq.context, srq.cookie);
            self.raise(context, AsyncEvent::SrqLimitReached, Some(handle.into()), cookie);
        }
    }

    /// Raises the event of a limit that a sender disarmed and did not live to report.
    pub(super) fn recover_srq_limit(&mut self, handle: SrqId) {
        if self.srqs.get(&handle).is_some_and(|srq| srq.limited && srq.queue.limit() == 0) {
            self.srq_limit_reached(handle);
        }
    }
}
