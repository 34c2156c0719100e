//! Open devices.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Emulator;
use super::datagram::Paths;
use super::dispatch::Descriptors;
use super::events::EventFile;
use super::regions::KeyPool;
use crate::control::{FileId, FileKind, Handle, Opened};
use crate::engine::{InboxSpec, ReadRules, Side};
use crate::shm::{Allocator, Arena, Block, ContextId, Header, Memory, MemorySpec};
use crate::topology::{Device, DeviceId, Link, Port, PortId};
use crate::verbs::Access;
use crate::{VerbError, require, verb_error};

pub struct Context {
    pub device: DeviceId,
    pub pid: u32,
    pub side: Arc<Side>,
    pub allocator: Allocator,
    /// The blocks of destroyed queues, until their owner stops reading them.
    retired: FxHashMap<u64, Block>,
    /// The inboxes of destroyed QPs that senders have yet to leave, by QPN.
    pub departing: FxHashMap<u32, InboxSpec>,
    pub objects: BTreeSet<Handle>,
    pub keys: KeyPool,
    pub paths: Paths,
    pub events: EventFile,
    /// Completion channels, by inode.
    pub channels: FxHashMap<u64, EventFile>,
    /// The contexts that were given a route to this one, and those that it was given one to.
    pub visitors: FxHashSet<ContextId>,
    visited: FxHashSet<ContextId>,
}

impl Context {
    pub fn allocate(&mut self, size: u64) -> Result<Block, VerbError> {
        self.allocator.allocate(&self.side.arena, size)
    }

    pub fn retire(&mut self, block: Block) {
        self.retired.insert(block.offset, block);
    }

    pub fn release(&mut self, offset: u64) {
        if let Some(block) = self.retired.remove(&offset) {
            self.allocator.free(&self.side.arena, block);
        }
    }

    pub fn memory(&self) -> &Memory {
        self.side.memory.as_ref().expect("the kernel sees every context from outside")
    }
}

/// Reading anything but a process's memory might block the kernel.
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

impl Emulator {
    pub(super) fn context_mut(&mut self, id: ContextId) -> &mut Context {
        self.contexts.get_mut(&id).expect("objects end before their context")
    }

    pub(super) fn device(&self, context: ContextId) -> &Device {
        self.topology().device(self.contexts[&context].device)
    }

    pub(super) fn device_of(&self, file: FileId) -> Option<DeviceId> {
        match self.files.get(&file)?.opened? {
            (FileKind::Uverbs(index), Some(node)) => Some(DeviceId { node, index }),
            _ => None,
        }
    }

    pub(super) fn is_iwarp(&self, device: DeviceId) -> bool {
        self.topology().device(device).ports.iter().any(|port| port.link == Link::Iwarp)
    }

    pub(super) fn read_rules(&self, device: DeviceId) -> ReadRules {
        let remote = if self.is_iwarp(device) { Access::REMOTE_WRITE } else { Access::empty() };
        ReadRules {
            sink_access: Access::LOCAL_WRITE | remote,
            max_sge: self.topology().device(device).limits.max_sge_rd,
        }
    }

    pub(super) fn port_of(&self, device: DeviceId, number: u8) -> Result<(PortId, &Port), VerbError> {
        let ports = self.topology().device(device);
        let port = ports.port(number);
        let port = port.ok_or_else(|| {
            verb_error!(EINVAL, "there is no port {number}: the ports are 1 to {}", ports.ports.len())
        })?;
        Ok((PortId { device, number }, port))
    }

    pub(super) fn open_device(
        &mut self,
        file: FileId,
        device: DeviceId,
        memory: MemorySpec,
        descriptors: &mut Descriptors,
    ) -> Result<Opened, VerbError> {
        require!(self.files[&file].context.is_none(), EINVAL, "the device is open already");
        let memory = check_memory(descriptors.take()?, memory)?;
        let (arena, mut allocator) = (Arena::create()?, Allocator::default());
        allocator.allocate(&arena, size_of::<Header>() as u64)?;
        let (events, reader) = EventFile::new()?;
        descriptors.share(arena.file())?;
        descriptors.share(&self.board_file)?;
        descriptors.outgoing.push(reader);

        self.last_context += 1;
        let id = ContextId(self.last_context);
        let context = Context {
            device,
            pid: self.files[&file].peer.pid,
            side: Arc::new(Side::new(id, arena, Some(memory)).ok_or_else(unmappable)?),
            allocator,
            retired: FxHashMap::default(),
            departing: FxHashMap::default(),
            objects: BTreeSet::new(),
            keys: KeyPool::default(),
            paths: Paths::default(),
            events,
            channels: FxHashMap::default(),
            visitors: FxHashSet::default(),
            visited: FxHashSet::default(),
        };
        self.contexts.insert(id, context);
        self.files.entry(file).and_modify(|file| file.context = Some(id));
        Ok(Opened {
            context: id,
            board: self.network.board_spec(),
            iwarp: self.is_iwarp(device),
            reads: self.read_rules(device),
            atomics: self.topology().device(device).limits.atomics,
            reports: self.settings.explain || self.settings.trace,
        })
    }

    /// Lets a context attach to, and ring for, one that it has a route to.
    pub(super) fn admit(&mut self, visitor: ContextId, peer: ContextId) {
        self.context_mut(peer).visitors.insert(visitor);
        self.context_mut(visitor).visited.insert(peer);
    }

    pub(super) fn attach(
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

    fn has_regions(&self, id: ContextId) -> bool {
        self.contexts[&id].objects.iter().any(|handle| self.regions.contains_key(handle))
    }

    pub(super) fn adopt(&mut self, id: ContextId, spec: MemorySpec, file: OwnedFd) -> Result<(), VerbError> {
        require!(
            !self.has_regions(id),
            EINVAL,
            "the context has regions of the process that forked this one; open the device anew"
        );
        let arena = Arc::clone(&self.contexts[&id].side.arena);
        let side = Arc::new(Side::new(id, arena, Some(check_memory(file, spec)?)).ok_or_else(unmappable)?);
        self.context_mut(id).side = Arc::clone(&side);
        for handle in self.contexts[&id].objects.clone() {
            if let Some(queues) = self.qps.get_mut(&handle).and_then(|qp| qp.queues.as_mut()) {
                queues.sender.side = Arc::clone(&side);
            }
        }
        self.board.advance_epoch();
        Ok(())
    }

    /// Without regions there is nothing to protect, and a forked child may go on using the context.
    pub(super) fn close_device(&mut self, file: FileId, memory: MemorySpec) -> Result<(), VerbError> {
        let id = self.context_of(file)?;
        if self.contexts[&id].memory().spec() == memory && self.has_regions(id) {
            self.note_leaks(id);
            self.revoke(file, "the device is closed");
        }
        Ok(())
    }

    /// Destroys a context and all that is in it.
    pub(super) fn end_context(&mut self, id: ContextId) {
        self.contexts[&id].side.header.end();
        // Newest first, so that users go before what they use.
        while let Some(handle) = self.contexts[&id].objects.last().copied() {
            self.destroy(handle);
        }
        let Some(context) = self.contexts.remove(&id) else { return };
        for visitor in &context.visitors {
            self.contexts.entry(*visitor).and_modify(|visitor| _ = visitor.visited.remove(&id));
        }
        for host in &context.visited {
            self.contexts.entry(*host).and_modify(|host| _ = host.visitors.remove(&id));
        }
        self.watch_departure(&context.side);
        let _ = self.refresh_counters(context.device.node);
    }
}
