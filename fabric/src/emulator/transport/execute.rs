//! The supervisor's turn at one whole request: it runs the engine, and waits or fails where the adapter would.

use std::time::{Duration, Instant};

use super::Turn;
use crate::emulator::grace::backoff;
use crate::emulator::objects::{Qp, Revocation, Unrouted};
use crate::engine::{Route, Sender, Stall, packets};
use crate::ids::{QpId, QueueId};
use crate::shm::{Next, Posted};
use crate::verbs::{AsyncEvent, Opcode, Transport, WcStatus};

/// A send that has waited this long is worth a word, since that is the usual silent hang.
const LONG_WAIT: Duration = Duration::from_secs(2);
/// A sender that keeps a claim or a lock this long is stopped or dead.
const STUCK: Duration = Duration::from_millis(50);

/// How soon to look again at a buffer whose pages are moving.
const MOVING: Duration = Duration::from_millis(1);

pub enum Step {
    Finished,
    Retry(Instant),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    Answer,
    Receive,
    Sender,
}

/// The request at the head of a send queue, once it has had to wait.
pub struct Stalled {
    pub position: u32,
    pub awaited: Awaited,
    pub cause: Option<String>,
    since: Instant,
    reported: bool,
    /// The QPs that a datagram has yet to reach.
    pub remaining: Vec<QpId>,
}

impl Turn<'_> {
    pub(super) fn execute(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>) -> Step {
        let is_new = self.progress(qp_id).stalled.is_none();
        let qp = self.objects.qp(qp_id);
        if is_new && let Some(status) = self.rules.fail_request(qp.device) {
            return self.fail_request(qp_id, sender, request, status, "a fault was injected");
        }
        if request.work.opcode.is_local() {
            return self.execute_local(qp_id, sender, request);
        }
        let (transport, most) = (qp.transport, qp.max_message(self.network));
        let length = match self.queues.engine.gather(sender, request) {
            Ok(length) if length > most.into() => {
                let limit = if transport == Transport::Ud { "the port's MTU" } else { "the port's max_msg_sz" };
                return self.fail_request(
                    qp_id,
                    sender,
                    request,
                    WcStatus::LocalLength,
                    &format!("{length} bytes exceed {limit}, {most}"),
                );
            }
            Ok(length) => length,
            Err(Stall::Busy) => return Step::Retry(self.now + MOVING),
            Err(stall) => return self.fail_request(qp_id, sender, request, WcStatus::of(stall), &stall.to_string()),
        };
        if transport == Transport::Ud {
            return self.send_datagram(qp_id, sender, request, length);
        }
        let responder = self.objects.connect_responder(self.network, qp_id).map_err(Unrouted::from);
        match responder.and_then(|found| {
            Ok((found, self.objects.open_route(self.network, qp_id, found, request.work.destination)?))
        }) {
            Ok((responder, route)) => self.transfer(qp_id, responder, &route, sender, request, length),
            Err(Unrouted::Silence(cause)) => self.unanswered(qp_id, sender, request, &cause),
            Err(Unrouted::Invalid(responder, cause)) => {
                self.fail_responder(responder, qp_id, Some(AsyncEvent::QpReqErr), &cause);
                self.fail_request(qp_id, sender, request, WcStatus::RemoteInvalidRequest, &cause)
            }
        }
    }

    fn execute_local(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>) -> Step {
        let (qp, work, id) = (self.objects.qp(qp_id), &request.work, sender.side.id);
        let checked = match work.opcode {
            Opcode::BindMw => self.objects.check_bind(id, qp, work),
            _ => self.objects.window_to_invalidate(id, qp.pd, work.rkey, None).map(|mw| (mw, None)),
        };
        match checked {
            Err(cause) => self.fail_request(qp_id, sender, request, WcStatus::MwBind, &cause),
            Ok((mw, _)) if self.objects.revoke_window(mw) == Revocation::Pending => {
                self.wait_for_sender(qp_id, request, None)
            }
            Ok((mw, binding)) => {
                let (entry, mr) = binding.unzip();
                self.objects.rebind(mw, entry, mr);
                self.complete(qp_id, sender, request, Ok(0))
            }
        }
    }

    fn transfer(
        &mut self,
        qp_id: QpId,
        responder: QpId,
        route: &Route,
        sender: &Sender,
        request: &Posted<'_>,
        length: u64,
    ) -> Step {
        let (work, spec) = (&request.work, &route.spec);
        let mut window = None;
        if work.opcode == Opcode::SendWithInv && route.inbox.queue.next() != Next::Empty {
            match self.objects.window_to_invalidate(spec.peer, spec.pd, work.rkey, Some(spec.qpn)) {
                Ok(mw) if self.objects.revoke_window(mw) == Revocation::Pending => {
                    return self.wait_for_sender(qp_id, request, None);
                }
                Ok(mw) => window = Some(mw),
                Err(cause) => {
                    self.fail_responder(responder, qp_id, Some(AsyncEvent::QpAccessErr), &cause);
                    return self.fail_request(qp_id, sender, request, WcStatus::RemoteAccess, &cause);
                }
            }
        }
        let unchecked = work.opcode == Opcode::SendWithInv && window.is_none();
        let result =
            if unchecked { Err(Stall::NoReceive) } else { self.queues.engine.deliver(sender, route, work, None) };
        if result.is_ok() {
            self.report_misuse(qp_id, work);
        }
        match (window, result) {
            (Some(mw), Ok(())) => self.objects.rebind(mw, None, None),
            (Some(mw), Err(_)) => self.objects.restore_window(mw),
            (None, _) => {}
        }
        let cause = result.err().map(|stall| self.describe(stall, qp_id, responder)).unwrap_or_default();
        self.record_receive(responder, &cause);
        self.hear_engine();
        let Err(stall) = result else { return self.complete(qp_id, sender, request, Ok(spec.packets(length))) };

        let oversized = matches!(stall, Stall::TooLong { .. })
            && self.objects.qp(qp_id).path_mtu() == self.objects.qp(responder).path_mtu();
        match stall {
            Stall::Busy => self.wait_for_sender(qp_id, request, Some(route)),
            _ if stall.local_status().is_some() => {
                self.fail_request(qp_id, sender, request, WcStatus::of(stall), &cause)
            }
            _ if stall == Stall::Gone || oversized => self.unanswered(qp_id, sender, request, &cause),
            _ if !spec.transport.is_reliable() => {
                if stall.receive_status().is_some() {
                    self.objects.fail_qp(responder, None, &cause);
                }
                self.unanswered(qp_id, sender, request, &cause)
            }
            Stall::NoReceive => self.wait_for_receive(qp_id, responder, route, sender, request),
            // The responder cuts its answer by its own MTU, and only the requester notices.
            Stall::TooLong { .. } if work.opcode == Opcode::Read => {
                self.fail_request(qp_id, sender, request, WcStatus::BadResponse, &cause)
            }
            _ => {
                let event = match WcStatus::of(stall) {
                    _ if stall.receive_status().is_some() => None,
                    WcStatus::RemoteAccess => Some(AsyncEvent::QpAccessErr),
                    _ => Some(AsyncEvent::QpReqErr),
                };
                self.fail_responder(responder, qp_id, event, &cause);
                self.fail_request(qp_id, sender, request, WcStatus::of(stall), &cause)
            }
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

    /// Notes that the head request waits, and gives how long it has for this reason.
    pub(super) fn stall(&mut self, qp_id: QpId, request: &Posted<'_>, awaited: Awaited) -> (&mut Stalled, Duration) {
        let (now, stalled) = (self.now, &mut self.progress(qp_id).stalled);
        stalled.take_if(|stalled| stalled.awaited != awaited);
        let new = Stalled {
            position: request.position,
            awaited,
            cause: None,
            since: now,
            reported: false,
            remaining: Vec::new(),
        };
        let stalled = stalled.get_or_insert(new);
        let age = now - stalled.since;
        (stalled, age)
    }

    /// When to try again within `budget`, which is `None` for ever; or `None` if it is spent.
    fn retry(
        &mut self,
        qp_id: QpId,
        request: &Posted<'_>,
        awaited: Awaited,
        budget: Option<Duration>,
        cause: &str,
    ) -> Option<Instant> {
        let (stalled, age) = self.stall(qp_id, request, awaited);
        stalled.cause = Some(cause.into());
        let left =
            budget.map_or(Some(Duration::MAX), |budget| budget.checked_sub(age).filter(|left| !left.is_zero()))?;
        if age >= LONG_WAIT && !std::mem::replace(&mut stalled.reported, true) {
            self.queues.journal.long_wait(self.objects.subject(qp_id), &request.work, age, cause);
        }
        // A posted receive rings; everything else has to be looked for.
        let pause = if awaited == Awaited::Receive { LONG_WAIT } else { backoff(age, Duration::from_millis(250)) };
        Some(self.now + pause.min(left))
    }

    /// The request's packets, or their acknowledgements, are lost.
    fn unanswered(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>, cause: &str) -> Step {
        let qp = self.objects.qp(qp_id);
        if !qp.transport.is_reliable() {
            let packets = packets(request.length(), qp.path_mtu());
            self.count_sent(qp_id, request.length(), packets);
            self.queues.journal.dropped(self.objects.subject(qp_id), &request.work, cause);
            return self.complete(qp_id, sender, request, Ok(packets));
        }
        let attrs = qp.attrs;
        match self.retry(qp_id, request, Awaited::Answer, attrs.retry_budget(), cause) {
            Some(due) => Step::Retry(due),
            None => {
                let (budget, tries, timeout) =
                    (attrs.retry_budget().unwrap_or_default(), attrs.retry_cnt, attrs.timeout);
                let cause = format!("no answer in {budget:.1?} (timeout {timeout}, retry_cnt {tries}): {cause}");
                self.fail_request(qp_id, sender, request, WcStatus::RetryExceeded, &cause)
            }
        }
    }

    fn wait_for_receive(
        &mut self,
        qp_id: QpId,
        responder: QpId,
        route: &Route,
        sender: &Sender,
        request: &Posted<'_>,
    ) -> Step {
        let (qp, cause) = (self.objects.qp(qp_id), self.describe(Stall::NoReceive, qp_id, responder));
        if qp.iwarp_peer.is_some() {
            let cause = format!("{cause}, which ends an iWARP connection");
            self.fail_responder(responder, qp_id, Some(AsyncEvent::QpFatal), &cause);
            return self.fail_request(qp_id, sender, request, WcStatus::RemoteOperation, &cause);
        }
        let tries = qp.attrs.rnr_retry;
        let budget = (tries != 7).then(|| self.objects.qp(responder).attrs.rnr_delay() * u32::from(tries));
        let Some(due) = self.retry(qp_id, request, Awaited::Receive, budget, &cause) else {
            let cause = format!("{cause}, and rnr_retry is {tries}");
            return self.fail_request(qp_id, sender, request, WcStatus::RnrRetryExceeded, &cause);
        };
        if let QueueId::Srq(srq) = route.spec.inbox.owner {
            self.queues.srq_waiters.entry(srq).or_default().insert(qp_id);
        }
        route.inbox.queue.want();
        Step::Retry(if route.inbox.queue.next() == Next::Empty { due } else { self.now })
    }

    /// Another sender is in the way. One that has stopped or died holds up only itself.
    pub(super) fn wait_for_sender(&mut self, qp_id: QpId, request: &Posted<'_>, route: Option<&Route>) -> Step {
        let (_, age) = self.stall(qp_id, request, Awaited::Sender);
        if let Some(route) = route.filter(|_| age >= STUCK)
            && let Next::Busy(claim) = route.inbox.queue.next()
        {
            route.inbox.queue.pass(claim.position);
        }
        if let Some(route) = route.filter(|_| request.work.opcode.is_atomic()) {
            self.queues.board.free_stale_locks(route.spec.device, |holder| self.objects.is_at_work(holder));
        }
        Step::Retry(self.now + backoff(age, STUCK))
    }

    pub(super) fn count_sent(&self, qp_id: QpId, bytes: u64, packets: u32) {
        let port = self.objects.qp(qp_id).port();
        if self.network.check_up(port).is_ok() {
            self.queues.board.count_sent(self.network.port_index(port), bytes, packets);
        }
    }

    /// Ends a request: with the packets that it took, or with a status and its cause.
    pub(super) fn complete(
        &mut self,
        qp_id: QpId,
        sender: &Sender,
        request: &Posted<'_>,
        result: Result<u32, (WcStatus, &str)>,
    ) -> Step {
        let cq = self.objects.qp(qp_id).queues.as_ref().and_then(|queues| self.objects.working_ring(queues.send_cq));
        let (status, cause) = result.err().unwrap_or((WcStatus::Success, ""));
        match cq {
            Some(cq) => self.queues.engine.complete(sender, cq, request, status, result.unwrap_or(0)),
            None => sender.queue.skip_to(request.position.wrapping_add(1)),
        }
        self.queues.journal.completion(self.objects.subject(qp_id), request, status, cause);
        self.hear_engine();
        Step::Finished
    }

    /// Fails a request and its queue. The state changes first, so that whoever polls the error finds it changed.
    pub(super) fn fail_request(
        &mut self,
        qp_id: QpId,
        sender: &Sender,
        request: &Posted<'_>,
        status: WcStatus,
        cause: &str,
    ) -> Step {
        self.objects.fail_send_queue(qp_id, &format!("a request ended with {status}"));
        self.complete(qp_id, sender, request, Err((status, cause)))
    }

    pub(super) fn fail_responder(&mut self, responder: QpId, requester: QpId, event: Option<AsyncEvent>, cause: &str) {
        let failure = format!("it refused a request from {}", self.objects.qp(requester).name(self.network));
        if let Some(event) = event {
            self.queues.journal.failure(self.objects.subject(responder), "incoming request", event.name(), cause);
        }
        if self.objects.qp(responder).transport.is_reliable() {
            self.objects.fail_qp(responder, event, &failure);
        }
    }
}

impl WcStatus {
    /// The requester's status for a stall that is a fault.
    fn of(stall: Stall) -> Self {
        stall.local_status().or(stall.remote_status()).unwrap_or(Self::General)
    }
}
