//! The owner's side of a send queue: it posts, and executes what it can at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::audit::Audit;
use super::peers::OpenRoute;
use super::{Context, efa, idle, loans, lock};
use crate::address::Qpn;
use crate::control::{self, Doorbell, QpId, Request, wire};
use crate::engine::{Engine, Route, Sender};
use crate::shm::{Entry, Gate, Hazard, Posted, Ref, SqSpec};
use crate::site::Stack;
use crate::topology::Features;
use crate::verbs::{Completion, Destination, Opcode, QpState, SendFlags, Sge, Transport, Verb, WcStatus, Work};
use crate::{VerbError, require};

/// The routes that one QP remembers. Those of destroyed address handles stay valid, so only a bound frees them.
const MOST_ROUTES: usize = 8192;

/// A send queue.
pub struct Requester {
    pub handle: QpId,
    pub qpn: Qpn,
    pub transport: Transport,
    pub signal_all: bool,
    pub sender: Sender,
    pub gate: Ref<Gate>,
    pub poster: Mutex<Poster>,
    /// Whether the program has moved it to RTS since it was last in RESET.
    pub has_been_ready: AtomicBool,
    /// Under `--strict`.
    pub audit: Option<Box<Mutex<Audit>>>,
}

/// What the posting thread works with.
pub struct Poster {
    tail: u32,
    engine: Engine,
    /// The route of the last request, which on a connection is the only one.
    current: Option<(Destination, Box<OpenRoute>)>,
    others: FxHashMap<Destination, Box<OpenRoute>>,
}

enum Attempt {
    /// This many requests were executed.
    Done(u32),
    Stale,
    ForKernel,
}

impl Poster {
    pub fn new(context: &Context) -> Self {
        let engine = Engine::new(context.side.id, context.board.clone());
        Self { tail: 0, engine, current: None, others: FxHashMap::default() }
    }

    /// Makes the route to `destination` the current one.
    #[inline(never)]
    fn switch(&mut self, context: &Context, requester: &Requester, destination: Destination) -> bool {
        if context.is_chaotic() {
            return false;
        }
        self.others.extend(self.current.take());
        let route = self.others.remove(&destination).or_else(|| {
            let datagram = requester.transport.is_datagram();
            // Multicast is the kernel's, and while it waits for a connection's peer, asking would only add to its work.
            if if datagram { destination.number == Qpn::MULTICAST.0 } else { requester.sender.queue.is_scheduled() } {
                return None;
            }
            if self.others.len().is_power_of_two() {
                let _uncancellable = wire::Uncancellable::new();
                self.others.retain(|_, open| open.route.is_current(&context.board, &requester.gate));
                if self.others.len() >= MOST_ROUTES {
                    self.others.clear();
                }
            }
            context.resolve(requester.handle, destination)
        });
        self.current = route.map(|route| (destination, route));
        self.current.is_some()
    }

    #[cold]
    fn forget_route(&mut self) {
        let _uncancellable = wire::Uncancellable::new();
        self.current = None;
    }

    /// Executes the pending requests. False if one is left for the kernel.
    #[inline(always)]
    fn run(&mut self, context: &Context, requester: &Requester) -> bool {
        let queue = &requester.sender.queue;
        let (mut position, end) = queue.pending();
        let mut stale_routes = 0;
        while position != end {
            let request = queue.read(position);
            let destination = request.work.destination;
            if request.work.opcode.is_local()
                || request.work.flags.contains(SendFlags::UNFIT)
                || self.current.as_ref().is_none_or(|(current, _)| *current != destination)
                    && !self.switch(context, requester, destination)
            {
                return false;
            }
            let Some((_, open)) = &mut self.current else { return false };
            match attempt(&mut self.engine, context, requester, open, &request, end) {
                Attempt::Done(count) => position = position.wrapping_add(count),
                Attempt::Stale if stale_routes < 4 => {
                    stale_routes += 1;
                    self.forget_route();
                }
                _ => return false,
            }
        }
        true
    }
}

#[inline(always)]
fn attempt(
    engine: &mut Engine,
    context: &Context,
    requester: &Requester,
    OpenRoute { route, regions, .. }: &mut OpenRoute,
    request: &Posted<'_>,
    end: u32,
) -> Attempt {
    let sender = &requester.sender;
    let Some(hazard) = sender.side.header.enter(requester.qpn.0, route.spec.peer, route.spec.object) else {
        return Attempt::ForKernel;
    };
    let outcome = if !route.is_current(&context.board, &requester.gate) {
        Attempt::Stale
    } else if let Some(length) = engine.send_small(sender, route, regions, request, &hazard) {
        engine.complete(sender, &route.send_cq, request, WcStatus::Success, (length, route.spec.packets(length)));
        Attempt::Done(1)
    } else {
        execute(engine, sender, route, (request.position, end), &hazard).map_or(Attempt::ForKernel, Attempt::Done)
    };
    // Ringing comes before leaving, so that the kernel can tell if a death swallowed an event.
    while let Some(news) = engine.news.pop() {
        let _ = context.ring(Doorbell::News(news));
    }
    drop(hazard);
    if let Some(key) = engine.views.take_wish() {
        context.map_region(route.spec.peer, key).into_iter().for_each(|view| engine.views.add(view));
    }
    outcome
}

/// Executes the first of any requests, or more, and gives their count. It reads them anew, so that a small send's
/// stays in registers.
#[inline(never)]
fn execute(
    engine: &mut Engine,
    sender: &Sender,
    route: &Route,
    (first, end): (u32, u32),
    hazard: &Hazard,
) -> Option<u32> {
    if let Some(count) = engine.write_list(sender, route, first, end) {
        return Some(count);
    }
    let request = sender.queue.read(first);
    let length = engine.gather(sender, &request).ok()?;
    engine.deliver(sender, route, &request.work, Some(hazard)).ok()?;
    engine.complete(sender, &route.send_cq, &request, WcStatus::Success, (length, route.spec.packets(length)));
    Some(1)
}

impl Context {
    /// Checks that this device's queue pairs of a transport have an operation.
    #[inline(always)]
    pub fn check_opcode(&self, opcode: Opcode, transport: Transport) -> Result<(), VerbError> {
        require!(opcode.works_on(transport), EINVAL, "{transport} has no {opcode}");
        if transport == Transport::Srd {
            return self.check_efa_opcode(opcode);
        }
        require!(!self.opened.iwarp || opcode.works_on_iwarp(), EINVAL, "iWARP has no {opcode}");
        require!(self.opened.atomics || !opcode.is_atomic(), EOPNOTSUPP, "the device has no atomics");
        if opcode == Opcode::AtomicWrite { self.need(Features::ATOMIC_WRITE) } else { Ok(()) }
    }
}

impl Requester {
    #[inline(always)]
    pub fn batch<'a>(&'a self, context: &'a Context) -> Result<SendBatch<'a>, VerbError> {
        let watched = context.board.watches(Verb::PostSend);
        if watched && context.board.counts(Verb::PostSend) {
            context.announce(Verb::PostSend, self.handle)?;
        }
        let poster = lock(&self.poster);
        let state = self.gate.state();
        if state != QpState::Rts {
            let is_barred = context.is_mlx5() && !self.has_been_ready.load(Relaxed);
            require!(!is_barred, ENOMEM, "the QP is in {state} and has not been in RTS, so its send queue has no room");
            require!(state > QpState::Rtr, EINVAL, "the QP is in {state}, and sends need RTS");
        }
        Ok(SendBatch { context, requester: self, watched, end: poster.tail, poster })
    }

    /// Takes an entry's completion, and frees its slot and those before it.
    #[inline]
    pub fn retire(&self, entry: Entry) -> Option<Completion> {
        let queue = &self.sender.queue;
        let position = queue.position_of(entry.slot(), queue.retired());
        entry.is_for(position).then(|| {
            if self.sender.side.shadows.lends() {
                loans::end((self.loans(), entry.slot()));
            }
            let completion = queue.completion(position, self.qpn);
            queue.retire(position.wrapping_add(1));
            completion
        })
    }

    /// The program has just polled one of its completions.
    pub fn audit_polled(&self, context: &Context) {
        let finding = self.audit.as_ref().and_then(|audit| lock(audit).poll(context, &self.sender));
        if let Some(what) = finding.filter(|_| self.gate.state() != QpState::Error) {
            context.accuse(self.handle, true, what);
        }
    }

    fn loans(&self) -> loans::Queue {
        loans::Queue::Send(self.handle.into())
    }

    /// Lends out the buffers of the new reads and atomics. Of an unsignalled one the program may learn in other ways.
    #[cold]
    fn lend(&self, first: u32, end: u32) {
        let Sender { side, queue, .. } = &self.sender;
        for request in (0..end.wrapping_sub(first)).map(|step| queue.read(first.wrapping_add(step))) {
            let Work { opcode, flags, wr_id, .. } = request.work;
            if opcode.fetches() && flags.contains(SendFlags::SIGNALED) {
                loans::begin(side, (self.loans(), queue.slot(request.position)), opcode.name(), wr_id, request.list());
            }
        }
    }

    /// Forgets every request, after the kernel has discarded them.
    pub fn clear(&self, poster: &mut Poster) {
        self.sender.queue.retire(poster.tail);
        poster.forget_route();
        poster.others.clear();
        self.audit.iter().for_each(|audit| *lock(audit) = Audit::default());
        loans::end_in(self.loans());
    }
}

impl Drop for Requester {
    fn drop(&mut self) {
        loans::end_in(self.loans());
    }
}

/// Requests that are being posted. None takes effect before [`Self::commit`].
pub struct SendBatch<'a> {
    context: &'a Context,
    requester: &'a Requester,
    poster: MutexGuard<'a, Poster>,
    watched: bool,
    end: u32,
}

impl SendBatch<'_> {
    #[inline(always)]
    fn admit(&mut self, work: &mut Work) -> Result<u32, VerbError> {
        let (requester, opcode) = (self.requester, work.opcode);
        if let Err(error) = self.context.check_opcode(opcode, requester.transport) {
            // mlx5 leaves it to the card to notice.
            if !self.context.is_mlx5() || opcode.works_on(requester.transport) {
                return Err(error);
            }
            work.flags |= SendFlags::UNFIT;
        }
        let capacity = requester.sender.queue.spec.capacity;
        require!(
            self.end.wrapping_sub(requester.sender.queue.retired()) < capacity,
            ENOMEM,
            "the send queue is full: {capacity} requests are posted, and no later completion has been polled"
        );
        if requester.signal_all {
            work.flags |= SendFlags::SIGNALED;
        }
        if matches!(requester.transport, Transport::Rc | Transport::Uc) && opcode != Opcode::BindMw {
            work.destination = Destination::default();
        }
        self.end = self.end.wrapping_add(1);
        Ok(self.end.wrapping_sub(1))
    }

    /// Adds a request with a gather list.
    #[inline(always)]
    pub fn push(&mut self, mut work: Work, list: &[Sge]) -> Result<(), VerbError> {
        let queue = &self.requester.sender.queue;
        let SqSpec { max_sge, .. } = queue.spec;
        work.flags -= SendFlags::INLINE;
        if self.context.is_efa() {
            efa::check_request(&work, self.requester.signal_all, list.len(), max_sge)?;
        }
        require!(list.len() <= max_sge as usize, ENOMEM, "{} gather entries, and the QP takes {max_sge}", list.len());
        queue.write(self.admit(&mut work)?, &work, list);
        Ok(())
    }

    /// Adds a request whose data is captured now.
    #[inline(always)]
    pub fn push_inline(&mut self, mut work: Work, data: &[u8]) -> Result<(), VerbError> {
        self.check_inline(data.len())?;
        require!(!work.opcode.fetches(), EINVAL, "{} can't be inline", work.opcode);
        work.flags |= SendFlags::INLINE;
        if self.context.is_efa() {
            efa::check_request(&work, self.requester.signal_all, 1, 1)?;
        }
        self.requester.sender.queue.write_inline(self.admit(&mut work)?, &work, data);
        Ok(())
    }

    /// Checks that this much inline data fits.
    #[inline]
    pub fn check_inline(&self, length: usize) -> Result<(), VerbError> {
        let SqSpec { max_inline, .. } = self.requester.sender.queue.spec;
        if length <= max_inline as usize {
            return Ok(());
        }
        let errno = if self.context.is_efa() { libc::EINVAL } else { libc::ENOMEM };
        Err(VerbError::new(errno, format!("{length} bytes inline, and the QP takes {max_inline}")))
    }

    /// Posts the requests.
    #[inline(always)]
    pub fn commit(mut self) -> Result<(), VerbError> {
        match &self.requester.audit {
            Some(audit) => self.commit_audited(audit),
            None => self.release(),
        }
    }

    /// Walking the stack takes longer than a small send, so that comes after it.
    #[inline(never)]
    fn commit_audited(mut self, audit: &Mutex<Audit>) -> Result<(), VerbError> {
        let (context, Requester { handle, sender, .. }, first) = (self.context, self.requester, self.poster.tail);
        for request in (0..self.end.wrapping_sub(first)).map(|step| sender.queue.read(first.wrapping_add(step))) {
            let finding = lock(audit).post(context, sender, &request);
            finding.into_iter().for_each(|what| context.accuse(*handle, false, what));
        }
        let result = self.release();
        let stack = Arc::new(Stack::walk());
        lock(audit).place(&stack);
        result
    }

    /// Executes the requests, or has the supervisor do it.
    #[inline(always)]
    fn release(&mut self) -> Result<(), VerbError> {
        let (context, requester, queue) = (self.context, self.requester, &self.requester.sender.queue);
        if requester.sender.side.shadows.lends() {
            requester.lend(self.poster.tail, self.end);
        }
        self.poster.tail = self.end;
        queue.publish(self.end);
        let held = if self.watched { None } else { queue.hold_as_owner() };
        let drained = held.is_some() && self.poster.run(context, requester);
        drop(held);
        // Only now, so that the message does not wait for it.
        idle::reset();
        if drained {
            Ok(())
        } else if self.watched || requester.audit.is_some() {
            control::call_briefly(context.connection(), &Request::Posted(requester.handle)).map(drop)
        } else if queue.set_scheduled(true) {
            Ok(())
        } else {
            context.ring_from_here(Doorbell::Send(requester.handle))
        }
    }
}
