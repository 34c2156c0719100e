//! Faults: what can go wrong on demand. The command line, topology files and the Rust API all use the same words.

mod census;
mod grammar;
mod handshake;
mod netdev;
#[cfg(test)]
mod tests;
mod values;

use std::time::Duration;

pub use census::{Census, Occasion, Place};
pub use grammar::{SYNOPSES, Synopsis, parse, split};
pub use handshake::{CmCall, Injected, Step};
pub use values::duration;

use crate::address::{Gid, Lid, Pkey};
use crate::subnet::Abilities;
use crate::topology::{Counter, DeviceId, End, NetdevChange, NodeId, PortId, SwitchId, VlanId};
use crate::verbs::{Verb, WcStatus};

/// Why a fault was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// A fault and its timing.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub fault: Fault,
    pub after: Option<Duration>,
    /// How long until it is undone.
    pub lasting: Option<Duration>,
}

/// A change to the live fabric.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// Up or down.
    Link(End, bool),
    /// On or off.
    Switch(SwitchId, bool),
    /// The widths and speeds that a link keeps.
    Degrade(End, Abilities),
    /// Raises a counter by so much.
    Count(End, Counter, u64),
    /// Present or removed.
    Device(DeviceId, bool),
    Partition([Vec<NodeId>; 2]),
    Heal,
    Crash(NodeId),
    Boot(NodeId),
    Lid(PortId, Lid),
    /// A slot of the table, and its new content.
    Gid(PortId, usize, Option<Gid>),
    Pkey(PortId, usize, Pkey),
    /// A port's own netdev, or one of its VLANs.
    Netdev(PortId, Option<VlanId>, NetdevChange),
    /// Raises one of a port's `hw_counters`.
    CountInHardware(PortId, &'static str, u64),
    Rule(Rule),
    /// Disarms every rule, and cancels the faults that are yet to start.
    Clear,
}

/// A fault that strikes single operations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub scope: Scope,
    pub effect: Effect,
    pub trigger: Trigger,
}

/// Whose operations a rule strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    Node(NodeId),
    Device(DeviceId),
}

impl Scope {
    /// Whether it covers an operation on a node, and on one of its devices if that is known.
    pub fn covers(self, node: NodeId, device: Option<usize>) -> bool {
        match self {
            Self::All => true,
            Self::Node(own) => own == node,
            Self::Device(own) => own.node == node && device.is_none_or(|index| index == own.index),
        }
    }
}

/// What a rule does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// With this errno.
    FailVerb(Verb, i32),
    FailCmCall(CmCall, i32),
    FailRequest(WcStatus),
    Loss,
    Reorder,
    Packet(Mishap),
    Delay(Duration),
    Connection(Injected, Step),
}

crate::verbs::coded! {
    /// What can happen to a reliable packet.
    Mishap {
        Loss => "packet-loss",
        Corruption => "packet-corruption",
        Duplication => "packet-duplication",
    }
}

/// Which of the operations in its scope a rule strikes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Always,
    /// Counted from 1, from when the rule is armed.
    Nth(u64),
    Chance(f64),
}
