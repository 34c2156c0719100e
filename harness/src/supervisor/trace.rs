//! `--trace`: the kernel's records as JSON Lines.

use std::io;
use std::path::Path;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use fabric::emulator::Record;
use serde::Serialize;

use super::outlet::{Gauge, Outlet};
use crate::symbols;

/// The version of the format. It changes only when a field is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Header {
    format: &'static str,
    version: u32,
    seed: u64,
    start_unix_ns: u64,
}

#[derive(Serialize)]
struct Line<'a> {
    ns: u64,
    #[serde(flatten)]
    record: &'a Record,
}

pub struct Trace {
    outlet: Outlet,
    start: Instant,
}

impl Trace {
    pub fn create(path: &Path, seed: u64) -> io::Result<Self> {
        let start_unix_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let header = line(&Header { format: "fakeverbs-trace", version: VERSION, seed, start_unix_ns });
        Ok(Self { outlet: Outlet::create("the trace", path, &header)?, start: Instant::now() })
    }

    pub fn gauge(&self) -> Option<Gauge> {
        self.outlet.gauge()
    }

    pub fn write(&mut self, record: &Record) {
        if self.outlet.is_open() {
            let plain = record.cause.as_deref().map(symbols::without_symbols);
            let plain = plain.map(|cause| Record { cause: Some(cause), ..record.clone() });
            let ns = self.start.elapsed().as_nanos() as u64;
            self.outlet.write(&line(&Line { ns, record: plain.as_ref().unwrap_or(record) }));
        }
    }
}

fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("a record has only text and numbers");
    line.push(b'\n');
    line
}
