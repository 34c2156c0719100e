//! Works through the queues that their owners could not: when to look at a QP, in what order, and flushing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Emulator;
use super::datagram::Late;
use super::execute::{Stalled, Step};
use super::strict::Unpolled;
use crate::control::Handle;
use crate::engine::{Inbox, Sender};
use crate::shm::{ContextId, Holder, Next, Posted};
use crate::verbs::{AsyncEvent, Completion, QpState, Verb, WcOpcode, WcStatus};

/// What one QP may do before the others get their turn.
const TURN_REQUESTS: u32 = 64;
const TURN_BYTES: u64 = 1 << 20;

/// What the kernel knows of a QP's queues.
#[derive(Default)]
pub struct Progress {
    timer: Option<Instant>,
    /// Since when its owner has been holding the send queue.
    held_since: Option<Instant>,
    /// The waits for senders to leave it.
    pub settling: u32,
    pub stalled: Option<Stalled>,
    /// The position after the last request that was seen posted, while posts are watched.
    seen: u32,
    /// The delayed requests, and when each is due.
    delayed: VecDeque<(u32, Instant)>,
    pub late: Option<Late>,
    pub unpolled: VecDeque<Unpolled>,
}

impl Progress {
    pub fn reset(&mut self) {
        *self = Self { settling: self.settling, ..Self::default() };
    }
}

impl Emulator {
    pub(super) fn wake(&mut self, key: Handle) {
        self.wake_at(key, Instant::now());
    }

    pub(super) fn wake_if_stalled(&mut self, key: Handle) {
        if self.qps.get(&key).is_some_and(|qp| qp.progress.stalled.is_some()) {
            self.wake(key);
        }
    }

    pub(super) fn wake_at(&mut self, key: Handle, due: Instant) {
        let Some(qp) = self.qps.get_mut(&key).filter(|qp| qp.progress.timer.is_none_or(|set| due < set)) else {
            return;
        };
        if let Some(old) = qp.progress.timer.replace(due) {
            self.timers.remove(&(old, key));
        }
        self.timers.insert((due, key));
    }

    pub(super) fn cancel_timer(&mut self, key: Handle) {
        if let Some(due) = self.qp_mut(key).progress.timer.take() {
            self.timers.remove(&(due, key));
        }
    }

    /// A QP or an SRQ has a new receive.
    pub(super) fn receive_posted(&mut self, queue: Handle) {
        let waiters = self.srqs.get_mut(&queue).map(|srq| std::mem::take(&mut srq.waiters)).unwrap_or_default();
        for waiter in waiters.into_iter().chain(self.qps.get(&queue).and_then(|qp| qp.source)) {
            self.wake_if_stalled(waiter);
        }
        self.wake(queue);
    }

    /// Gives each QP that is due a turn, and one more to those that this sets off.
    pub(super) fn run_queues(&mut self) {
        for _ in 0..2 {
            self.report_closed_iwarp();
            if self.timers.is_empty() {
                return;
            }
            let now = Instant::now();
            while let Some((_, key)) = self.timers.first().copied().filter(|(due, _)| *due <= now) {
                self.cancel_timer(key);
                self.take_turn(key);
            }
        }
        self.report_closed_iwarp();
    }

    /// Runs what has been posted. A card is done with that long before the program's next system call.
    pub(super) fn catch_up(&mut self) {
        for key in std::mem::take(&mut self.contended) {
            self.wake(key);
        }
        self.run_queues();
    }

    fn take_turn(&mut self, key: Handle) {
        let qp = self.qp_mut(key);
        let Some(sender) = qp.queues.as_ref().map(|queues| queues.sender.clone()) else {
            return self.finish_draining(key);
        };
        if qp.progress.settling != 0 {
            return;
        }
        let (queue, now) = (&sender.queue, Instant::now());
        if qp.state == QpState::Error {
            self.flush_receives(key);
        }
        if !queue.try_hold(Holder::Kernel) {
            self.contended.insert(key);
            let age = now - *self.qp_mut(key).progress.held_since.get_or_insert(now);
            return self.wake_at(key, now + super::grace::backoff(age, Duration::from_millis(100)));
        }
        self.contended.remove(&key);
        self.qp_mut(key).progress.held_since = None;
        let next = self.drain(key, &sender);
        queue.let_go();
        let next = next.or_else(|| {
            queue.set_scheduled(false);
            let (first, end) = queue.pending();
            (first != end && self.qps[&key].state != QpState::Sqd && self.qps[&key].state > QpState::Rtr)
                .then(Instant::now)
        });
        if let Some(due) = next {
            queue.set_scheduled(true);
            self.wake_at(key, due);
        }
        self.release_late_if_due(key, &sender);
    }

    /// Executes or flushes pending requests, and says when to go on.
    fn drain(&mut self, key: Handle, sender: &Sender) -> Option<Instant> {
        let (mut position, end) = sender.queue.pending();
        if self.board.watches(Verb::PostSend) {
            self.note_posts(key, sender, position, end);
        }
        // The owner may have got a stalled request through by itself.
        self.qp_mut(key).progress.stalled.take_if(|stalled| stalled.position != position || position == end);
        let (mut requests, mut bytes) = (0, 0);
        while position != end {
            let (request, qp) = (sender.queue.read(position), &self.qps[&key]);
            match qp.state {
                QpState::Error | QpState::Sqe if qp.progress.settling != 0 => return None,
                QpState::Error | QpState::Sqe => self.flush_request(key, sender, &request),
                // A request that has begun is finished before the queue counts as drained.
                QpState::Sqd if qp.progress.stalled.is_none() => break,
                QpState::Rts | QpState::Sqd if requests >= TURN_REQUESTS || bytes >= TURN_BYTES => {
                    return Some(Instant::now());
                }
                QpState::Rts | QpState::Sqd => {
                    if let Some(due) = self.delay_of(key, position) {
                        return Some(due);
                    }
                    (requests, bytes) = (requests + 1, bytes + request.length());
                    if let Step::Retry(due) = self.execute(key, sender, &request) {
                        return Some(due);
                    }
                }
                QpState::Reset | QpState::Init | QpState::Rtr => break,
            }
            self.qp_mut(key).progress.stalled = None;
            position = position.wrapping_add(1);
        }
        self.finish_draining(key);
        None
    }

    fn finish_draining(&mut self, key: Handle) {
        let attrs = &mut self.qp_mut(key).attrs;
        if std::mem::take(&mut attrs.sq_draining) && attrs.notify_drained {
            self.raise_on_qp(key, AsyncEvent::SqDrained);
        }
    }

    /// Traces, audits and delays the requests that are new.
    fn note_posts(&mut self, key: Handle, sender: &Sender, first: u32, end: u32) {
        let seen = std::mem::replace(&mut self.qp_mut(key).progress.seen, end);
        let mut position = if seen.wrapping_sub(first) <= end.wrapping_sub(first) { seen } else { first };
        while position != end {
            let request = sender.queue.read(position);
            self.record_post(key, &request);
            self.audit_post(key, sender, &request);
            if let Some(delay) = self.rules.delay(self.qps[&key].device) {
                self.qp_mut(key).progress.delayed.push_back((position, Instant::now() + delay));
            }
            position = position.wrapping_add(1);
        }
    }

    /// When a delayed request is due, if that is still to come.
    fn delay_of(&mut self, key: Handle, position: u32) -> Option<Instant> {
        let delayed = &mut self.qp_mut(key).progress.delayed;
        while delayed.front().is_some_and(|(first, _)| (first.wrapping_sub(position) as i32) < 0) {
            delayed.pop_front();
        }
        delayed.front().filter(|(first, due)| *first == position && *due > Instant::now()).map(|(_, due)| *due)
    }

    fn flush_cause(&self, key: Handle) -> String {
        let qp = &self.qps[&key];
        format!("the QP is in {}: {}", qp.state, qp.failure.as_deref().unwrap_or_default())
    }

    fn flush_request(&mut self, key: Handle, sender: &Sender, request: &Posted<'_>) {
        let cause = if self.explains() { self.flush_cause(key) } else { String::new() };
        self.complete(key, sender, request, Err((WcStatus::Flushed, &cause)));
    }

    fn flush_receives(&mut self, key: Handle) {
        let qp = &self.qps[&key];
        let spec = self.inbox_of(key).filter(|inbox| !inbox.queue.shared && !self.cqs[&inbox.cq.handle].failed);
        let Some(inbox) = spec.and_then(|spec| Inbox::open(&self.contexts[&qp.users[0].context].side.arena, spec))
        else {
            return;
        };
        let (flushed, cause) = (Completion::new(WcStatus::Flushed, WcOpcode::Recv, qp.qpn), self.flush_cause(key));
        for _ in 0..inbox.queue.spec.capacity {
            let Next::Ready(claim) = inbox.queue.next() else { break };
            if inbox.queue.claim(claim, ContextId::KERNEL) {
                self.engine.finish_receive(&inbox, claim, flushed, (0, &[]), true);
                self.record_receive(key, &cause);
                self.hear_engine();
            }
            // Finding a scribbled ring full takes long, so it is done once.
            if self.cqs[&inbox.cq.spec.handle].failed {
                break;
            }
        }
    }
}
