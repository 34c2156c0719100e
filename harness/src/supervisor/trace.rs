//! `--trace`: the kernel's records as JSON Lines.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use fabric::emulator::Record;
use serde::Serialize;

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
    path: PathBuf,
    /// `None` once a write has failed.
    file: Option<File>,
    start: Instant,
}

impl Trace {
    pub fn create(path: &Path, seed: u64) -> io::Result<Self> {
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("can't write the trace {}: {error}", path.display()))
        };
        let mut file = File::create(path).map_err(named)?;
        let start_unix_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        write_line(&mut file, &Header { format: "fakeverbs-trace", version: VERSION, seed, start_unix_ns })
            .map_err(named)?;
        Ok(Self { path: path.into(), file: Some(file), start: Instant::now() })
    }

    pub fn write(&mut self, record: &Record) {
        let Some(file) = &mut self.file else { return };
        if let Err(error) = write_line(file, &Line { ns: self.start.elapsed().as_nanos() as u64, record }) {
            let _ = writeln!(io::stderr(), "fakeverbs: the trace {} ends here: {error}", self.path.display());
            self.file = None;
        }
    }
}

/// One write for each line and no buffer, so that a crash of anything loses none.
fn write_line(file: &mut File, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    file.write_all(&line)
}
