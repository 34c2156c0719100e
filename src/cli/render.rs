//! `fakeverbs render`.

use std::path::PathBuf;
use std::process::ExitCode;

use fabric::topology::NodeId;
use fabric::topology_file::{self, DEFAULT_FIXTURE};

/// Write a node's sysfs tree to a directory, for tools that take a sysfs root such as SYSFS_PATH.
#[derive(clap::Args)]
pub struct Args {
    /// A built-in fixture or a topology file.
    #[arg(short, long, value_name = "FIXTURE|FILE", default_value = DEFAULT_FIXTURE)]
    fixture: String,
    /// The node to show. The default is the first.
    #[arg(long)]
    node: Option<String>,
    /// The directory that stands for /sys. It must be empty, or not exist.
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let topology = topology_file::load(&args.fixture)?;
    let node = args.node.map_or(Ok(NodeId(0)), |name| topology.node_named(&name))?;
    if args.output.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(format!("{} is not empty; name a new or an empty directory", args.output.display()).into());
    }
    harness::sysfs::render_sys(topology.node(node), &args.output)?;
    Ok(ExitCode::SUCCESS)
}
