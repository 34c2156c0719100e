//! `--explain`: a line on stderr for each failure.
//!
//! A thread of its own makes the lines, because finding a call site's function can take seconds.

mod fold;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fabric::emulator::{Record, RecordKind};

use self::fold::Folder;
use super::Stderr;
use crate::symbols::Symbols;

/// The records that may wait for the thread. Any more are only counted.
const BACKLOG: usize = 1 << 16;

pub struct Explainer {
    /// `None` once it is being dropped.
    running: Option<(SyncSender<Box<Record>>, JoinHandle<()>)>,
    missed: u64,
    stderr: Stderr,
}

impl Explainer {
    /// With `all`, nothing is folded.
    pub fn start(all: bool, stderr: Stderr) -> io::Result<Self> {
        let (sender, records) = mpsc::sync_channel::<Box<Record>>(BACKLOG);
        let mut out = stderr.clone();
        let explain = move || {
            let mut symbols = Symbols::default();
            let print = |text: String| print(&mut out, &symbols.expand(&text));
            if all {
                records.iter().filter(|record| record.cause.is_some()).map(|it| line(&it)).for_each(print);
            } else {
                print_folded(&records, print);
            }
        };
        let thread = thread::Builder::new().name("explain".into()).spawn(explain)?;
        Ok(Self { running: Some((sender, thread)), missed: 0, stderr })
    }

    /// Takes a failure, or a call that succeeded and so may show an earlier failure to be a probe.
    pub fn explain(&mut self, record: Record) {
        let Some((sender, _)) = self.running.as_ref().filter(|_| Folder::cares_for(&record)) else { return };
        let is_failure = record.cause.is_some();
        self.missed += u64::from(sender.try_send(Box::new(record)).is_err() && is_failure);
    }
}

impl Drop for Explainer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            let _ = thread.join();
        }
        if self.missed != 0 {
            print(&mut self.stderr, &format!("{} more failures came too fast to be explained", self.missed));
        }
    }
}

fn print(stderr: &mut Stderr, text: &str) {
    let _ = stderr.write_all(format!("fakeverbs: {text}\n").as_bytes());
}

fn print_folded(records: &Receiver<Box<Record>>, mut print: impl FnMut(String)) {
    let mut folder = Folder::default();
    loop {
        let wait = folder.next_due().map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        match records.recv_timeout(wait) {
            Ok(record) => folder.add(*record, Instant::now()),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return folder.finish().into_iter().for_each(print),
        }
        folder.take_due(Instant::now()).into_iter().for_each(&mut print);
    }
}

fn line(record: &Record) -> String {
    let action = match (record.kind, record.detail.as_deref(), record.wr_id) {
        (RecordKind::Verb, Some(state), _) if record.name == "modify_qp" => format!("modify to {state}"),
        (_, _, Some(wr_id)) => format!("{} wr_id {wr_id:#x}", record.name),
        _ => record.name.clone(),
    };
    let parts = [Some(record.subject()), Some(action), record.result.clone(), record.cause.clone()];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ") + &record.site
}
