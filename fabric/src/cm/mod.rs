//! The connection manager: the kernel's side of `/dev/infiniband/rdma_cm`.

mod host;

pub use host::{Host, Injected, IwarpEnd};

/// A command on an `rdma_cm` file.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Command {}

/// The answer to a [`Command`].
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Response {}

use std::time::Instant;

use crate::VerbError;
use crate::control::FileId;
use crate::topology::NodeId;

/// The connection managers of all nodes.
#[derive(Default)]
pub struct ConnectionManager {}

impl ConnectionManager {
    /// A process on `node` opened the device file.
    pub fn open(&mut self, _file: FileId, _node: NodeId) {}

    /// The last copy of the file was closed.
    pub fn close(&mut self, _file: FileId, _host: &mut dyn Host) {}

    /// Serves a command. It never waits.
    pub fn command(&mut self, _file: FileId, command: Command, _host: &mut dyn Host) -> Result<Response, VerbError> {
        match command {}
    }

    /// When [`Self::tick`] is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        None
    }

    /// Runs the timers that are due.
    pub fn tick(&mut self, _host: &mut dyn Host) {}

    /// A fault changed the topology or what reaches what.
    pub fn topology_changed(&mut self, _host: &mut dyn Host) {}

    /// The connection of an iWARP queue pair broke: it entered the error state, was told to close, or is gone.
    pub fn iwarp_closed(&mut self, _port: crate::topology::PortId, _qpn: crate::address::Qpn, _host: &mut dyn Host) {}
}
