//! The kernels and the subnet manager of a whole fabric.

mod environment;
mod status;

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

pub use environment::*;
use rustc_hash::FxHashMap;

use crate::control::{FileId, Reply, Request, wire};
use crate::topology::{NodeId, Topology};
use crate::{VerbError, verb_error};

/// The kernels of a fabric.
pub struct Kernel {
    topology: Topology,
    settings: Settings,
    environment: Box<dyn Environment>,
    files: FxHashMap<FileId, Option<NodeId>>,
}

impl Kernel {
    pub fn new(topology: Topology, settings: Settings, environment: Box<dyn Environment>) -> Result<Self, VerbError> {
        Ok(Self { topology, settings, environment, files: FxHashMap::default() })
    }
    pub fn connect(&mut self, _file: FileId, _peer: Peer) {}
    pub fn disconnect(&mut self, file: FileId) {
        self.files.remove(&file);
    }
    pub fn tick(&mut self) {}
    pub fn next_deadline(&self) -> Option<Instant> {
        None
    }
    pub fn shut_down(self) -> Report {
        Report::default()
    }
    pub fn serve(&mut self, file: FileId, request: Request, descriptors: Vec<OwnedFd>) {
        let reply = self.answer(file, request);
        if let Some(socket) = descriptors.first() {
            let _ = wire::try_send(socket.as_fd(), &reply, &[]);
        }
    }
    fn answer(&mut self, file: FileId, request: Request) -> Result<Reply, VerbError> {
        let unknown = || verb_error!(ENODEV, "no such node");
        Ok(match request {
            Request::Hello { node, .. } => {
                self.files.insert(file, self.topology.find_node(&node));
                Reply::Done
            }
            Request::Identify => Reply::File(file),
            Request::Node => {
                let id = self.files.get(&file).copied().flatten().ok_or_else(unknown)?;
                Reply::Node(Box::new(self.topology.node(id).clone()))
            }
            Request::Topology => Reply::Topology(self.topology.clone()),
            Request::PrepareNode(name) => {
                let id = self.topology.find_node(&name).ok_or_else(unknown)?;
                let rendered = self.environment.prepare_node(id, self.topology.node(id));
                rendered.map_err(|error| VerbError::system("rendering sysfs", error))?;
                Reply::Done
            }
            Request::Status => Reply::Status(self.status()),
            _ => return Err(verb_error!(EOPNOTSUPP, "unsupported request")),
        })
    }
}
