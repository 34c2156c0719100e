//! Open devices.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Objects;
use super::event_file::EventFile;
use super::paths::Paths;
use super::regions::KeyPool;
use super::users::{Settling, Users};
use crate::emulator::environment::{Descriptors, Pipe};
use crate::emulator::grace::{User, Wait};
use crate::engine::{InboxSpec, ReadRules, Side};
use crate::ids::{Handle, QpId};
use crate::network::Network;
use crate::shm::{Allocator, Arena, Block, ContextId, Memory, MemorySpec, Parcels};
use crate::survey::WaitingDestroy;
use crate::topology::{DeviceId, Dialect, Limits, Link};
use crate::verbs::{Access, AsyncEvent};
use crate::{VerbError, require, verb_error};

/// What a process brings to open a device.
pub struct Opening {
    pub device: DeviceId,
    pub pid: u32,
    pub memory: (OwnedFd, MemorySpec),
    /// For its asynchronous events.
    pub events: Box<dyn Pipe>,
}

pub struct Context {
    pub device: DeviceId,
    pub(super) device_index: u32,
    pub limits: Limits,
    pub iwarp: bool,
    pub(super) memlock: Option<u64>,
    pub pid: u32,
    pub side: Arc<Side>,
    pub(super) allocator: Allocator,
    /// The blocks of destroyed queues, until their owner stops reading them.
    retired: FxHashMap<u64, Block>,
    /// The inboxes of destroyed QPs that senders have yet to leave, by QPN.
    pub(super) departing: FxHashMap<u32, InboxSpec>,
    pub(super) objects: BTreeSet<Handle>,
    pub(super) regions: usize,
    pub(super) keys: KeyPool,
    pub(super) paths: Paths,
    /// Some may have been destroyed.
    pub(super) srd_qps: Vec<crate::ids::QpId>,
    pub(super) events: EventFile,
    /// Completion channels, by inode.
    pub(super) channels: FxHashMap<u64, EventFile>,
    /// The contexts that were given a route to this one, and those that it was given one to.
    pub(super) visitors: FxHashSet<ContextId>,
    visited: FxHashSet<ContextId>,
    /// The destructors that wait for events to be acknowledged.
    pub(super) destroys: Vec<WaitingDestroy>,
}

impl Context {
    pub fn allocate(&mut self, size: u64) -> Result<Block, VerbError> {
        self.allocator.allocate(&self.side.arena, size)
    }

    pub fn retire(&mut self, block: Block) {
        self.retired.insert(block.offset, block);
    }

    pub fn read_rules(&self) -> ReadRules {
        let remote = if self.iwarp { Access::REMOTE_WRITE } else { Access::empty() };
        ReadRules {
            sink_access: Access::LOCAL_WRITE | remote,
            max_sge: self.limits.max_sge_rd,
            atomics_take_eight: self.limits.dialect == Dialect::Mlx5,
        }
    }

    pub fn has_regions(&self) -> bool {
        self.regions != 0
    }

    /// Its objects, oldest first.
    pub fn objects(&self) -> impl Iterator<Item = Handle> {
        self.objects.iter().copied()
    }

    pub fn memory(&self) -> &Memory {
        self.side.memory.as_ref().expect("the supervisor sees every context from outside")
    }
}

/// Reading anything but a process's memory might block the supervisor.
fn check_memory(file: OwnedFd, spec: MemorySpec) -> Result<Memory, VerbError> {
    let on_proc =
        nix::sys::statfs::fstatfs(&file).is_ok_and(|fs| fs.filesystem_type() == nix::sys::statfs::PROC_SUPER_MAGIC);
    let memory = Memory::new(file, spec);
    require!(
        on_proc && memory.is_alive(),
        EPERM,
        "the supervisor can't read the process's memory through /proc/self/mem"
    );
    Ok(memory)
}

pub fn unmappable() -> VerbError {
    verb_error!(ENOMEM, "the supervisor has no address space left for the queues")
}

impl Objects {
    pub(super) fn context_mut(&mut self, id: ContextId) -> &mut Context {
        self.contexts.get_mut(&id).expect("objects end before their context")
    }

    pub fn context(&self, id: ContextId) -> &Context {
        &self.contexts[&id]
    }

    /// Follows the limit of a process. Without one, what it locks is still counted.
    pub fn set_memlock(&mut self, id: ContextId, limit: Option<u64>) {
        self.context_mut(id).memlock = limit.or(Some(u64::MAX));
    }

    /// Whether any device has been opened yet.
    pub fn has_been_used(&self) -> bool {
        self.last_context != ContextId::KERNEL.0
    }

    pub(super) fn limits(&self, context: ContextId) -> &Limits {
        &self.contexts[&context].limits
    }

    pub fn open_device(&mut self, network: &Network, opening: Opening) -> Result<ContextId, VerbError> {
        let Opening { device, pid, memory: (file, spec), events } = opening;
        let memory = check_memory(file, spec)?;
        let (arena, mut allocator) = (Arena::create()?, Allocator::default());
        allocator.allocate(&arena, Parcels::END)?;
        let model = network.topology().device(device);

        self.last_context += 1;
        let id = ContextId(self.last_context);
        let context = Context {
            device,
            device_index: network.device_index(device),
            limits: model.limits.clone(),
            iwarp: model.ports.iter().any(|port| port.link == Link::Iwarp),
            memlock: network.topology().node(device.node).memlock,
            pid,
            side: Arc::new(Side::new(id, arena, Some(memory)).ok_or_else(unmappable)?),
            allocator,
            retired: FxHashMap::default(),
            departing: FxHashMap::default(),
            objects: BTreeSet::new(),
            regions: 0,
            keys: KeyPool::default(),
            paths: Paths::default(),
            srd_qps: Vec::new(),
            events: EventFile::new(events, AsyncEvent::CqErr.record(0).len()),
            channels: FxHashMap::default(),
            visitors: FxHashSet::default(),
            visited: FxHashSet::default(),
            destroys: Vec::new(),
        };
        self.contexts.insert(id, context);
        Ok(id)
    }

    /// Whether a context may report what a transfer did to an object: it owns it, or has a route to its owner.
    pub fn may_report(&self, reporter: ContextId, object: impl Into<Handle>) -> bool {
        let is_ended = !self.contexts.contains_key(&reporter);
        self.owner(object)
            .is_some_and(|owner| owner == reporter || is_ended || self.contexts[&owner].visitors.contains(&reporter))
    }

    /// The owner no longer reads the destroyed queue at this offset.
    pub fn release(&mut self, id: ContextId, offset: u64) {
        let context = self.context_mut(id);
        if let Some(block) = context.retired.remove(&offset) {
            context.allocator.free(&context.side.arena, block);
        }
    }

    /// Lets a context attach to, and ring for, one that it has a route to.
    pub(super) fn admit(&mut self, visitor: ContextId, peer: ContextId) {
        self.context_mut(peer).visitors.insert(visitor);
        self.context_mut(visitor).visited.insert(peer);
    }

    pub fn attach(
        &mut self,
        visitor: ContextId,
        peer: ContextId,
        descriptors: &mut Descriptors,
    ) -> Result<(), VerbError> {
        let host = self.contexts.get_mut(&peer).ok_or_else(|| verb_error!(ESRCH, "the peer has closed its device"))?;
        require!(host.visitors.contains(&visitor), EPERM, "no route leads to context {}", peer.0);
        descriptors.share(host.side.arena.file())?;
        descriptors.share(host.memory().file())
    }

    pub fn adopt(&mut self, id: ContextId, spec: MemorySpec, file: OwnedFd) -> Result<(), VerbError> {
        require!(
            !self.contexts[&id].has_regions(),
            EINVAL,
            "the context has regions of the process that forked this one; open the device anew"
        );
        let arena = Arc::clone(&self.contexts[&id].side.arena);
        let side = Arc::new(Side::new(id, arena, Some(check_memory(file, spec)?)).ok_or_else(unmappable)?);
        self.context_mut(id).side = Arc::clone(&side);
        for handle in self.contexts[&id].objects.clone() {
            if let Some(queues) = self.qps.get_mut(&QpId(handle.0)).and_then(|qp| qp.queues.as_mut()) {
                queues.sender.side = Arc::clone(&side);
            }
        }
        self.board.advance_epoch();
        Ok(())
    }

    /// Destroys a context and all that is in it. Nothing writes to its process once the wait is over.
    pub fn end_context(&mut self, id: ContextId) -> Wait {
        self.contexts[&id].side.header.end();
        // Newest first, so that users go before what they use.
        while let Some(handle) = self.contexts[&id].objects.last().copied() {
            drop(self.destroy(handle));
        }
        let mut wait = self.users(id, Users::All);
        self.stragglers.extend(User::all_in(&self.contexts[&id].side));
        let Some(context) = self.contexts.remove(&id) else { return wait };
        for visitor in &context.visitors {
            self.contexts.entry(*visitor).and_modify(|visitor| _ = visitor.visited.remove(&id));
        }
        for host in &context.visited {
            self.contexts.entry(*host).and_modify(|host| _ = host.visitors.remove(&id));
        }
        self.bury_dead(&mut wait);
        self.once_left(wait, Settling::ContextEnded)
    }
}
