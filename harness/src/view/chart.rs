//! The rows of the sequence chart: what each event looks like, and what is written beside it.

use serde_json::Value;

use super::links;
use super::trace::{Event, Facts, Trace};

/// The rdma_cm calls that are steps of a connection. The others only prepare or ask.
const CONNECTING_CALLS: [&str; 6] =
    ["rdma_listen", "rdma_connect", "rdma_accept", "rdma_establish", "rdma_reject", "rdma_disconnect"];

/// What a row shows. Each has a colour, and a box on the page that hides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Connection,
    Request,
    Completion,
    Failure,
    /// A request that failed only because its QP had.
    Flush,
    /// An asynchronous event, or a fault.
    Event,
    /// Any other call that succeeded. These are hidden at first.
    Call,
}

impl Class {
    /// In the order of their numbers, each with its name in the style sheet and its caption.
    pub const ALL: [(Self, &str, &str); 7] = [
        (Self::Connection, "connection", "connections"),
        (Self::Request, "request", "requests"),
        (Self::Completion, "completion", "completions"),
        (Self::Failure, "failure", "failures"),
        (Self::Flush, "flush", "flushes"),
        (Self::Event, "event", "events and faults"),
        (Self::Call, "call", "other calls"),
    ];

    pub fn of(facts: &Facts) -> Self {
        match (&*facts.kind, &*facts.name) {
            _ if facts.result.as_deref() == Some("WR_FLUSH_ERR") => Self::Flush,
            _ if facts.cause.is_some() => Self::Failure,
            ("misuse", _) => Self::Failure,
            ("completion", _) => Self::Completion,
            ("verb", "post_send") => Self::Request,
            ("verb", "modify_qp") => Self::Connection,
            ("cm", name) if CONNECTING_CALLS.contains(&name) || is_cm_event(facts) => Self::Connection,
            ("verb" | "cm", _) => Self::Call,
            _ => Self::Event,
        }
    }

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

fn is_cm_event(facts: &Facts) -> bool {
    facts.kind == "cm" && facts.name.starts_with(char::is_uppercase)
}

/// One event on the chart.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub event: &'a Event,
    pub facts: &'a Facts,
    pub class: Class,
    pub ns: u64,
    /// Indices into [`Trace::ends`]. A message has both, and a fault neither.
    pub from: Option<usize>,
    pub to: Option<usize>,
}

pub(super) fn rows(trace: &Trace) -> Vec<Row<'_>> {
    let mut rows: Vec<Row<'_>> = Vec::with_capacity(trace.events.len());
    for (event, peer) in trace.events.iter().zip(links::peers(trace)) {
        let facts = trace.facts(event);
        let [from, to] = if peer.is_some() && is_cm_event(facts) { [peer, facts.end] } else { [facts.end, peer] };
        let mut row = Row { event, facts, class: Class::of(facts), ns: event.ns, from, to };
        // The trace has a call after the event that it raised. The chart reads from cause to effect.
        let is_call = facts.kind == "cm" && !is_cm_event(facts);
        if let Some(raised) = rows.last_mut().filter(|last| is_call && is_cm_event(last.facts) && last.from == from) {
            row.ns = raised.ns;
            std::mem::swap(raised, &mut row);
        }
        rows.push(row);
    }
    rows
}

impl Row<'_> {
    /// The pieces of the text beside the row, to be joined by spaces. They are apart because each repeats often.
    pub fn label(&self) -> impl Iterator<Item = String> {
        let facts = self.facts;
        let prefix = matches!(&*facts.kind, "fault" | "misuse").then(|| format!("{}:", facts.kind));
        let name = Some(&facts.name).filter(|_| !facts.is_post() || facts.detail.is_none());
        let result = facts.result.as_ref().filter(|result| !matches!(result.as_str(), "OK" | "status 0"));
        let words = [facts.object.as_ref(), prefix.as_ref(), name, facts.detail.as_ref(), result];
        let what = words.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(" ");
        let bytes = self.event.bytes.filter(|_| facts.cause.is_none()).map(|bytes| format!("{bytes} B"));
        [Some(what), bytes, self.event.wr_id.map(|id| format!("wr_id {id:#x}"))].into_iter().flatten()
    }

    /// The cause, if it gets a line of its own. A flush's is among its details.
    pub fn cause(&self) -> Option<&str> {
        self.facts.cause.as_deref().filter(|_| self.class == Class::Failure)
    }
}

/// An argument as people read it: `rkey 0x1200`.
pub(super) fn describe((name, value): &(String, Value)) -> String {
    value.as_str().map_or_else(|| format!("{name} {value}"), |text| format!("{name} {text}"))
}
