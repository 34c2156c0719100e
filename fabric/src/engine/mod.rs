//! The transfer engine: it executes one send request, the responder's half included.
//!
//! The posting thread runs it first. If anything is amiss the engine has changed nothing, and the kernel runs the same
//! code again to wait or to fail. So errors, timers and state changes all have one home.

mod access;
mod grh;
mod list;
mod payload;
mod pieces;
mod receive;
mod route;
mod small;
mod stall;
mod views;

pub use access::{KeyRole, Misuse, Opener, Reached, Touch};
pub use grh::GrhSpec;
use payload::Payload;
pub use pieces::Piece;
pub use route::{Inbox, InboxSpec, ReadRules, Route, RouteSpec, Sender, Side, packets};
pub use small::Regions;
pub use stall::{KeyFault, Stall};

use crate::address::Psn;
use crate::ids::{CqId, SrqId};
use crate::shm::{
    Board, CompletionRing, ContextId, CopyError, Entry, Hazard, Posted, Pushed, ShareId, Span, Target, View,
};
use crate::verbs::{Access, Completion, Opcode, SendFlags, Transport, WcStatus, Work, device_clock};

/// How often a posting thread looks at a word that another is using, before it leaves the request to the kernel.
const PATIENCE: u32 = 2000;

/// What a transfer has set off, and only the supervisor can carry out.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub enum News {
    /// A completion queue has an event to raise.
    Pushed(CqId, Pushed),
    /// An SRQ fell below its limit.
    SrqLimit(SrqId),
}

/// One thread's engine.
pub struct Engine {
    id: ContextId,
    board: Board,
    pub opener: Opener,
    payload: Payload,
    /// The responder's side of the copy.
    remote: Vec<Span>,
    remote_paged: bool,
    /// The responder's region, if this request may use a view of it.
    remote_share: ShareId,
    pub views: views::Views,
    staged: list::Staged,
    /// What the kernel must hear of. The caller rings these.
    pub news: Vec<News>,
    /// The last receive completion that the kernel's engine made, for its journal.
    pub received: Option<Completion>,
    /// Under `--chaos`: the completions that are made and not published, and whether each is solicited.
    pub unpublished: Option<Vec<(CqId, Entry, bool)>>,
    /// Under `--chaos`: what to put in the fields of a receive's completion that only a datagram's has.
    pub garbage: Option<u64>,
}

impl Engine {
    pub fn new(id: ContextId, board: Board) -> Self {
        Self {
            id,
            board,
            opener: Opener::new(id == ContextId::KERNEL),
            payload: Payload::default(),
            remote: Vec::new(),
            remote_paged: false,
            remote_share: ShareId::NONE,
            views: views::Views::default(),
            staged: list::Staged::default(),
            news: Vec::new(),
            received: None,
            unpublished: None,
            garbage: None,
        }
    }

    fn is_kernel(&self) -> bool {
        self.id == ContextId::KERNEL
    }

    /// Checks a request's own buffers, and gives its length.
    #[inline]
    pub fn gather(&mut self, sender: &Sender, request: &Posted<'_>) -> Result<u64, Stall> {
        self.opener.misuse.clear();
        self.payload.gather(&mut self.opener, sender, request)?;
        Ok(self.payload.length)
    }

    /// Checks a request's own buffers and gives its length, but reads nothing.
    pub fn measure(&mut self, sender: &Sender, request: &Posted<'_>) -> Result<u64, Stall> {
        self.payload.open(&mut self.opener, sender, request).map(|()| self.payload.length)
    }

    /// The gathered payload of a datagram, for delivering later. Kernel only.
    pub fn capture(&self) -> Vec<u8> {
        self.payload.bytes().unwrap_or_default().to_vec()
    }

    /// Takes a captured payload in place of a gathered one.
    pub fn restore(&mut self, bytes: &[u8]) {
        self.opener.misuse.clear();
        self.payload.restore(bytes);
    }

    /// Does the responder's half of the gathered request. `hazard` is the posting thread's.
    #[inline]
    pub fn deliver(
        &mut self,
        sender: &Sender,
        route: &Route,
        work: &Work,
        hazard: Option<&Hazard>,
    ) -> Result<(), Stall> {
        let (spec, length) = (&route.spec, self.payload.length);
        let limit = if work.opcode.remote_access().is_empty() { spec.max_length } else { spec.max_rdma };
        if length > limit.into() {
            return Err(Stall::TooLong { length, limit });
        }
        spec.check_qkey(work)?;
        match work.opcode {
            Opcode::Send | Opcode::SendWithImm => self.send(sender, route, work, hazard),
            // The kernel has invalidated the key by now.
            Opcode::SendWithInv if self.is_kernel() => self.send(sender, route, work, hazard),
            Opcode::Write => {
                self.open_remote(route, work, Access::REMOTE_WRITE, hazard)?;
                self.write_payload(sender, route).map_err(Stall::of_remote_copy)
            }
            Opcode::WriteWithImm => self.write_with_immediate(sender, route, work, hazard),
            Opcode::Read => {
                self.open_remote(route, work, Access::REMOTE_READ, hazard)?;
                let from = target(route, self.remote_paged, self.views.find(self.remote_share));
                self.payload.fetch(sender, from, &self.remote).map_err(Stall::of_remote_copy)
            }
            Opcode::CompareSwap | Opcode::FetchAdd | Opcode::AtomicWrite => self.atomic(sender, route, work, hazard),
            Opcode::SendWithInv | Opcode::LocalInv | Opcode::BindMw => Err(Stall::KernelOnly),
        }?;
        self.count(route, work, length);
        Ok(())
    }

    /// Checks the responder's QP and key, and leaves the range in `self.remote`.
    #[inline]
    fn open_remote(
        &mut self,
        route: &Route,
        work: &Work,
        needed: Access,
        hazard: Option<&Hazard>,
    ) -> Result<(), Stall> {
        if !route.spec.access.contains(needed) {
            return Err(Stall::QpAccess(needed));
        }
        self.remote.clear();
        self.remote_share = ShareId::NONE;
        // The specification has no key or address checked for an empty range, and UCX flushes with one.
        if self.payload.length != 0 {
            let range = Span { address: work.remote_address, length: self.payload.length };
            let touch = Touch { role: KeyRole::Remote(route.spec.qpn), key: work.rkey, range, needed };
            let Reached { span, paged, share } = self.opener.open(&route.peer, route.spec.pd, touch)?;
            if share != ShareId::NONE && !self.is_kernel() && self.payload.is_plain() {
                self.remote_share = share;
                self.views.note_use(share, work.rkey);
            }
            self.remote_paged = paged;
            self.remote.push(span);
            hazard.inspect(|hazard| hazard.narrow(work.rkey));
        }
        Ok(())
    }

    /// Copies the payload of an RDMA write to `self.remote`.
    #[inline]
    fn write_payload(&mut self, sender: &Sender, route: &Route) -> Result<(), CopyError> {
        let to = target(route, self.remote_paged, self.views.find(self.remote_share));
        self.payload.write_in_order(sender, to, &self.remote)
    }

    fn atomic(&mut self, sender: &Sender, route: &Route, work: &Work, hazard: Option<&Hazard>) -> Result<(), Stall> {
        if !work.remote_address.is_multiple_of(8) {
            return Err(Stall::Misaligned(work.remote_address));
        }
        self.open_remote(route, work, work.opcode.remote_access(), hazard)?;
        let old = self.modify_word(route, work)?;
        if work.opcode.fetches() {
            // A posting thread's own store can't fail, so the kernel never does the operation a second time.
            self.payload.store(sender, &old).map_err(|_| Stall::LocalMemory)?;
        }
        Ok(())
    }

    /// Does an atomic on the word in `self.remote`, and gives its old bytes.
    fn modify_word(&mut self, route: &Route, work: &Work) -> Result<[u8; 8], Stall> {
        let lock = self.board.word_lock(route.spec.device, self.remote[0].address).ok_or(Stall::Busy)?;
        let attempts = if self.is_kernel() { 1 } else { PATIENCE };
        let _held = (0..attempts).find_map(|_| lock.try_lock(self.id).or_else(spin)).ok_or(Stall::Busy)?;
        let memory = target(route, self.remote_paged, self.views.find(self.remote_share));
        let [first, second] = work.operands;
        let modify = || -> Result<[u8; 8], CopyError> {
            let mut bytes = [0; 8];
            memory.read_into(&mut bytes, &self.remote)?;
            let old = u64::from_ne_bytes(bytes);
            let new = match work.opcode {
                Opcode::CompareSwap if old == first => second,
                Opcode::CompareSwap => old,
                Opcode::FetchAdd => old.wrapping_add(first),
                _ => first,
            };
            if new != old {
                memory.write(&[Span::of(&new.to_ne_bytes())], &self.remote)?;
            }
            Ok(bytes)
        };
        modify().map_err(Stall::of_remote_copy)
    }

    #[inline(always)]
    pub fn count(&self, route: &Route, work: &Work, length: u64) {
        let (spec, packets) = (&route.spec, route.spec.packets(length));
        let (from, to) =
            if work.opcode.fetches() { (spec.peer_port, spec.own_port) } else { (spec.own_port, spec.peer_port) };
        // The kernel counts a datagram as sent once, however many queue pairs it reaches.
        if !(self.is_kernel() && spec.transport == Transport::Ud) {
            self.board.count_sent(from, length, packets);
        }
        self.board.count_received(to, length, packets);
        self.board.count_served(spec.peer_port, work.opcode);
    }

    /// Ends a request, with a completion if it is signalled or failed. Its packets advance the sequence number.
    #[inline(always)]
    pub fn complete(
        &mut self,
        sender: &Sender,
        cq: &CompletionRing,
        request: &Posted<'_>,
        status: WcStatus,
        (length, packets): (u64, u32),
    ) {
        let (queue, failed) = (&sender.queue, status != WcStatus::Success);
        let signalled = failed || request.work.flags.contains(SendFlags::SIGNALED);
        let timestamp = if signalled && cq.spec.timestamps { device_clock() } else { 0 };
        queue.set_psn(Psn(queue.psn().0.wrapping_add(packets)));
        queue.finish(request, status, length as u32, timestamp);
        if signalled {
            self.publish(cq, Entry::new(sender.tag, queue.slot(request.position), request.position), failed);
        }
    }

    /// Publishes a completion.
    #[inline(always)]
    pub fn publish(&mut self, cq: &CompletionRing, entry: Entry, solicited: bool) {
        if let Some(unpublished) = &mut self.unpublished {
            return unpublished.push((cq.spec.handle, entry, solicited));
        }
        match cq.push(entry, solicited, self.id) {
            Pushed::Quietly => {}
            news => self.news.push(News::Pushed(cq.spec.handle, news)),
        }
    }
}

/// The responder's memory. `view` is that of `Engine::remote_share`.
#[inline]
fn target<'a>(route: &'a Route, paged: bool, view: Option<&'a View>) -> Target<'a> {
    // SAFETY: `open_remote` names a share only for a request whose own buffers are plain.
    unsafe { route.memory(paged).through(view) }
}

/// One round of a short wait, which finds nothing.
#[inline]
fn spin<T>() -> Option<T> {
    std::hint::spin_loop();
    None
}
