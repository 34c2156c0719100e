//! The supervisor's turn at one whole request: it runs the engine, and waits or fails where the adapter would.

use std::time::{Duration, Instant};

use super::Turn;
use super::verdict::status_of;
use crate::address::Lid;
use crate::emulator::grace::backoff;
use crate::emulator::objects::Revocation;
use crate::engine::{Engine, Route, Sender, Stall, packets};
use crate::ids::{QpId, QueueId};
use crate::packets::{Blame, Failure, Incident, Trouble};
use crate::shm::{Next, Posted};
use crate::topology::{Dialect, Tally};
use crate::verbs::{AsyncEvent, Opcode, SendFlags, Transport, WcStatus, Work, rnr_delay};

/// A send that has waited this long is worth a word, since that is the usual silent hang.
pub const LONG_WAIT: Duration = Duration::from_secs(2);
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
        let (work, transport, most) = (&request.work, qp.transport, qp.max_message(self.network));
        if work.flags.contains(SendFlags::UNFIT) {
            let cause = format!("{transport} has no {}", work.opcode);
            return self.fail_request(qp_id, sender, request, WcStatus::LocalQpOperation, &cause);
        } else if work.opcode.is_local() {
            return self.execute_local(qp_id, sender, request);
        } else if transport == Transport::Srd {
            return self.send_srd(qp_id, sender, request);
        }
        let is_mlx5 = self.objects.context(qp.context()).limits.dialect == Dialect::Mlx5;
        let in_packets = transport != Transport::Ud && self.needs_packets(qp_id, request.length());
        let engine = &mut self.queues.engine;
        match if in_packets { engine.measure(sender, request) } else { engine.gather(sender, request) } {
            Ok(length) if length > most.into() => {
                let limit = if transport == Transport::Ud { "the port's MTU" } else { "the port's max_msg_sz" };
                let cause = format!("{length} bytes exceed {limit}, {most}");
                self.fail_request(qp_id, sender, request, WcStatus::LocalLength, &cause)
            }
            Ok(length) if transport == Transport::Ud => self.send_datagram(qp_id, sender, request, length),
            Ok(length) if in_packets => self.start_session(qp_id, sender, request, length),
            Ok(length) => {
                self.transfer(qp_id, sender, request, length, |engine, route| engine.deliver(sender, route, work, None))
            }
            Err(Stall::Busy) => Step::Retry(self.now + MOVING),
            // The card looks at the buffer of a read or an atomic only when the answer has come.
            Err(stall @ Stall::LocalKey(_)) if is_mlx5 && work.opcode.fetches() => {
                self.transfer(qp_id, sender, request, request.length(), |engine, route| match work.opcode {
                    Opcode::Read => engine.permit(route, work, request.length()).and(Err(stall)),
                    _ => engine.modify_remote(route, work).and(Err(stall)),
                })
            }
            Err(stall) => self.fail_request(qp_id, sender, request, status_of(stall), &stall.to_string()),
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
                self.complete(qp_id, sender, request, Ok((0, 0)))
            }
        }
    }

    /// Moves a whole message by `deliver`, or waits or fails.
    fn transfer(
        &mut self,
        qp_id: QpId,
        sender: &Sender,
        request: &Posted<'_>,
        length: u64,
        deliver: impl FnOnce(&mut Engine, &Route) -> Result<(), Stall>,
    ) -> Step {
        self.queues.spent += length;
        let (trouble, responder, route) = match self.contact(qp_id, request.work.destination) {
            Err((trouble, blamed)) => (trouble, blamed, None),
            Ok(contact) => {
                match self.conclude(&contact, &request.work, false, |engine| deliver(engine, &contact.route)) {
                    Ok(()) => {
                        return self.complete(qp_id, sender, request, Ok((length, contact.route.spec.packets(length))));
                    }
                    Err(trouble) => (trouble, Some(contact.responder), Some(contact.route)),
                }
            }
        };
        match (trouble, route) {
            (Trouble::Silent(cause), _) => self.unanswered(qp_id, sender, request, &cause),
            (Trouble::NoReceive { timer, cause }, Some(route)) => {
                self.tally_incident(qp_id, responder, Incident::NoReceive);
                self.wait_for_receive(qp_id, &route, sender, request, timer, &cause)
            }
            (Trouble::Fault(Failure { status, cause, blame }), _) => {
                if let (Blame::Responder(event), Some(responder)) = (blame, responder) {
                    self.fail_responder(responder, qp_id, event, &cause);
                }
                self.fail_request(qp_id, sender, request, status, &cause)
            }
            (_, route) => self.wait_for_sender(qp_id, request, route.as_ref()),
        }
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

    /// Notes why the head request waits, says so if that has lasted, and gives how long it has.
    pub(super) fn note_wait(&mut self, qp_id: QpId, request: &Posted<'_>, awaited: Awaited, cause: &str) -> Duration {
        let (stalled, age) = self.stall(qp_id, request, awaited);
        stalled.cause = Some(cause.into());
        if age >= LONG_WAIT && !std::mem::replace(&mut stalled.reported, true) {
            self.queues.journal.long_wait(self.objects.subject(qp_id), &request.work, age, cause);
        }
        age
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
        let (_, age) = self.stall(qp_id, request, awaited);
        let left =
            budget.map_or(Some(Duration::MAX), |budget| budget.checked_sub(age).filter(|left| !left.is_zero()))?;
        self.note_wait(qp_id, request, awaited, cause);
        // A posted receive rings; everything else has to be looked for.
        let pause = if awaited == Awaited::Receive { LONG_WAIT } else { backoff(age, Duration::from_millis(250)) };
        Some(self.now + pause.min(left))
    }

    /// An unreliable connection has lost a message.
    pub(super) fn drop_message(&mut self, qp_id: QpId, work: &Work, length: u64, cause: &str) {
        let qp = self.objects.qp(qp_id);
        self.count_sent(qp_id, qp.attrs.av.dlid, length, packets(length, qp.path_mtu()));
        self.queues.journal.dropped(self.objects.subject(qp_id), work, cause);
    }

    /// The request's packets, or their acknowledgements, are lost.
    fn unanswered(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>, cause: &str) -> Step {
        let (qp, length) = (self.objects.qp(qp_id), request.length());
        if !qp.transport.is_reliable() {
            let packets = packets(length, qp.path_mtu());
            self.drop_message(qp_id, &request.work, length, cause);
            return self.complete(qp_id, sender, request, Ok((length, packets)));
        }
        match self.retry(qp_id, request, Awaited::Answer, qp.attrs.retry_budget(), cause) {
            Some(due) => Step::Retry(due),
            None => {
                self.tally(qp_id, Tally::AckTimeout, u64::from(self.objects.qp(qp_id).attrs.retry_cnt) + 1);
                let cause = format!("{}: {cause}", self.terms(qp_id).describe_retries());
                self.fail_request(qp_id, sender, request, WcStatus::RetryExceeded, &cause)
            }
        }
    }

    fn wait_for_receive(
        &mut self,
        qp_id: QpId,
        route: &Route,
        sender: &Sender,
        request: &Posted<'_>,
        timer: u8,
        cause: &str,
    ) -> Step {
        let tries = self.objects.qp(qp_id).attrs.rnr_retry;
        let budget = (tries != 7).then(|| rnr_delay(timer) * u32::from(tries));
        let Some(due) = self.retry(qp_id, request, Awaited::Receive, budget, cause) else {
            let cause = format!("{cause}, and rnr_retry is {tries}");
            return self.fail_request(qp_id, sender, request, WcStatus::RnrRetryExceeded, &cause);
        };
        if let QueueId::Srq(srq) = route.spec.inbox.owner {
            self.queues.srq_waiters.entry(srq).or_default().insert(qp_id);
        }
        route.inbox.queue.want();
        Step::Retry(if route.inbox.queue.next() == Next::Empty { due } else { self.now })
    }

    pub(super) fn wait_for_sender(&mut self, qp_id: QpId, request: &Posted<'_>, route: Option<&Route>) -> Step {
        Step::Retry(self.now + backoff(self.clear_the_way(qp_id, request, route), STUCK))
    }

    /// Another sender is in the way. One that has stopped or died holds up only itself. Gives how long it has been.
    pub(super) fn clear_the_way(&mut self, qp_id: QpId, request: &Posted<'_>, route: Option<&Route>) -> Duration {
        let (_, age) = self.stall(qp_id, request, Awaited::Sender);
        if let Some(route) = route.filter(|_| age >= STUCK)
            && let Next::Busy(claim) = route.inbox.queue.next()
        {
            route.inbox.queue.pass(claim.position);
        }
        if let Some(route) = route.filter(|_| request.work.opcode.is_atomic()) {
            self.queues.board.free_stale_locks(route.spec.device, |holder| self.objects.is_at_work(holder));
        }
        age
    }

    pub(super) fn count_sent(&self, qp_id: QpId, dlid: Lid, bytes: u64, packets: u32) {
        let port = self.objects.qp(qp_id).port();
        if self.network.check_up(port).is_ok() {
            self.queues.board.count_sent(self.network.meter(port, dlid), bytes, packets);
        }
    }

    /// Ends a request: with its bytes and packets, or with a status and its cause.
    pub(super) fn complete(
        &mut self,
        qp_id: QpId,
        sender: &Sender,
        request: &Posted<'_>,
        result: Result<(u64, u32), (WcStatus, &str)>,
    ) -> Step {
        // EFA's `vendor_err` tells a peer that fell silent from one that never answered.
        let has_answered = matches!(result, Err((WcStatus::ResponseTimeout, _)))
            && self.objects.note_answer(qp_id, request.work.destination.path, false);
        let cq = self.objects.qp(qp_id).queues.as_ref().and_then(|queues| self.objects.working_ring(queues.send_cq));
        let (status, cause) = result.err().unwrap_or((WcStatus::Success, ""));
        match cq {
            Some(cq) => {
                self.queues.engine.complete(sender, cq, request, status, result.unwrap_or((has_answered.into(), 0)))
            }
            None => sender.queue.skip_to(request.position.wrapping_add(1)),
        }
        self.tally_send(qp_id, status);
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
        self.publish_late(true);
        let is_local = matches!(status, WcStatus::LocalProtection | WcStatus::LocalLength | WcStatus::LocalQpOperation);
        // On SRD the peer's fault leaves both QPs usable.
        if is_local || self.objects.qp(qp_id).transport != Transport::Srd {
            self.objects.fail_send_queue(qp_id, &format!("a request ended with {status}"));
        }
        let step = self.complete(qp_id, sender, request, Err((status, cause)));
        // No flush of the receive queue may overtake its cause.
        self.publish_late(true);
        step
    }

    pub(super) fn fail_responder(&mut self, responder: QpId, requester: QpId, event: Option<AsyncEvent>, cause: &str) {
        if self.objects.find_qp(responder).is_none() {
            return;
        }
        self.publish_late(true);
        let failure = format!("it refused a request from {}", self.objects.qp(requester).name(self.network));
        self.tally(responder, Tally::RefusedAccess, (event == Some(AsyncEvent::QpAccessErr)).into());
        if let Some(event) = event {
            self.queues.journal.failure(self.objects.subject(responder), "incoming request", event.name(), cause);
        }
        if self.objects.qp(responder).transport.is_reliable() {
            self.objects.fail_qp(responder, event, &failure);
        }
    }
}
