//! What the kernel is given, and what it gives back.

use std::io;
use std::os::fd::OwnedFd;

use super::Record;
use crate::VerbError;
use crate::control::{FileId, Reply, Traffic};
use crate::topology::{Node, NodeId, PortId};

/// The machine around the kernel.
pub trait Environment {
    /// Renders a node's trees, unless that is done.
    fn prepare_node(&mut self, id: NodeId, node: &Node) -> io::Result<()>;

    /// Shows a fault in the node's trees and netdevs.
    fn node_changed(&mut self, id: NodeId, old: &Node, new: &Node) -> io::Result<()>;

    /// Ends the node's processes.
    fn node_crashed(&mut self, id: NodeId);

    /// Shows a port's counters in its node's trees.
    fn show_counters(&mut self, node: &Node, port: PortId, traffic: Traffic) -> io::Result<()>;

    /// Checks that the supervisor can afford to keep a few more descriptors.
    fn check_descriptors(&mut self) -> Result<(), VerbError>;

    /// Traces an event, and explains it if it has a cause.
    fn record(&mut self, record: Record);
}

/// How a kernel runs.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `mount` or `preload`, for `status`.
    pub isolation: String,
    pub explain: bool,
    pub trace: bool,
    pub strict: bool,
    pub seed: u64,
}

/// The other end of a new connection.
pub struct Peer {
    pub pid: u32,
}

/// What a kernel saw.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The seed, if a random fault was armed. A failing run prints it.
    pub seed: Option<u64>,
    /// The misuse that `strict` found, a line each. Any makes the run fail.
    pub misuse: Vec<String>,
    /// The objects that `strict` saw leaked, a line each.
    pub warnings: Vec<String>,
}

/// Names a request until it is answered. The server chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// A message that the server must send for the emulator.
pub enum Effect {
    Reply {
        ticket: Ticket,
        reply: Box<Result<Reply, VerbError>>,
        descriptors: Vec<OwnedFd>,
    },
    /// Makes a device file readable, with one byte.
    Wake(FileId),
}
