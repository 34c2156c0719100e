//! Finds the posting threads that are inside what is being taken away, and clears up after those that died there.

use super::{Change, Objects};
use crate::address::Key;
use crate::emulator::grace::{User, Wait};
use crate::engine::Inbox;
use crate::ids::{ContextId, QpId, QueueId};
use crate::shm::{CompletionRing, Entry, Presence, Pushed};

/// Which of the threads at work in a context matter.
#[derive(Clone, Copy)]
pub enum Users {
    All,
    /// Those in the QP or SRQ with this number.
    Of(u32),
    With(Key),
}

/// What is left to do once the threads have left.
pub enum Settling {
    Failed(QpId),
    Reset(QpId),
    /// The QP with this number is destroyed.
    Departed(ContextId, u32),
    /// A completion queue had this ring before.
    Resized(CompletionRing),
    /// The context's library may move the pages that it announced with this ticket.
    Held(ContextId, u64),
    ContextEnded,
}

impl Objects {
    /// The threads that may have missed a change that was just made to a context's gates or keys.
    pub(super) fn users(&self, id: ContextId, which: Users) -> Wait {
        let context = &self.contexts[&id];
        let visitors = context.visitors.iter().flat_map(|visitor| User::all_in(&self.contexts[visitor].side));
        let stragglers = self.stragglers.iter().filter(|user| user.is_there()).cloned();
        let visitors = visitors.chain(stragglers).filter(|user| user.presence().is_in(id));
        let visitors = visitors.filter(|user| match which {
            Users::Of(number) => user.presence().object() == number,
            Users::With(key) => user.hazard().may_use(key),
            Users::All => true,
        });
        // The context's own threads use its keys and completion queues, wherever their requests go.
        let own = User::all_in(&context.side).filter(|_| !matches!(which, Users::Of(_)));
        visitors.chain(own).collect()
    }

    /// Has [`Self::settle`] called once the wait is over: at once, if it is already.
    pub(super) fn once_left(&mut self, wait: Wait, settling: Settling) -> Wait {
        if wait.is_over() {
            self.settle(settling);
        } else {
            self.settlings.push_back((wait.clone(), settling));
        }
        wait
    }

    pub fn settle(&mut self, settling: Settling) {
        match settling {
            Settling::Failed(qp_id) | Settling::Reset(qp_id) => {
                let Some(qp) = self.qps.get_mut(&qp_id) else { return };
                qp.settling -= 1;
                if matches!(settling, Settling::Failed(_)) {
                    self.finish_failure(qp_id);
                } else {
                    self.finish_reset(qp_id);
                }
                self.changes.push_back(Change::State(qp_id));
            }
            Settling::Departed(id, number) => {
                self.contexts.entry(id).and_modify(|context| _ = context.departing.remove(&number));
            }
            Settling::Resized(old) => self.finish_resize(&old),
            Settling::Held(id, ticket) => {
                _ = self.contexts.get(&id).map(|context| context.side.header.note_held(ticket))
            }
            Settling::ContextEnded => self.stragglers.retain(User::is_there),
        }
    }

    /// Clears up after the dead among the threads, and goes on waiting for the living.
    pub fn bury_dead(&mut self, wait: &mut Wait) {
        for user in wait.take_dead() {
            if user.is_there() {
                self.bury(&user);
            }
        }
    }

    /// Whether one of a context's threads is executing a request.
    pub fn is_at_work(&self, id: ContextId) -> bool {
        let own = self.contexts.get(&id).into_iter().flat_map(|context| User::all_in(&context.side));
        let stragglers = self.stragglers.iter().filter(|user| user.context() == id && user.is_there()).cloned();
        own.chain(stragglers).any(|user| !user.is_dead())
    }

    /// Finishes or undoes what a thread was doing when it died.
    fn bury(&mut self, user: &User) {
        let claim = user.hazard().noted();
        for inbox in self.inboxes_at(user.presence()) {
            if inbox.queue.is_claimed_by(claim, user.context()) {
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
            if let QueueId::Srq(srq) = inbox.spec.owner {
                self.recover_srq_limit(srq);
            }
        }
        while let Some(news) = self.engine.news.pop() {
            self.hear(news);
        }
        user.hazard().leave();
    }

    /// Where a thread was delivering, also if that QP has been destroyed while it waited for the thread.
    fn inboxes_at(&self, presence: Presence) -> Vec<Inbox> {
        let hosts = self.contexts.iter().filter(|(id, _)| presence.is_in(**id));
        let inbox = |(_, host): (_, &super::Context)| {
            let owner = self.numbers.get(&(host.device, presence.object()));
            let spec =
                owner.and_then(|owner| self.inbox_of(*owner)).or(host.departing.get(&presence.object()).copied())?;
            self.cqs.contains_key(&spec.cq.handle).then(|| Inbox::open(&host.side.arena, spec))?
        };
        hosts.filter_map(inbox).collect()
    }
}
