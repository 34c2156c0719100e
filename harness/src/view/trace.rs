//! Reads a trace of any release. Most lines repeat a few facts, which are kept once each.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Distinct values, numbered in the order of their first use.
pub(super) type Table<T> = IndexSet<T, FxBuildHasher>;

/// Why a file can't be read as a trace.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("it holds no trace; `fakeverbs run --trace FILE` writes one")]
    Empty,
    #[error("it is not a trace, which is JSON Lines in UTF-8 as `fakeverbs run --trace FILE` writes it: {0}")]
    Foreign(serde_json::Error),
    #[error("its format is version {0}, which needs a later fakeverbs")]
    Version(u64),
    #[error("the trace is damaged: {0}")]
    Damaged(serde_json::Error),
    #[error("a second trace starts on line {0}; view each by itself")]
    Joined(usize),
}

#[derive(Deserialize)]
struct Header {
    version: u64,
    seed: Option<u64>,
}

/// What happened and where, without the numbers that change from one request to the next.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Facts {
    pub kind: String,
    pub name: String,
    /// An index into [`Trace::ends`]. Faults have none.
    pub end: Option<usize>,
    /// The other end, if the line names it.
    pub peer: Option<usize>,
    pub object: Option<String>,
    pub pid: Option<u32>,
    pub detail: Option<String>,
    pub result: Option<String>,
    pub cause: Option<String>,
}

impl Facts {
    pub fn is_post(&self) -> bool {
        self.kind == "verb" && self.name == "post_send" && self.cause.is_none()
    }

    pub fn is_receive(&self) -> bool {
        self.kind == "completion" && self.name.starts_with("RECV")
    }
}

/// Where something happens: a node, and on it perhaps a queue pair.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct End {
    /// An index into [`Trace::nodes`].
    pub node: usize,
    /// Like `node1/fake0 qp 0x12`.
    pub qp: Option<String>,
}

/// One line.
#[derive(Debug)]
pub(super) struct Event {
    pub ns: u64,
    /// An index into [`Trace::facts`].
    pub facts: usize,
    pub wr_id: Option<u64>,
    pub bytes: Option<u64>,
    /// Indices into [`Trace::arguments`].
    pub arguments: Box<[usize]>,
}

#[derive(Deserialize)]
struct Line {
    ns: u64,
    kind: String,
    name: String,
    node: Option<String>,
    device: Option<String>,
    pid: Option<u32>,
    object: Option<String>,
    peer: Option<String>,
    detail: Option<String>,
    wr_id: Option<u64>,
    bytes: Option<u64>,
    result: Option<String>,
    cause: Option<String>,
    #[serde(default)]
    args: Map<String, Value>,
    /// Fields that this release doesn't know are shown as arguments.
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// A whole trace.
#[derive(Debug, Default)]
pub struct Trace {
    pub(super) seed: Option<u64>,
    pub(super) events: Vec<Event>,
    pub(super) facts: Table<Facts>,
    pub(super) ends: Table<End>,
    pub(super) nodes: Table<String>,
    pub(super) arguments: Table<(String, Value)>,
    /// Whether the file ends in the middle of a line, which is left out.
    pub cut_off: bool,
}

impl Trace {
    /// Reads a file's content. The header may be missing, as it is after `grep` or `jq`.
    ///
    /// # Errors
    ///
    /// If it is no trace, is of a later format, or is damaged anywhere but at its end.
    pub fn parse(file: &[u8]) -> Result<Self, TraceError> {
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        let mut trace = Self::default();
        let header = header_at(file);
        if let Some(header) = &header {
            trace.seed = header.seed;
            if header.version != 1 {
                return Err(TraceError::Version(header.version));
            }
        }
        // The header's place stays in the text, so that errors give the file's own line numbers.
        let mut reader = serde_json::Deserializer::from_slice(file);
        if header.is_some() {
            serde::de::IgnoredAny::deserialize(&mut reader).map_err(TraceError::Damaged)?;
        }
        let mut lines = reader.into_iter::<Line>();
        while let Some(line) = lines.next() {
            match line {
                Ok(line) => trace.add(line),
                Err(error) if header.is_none() && trace.events.is_empty() => return Err(TraceError::Foreign(error)),
                Err(error) if error.is_eof() => trace.cut_off = true,
                Err(error) if header_at(&file[lines.byte_offset()..]).is_some() => {
                    return Err(TraceError::Joined(error.line()));
                }
                Err(error) => return Err(TraceError::Damaged(error)),
            }
        }
        if header.is_none() && trace.events.is_empty() {
            return Err(TraceError::Empty);
        }
        Ok(trace)
    }

    pub(super) fn facts(&self, event: &Event) -> &Facts {
        &self.facts[event.facts]
    }

    pub(super) fn arguments<'a>(&'a self, event: &'a Event) -> impl Iterator<Item = &'a (String, Value)> {
        event.arguments.iter().map(|&index| &self.arguments[index])
    }

    fn add(&mut self, line: Line) {
        let Line { ns, kind, name, node, device, pid, object, peer, detail, wr_id, bytes, result, cause, .. } = line;
        let end = node.map(|node| {
            let qp = object.as_ref().filter(|object| object.starts_with("qp "));
            self.end(&node, qp.map(|qp| format!("{node}/{} {qp}", device.as_deref().unwrap_or_default())))
        });
        let peer = peer.map(|peer| {
            let node = peer.split(['/', ' ']).next().unwrap_or_default();
            self.end(node, peer.contains(" qp ").then(|| peer.clone()))
        });
        let device = device.map(|device| ("device".into(), device.into()));
        let arguments = line.args.into_iter().chain(line.others).chain(device);
        let arguments = arguments.map(|argument| self.arguments.insert_full(argument).0).collect();
        let facts = self.facts.insert_full(Facts { kind, name, end, peer, object, pid, detail, result, cause }).0;
        self.events.push(Event { ns, facts, wr_id, bytes, arguments });
    }

    fn end(&mut self, node: &str, qp: Option<String>) -> usize {
        let node = self.nodes.get_index_of(node).unwrap_or_else(|| self.nodes.insert_full(node.into()).0);
        self.ends.insert_full(End { node, qp }).0
    }
}

fn header_at(text: &[u8]) -> Option<Header> {
    let first: Value = serde_json::Deserializer::from_slice(text).into_iter().next()?.ok()?;
    (first["format"] == "fakeverbs-trace").then(|| Header::deserialize(first).ok())?
}
