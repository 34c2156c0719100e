//! What the emulator is given, and what it gives back.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use super::journal::Record;
use crate::control::{FileId, Reply, Request};
use crate::fault::Place;
use crate::site::CallSite;
use crate::tap::Frame;
use crate::topology::{Counters, Netdev, Node, NodeId, PortId};
use crate::{VerbError, verb_error};

/// The machine around the emulator.
pub trait Environment {
    /// Renders a node's trees, unless that is done.
    fn prepare_node(&mut self, id: NodeId, node: &Node) -> io::Result<()>;

    /// Shows a fault in the node's trees and netdevs.
    fn node_changed(&mut self, id: NodeId, old: &Node, new: &Node) -> io::Result<()>;

    /// Has the node's own network stack show what a fault has made of a port's netdevs.
    fn netdevs_changed(&mut self, port: PortId, netdevs: Vec<Netdev>);

    /// Ends the node's processes.
    fn node_crashed(&mut self, id: NodeId);

    /// Shows a port's counters in its node's trees.
    fn show_counters(&mut self, node: &Node, port: PortId, counters: &Counters, hardware: &[u64]) -> io::Result<()>;

    /// Checks that the supervisor can afford to keep a few more descriptors.
    fn check_descriptors(&mut self) -> Result<(), VerbError>;

    /// Makes a pipe for events, and gives its reading end too.
    fn open_pipe(&mut self) -> Result<(Box<dyn Pipe>, OwnedFd), VerbError>;

    /// Traces an event, and explains it if it has a cause.
    fn record(&mut self, record: Record);

    /// Captures what has crossed the wire.
    fn capture(&mut self, frame: Frame);

    /// The bytes that a process may lock now. `None` is unlimited.
    fn memlock_of(&self, pid: u32) -> Option<u64>;
}

/// The writing end of a pipe that a program reads events from. Nothing here blocks.
pub trait Pipe {
    /// What the program's library knows it by.
    fn inode(&self) -> u64;

    /// Writes up to a page, whole or not at all. False if there is no room.
    fn write(&mut self, bytes: &[u8]) -> bool;

    /// Takes out what the program has not read.
    fn take_back(&mut self) -> Vec<u8>;

    fn has_reader(&self) -> bool;

    /// Whether the program has read all that was written.
    fn is_empty(&self) -> bool;
}

/// How an emulator runs.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `mount` or `preload`, for `status`.
    pub isolation: String,
    pub explain: bool,
    pub trace: bool,
    pub strict: bool,
    pub chaos: bool,
    pub pcap: bool,
    /// Forgive none of rdma_cm's races.
    pub no_cm_grace: bool,
    pub seed: u64,
    /// Count the occasions on which a fault could strike.
    pub census: bool,
}

/// The other end of a new connection.
pub struct Peer {
    pub pid: u32,
}

/// What an emulator saw.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The seed, if chance had a part. A failing run prints it.
    pub seed: Option<u64>,
    /// The misuse that `strict` found, a line each. Any makes the run fail.
    pub misuse: Vec<String>,
    /// The objects that `strict` saw leaked, a line each.
    pub warnings: Vec<String>,
    /// The call that a fault on single operations struck first.
    pub struck: Option<CallSite>,
    /// The census, if one was taken.
    pub places: Vec<Place>,
}

/// Names a request until it is answered. The server chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// A request as it arrived.
pub struct Delivery {
    pub file: FileId,
    pub ticket: Ticket,
    pub request: Request,
    /// Where the program made the call, if it was asked to say.
    pub site: CallSite,
    pub descriptors: Vec<OwnedFd>,
}

/// A message that the server must send for the emulator.
pub enum Effect {
    Reply {
        ticket: Ticket,
        reply: Box<Result<Reply, VerbError>>,
        descriptors: Vec<OwnedFd>,
    },
    /// Makes a device file readable, with one byte.
    Wake(FileId),
    /// Puts a message into a device file, after those that wait there.
    Message(FileId, Vec<u8>),
}

/// The descriptors that came with a request, and those that go with its reply.
pub struct Descriptors {
    pub incoming: std::vec::IntoIter<OwnedFd>,
    pub outgoing: Vec<OwnedFd>,
}

impl Descriptors {
    pub fn take(&mut self) -> Result<OwnedFd, VerbError> {
        self.incoming.next().ok_or_else(|| verb_error!(EPROTO, "the request lacks its descriptor"))
    }

    pub fn share(&mut self, file: impl AsFd) -> Result<(), VerbError> {
        let copy = file.as_fd().try_clone_to_owned();
        self.outgoing.push(copy.map_err(|error| VerbError::system("the supervisor can't copy a descriptor", error))?);
        Ok(())
    }
}
