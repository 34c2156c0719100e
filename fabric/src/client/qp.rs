//! The owner's side of a queue pair.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::cq::Member;
use super::receive::Receiver;
use super::send::{Poster, Requester};
use super::{CompletionQueue, Context, OwnedTag, ReceiveBatch, SendBatch, SharedReceiveQueue, lock, unmappable};
use crate::address::Qpn;
use crate::control::{Call, Doorbell, Id, Kind, NewQp, PdId, QpId, QueueId, Queues, Reply, XrcdId};
use crate::engine::Sender;
use crate::shm::{Gate, Ref, SendQueue};
use crate::verbs::{AttrMask, QpAttrs, QpCaps, QpState, Transport, Verb};
use crate::{VerbError, expect_reply, verb_error};

/// A work queue's place in a completion queue.
struct Membership(Arc<CompletionQueue>, OwnedTag);

impl Membership {
    fn new(cq: &Arc<CompletionQueue>, tag: OwnedTag, member: Member) -> Self {
        cq.join(tag.1, member);
        Self(Arc::clone(cq), tag)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.leave(self.1.1);
    }
}

/// What a new queue pair is attached to. The handles in its [`NewQp`] name the same objects.
#[derive(Clone, Copy, Default)]
pub struct Attachments<'a> {
    pub send_cq: Option<&'a Arc<CompletionQueue>>,
    pub recv_cq: Option<&'a Arc<CompletionQueue>>,
    pub srq: Option<&'a SharedReceiveQueue>,
    /// The PD itself, also if the queue pair is in a parent domain.
    pub pd: PdId,
}

/// A queue pair. Drop it after [`Context::destroy`].
pub struct QueuePair {
    pub handle: QpId,
    pub qpn: Qpn,
    pub caps: QpCaps,
    context: Arc<Context>,
    gate: Option<(u64, Ref<Gate>)>,
    requester: Option<Arc<Requester>>,
    receiver: Option<Arc<Receiver>>,
    memberships: Vec<Membership>,
}

impl QueuePair {
    pub fn create(context: &Arc<Context>, new: NewQp, to: Attachments<'_>) -> Result<Self, VerbError> {
        let tags = (context.new_tag()?, context.new_tag()?);
        let new = NewQp { send_tag: tags.0.1, receive_tag: tags.1.1, ..new };
        let queues = expect_reply!(context.call(Call::CreateQp(new))?, Reply::Queues)?;
        let mut qp = Self::without_queues(context, &queues);
        qp.open_queues(&queues, &new, to, tags).inspect_err(|_| {
            let _ = context.destroy(Kind::Qp, queues.handle);
        })?;
        Ok(qp)
    }

    /// Opens an `XRC_RECV` queue pair that exists already.
    pub fn open(context: &Arc<Context>, xrcd: XrcdId, qpn: Qpn, cookie: u64) -> Result<Self, VerbError> {
        let queues = expect_reply!(context.call(Call::OpenQp { xrcd, qpn, cookie })?, Reply::Queues)?;
        Ok(Self::without_queues(context, &queues))
    }

    fn without_queues(context: &Arc<Context>, queues: &Queues) -> Self {
        let (send, receive) = (queues.send, queues.receive);
        let caps = QpCaps {
            max_send_wr: send.map_or(0, |send| send.capacity),
            max_send_sge: send.map_or(0, |send| send.max_sge),
            max_inline_data: send.map_or(0, |send| send.max_inline),
            max_recv_wr: receive.map_or(0, |receive| receive.capacity),
            max_recv_sge: receive.map_or(0, |receive| receive.max_sge),
        };
        let (handle, qpn, context) = (QpId::of(queues.handle), Qpn(queues.number), Arc::clone(context));
        Self { handle, qpn, caps, context, gate: None, requester: None, receiver: None, memberships: Vec::new() }
    }

    fn open_queues(
        &mut self,
        queues: &Queues,
        new: &NewQp,
        to: Attachments<'_>,
        tags: (OwnedTag, OwnedTag),
    ) -> Result<(), VerbError> {
        let (Some(block), Some(spec), Some(send_cq)) = (queues.gate, queues.send, to.send_cq) else { return Ok(()) };
        let (context, side) = (&self.context, Arc::clone(&self.context.side));
        let gate: Ref<Gate> = side.arena.one(block).ok_or_else(unmappable)?;
        self.gate = Some((block, gate.clone()));
        let queue = SendQueue::open(&side.arena, spec).ok_or_else(unmappable)?;
        let requester = Arc::new(Requester {
            handle: self.handle,
            qpn: self.qpn,
            transport: new.transport,
            signal_all: new.signal_all,
            sender: Sender { side, queue, tag: new.send_tag, pd: to.pd, reads: context.opened.reads },
            gate,
            poster: Mutex::new(Poster::new(context)),
            has_been_ready: AtomicBool::new(false),
            audit: context.opened.strict.then(Box::default),
        });
        self.memberships.push(Membership::new(send_cq, tags.0, Member::Send(Arc::clone(&requester))));
        self.requester = Some(requester);

        self.receiver =
            queues.receive.map(|spec| Receiver::open(context, QueueId::Qp(self.handle), spec)).transpose()?;
        let receiver = self.receiver.as_ref().or(to.srq.map(|srq| &srq.receiver));
        if let (Some(receiver), Some(cq), false) = (receiver, to.recv_cq, new.transport == Transport::XrcSend) {
            self.memberships.push(Membership::new(cq, tags.1, Member::Receive(Arc::clone(receiver))));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn post_send(&self) -> Result<SendBatch<'_>, VerbError> {
        self.requester
            .as_ref()
            .ok_or_else(|| verb_error!(EINVAL, "an XRC_RECV QP has no send queue"))?
            .batch(&self.context)
    }

    #[inline(always)]
    pub fn post_recv(&self) -> Result<ReceiveBatch<'_>, VerbError> {
        let (Some(receiver), Some((_, gate))) = (&self.receiver, &self.gate) else {
            return Err(verb_error!(EINVAL, "the QP has no receive queue of its own; post to the SRQ"));
        };
        self.context.announce(Verb::PostRecv, self.handle)?;
        Ok(receiver.batch(&self.context, Some(gate)))
    }

    /// Modifies the kernel's object, which the program knows as `handle`.
    pub fn modify(&self, handle: QpId, attrs: QpAttrs, mask: AttrMask, privileged: bool) -> Result<(), VerbError> {
        let modify = || self.context.call(Call::ModifyQp { qp: handle, attrs, mask, privileged }).map(drop);
        let next = QpState::from_code(attrs.state).filter(|_| mask.contains(AttrMask::STATE));
        let requester = match (&self.requester, next) {
            (Some(requester), Some(QpState::Reset)) => requester,
            (Some(requester), Some(QpState::Rts)) => {
                return modify().map(|()| requester.has_been_ready.store(true, Relaxed));
            }
            _ => return modify(),
        };
        let mut poster = lock(&requester.poster);
        modify()?;
        self.memberships.iter().for_each(|Membership(cq, tag)| cq.purge(tag.1));
        requester.clear(&mut poster);
        requester.has_been_ready.store(false, Relaxed);
        self.receiver.iter().for_each(|receiver| receiver.clear());
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.memberships.clear();
        if let Some((block, _)) = self.gate {
            let _ = self.context.ring(Doorbell::Release(block));
        }
    }
}
