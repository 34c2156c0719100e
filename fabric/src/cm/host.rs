//! What the connection manager needs from the rest of the kernel.

use std::time::Instant;

use super::Transmission;
use crate::VerbError;
use crate::address::Qpn;
use crate::fault::{Injected, Step};
use crate::ids::FileId;
use crate::network::Network;
use crate::topology::{NodeId, PortId, Topology};

/// One end of an iWARP connection.
#[derive(Clone, Copy, Debug)]
pub struct IwarpEnd {
    pub port: PortId,
    pub qpn: Qpn,
    pub initiator_depth: u8,
    pub responder_resources: u8,
}

/// The kernel around the connection manager.
pub trait Host {
    /// The resolver.
    fn network(&self) -> &Network;

    /// The live topology.
    fn topology(&self) -> &Topology {
        self.network().topology()
    }

    /// The time.
    fn now(&self) -> Instant;

    /// Sends a one-byte message on the file's connection, which makes it readable. Never blocks: the byte is lost if
    /// the socket is full.
    fn wake(&mut self, file: FileId);

    /// Checks that the device has a queue pair with this number, ready to be connected over iWARP.
    fn check_iwarp_qp(&self, port: PortId, qpn: Qpn) -> Result<(), VerbError>;

    /// Connects two iWARP queue pairs and moves them to RTS.
    fn connect_iwarp(&mut self, a: IwarpEnd, b: IwarpEnd) -> Result<(), VerbError>;

    /// Ends an iWARP queue pair's connection: it moves to the error state and flushes.
    fn close_iwarp(&mut self, port: PortId, qpn: Qpn);

    /// The fault that applies to a step that `node` is taking, if any. Call it once for each step.
    fn injected(&mut self, node: NodeId, step: Step) -> Option<Injected>;

    /// Whether anybody wants to see the messages.
    fn taps(&self) -> bool {
        false
    }

    fn tap(&mut self, _: Transmission) {}

    /// Records an event for `--trace`. With a `cause` it is a failure, which `--explain` prints too.
    fn record(&mut self, node: NodeId, id: u32, event: &str, status: i32, cause: Option<&str>);
}
