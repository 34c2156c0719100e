//! Makes programs wait while the trace's reader is behind, so that the trace stays whole.
//!
//! Only device files wait. The supervisor goes on serving `status`, `fault` and the ends of processes.

use std::time::{Duration, Instant};

use fabric::control::{FileId, FileKind, Request};
use rustc_hash::FxHashSet;

use super::outlet::Gauge;

/// The bytes of trace that may wait for their reader before programs do.
const HIGH_WATER: usize = 64 << 10;
const LOOK_EVERY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Throttle {
    trace: Option<Gauge>,
    device_files: FxHashSet<FileId>,
    held: Vec<FileId>,
}

impl Throttle {
    pub fn new(trace: Option<Gauge>) -> Self {
        Self { trace, ..Self::default() }
    }

    fn is_behind(&self) -> bool {
        self.trace.as_ref().is_some_and(|trace| trace.waiting_bytes() > HIGH_WATER)
    }

    pub fn note(&mut self, file: FileId, request: &Request) {
        if matches!(request, Request::Hello { kind, .. } if *kind != FileKind::Admin) {
            self.device_files.insert(file);
        }
    }

    pub fn forget(&mut self, file: FileId) {
        self.device_files.remove(&file);
    }

    /// Whether the file's requests must wait. If so, [`Self::release`] names it later.
    pub fn holds(&mut self, file: FileId) -> bool {
        let holds = self.is_behind() && self.device_files.contains(&file);
        self.held.extend(holds.then_some(file));
        holds
    }

    pub fn next_look(&self, now: Instant) -> Option<Instant> {
        (!self.held.is_empty()).then(|| now + LOOK_EVERY)
    }

    /// The files that may go on.
    pub fn release(&mut self) -> Vec<FileId> {
        if self.is_behind() { Vec::new() } else { std::mem::take(&mut self.held) }
    }
}
