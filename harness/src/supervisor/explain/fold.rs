//! Chooses the failures that deserve a line, so that the first line is the first cause.
//!
//! A failure is held for a moment, in which its consequences arrive. What is left out is counted, and summed up when
//! the fabric ends.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use fabric::emulator::{Record, RecordKind};
use fabric::verbs::WcStatus;

use super::line;

/// How long a failure is held.
pub const HOLD: Duration = Duration::from_millis(250);
/// The distinct failures to remember. A long run starts afresh after this many.
const MEMORY: usize = 10_000;

/// The calls with which libraries find out what a device or an address can do, and how they are told no.
const PROBING_CALLS: [&str; 8] = [
    "create_qp",
    "create_cq",
    "create_srq",
    "reg_mr",
    "alloc_dm",
    "rdma_create_id",
    "rdma_bind_addr",
    "rdma_resolve_addr",
];
const REFUSALS: [&str; 5] = ["EINVAL", "EOPNOTSUPP", "ENODEV", "EADDRNOTAVAIL", "EADDRINUSE"];

/// A process and a call.
type Caller = (Option<u32>, String);

struct Held {
    record: Record,
    due: Instant,
    /// The requests that its QP has flushed since.
    flushed: u64,
}

/// A line that stands for several failures.
struct Tally {
    line: String,
    order: usize,
    count: u64,
    /// The flushes that came too late for the line itself.
    flushed: u64,
}

#[derive(Default)]
pub struct Folder {
    held: VecDeque<Held>,
    printed: HashMap<Record, Tally>,
    /// The failure that each object had last, as a key of `printed`.
    failed: HashMap<Record, Record>,
    /// The callers that went on to succeed, with the wording of what they had been told.
    probing: HashSet<(Caller, String)>,
    /// For each call that was probed, how often it failed, and the first cause.
    probes: BTreeMap<String, (u64, String)>,
    /// The flushes of QPs that had no failure of their own, and the first one's line.
    teardown: Option<(u64, String)>,
}

/// What repeats of a failure have in common.
fn kind_of(record: &Record) -> Record {
    Record { pid: None, object: None, wr_id: None, bytes: None, site: String::new(), ..record.clone() }
}

fn object_of(record: &Record) -> Record {
    let Record { node, device, object, .. } = record;
    Record { node: node.clone(), device: device.clone(), object: object.clone(), ..Record::default() }
}

fn caller_of(record: &Record) -> Caller {
    (record.pid, record.name.clone())
}

/// A cause without its numbers, which a search for a limit varies.
fn wording_of(record: &Record) -> String {
    record.cause.iter().flat_map(|cause| cause.chars()).filter(|letter| !letter.is_ascii_digit()).collect()
}

fn may_be_probe(record: &Record) -> bool {
    PROBING_CALLS.contains(&&*record.name) && record.result.as_deref().is_some_and(|it| REFUSALS.contains(&it))
}

fn requests(count: u64) -> String {
    if count == 1 { "1 request".into() } else { format!("{count} requests") }
}

impl Folder {
    pub fn cares_for(record: &Record) -> bool {
        record.cause.is_some() || PROBING_CALLS.contains(&&*record.name)
    }

    pub fn add(&mut self, record: Record, now: Instant) {
        if record.cause.is_none() {
            self.add_success(&caller_of(&record));
        } else if record.result.as_deref() == Some(WcStatus::Flushed.name()) {
            self.add_flush(&record);
        } else if may_be_probe(&record) && self.probing.contains(&(caller_of(&record), wording_of(&record))) {
            self.add_probe(record);
        } else if let Some(tally) = self.printed.get_mut(&kind_of(&record)) {
            tally.count += 1;
            self.note_failed(&record);
        } else {
            self.held.push_back(Held { record, due: now + HOLD, flushed: 0 });
        }
    }

    fn add_success(&mut self, caller: &Caller) {
        let was_probe = |held: &Held| may_be_probe(&held.record) && caller_of(&held.record) == *caller;
        let (probes, others) = std::mem::take(&mut self.held).into_iter().partition(was_probe);
        self.held = others;
        for Held { record, .. } in probes {
            self.probing.insert((caller.clone(), wording_of(&record)));
            self.add_probe(record);
        }
    }

    fn add_probe(&mut self, record: Record) {
        self.probes.entry(record.name).or_insert((0, record.cause.unwrap_or_default())).0 += 1;
    }

    fn add_flush(&mut self, record: &Record) {
        let on_same_qp = |held: &&mut Held| {
            let it = &held.record;
            ends_qp(it) && (&it.object, &it.device, &it.node) == (&record.object, &record.device, &record.node)
        };
        if let Some(held) = self.held.iter_mut().rev().find(on_same_qp) {
            held.flushed += 1;
        } else if let Some(tally) = self.failed.get(&object_of(record)).and_then(|kind| self.printed.get_mut(kind)) {
            tally.flushed += 1;
        } else {
            self.teardown.get_or_insert_with(|| (0, line(record))).0 += 1;
        }
    }

    fn note_failed(&mut self, record: &Record) {
        if ends_qp(record) {
            self.failed.insert(object_of(record), kind_of(record));
        }
    }

    /// When [`Self::take_due`] next has a line.
    pub fn next_due(&self) -> Option<Instant> {
        self.held.front().map(|held| held.due)
    }

    /// The lines of the failures that have been held long enough.
    pub fn take_due(&mut self, now: Instant) -> Vec<String> {
        let crowd = self.held.len().saturating_sub(MEMORY);
        let mut lines = self.release(self.held.partition_point(|held| held.due <= now).max(crowd));
        if self.printed.len().max(self.failed.len()).max(self.probing.len()) >= MEMORY {
            lines.extend(self.sum_up());
        }
        lines
    }

    fn release(&mut self, count: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for Held { record, flushed, .. } in self.held.drain(..count).collect::<Vec<_>>() {
            self.note_failed(&record);
            if let Some(tally) = self.printed.get_mut(&kind_of(&record)) {
                tally.count += 1;
                tally.flushed += flushed;
                continue;
            }
            let line = line(&record);
            lines.push(if flushed == 0 { line.clone() } else { format!("{line}; that flushed {}", requests(flushed)) });
            self.printed.insert(kind_of(&record), Tally { line, order: self.printed.len(), count: 1, flushed: 0 });
        }
        lines
    }

    /// The last lines of a fabric.
    pub fn finish(mut self) -> Vec<String> {
        let mut lines = self.release(self.held.len());
        lines.extend(self.sum_up());
        lines
    }

    /// Tells what was left out, and forgets it.
    fn sum_up(&mut self) -> Vec<String> {
        let Self { printed, probes, teardown, held, .. } = std::mem::take(self);
        self.held = held;
        let mut tallies: Vec<_> = printed.into_values().collect();
        tallies.sort_by_key(|tally| tally.order);
        let counted = |Tally { line, count, flushed, .. }| match (count, flushed) {
            (1, 0) => None,
            (_, 0) => Some(format!("{count} times in all: {line}")),
            (1, _) => Some(format!("{} flushed later: {line}", requests(flushed))),
            _ => Some(format!("{count} times in all, and {} flushed later: {line}", requests(flushed))),
        };
        let mut lines: Vec<_> = tallies.into_iter().filter_map(counted).collect();
        if !probes.is_empty() {
            let calls: Vec<_> =
                probes.iter().map(|(call, (count, cause))| format!("{count} of {call} ({cause})")).collect();
            lines.push(format!(
                "folded probes, which failed and then succeeded: {}; see --explain-all",
                calls.join(", ")
            ));
        }
        lines.extend(teardown.map(|(count, first)| {
            format!(
                "folded {} flushed with no failure on their QP, as at teardown ({first}); see --explain-all",
                requests(count)
            )
        }));
        lines
    }
}

/// Whether a failure of this kind can move its QP to the error state.
fn ends_qp(record: &Record) -> bool {
    matches!(record.kind, RecordKind::Completion | RecordKind::Drop | RecordKind::Event)
}
