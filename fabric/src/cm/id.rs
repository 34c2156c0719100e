//! An id: the connection manager's socket, and the states that it passes through.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::exchange::Message;
use super::timers::Timer;
use super::{Endpoint, Handle, Offer, Path, PortSpace, ServiceId, Transport};
use crate::address::{Gid, Pkey, Psn};
use crate::fault::Injected;
use crate::ids::FileId;
use crate::network::Station;
use crate::topology::{GidType, Link, NodeId, PortId, VlanId};
use crate::{VerbError, require, verb_error};

/// Names an id across the fabric. Unlike a handle it is never used again, so it is safe to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

/// The states of Linux's `rdma_cm` and, from `RequestSent` on, of the protocol below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Idle,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    ResolvingRoute,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Closed,
    DeviceRemoved,
}

impl State {
    /// Whether a connection is being set up or stands.
    pub fn is_live(self) -> bool {
        use State::*;
        matches!(self, RequestSent | RequestReceived | ReplySent | ReplyReceived | Established)
    }

    /// Whether the id has sent or received a request, whatever came of it.
    pub fn has_connection(self) -> bool {
        use State::*;
        self.is_live() || matches!(self, DisconnectSent | DisconnectReceived | TimeWait | Closed)
    }

    /// Whether it is the peer's turn.
    pub fn awaits_answer(self) -> bool {
        matches!(self, Self::RequestSent | Self::ReplySent | Self::DisconnectSent)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idle => "has no address",
            Self::Bound => "is bound but has no resolved destination",
            Self::Listening => "is listening",
            Self::ResolvingAddress => "is still resolving its address",
            Self::AddressResolved => "has resolved its address but no route",
            Self::ResolvingRoute => "is still resolving its route",
            Self::RouteResolved => "has a route but no connection",
            Self::RequestSent => "waits for the answer to its request",
            Self::RequestReceived => "has a request to accept or reject",
            Self::ReplySent => "has accepted and waits for the peer",
            Self::ReplyReceived => "has a connection response to confirm",
            Self::Established => "is connected",
            Self::DisconnectSent => "is disconnecting",
            Self::DisconnectReceived => "was disconnected by its peer",
            Self::TimeWait | Self::Closed => "has a connection that is over",
            Self::DeviceRemoved => "has lost its device",
        })
    }
}

/// The port that an id uses, and its identity there.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub port: PortId,
    pub link: Link,
    pub sgid: Gid,
    pub gid_type: GidType,
    pub vlan: Option<VlanId>,
    /// Where its GID was when it was bound. Linux gives that slot to no other GID while the id lives.
    pub slot: usize,
    pub pkey: Pkey,
}

impl Binding {
    pub fn station(&self) -> Station {
        Station { port: self.port, vlan: self.vlan }
    }
}

/// What `rdma_set_option` has set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub type_of_service: u8,
    pub reuse_address: bool,
    pub family_only: Option<bool>,
    pub ack_timeout: Option<u8>,
}

/// The terms of a connection, as far as they are known.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// What this side has offered.
    pub ours: Offer,
    /// What the peer has offered, without its private data.
    pub theirs: Offer,
    pub sq_psn: Psn,
}

#[derive(Debug)]
pub struct Id {
    pub node: NodeId,
    pub file: FileId,
    pub handle: Handle,
    /// Zero until a new passive id is accepted. No events are delivered meanwhile.
    pub uid: u64,
    pub space: PortSpace,
    pub transport: Transport,
    pub state: State,
    pub options: Options,

    pub source: Option<Endpoint>,
    pub destination: Option<Endpoint>,
    /// The port number that the id holds. Passive ids borrow their listener's.
    pub service: Option<ServiceId>,
    pub binding: Option<Binding>,
    /// Whether ADDR_CHANGE has been reported for the binding.
    pub address_changed: bool,
    pub dgid: Gid,
    /// The port that has the destination. A multicast group or an unknown GID has none.
    pub remote: Option<PortId>,
    pub path: Option<Path>,

    pub peer: Option<Key>,
    pub is_passive: bool,
    pub terms: Terms,
    /// Why the connection ended, for the commands that come too late.
    pub ending: Option<String>,
    /// The last message, while it can't be delivered.
    pub unsent: Option<Message>,
    /// What a fault has in store for the end of the handshake.
    pub injected: Option<Injected>,
    /// Whether the last fault left no way to the remote port.
    pub cut_off: bool,
    pub timer: Option<Timer>,
    /// When the request stops waiting for a listener that may be about to start.
    pub held_until: Option<Instant>,

    /// How many more requests a listener may queue.
    pub backlog: u32,
    /// The ids whose requests found the backlog full.
    pub turned_away: VecDeque<Key>,
    pub memberships: BTreeSet<Handle>,
    /// The id's entries in its file's queue.
    pub queued: BTreeSet<u64>,
    pub events_reported: u32,
}

impl Id {
    pub fn new(node: NodeId, file: FileId, space: PortSpace, transport: Transport) -> Self {
        Self {
            node,
            file,
            handle: 0,
            uid: 0,
            space,
            transport,
            state: State::Idle,
            options: Options::default(),
            source: None,
            destination: None,
            service: None,
            binding: None,
            address_changed: false,
            dgid: Gid::default(),
            remote: None,
            path: None,
            peer: None,
            is_passive: false,
            terms: Terms::default(),
            ending: None,
            unsent: None,
            injected: None,
            cut_off: false,
            timer: None,
            held_until: None,
            backlog: 0,
            turned_away: VecDeque::new(),
            memberships: BTreeSet::new(),
            queued: BTreeSet::new(),
            events_reported: 0,
        }
    }

    /// The error for a command that the id's state does not allow.
    pub fn out_of_turn(&self) -> VerbError {
        match &self.ending {
            Some(ending) => verb_error!(EINVAL, "the id {}: {ending}", self.state),
            None => verb_error!(EINVAL, "the id {}", self.state),
        }
    }

    pub fn expect(&self, allowed: &[State]) -> Result<(), VerbError> {
        if allowed.contains(&self.state) { Ok(()) } else { Err(self.out_of_turn()) }
    }

    pub fn bound(&self) -> Result<Binding, VerbError> {
        self.binding.ok_or_else(|| verb_error!(EINVAL, "the id is bound to no device: it {}", self.state))
    }

    pub fn is_iwarp(&self) -> bool {
        self.binding.is_some_and(|binding| binding.link == Link::Iwarp)
    }

    /// Whether the id looks up datagram services instead of connecting.
    pub fn is_datagram(&self) -> bool {
        self.transport == Transport::Ud && !self.is_iwarp()
    }

    /// An IPv6 wildcard takes IPv4 requests too, unless told otherwise.
    pub fn is_family_only(&self) -> bool {
        let ipv4 = self.source.is_some_and(|source| source.family() == super::endpoint::Family::Ipv4);
        self.options.family_only.unwrap_or(ipv4)
    }

    /// Checks that private data fits in a message that has room for `limit` bytes.
    pub fn check_private_data(&self, data: &[u8], limit: usize) -> Result<(), VerbError> {
        let limit = if self.is_iwarp() { u8::MAX.into() } else { limit };
        require!(data.len() <= limit, EINVAL, "{} bytes of private data, but the message holds {limit}", data.len());
        Ok(())
    }
}

impl Key {
    /// Its communication id on the wire.
    pub fn number(self) -> u32 {
        self.0 as u32
    }

    /// The first sequence number that the id's queue pair expects. It differs between connections, as the kernel's
    /// random one does, but not between runs.
    pub fn psn(self) -> Psn {
        Psn((self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32)
    }
}

/// Every id of the fabric. Indexing is for keys that are known to be alive; a peer's may not be.
#[derive(Default)]
pub struct Ids {
    ids: FxHashMap<Key, Box<Id>>,
    made: u64,
}

impl Ids {
    pub fn insert(&mut self, id: Id) -> Key {
        self.made += 1;
        self.ids.insert(Key(self.made), Box::new(id));
        Key(self.made)
    }

    pub fn remove(&mut self, key: Key) {
        self.ids.remove(&key);
    }

    pub fn get(&self, key: Key) -> Option<&Id> {
        self.ids.get(&key).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Id> {
        self.ids.values().map(Box::as_ref)
    }

    /// The keys, oldest first.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<Key> = self.ids.keys().copied().collect();
        keys.sort_unstable();
        keys
    }
}

impl Index<Key> for Ids {
    type Output = Id;

    fn index(&self, key: Key) -> &Id {
        &self.ids[&key]
    }
}

impl IndexMut<Key> for Ids {
    fn index_mut(&mut self, key: Key) -> &mut Id {
        self.ids.get_mut(&key).expect("the key is alive")
    }
}
