//! Queue pairs: their making and their end.

use std::sync::Arc;

use super::Emulator;
use super::context::unmappable;
use super::grace::Users;
use super::progress::Progress;
use super::srq::{queue_depth, receive_bytes};
use crate::address::{Mtu, Qpn};
use crate::control::{EventCounts, Handle, Kind, NewQp, Queues};
use crate::engine::{InboxSpec, Sender};
use crate::shm::{Block, ContextId, Gate, ReceiveQueue, Ref, RqSpec, SendQueue, SqSpec, Tag};
use crate::topology::{DeviceId, Limits, PortId};
use crate::verbs::{AsyncEvent, MAX_INLINE, MAX_SGE, QpAttrs, QpCaps, QpState, Transport};
use crate::{VerbError, require, verb_error};

/// A handle on a QP. Only an `XRC_RECV` one can have several.
pub struct QpUser {
    pub handle: Handle,
    pub context: ContextId,
    cookie: u64,
}

/// The shared memory of any QP but an `XRC_RECV` one.
pub struct QpQueues {
    pub block: Block,
    pub gate: Ref<Gate>,
    pub sender: Sender,
    pub send_cq: Handle,
    pub receive: Option<ReceiveQueue>,
    pub srq: Option<Handle>,
    pub recv_cq: Option<Handle>,
    pub receive_tag: Tag,
}

pub struct Qp {
    pub device: DeviceId,
    pub qpn: Qpn,
    pub transport: Transport,
    /// Its PD, or for `XRC_RECV` its XRC domain.
    pub domain: u32,
    pub state: QpState,
    pub attrs: QpAttrs,
    pub stamp: u64,
    pub users: Vec<QpUser>,
    pub queues: Option<QpQueues>,
    /// The responder that this QP's sequence numbers run in step with, and the requester that does with this one.
    pub target: Option<Handle>,
    pub source: Option<Handle>,
    /// Where iWARP's connection manager has connected it to.
    pub iwarp_peer: Option<PortId>,
    /// Whether a packet has reached it since it left RESET.
    pub contacted: bool,
    /// Why it is in ERR or SQE.
    pub failure: Option<String>,
    pub progress: Progress,
}

impl Qp {
    pub fn port(&self) -> PortId {
        PortId { device: self.device, number: self.attrs.port.max(1) }
    }

    pub fn is_connected(&self) -> bool {
        self.transport != Transport::Ud && self.attrs.path_mtu != 0
    }

    pub fn path_mtu(&self) -> Mtu {
        Mtu::from_code(self.attrs.path_mtu).unwrap_or(Mtu::B256)
    }
}

fn check_caps(caps: QpCaps, limits: &Limits, receives: bool) -> Result<(), VerbError> {
    let max_sge = limits.max_sge.min(MAX_SGE as u32);
    let checks = [
        ("max_send_wr", caps.max_send_wr, limits.max_qp_wr),
        ("max_send_sge", caps.max_send_sge, max_sge),
        ("max_inline_data", caps.max_inline_data, limits.max_inline_data.min(MAX_INLINE as u32)),
        ("max_recv_wr", caps.max_recv_wr, limits.max_qp_wr),
        ("max_recv_sge", caps.max_recv_sge, max_sge),
    ];
    for (name, asked, most) in &checks[..if receives { 5 } else { 3 }] {
        require!(asked <= most, EINVAL, "{name} is {asked}, and the device allows {most}");
    }
    Ok(())
}

/// The queues for the capabilities asked for. Like a ConnectX's, a gather list has whole blocks of 64 bytes, which
/// also take inline data: rdma_xclient sends inline without asking for any.
fn layout(caps: QpCaps, limits: &Limits, receives: bool) -> (SqSpec, Option<RqSpec>) {
    let max_sge = caps.max_send_sge.max(1);
    let max_inline = caps.max_inline_data.max(((max_sge * 16).next_multiple_of(64) - 4).min(limits.max_inline_data));
    let send = SqSpec { offset: 0, capacity: queue_depth(caps.max_send_wr, limits.max_qp_wr), max_sge, max_inline };
    let capacity = queue_depth(caps.max_recv_wr, limits.max_qp_wr);
    (send, receives.then_some(RqSpec { offset: 0, capacity, max_sge: caps.max_recv_sge.max(1), shared: false }))
}

impl Emulator {
    /// The key in `self.qps` of a context's handle.
    pub(super) fn qp_key(&self, id: ContextId, handle: Handle) -> Result<Handle, VerbError> {
        self.objects.check(id, Kind::Qp, handle).map(|()| *self.qp_aliases.get(&handle).unwrap_or(&handle))
    }

    pub(super) fn qp_mut(&mut self, key: Handle) -> &mut Qp {
        self.qps.get_mut(&key).expect("the QP was looked up")
    }

    pub(super) fn qp_numbered(&self, device: DeviceId, qpn: Qpn) -> Option<(Handle, &Qp)> {
        let key = *self.numbers.get(&(device, qpn.0))?;
        Some((key, self.qps.get(&key)?))
    }

    pub(super) fn create_qp(&mut self, id: ContextId, new: NewQp) -> Result<Queues, VerbError> {
        let (device, transport) = (self.contexts[&id].device, new.transport);
        let iwarp = self.is_iwarp(device);
        require!(!iwarp || transport == Transport::Rc, EOPNOTSUPP, "iWARP has RC queue pairs alone, not {transport}");
        require!(self.device(id).limits.max_qp != 0, EOPNOTSUPP, "the device is emulated for discovery alone");
        let xrc = matches!(transport, Transport::XrcSend | Transport::XrcRecv);
        require!(!xrc || self.device(id).limits.xrc, EOPNOTSUPP, "the device has no XRC");
        let (handle, domain, queues) = if transport == Transport::XrcRecv {
            let domain = self.xrc_domain(id, new.domain)?;
            (self.create_object(id, Kind::Qp, &[new.domain], 0)?, domain, None)
        } else {
            let (handle, queues) = self.create_queues(id, &new)?;
            (handle, queues.sender.pd, Some(queues))
        };
        let qpn = Qpn(self.new_number(device, handle));
        let reply = Queues {
            handle,
            number: qpn.0,
            gate: queues.as_ref().map(|queues| queues.block.offset),
            send: queues.as_ref().map(|queues| queues.sender.queue.spec),
            receive: queues.as_ref().and_then(|queues| Some(queues.receive.as_ref()?.spec)),
        };
        let qp = Qp {
            device,
            qpn,
            transport,
            domain,
            // iWARP's first state is Idle, which drivers show as INIT.
            state: if iwarp { QpState::Init } else { QpState::Reset },
            attrs: QpAttrs::default(),
            stamp: 0,
            users: vec![QpUser { handle, context: id, cookie: new.cookie }],
            queues,
            target: None,
            source: None,
            iwarp_peer: None,
            contacted: false,
            failure: None,
            progress: Progress::default(),
        };
        self.qps.insert(handle, qp);
        self.restamp(handle);
        Ok(reply)
    }

    fn create_queues(&mut self, id: ContextId, new: &NewQp) -> Result<(Handle, QpQueues), VerbError> {
        let pd = self.objects.domain(id, new.domain)?;
        let send_cq = new.send_cq.ok_or_else(|| verb_error!(EINVAL, "send_cq is NULL"))?;
        let (recv_cq, srq) = if new.transport == Transport::XrcSend {
            (None, None)
        } else {
            (Some(new.recv_cq.ok_or_else(|| verb_error!(EINVAL, "recv_cq is NULL"))?), new.srq)
        };
        [send_cq].into_iter().chain(recv_cq).try_for_each(|cq| self.objects.check(id, Kind::Cq, cq))?;
        if let Some(srq) = srq {
            require!(self.srq_of(id, srq)?.xrc.is_none(), EINVAL, "an XRC SRQ serves XRC_RECV queue pairs alone");
        }
        let (limits, receives) = (&self.device(id).limits, recv_cq.is_some() && srq.is_none());
        check_caps(new.caps, limits, receives)?;
        let (send, receive) = layout(new.caps, limits, receives);

        let parents: Vec<_> = [new.domain, send_cq].into_iter().chain(recv_cq).chain(srq).collect();
        let request_size = (48 + u64::from(send.max_inline).max(16 * u64::from(send.max_sge))).next_multiple_of(64);
        let locked = u64::from(send.capacity) * request_size + receive.map_or(0, receive_bytes);
        let handle = self.create_object(id, Kind::Qp, &parents, locked)?;
        let reads = self.read_rules(self.contexts[&id].device);
        let context = self.context_mut(id);
        let gate_size = size_of::<Gate>() as u64;
        let queues = context.allocate(gate_size + send.size() + receive.map_or(0, RqSpec::size)).and_then(|block| {
            let (side, offset) = (Arc::clone(&context.side), block.offset + gate_size);
            let gate = side.arena.one(block.offset).ok_or_else(unmappable)?;
            let queue = SendQueue::open(&side.arena, SqSpec { offset, ..send }).ok_or_else(unmappable)?;
            let receive = receive
                .and_then(|spec| ReceiveQueue::open(&side.arena, RqSpec { offset: offset + send.size(), ..spec }));
            let sender = Sender { side, queue, tag: new.send_tag, pd, reads };
            Ok(QpQueues { block, gate, sender, send_cq, receive, srq, recv_cq, receive_tag: new.receive_tag })
        });
        Ok((handle, queues.inspect_err(|_| self.forget_object(handle))?))
    }

    pub(super) fn open_qp(&mut self, id: ContextId, xrcd: Handle, qpn: Qpn, cookie: u64) -> Result<Queues, VerbError> {
        let domain = self.xrc_domain(id, xrcd)?;
        let found = self.qp_numbered(self.contexts[&id].device, qpn);
        let found = found.filter(|(_, qp)| qp.transport == Transport::XrcRecv && qp.domain == domain);
        let (key, _) = found.ok_or_else(|| verb_error!(EINVAL, "the XRC domain has no XRC_RECV qp {qpn}"))?;
        let handle = self.create_object(id, Kind::Qp, &[xrcd], 0)?;
        self.qp_aliases.insert(handle, key);
        self.qp_mut(key).users.push(QpUser { handle, context: id, cookie });
        Ok(Queues { handle, number: qpn.0, gate: None, send: None, receive: None })
    }

    pub(super) fn destroy_qp(&mut self, handle: Handle) -> EventCounts {
        let key = self.qp_aliases.remove(&handle).unwrap_or(handle);
        let users = &self.qps[&key].users;
        let index = users.iter().position(|user| user.handle == handle).expect("each handle is a user of its QP");
        if users.len() == 1 {
            self.disconnect_qp(key);
            self.restamp(key);
        }
        let user = self.qp_mut(key).users.remove(index);
        if self.qps[&key].users.is_empty() {
            self.remove_qp(key, user.context);
        }
        EventCounts { asynchronous: self.withdraw_events(user.context, user.cookie), completion: 0 }
    }

    fn remove_qp(&mut self, key: Handle, id: ContextId) {
        self.cancel_timer(key);
        self.groups.detach_all(key);
        let inbox = self.inbox_of(key);
        let Some(qp) = self.qps.remove(&key) else { return };
        let number = qp.qpn.0;
        self.numbers.remove(&(qp.device, number));
        let Some(queues) = qp.queues else { return };
        self.context_mut(id).retire(queues.block);
        self.context_mut(id).departing.extend(inbox.map(|inbox| (number, inbox)));
        self.after(self.users(id, Users::Of(number)), move |kernel| {
            kernel.contexts.entry(id).and_modify(|context| _ = context.departing.remove(&number));
        });
    }

    /// Makes the routes through a QP or an SRQ stale.
    pub(super) fn restamp(&mut self, handle: Handle) {
        let stamp = self.new_stamp();
        if let Some(srq) = self.srqs.get_mut(&handle) {
            srq.stamp = stamp;
            srq.gate.set(stamp, QpState::Rts);
        }
        let Some(qp) = self.qps.get_mut(&handle) else { return };
        qp.stamp = stamp;
        let source = qp.source;
        match &qp.queues {
            Some(queues) => queues.gate.set(stamp, qp.state),
            // It has no gate of its own, and its one requester has no source.
            None => source.into_iter().for_each(|source| self.restamp(source)),
        }
        source.into_iter().for_each(|source| self.wake_if_stalled(source));
    }

    /// Where a QP or an XRC SRQ takes its receives from.
    pub(super) fn inbox_of(&self, handle: Handle) -> Option<InboxSpec> {
        let of_srq = |owner: Handle, cq: Handle, tag: Tag| {
            let srq = self.srqs.get(&owner)?;
            Some(InboxSpec { owner, queue: srq.queue.spec, cq: self.cqs.get(&cq)?.ring.spec, tag, pd: srq.pd })
        };
        if let Some(xrc) = self.srqs.get(&handle).and_then(|srq| srq.xrc) {
            return of_srq(handle, xrc.cq, xrc.tag);
        }
        let qp = self.qps.get(&handle)?;
        let queues = qp.queues.as_ref()?;
        let (cq, tag) = (queues.recv_cq?, queues.receive_tag);
        match &queues.receive {
            Some(own) => {
                Some(InboxSpec { owner: handle, queue: own.spec, cq: self.cqs.get(&cq)?.ring.spec, tag, pd: qp.domain })
            }
            None => of_srq(queues.srq?, cq, tag),
        }
    }

    /// Sends an event to everybody who has the QP open.
    pub(super) fn raise_on_qp(&mut self, key: Handle, event: AsyncEvent) {
        let users: Vec<_> = self.qps[&key].users.iter().map(|user| (user.context, user.handle, user.cookie)).collect();
        for (id, handle, cookie) in users {
            self.raise(id, event, Some(handle), cookie);
        }
    }
}
