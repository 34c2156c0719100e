//! `fakeverbs doctor`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use harness::doctor;

/// Say why RDMA doesn't work on this host or node
///
/// Lists each device, then each fault with its cause and its cure. Exits 1 if it found a fault.
#[derive(clap::Args)]
pub struct Args {
    /// Also name the libraries and symbol versions that this program or library needs and the host lacks; it is not run
    program: Option<PathBuf>,
    /// Also say what keeps each RoCE port from this address: its rail, a router or a VLAN
    #[arg(long, value_name = "ADDRESS")]
    peer: Option<std::net::IpAddr>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Be the process in which libibverbs is tried
    #[arg(long, hide = true)]
    probe: bool,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    if args.probe {
        writeln!(io::stdout(), "{}", harness::probe::probe())?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut prober = Command::new(std::env::current_exe()?);
    prober.args(["doctor", "--probe"]);
    let report = doctor::examine(args.program.as_deref(), args.peer, prober)?;
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(u8::from(!report.faults.is_empty()))),
    }
}
