//! A queue pair's state and attributes.

use super::qp::Qp;
use super::users::Settling;
use super::{Change, Objects};
use crate::address::AddressVector;
use crate::address::{Mtu, Psn, Qpn};
use crate::cm::IwarpEnd;
use crate::emulator::grace::Wait;
use crate::ids::QpId;
use crate::network::Network;
use crate::shm::{ContextId, Next};
use crate::topology::Features;
use crate::verbs::{Access, AsyncEvent, AttrMask as M, QpAttrs, QpState, Transport, transition};
use crate::{VerbError, require, verb_error};

const MASK_24: u32 = 0xff_ffff;
const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

/// Copies the attributes in `mask`.
fn merge(attrs: &mut QpAttrs, new: &QpAttrs, mask: M) {
    macro_rules! copy {
        ($($bit:ident => $field:ident $(= $value:expr)?,)+) => {$(
            if mask.contains(M::$bit) {
                attrs.$field = new.$field;
                $(attrs.$field = $value;)?
            }
        )+};
    }
    copy! {
        ACCESS_FLAGS => access,
        PKEY_INDEX => pkey_index,
        PORT => port,
        QKEY => qkey,
        AV => av,
        PATH_MTU => path_mtu,
        TIMEOUT => timeout,
        // The adapter's fields have three bits, and its driver does not check.
        RETRY_CNT => retry_cnt = attrs.retry_cnt & 7,
        RNR_RETRY => rnr_retry = attrs.rnr_retry & 7,
        RQ_PSN => rq_psn = Psn(attrs.rq_psn.0 & MASK_24),
        SQ_PSN => sq_psn = Psn(attrs.sq_psn.0 & MASK_24),
        DEST_QPN => dest_qpn = Qpn(attrs.dest_qpn.0 & MASK_24),
        MAX_QP_RD_ATOMIC => max_rd_atomic,
        MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        MIN_RNR_TIMER => min_rnr_timer,
    }
}

impl Objects {
    pub fn query_qp(&self, qp_id: QpId) -> QpAttrs {
        let qp = &self.qps[&qp_id];
        let next_psn = |qp: &Qp| Some(qp.queues.as_ref()?.sender.queue.psn());
        QpAttrs {
            state: qp.state as u32,
            cur_state: qp.state as u32,
            sq_psn: next_psn(qp).unwrap_or(qp.attrs.sq_psn),
            rq_psn: qp.source.and_then(|source| next_psn(&self.qps[&source])).unwrap_or(qp.attrs.rq_psn),
            ..qp.attrs
        }
    }

    /// The wait is for the senders that a move to ERR or RESET has shut out.
    pub fn modify_qp(&mut self, network: &Network, qp_id: QpId, attrs: &QpAttrs, mask: M) -> Result<Wait, VerbError> {
        let qp = &self.qps[&qp_id];
        // Linux drops the attributes of the half that an XRC QP lacks, and perftest passes RC's masks.
        let mask = match qp.transport {
            Transport::XrcSend => mask - M::MAX_DEST_RD_ATOMIC - M::MIN_RNR_TIMER,
            Transport::XrcRecv => mask - M::MAX_QP_RD_ATOMIC - M::RETRY_CNT - M::RNR_RETRY,
            _ => mask,
        };
        let unknown = mask - M::all();
        require!(unknown.is_empty(), EOPNOTSUPP, "the mask has the unsupported bits {:#x}", unknown.bits());
        let asked =
            QpState::from_code(attrs.state).ok_or_else(|| verb_error!(EINVAL, "{} is no QP state", attrs.state));
        let next = if mask.contains(M::STATE) { asked? } else { qp.state };
        if self.contexts[&qp.context()].iwarp {
            return self.modify_iwarp_qp(network, qp_id, attrs, mask, next);
        }
        let attrs = &QpAttrs { av: Self::check_addressing(network, qp, attrs, mask, next)?, ..*attrs };
        let claimed = QpState::from_code(attrs.cur_state).filter(|_| mask.contains(M::CUR_STATE));
        require!(
            claimed.is_none_or(|claimed| claimed == qp.state),
            EINVAL,
            "cur_qp_state is wrong: the QP is in {}",
            qp.state
        );
        transition::check(qp.state, next, qp.transport, mask)?;
        let drains = !self.limits(qp.context()).lacks.contains(Features::SQD);
        require!(drains || next != QpState::Sqd, EINVAL, "this model's driver has no SQD state");
        Self::check_values(network, qp, attrs, mask)?;
        require!(
            !qp.attrs.sq_draining || !matches!(next, QpState::Sqd | QpState::Rts),
            EINVAL,
            "the send queue is still draining"
        );

        let qp = self.qp_mut(qp_id);
        if (qp.transport, qp.state) == (Transport::Srd, QpState::Reset) {
            // For ever, unless the program says otherwise.
            qp.attrs.rnr_retry = 7;
        }
        merge(&mut qp.attrs, attrs, mask);
        if let Some(queues) = qp.queues.as_ref().filter(|_| mask.contains(M::SQ_PSN)) {
            queues.sender.queue.set_psn(qp.attrs.sq_psn);
        }
        if (qp.state, next) == (QpState::Rts, QpState::Sqd) {
            qp.attrs.sq_draining = true;
            qp.attrs.notify_drained = mask.contains(M::EN_SQD_ASYNC_NOTIFY) && attrs.notify_drained;
        }
        Ok(self.enter_state(qp_id, next))
    }

    /// The checks that Linux's core makes before the table of transitions. Gives the address as it resolves it.
    fn check_addressing(
        network: &Network,
        qp: &Qp,
        attrs: &QpAttrs,
        mask: M,
        next: QpState,
    ) -> Result<AddressVector, VerbError> {
        let mut av = attrs.av;
        let number =
            if mask.contains(M::PORT) { network.port_of(qp.device, attrs.port)?.0.number } else { qp.attrs.port };
        if mask.contains(M::AV) {
            let (port, _) = network.port_of(qp.device, attrs.av.port)?;
            let mismatch = next == QpState::Rtr && number != 0 && number != port.number;
            require!(!mismatch, EINVAL, "ah_attr.port_num is {}, and the QP is on port {number}", port.number);
            av = network.resolve_address(port, &av)?;
        }
        require!(
            !mask.contains(M::ALT_PATH),
            EINVAL,
            "the device has no alternate paths: it lacks IBV_DEVICE_AUTO_PATH_MIG"
        );
        let migrates = mask.contains(M::PATH_MIG_STATE) && attrs.path_mig_state != 0;
        require!(!migrates, EINVAL, "path_mig_state must be IBV_MIG_MIGRATED, since the QP has no alternate path");
        Ok(av)
    }

    fn check_values(network: &Network, qp: &Qp, attrs: &QpAttrs, mask: M) -> Result<(), VerbError> {
        let limits = &network.topology().device(qp.device).limits;
        let (_, port) =
            network.port_of(qp.device, if mask.contains(M::PORT) { attrs.port } else { qp.port().number })?;
        let checks = [
            (M::PKEY_INDEX, "pkey_index", attrs.pkey_index.into(), u32::from(port.pkey_table_len.saturating_sub(1))),
            (M::MAX_QP_RD_ATOMIC, "max_rd_atomic", attrs.max_rd_atomic.into(), limits.max_qp_init_rd_atom),
            (M::MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", attrs.max_dest_rd_atomic.into(), limits.max_qp_rd_atom),
            (M::TIMEOUT, "timeout", attrs.timeout.into(), 31),
            (M::MIN_RNR_TIMER, "min_rnr_timer", u32::from(attrs.min_rnr_timer), 31),
        ];
        for (bit, name, value, most) in checks {
            require!(!mask.contains(bit) || value <= most, EINVAL, "{name} is {value}, and can be {most} at most");
        }
        let fits = Mtu::from_code(attrs.path_mtu).is_some_and(|mtu| mtu <= port.max_mtu);
        require!(
            !mask.contains(M::PATH_MTU) || fits,
            EINVAL,
            "path_mtu is {}, and must be from 1 to {}",
            attrs.path_mtu,
            port.max_mtu as u8
        );
        Ok(())
    }

    /// iWARP's drivers ignore the table: the connection manager makes a QP ready, and SQD closes its connection.
    fn modify_iwarp_qp(
        &mut self,
        network: &Network,
        qp_id: QpId,
        attrs: &QpAttrs,
        mask: M,
        next: QpState,
    ) -> Result<Wait, VerbError> {
        if mask.contains(M::PORT) {
            network.port_of(self.qps[&qp_id].device, attrs.port)?;
        }
        let qp = self.qp_mut(qp_id);
        if qp.iwarp_peer.is_none() {
            merge(&mut qp.attrs, attrs, mask & (M::PORT | M::ACCESS_FLAGS));
        }
        Ok(match next {
            QpState::Sqd | QpState::Sqe | QpState::Error => {
                self.fail_qp(qp_id, None, "the program closed the connection")
            }
            QpState::Reset => self.enter_state(qp_id, next),
            _ if qp.iwarp_peer.is_none() && qp.state != QpState::Error => self.enter_state(qp_id, next),
            _ => Wait::default(),
        })
    }

    /// Makes an iWARP queue pair one end of a connection.
    pub fn connect_iwarp_qp(&mut self, network: &Network, qp_id: QpId, own: IwarpEnd, peer: IwarpEnd) {
        let mtu = network.topology().port(own.port).active_mtu.min(network.topology().port(peer.port).active_mtu);
        let qp = self.qp_mut(qp_id);
        qp.iwarp_peer = Some(peer.port);
        qp.attrs = QpAttrs {
            port: own.port.number,
            dest_qpn: peer.qpn,
            path_mtu: mtu as u32,
            access: REMOTE,
            max_rd_atomic: own.initiator_depth,
            max_dest_rd_atomic: own.responder_resources,
            // TCP gives up after some seconds too.
            timeout: 18,
            retry_cnt: 7,
            ..QpAttrs::default()
        };
        qp.queues.iter().for_each(|queues| queues.sender.queue.set_psn(Psn(0)));
        self.enter_state(qp_id, QpState::Rts);
    }

    fn enter_state(&mut self, qp_id: QpId, next: QpState) -> Wait {
        match next {
            QpState::Error => self.fail_qp(qp_id, None, "the program moved it there"),
            QpState::Reset => self.reset_qp(qp_id),
            _ => {
                self.qp_mut(qp_id).state = next;
                self.restamp_qp(qp_id);
                self.changes.push_back(Change::State(qp_id));
                Wait::default()
            }
        }
    }

    /// Moves a QP to ERR. It flushes once the senders have left it, which is what the wait is for.
    pub fn fail_qp(&mut self, qp_id: QpId, event: Option<AsyncEvent>, cause: &str) -> Wait {
        let Some(qp) = self.qps.get_mut(&qp_id).filter(|qp| !matches!(qp.state, QpState::Error | QpState::Reset))
        else {
            return Wait::default();
        };
        qp.state = QpState::Error;
        qp.failure = Some(cause.into());
        qp.attrs.sq_draining = false;
        qp.settling += 1;
        let wait = self.shut_out_senders(qp_id);
        event.into_iter().for_each(|event| self.raise_on_qp(qp_id, event));
        self.once_left(wait, Settling::Failed(qp_id))
    }

    /// A request has failed. That ends a reliable connection, and stops only the send queue of another QP.
    pub fn fail_send_queue(&mut self, qp_id: QpId, cause: &str) {
        let qp = self.qp_mut(qp_id);
        if qp.transport.is_reliable() {
            self.fail_qp(qp_id, None, cause);
        } else if qp.state != QpState::Error {
            qp.failure = Some(cause.into());
            self.enter_state(qp_id, QpState::Sqe);
        }
    }

    /// No request of the QP is under way any more, which ends a move to SQD.
    pub fn finish_draining(&mut self, qp_id: QpId) {
        let attrs = &mut self.qp_mut(qp_id).attrs;
        if std::mem::take(&mut attrs.sq_draining) && attrs.notify_drained {
            self.raise_on_qp(qp_id, AsyncEvent::SqDrained);
        }
    }

    pub(super) fn finish_failure(&mut self, qp_id: QpId) {
        let qp = &self.qps[&qp_id];
        if qp.state == QpState::Error && qp.queues.as_ref().is_some_and(|queues| queues.srq.is_some()) {
            self.raise_on_qp(qp_id, AsyncEvent::QpLastWqeReached);
        }
    }

    fn reset_qp(&mut self, qp_id: QpId) -> Wait {
        self.qp_mut(qp_id).state = QpState::Reset;
        let wait = self.shut_out_senders(qp_id);
        let qp = self.qp_mut(qp_id);
        qp.attrs = QpAttrs::default();
        qp.contacted = false;
        qp.failure = None;
        qp.settling += 1;
        self.changes.push_back(Change::Reset(qp_id));
        self.once_left(wait, Settling::Reset(qp_id))
    }

    /// Discards what was posted.
    pub(super) fn finish_reset(&mut self, qp_id: QpId) {
        let Some(queues) = &self.qps[&qp_id].queues else { return };
        queues.sender.queue.skip_to(queues.sender.queue.pending().1);
        queues.sender.queue.set_psn(Psn(0));
        let Some(queue) = &queues.receive else { return };
        for _ in 0..queue.spec.capacity {
            let Next::Ready(claim) = queue.next() else { break };
            queue.claim(claim, ContextId::KERNEL);
            queue.pass(claim.position);
        }
    }

    /// Parts a QP from its peer, whose sequence numbers stay where they are.
    pub(super) fn disconnect_qp(&mut self, qp_id: QpId) {
        let qp = &self.qps[&qp_id];
        for (requester, responder) in [(Some(qp_id), qp.target), (qp.source, Some(qp_id))] {
            if let (Some(requester), Some(responder)) = (requester, responder) {
                self.qp_mut(responder).attrs.rq_psn = self.query_qp(responder).rq_psn;
                self.restamp_qp(responder);
                (self.qp_mut(requester).target, self.qp_mut(responder).source) = (None, None);
            }
        }
        let qp = self.qp_mut(qp_id);
        if qp.iwarp_peer.take().is_some() {
            let end = (qp.port(), qp.qpn);
            self.closed_iwarp.push(end);
        }
    }

    /// What a responder lets requests do. Without resources for them, it takes no reads or atomics.
    pub fn remote_access(&self, qp: &Qp) -> Access {
        let fetches = qp.attrs.max_dest_rd_atomic != 0 && qp.transport != Transport::Uc;
        let mut served = if fetches { REMOTE } else { Access::REMOTE_WRITE };
        if !self.limits(qp.context()).atomics {
            served -= Access::REMOTE_ATOMIC;
        }
        qp.attrs.access & served
    }
}
