//! `fakeverbs fault`.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use fabric::control::{Connection, FABRIC_VARIABLE, FileKind, Request};
use fabric::fault::SYNOPSES;

/// Change the live fabric; the change is in effect on return
#[derive(clap::Args)]
#[command(after_help = catalogue())]
pub struct Args {
    /// The fault, with its arguments and options
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "FAULT")]
    words: Vec<String>,
}

fn catalogue() -> String {
    let mut text = String::from("Faults:\n");
    for kind in SYNOPSES {
        let _ = writeln!(text, "  {:<42}{}", format!("{} {}", kind.name, kind.arguments), kind.summary);
    }
    text + "
A sole device or port can be left out of its name. WHERE is NODE, NODE/DEV or all.

The faults from fail-verb to cm-disconnect strike every time, unless they have one of:
  --nth N       Only the Nth time from now
  --rate P      At random, like 0.05 or 5%; see --seed of run and up

The cm- faults strike one step of the handshake, by default the first in their list:
  --at STEP     cm-reject: connect, accept. cm-disconnect: establish, accept.
                cm-timeout: connect, address, route, accept, establish

Timing:
  --after TIME  Start later, like 500ms or 2s
  --for TIME    Undo it after that long"
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let directory = std::env::var_os(FABRIC_VARIABLE).filter(|directory| !directory.is_empty()).map(PathBuf::from);
    let directory =
        directory.ok_or("no fabric is running here: use this inside `fakeverbs run`, or after `fakeverbs up`")?;
    let reply =
        Connection::open(&directory, FileKind::Admin, "").and_then(|fabric| fabric.call(&Request::Fault(args.words)));
    reply.map_err(|error| error.cause)?;
    Ok(ExitCode::SUCCESS)
}
