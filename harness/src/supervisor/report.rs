//! What a supervisor leaves behind when it ends.

use std::{io, thread};

use serde::{Deserialize, Serialize};

use crate::symbols::Symbols;

/// What a fabric saw, with call sites in words.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The seed, if chance had a part. A failing run prints it.
    pub seed: Option<u64>,
    /// The misuse that was found, a line each. Any makes the run fail.
    pub misuse: Vec<String>,
    /// The objects that `strict` saw leaked, a line each.
    pub warnings: Vec<String>,
    /// Why the supervisor ended early. Its findings are lost then, so the run fails.
    pub failure: Option<String>,
}

impl Report {
    pub(super) fn new(outcome: io::Result<fabric::emulator::Report>) -> Self {
        let seen = match outcome {
            Ok(seen) => seen,
            Err(error) => return Self { failure: Some(format!("the supervisor failed: {error}")), ..Self::default() },
        };
        let mut symbols = Symbols::default();
        let mut expand = |lines: Vec<String>| lines.iter().map(|line| symbols.expand(line)).collect();
        Self { seed: seen.seed, misuse: expand(seen.misuse), warnings: expand(seen.warnings), failure: None }
    }
}

/// The end of the supervisor's thread, with a panic as an error.
pub(super) fn outcome<T>(joined: thread::Result<io::Result<T>>) -> io::Result<T> {
    joined.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(io::Error::other(format!("it panicked, which is a bug in fakeverbs: {}", text.unwrap_or_default())))
    })
}
