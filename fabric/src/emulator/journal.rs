//! What the kernel tells of itself: a record for each event, which has a cause if it is a failure.

use std::time::Duration;

use nix::errno::Errno;
use serde::Serialize;

use super::Emulator;
use crate::VerbError;
use crate::control::{Call, FileId, FileKind, Handle, Reply};
use crate::shm::{ContextId, Posted};
use crate::topology::{DeviceId, NodeId};
use crate::verbs::{AsyncEvent, AttrMask, QpState, SendFlags, Verb, WcStatus, Work};

/// What a record is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordKind {
    #[default]
    Verb,
    Completion,
    /// An asynchronous event.
    Event,
    /// A packet that was lost in silence.
    Drop,
    /// A request that has been waiting for seconds.
    Wait,
    /// A call or an event of the connection manager.
    Cm,
    Fault,
    /// What `--strict` found.
    Misuse,
}

/// One event. Its fields are those of a line of `--trace`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Record {
    pub kind: RecordKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
    /// The verb, the opcode, the event or the fault.
    pub name: String,
    /// The state that `modify_qp` asks for, or the opcode that `post_send` posts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wr_id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// `OK`, an errno's name or a completion status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

impl Record {
    /// `NODE/DEVICE OBJECT`, as far as it has them.
    pub fn subject(&self) -> String {
        let place = [self.node.as_deref(), self.device.as_deref()].into_iter().flatten().collect::<Vec<_>>().join("/");
        self.object.as_ref().map_or_else(|| place.clone(), |object| format!("{place} {object}"))
    }

    fn with_error(self, error: Option<&VerbError>) -> Self {
        let result = error.map_or("OK".into(), |error| format!("{:?}", Errno::from_raw(error.errno)));
        Self { result: Some(result), cause: error.map(|error| error.cause.clone()), ..self }
    }

    fn with_status(self, status: WcStatus, cause: &str) -> Self {
        Self { result: Some(status.name().into()), cause: (status != WcStatus::Success).then(|| cause.into()), ..self }
    }
}

impl Emulator {
    /// Whether anybody reads the causes of failures.
    pub(super) fn explains(&self) -> bool {
        self.settings.explain || self.settings.trace
    }

    /// Makes a record only if somebody will read it.
    fn journal(&mut self, failure: bool, record: impl FnOnce(&Self) -> Record) {
        if self.settings.trace || failure && self.settings.explain {
            let record = record(self);
            self.environment.record(record);
        }
    }

    fn on_node(&self, kind: RecordKind, node: NodeId, name: &str) -> Record {
        Record { kind, node: Some(self.topology().node(node).name.clone()), name: name.into(), ..Record::default() }
    }

    fn on_device(&self, kind: RecordKind, device: DeviceId, name: &str) -> Record {
        Record { device: Some(self.topology().device(device).name.clone()), ..self.on_node(kind, device.node, name) }
    }

    fn on_context(&self, kind: RecordKind, id: ContextId, object: Option<Handle>, name: &str) -> Record {
        let context = &self.contexts[&id];
        let object = object.and_then(|object| self.object_name(object));
        Record { pid: Some(context.pid), object, ..self.on_device(kind, context.device, name) }
    }

    pub(super) fn on_object(&self, kind: RecordKind, handle: Handle, name: &str) -> Record {
        let owner = self.qps.get(&handle).and_then(|qp| Some(qp.users.first()?.context)).or(self.objects.owner(handle));
        owner.map(|id| self.on_context(kind, id, Some(handle), name)).unwrap_or_default()
    }

    fn on_work(&self, kind: RecordKind, key: Handle, work: &Work) -> Record {
        Record { wr_id: Some(work.wr_id), ..self.on_object(kind, key, work.opcode.name()) }
    }

    /// An object as the program knows it: by its number, its key or its handle.
    pub(super) fn object_name(&self, handle: Handle) -> Option<String> {
        if let Some(qp) = self.qps.get(self.qp_aliases.get(&handle).unwrap_or(&handle)) {
            return Some(format!("qp {}", qp.qpn));
        }
        let kind = self.objects.get(handle)?.kind.name();
        Some(
            self.regions
                .get(&handle)
                .map_or_else(|| format!("{kind} {}", handle.0), |region| format!("{kind} {}", region.key)),
        )
    }

    /// Starts a call's record while its object still exists.
    pub(super) fn note_call(&self, file: FileId, device: DeviceId, call: &Call) -> Option<Record> {
        let (verb, object) = self.explains().then(|| call.subject())?;
        let detail = match call {
            Call::ModifyQp { attrs, mask, .. } if mask.contains(AttrMask::STATE) => QpState::from_code(attrs.state),
            _ => None,
        };
        Some(Record {
            pid: Some(self.files[&file].peer.pid),
            object: object.and_then(|object| self.object_name(object)),
            detail: detail.map(|state| state.name().into()),
            bytes: if let Call::RegMr { range, .. } = call { Some(range.length) } else { None },
            ..self.on_device(RecordKind::Verb, device, verb.name())
        })
    }

    pub(super) fn record_call(&mut self, note: Option<Record>, result: &Result<Reply, VerbError>) {
        // Each request of a `post_send` has a record of its own.
        let Some(note) = note.filter(|note| result.is_err() || note.name != Verb::PostSend.name()) else { return };
        let made = match result {
            Ok(Reply::Handle(handle)) => Some(*handle),
            Ok(Reply::Keyed(made)) => Some(made.handle),
            Ok(Reply::Addressed(made)) => Some(made.handle),
            Ok(Reply::Cq(made)) => Some(made.handle),
            Ok(Reply::Queues(made)) => Some(made.handle),
            _ => None,
        };
        self.journal(result.is_err(), |kernel| {
            let object = note.object.clone().or_else(|| kernel.object_name(made?));
            Record { object, ..note }.with_error(result.as_ref().err())
        });
    }

    pub(super) fn record_refusal(&mut self, id: ContextId, verb: Verb, object: Option<Handle>, error: &VerbError) {
        self.journal(true, |kernel| {
            kernel.on_context(RecordKind::Verb, id, object, verb.name()).with_error(Some(error))
        });
    }

    /// Records that a device file did not open, so that no verb could follow.
    pub(super) fn record_refused_open(&mut self, file: FileId, kind: FileKind, node: &str, error: &VerbError) {
        let Some(node) = self.topology().find_node(node) else { return };
        self.journal(true, |kernel| {
            let record = match kind {
                FileKind::Uverbs(index) if index < kernel.topology().node(node).devices.len() => {
                    kernel.on_device(RecordKind::Verb, DeviceId { node, index }, Verb::OpenDevice.name())
                }
                FileKind::RdmaCm => kernel.on_node(RecordKind::Cm, node, "open"),
                _ => kernel.on_node(RecordKind::Verb, node, Verb::OpenDevice.name()),
            };
            Record { pid: Some(kernel.files[&file].peer.pid), ..record }.with_error(Some(error))
        });
    }

    pub(super) fn record_post(&mut self, key: Handle, request: &Posted<'_>) {
        self.journal(false, |kernel| {
            let record = kernel.on_work(RecordKind::Verb, key, &request.work).with_error(None);
            Record {
                name: Verb::PostSend.name().into(),
                detail: Some(record.name.clone()),
                bytes: Some(request.length()),
                ..record
            }
        });
    }

    pub(super) fn record_completion(&mut self, key: Handle, request: &Posted<'_>, status: WcStatus, cause: &str) {
        let failed = status != WcStatus::Success;
        if failed || request.work.flags.contains(SendFlags::SIGNALED) {
            self.journal(failed, |kernel| {
                let record = kernel.on_work(RecordKind::Completion, key, &request.work);
                Record { bytes: Some(request.length()), ..record.with_status(status, cause) }
            });
        }
    }

    /// Records the receive that the kernel's engine has just completed, if it has.
    pub(super) fn record_receive(&mut self, responder: Handle, cause: &str) {
        let Some(completion) = self.engine.received.take() else { return };
        self.journal(completion.status != WcStatus::Success, |kernel| {
            let record = kernel.on_object(RecordKind::Completion, responder, completion.opcode.name());
            Record {
                wr_id: Some(completion.wr_id),
                bytes: Some(completion.byte_len.into()),
                ..record.with_status(completion.status, cause)
            }
        });
    }

    pub(super) fn record_drop(&mut self, key: Handle, work: &Work, cause: &str) {
        self.journal(true, |kernel| Record {
            result: Some("dropped".into()),
            cause: Some(cause.into()),
            ..kernel.on_work(RecordKind::Drop, key, work)
        });
    }

    pub(super) fn record_long_wait(&mut self, key: Handle, request: &Posted<'_>, age: Duration, cause: &str) {
        self.journal(true, |kernel| Record {
            result: Some(format!("waiting for {} s", age.as_secs())),
            cause: Some(cause.into()),
            ..kernel.on_work(RecordKind::Wait, key, &request.work)
        });
    }

    /// Records a failure that no verb or completion of the object's owner shows.
    pub(super) fn record_failure(&mut self, handle: Handle, name: &str, result: &str, cause: &str) {
        self.journal(true, |kernel| Record {
            result: Some(result.into()),
            cause: Some(cause.into()),
            ..kernel.on_object(RecordKind::Drop, handle, name)
        });
    }

    pub(super) fn record_event(&mut self, id: ContextId, event: AsyncEvent, object: Option<Handle>) {
        self.journal(false, |kernel| kernel.on_context(RecordKind::Event, id, object, event.name()));
    }

    pub(super) fn record_cm_command(
        &mut self,
        file: FileId,
        node: NodeId,
        name: &str,
        id: Option<u32>,
        error: Option<&VerbError>,
    ) {
        self.journal(error.is_some(), |kernel| {
            let (pid, object) = (Some(kernel.files[&file].peer.pid), id.map(|id| format!("cm_id {id}")));
            Record { pid, object, ..kernel.on_node(RecordKind::Cm, node, name) }.with_error(error)
        });
    }

    pub(super) fn record_cm_event(&mut self, node: NodeId, id: u32, event: &str, status: i32, cause: Option<&str>) {
        self.journal(cause.is_some(), |kernel| Record {
            object: Some(format!("cm_id {id}")),
            result: Some(format!("status {status}")),
            cause: cause.map(Into::into),
            ..kernel.on_node(RecordKind::Cm, node, event)
        });
    }

    /// The report tells of misuse at the end, so this is for the trace alone.
    pub(super) fn record_misuse(&mut self, object: Handle, what: &str) {
        self.journal(false, |kernel| kernel.on_object(RecordKind::Misuse, object, what));
    }

    pub(super) fn record_fault(&mut self, text: &str, failure: Option<String>) {
        self.journal(failure.is_some(), |_| Record {
            kind: RecordKind::Fault,
            name: text.into(),
            cause: failure,
            ..Record::default()
        });
    }
}
