//! The connection manager: the kernel's side of `/dev/infiniband/rdma_cm`.
//!
//! One [`ConnectionManager`] serves every node. Ids exchange the messages of the InfiniBand protocol, or of iWARP's,
//! by function call; a message that finds no way waits for the fabric to heal or for its time-out.

mod changes;
mod channel;
mod command;
mod connect;
mod endpoint;
mod exchange;
mod handles;
mod host;
mod id;
mod injected;
mod iwarp;
mod listen;
mod listing;
mod multicast;
mod ports;
mod qp_attributes;
mod resolve;
mod tables;
#[cfg(all(test, feature = "topology-files"))]
mod tests;
mod timers;
mod transmission;
mod waits;

use std::collections::BTreeSet;
use std::time::Instant;

use rustc_hash::FxHashMap;

pub use command::*;
pub use endpoint::{Endpoint, PortSpace, ServiceId};
pub use exchange::Message;
pub use host::{Host, IwarpEnd};
pub use listen::Listener;
pub use listing::ListedId;
pub use timers::SILENCE;
pub use transmission::Transmission;
pub use waits::Waiter;

use self::channel::Channel;
use self::handles::Handles;
use self::id::{Ids, Key, State};
use self::multicast::Membership;
use self::ports::Ports;
use crate::address::Qpn;
use crate::ids::FileId;
use crate::topology::{DeviceId, NodeId};
use crate::{VerbError, require, verb_error};

/// The connection managers of all nodes.
#[derive(Default)]
pub struct ConnectionManager {
    ids: Ids,
    channels: FxHashMap<FileId, Channel>,
    nodes: FxHashMap<NodeId, NodeTables>,
    timers: BTreeSet<(Instant, Key)>,
    /// The last id that offered each queue pair to a peer.
    offered: FxHashMap<(DeviceId, Qpn), Key>,
    /// Counts queued events, to order them, and groups that the subnet manager has named.
    serial: u64,
    /// Whether a request never waits for its listener, nor a destroy for the event thread.
    is_unforgiving: bool,
}

/// What one node's kernel keeps to itself.
#[derive(Default)]
struct NodeTables {
    ids: Handles<Key>,
    memberships: Handles<Membership>,
    ports: Ports,
}

impl ConnectionManager {
    pub fn new(is_unforgiving: bool) -> Self {
        Self { is_unforgiving, ..Self::default() }
    }

    /// Serves a command. It never waits.
    pub fn command(&mut self, file: FileId, command: Command, host: &mut dyn Host) -> Result<Response, VerbError> {
        let node = self.node_of(file)?;
        match command {
            Command::Create { uid, space, transport } => self.create(node, file, uid, space, transport),
            Command::GetEvent => Ok(Response::Event(self.next_event(file, host))),
            Command::Migrate { id, from } => self.migrate(id, from, file, host),
            Command::Leave { membership } => self.leave(node, file, membership),
            Command::Foreign => Err(crate::verb_error!(
                EACCES,
                "the event channel was opened with other credentials: before a fork, an exec, or a change of user, \
                 group or capabilities; create a new one afterwards"
            )),
            Command::On(handle, action) => {
                let key = self.find(file, handle)?;
                if !matches!(action, Action::Destroy | Action::DestroyIfDrained) {
                    self.check_device(key)?;
                }
                self.act(key, action, host)
            }
        }
    }

    fn act(&mut self, key: Key, action: Action, host: &mut dyn Host) -> Result<Response, VerbError> {
        match action {
            Action::DestroyIfDrained if !self.is_unforgiving && !self.ids[key].queued.is_empty() => {
                return Ok(Response::Undrained);
            }
            Action::Destroy | Action::DestroyIfDrained => return Ok(self.release(key, host)),
            Action::Query => return Ok(Response::Route(self.route(key, host))),
            Action::QpAttributes { state } => return self.qp_attributes(key, state, host).map(Response::QpAttributes),
            Action::Join { uid, group } => return self.join(key, uid, group, host).map(Response::Created),
            Action::Bind { address, privileged } => self.bind(key, address, privileged, host)?,
            Action::ResolveAddress { source, destination, timeout_ms, privileged } => {
                if self.ids[key].state != State::Bound {
                    self.bind(key, source.unwrap_or(destination.wildcard()), privileged, host)?;
                }
                self.resolve_address(key, destination, timeout_ms, host)?;
            }
            Action::ResolveRoute { timeout_ms } => self.resolve_route(key, timeout_ms, host)?,
            Action::Listen { backlog } => self.listen(key, backlog, host)?,
            Action::Connect(offer) => self.connect(key, offer, host)?,
            Action::Accept { uid, offer } => self.accept(key, uid, offer, host)?,
            Action::Establish => self.establish(key, host)?,
            Action::Reject { reason, private_data } => self.reject(key, reason, private_data, host)?,
            Action::Disconnect => self.disconnect(key, host)?,
            Action::Set(setting) => self.set(key, setting, host)?,
            Action::Notify { event } => self.notify(key, event, host)?,
            Action::WriteEvent { kind, status, argument } => {
                let own = matches!(kind, EventKind::User | EventKind::Internal);
                require!(own, EINVAL, "only the kernel reports {}", kind.name());
                self.post(
                    key,
                    channel::Notice { status, ..channel::Notice::new(kind, Detail::Argument(argument)) },
                    host,
                );
            }
        }
        Ok(Response::Done)
    }

    fn set(&mut self, key: Key, setting: Setting, host: &mut dyn Host) -> Result<(), VerbError> {
        let id = &mut self.ids[key];
        match setting {
            Setting::TypeOfService(value) => id.options.type_of_service = value,
            Setting::ReuseAddress(reuse) => {
                if id.state != State::Idle && (!reuse || id.state == State::Listening) {
                    return Err(id.out_of_turn());
                }
                id.options.reuse_address = reuse;
            }
            Setting::FamilyOnly(only) => {
                id.expect(&[State::Idle, State::Bound])?;
                id.options.family_only = Some(only);
            }
            Setting::AckTimeout(exponent) => {
                let reliable = matches!(id.transport, Transport::Rc | Transport::XrcSend);
                require!(reliable, EINVAL, "a {:?} queue pair waits for no acknowledgement", id.transport);
                id.options.ack_timeout = Some(exponent);
            }
            Setting::Path(path) => self.set_path(key, path, host)?,
        }
        Ok(())
    }

    fn tables(&mut self, node: NodeId) -> &mut NodeTables {
        self.nodes.entry(node).or_default()
    }

    fn node_of(&self, file: FileId) -> Result<NodeId, VerbError> {
        let channel = self.channels.get(&file);
        channel.map(|channel| channel.node).ok_or_else(|| verb_error!(EINVAL, "the descriptor is no event channel"))
    }

    fn find(&mut self, file: FileId, handle: Handle) -> Result<Key, VerbError> {
        let node = self.node_of(file)?;
        let key = self.tables(node).ids.get_mut(handle).copied();
        let key = key.ok_or_else(|| verb_error!(ENOENT, "there is no id {handle}"))?;
        require!(self.ids[key].file == file, EINVAL, "id {handle} belongs to another event channel");
        Ok(key)
    }

    fn check_device(&self, key: Key) -> Result<(), VerbError> {
        let removed = self.ids[key].state == State::DeviceRemoved;
        require!(!removed, ENXIO, "the id's device was removed, so the id can only be destroyed");
        Ok(())
    }
}
