//! `--explain`: a line on stderr for each failure, with repeats folded.

use std::collections::HashMap;
use std::io::Write;

use fabric::emulator::{Record, RecordKind};

/// The distinct failures to remember. A long run starts afresh after this many.
const MEMORY: usize = 10_000;

#[derive(Default)]
pub struct Explainer {
    /// Each failure's first line, its place in time, and how often it has happened.
    seen: HashMap<Record, (String, usize, u64)>,
}

fn line(record: &Record) -> String {
    let action = match (record.kind, record.detail.as_deref(), record.wr_id) {
        (RecordKind::Verb, Some(state), _) if record.name == "modify_qp" => format!("modify to {state}"),
        (_, _, Some(wr_id)) => format!("{} wr_id {wr_id:#x}", record.name),
        _ => record.name.clone(),
    };
    let parts = [Some(record.subject()), Some(action), record.result.clone(), record.cause.clone()];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

fn print(text: &str) {
    let _ = std::io::stderr().write_all(format!("fakeverbs: {text}\n").as_bytes());
}

impl Explainer {
    pub fn explain(&mut self, record: Record) {
        if self.seen.len() >= MEMORY {
            self.summarise();
        }
        let (text, order) = (line(&record), self.seen.len());
        let (_, _, count) = self.seen.entry(Record { wr_id: None, bytes: None, ..record }).or_insert_with(|| {
            print(&text);
            (text, order, 0)
        });
        *count += 1;
    }

    fn summarise(&mut self) {
        let mut repeated: Vec<_> = self.seen.drain().map(|(_, seen)| seen).filter(|(_, _, count)| *count > 1).collect();
        repeated.sort_by_key(|(_, order, _)| *order);
        for (text, _, count) in repeated {
            print(&format!("{count} times in all: {text}"));
        }
    }
}

impl Drop for Explainer {
    fn drop(&mut self) {
        self.summarise();
    }
}
