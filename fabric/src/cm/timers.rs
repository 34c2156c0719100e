//! Time-outs: each id has at most one, and its state says what it is for.

use std::time::{Duration, Instant};

use super::channel::Notice;
use super::id::{Key, State};
use super::{ConnectionManager, EventKind, Host};
use crate::verb_error;

/// How long a message is retried while nothing reaches the peer. Linux takes over a minute, too long for a test.
pub const SILENCE: Duration = Duration::from_secs(3);
/// How long a peer that has the message may take to answer it. That is up to its program, so this is as long as
/// Linux's 16 tries of 4.3 seconds.
pub const PATIENCE: Duration = Duration::from_secs(69);
/// How long a request between connected nodes waits for a listener. Programs that have just synchronised over one
/// connection count on `rdma_listen` beating the peer's `rdma_connect`, as it does on hosts with their own cores.
pub const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Timer {
    deadline: Instant,
    /// What will have gone wrong if it runs out.
    pub cause: String,
    /// Whether it counts [`SILENCE`].
    pub stalled: bool,
}

impl ConnectionManager {
    /// When [`Self::tick`] is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    /// Runs the timers that are due.
    pub fn tick(&mut self, host: &mut dyn Host) {
        let now = host.now();
        while let Some(&(deadline, key)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            let cause = self.disarm(key).map(|timer| timer.cause).unwrap_or_default();
            if self.ids[key].held_until == Some(deadline) {
                self.resend(key, host);
            } else {
                self.expire(key, cause, host);
            }
        }
    }

    fn expire(&mut self, key: Key, cause: String, host: &mut dyn Host) {
        let timed_out = |kind| Notice::failure(kind, -libc::ETIMEDOUT, cause.clone());
        self.ids[key].unsent = None;
        match self.ids[key].state {
            State::ResolvingAddress | State::ResolvingRoute => {
                self.resolution_failed(key, verb_error!(ETIMEDOUT, "{cause}"), host);
            }
            State::RequestSent | State::ReplySent => {
                self.fail(key, timed_out(EventKind::Unreachable), host);
                self.give_up_confirmation(key, host);
            }
            State::DisconnectSent => {
                self.enter_time_wait(key, host);
                self.post(key, timed_out(EventKind::Disconnected), host);
            }
            State::TimeWait => {
                self.ids[key].state = State::Closed;
                self.post(key, Notice::plain(EventKind::TimewaitExit), host);
            }
            _ => {}
        }
    }

    pub(super) fn arm(&mut self, key: Key, after: Duration, cause: String, host: &dyn Host) {
        self.arm_until(key, host.now() + after, cause);
    }

    pub(super) fn arm_until(&mut self, key: Key, deadline: Instant, cause: String) {
        self.disarm(key);
        self.timers.insert((deadline, key));
        self.ids[key].timer = Some(Timer { deadline, cause, stalled: false });
    }

    /// Gives the peer's program its time to answer.
    pub(super) fn await_answer(&mut self, key: Key, host: &dyn Host) {
        let id = &self.ids[key];
        let owed = match id.state {
            State::RequestSent => "rdma_accept or rdma_reject",
            State::ReplySent => "rdma_get_cm_event or rdma_establish",
            _ => "rdma_disconnect or rdma_destroy_id",
        };
        let peer = id.destination.map(|peer| peer.to_string()).unwrap_or_default();
        self.arm(key, PATIENCE, format!("the program at {peer} did not call {owed} within {PATIENCE:?}"), host);
    }

    /// Starts to count [`SILENCE`], unless that count is running.
    pub(super) fn stall(&mut self, key: Key, cause: String, host: &dyn Host) {
        if !self.ids[key].timer.as_ref().is_some_and(|timer| timer.stalled) {
            self.arm(key, SILENCE, String::new(), host);
        }
        if let Some(timer) = &mut self.ids[key].timer {
            (timer.cause, timer.stalled) = (cause, true);
        }
    }

    /// Waits for the connection's last packets to die out, which takes one acknowledgement time-out.
    pub(super) fn enter_time_wait(&mut self, key: Key, host: &dyn Host) {
        let id = &mut self.ids[key];
        (id.state, id.unsent) = (State::TimeWait, None);
        let wait = Duration::from_millis(1 << id.ack_timeout().min(31).saturating_sub(8));
        self.arm(key, wait, String::new(), host);
    }

    pub(super) fn disarm(&mut self, key: Key) -> Option<Timer> {
        let timer = self.ids[key].timer.take()?;
        self.timers.remove(&(timer.deadline, key));
        Some(timer)
    }
}
