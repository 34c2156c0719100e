//! Every object's owner and users, and what it counts against: the device's limits and the process's locked memory.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Objects;
use crate::ids::{ContextId, DmId, Handle, Id, Kind, PdId, QueueId, TdId};
use crate::topology::{DeviceId, Limits, NodeId};
use crate::{VerbError, require, verb_error};

pub struct Object {
    pub context: ContextId,
    pub kind: Kind,
    /// The objects that can't be destroyed before this one, and those that must be.
    parents: Vec<Handle>,
    children: BTreeSet<(Kind, Handle)>,
    /// Locked bytes, or for device memory its size.
    bytes: u64,
}

#[derive(Default)]
pub struct Registry {
    all: FxHashMap<Handle, Object>,
    last: u32,
    /// How many there are; for device memory, how many bytes.
    usage: FxHashMap<(DeviceId, Kind), u64>,
    locked: FxHashMap<(NodeId, u32), u64>,
}

impl Registry {
    pub fn get(&self, handle: impl Into<Handle>) -> Option<&Object> {
        self.all.get(&handle.into())
    }

    /// Checks that a context has such an object. A parent domain passes for a PD.
    pub fn check<I: Id>(&self, context: ContextId, id: I) -> Result<(), VerbError> {
        self.check_kind(context, I::KIND, id.into())
    }

    pub fn check_kind(&self, context: ContextId, kind: Kind, handle: Handle) -> Result<(), VerbError> {
        let fits = |object: &&Object| object.kind == kind || (object.kind, kind) == (Kind::ParentDomain, Kind::Pd);
        match self.get(handle).filter(fits) {
            Some(object) if object.context == context => Ok(()),
            Some(_) => Err(verb_error!(EINVAL, "{} {} belongs to another context", kind.name(), handle.0)),
            None => Err(verb_error!(ENOENT, "there is no {} with handle {}", kind.name(), handle.0)),
        }
    }

    /// Checks a PD or a parent domain, and gives the PD that it stands for.
    pub fn domain(&self, context: ContextId, pd: PdId) -> Result<PdId, VerbError> {
        self.check(context, pd)?;
        Ok(self.parents(pd).first().map_or(pd, |inner| PdId::of(*inner)))
    }

    pub fn check_unused(&self, handle: impl Into<Handle>) -> Result<(), VerbError> {
        let Some(children) = self.get(handle).map(|object| &object.children) else { return Ok(()) };
        let next_kind =
            |(kind, _): &&(Kind, Handle)| children.range((*kind, Handle(u32::MAX))..).find(|next| next.0 != *kind);
        let kinds: BTreeSet<_> =
            std::iter::successors(children.first(), next_kind).map(|(kind, _)| kind.name()).collect();
        require!(kinds.is_empty(), EBUSY, "it is still in use, by: {}", Vec::from_iter(kinds).join(", "));
        Ok(())
    }

    pub fn parents(&self, handle: impl Into<Handle>) -> &[Handle] {
        self.get(handle).map_or(&[], |object| &object.parents)
    }

    pub fn children(&self, handle: impl Into<Handle>) -> impl Iterator<Item = (Kind, Handle)> {
        self.get(handle).into_iter().flat_map(|object| object.children.iter().copied())
    }

    pub fn set_parents(&mut self, handle: impl Into<Handle>, parents: &[Handle]) {
        let handle = handle.into();
        let Some(object) = self.all.get_mut(&handle) else { return };
        let child = (object.kind, handle);
        for old in std::mem::replace(&mut object.parents, parents.to_vec()) {
            self.all.entry(old).and_modify(|parent| _ = parent.children.remove(&child));
        }
        for new in parents {
            self.all.entry(*new).and_modify(|parent| _ = parent.children.insert(child));
        }
    }
}

/// The limit on a kind of object, and its name.
fn limit(limits: &Limits, kind: Kind) -> (u64, &'static str) {
    let (limit, name) = match kind {
        Kind::Dm => return (limits.max_dm_size, "max_dm_size"),
        Kind::Pd => (limits.max_pd, "max_pd"),
        Kind::Mr => (limits.max_mr, "max_mr"),
        Kind::Mw => (limits.max_mw, "max_mw"),
        Kind::Ah => (limits.max_ah, "max_ah"),
        Kind::Cq => (limits.max_cq, "max_cq"),
        Kind::Srq => (limits.max_srq, "max_srq"),
        Kind::Qp => (limits.max_qp, "max_qp"),
        Kind::Xrcd => (if limits.xrc { u32::MAX } else { 0 }, "xrc"),
        Kind::ParentDomain | Kind::Td => (u32::MAX, ""),
    };
    (limit.into(), name)
}

impl Objects {
    pub fn owner(&self, object: impl Into<Handle>) -> Option<ContextId> {
        self.registry.get(object).map(|object| object.context)
    }

    pub fn kind_of(&self, handle: Handle) -> Option<Kind> {
        self.registry.get(handle).map(|object| object.kind)
    }

    /// Checks that a context has such an object.
    pub fn check(&self, context: ContextId, id: impl Id) -> Result<(), VerbError> {
        self.registry.check(context, id)
    }

    /// Registers a new object that locks `bytes`, or for device memory takes them.
    pub fn create<I: Id>(&mut self, context: ContextId, parents: &[Handle], bytes: u64) -> Result<I, VerbError> {
        self.create_object(context, I::KIND, parents, bytes).map(I::of)
    }

    fn create_object(
        &mut self,
        context: ContextId,
        kind: Kind,
        parents: &[Handle],
        bytes: u64,
    ) -> Result<Handle, VerbError> {
        let device = self.contexts[&context].device;
        let (limit, name) = limit(self.limits(context), kind);
        require!(limit != 0, EOPNOTSUPP, "the device has no {}: its {name} is 0", kind.name());
        let amount = if kind == Kind::Dm { bytes } else { 1 };
        let usage = self.registry.usage.get(&(device, kind)).unwrap_or(&0).saturating_add(amount);
        require!(usage <= limit, ENOMEM, "that would exceed the device's {name}, {limit}");
        if kind != Kind::Dm {
            self.change_locked(context, 0, bytes)?;
        }
        self.registry.usage.insert((device, kind), usage);
        let objects = &mut self.registry;
        let handle = loop {
            objects.last = objects.last.wrapping_add(1);
            if objects.last != 0 && !objects.all.contains_key(&Handle(objects.last)) {
                break Handle(objects.last);
            }
        };
        objects.all.insert(handle, Object { context, kind, parents: Vec::new(), children: BTreeSet::new(), bytes });
        objects.set_parents(handle, parents);
        self.journal.sites().note_created(handle);
        self.context_mut(context).objects.insert(handle);
        Ok(handle)
    }

    /// Changes how much an object locks.
    pub(super) fn relock(&mut self, object: impl Into<Handle>, bytes: u64) -> Result<(), VerbError> {
        let handle = object.into();
        let Object { context, bytes: old, .. } = self.registry.all[&handle];
        self.change_locked(context, old, bytes)?;
        self.registry.all.entry(handle).and_modify(|object| object.bytes = bytes);
        Ok(())
    }

    fn change_locked(&mut self, context: ContextId, old: u64, new: u64) -> Result<(), VerbError> {
        let context = &self.contexts[&context];
        let Some(limit) = context.memlock else { return Ok(()) };
        let process = (context.device.node, context.pid);
        let others = self.registry.locked.get(&process).unwrap_or(&0).saturating_sub(old);
        require!(
            new <= old || others.saturating_add(new) <= limit,
            ENOMEM,
            "it would lock {new} bytes beside {others} locked already, and the node's memlock limit (ulimit -l) is {limit}"
        );
        match others.saturating_add(new) {
            0 => self.registry.locked.remove(&process),
            total => self.registry.locked.insert(process, total),
        };
        Ok(())
    }

    /// Undoes [`Self::create_object`].
    pub(super) fn forget_object(&mut self, object: impl Into<Handle>) {
        let handle = object.into();
        self.registry.set_parents(handle, &[]);
        self.journal.sites().forget(handle);
        let Some(Object { context, kind, bytes, .. }) = self.registry.all.remove(&handle) else { return };
        let amount = if kind == Kind::Dm { bytes } else { 1 };
        self.registry.usage.entry((self.contexts[&context].device, kind)).and_modify(|usage| *usage -= amount);
        if kind != Kind::Dm {
            let _ = self.change_locked(context, bytes, 0);
        }
        self.context_mut(context).objects.remove(&handle);
    }

    pub fn alloc_parent_domain(&mut self, context: ContextId, pd: PdId, td: Option<TdId>) -> Result<Handle, VerbError> {
        let domain = self.registry.domain(context, pd)?.into();
        td.map_or(Ok(()), |td| self.registry.check(context, td))?;
        self.create_object(
            context,
            Kind::ParentDomain,
            &Vec::from_iter([domain].into_iter().chain(td.map(Handle::from))),
            0,
        )
    }

    pub fn alloc_dm(&mut self, context: ContextId, length: u64) -> Result<DmId, VerbError> {
        require!(length != 0, EINVAL, "the length is 0");
        self.create(context, &[], length)
    }

    /// Gives a QP or an SRQ its number on the wire. Numbers come round again only after all others.
    pub(super) fn new_number(&mut self, context: ContextId, queue: QueueId) -> u32 {
        const FIRST: u32 = 0x11;
        let (device, index) = (self.contexts[&context].device, self.contexts[&context].device_index);
        // Devices start apart, so that a program that takes its own QPN for the peer's fails.
        let last = self.last_numbers.entry(device).or_insert(index % 0x1000 * 0x100 + FIRST);
        loop {
            *last = if *last >= 0xff_fffe { FIRST } else { *last + 1 };
            if let std::collections::hash_map::Entry::Vacant(place) = self.numbers.entry((device, *last)) {
                place.insert(queue);
                return *last;
            }
        }
    }
}
