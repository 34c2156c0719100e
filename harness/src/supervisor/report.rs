//! What a supervisor leaves behind when it ends.

use std::{io, thread};

use fabric::fault::Place;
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
    /// The places in the code that each line of `misuse` names.
    pub misuse_places: Vec<String>,
    pub crashes: Vec<Located>,
    /// The call that a fault on single operations struck first.
    pub struck: Option<Located>,
    /// The census, if one was taken.
    pub calls: Vec<Calls>,
}

/// Words that name a place in a program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Located {
    /// With the callers of the place.
    pub text: String,
    /// The place alone.
    pub innermost: String,
}

impl Located {
    fn new(symbols: &mut Symbols, text: impl ToString) -> Self {
        let text = text.to_string();
        Self { text: symbols.expand(&text), innermost: symbols.innermost(&text) }
    }
}

/// A place that the census found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calls {
    pub place: Place,
    pub located: Located,
}

impl Report {
    pub(super) fn new(outcome: io::Result<fabric::emulator::Report>, crashes: &str) -> Self {
        let seen = match outcome {
            Ok(seen) => seen,
            Err(error) => return Self { failure: Some(format!("the supervisor failed: {error}")), ..Self::default() },
        };
        let symbols = &mut Symbols::default();
        let calls = seen.places.into_iter().map(|place| Calls { located: Located::new(symbols, &place.site), place });
        Self {
            calls: calls.collect(),
            seed: seen.seed,
            misuse: seen.misuse.iter().map(|line| symbols.expand(line)).collect(),
            misuse_places: seen.misuse.iter().map(|line| symbols.innermost(line)).collect(),
            warnings: seen.warnings.iter().map(|line| symbols.expand(line)).collect(),
            crashes: crashes.lines().map(|line| Located::new(symbols, line)).collect(),
            struck: seen.struck.map(|site| Located::new(symbols, site)),
            failure: None,
        }
    }
}

/// The end of the supervisor's thread, with a panic as an error.
pub(super) fn outcome<T>(joined: thread::Result<io::Result<T>>) -> io::Result<T> {
    joined.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(io::Error::other(format!("it panicked, which is a bug in fakeverbs: {}", text.unwrap_or_default())))
    })
}
