//! Reading topology files: from text to a checked [`Topology`] with every default filled in.

mod catalog;
mod cluster;
mod device;
mod document;
mod ethernet;
#[cfg(test)]
mod ethernet_tests;
mod gids;
mod hardware;
mod hostlist;
mod limits;
mod port;
pub mod sriov;
#[cfg(test)]
mod tests;
mod uniqueness;
mod wiring;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use catalog::{Builtin, DEFAULT_FIXTURE, FIXTURES, MODELS, fixture, model};
pub use cluster::{MAX_NODES, MAX_PORTS};
pub use ethernet::MAX_VLANS;
pub use hardware::Hardware;
pub use limits::limit_maximum;
pub use wiring::{MAX_CABLES, MAX_SWITCHES};

use crate::spelling;
use crate::topology::Topology;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Why a topology was refused.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{origin}:{line}: {cause}")]
    Invalid { origin: String, line: usize, cause: String },
    #[error("{path}: {source}")]
    Unreadable { path: String, source: io::Error },
    /// No built-in fixture or model has the name. The message lists those that exist.
    #[error("{0}")]
    Unknown(String),
}

/// Reads the built-in fixture named `spec`, or else the file at that path.
///
/// # Errors
/// If there is neither, or the topology is wrong.
pub fn load(spec: &str) -> Result<Topology, Error> {
    match fixture(spec) {
        Ok(fixture) if fixture.name == spec || !Path::new(spec).is_file() => parse(fixture.text, fixture.name),
        Err(unknown) if !spec.contains(['/', '.']) && !Path::new(spec).exists() => Err(unknown),
        _ => parse(&read_text(spec)?, spec),
    }
}

/// The text of a file that a user has saved.
///
/// # Errors
/// If it can't be read, is too long, or is no text.
pub fn read_text(path: &str) -> Result<String, Error> {
    decode(&read(path)?, path)
}

/// Reads a topology from its text. `origin` names it in errors.
///
/// # Errors
/// If the topology is wrong, with the line and the cause.
pub fn parse(text: &str, origin: &str) -> Result<Topology, Error> {
    let text = text.trim_start_matches('\u{feff}');
    document::read(text, cluster::build)
        .map_err(|problem| invalid(origin, &text.as_bytes()[..problem.at], problem.cause))
}

/// An error at the end of `before`.
fn invalid(origin: &str, before: &[u8], cause: String) -> Error {
    Error::Invalid { origin: origin.to_owned(), line: 1 + before.iter().filter(|byte| **byte == b'\n').count(), cause }
}

fn read(path: &str) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= MAX_FILE_BYTES => Ok(bytes),
        Ok(_) => Err(io::Error::other(format!("the file can have at most {} MiB", MAX_FILE_BYTES >> 20))),
        Err(error) => Err(error),
    }
    .map_err(|source| Error::Unreadable { path: path.to_owned(), source })
}

/// UTF-8, or the UTF-16 with a byte order mark that PowerShell's redirection writes.
fn decode(bytes: &[u8], origin: &str) -> Result<String, Error> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
                invalid(origin, &bytes[..error.valid_up_to()], "this line is not UTF-8; save the file as UTF-8".into())
            });
        }
    };
    let units: Vec<u16> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
    Ok(String::from_utf16_lossy(&units))
}
