//! `fakeverbs quiet`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::{Command, ExitCode};

use harness::nodes::{preload_list, replace_process};

const VARIABLE: &str = "FAKEVERBS_QUIET";

/// Run a command without libibverbs' warnings about missing providers and stale driver files
///
/// The command gets the same devices as it would without fakeverbs. No fabric is started.
#[derive(clap::Args)]
pub struct Args {
    /// Silence devices whose name or kernel driver matches; may be repeated [default: $FAKEVERBS_QUIET, or usnic*]
    #[arg(long = "device", value_name = "GLOB")]
    devices: Vec<OsString>,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let globs = if args.devices.is_empty() {
        env::var_os(VARIABLE).filter(|globs| !globs.is_empty()).unwrap_or_else(|| "usnic*".into())
    } else {
        args.devices.join(OsStr::new(","))
    };
    let preload = preload_list(&env::var_os("LD_PRELOAD").unwrap_or_default(), &fakeverbs::library::path()?);
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env(VARIABLE, globs).env("LD_PRELOAD", preload);
    Ok(super::outcome::of_command(replace_process(&mut command)))
}
