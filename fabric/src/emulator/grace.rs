//! Waits, without blocking, for posting threads to leave what is being taken away; and clears up after dead ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Emulator;
use crate::address::Key;
use crate::engine::{Inbox, Side};
use crate::shm::{ContextId, Entry, Hazard, Presence, Pushed};

/// Which of the threads at work in a context matter.
#[derive(Clone, Copy)]
pub enum Users {
    All,
    /// Those in the QP or SRQ with this number.
    Of(u32),
    With(Key),
}

/// A thread that was seen at work.
#[derive(Clone)]
pub struct User {
    side: Arc<Side>,
    hazard: usize,
    presence: Presence,
}

impl User {
    fn all_in(side: &Arc<Side>) -> impl Iterator<Item = Self> {
        let hazards = side.header.hazards().iter().enumerate();
        hazards.filter_map(|(hazard, word)| Some(Self { presence: word.presence()?, hazard, side: Arc::clone(side) }))
    }

    /// Whether it works on that context's side of a transfer.
    pub fn is_in(&self, id: ContextId) -> bool {
        self.presence.is_in(id)
    }

    fn hazard(&self) -> &Hazard {
        &self.side.header.hazards()[self.hazard]
    }

    fn is_there(&self) -> bool {
        self.hazard().presence() == Some(self.presence)
    }

    fn is_dead(&self) -> bool {
        self.side.memory.as_ref().is_some_and(|memory| !memory.is_alive())
    }
}

pub struct Wait {
    users: Vec<User>,
    since: Instant,
    then: Box<dyn FnOnce(&mut Emulator)>,
}

/// How long to leave something that has not changed for `age`.
pub fn backoff(age: Duration, most: Duration) -> Duration {
    (age / 4).clamp(Duration::from_micros(50), most)
}

impl Emulator {
    /// The threads that may have missed a change that was just made to a context's gates or keys.
    pub(super) fn users(&self, id: ContextId, which: Users) -> Vec<User> {
        let context = &self.contexts[&id];
        let visitors = context.visitors.iter().flat_map(|visitor| User::all_in(&self.contexts[visitor].side));
        let mut users: Vec<User> = visitors.filter(|user| user.is_in(id)).collect();
        match which {
            Users::Of(number) => users.retain(|user| user.presence.object() == number),
            Users::With(key) => users.retain(|user| user.hazard().may_use(key)),
            Users::All => {}
        }
        // The context's own threads use its keys and completion queues, wherever their requests go.
        if !matches!(which, Users::Of(_)) {
            users.extend(User::all_in(&context.side));
        }
        users
    }

    /// Runs `then` once the threads have left: at once, if there are none. The current request's reply waits too.
    pub(super) fn after(&mut self, users: Vec<User>, then: impl FnOnce(&mut Self) + 'static) {
        if users.is_empty() {
            return then(self);
        }
        self.waits.push(Wait { users, since: Instant::now(), then: Box::new(then) });
    }

    /// Runs `then` after the waits from index `first` on.
    pub(super) fn after_waits_from(&mut self, first: usize, then: impl FnOnce(&mut Self) + 'static) {
        let users = self.waits.iter().skip(first).flat_map(|wait| wait.users.iter().cloned()).collect();
        self.after(users, then);
    }

    /// Keeps an eye on the threads of a context that has ended, until each has left or is known to be dead.
    pub(super) fn watch_departure(&mut self, side: &Arc<Side>) {
        let mut users: Vec<User> = User::all_in(side).collect();
        self.bury_dead(&mut users);
        self.after(users, |_| {});
    }

    /// Clears up after the dead among the threads, and leaves the living.
    pub(super) fn bury_dead(&mut self, users: &mut Vec<User>) {
        for user in std::mem::take(users) {
            if !user.is_dead() {
                users.push(user);
            } else if user.is_there() {
                self.bury(&user);
            }
        }
    }

    pub(super) fn next_grace_check(&self) -> Option<Instant> {
        let now = Instant::now();
        self.waits.iter().map(|wait| now + backoff(now - wait.since, Duration::from_millis(50))).min()
    }

    pub(super) fn check_waits(&mut self) {
        let mut waits = std::mem::take(&mut self.waits);
        // Newest first, and a thread never comes back: so no reply is ready before the waits that it follows.
        for wait in waits.iter_mut().rev() {
            wait.users.retain(User::is_there);
            // A forked child can keep a dead process's file open, so the file's end is not the only sign.
            if wait.since.elapsed() > Duration::from_millis(2) {
                self.bury_dead(&mut wait.users);
            }
        }
        for wait in waits {
            if wait.users.is_empty() { (wait.then)(self) } else { self.waits.push(wait) }
        }
    }

    /// Whether one of a context's threads is executing a request.
    pub(super) fn is_at_work(&self, id: ContextId) -> bool {
        self.contexts.get(&id).is_some_and(|context| User::all_in(&context.side).any(|user| !user.is_dead()))
    }

    /// Finishes or undoes what a thread was doing when it died.
    fn bury(&mut self, user: &User) {
        let (claim, presence) = (user.hazard().noted(), user.presence);
        for inbox in self.inboxes_at(presence) {
            if inbox.queue.is_claimed_by(claim, user.side.id) {
                let entry = Entry::new(inbox.spec.tag, claim.slot, claim.position);
                if inbox.queue.outcome(claim).is_none() {
                    self.engine.return_receive(&inbox, claim);
                } else {
                    // It may be published and polled already; the owner ignores a second entry.
                    if !inbox.cq.holds(entry) && inbox.cq.outstanding() < inbox.cq.spec.capacity.into() {
                        self.engine.publish(&inbox.cq, entry, true);
                    }
                    inbox.queue.pass(claim.position);
                }
            }
            // It may not have lived to fire or to ring, even if its completion is polled by now. A spare event is
            // harmless; a lost one is a hang.
            inbox.cq.trigger().fire(true, ContextId::KERNEL);
            self.cq_pushed(inbox.cq.spec.handle, Pushed::Notify);
            self.recover_srq_limit(inbox.spec.owner);
        }
        self.hear_engine();
        user.hazard().leave();
    }

    /// Where a thread was delivering, also if that QP has been destroyed while it waited for the thread.
    fn inboxes_at(&self, presence: Presence) -> Vec<Inbox> {
        let hosts = self.contexts.iter().filter(|(id, _)| presence.is_in(**id));
        let inbox = |(_, host): (_, &super::context::Context)| {
            let owner = self.numbers.get(&(host.device, presence.object()));
            let spec =
                owner.and_then(|owner| self.inbox_of(*owner)).or(host.departing.get(&presence.object()).copied())?;
            self.cqs.contains_key(&spec.cq.handle).then(|| Inbox::open(&host.side.arena, spec))?
        };
        hosts.filter_map(inbox).collect()
    }
}
