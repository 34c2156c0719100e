//! `fakeverbs quiet`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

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
    let mut preload = fakeverbs::library::path()?.into_os_string();
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        preload = [others, preload].join(OsStr::new(":"));
    }
    let error =
        Command::new(&args.command[0]).args(&args.command[1..]).env(VARIABLE, globs).env("LD_PRELOAD", preload).exec();
    eprintln!("fakeverbs: {}: {error}", args.command[0].display());
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}
