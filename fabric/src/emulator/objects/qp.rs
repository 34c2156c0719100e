//! Queue pairs: their making and their end.

use std::sync::Arc;

use super::context::unmappable;
use super::srq::{queue_depth, receive_bytes};
use super::users::{Settling, Users};
use super::{Change, Objects};
use crate::address::{Mtu, Qpn};
use crate::control::{CqId, EventCounts, Handle, Id, NewQp, PdId, QpId, QueueId, Queues, SrqId, XrcdId};
use crate::emulator::grace::{User, Wait};
use crate::engine::{InboxSpec, Sender};
use crate::shm::{Block, ContextId, Gate, ReceiveQueue, Ref, RqSpec, SendQueue, SqSpec, Tag};
use crate::topology::{DeviceId, Dialect, Features, Limits, PortId, efa};
use crate::verbs::{AsyncEvent, MAX_INLINE, MAX_SGE, Opcode, QpAttrs, QpCaps, QpState, Transport};
use crate::{VerbError, require, verb_error};

/// A handle on a QP. Only an `XRC_RECV` one can have several.
pub struct QpUser {
    pub handle: QpId,
    pub context: ContextId,
    cookie: u64,
}

/// The shared memory of any QP but an `XRC_RECV` one.
pub struct QpQueues {
    pub block: Block,
    pub gate: Ref<Gate>,
    pub sender: Sender,
    pub send_cq: CqId,
    pub receive: Option<ReceiveQueue>,
    pub srq: Option<SrqId>,
    pub recv_cq: Option<CqId>,
    pub receive_tag: Tag,
}

pub struct Qp {
    pub device: DeviceId,
    pub qpn: Qpn,
    pub transport: Transport,
    pub pd: PdId,
    /// What an `XRC_RECV` one has in place of a PD.
    pub xrcd: Option<XrcdId>,
    pub state: QpState,
    pub attrs: QpAttrs,
    pub stamp: u64,
    pub users: Vec<QpUser>,
    pub queues: Option<QpQueues>,
    /// The responder that this QP's sequence numbers run in step with, and the requester that does with this one.
    pub target: Option<QpId>,
    pub source: Option<QpId>,
    /// Where iWARP's connection manager has connected it to.
    pub iwarp_peer: Option<PortId>,
    /// Whether a packet has reached it since it left RESET.
    pub contacted: bool,
    /// Why it is in ERR or SQE.
    pub failure: Option<String>,
    /// The waits for senders to leave it. Its queues hold still until there are none.
    pub settling: u32,
}

impl Qp {
    /// The context that made it, or the oldest that still has it open.
    pub fn context(&self) -> ContextId {
        self.users[0].context
    }

    pub fn sender(&self) -> Option<&Sender> {
        self.queues.as_ref().map(|queues| &queues.sender)
    }

    pub fn port(&self) -> PortId {
        PortId { device: self.device, number: self.attrs.port.max(1) }
    }

    pub fn is_connected(&self) -> bool {
        !self.transport.is_datagram() && self.attrs.path_mtu != 0
    }

    pub fn path_mtu(&self) -> Mtu {
        Mtu::from_code(self.attrs.path_mtu).unwrap_or(Mtu::B256)
    }
}

/// The most requests of a receive queue, and the most entries of each.
fn receive_limits(limits: &Limits) -> (u32, u32) {
    match limits.dialect {
        Dialect::Efa => (efa::MAX_RECV_WR, efa::MAX_RECV_SGE),
        _ => (limits.max_qp_wr, limits.max_sge.min(MAX_SGE as u32)),
    }
}

fn check_caps(caps: QpCaps, limits: &Limits, receives: bool) -> Result<(), VerbError> {
    let (max_sge, (max_recv_wr, max_recv_sge)) = (limits.max_sge.min(MAX_SGE as u32), receive_limits(limits));
    let checks = [
        ("max_send_wr", caps.max_send_wr, limits.max_qp_wr),
        ("max_send_sge", caps.max_send_sge, max_sge),
        ("max_inline_data", caps.max_inline_data, limits.max_inline_data.min(MAX_INLINE as u32)),
        ("max_recv_wr", caps.max_recv_wr, max_recv_wr),
        ("max_recv_sge", caps.max_recv_sge, max_recv_sge),
    ];
    for (name, asked, most) in &checks[..if receives { 5 } else { 3 }] {
        require!(asked <= most, EINVAL, "{name} is {asked}, and the device allows {most}");
    }
    Ok(())
}

/// To mlx5, `max_qp_wr` counts blocks of 64 bytes. A request takes as many as the largest that its QP could post, and
/// without `send_ops_flags` that is a bind. The sizes are those of rdma-core's `mlx5_calc_sq_size`.
fn check_mlx5_send_queue(new: &NewQp, limits: &Limits) -> Result<(), VerbError> {
    let posts =
        |opcodes: &[Opcode]| opcodes.iter().any(|it| new.opcodes.is_none_or(|bits| bits >> *it as u32 & 1 != 0));
    let xrc = if new.transport == Transport::XrcSend { 16 } else { 0 };
    let headers: u64 = match new.transport {
        Transport::Ud => 64,
        _ if posts(&[Opcode::BindMw, Opcode::LocalInv]) => 192,
        _ if posts(&[Opcode::CompareSwap, Opcode::FetchAdd]) => 48 + xrc,
        _ if posts(&[Opcode::Write, Opcode::WriteWithImm, Opcode::Read]) => 32 + xrc,
        _ => 16 + xrc,
    };
    let QpCaps { max_send_wr, max_send_sge, max_inline_data, .. } = new.caps;
    let inline = if max_inline_data == 0 { 0 } else { 4 + u64::from(max_inline_data) };
    let blocks = (headers + inline.max(16 * u64::from(max_send_sge))).div_ceil(64);
    let most = u64::from(limits.max_qp_wr) / blocks;
    require!(
        u64::from(max_send_wr) <= most,
        EINVAL,
        "max_send_wr is {max_send_wr}, and with {blocks} blocks for each request the device allows {most}"
    );
    Ok(())
}

/// The queues for the capabilities asked for. Like a ConnectX's, a gather list has whole blocks of 64 bytes, which
/// also take inline data: rdma_xclient sends inline without asking for any.
fn layout(caps: QpCaps, limits: &Limits, receives: bool) -> (SqSpec, Option<RqSpec>) {
    let max_sge = caps.max_send_sge.max(1);
    let max_inline = caps.max_inline_data.max(((max_sge * 16).next_multiple_of(64) - 4).min(limits.max_inline_data));
    let send = SqSpec { offset: 0, capacity: queue_depth(caps.max_send_wr, limits.max_qp_wr), max_sge, max_inline };
    let capacity = queue_depth(caps.max_recv_wr, receive_limits(limits).0);
    (send, receives.then_some(RqSpec { offset: 0, capacity, max_sge: caps.max_recv_sge.max(1), shared: false }))
}

impl Objects {
    /// The QP that a handle stands for: itself, unless it came from `ibv_open_qp`.
    pub(super) fn shared_qp(&self, handle: QpId) -> QpId {
        self.qp_aliases.get(&handle).copied().unwrap_or(handle)
    }

    /// Checks a context's handle, and gives the QP that it stands for.
    pub fn qp_of(&self, id: ContextId, handle: QpId) -> Result<QpId, VerbError> {
        self.registry.check(id, handle).map(|()| self.shared_qp(handle))
    }

    pub fn find_qp(&self, qp_id: QpId) -> Option<&Qp> {
        self.qps.get(&qp_id)
    }

    /// A QP that is known to exist.
    pub fn qp(&self, qp_id: QpId) -> &Qp {
        &self.qps[&qp_id]
    }

    pub fn all_qps(&self) -> impl Iterator<Item = (QpId, &Qp)> {
        self.qps.iter().map(|(id, qp)| (*id, qp))
    }

    pub(super) fn qp_mut(&mut self, qp_id: QpId) -> &mut Qp {
        self.qps.get_mut(&qp_id).expect("the QP was looked up")
    }

    pub fn qp_numbered(&self, device: DeviceId, qpn: Qpn) -> Option<(QpId, &Qp)> {
        let QueueId::Qp(qp_id) = *self.numbers.get(&(device, qpn.0))? else { return None };
        Some((qp_id, self.qps.get(&qp_id)?))
    }

    pub fn create_qp(&mut self, id: ContextId, new: NewQp) -> Result<Queues, VerbError> {
        let (device, transport) = (self.contexts[&id].device, new.transport);
        let iwarp = self.contexts[&id].iwarp;
        require!(!iwarp || transport == Transport::Rc, EOPNOTSUPP, "iWARP has RC queue pairs alone, not {transport}");
        require!(self.limits(id).max_qp != 0, EOPNOTSUPP, "the device has no queue pairs: its max_qp is 0");
        let is_efa = self.limits(id).dialect == Dialect::Efa;
        require!(!is_efa || transport.is_datagram(), EOPNOTSUPP, "EFA has UD and SRD alone, not {transport}");
        require!(is_efa || transport != Transport::Srd, EOPNOTSUPP, "only EFA has SRD");
        let xrc = matches!(transport, Transport::XrcSend | Transport::XrcRecv);
        require!(!xrc || self.limits(id).xrc, EOPNOTSUPP, "the device has no XRC");
        let (handle, xrcd, queues) = if transport == Transport::XrcRecv {
            let xrcd = self.xrc_domain(id, XrcdId::of(new.domain))?;
            (self.create(id, &[new.domain], 0)?, Some(xrcd), None)
        } else {
            let (handle, queues) = self.create_queues(id, &new)?;
            (handle, None, Some(queues))
        };
        let qpn = Qpn(self.new_number(id, QueueId::Qp(handle)));
        let reply = Queues {
            handle: handle.into(),
            number: qpn.0,
            gate: queues.as_ref().map(|queues| queues.block.offset),
            send: queues.as_ref().map(|queues| queues.sender.queue.spec),
            receive: queues.as_ref().and_then(|queues| Some(queues.receive.as_ref()?.spec)),
        };
        let qp = Qp {
            device,
            qpn,
            transport,
            pd: queues.as_ref().map(|queues| queues.sender.pd).unwrap_or_default(),
            xrcd,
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
            settling: 0,
        };
        self.qps.insert(handle, qp);
        if transport == Transport::Srd {
            self.context_mut(id).srd_qps.push(handle);
        }
        self.restamp_qp(handle);
        Ok(reply)
    }

    fn create_queues(&mut self, id: ContextId, new: &NewQp) -> Result<(QpId, QpQueues), VerbError> {
        let pd = self.registry.domain(id, PdId::of(new.domain))?;
        let send_cq = new.send_cq.ok_or_else(|| verb_error!(EINVAL, "send_cq is NULL"))?;
        let (recv_cq, srq) = if new.transport == Transport::XrcSend {
            (None, None)
        } else {
            (Some(new.recv_cq.ok_or_else(|| verb_error!(EINVAL, "recv_cq is NULL"))?), new.srq)
        };
        [send_cq].into_iter().chain(recv_cq).try_for_each(|cq| self.registry.check(id, cq))?;
        if let Some(srq) = srq {
            require!(self.srq_of(id, srq)?.xrc.is_none(), EINVAL, "an XRC SRQ serves XRC_RECV queue pairs alone");
        }
        let (limits, receives) = (self.limits(id), recv_cq.is_some() && srq.is_none());
        check_caps(new.caps, limits, receives)?;
        if limits.dialect == Dialect::Mlx5 {
            check_mlx5_send_queue(new, limits)?;
        }
        require!(
            new.transport != Transport::Uc || !limits.lacks.contains(Features::UC),
            EOPNOTSUPP,
            "this model's driver has no UC"
        );
        let (send, receive) = layout(new.caps, limits, receives);

        let parents: Vec<_> =
            [Some(new.domain), Some(send_cq.into()), recv_cq.map(Handle::from), srq.map(Handle::from)]
                .into_iter()
                .flatten()
                .collect();
        let request_size = (48 + u64::from(send.max_inline).max(16 * u64::from(send.max_sge))).next_multiple_of(64);
        let locked = u64::from(send.capacity) * request_size + receive.map_or(0, receive_bytes);
        let handle: QpId = self.create(id, &parents, locked)?;
        let reads = self.contexts[&id].read_rules();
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

    pub fn open_qp(&mut self, id: ContextId, xrcd: XrcdId, qpn: Qpn, cookie: u64) -> Result<Queues, VerbError> {
        let domain = self.xrc_domain(id, xrcd)?;
        let found = self.qp_numbered(self.contexts[&id].device, qpn);
        let found = found.filter(|(_, qp)| qp.xrcd == Some(domain));
        let (qp_id, _) = found.ok_or_else(|| verb_error!(EINVAL, "the XRC domain has no XRC_RECV qp {qpn}"))?;
        let handle = self.create(id, &[xrcd.into()], 0)?;
        self.qp_aliases.insert(handle, qp_id);
        self.qp_mut(qp_id).users.push(QpUser { handle, context: id, cookie });
        Ok(Queues { handle: handle.into(), number: qpn.0, gate: None, send: None, receive: None })
    }

    pub(super) fn destroy_qp(&mut self, handle: QpId) -> (EventCounts, Wait) {
        let qp_id = self.qp_aliases.remove(&handle).unwrap_or(handle);
        let users = &mut self.qp_mut(qp_id).users;
        let Some(index) = users.iter().position(|user| user.handle == handle) else { return Default::default() };
        let (context, cookie) = (users[index].context, users[index].cookie);
        let wait = if users.len() == 1 {
            self.remove_qp(qp_id, context)
        } else {
            users.remove(index);
            Wait::default()
        };
        (EventCounts { asynchronous: self.withdraw_events(context, None, cookie), completion: 0 }, wait)
    }

    fn remove_qp(&mut self, qp_id: QpId, id: ContextId) -> Wait {
        let wait = self.shut_out_senders(qp_id);
        self.changes.push_back(Change::Destroyed(qp_id));
        self.groups.detach_all(qp_id);
        let inbox = self.inbox_of(QueueId::Qp(qp_id));
        let Some(qp) = self.qps.remove(&qp_id) else { return wait };
        let number = qp.qpn.0;
        self.numbers.remove(&(qp.device, number));
        let context = self.context_mut(id);
        qp.queues.into_iter().for_each(|queues| context.retire(queues.block));
        context.departing.extend(inbox.map(|inbox| (number, inbox)));
        self.once_left(wait, Settling::Departed(id, number))
    }

    /// Ends a QP's connection and its routes, and gives the senders that are still inside.
    pub(super) fn shut_out_senders(&mut self, qp_id: QpId) -> Wait {
        let source = self.qps[&qp_id].source;
        self.restamp_qp(qp_id);
        self.disconnect_qp(qp_id);
        let qp = &self.qps[&qp_id];
        match source.filter(|_| qp.queues.is_none()).and_then(|source| self.qps.get(&source)?.sender()) {
            // A sender through an `XRC_RECV` QP names only the SRQ that it is in.
            Some(sender) => User::all_in(&sender.side).collect(),
            None => self.users(qp.context(), Users::Of(qp.qpn.0)),
        }
    }

    /// Makes the routes through a QP or an SRQ stale.
    pub(super) fn restamp(&mut self, queue: QueueId) {
        match queue {
            QueueId::Qp(qp_id) => self.restamp_qp(qp_id),
            QueueId::Srq(srq) => {
                let stamp = self.new_stamp();
                let Some(srq) = self.srqs.get_mut(&srq) else { return };
                srq.stamp = stamp;
                srq.gate.set(stamp, QpState::Rts);
            }
        }
    }

    pub fn restamp_qp(&mut self, qp_id: QpId) {
        let stamp = self.new_stamp();
        let Some(qp) = self.qps.get_mut(&qp_id) else { return };
        qp.stamp = stamp;
        let source = qp.source;
        match &qp.queues {
            Some(queues) => queues.gate.set(stamp, qp.state),
            // It has no gate of its own, and its one requester has no source.
            None => source.into_iter().for_each(|source| self.restamp_qp(source)),
        }
        self.changes.extend(source.map(Change::Peer));
    }

    /// Where a QP or an XRC SRQ takes its receives from.
    pub fn inbox_of(&self, owner: QueueId) -> Option<InboxSpec> {
        let (srq, cq, tag) = match owner {
            QueueId::Srq(srq) => self.srqs.get(&srq)?.xrc.map(|xrc| (srq, xrc.cq, xrc.tag))?,
            QueueId::Qp(qp_id) => {
                let qp = self.qps.get(&qp_id)?;
                let queues = qp.queues.as_ref()?;
                let (cq, tag) = (queues.recv_cq?, queues.receive_tag);
                if let Some(own) = &queues.receive {
                    return Some(InboxSpec {
                        owner,
                        queue: own.spec,
                        cq: self.cqs.get(&cq)?.ring.spec,
                        tag,
                        pd: qp.pd,
                    });
                }
                (queues.srq?, cq, tag)
            }
        };
        let (shared, cq) = (self.srqs.get(&srq)?, self.cqs.get(&cq)?.ring.spec);
        Some(InboxSpec { owner: QueueId::Srq(srq), queue: shared.queue.spec, cq, tag, pd: shared.pd })
    }

    /// The queue that a QP's receives are posted to: its own, or its SRQ's.
    pub fn receives_of<'a>(&'a self, qp: &'a Qp) -> Option<&'a ReceiveQueue> {
        let queues = qp.queues.as_ref()?;
        queues.receive.as_ref().or_else(|| Some(&self.srqs.get(&queues.srq?)?.queue))
    }

    /// Sends an event to everybody who has the QP open.
    pub(super) fn raise_on_qp(&mut self, qp_id: QpId, event: AsyncEvent) {
        let users: Vec<_> =
            self.qps[&qp_id].users.iter().map(|user| (user.context, user.handle, user.cookie)).collect();
        for (id, handle, cookie) in users {
            self.raise(id, event, Some(handle.into()), cookie);
        }
    }
}
