//! Event channels: the ids that an open file owns, and its queue of events.

use std::collections::{BTreeMap, BTreeSet};

use super::handles::Handles;
use super::id::{Id, Key};
use super::{ConnectionManager, Detail, Event, EventKind, Handle, Host, PortSpace, Response, Transport};
use crate::ids::FileId;
use crate::topology::NodeId;
use crate::{VerbError, require};

/// An open `rdma_cm` file. It is owed one byte exactly while `queue` is not empty.
pub struct Channel {
    pub node: NodeId,
    ids: BTreeSet<Key>,
    queue: BTreeMap<u64, Queued>,
}

struct Queued {
    /// The id that the event counts against.
    owner: Key,
    subject: Subject,
    event: Event,
}

/// What an event is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Owner,
    /// The new id of a connection request.
    Child(Key),
    Membership {
        handle: Handle,
        uid: u64,
    },
}

/// An event before it is addressed.
pub struct Notice {
    pub kind: EventKind,
    pub status: i32,
    pub detail: Detail,
    pub cause: Option<String>,
}

impl Notice {
    pub fn new(kind: EventKind, detail: Detail) -> Self {
        Self { kind, status: 0, detail, cause: None }
    }

    pub fn plain(kind: EventKind) -> Self {
        Self::new(kind, Detail::None)
    }

    pub fn failure(kind: EventKind, status: i32, cause: String) -> Self {
        Self { kind, status, detail: Detail::None, cause: Some(cause) }
    }
}

impl ConnectionManager {
    /// A process on `node` opened the device file.
    pub fn open(&mut self, file: FileId, node: NodeId) {
        self.channels.entry(file).or_insert(Channel { node, ids: BTreeSet::new(), queue: BTreeMap::new() });
    }

    /// The last copy of the file was closed.
    pub fn close(&mut self, file: FileId, host: &mut dyn Host) {
        for key in self.channels.remove(&file).into_iter().flat_map(|channel| channel.ids) {
            self.destroy(key, host);
        }
    }

    pub(super) fn create(
        &mut self,
        node: NodeId,
        file: FileId,
        uid: u64,
        space: PortSpace,
        transport: Transport,
    ) -> Result<Response, VerbError> {
        let transport = match space {
            PortSpace::Tcp => Transport::Rc,
            PortSpace::Udp | PortSpace::Ipoib => Transport::Ud,
            PortSpace::Ib => transport,
        };
        let key = self.add(Id { uid, ..Id::new(node, file, space, transport) })?;
        Ok(Response::Created(self.ids[key].handle))
    }

    /// Gives a new id its handle and its place in its file.
    pub(super) fn add(&mut self, id: Id) -> Result<Key, VerbError> {
        let (node, file) = (id.node, id.file);
        require!(!self.tables(node).ids.is_full(), ENOMEM, "the node has {} ids already", Handles::<Key>::CAPACITY);
        let key = self.ids.insert(id);
        self.ids[key].handle = self.tables(node).ids.insert(key);
        if let Some(channel) = self.channels.get_mut(&file) {
            channel.ids.insert(key);
        }
        Ok(key)
    }

    /// Destroys an id at its owner's wish.
    pub(super) fn release(&mut self, key: Key, host: &mut dyn Host) -> Response {
        let events_reported = self.ids[key].events_reported;
        Response::Released { events_reported, take_byte: self.destroy(key, host) }
    }

    /// Ends an id, and the requests that it has not fetched. Returns whether that emptied its file's queue.
    fn destroy(&mut self, key: Key, host: &mut dyn Host) -> bool {
        self.withdraw(key, host);
        let Id { node, file, handle, .. } = self.ids[key];
        let mut emptied = false;
        // A child's farewell may queue an event for another id of the file, so the children go while their requests
        // still hold the file's byte.
        for child in self.unfetched_children(key) {
            emptied |= self.destroy(child, host);
        }
        emptied |= self.unqueue(key, |_| true).1;
        for membership in std::mem::take(&mut self.ids[key].memberships) {
            self.tables(node).memberships.remove(membership);
        }
        if let Some(channel) = self.channels.get_mut(&file) {
            channel.ids.remove(&key);
        }
        self.tables(node).ids.remove(handle);
        self.ids.remove(key);
        emptied
    }

    /// Whether the program has yet to fetch an event of the id, or the request that made it.
    pub(super) fn has_unfetched_event(&self, id: &Id) -> bool {
        let is_its_request =
            |queued: &Queued| matches!(queued.subject, Subject::Child(_)) && queued.event.id == id.handle;
        let channel = self.channels.get(&id.file);
        !id.queued.is_empty() || channel.is_some_and(|channel| channel.queue.values().any(is_its_request))
    }

    fn unfetched_children(&self, listener: Key) -> Vec<Key> {
        let id = &self.ids[listener];
        let Some(channel) = self.channels.get(&id.file) else { return Vec::new() };
        let is_ours = |child: Key| self.ids.get(child).is_some_and(|child| child.file == id.file);
        let child = |serial| match channel.queue.get(serial)?.subject {
            Subject::Child(child) if is_ours(child) => Some(child),
            _ => None,
        };
        id.queued.iter().filter_map(child).collect()
    }

    /// Takes the chosen events of an id out of its file's queue, and says whether that emptied it.
    fn unqueue(&mut self, key: Key, chosen: impl Fn(Subject) -> bool) -> (Vec<Queued>, bool) {
        let id = &mut self.ids[key];
        let Some(channel) = self.channels.get_mut(&id.file) else { return (Vec::new(), false) };
        let mut taken = Vec::new();
        id.queued.retain(|serial| {
            let goes = channel.queue.get(serial).is_some_and(|queued| chosen(queued.subject));
            if goes {
                taken.extend(channel.queue.remove(serial));
            }
            !goes
        });
        let emptied = !taken.is_empty() && channel.queue.is_empty();
        (taken, emptied)
    }

    /// Drops the events of a membership, and says whether that emptied the file's queue.
    pub(super) fn unqueue_membership(&mut self, key: Key, membership: Handle) -> bool {
        self.unqueue(key, |subject| matches!(subject, Subject::Membership { handle, .. } if handle == membership)).1
    }

    pub(super) fn migrate(
        &mut self,
        handle: Handle,
        from: FileId,
        to: FileId,
        host: &mut dyn Host,
    ) -> Result<Response, VerbError> {
        require!(self.node_of(from)? == self.node_of(to)?, EINVAL, "the two event channels are on different nodes");
        let key = self.find(from, handle)?;
        self.check_device(key)?;
        // A child has no events of its own before it is accepted, which can't precede the fetching of its request.
        let children = self.unfetched_children(key).into_iter().filter(|child| self.ids[*child].queued.is_empty());
        let moving: Vec<Key> = children.chain([key]).collect();
        let (events, take_byte) = self.unqueue(key, |_| true);
        for key in moving {
            self.ids[key].file = to;
            self.channels.entry(from).and_modify(|channel| _ = channel.ids.remove(&key));
            self.channels.entry(to).and_modify(|channel| _ = channel.ids.insert(key));
        }
        events.into_iter().for_each(|queued| self.enqueue(queued, host));
        Ok(Response::Released { events_reported: self.ids[key].events_reported, take_byte })
    }

    /// Reports an event of an id.
    pub(super) fn post(&mut self, key: Key, notice: Notice, host: &mut dyn Host) {
        self.post_about(key, Subject::Owner, notice, host);
    }

    pub(super) fn post_about(&mut self, owner: Key, subject: Subject, notice: Notice, host: &mut dyn Host) {
        let Id { node, handle, uid, .. } = self.ids[owner];
        let Notice { kind, status, detail, cause } = notice;
        host.record(node, handle, kind.name(), status, cause.as_deref());
        if uid == 0 {
            return;
        }
        let (id, uid) = match subject {
            Subject::Owner => (handle, uid),
            Subject::Child(child) => (self.ids[child].handle, uid),
            Subject::Membership { handle, uid } => (handle, uid),
        };
        self.enqueue(Queued { owner, subject, event: Event { uid, id, kind, status, detail } }, host);
    }

    fn enqueue(&mut self, queued: Queued, host: &mut dyn Host) {
        let id = &mut self.ids[queued.owner];
        let Some(channel) = self.channels.get_mut(&id.file) else { return };
        if channel.queue.is_empty() {
            host.wake(id.file);
        }
        self.serial += 1;
        id.queued.insert(self.serial);
        channel.queue.insert(self.serial, queued);
    }

    pub(super) fn next_event(&mut self, file: FileId, host: &mut dyn Host) -> Option<Event> {
        let channel = self.channels.get_mut(&file)?;
        let (serial, Queued { owner, subject, event }) = channel.queue.pop_first()?;
        // A fresh byte for what remains wakes the next of several waiting threads, and is an edge for epoll.
        if !channel.queue.is_empty() {
            host.wake(file);
        }
        let id = &mut self.ids[owner];
        id.queued.remove(&serial);
        id.events_reported = id.events_reported.wrapping_add(1);
        match subject {
            Subject::Owner => {}
            Subject::Child(_) => self.request_fetched(owner, host),
            Subject::Membership { handle, .. } => {
                let node = id.node;
                if let Some(membership) = self.tables(node).memberships.get_mut(handle) {
                    membership.events_reported += 1;
                }
            }
        }
        Some(event)
    }
}
