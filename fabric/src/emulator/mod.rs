//! The kernels, the adapters' firmware and the subnet manager of a whole fabric, on one thread that never blocks.

mod cm_host;
mod context;
mod cq;
mod datagram;
mod dispatch;
mod environment;
mod events;
mod execute;
mod faults;
mod grace;
mod journal;
mod modify;
mod network;
mod objects;
mod progress;
mod qp;
mod regions;
mod routing;
mod rules;
mod srq;
mod status;
mod strict;
mod windows;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::Instant;

pub use environment::*;
pub use journal::{Record, RecordKind};
use rustc_hash::FxHashMap;

use crate::VerbError;
use crate::cm::ConnectionManager;
use crate::control::{FileId, FileKind, Handle};
use crate::engine::Engine;
use crate::shm::{Board, ContextId};
use crate::topology::{DeviceId, NodeId, Topology};

/// An open connection.
struct File {
    peer: Peer,
    /// What it stands for, once it has said.
    opened: Option<(FileKind, Option<NodeId>)>,
    context: Option<ContextId>,
    /// Why its verbs fail from now on.
    revoked: Option<&'static str>,
}

/// The kernels of a fabric.
pub struct Emulator {
    settings: Settings,
    environment: Box<dyn Environment>,
    network: network::Network,
    board: Board,
    board_file: OwnedFd,
    engine: Engine,
    /// Absent while it runs, because it calls back.
    cm: Option<ConnectionManager>,
    closed_iwarp: Vec<(crate::topology::PortId, crate::address::Qpn)>,

    files: FxHashMap<FileId, File>,
    contexts: FxHashMap<ContextId, context::Context>,
    last_context: u32,
    last_stamp: u64,
    objects: objects::Objects,
    regions: FxHashMap<Handle, crate::shm::KeyEntry>,
    windows: FxHashMap<Handle, windows::Window>,
    cqs: FxHashMap<Handle, cq::Cq>,
    srqs: FxHashMap<Handle, srq::Srq>,
    xrc: srq::XrcDomains,
    qps: FxHashMap<Handle, qp::Qp>,
    /// The further handles of `XRC_RECV` queue pairs.
    qp_aliases: FxHashMap<Handle, Handle>,
    /// QPs and SRQs by their numbers on the wire, and each device's last number.
    numbers: FxHashMap<(DeviceId, u32), Handle>,
    last_numbers: FxHashMap<DeviceId, u32>,
    groups: datagram::Groups,

    /// When to look at which QP.
    timers: BTreeSet<(Instant, Handle)>,
    /// The QPs whose owners held the send queue at their last turn.
    contended: BTreeSet<Handle>,
    waits: Vec<grace::Wait>,
    /// The contexts with events that did not fit in their files, and when to try again.
    backlogged: BTreeSet<ContextId>,
    backlog_due: Option<Instant>,
    rules: rules::Rules,
    planned: faults::Planned,
    report: Report,
    effects: std::collections::VecDeque<Effect>,
}

impl Emulator {
    /// Boots a fabric, and arms the faults of its topology.
    pub fn new(topology: Topology, settings: Settings, environment: Box<dyn Environment>) -> Result<Self, VerbError> {
        let network = network::Network::new(topology);
        let created = Board::create(network.board_spec());
        let (board, board_file) = created.map_err(|errno| VerbError::system("creating shared memory", errno))?;
        let mut kernel = Self {
            rules: rules::Rules::new(settings.seed),
            engine: Engine::new(ContextId::KERNEL, board.clone()),
            settings,
            environment,
            network,
            board,
            board_file,
            cm: Some(ConnectionManager::default()),
            closed_iwarp: Vec::new(),
            files: FxHashMap::default(),
            contexts: FxHashMap::default(),
            last_context: ContextId::KERNEL.0,
            // Far from what a queue's reused memory is likely to hold.
            last_stamp: 0x5a17_c0de << 32,
            objects: objects::Objects::default(),
            regions: FxHashMap::default(),
            windows: FxHashMap::default(),
            cqs: FxHashMap::default(),
            srqs: FxHashMap::default(),
            xrc: srq::XrcDomains::default(),
            qps: FxHashMap::default(),
            qp_aliases: FxHashMap::default(),
            numbers: FxHashMap::default(),
            last_numbers: FxHashMap::default(),
            groups: datagram::Groups::default(),
            timers: BTreeSet::new(),
            contended: BTreeSet::new(),
            waits: Vec::new(),
            backlogged: BTreeSet::new(),
            backlog_due: None,
            planned: faults::Planned::default(),
            report: Report::default(),
            effects: Default::default(),
        };
        kernel.update_watch();
        for line in kernel.topology().faults.clone() {
            kernel.fault(&crate::fault::split(&line))?;
        }
        Ok(kernel)
    }

    fn topology(&self) -> &Topology {
        &self.network.topology
    }

    fn new_stamp(&mut self) -> u64 {
        self.last_stamp += 1;
        self.last_stamp
    }

    /// When [`Self::tick`] is next due. An idle fabric has no such time.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timer = self.timers.first().map(|(due, _)| *due);
        let cm = self.cm.as_ref().and_then(ConnectionManager::next_deadline);
        [timer, cm, self.next_grace_check(), self.backlog_due, self.planned.next_due()].into_iter().flatten().min()
    }

    /// Does what is due.
    pub fn tick(&mut self) {
        let now = Instant::now();
        self.run_planned_faults(now);
        if self.cm.as_ref().and_then(ConnectionManager::next_deadline).is_some_and(|due| due <= now) {
            self.with_cm(|cm, host| cm.tick(host));
        }
        self.check_waits();
        self.run_queues();
        self.flush_backlogs(now);
    }

    /// The oldest message that waits to be sent.
    pub fn take_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// Stops the fabric.
    pub fn shut_down(mut self) -> Report {
        self.report.seed = self.rules.used_chance().then_some(self.settings.seed);
        self.report
    }
}
