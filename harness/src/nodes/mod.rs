//! Node isolation: a fabric's life, and how a process gets onto one of its nodes.

mod cluster;
pub mod daemon;
mod directory;
mod environment;
mod error;
mod keeper;
mod launch;
mod mounts;
mod namespaces;
mod network;
mod pass;
mod processes;
mod rendezvous;
mod site;
mod wiring;

use serde::{Deserialize, Serialize};

pub use cluster::{Cluster, Plan};
pub use environment::{Environment, SSH_NAME, preload_list};
pub use error::Error;
pub use launch::{Invocation, Limit, replace_process};
pub use site::Site;

/// How the nodes of a fabric are kept apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Isolation {
    /// Each node has its own mount, network, UTS and IPC namespaces.
    Mount,
    /// The library alone makes a process see its node.
    Preload,
}

impl Isolation {
    /// The word that `--isolation` and `status` use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mount => "mount",
            Self::Preload => "preload",
        }
    }
}
