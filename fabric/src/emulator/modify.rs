//! A queue pair's state and attributes.

use super::Emulator;
use super::grace::Users;
use super::qp::Qp;
use crate::address::{Mtu, Psn, Qpn};
use crate::control::Handle;
use crate::shm::{ContextId, Next};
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

impl Emulator {
    pub(super) fn query_qp(&self, key: Handle) -> QpAttrs {
        let qp = &self.qps[&key];
        let next_psn = |qp: &Qp| Some(qp.queues.as_ref()?.sender.queue.psn());
        QpAttrs {
            state: qp.state as u32,
            cur_state: qp.state as u32,
            sq_psn: next_psn(qp).unwrap_or(qp.attrs.sq_psn),
            rq_psn: qp.source.and_then(|source| next_psn(&self.qps[&source])).unwrap_or(qp.attrs.rq_psn),
            ..qp.attrs
        }
    }

    pub(super) fn modify_qp(&mut self, key: Handle, attrs: &QpAttrs, mask: M) -> Result<(), VerbError> {
        let qp = &self.qps[&key];
        // The kernel drops the attributes of the half that an XRC QP lacks, and perftest passes RC's masks.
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
        if self.is_iwarp(qp.device) {
            return self.modify_iwarp_qp(key, attrs, mask, next);
        }
        self.check_addressing(qp, attrs, mask, next)?;
        let claimed = QpState::from_code(attrs.cur_state).filter(|_| mask.contains(M::CUR_STATE));
        require!(
            claimed.is_none_or(|claimed| claimed == qp.state),
            EINVAL,
            "cur_qp_state is wrong: the QP is in {}",
            qp.state
        );
        transition::check(qp.state, next, qp.transport, mask)?;
        self.check_values(qp, attrs, mask)?;
        require!(
            !qp.attrs.sq_draining || !matches!(next, QpState::Sqd | QpState::Rts),
            EINVAL,
            "the send queue is still draining"
        );

        let qp = self.qp_mut(key);
        merge(&mut qp.attrs, attrs, mask);
        if let Some(queues) = qp.queues.as_ref().filter(|_| mask.contains(M::SQ_PSN)) {
            queues.sender.queue.set_psn(qp.attrs.sq_psn);
        }
        if (qp.state, next) == (QpState::Rts, QpState::Sqd) {
            qp.attrs.sq_draining = true;
            qp.attrs.notify_drained = mask.contains(M::EN_SQD_ASYNC_NOTIFY) && attrs.notify_drained;
        }
        self.enter_state(key, next);
        Ok(())
    }

    /// The checks that the kernel's core makes before the table of transitions.
    fn check_addressing(&self, qp: &Qp, attrs: &QpAttrs, mask: M, next: QpState) -> Result<(), VerbError> {
        let number = if mask.contains(M::PORT) { self.port_of(qp.device, attrs.port)?.0.number } else { qp.attrs.port };
        if mask.contains(M::AV) {
            let (port, _) = self.port_of(qp.device, attrs.av.port)?;
            let mismatch = next == QpState::Rtr && number != 0 && number != port.number;
            require!(!mismatch, EINVAL, "ah_attr.port_num is {}, and the QP is on port {number}", port.number);
            self.network.check_address(port, &attrs.av)?;
        }
        require!(
            !mask.contains(M::ALT_PATH),
            EINVAL,
            "the device has no alternate paths: it lacks IBV_DEVICE_AUTO_PATH_MIG"
        );
        let migrates = mask.contains(M::PATH_MIG_STATE) && attrs.path_mig_state != 0;
        require!(!migrates, EINVAL, "path_mig_state must be IBV_MIG_MIGRATED, since the QP has no alternate path");
        Ok(())
    }

    fn check_values(&self, qp: &Qp, attrs: &QpAttrs, mask: M) -> Result<(), VerbError> {
        let limits = &self.topology().device(qp.device).limits;
        let (_, port) = self.port_of(qp.device, if mask.contains(M::PORT) { attrs.port } else { qp.port().number })?;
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
        require!(
            !mask.contains(M::QKEY) || attrs.qkey >> 31 == 0,
            EPERM,
            "qkey {:#x} has its top bit set, which takes privilege",
            attrs.qkey
        );
        Ok(())
    }

    /// iWARP's drivers ignore the table: the connection manager makes a QP ready, and SQD closes its connection.
    fn modify_iwarp_qp(&mut self, key: Handle, attrs: &QpAttrs, mask: M, next: QpState) -> Result<(), VerbError> {
        if mask.contains(M::PORT) {
            self.port_of(self.qps[&key].device, attrs.port)?;
        }
        let qp = self.qp_mut(key);
        if qp.iwarp_peer.is_none() {
            merge(&mut qp.attrs, attrs, mask & (M::PORT | M::ACCESS_FLAGS));
        }
        match next {
            QpState::Sqd | QpState::Sqe | QpState::Error => {
                self.fail_qp(key, None, "the program closed the connection")
            }
            QpState::Reset => self.enter_state(key, next),
            _ if qp.iwarp_peer.is_none() && qp.state != QpState::Error => self.enter_state(key, next),
            _ => {}
        }
        Ok(())
    }

    /// Makes an iWARP queue pair one end of a connection.
    pub(super) fn connect_iwarp_qp(&mut self, key: Handle, own: crate::cm::IwarpEnd, peer: crate::cm::IwarpEnd) {
        let mtu = self.topology().port(own.port).active_mtu.min(self.topology().port(peer.port).active_mtu);
        let qp = self.qp_mut(key);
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
        self.enter_state(key, QpState::Rts);
    }

    pub(super) fn enter_state(&mut self, key: Handle, next: QpState) {
        match next {
            QpState::Error => self.fail_qp(key, None, "the program moved it there"),
            QpState::Reset => self.reset_qp(key),
            _ => {
                self.qp_mut(key).state = next;
                self.restamp(key);
                self.wake(key);
            }
        }
    }

    /// Moves a QP to ERR. It flushes once the senders have left it.
    pub(super) fn fail_qp(&mut self, key: Handle, event: Option<AsyncEvent>, cause: &str) {
        let Some(qp) = self.qps.get_mut(&key).filter(|qp| !matches!(qp.state, QpState::Error | QpState::Reset)) else {
            return;
        };
        (qp.state, qp.failure, qp.attrs.sq_draining) = (QpState::Error, Some(cause.into()), false);
        self.restamp(key);
        self.disconnect_qp(key);
        event.into_iter().for_each(|event| self.raise_on_qp(key, event));
        self.once_senders_left(key, move |kernel| {
            let qp = &kernel.qps[&key];
            if qp.state == QpState::Error && qp.queues.as_ref().is_some_and(|queues| queues.srq.is_some()) {
                kernel.raise_on_qp(key, AsyncEvent::QpLastWqeReached);
            }
        });
    }

    fn reset_qp(&mut self, key: Handle) {
        self.qp_mut(key).state = QpState::Reset;
        self.restamp(key);
        self.disconnect_qp(key);
        self.cancel_timer(key);
        let qp = self.qp_mut(key);
        (qp.attrs, qp.contacted, qp.failure) = (QpAttrs::default(), false, None);
        qp.progress.reset();
        self.once_senders_left(key, move |kernel| {
            let Some(queues) = &kernel.qps[&key].queues else { return };
            queues.sender.queue.skip_to(queues.sender.queue.pending().1);
            queues.sender.queue.set_psn(Psn(0));
            let Some(queue) = &queues.receive else { return };
            for _ in 0..queue.spec.capacity {
                let Next::Ready(claim) = queue.next() else { break };
                queue.claim(claim, ContextId::KERNEL);
                queue.pass(claim.position);
            }
        });
    }

    /// Holds a QP's queues still until the senders that missed its new stamp have left, then runs `then`.
    fn once_senders_left(&mut self, key: Handle, then: impl FnOnce(&mut Self) + 'static) {
        let qp = self.qp_mut(key);
        qp.progress.settling += 1;
        let (id, number) = (qp.users[0].context, qp.qpn.0);
        self.after(self.users(id, Users::Of(number)), move |kernel| {
            if let Some(qp) = kernel.qps.get_mut(&key) {
                qp.progress.settling -= 1;
                then(kernel);
                kernel.wake(key);
            }
        });
    }

    /// Parts a QP from its peer, whose sequence numbers stay where they are.
    pub(super) fn disconnect_qp(&mut self, key: Handle) {
        let qp = &self.qps[&key];
        for (requester, responder) in [(Some(key), qp.target), (qp.source, Some(key))] {
            if let (Some(requester), Some(responder)) = (requester, responder) {
                self.qp_mut(responder).attrs.rq_psn = self.query_qp(responder).rq_psn;
                self.restamp(responder);
                (self.qp_mut(requester).target, self.qp_mut(responder).source) = (None, None);
            }
        }
        let qp = self.qp_mut(key);
        if qp.iwarp_peer.take().is_some() {
            let end = (qp.port(), qp.qpn);
            self.closed_iwarp.push(end);
        }
    }

    /// What a responder lets requests do. Without resources for them, it takes no reads or atomics.
    pub(super) fn remote_access(&self, qp: &Qp) -> Access {
        let fetches = qp.attrs.max_dest_rd_atomic != 0 && qp.transport != Transport::Uc;
        let mut served = if fetches { REMOTE } else { Access::REMOTE_WRITE };
        if !self.topology().device(qp.device).limits.atomics {
            served -= Access::REMOTE_ATOMIC;
        }
        qp.attrs.access & served
    }
}
