//! Chrome's trace format, for Perfetto: a process for each node, a thread for each queue pair, an instant for each
//! event, and a span from each request's post to its completion.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::chart::Class;
use super::links;
use super::trace::{Event, Trace};

/// The process and the thread of events that are on no node. Perfetto keeps 0 for the kernel's idle task.
const FABRIC: usize = 1;

/// An entry of `traceEvents`.
#[derive(Serialize)]
struct Entry<'a> {
    ph: &'static str,
    name: &'a str,
    cat: &'static str,
    /// Microseconds.
    ts: f64,
    pid: usize,
    tid: usize,
    /// What ties a span's beginning to its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    id2: Option<Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    args: Map<String, Value>,
}

/// Writes `trace` in Chrome's trace format.
///
/// # Errors
///
/// Those of `out`.
pub fn write_chrome_json(out: &mut impl Write, trace: &Trace) -> io::Result<()> {
    let about = json!({"seed": trace.seed.map(|seed| seed.to_string()), "cut_off": trace.cut_off});
    writeln!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    write!(out, "{}", naming("process_name", (FABRIC, FABRIC), "fabric"))?;
    for (node, name) in trace.nodes.iter().enumerate() {
        write!(out, ",\n{}", naming("process_name", (process(node), process(node)), name))?;
    }
    for (index, end) in trace.ends.iter().enumerate() {
        let name = end.qp.as_deref().unwrap_or("other objects");
        write!(out, ",\n{}", naming("thread_name", track(trace, Some(index)), name))?;
    }

    let mut write = |entry: Entry<'_>| {
        out.write_all(b",\n")?;
        serde_json::to_writer(&mut *out, &entry).map_err(io::Error::from)
    };
    for (event, post) in trace.events.iter().zip(links::posts(trace)) {
        let facts = trace.facts(event);
        let words = [Some(&facts.name), facts.detail.as_ref(), facts.cause.as_ref().and(facts.result.as_ref())];
        let name = words.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(" ");
        write(Entry { args: arguments(trace, event), ..entry(trace, event, "i", &name) })?;
        let Some(post) = post else { continue };
        let name = format!("{} {}", facts.object.as_deref().unwrap_or_default(), facts.name);
        for (phase, edge) in [("b", &trace.events[post]), ("e", event)] {
            let id2 = Some(json!({"local": format!("{post:#x}")}));
            write(Entry { cat: "outstanding", id2, ..entry(trace, edge, phase, &name) })?;
        }
    }
    writeln!(out, "\n]}}")
}

fn process(node: usize) -> usize {
    FABRIC + 1 + node
}

/// The process and the thread of an end. No thread has a process's number, which would make it that one's main thread.
fn track(trace: &Trace, end: Option<usize>) -> (usize, usize) {
    end.map_or((FABRIC, FABRIC), |end| (process(trace.ends[end].node), process(trace.nodes.len()) + end))
}

fn naming(what: &str, (pid, tid): (usize, usize), name: &str) -> Value {
    json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
}

fn entry<'a>(trace: &Trace, event: &Event, ph: &'static str, name: &'a str) -> Entry<'a> {
    let facts = trace.facts(event);
    let (pid, tid) = track(trace, facts.end);
    Entry {
        ph,
        name,
        cat: Class::of(facts).name(),
        ts: event.ns as f64 / 1000.0,
        pid,
        tid,
        id2: None,
        args: Map::new(),
    }
}

fn arguments(trace: &Trace, event: &Event) -> Map<String, Value> {
    let facts = trace.facts(event);
    let peer = facts.peer.map(|end| &trace.ends[end]).map(|end| end.qp.as_ref().unwrap_or(&trace.nodes[end.node]));
    let own = [
        ("object", json!(facts.object)),
        ("peer", json!(peer)),
        ("pid", json!(facts.pid)),
        // A viewer's numbers have 53 bits.
        ("wr_id", json!(event.wr_id.map(|id| format!("{id:#x}")))),
        ("bytes", json!(event.bytes)),
        ("result", json!(facts.result)),
        ("cause", json!(facts.cause)),
    ];
    let own = own.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value));
    own.chain(trace.arguments(event).cloned()).collect()
}
