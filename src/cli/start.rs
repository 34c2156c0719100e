//! The options with which `run` and `up` start a fabric.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use fabric::control::{FABRIC_VARIABLE, ISOLATION_VARIABLE, NODE_VARIABLE};
use fabric::topology::{NodeId, Topology};
use fabric::{fault, topology_file};
use harness::nodes::Plan;
use harness::supervisor::Options;

#[derive(clap::Args)]
pub struct FabricArgs {
    /// A built-in topology (see `fakeverbs fixtures`) or a topology file.
    #[arg(short = 'f', long, value_name = "FIXTURE|FILE", default_value = "ib-pair")]
    fabric: String,
    /// The node to be on [default: the first].
    #[arg(long)]
    node: Option<String>,
    /// Say on stderr why each verb, request or packet failed.
    #[arg(long)]
    explain: bool,
    /// Explain, and fold nothing: every flush, probe and repeat gets its line.
    #[arg(long)]
    explain_all: bool,
    /// Record verbs, completions, connection events and faults in FILE, as JSON Lines.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Fail on misuse that hardware lets pass by luck.
    #[arg(long)]
    strict: bool,
    /// Send packets, and take every liberty with them that a card may.
    #[arg(long)]
    chaos: bool,
    /// Capture the packets in FILE, for Wireshark.
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Turn off the two waits of 250 ms by which rdma_cm forgives a late listener and a late event thread.
    #[arg(long)]
    no_cm_grace: bool,
    /// The seed of --chaos and of the random faults [default: a new one].
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Start with this fault, in the words of `fakeverbs fault`. It can be given several times.
    #[arg(long, value_name = "WORDS")]
    fault: Vec<String>,
}

impl FabricArgs {
    pub fn topology(&self) -> super::Result<Topology> {
        let mut topology = topology_file::load(&self.fabric)?;
        for words in &self.fault {
            fault::parse(&fault::split(words), &topology).map_err(|error| format!("--fault {words:?}: {error}"))?;
        }
        topology.faults.extend(self.fault.iter().cloned());
        Ok(topology)
    }

    /// The fabric to start, and the node to be on.
    pub fn plan(self) -> super::Result<(Plan, NodeId)> {
        leave_current_fabric()?;
        let topology = self.topology()?;
        let node = self.node.map_or(Ok(NodeId(0)), |name| topology.node_named(&name))?;
        let trace = self.trace.map(std::path::absolute).transpose()?;
        let options = Options {
            explain: self.explain,
            explain_all: self.explain_all,
            trace,
            strict: self.strict,
            chaos: self.chaos,
            pcap: self.pcap.map(std::path::absolute).transpose()?,
            no_cm_grace: self.no_cm_grace,
            seed: self.seed,
            ..Options::default()
        };
        Ok((Plan { topology, options, library: fakeverbs::library::path()?, program: env::current_exe().ok() }, node))
    }
}

/// Starts this program afresh if it is on a node, where the library would redirect the new fabric's own calls.
fn leave_current_fabric() -> super::Result<()> {
    if env::var_os(FABRIC_VARIABLE).is_none() {
        return Ok(());
    }
    let mut again = Command::new(env::current_exe()?);
    for variable in [FABRIC_VARIABLE, NODE_VARIABLE, ISOLATION_VARIABLE] {
        again.env_remove(variable);
    }
    Err(again.args(env::args_os().skip(1)).exec().into())
}
