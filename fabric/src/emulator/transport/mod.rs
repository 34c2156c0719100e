//! Executes the requests that their owners could not, or must not: this file decides when each QP has its turn.

mod datagram;
mod drain;
mod execute;
mod late;
mod packets;
mod srd;
mod tallies;
mod verdict;

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::faults::Rules;
use super::journal::{During, Journal};
use super::objects::{Change, Objects};
use super::strict::Strict;
use crate::engine::Engine;
use crate::ids::{ContextId, QpId, QueueId, SrqId};
use crate::network::Network;
use crate::packets::Scheduler;
use crate::shm::{Board, SendQueue};
use crate::site::CallSite;
use crate::survey::Stall;
use crate::tap::Tap;
use crate::verbs::Work;

/// What all QPs together may copy before the supervisor looks at its sockets again.
const ROUND_BYTES: u64 = 8 << 20;
/// The rounds that a hurry may take. What is left then would have taken a card some time too.
const HURRIED_ROUNDS: u32 = 4;

/// What the supervisor knows of a QP's send queue.
#[derive(Default)]
struct Progress {
    timer: Option<Instant>,
    /// Since when its owner has been holding the send queue.
    held_since: Option<Instant>,
    stalled: Option<execute::Stalled>,
    /// The position after the last request that was seen posted, while posts are watched.
    seen: u32,
    /// The delayed requests, and when each is due.
    delayed: VecDeque<(u32, Instant)>,
    overtaken: Option<datagram::Overtaken>,
    connection: Option<Box<packets::Connection>>,
    /// Under `--chaos`: the choices of its session, and the others.
    scheduler: Option<Scheduler>,
    other_choices: Scheduler,
    /// The datagram that the scheduler has last put off.
    paused: Option<(u32, Instant)>,
    flights: srd::Flights,
}

/// The state of the queues that the supervisor works on.
pub struct Queues {
    board: Board,
    journal: Journal,
    engine: Engine,
    progress: FxHashMap<QpId, Progress>,
    /// When to look at which QP.
    timers: BTreeSet<(Instant, QpId)>,
    /// The QPs whose owners held the send queue at their last turn.
    contended: BTreeSet<QpId>,
    /// The QPs whose sends wait for a receive in each SRQ.
    srq_waiters: FxHashMap<SrqId, BTreeSet<QpId>>,
    /// The QPs whose send queue it keeps between turns, and those with a datagram that is put off.
    midway: BTreeSet<QpId>,
    pausing: BTreeSet<QpId>,
    /// The seed of `--chaos`.
    chaos: Option<u64>,
    /// Whether the scheduler's delays are suspended.
    is_hurried: bool,
    late: late::Late,
    /// The QP whose turn it is.
    serving: Option<QpId>,
    /// The bytes that have been copied, as a measure of the work done.
    spent: u64,
    pub tap: Tap,
}

impl Queues {
    pub fn new(board: Board, journal: Journal, tap: Tap, chaos: Option<u64>) -> Self {
        let mut engine = Engine::new(ContextId::KERNEL, board.clone());
        engine.unpublished = chaos.map(|_| Vec::new());
        Self {
            engine,
            board,
            journal,
            progress: FxHashMap::default(),
            timers: BTreeSet::new(),
            contended: BTreeSet::new(),
            srq_waiters: FxHashMap::default(),
            midway: BTreeSet::new(),
            pausing: BTreeSet::new(),
            chaos,
            is_hurried: false,
            late: late::Late::default(),
            serving: None,
            spent: 0,
            tap,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due).into_iter().chain(self.late.next_due()).min()
    }

    /// Ends a [`Turn::hurry`].
    pub fn relax(&mut self) {
        self.is_hurried = false;
    }

    /// Why the first request of a send queue waits, if it does.
    pub fn stall_of(&self, qp_id: QpId, queue: &SendQueue) -> Option<Stall> {
        let (stalled, request) = (self.progress.get(&qp_id)?.stalled.as_ref()?, queue.pending_requests().next()?);
        (stalled.position == request.position).then(|| Stall {
            request: format!("{} wr_id {:#x}", request.work.opcode, request.work.wr_id),
            needs_receive: stalled.awaited == execute::Awaited::Receive,
            cause: stalled.cause.clone().unwrap_or_else(|| "another sender is in the way, and may be stopped".into()),
            posted: self.journal.sites().posted(qp_id, request.position),
        })
    }

    /// Gives a QP a turn no later than `due`.
    pub fn wake_at(&mut self, qp_id: QpId, due: Instant) {
        let timer = &mut self.progress.entry(qp_id).or_default().timer;
        if timer.is_some_and(|set| set <= due) {
            return;
        }
        if let Some(old) = timer.replace(due) {
            self.timers.remove(&(old, qp_id));
        }
        self.timers.insert((due, qp_id));
    }

    fn wake_if_stalled(&mut self, qp_id: QpId, now: Instant) {
        if self.progress.get(&qp_id).is_some_and(|progress| progress.stalled.is_some()) {
            self.wake_at(qp_id, now);
        }
    }

    /// The network has changed, so any request that waits may get through now.
    pub fn wake_stalled(&mut self, now: Instant) {
        // A request that waits always has a timer.
        for qp_id in self.timers.iter().map(|(_, qp_id)| *qp_id).collect::<Vec<_>>() {
            self.wake_if_stalled(qp_id, now);
        }
    }

    fn wake_srq_waiters(&mut self, srq: SrqId, now: Instant) {
        self.srq_waiters.remove(&srq).into_iter().flatten().for_each(|waiter| self.wake_if_stalled(waiter, now));
    }

    fn cancel_timer(&mut self, qp_id: QpId) {
        if let Some(due) = self.progress.get_mut(&qp_id).and_then(|progress| progress.timer.take()) {
            self.timers.remove(&(due, qp_id));
        }
    }
}

/// The queues with all that their requests touch, at one moment.
pub struct Turn<'a> {
    pub now: Instant,
    pub queues: &'a mut Queues,
    pub objects: &'a mut Objects,
    pub network: &'a Network,
    pub rules: &'a mut Rules,
    pub strict: &'a mut Strict,
}

impl Turn<'_> {
    fn progress(&mut self, qp_id: QpId) -> &mut Progress {
        self.queues.progress.entry(qp_id).or_default()
    }

    /// Has the scheduler of the QP whose turn it is make a choice.
    fn choose<T>(&mut self, choice: impl FnOnce(&mut Scheduler) -> T) -> T {
        let progress = self.queues.serving.and_then(|qp_id| self.queues.progress.get_mut(&qp_id));
        match progress.filter(|_| !self.queues.is_hurried) {
            Some(progress) => choice(&mut progress.other_choices),
            None => choice(&mut Scheduler::default()),
        }
    }

    fn serve(&mut self, qp_id: QpId) {
        if let Some((seed, qp)) = self.queues.chaos.zip(self.objects.find_qp(qp_id)) {
            let stream = u64::from(self.network.device_index(qp.device)) << 32 | u64::from(qp.qpn.0) << 1;
            let progress = self.progress(qp_id);
            if progress.scheduler.is_none() {
                progress.scheduler = Some(Scheduler::seeded(seed, stream));
                progress.other_choices = Scheduler::seeded(seed, stream | 1);
            }
        }
        self.queues.serving = Some(qp_id);
        self.take_turn(qp_id);
        self.queues.serving = None;
    }

    /// Drops all that is known of a QP's queue, which has been reset or destroyed.
    fn forget(&mut self, qp_id: QpId) {
        self.end_session(qp_id);
        if self.queues.midway.remove(&qp_id) {
            self.objects.find_qp(qp_id).and_then(|qp| qp.sender()).inspect(|sender| sender.queue.let_go());
        }
        self.queues.cancel_timer(qp_id);
        self.queues.contended.remove(&qp_id);
        self.queues.pausing.remove(&qp_id);
        self.queues.progress.remove(&qp_id);
    }

    /// Does all that the scheduler has put off, and puts nothing off until [`Queues::relax`]. It comes before the calls
    /// that take a card's driver far longer than any packet, so that those don't overtake the packets here either.
    pub fn hurry(&mut self) {
        if self.queues.chaos.is_none() {
            return;
        }
        self.queues.is_hurried = true;
        for qp_id in Vec::from_iter(self.queues.midway.iter().chain(&self.queues.pausing).copied()) {
            let now = self.now;
            self.progress(qp_id).connection.iter_mut().for_each(|connection| connection.session.hurry(now));
            self.queues.wake_at(qp_id, now);
        }
        for _ in 0..HURRIED_ROUNDS {
            self.run();
        }
    }

    /// Makes a request's post the call that findings name.
    fn during_request(&self, qp_id: QpId, position: u32) -> During {
        let pid = self.objects.context(self.objects.qp(qp_id).context()).pid;
        self.queues.journal.sites().during_request(pid, qp_id, position)
    }

    /// A QP or an SRQ has a new receive.
    pub fn receive_posted(&mut self, queue: QueueId) {
        match queue {
            QueueId::Srq(srq) => self.queues.wake_srq_waiters(srq, self.now),
            QueueId::Qp(qp_id) => {
                let Some(qp) = self.objects.find_qp(qp_id) else { return };
                qp.source.into_iter().for_each(|source| self.queues.wake_if_stalled(source, self.now));
                self.queues.wake_at(qp_id, self.now);
            }
        }
    }

    /// Runs what has been posted. A card is done with that long before the program's next system call.
    pub fn catch_up(&mut self) {
        for qp_id in std::mem::take(&mut self.queues.contended) {
            self.queues.wake_at(qp_id, self.now);
        }
        self.run();
    }

    /// Gives each QP that is due a turn, and one more to those that this sets off.
    pub fn run(&mut self) {
        // What the queues do is no doing of the call that happens to be served.
        let _no_call = self.queues.journal.sites().during(0, "", CallSite::default());
        let spent = self.queues.spent;
        self.publish_late(self.queues.is_hurried);
        for _ in 0..2 {
            self.hear_objects();
            let due = self.queues.timers.iter().take_while(|(due, _)| *due <= self.now);
            for (_, qp_id) in due.copied().collect::<Vec<_>>() {
                if self.queues.spent - spent >= ROUND_BYTES {
                    break;
                }
                self.queues.cancel_timer(qp_id);
                self.serve(qp_id);
            }
        }
        self.hear_objects();
    }

    fn hear_objects(&mut self) {
        while let Some(change) = self.objects.take_change() {
            match change {
                Change::State(qp_id) => {
                    if self.objects.find_qp(qp_id).is_some_and(|qp| !qp.state.receives()) {
                        self.leave_responder(qp_id);
                    }
                    self.queues.wake_at(qp_id, self.now);
                }
                Change::Peer(qp_id) => self.queues.wake_if_stalled(qp_id, self.now),
                Change::Reset(qp_id) | Change::Destroyed(qp_id) => {
                    self.leave_responder(qp_id);
                    self.forget(qp_id);
                }
                Change::SrqDestroyed(srq) => self.queues.wake_srq_waiters(srq, self.now),
            }
        }
    }

    /// Raises the events that the engine has set off.
    fn hear_engine(&mut self) {
        self.delay_completions();
        while let Some(news) = self.queues.engine.news.pop() {
            self.objects.hear(news);
        }
    }

    /// Reports what the engine saw of the memory that a request has just touched.
    fn report_misuse(&mut self, qp_id: QpId, work: &Work) {
        for misuse in self.queues.engine.opener.misuse.drain(..) {
            self.strict.audit_transfer(self.objects, self.network, qp_id, work, misuse);
        }
    }

    /// Records the receive that the engine has just completed, if it has.
    fn record_receive(&mut self, responder: QpId, cause: &str) {
        if let Some(completion) = self.queues.engine.received.take() {
            self.tally_receive(responder, completion.status);
            self.queues.journal.receive(self.objects.subject(responder), &completion, cause);
        }
    }
}
