//! One event, as `--trace` writes it.

use nix::errno::Errno;
use serde::Serialize;

use super::arguments::Arguments;
use crate::VerbError;
use crate::verbs::WcStatus;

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
    /// Of a request: the QP that it is for, like `node2/fake0 qp 0x112`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    #[serde(skip_serializing_if = "Arguments::is_empty")]
    pub args: Arguments,
    /// `OK`, an errno's name or a completion status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// Of a failure: the call that brought it about, like `; posted in main (a.c:7)`.
    #[serde(skip)]
    pub site: String,
}

impl Record {
    /// `NODE/DEVICE OBJECT`, as far as it has them.
    pub fn subject(&self) -> String {
        let place = [self.node.as_deref(), self.device.as_deref()].into_iter().flatten().collect::<Vec<_>>().join("/");
        self.object.as_ref().map_or_else(|| place.clone(), |object| format!("{place} {object}"))
    }

    pub(super) fn with_error(self, error: Option<&VerbError>) -> Self {
        let result = error.map_or("OK".into(), |error| format!("{:?}", Errno::from_raw(error.errno)));
        Self { result: Some(result), cause: error.map(|error| error.cause.clone()), ..self }
    }

    pub(super) fn with_result(self, result: &str, cause: &str) -> Self {
        Self { result: Some(result.into()), cause: Some(cause.into()), ..self }
    }

    pub(super) fn with_status(self, status: WcStatus, cause: &str) -> Self {
        Self { result: Some(status.name().into()), cause: (status != WcStatus::Success).then(|| cause.into()), ..self }
    }
}
