//! How full each queue is, and what its owner's library has said about waiting.

use super::context::Context;
use super::{Objects, Qp};
use crate::control::Unacknowledged;
use crate::ids::{ContextId, CqId, Handle, Id, QpId, SrqId};
use crate::network::Network;
use crate::shm::SendQueue;
use crate::survey::{ChannelUse, ContextUse, CqUse, Fill, QpUse, SendUse, SrqUse, Stall, WaitingDestroy};
use crate::verbs::{QpState, SendFlags};

/// The waiting destructors that one context keeps. Each holds up a thread.
const MOST_DESTROYS: usize = 64;

impl Objects {
    /// Looks at every context, and asks the next thread that finds a CQ empty to say so.
    pub fn survey(&self, network: &Network, stall_of: impl Fn(QpId, &SendQueue) -> Option<Stall>) -> Vec<ContextUse> {
        let look = |(id, context): (&ContextId, &Context)| {
            let mut handles: Vec<Handle> = context.objects().collect();
            handles.sort();
            let qps = handles.iter().map(|handle| QpId::of(*handle));
            ContextUse {
                id: id.0,
                node: network.topology().node(context.device.node).name.clone(),
                device: network.topology().device(context.device).name.clone(),
                pid: context.pid,
                qps: qps.filter_map(|qp_id| self.qp_use(network, qp_id, &stall_of)).collect(),
                cqs: handles.iter().filter_map(|handle| self.cq_use(context, CqId::of(*handle))).collect(),
                srqs: handles.iter().filter_map(|handle| self.srq_use(SrqId::of(*handle))).collect(),
                destroys: context.destroys.clone(),
            }
        };
        let mut contexts: Vec<_> = self.contexts.iter().map(look).collect();
        contexts.sort_by_key(|context| context.id);
        contexts
    }

    /// A thread has answered a survey: it found the CQ empty.
    pub fn note_empty_poll(&mut self, handle: CqId) {
        if let Some(cq) = self.cqs.get_mut(&handle) {
            cq.empty_polls += 1;
            cq.polled = self.journal.sites().current();
        }
    }

    /// A destructor has begun to wait for acknowledgements, or with none owed has stopped.
    pub fn note_unacknowledged(&mut self, id: ContextId, Unacknowledged { object, verb, events }: Unacknowledged) {
        let called = self.journal.sites().current();
        let destroys = &mut self.context_mut(id).destroys;
        destroys.retain(|destroy| destroy.object != object);
        let (completion_events, async_events) = (events.completion, events.asynchronous);
        if (completion_events, async_events) != (0, 0) && destroys.len() < MOST_DESTROYS {
            destroys.push(WaitingDestroy { object, verb: verb.name().into(), completion_events, async_events, called });
        }
    }

    fn qp_use(
        &self,
        network: &Network,
        qp_id: QpId,
        stall_of: impl Fn(QpId, &SendQueue) -> Option<Stall>,
    ) -> Option<QpUse> {
        let qp = self.qps.get(&qp_id)?;
        let queues = qp.queues.as_ref()?;
        let queue = &queues.sender.queue;
        let (first, end) = queue.pending();
        let used = end.wrapping_sub(queue.retired()).min(queue.spec.capacity);
        let newest_first = (1..=used).map(|back| queue.read(end.wrapping_sub(back)).work.flags);
        let send = SendUse {
            cq: Handle::from(queues.send_cq).0,
            fill: Fill { depth: queue.spec.capacity, used, progress: end.into() },
            unfinished: end.wrapping_sub(first),
            unsignalled: newest_first.take_while(|flags| !flags.contains(SendFlags::SIGNALED)).count() as u32,
            last_post: self.journal.sites().posted(qp_id, end.wrapping_sub(1)),
            stall: stall_of(qp_id, queue),
        };
        Some(QpUse {
            qpn: qp.qpn,
            state: qp.state,
            send,
            receive: queues.receive.as_ref().map(Fill::of_receives),
            srq: queues.srq.map(|srq| Handle::from(srq).0),
            recv_cq: queues.recv_cq.map(|cq| Handle::from(cq).0),
            peer_trouble: self.peer_trouble(network, qp),
        })
    }

    fn peer_trouble(&self, network: &Network, qp: &Qp) -> Option<String> {
        if !qp.state.receives() {
            let failure = qp.failure.as_ref().filter(|_| qp.state == QpState::Error);
            return Some(format!("it is in {}{}", qp.state, failure.map(|it| format!(": {it}")).unwrap_or_default()));
        }
        let port = qp.addressee(network).filter(|_| qp.is_connected())?;
        let peer = || self.responder_at(network, qp, port, qp.attrs.dest_qpn);
        network.reachable(port, qp.port()).and_then(|()| peer()).err()
    }

    fn cq_use(&self, context: &Context, handle: CqId) -> Option<CqUse> {
        let cq = self.cqs.get(&handle)?;
        cq.ring.ask_poller();
        let channel = cq.channel.and_then(|inode| context.channels.get(&inode)).map(|channel| ChannelUse {
            arming: cq.ring.trigger().arming(),
            events: cq.events,
            is_unread: channel.is_unread(),
        });
        let used = cq.ring.outstanding().min(cq.ring.spec.capacity.into()) as u32;
        Some(CqUse {
            handle: Handle::from(handle).0,
            fill: Fill { depth: cq.ring.spec.capacity - 1, used, progress: cq.ring.polled() },
            channel,
            empty_polls: cq.empty_polls,
            polled: cq.polled.clone(),
            created: self.journal.sites().created(handle),
        })
    }

    fn srq_use(&self, handle: SrqId) -> Option<SrqUse> {
        let srq = self.srqs.get(&handle)?;
        let cq = srq.xrc.map(|inbox| Handle::from(inbox.cq).0);
        Some(SrqUse { handle: Handle::from(handle).0, fill: Fill::of_receives(&srq.queue), cq })
    }
}
