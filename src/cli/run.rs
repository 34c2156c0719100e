//! `fakeverbs run`.

use std::process::ExitCode;

use harness::nodes::{Cluster, Isolation};

use super::exec::CommandArgs;
use super::outcome;
use super::start::FabricArgs;

/// Run a command in a fresh fabric, and leave nothing behind.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fabric: FabricArgs,
    /// How nodes are kept apart.
    #[arg(long, value_enum, value_name = "MODE", default_value_t = Mode::Auto)]
    isolation: Mode,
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

pub fn run(args: Args) -> super::Result<ExitCode> {
    let invocation = args.command.invocation();
    let (plan, node) = args.fabric.plan()?;
    let name = plan.topology.node(node).name.clone();
    let isolation = match args.isolation {
        Mode::Auto => None,
        Mode::Mount => Some(Isolation::Mount),
        Mode::Preload => Some(Isolation::Preload),
    };
    // SAFETY: nothing has started a thread yet.
    let cluster = unsafe { Cluster::start(plan, isolation, node) }?;
    let status = cluster.run(&name, invocation)?;
    Ok(outcome::of_fabric(Some(status), &cluster.stop()))
}
