//! `--strict`: misuse that hardware lets pass by luck. Posts and polls are checked where they are made: `client::audit`.

mod memory;

use std::collections::BTreeMap;

use super::environment::Report;
use super::journal::{Journal, RecordKind, Subject};
use super::objects::Objects;
use crate::address::Key;
use crate::ids::{AhId, Handle, Id, MrId, QpId};
use crate::network::Network;
use crate::shm::{ContextId, ReceiveQueue};
use crate::verbs::{PathId, QpState, SendFlags, Sge};

/// The lines of each kind that a report keeps.
const MOST_LINES: usize = 100;

/// Adds a line about a subject that has none yet, since a loop repeats its mistake.
fn add_line(lines: &mut Vec<String>, subject: &str, what: &str) {
    let start = format!("{subject}: ");
    if lines.len() < MOST_LINES && !lines.iter().any(|line| line.starts_with(&start)) {
        lines.push(start + what);
    } else if lines.len() == MOST_LINES {
        lines.push("the report is cut short here".into());
    }
}

/// The first posted receive that names a key.
fn receive_with(queue: &ReceiveQueue, key: Key) -> Option<u64> {
    queue
        .waiting()
        .find(|claim| queue.list(*claim).any(|sge| sge.length != 0 && sge.lkey == key.0))
        .map(|claim| queue.wr_id(claim))
}

/// The checks, and what they have found.
pub struct Strict {
    enabled: bool,
    journal: Journal,
    misuse: Vec<String>,
    leaks: Vec<String>,
}

impl Strict {
    pub fn new(enabled: bool, journal: Journal) -> Self {
        Self { enabled, journal, misuse: Vec::new(), leaks: Vec::new() }
    }

    pub fn add_to(self, report: &mut Report) {
        report.misuse.extend(self.misuse);
        report.warnings.extend(self.leaks);
    }

    /// Reports misuse, which makes the run fail. The line ends with the current call's site.
    pub fn accuse(&mut self, subject: Subject, what: &str) {
        let record = self.journal.on(RecordKind::Misuse, subject, what);
        add_line(
            &mut self.misuse,
            &format!("{} of process {}", record.subject(), record.pid.unwrap_or_default()),
            &format!("{what}{}", self.journal.sites().current_in_words()),
        );
        self.journal.misuse(subject, what);
    }

    /// The program is destroying an object, which matters if it is a region or an address handle.
    pub fn audit_release(&mut self, objects: &Objects, id: ContextId, handle: Handle) {
        if !self.enabled {
            return;
        }
        let key = objects.region(MrId::of(handle)).map(|region| region.key);
        let path = objects.path_only_through(id, AhId::of(handle));
        if key.is_none() && path.is_none() {
            return;
        }
        let names_key = |sge: Sge| sge.length != 0 && Some(Key(sge.lkey)) == key;
        let qps = objects.context(id).objects().map(QpId::of).filter_map(|qp_id| objects.find_qp(qp_id));
        let user = qps.filter(|qp| !matches!(qp.state, QpState::Reset | QpState::Error)).find_map(|qp| {
            let uses_path = |used: PathId| qp.transport.is_datagram() && Some(used) == path;
            let queue = &qp.sender()?.queue;
            let signalled =
                queue.unpolled_requests().filter(|request| request.work.flags.contains(SendFlags::SIGNALED));
            let send = signalled
                .chain(queue.pending_requests())
                .find(|request| request.list().any(names_key) || uses_path(request.work.destination.path))
                .map(|request| (request.work.opcode.name(), request.work.wr_id));
            let (what, wr_id) = send.or_else(|| Some(("RECV", receive_with(objects.receives_of(qp)?, key?)?)))?;
            Some(format!("{what} wr_id {wr_id:#x} on qp {}", qp.qpn))
        });
        if let Some(user) = user {
            let done = if key.is_some() { "deregistered" } else { "destroyed" };
            self.accuse(objects.subject(handle), &format!("{done} while {user} still uses it"));
        }
    }

    /// The program is ending a context, perhaps with objects in it.
    pub fn audit_close(&mut self, objects: &Objects, network: &Network, id: ContextId) {
        let context = objects.context(id);
        if !self.enabled || context.objects().next().is_none() {
            return;
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for kind in context.objects().filter_map(|handle| objects.kind_of(handle)) {
            *counts.entry(kind).or_default() += 1;
        }
        let oldest = context
            .objects()
            .min()
            .and_then(|handle| Some((objects.name_of(handle)?, self.journal.sites().created(handle))));
        let made =
            oldest.map(|(name, site)| site.after(&format!("; the oldest, {name}, was made"))).unwrap_or_default();
        let leaks: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {}", kind.name())).collect();
        let subject =
            format!("{} context {} of process {}", network.topology().device_name(context.device), id.0, context.pid);
        add_line(&mut self.leaks, &subject, &format!("leaked {}{made}", leaks.join(", ")));
    }
}
