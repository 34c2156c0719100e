//! One QP's turn: it takes the send queue from its owner, and executes or flushes what is posted.

use std::time::{Duration, Instant};

use super::Turn;
use super::execute::Step;
use crate::emulator::grace::backoff;
use crate::engine::{Inbox, Sender};
use crate::ids::{ContextId, QpId, QueueId};
use crate::packets::Scheduler;
use crate::shm::{Holder, Next, Posted};
use crate::verbs::{Completion, QpState, Transport, Verb, WcOpcode, WcStatus};

/// What one QP may do before the others get their turn.
const TURN_REQUESTS: u32 = 64;
const TURN_BYTES: u64 = 1 << 20;

impl Turn<'_> {
    pub(super) fn take_turn(&mut self, qp_id: QpId) {
        let Some(qp) = self.objects.find_qp(qp_id) else {
            return self.forget(qp_id);
        };
        let Some(sender) = qp.sender().cloned() else {
            return self.objects.finish_draining(qp_id);
        };
        if qp.settling != 0 {
            return;
        }
        let (queue, now) = (&sender.queue, self.now);
        self.queues.pausing.remove(&qp_id);
        if qp.state == QpState::Error {
            self.flush_receives(qp_id);
        }
        // A session keeps the queue from one turn to the next.
        if !self.queues.midway.remove(&qp_id) && !queue.try_hold(Holder::Kernel) {
            self.queues.contended.insert(qp_id);
            let age = now - *self.progress(qp_id).held_since.get_or_insert(now);
            self.queues.wake_at(qp_id, now + backoff(age, Duration::from_millis(100)));
            return;
        }
        self.queues.contended.remove(&qp_id);
        self.progress(qp_id).held_since = None;
        let next = self.drain(qp_id, &sender);
        if self.progress(qp_id).connection.is_some() || !self.progress(qp_id).flights.is_empty() {
            self.queues.midway.insert(qp_id);
        } else {
            queue.let_go();
        }
        let next = next.or_else(|| {
            queue.set_scheduled(false);
            let ((first, end), state) = (queue.pending(), self.objects.qp(qp_id).state);
            (first != end && state != QpState::Sqd && state > QpState::Rtr).then_some(now)
        });
        if let Some(due) = next {
            queue.set_scheduled(true);
            self.queues.wake_at(qp_id, due);
        }
        self.release_overtaken_if_due(qp_id, &sender);
    }

    /// Executes or flushes pending requests, and says when to go on.
    fn drain(&mut self, qp_id: QpId, sender: &Sender) -> Option<Instant> {
        let ((mut position, end), spent) = (sender.queue.pending(), self.queues.spent);
        if self.queues.board.watches(Verb::PostSend) {
            self.note_posts(qp_id, sender, position, end);
        }
        // The owner may have got a stalled request through by itself.
        self.progress(qp_id).stalled.take_if(|stalled| stalled.position != position || position == end);
        let mut requests = 0;
        // A session may run past `end`.
        while (end.wrapping_sub(position) as i32) > 0 {
            let _call = self.during_request(qp_id, position);
            let has_session = self.progress(qp_id).connection.is_some();
            let has_begun =
                has_session || self.progress(qp_id).stalled.is_some() || !self.progress(qp_id).flights.is_empty();
            let (request, qp) = (sender.queue.read(position), self.objects.qp(qp_id));
            match qp.state {
                QpState::Error | QpState::Sqe if qp.settling != 0 => return None,
                QpState::Error | QpState::Sqe => {
                    self.end_session(qp_id);
                    self.progress(qp_id).flights = Default::default();
                    self.flush_request(qp_id, sender, &request);
                }
                // A request that has begun is finished before the queue counts as drained.
                QpState::Sqd if !has_begun => break,
                QpState::Rts | QpState::Sqd if requests >= TURN_REQUESTS || self.queues.spent - spent >= TURN_BYTES => {
                    return Some(self.now);
                }
                QpState::Rts | QpState::Sqd => {
                    let is_srd = qp.transport == Transport::Srd;
                    if let Some(due) = self.delay_of(qp_id, position) {
                        return Some(due);
                    }
                    requests += 1;
                    let step = if let Some(due) = self.pause_of(qp_id, position) {
                        Step::Retry(due)
                    } else if has_session {
                        self.run_session(qp_id, sender)
                    } else {
                        self.execute(qp_id, sender, &request)
                    };
                    if let Step::Retry(due) = step {
                        if is_srd {
                            self.overtake(qp_id, sender, position, end);
                        }
                        return Some(due);
                    }
                }
                QpState::Reset | QpState::Init | QpState::Rtr => break,
            }
            self.progress(qp_id).stalled = None;
            position = match sender.queue.pending().0 {
                // A program that scribbles on its queue must not keep this loop going.
                next if (next.wrapping_sub(position) as i32) > 0 => next,
                _ => position.wrapping_add(1),
            };
        }
        if self.objects.qp(qp_id).attrs.sq_draining {
            self.publish_late(true);
        }
        self.objects.finish_draining(qp_id);
        None
    }

    /// Traces and delays the requests that are new.
    fn note_posts(&mut self, qp_id: QpId, sender: &Sender, first: u32, end: u32) {
        let (seen, now) = (std::mem::replace(&mut self.progress(qp_id).seen, end), self.now);
        let mut position = if seen.wrapping_sub(first) <= end.wrapping_sub(first) { seen } else { first };
        while position != end {
            let _call = self.during_request(qp_id, position);
            let request = sender.queue.read(position);
            let peer = || self.objects.peer_name(self.network, qp_id, &request.work);
            self.queues.journal.post(self.objects.subject(qp_id), &request, peer);
            if let Some(delay) = self.rules.delay(self.objects.qp(qp_id).device) {
                self.progress(qp_id).delayed.push_back((position, now + delay));
            }
            position = position.wrapping_add(1);
        }
    }

    /// When a delayed request is due, if that is still to come.
    fn delay_of(&mut self, qp_id: QpId, position: u32) -> Option<Instant> {
        let (now, delayed) = (self.now, &mut self.progress(qp_id).delayed);
        while delayed.front().is_some_and(|(first, _)| (first.wrapping_sub(position) as i32) < 0) {
            delayed.pop_front();
        }
        delayed.front().filter(|(first, due)| *first == position && *due > now).map(|(_, due)| *due)
    }

    /// When the scheduler lets a datagram go, if that is still to come. A session makes its own pauses.
    fn pause_of(&mut self, qp_id: QpId, position: u32) -> Option<Instant> {
        if self.queues.chaos.is_none() || self.queues.is_hurried || !self.objects.qp(qp_id).transport.is_datagram() {
            return None;
        }
        let due = match self.progress(qp_id).paused {
            Some((paused, due)) if paused == position => due,
            _ => self.now + self.choose(Scheduler::delay),
        };
        self.progress(qp_id).paused = Some((position, due));
        (due > self.now).then(|| self.queues.pausing.insert(qp_id)).and(Some(due))
    }

    fn flush_cause(&self, qp_id: QpId) -> String {
        let qp = self.objects.qp(qp_id);
        format!("the QP is in {}: {}", qp.state, qp.failure.as_deref().unwrap_or_default())
    }

    fn flush_request(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>) {
        let cause = if self.queues.journal.explains() { self.flush_cause(qp_id) } else { String::new() };
        self.complete(qp_id, sender, request, Err((WcStatus::Flushed, &cause)));
    }

    fn flush_receives(&mut self, qp_id: QpId) {
        let qp = self.objects.qp(qp_id);
        let spec = self.objects.inbox_of(QueueId::Qp(qp_id)).filter(|inbox| !inbox.queue.shared);
        let Some(inbox) = spec.and_then(|spec| Inbox::open(&self.objects.context(qp.context()).side.arena, spec))
        else {
            return;
        };
        let (flushed, cause) = (Completion::new(WcStatus::Flushed, WcOpcode::Recv, qp.qpn), self.flush_cause(qp_id));
        for _ in 0..inbox.queue.spec.capacity {
            // Finding a scribbled ring full takes long, so it is done once.
            let (Next::Ready(claim), Some(_)) = (inbox.queue.next(), self.objects.working_ring(inbox.cq.spec.handle))
            else {
                break;
            };
            if inbox.queue.claim(claim, ContextId::KERNEL) {
                self.queues.engine.finish_receive(&inbox, claim, flushed, crate::shm::Cargo::default(), true);
                self.record_receive(qp_id, &cause);
                self.hear_engine();
            }
        }
    }
}
