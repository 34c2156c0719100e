//! What the emulator tells of itself: a record for each event, which has a cause if it is a failure.

mod arguments;
mod record;
mod sites;

use std::fmt;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use arguments::Arguments;
pub use record::{Record, RecordKind};
pub use sites::{During, Sites};

use crate::VerbError;
use crate::address::{Key, Qpn};
use crate::control::Call;
use crate::ids::{Handle, Kind};
use crate::shm::Posted;
use crate::topology::{DeviceId, NodeId, Topology};
use crate::verbs::{AsyncEvent, AttrMask, Completion, QpState, SendFlags, Verb, WcStatus, Work};

/// An object as the program knows it.
#[derive(Clone, Copy)]
pub enum Name {
    Qp(Qpn),
    Mr(Key),
    CmId(u32),
    Other(Kind, Handle),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qp(qpn) => write!(f, "qp {qpn}"),
            Self::Mr(key) => write!(f, "mr {key}"),
            Self::CmId(id) => write!(f, "cm_id {id}"),
            Self::Other(kind, handle) => write!(f, "{} {}", kind.name(), handle.0),
        }
    }
}

/// Whom a record is about, as far as that is known.
#[derive(Clone, Copy, Default)]
pub struct Subject {
    node: Option<NodeId>,
    device: Option<usize>,
    pid: Option<u32>,
    object: Option<Name>,
}

impl Subject {
    pub fn node(node: NodeId) -> Self {
        Self { node: Some(node), ..Self::default() }
    }

    pub fn device(device: DeviceId) -> Self {
        Self { device: Some(device.index), ..Self::node(device.node) }
    }

    pub fn of_process(self, pid: u32) -> Self {
        Self { pid: Some(pid), ..self }
    }

    /// Names the object, unless it has a name already.
    pub fn about(self, object: Option<Name>) -> Self {
        Self { object: self.object.or(object), ..self }
    }
}

/// Which records somebody reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Nothing,
    Failures,
    Everything,
}

/// Makes records. Every part has a copy, and all write to one queue.
#[derive(Clone)]
pub struct Journal {
    wanted: Wanted,
    /// Each node's name, and its devices'.
    names: Rc<[(String, Vec<String>)]>,
    queue: mpsc::Sender<Record>,
    sites: Sites,
}

impl Journal {
    pub fn new(topology: &Topology, wanted: Wanted) -> (Self, mpsc::Receiver<Record>) {
        let (queue, records) = mpsc::channel();
        let names = topology.nodes.iter();
        let names = names.map(|node| (node.name.clone(), node.devices.iter().map(|one| one.name.clone()).collect()));
        (Self { wanted, names: names.collect(), queue, sites: Sites::default() }, records)
    }

    pub fn sites(&self) -> &Sites {
        &self.sites
    }

    /// Whether anybody reads the causes of failures.
    pub fn explains(&self) -> bool {
        self.wanted != Wanted::Nothing
    }

    /// Makes a record only if somebody will read it. Calls that succeed help to explain: they show a probe for what it is.
    fn note(&self, explaining: bool, record: impl FnOnce() -> Record) {
        if self.wanted == Wanted::Everything || explaining && self.explains() {
            let record = record();
            let site = record.cause.as_ref().map(|_| self.sites.current_in_words()).unwrap_or_default();
            let _ = self.queue.send(Record { site, ..record });
        }
    }

    /// The start of a record.
    pub fn on(&self, kind: RecordKind, subject: Subject, name: &str) -> Record {
        let names = subject.node.and_then(|node| self.names.get(node.0));
        Record {
            kind,
            node: names.map(|(node, _)| node.clone()),
            device: names.zip(subject.device).and_then(|((_, devices), index)| devices.get(index).cloned()),
            pid: subject.pid,
            object: subject.object.map(|object| object.to_string()),
            name: name.into(),
            ..Record::default()
        }
    }

    fn on_work(&self, kind: RecordKind, qp: Subject, work: &Work) -> Record {
        Record { wr_id: Some(work.wr_id), ..self.on(kind, qp, work.opcode.name()) }
    }

    /// A verb that went to the supervisor.
    pub fn call(&self, subject: Subject, call: &Call, error: Option<&VerbError>) {
        let (verb, _) = call.subject();
        // Each request of a `post_send` has a record of its own.
        if verb == Verb::PostSend && error.is_none() {
            return;
        }
        let state = match call {
            Call::ModifyQp { attrs, mask, .. } if mask.contains(AttrMask::STATE) => QpState::from_code(attrs.state),
            _ => None,
        };
        self.note(error.is_some() || !matches!(call, Call::Announce(..)), || Record {
            detail: state.map(|state| state.name().into()),
            args: if self.wanted == Wanted::Everything { Arguments::of_call(call) } else { Arguments::default() },
            bytes: if let Call::RegMr { range, .. } = call { Some(range.length) } else { None },
            ..self.on(RecordKind::Verb, subject, verb.name()).with_error(error)
        });
    }

    /// A verb that failed before it became a [`Call`].
    pub fn refusal(&self, subject: Subject, verb: Verb, error: &VerbError) {
        self.note(true, || self.on(RecordKind::Verb, subject, verb.name()).with_error(Some(error)));
    }

    pub fn post(&self, qp: Subject, request: &Posted<'_>, peer: impl FnOnce() -> Option<String>) {
        self.note(false, || Record {
            name: Verb::PostSend.name().into(),
            detail: Some(request.work.opcode.name().into()),
            peer: peer(),
            args: Arguments::of_request(request),
            bytes: Some(request.length()),
            ..self.on_work(RecordKind::Verb, qp, &request.work).with_error(None)
        });
    }

    pub fn completion(&self, qp: Subject, request: &Posted<'_>, status: WcStatus, cause: &str) {
        let failed = status != WcStatus::Success;
        if failed || request.work.flags.contains(SendFlags::SIGNALED) {
            self.note(failed, || Record {
                bytes: Some(request.length()),
                ..self.on_work(RecordKind::Completion, qp, &request.work).with_status(status, cause)
            });
        }
    }

    pub fn receive(&self, responder: Subject, completion: &Completion, cause: &str) {
        self.note(completion.status != WcStatus::Success, || Record {
            wr_id: Some(completion.wr_id),
            bytes: Some(completion.byte_len.into()),
            ..self.on(RecordKind::Completion, responder, completion.opcode.name()).with_status(completion.status, cause)
        });
    }

    pub fn dropped(&self, qp: Subject, work: &Work, cause: &str) {
        self.note(true, || self.on_work(RecordKind::Drop, qp, work).with_result("dropped", cause));
    }

    pub fn long_wait(&self, qp: Subject, work: &Work, age: Duration, cause: &str) {
        self.note(true, || {
            self.on_work(RecordKind::Wait, qp, work).with_result(&format!("waiting for {} s", age.as_secs()), cause)
        });
    }

    /// A failure that no verb or completion of the object's owner shows.
    pub fn failure(&self, subject: Subject, name: &str, result: &str, cause: &str) {
        self.note(true, || self.on(RecordKind::Drop, subject, name).with_result(result, cause));
    }

    pub fn event(&self, subject: Subject, event: AsyncEvent) {
        self.note(false, || self.on(RecordKind::Event, subject, event.name()));
    }

    pub fn cm_command(&self, subject: Subject, name: &str, error: Option<&VerbError>) {
        self.note(true, || self.on(RecordKind::Cm, subject, name).with_error(error));
    }

    pub fn cm_event(&self, id: Subject, event: &str, status: i32, cause: Option<&str>) {
        self.note(cause.is_some(), || Record {
            result: Some(format!("status {status}")),
            cause: cause.map(Into::into),
            ..self.on(RecordKind::Cm, id, event)
        });
    }

    /// The report tells of misuse at the end, so this is for the trace alone.
    pub fn misuse(&self, subject: Subject, what: &str) {
        self.note(false, || self.on(RecordKind::Misuse, subject, what));
    }

    pub fn fault(&self, text: &str, failure: Option<String>) {
        self.note(failure.is_some(), || Record {
            cause: failure,
            ..self.on(RecordKind::Fault, Subject::default(), text)
        });
    }
}
