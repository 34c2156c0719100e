//! A process's side of an open device: it posts and polls by itself, and asks the kernel for the rest.

mod audit;
mod cq;
mod efa;
mod idle;
mod loans;
mod peers;
mod qp;
mod receive;
mod region;
mod send;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

pub use cq::CompletionQueue;
use peers::Peers;
pub use qp::{Attachments, QueuePair};
use receive::Receiver;
pub use receive::{ReceiveBatch, SharedReceiveQueue};
use rustc_hash::FxHashMap;
pub use send::SendBatch;

use crate::address::Key;
use crate::control::{self, Call, Doorbell, EventCounts, Handle, Kind, Opened, QueueId, Reply, Request, wire};
use crate::engine::Side;
use crate::shm::{Arena, Board, Canary, Memory, Tag};
use crate::site::CallSite;
use crate::topology::{Dialect, Features};
use crate::verbs::{Verb, flag_names};
use crate::{VerbError, expect_reply, require, verb_error};

/// A panic has become an errno by the time that anybody else takes the lock, and the queues are valid in any state.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unmappable() -> VerbError {
    verb_error!(ENOMEM, "this process has no address space left for the queues")
}

/// An open device.
pub struct Context {
    connection: Box<dyn AsFd + Send + Sync>,
    opened: Opened,
    side: Arc<Side>,
    board: Board,
    /// This process's memory, as the kernel knows it.
    own: Mutex<(Canary, Arc<Memory>)>,
    peers: Mutex<Peers>,
    /// The receive queues that have had a buffer with each key, so that deregistration looks at no others.
    receivers: Mutex<FxHashMap<Key, FxHashMap<QueueId, Weak<Receiver>>>>,
    tags: Mutex<Tags>,
    /// The moves of pinned pages that it has announced.
    moves: AtomicU64,
    handles: efa::Handles,
}

#[derive(Default)]
struct Tags {
    used: u32,
    free: Vec<Tag>,
}

/// A tag that returns to its context when dropped.
struct OwnedTag(Arc<Context>, Tag);

impl Drop for OwnedTag {
    fn drop(&mut self) {
        lock(&self.0.tags).free.push(self.1);
    }
}

impl Context {
    /// Opens the device behind a uverbs file. The descriptor is the file of its asynchronous events.
    pub fn open(connection: impl AsFd + Send + Sync + 'static) -> Result<(Arc<Self>, OwnedFd), VerbError> {
        let (canary, file) = Canary::plant()?;
        let memory = Memory::new(file, canary.spec());
        let request = Request::Verb(Call::OpenDevice(canary.spec()));
        let (reply, descriptors) = control::call_with(connection.as_fd(), &request, &[memory.file()])?;
        let opened = expect_reply!(reply, Reply::Opened)?;
        let [arena, board, events] =
            descriptors.try_into().map_err(|_| verb_error!(EPROTO, "descriptors are missing"))?;
        let context = Self {
            connection: Box::new(connection),
            opened,
            side: Arc::new(Side::new(opened.context, Arena::new(arena), None).ok_or_else(unmappable)?),
            board: Board::open(board.as_fd(), opened.board).map_err(|_| unmappable())?,
            own: Mutex::new((canary, Arc::new(memory))),
            peers: Mutex::default(),
            receivers: Mutex::default(),
            tags: Mutex::default(),
            moves: AtomicU64::new(0),
            handles: efa::Handles::new(if opened.dialect == Dialect::Efa { opened.board.ports } else { 0 }),
        };
        Ok((Arc::new(context), events))
    }

    /// Refuses what the model's driver lacks.
    pub fn need(&self, feature: Features) -> Result<(), VerbError> {
        require!(self.has(feature), EOPNOTSUPP, "this model's driver lacks {}", flag_names(&feature).to_lowercase());
        Ok(())
    }

    #[inline]
    pub fn has(&self, feature: Features) -> bool {
        !self.opened.lacks.contains(feature)
    }

    #[inline]
    pub fn is_mlx5(&self) -> bool {
        self.opened.dialect == Dialect::Mlx5
    }

    pub fn pci_vendor(&self) -> u16 {
        self.opened.pci_vendor
    }

    /// Whether the fabric runs with `--chaos`.
    #[inline]
    pub fn is_chaotic(&self) -> bool {
        self.opened.chaos.is_some()
    }

    fn connection(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }

    /// Asks the kernel to do a verb.
    pub fn call(&self, call: Call) -> Result<Reply, VerbError> {
        control::call_briefly(self.connection(), &Request::Verb(call))
    }

    /// Destroys an object that has no queue and no memory.
    pub fn destroy(&self, kind: Kind, handle: impl Into<Handle>) -> Result<EventCounts, VerbError> {
        expect_reply!(self.call(Call::Destroy(kind, handle.into()))?, Reply::Destroyed)
    }

    fn ring(&self, doorbell: Doorbell) -> Result<(), VerbError> {
        wire::notify(self.connection(), &Request::Doorbell(doorbell))
    }

    /// Rings for something that may end up in a finding.
    #[cold]
    fn ring_from_here(&self, doorbell: Doorbell) -> Result<(), VerbError> {
        wire::notify_from(self.connection(), &Request::Doorbell(doorbell), CallSite::if_wanted())
    }

    /// Says where this thread waits. That is rare, so it does whether or not the fabric wants call sites.
    #[cold]
    pub fn tell_of_wait(&self, doorbell: Doorbell) {
        let _ = wire::notify_from(self.connection(), &Request::Doorbell(doorbell), CallSite::here());
    }

    /// Lets the kernel trace or fail a verb that the library serves, if it watches that verb.
    #[inline]
    pub fn announce(&self, verb: Verb, object: impl Into<Handle>) -> Result<bool, VerbError> {
        if self.board.watches(verb) { self.call(Call::Announce(verb, object.into())).map(|_| true) } else { Ok(false) }
    }

    /// Has the kernel explain and trace an error that it has not seen.
    #[cold]
    pub fn report(&self, verb: Verb, object: Option<Handle>, error: &VerbError) {
        if self.opened.reports && !error.from_kernel {
            let _ = self.ring_from_here(Doorbell::Refused(verb, object, error.clone()));
        }
    }

    /// Whether the device was removed, and has said so with an event.
    pub fn is_removed(&self) -> bool {
        self.side.header.has_ended()
    }

    /// Whether the supervisor has died.
    fn is_orphaned(&self) -> bool {
        let _uncancellable = wire::Uncancellable::new();
        let mut files = [nix::poll::PollFd::new(self.connection(), nix::poll::PollFlags::empty())];
        nix::poll::poll(&mut files, 0u8) == Ok(1)
    }

    fn new_tag(self: &Arc<Self>) -> Result<OwnedTag, VerbError> {
        let mut tags = lock(&self.tags);
        let tag = match tags.free.pop() {
            Some(tag) => tag,
            None if tags.used < Tag::COUNT => {
                tags.used += 1;
                Tag(tags.used - 1)
            }
            None => return Err(verb_error!(ENOMEM, "one context can have {} work queues", Tag::COUNT)),
        };
        Ok(OwnedTag(Arc::clone(self), tag))
    }
}
