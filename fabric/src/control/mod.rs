//! The control path: how a process talks to the supervisor.

mod call;
mod message;
mod status;
pub mod wire;

use std::path::{Path, PathBuf};

pub use crate::ids::*;
pub use crate::shm::Traffic;
pub use call::*;
pub use message::*;
pub use status::*;
pub use wire::{Connection, call, call_briefly, call_with};

/// Names the fabric's directory.
pub const FABRIC_VARIABLE: &str = "FAKEVERBS_FABRIC";
/// Names the node that a process is on.
pub const NODE_VARIABLE: &str = "FAKEVERBS_NODE";
/// `mount` or `preload`: how the process's node is isolated.
pub const ISOLATION_VARIABLE: &str = "FAKEVERBS_ISOLATION";

/// In a fabric that root has started: a secret second name of the supervisor's socket, which any user may connect to.
pub const PASS_VARIABLE: &str = "FAKEVERBS_PASS";

/// The supervisor's socket, in the fabric's directory.
pub const SOCKET_NAME: &str = "control";

/// An empty file in the directory of a `--strict` fabric. A process needs to know before it opens any device.
pub const STRICT_NAME: &str = "strict";

/// The directory that holds a node's `sys` and `dev` trees, once [`Request::PrepareNode`] has rendered them.
pub fn node_root(fabric: &Path, node: &str) -> PathBuf {
    fabric.join("nodes").join(node)
}
