//! The verbs' objects, their states and the rules for changing them. It sends nothing and reads no clock: what others
//! must act on waits in its outboxes.

mod context;
mod cq;
mod event_file;
mod events;
mod groups;
mod listing;
mod modify;
mod pages;
mod paths;
mod qp;
mod regions;
mod registry;
mod routing;
mod shares;
mod srq;
mod survey;
mod users;
mod windows;

use std::collections::{BTreeSet, VecDeque};

pub use context::{Context, Opening};
pub use qp::Qp;
pub use routing::Unrouted;
use rustc_hash::FxHashMap;
pub use users::Settling;
pub use windows::Revocation;

use super::grace::{User, Wait};
use super::journal::{Journal, Name, Subject};
use crate::VerbError;
use crate::address::Qpn;
use crate::control::EventCounts;
use crate::engine::{Engine, News};
use crate::ids::{AhId, ContextId, CqId, Handle, Id, Kind, MrId, MwId, QpId, QueueId, SrqId, XrcdId};
use crate::shm::{Board, KeyEntry};
use crate::topology::{DeviceId, PortId};

/// What the transport must hear of a QP or an SRQ.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Its state changed, so it may have requests to execute or to flush.
    State(QpId),
    /// Its peer changed, so a request that waits may get through now.
    Peer(QpId),
    Reset(QpId),
    Destroyed(QpId),
    SrqDestroyed(SrqId),
}

/// Every object of a fabric.
pub struct Objects {
    board: Board,
    journal: Journal,
    /// Finishes the deliveries of threads that died.
    engine: Engine,

    registry: registry::Registry,
    contexts: FxHashMap<ContextId, Context>,
    last_context: u32,
    last_stamp: u64,
    regions: FxHashMap<MrId, KeyEntry>,
    pages: FxHashMap<MrId, pages::Pages>,
    shares: shares::Shares,
    windows: FxHashMap<MwId, windows::Window>,
    cqs: FxHashMap<CqId, cq::Cq>,
    srqs: FxHashMap<SrqId, srq::Srq>,
    xrc: srq::XrcDomains,
    qps: FxHashMap<QpId, Qp>,
    /// The further handles of `XRC_RECV` queue pairs.
    qp_aliases: FxHashMap<QpId, QpId>,
    /// QPs and SRQs by their numbers on the wire, and each device's last number.
    numbers: FxHashMap<(DeviceId, u32), QueueId>,
    last_numbers: FxHashMap<DeviceId, u32>,
    groups: groups::Groups,
    /// The threads of ended contexts that were still copying into others.
    stragglers: Vec<User>,
    /// The event files with events that are not in their pipes yet: a context's own, or a channel of its.
    backlogged: BTreeSet<(ContextId, Option<u64>)>,

    changes: VecDeque<Change>,
    settlings: VecDeque<(Wait, Settling)>,
    closed_iwarp: Vec<(PortId, Qpn)>,
}

impl Objects {
    pub fn new(board: Board, journal: Journal) -> Self {
        Self {
            engine: Engine::new(ContextId::KERNEL, board.clone()),
            board,
            journal,
            registry: registry::Registry::default(),
            contexts: FxHashMap::default(),
            last_context: ContextId::KERNEL.0,
            // Far from what a queue's reused memory is likely to hold.
            last_stamp: 0x5a17_c0de << 32,
            regions: FxHashMap::default(),
            pages: FxHashMap::default(),
            shares: shares::Shares::default(),
            windows: FxHashMap::default(),
            cqs: FxHashMap::default(),
            srqs: FxHashMap::default(),
            xrc: srq::XrcDomains::default(),
            qps: FxHashMap::default(),
            qp_aliases: FxHashMap::default(),
            numbers: FxHashMap::default(),
            last_numbers: FxHashMap::default(),
            groups: groups::Groups::default(),
            stragglers: Vec::new(),
            backlogged: BTreeSet::new(),
            changes: VecDeque::new(),
            settlings: VecDeque::new(),
            closed_iwarp: Vec::new(),
        }
    }

    pub fn take_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// What to pass to [`Self::settle`] once the wait is over.
    pub fn take_settling(&mut self) -> Option<(Wait, Settling)> {
        self.settlings.pop_front()
    }

    /// An iWARP queue pair whose connection broke, for the connection manager.
    pub fn take_closed_iwarp(&mut self) -> Option<(PortId, Qpn)> {
        self.closed_iwarp.pop()
    }

    fn new_stamp(&mut self) -> u64 {
        self.last_stamp += 1;
        self.last_stamp
    }

    /// Raises the events that a transfer has set off.
    pub fn hear(&mut self, news: News) {
        match news {
            News::Pushed(cq, pushed) => self.cq_pushed(cq, pushed),
            News::SrqLimit(srq) => self.srq_limit_reached(srq),
        }
    }

    /// Checks that a context may destroy an object now.
    pub fn check_destroy(&self, context: ContextId, kind: Kind, handle: Handle) -> Result<(), VerbError> {
        self.registry.check_kind(context, kind, handle)?;
        self.registry.check_unused(handle)?;
        self.groups.check_detached(QpId::of(handle))
    }

    /// Destroys an object, in use or not. Its memory is the program's again once the wait is over.
    pub fn destroy(&mut self, handle: Handle) -> (EventCounts, Wait) {
        let Some((context, kind)) = self.registry.get(handle).map(|object| (object.context, object.kind)) else {
            return Default::default();
        };
        let no_events = EventCounts::default();
        let outcome = match kind {
            Kind::Cq => (self.destroy_cq(CqId::of(handle)), Wait::default()),
            Kind::Srq => self.destroy_srq(SrqId::of(handle)),
            Kind::Qp => self.destroy_qp(QpId::of(handle)),
            Kind::Mr => (no_events, self.dereg_mr(context, MrId::of(handle))),
            Kind::Mw => (no_events, self.dealloc_mw(context, MwId::of(handle))),
            Kind::Xrcd => {
                self.xrc.close(XrcdId::of(handle));
                Default::default()
            }
            Kind::Ah => {
                self.destroy_ah(context, AhId::of(handle));
                Default::default()
            }
            Kind::Pd | Kind::ParentDomain | Kind::Td | Kind::Dm => Default::default(),
        };
        self.forget_object(handle);
        outcome
    }

    /// An object as the program knows it: by its number, its key or its handle.
    pub fn name_of(&self, handle: Handle) -> Option<Name> {
        if let Some(qp) = self.qps.get(&self.shared_qp(QpId::of(handle))) {
            return Some(Name::Qp(qp.qpn));
        }
        let kind = self.registry.get(handle)?.kind;
        Some(self.regions.get(&MrId::of(handle)).map_or(Name::Other(kind, handle), |region| Name::Mr(region.key)))
    }

    /// An object with its owner, for a record.
    pub fn subject(&self, object: impl Into<Handle>) -> Subject {
        let handle = object.into();
        let user = self.qps.get(&QpId::of(handle)).and_then(|qp| Some(qp.users.first()?.context));
        user.or(self.owner(handle)).map(|id| self.subject_in(id, Some(handle))).unwrap_or_default()
    }

    /// A context, or an object as that context sees it.
    pub fn subject_in(&self, id: ContextId, object: Option<Handle>) -> Subject {
        let context = &self.contexts[&id];
        Subject::device(context.device).of_process(context.pid).about(object.and_then(|object| self.name_of(object)))
    }
}
