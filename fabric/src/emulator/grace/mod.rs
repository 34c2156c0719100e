//! Waits, without blocking, for posting threads to leave what is being taken away.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::Side;
use crate::shm::{ContextId, Hazard, Presence};

/// A thread that has stayed this long is stopped or dead, and is worth the system call that tells which.
const SUSPICIOUS: Duration = Duration::from_millis(2);

/// A thread that was seen executing a request.
#[derive(Clone)]
pub struct User {
    side: Arc<Side>,
    hazard: usize,
    presence: Presence,
}

impl User {
    /// The threads of a context that are at work now.
    pub fn all_in(side: &Arc<Side>) -> impl Iterator<Item = Self> {
        let hazards = side.header.hazards().iter().enumerate();
        hazards.filter_map(|(hazard, word)| Some(Self { presence: word.presence()?, hazard, side: Arc::clone(side) }))
    }

    /// The context that it posts in.
    pub fn context(&self) -> ContextId {
        self.side.id
    }

    /// Where it was working.
    pub fn presence(&self) -> Presence {
        self.presence
    }

    pub fn hazard(&self) -> &Hazard {
        &self.side.header.hazards()[self.hazard]
    }

    /// Whether it is still at the same request. Once this is false it stays so.
    pub fn is_there(&self) -> bool {
        self.hazard().presence() == Some(self.presence)
    }

    pub fn is_dead(&self) -> bool {
        self.side.memory.as_ref().is_some_and(|memory| !memory.is_alive())
    }
}

/// The threads that must leave before something may happen.
#[derive(Clone, Default)]
pub struct Wait(Vec<User>);

impl FromIterator<User> for Wait {
    fn from_iter<I: IntoIterator<Item = User>>(users: I) -> Self {
        Self(users.into_iter().collect())
    }
}

impl Wait {
    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for the other's threads too.
    pub fn and(mut self, other: &Self) -> Self {
        self.0.extend(other.0.iter().filter(|user| user.is_there()).cloned());
        self
    }

    /// Waits only for the threads that are working on a context's side of a transfer.
    pub fn only_in(mut self, id: ContextId) -> Self {
        self.0.retain(|user| user.presence.is_in(id));
        self
    }

    pub fn take_dead(&mut self) -> Vec<User> {
        self.0.extract_if(.., |user| user.is_dead()).collect()
    }
}

/// How long to leave something that has not changed for `age`.
pub fn backoff(age: Duration, most: Duration) -> Duration {
    (age / 4).clamp(Duration::from_micros(50), most)
}

struct Pending<T> {
    wait: Wait,
    since: Instant,
    then: T,
}

/// What is to be done after each of some waits.
pub struct Grace<T> {
    pending: Vec<Pending<T>>,
    next_check: Option<Instant>,
}

impl<T> Default for Grace<T> {
    fn default() -> Self {
        Self { pending: Vec::new(), next_check: None }
    }
}

impl<T> Grace<T> {
    pub fn push(&mut self, now: Instant, wait: Wait, then: T) {
        self.pending.push(Pending { wait, since: now, then });
        self.next_check = Some(now + backoff(Duration::ZERO, Duration::MAX));
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    /// Gives what is due, oldest first. `bury` removes the dead from a wait: a forked child can keep a dead process's
    /// file open, so the end of the file is not the only sign.
    pub fn take_due(&mut self, now: Instant, mut bury: impl FnMut(&mut Wait)) -> Vec<T> {
        // Newest first, and a thread never comes back: so nothing is due before an older wait for the same threads.
        for Pending { wait, since, .. } in self.pending.iter_mut().rev() {
            wait.0.retain(User::is_there);
            if now - *since > SUSPICIOUS {
                bury(wait);
            }
        }
        let due = self.pending.extract_if(.., |pending| pending.wait.is_over()).map(|pending| pending.then).collect();
        self.next_check =
            self.pending.last().map(|newest| now + backoff(now - newest.since, Duration::from_millis(50)));
        due
    }
}
