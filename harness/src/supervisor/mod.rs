//! The supervisor: it plays kernel and subnet manager for one fabric.

use std::io;
use std::path::PathBuf;

use fabric::topology::{NodeId, Topology};

/// What to observe.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Say on stderr why each verb, request or packet failed.
    pub explain: bool,
    /// Record events in this file.
    pub trace: Option<PathBuf>,
    /// Look for misuse that hardware lets pass by luck.
    pub strict: bool,
    /// The seed of the random faults; `None` draws one.
    pub seed: Option<u64>,
}

/// A change that a fault made and that the node's isolation must follow.
#[derive(Clone, Debug)]
pub enum NodeChange {
    /// The node crashed: its processes must end.
    Crashed,
    /// A netdev gained or lost its carrier.
    Carrier { netdev: String, up: bool },
}

/// Applies a [`NodeChange`], on the supervisor's thread, before the fault's command returns.
pub type NodeObserver = Box<dyn FnMut(NodeId, NodeChange) + Send>;

/// What a supervisor starts from.
pub struct Config {
    pub topology: Topology,
    /// The fabric's directory. It exists, and only its owner can enter it.
    pub directory: PathBuf,
    /// `mount` or `preload`, for `status`.
    pub isolation: String,
    pub options: Options,
    pub observer: NodeObserver,
}

/// What a supervisor saw.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The seed, if a random fault was armed. A failing run prints it.
    pub seed: Option<u64>,
    /// The misuse that `strict` found, a line each. Any makes the run fail.
    pub misuse: Vec<String>,
    /// The objects that `strict` saw leaked, a line each.
    pub warnings: Vec<String>,
}

/// A running supervisor, on a thread of its own. Dropping it stops the fabric.
pub struct Supervisor {}

impl Supervisor {
    /// Starts serving. The control socket accepts connections on return.
    pub fn start(_config: Config) -> io::Result<Self> {
        Ok(Self {})
    }

    /// Stops the fabric.
    pub fn stop(self) -> Report {
        Report::default()
    }
}
