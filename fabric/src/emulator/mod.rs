//! The kernels, the adapters' firmware and the subnet manager of a whole fabric, on one thread that never blocks.
//!
//! Each folder is a part with state of its own. The files beside this one carry requests and news between the parts.
//! The time comes in as an argument, and what must be sent goes out as an [`Effect`] or through the [`Environment`].

mod agents;
mod calls;
mod cm_host;
mod consequences;
mod counters;
mod dispatch;
mod environment;
mod faults;
mod files;
mod grace;
mod journal;
mod management;
mod objects;
mod status;
mod strict;
mod survey;
#[cfg(all(test, feature = "topology-files"))]
mod tests;
mod transport;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use agents::Agents;
pub use environment::{Delivery, Effect, Environment, Peer, Pipe, Report, Settings, Ticket};
use faults::{Faults, Origin, Rules};
use files::Files;
use grace::Grace;
use journal::{Journal, Wanted};
pub use journal::{Record, RecordKind};
use objects::{Objects, Settling};
use strict::Strict;
use transport::{Queues, Turn};

use crate::VerbError;
use crate::cm::ConnectionManager;
use crate::network::Network;
use crate::shm::Board;
use crate::tap::{Frame, Tap};
use crate::topology::Topology;

/// How soon to offer a backlog of events again: to a program that is reading them, and to one that is not.
const REFILL: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(20)];

/// What waits for posting threads to leave.
enum Deferred {
    Settling(Settling),
    Reply(Effect),
}

/// A whole fabric.
pub struct Emulator {
    now: Instant,
    settings: Settings,
    environment: Box<dyn Environment>,
    board: Board,
    board_file: OwnedFd,

    network: Network,
    files: Files,
    objects: Objects,
    queues: Queues,
    cm: ConnectionManager,
    agents: Agents,
    faults: Faults,
    strict: Strict,
    journal: Journal,
    grace: Grace<Deferred>,

    next_refill: Option<Instant>,
    next_count: Option<Instant>,
    records: mpsc::Receiver<Record>,
    frames: mpsc::Receiver<Frame>,
    effects: VecDeque<Effect>,
    warnings: Vec<String>,
}

impl Emulator {
    /// Boots a fabric, and arms the faults of its topology.
    pub fn new(
        now: Instant,
        topology: Topology,
        settings: Settings,
        environment: Box<dyn Environment>,
    ) -> Result<Self, VerbError> {
        let wanted = match settings {
            Settings { trace: true, .. } => Wanted::Everything,
            Settings { explain: true, .. } => Wanted::Failures,
            _ => Wanted::Nothing,
        };
        let (journal, records) = Journal::new(&topology, wanted);
        let (tap, frames) = Tap::new(settings.pcap);
        let mut network = Network::new(topology);
        let created = Board::create(network.board_spec());
        let (board, board_file) = created.map_err(|errno| VerbError::system("creating shared memory", errno))?;
        network.read_meters_from(board.clone());
        let mut emulator = Self {
            agents: Agents::default(),
            files: Files::default(),
            objects: Objects::new(board.clone(), journal.clone()),
            queues: Queues::new(board.clone(), journal.clone(), tap, settings.chaos.then_some(settings.seed)),
            cm: ConnectionManager::new(settings.no_cm_grace),
            faults: Faults::new(Rules::new(settings.seed, journal.sites().clone(), settings.census)),
            strict: Strict::new(settings.strict, journal.clone()),
            grace: Grace::default(),
            next_refill: None,
            next_count: None,
            effects: VecDeque::new(),
            warnings: Vec::new(),
            now,
            settings,
            environment,
            board,
            board_file,
            network,
            journal,
            records,
            frames,
        };
        emulator.update_watch();
        for line in emulator.network.topology().faults.clone() {
            emulator.fault(&crate::fault::split(&line), Origin::Topology)?;
        }
        Ok(emulator)
    }

    /// When [`Self::tick`] is next due. An idle fabric has no such time.
    pub fn next_deadline(&self) -> Option<Instant> {
        let parts = [self.queues.next_deadline(), self.cm.next_deadline(), self.faults.next_deadline()];
        parts
            .into_iter()
            .chain([self.agents.next_deadline(), self.grace.next_check(), self.next_refill, self.next_count])
            .flatten()
            .min()
    }

    /// Does what is due.
    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        self.run_planned_faults();
        self.retry_datagrams();
        self.count_if_due();
        if self.cm.next_deadline().is_some_and(|due| due <= now) {
            self.with_cm(|cm, host| cm.tick(host));
        }
        for deferred in self.grace.take_due(now, |wait| self.objects.bury_dead(wait)) {
            match deferred {
                Deferred::Settling(settling) => self.objects.settle(settling),
                Deferred::Reply(reply) => self.reply(reply),
            }
        }
        if self.next_refill.take_if(|due| *due <= now).is_some() {
            let is_read = self.objects.flush_backlogs();
            self.next_refill = self.objects.has_backlog().then(|| now + REFILL[usize::from(!is_read)]);
        }
        self.pass_news();
    }

    /// The oldest message that waits to be sent.
    pub fn take_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// Stops the fabric.
    pub fn shut_down(self) -> Report {
        let seed = (self.settings.chaos || self.faults.rules.used_chance()).then_some(self.settings.seed);
        let struck = self.faults.rules.first_strike().map(|strike| strike.site.clone());
        let places = self.faults.rules.into_places();
        let mut report = Report { seed, misuse: Vec::new(), warnings: self.warnings, struck, places };
        self.strict.add_to(&mut report);
        report
    }

    fn turn(&mut self) -> Turn<'_> {
        let Self { now, queues, objects, network, faults, strict, .. } = self;
        Turn { now: *now, queues, objects, network, rules: &mut faults.rules, strict }
    }

    /// Sends a reply. What its request set off, such as a flush, is visible when the program gets it.
    fn reply(&mut self, reply: Effect) {
        self.pass_news();
        self.effects.push_back(reply);
    }

    /// Gives the queues their turn, and takes what each part has to tell to the part that must hear it.
    fn pass_news(&mut self) {
        self.turn().run();
        while let Some((port, qpn)) = self.objects.take_closed_iwarp() {
            self.with_cm(|cm, host| cm.iwarp_closed(port, qpn, host));
            self.turn().run();
        }
        while let Some((wait, settling)) = self.objects.take_settling() {
            self.grace.push(self.now, wait, Deferred::Settling(settling));
        }
        if self.objects.has_backlog() {
            let soon = self.now + REFILL[0];
            self.next_refill.get_or_insert(soon);
        }
        self.records.try_iter().for_each(|record| self.environment.record(record));
        self.frames.try_iter().for_each(|frame| self.environment.capture(frame));
    }
}
