//! `fakeverbs run`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use fabric::fault;
use harness::hang::{self, Hang, Scope};
use harness::nodes::{Cluster, Isolation, Limit};
use harness::sweep::Ending;

use super::exec::CommandArgs;
use super::outcome;
use super::start::FabricArgs;

/// Run a command in a fresh fabric, and leave nothing behind.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub fabric: FabricArgs,
    /// How nodes are kept apart.
    #[arg(long, value_enum, value_name = "MODE", default_value_t = Mode::Auto)]
    isolation: Mode,
    /// Kill the command after TIME, like 30s or 2min, say who was waiting for what, and exit with 124.
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub timeout: Option<Duration>,
    /// For `sweep`: write how the run ended to this file.
    #[arg(long, hide = true)]
    ending: Option<PathBuf>,
    /// For `sweep`: count the calls that a fault could strike.
    #[arg(long, hide = true)]
    census: bool,
    #[command(flatten)]
    command: CommandArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    /// Mount isolation where the machine allows it, else preload isolation.
    Auto,
    /// Namespaces for each node.
    Mount,
    /// The preloaded library alone.
    Preload,
}

/// A bare number counts seconds, as it does for timeout(1).
fn time_limit(word: &str) -> Result<Duration, String> {
    let time = fault::duration(word).or_else(|error| fault::duration(&format!("{word}s")).or(Err(error)));
    match time.map_err(|error| error.to_string())? {
        Duration::ZERO => Err("no command ends in no time; for no limit, leave --timeout out".into()),
        time => Ok(time),
    }
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let invocation = args.command.invocation();
    let (mut plan, node) = args.fabric.plan()?;
    plan.options.call_sites = args.timeout.is_some();
    plan.options.crashes = args.ending.is_some();
    plan.options.census = args.census;
    let name = plan.topology.node(node).name.clone();
    let isolation = match args.isolation {
        Mode::Auto => None,
        Mode::Mount => Some(Isolation::Mount),
        Mode::Preload => Some(Isolation::Preload),
    };
    // SAFETY: nothing has started a thread yet.
    let cluster = unsafe { Cluster::start(plan, isolation, node) }?;
    let mut hang = None;
    let last_look = &mut || {
        let unseen =
            |error| Hang { lines: vec![format!("the fabric can't say who waits: {error}")], ..Hang::default() };
        hang = Some(hang::observe(cluster.site(), Scope::All).map_or_else(unseen, |(_, hang)| hang));
    };
    let status = cluster.run(&name, invocation, args.timeout.map(|time| Limit { time, last_look }))?;
    let report = cluster.stop();
    let code = match hang.as_ref().zip(args.timeout) {
        Some((hang, limit)) => outcome::of_hang(limit, hang, &report),
        None => outcome::of_fabric(Some(status), &report),
    };
    if let Some(path) = args.ending {
        let status = hang.is_none().then(|| status.into_raw());
        fs::write(path, serde_json::to_vec(&Ending { status, hang: hang.unwrap_or_default(), report })?)?;
    }
    Ok(code)
}
