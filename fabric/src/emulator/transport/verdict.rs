//! What a stall of the engine means to the two QPs. Whole messages and packets share these rules.

use super::Turn;
use crate::emulator::objects::{Qp, Revocation, Unrouted};
use crate::engine::{Engine, Route, Stall};
use crate::ids::QpId;
use crate::packets::{Failure, Trouble};
use crate::shm::Next;
use crate::topology::Dialect;
use crate::verbs::{AsyncEvent, Destination, Opcode, Transport, WcStatus, Work};

/// A requester's way to its responder.
pub struct Contact {
    pub requester: QpId,
    pub responder: QpId,
    pub route: Route,
}

/// The requester's status for a stall that is a fault.
pub fn status_of(stall: Stall) -> WcStatus {
    stall.local_status().or(stall.remote_status()).unwrap_or(WcStatus::General)
}

/// What a stall in the requester's own buffers means.
pub fn own_trouble(stall: Stall) -> Trouble {
    if stall == Stall::Busy {
        Trouble::Busy
    } else {
        Trouble::Fault(Failure::of_requester(status_of(stall), stall.to_string()))
    }
}

impl Turn<'_> {
    /// Finds a connected QP's responder. An error may come with the responder that it blames.
    pub(super) fn contact(
        &mut self,
        requester: QpId,
        destination: Destination,
    ) -> Result<Contact, (Trouble, Option<QpId>)> {
        let responder = self.objects.connect_responder(self.network, requester);
        let responder = responder.map_err(|cause| (Trouble::Silent(cause), None))?;
        match self.objects.open_route(self.network, requester, responder, destination) {
            Ok(route) => Ok(Contact { requester, responder, route }),
            Err(Unrouted::Silence(cause)) => Err((Trouble::Silent(cause), None)),
            Err(Unrouted::Invalid(responder, cause)) => {
                let failure = Failure::of_responder(WcStatus::RemoteInvalidRequest, Some(AsyncEvent::QpReqErr), cause);
                Err((Trouble::Fault(failure), Some(responder)))
            }
        }
    }

    /// Runs one of the engine's steps at the responder, and records what it did.
    pub(super) fn at_responder<T>(
        &mut self,
        contact: &Contact,
        work: &Work,
        step: impl FnOnce(&mut Engine) -> Result<T, Stall>,
    ) -> Result<T, Trouble> {
        let result = step(&mut self.queues.engine);
        match result {
            Ok(_) => self.report_misuse(contact.requester, work),
            Err(_) => self.queues.engine.opener.misuse.clear(),
        }
        let result = result.map_err(|stall| self.judge(stall, contact, work));
        let cause = match &result {
            Err(Trouble::Silent(cause) | Trouble::Fault(Failure { cause, .. })) => cause,
            _ => "",
        };
        self.record_receive(contact.responder, cause);
        self.hear_engine();
        result
    }

    /// Runs the step that ends a message. A send with invalidate takes its window's key away first.
    pub(super) fn conclude(
        &mut self,
        contact: &Contact,
        work: &Work,
        has_receive: bool,
        step: impl FnOnce(&mut Engine) -> Result<(), Stall>,
    ) -> Result<(), Trouble> {
        let spec = &contact.route.spec;
        if work.opcode != Opcode::SendWithInv {
            return self.at_responder(contact, work, step);
        } else if !has_receive && contact.route.inbox.queue.next() == Next::Empty {
            return Err(self.judge(Stall::NoReceive, contact, work));
        }
        let window = self.objects.window_to_invalidate(spec.peer, spec.pd, work.rkey, Some(spec.qpn)).map_err(
            |cause| match spec.transport.is_reliable() {
                true => {
                    Trouble::Fault(Failure::of_responder(WcStatus::RemoteAccess, Some(AsyncEvent::QpAccessErr), cause))
                }
                false => Trouble::Silent(cause),
            },
        )?;
        if self.objects.revoke_window(window) == Revocation::Pending {
            return Err(Trouble::Busy);
        }
        // The program may bind the window again as soon as it sees the receive, which this thread would serve next.
        let result = self.at_responder(contact, work, step);
        match result {
            Ok(()) => self.objects.rebind(window, None, None),
            Err(_) => self.objects.restore_window(window),
        }
        result
    }

    fn judge(&mut self, stall: Stall, Contact { requester, responder, route }: &Contact, work: &Work) -> Trouble {
        let (qp, peer, status) = (self.objects.qp(*requester), self.objects.qp(*responder), status_of(stall));
        let cause = self.describe(stall, *requester, *responder);
        let refusal = |status, event, cause| Trouble::Fault(Failure::of_responder(status, event, cause));
        match stall {
            Stall::Busy => Trouble::Busy,
            _ if stall.local_status().is_some() => own_trouble(stall),
            Stall::Gone => Trouble::Silent(cause),
            // A port drops a packet that is too large for it.
            Stall::TooLong { .. } if qp.path_mtu() == peer.path_mtu() => Trouble::Silent(cause),
            _ if !qp.transport.is_reliable() => {
                if stall.receive_status().is_some() {
                    self.objects.fail_qp(*responder, None, &cause);
                }
                Trouble::Silent(cause)
            }
            Stall::NoReceive if qp.iwarp_peer.is_some() => refusal(
                WcStatus::RemoteOperation,
                Some(AsyncEvent::QpFatal),
                cause + ", which ends an iWARP connection",
            ),
            Stall::NoReceive => Trouble::NoReceive { timer: peer.attrs.min_rnr_timer, cause },
            // The responder cuts its answer by its own MTU, and only the requester notices.
            Stall::TooLong { .. } if work.opcode == Opcode::Read => {
                Trouble::Fault(Failure::of_requester(WcStatus::BadResponse, cause))
            }
            _ if stall.receive_status().is_some() => refusal(status, None, cause),
            _ if status == WcStatus::RemoteAccess => {
                let is_mlx5 = self.objects.context(peer.context()).limits.dialect == Dialect::Mlx5;
                let takes_receive = is_mlx5 && work.opcode == Opcode::WriteWithImm;
                let is_told = takes_receive && self.queues.engine.fail_receive(route, WcStatus::LocalAccess);
                refusal(status, (!is_told).then_some(AsyncEvent::QpAccessErr), cause)
            }
            _ => refusal(status, Some(AsyncEvent::QpReqErr), cause),
        }
    }

    /// A stall in words, with the values that only the supervisor has.
    pub(super) fn describe(&self, stall: Stall, qp_id: QpId, responder: QpId) -> String {
        let (qp, responder) = (self.objects.qp(qp_id), self.objects.qp(responder));
        match stall {
            Stall::NoReceive => format!("{} has no receive posted", responder.name(self.network)),
            Stall::TooLong { length, limit }
                if qp.transport == Transport::Ud || qp.path_mtu() == responder.path_mtu() =>
            {
                format!("packets of {} bytes exceed a port's active MTU, {limit}", length.min(self.max_packet(qp)))
            }
            Stall::TooLong { length, .. } => format!(
                "path_mtu is {} here and {} at the peer, and {length} bytes need more than one of the smaller packets",
                qp.path_mtu().bytes(),
                responder.path_mtu().bytes()
            ),
            _ => stall.to_string(),
        }
    }

    fn max_packet(&self, qp: &Qp) -> u64 {
        u64::from(if qp.transport == Transport::Ud { qp.max_message(self.network) } else { qp.path_mtu().bytes() })
    }
}
