//! Every object's owner and users, and what it counts against: the device's limits and the process's locked memory.

use rustc_hash::FxHashMap;

use super::Emulator;
use crate::control::{EventCounts, Handle, Kind};
use crate::shm::ContextId;
use crate::topology::{DeviceId, Limits, NodeId};
use crate::{VerbError, require, verb_error};

pub struct Object {
    pub context: ContextId,
    pub kind: Kind,
    /// The objects that can't be destroyed before this one.
    parents: Vec<Handle>,
    children: u32,
    /// Locked bytes, or for device memory its size.
    bytes: u64,
}

#[derive(Default)]
pub struct Objects {
    all: FxHashMap<Handle, Object>,
    last: u32,
    /// How many there are; for device memory, how many bytes.
    usage: FxHashMap<(DeviceId, Kind), u64>,
    locked: FxHashMap<(NodeId, u32), u64>,
}

impl Objects {
    pub fn get(&self, handle: Handle) -> Option<&Object> {
        self.all.get(&handle)
    }

    pub fn owner(&self, handle: Handle) -> Option<ContextId> {
        self.get(handle).map(|object| object.context)
    }

    /// Checks that a context has such an object. A parent domain passes for a PD.
    pub fn check(&self, context: ContextId, kind: Kind, handle: Handle) -> Result<(), VerbError> {
        match self
            .get(handle)
            .filter(|object| object.kind == kind || (object.kind, kind) == (Kind::ParentDomain, Kind::Pd))
        {
            Some(object) if object.context == context => Ok(()),
            Some(_) => Err(verb_error!(EINVAL, "{} {} belongs to another context", kind.name(), handle.0)),
            None => Err(verb_error!(ENOENT, "there is no {} with handle {}", kind.name(), handle.0)),
        }
    }

    /// The PD that a checked PD or parent domain stands for.
    pub fn domain(&self, context: ContextId, pd: Handle) -> Result<u32, VerbError> {
        self.check(context, Kind::Pd, pd)?;
        let object = &self.all[&pd];
        Ok(if object.kind == Kind::ParentDomain { object.parents[0].0 } else { pd.0 })
    }

    pub fn check_unused(&self, handle: Handle) -> Result<(), VerbError> {
        let children = self.all[&handle].children;
        if children == 0 {
            return Ok(());
        }
        let users = self.all.values().filter(|object| object.parents.contains(&handle));
        let kinds: std::collections::BTreeSet<_> = users.map(|object| object.kind.name()).collect();
        Err(verb_error!(EBUSY, "it is still in use, by: {}", Vec::from_iter(kinds).join(", ")))
    }

    pub fn parents(&self, handle: Handle) -> &[Handle] {
        &self.all[&handle].parents
    }

    pub fn set_parents(&mut self, handle: Handle, parents: &[Handle]) {
        let Some(object) = self.all.get_mut(&handle) else { return };
        let old = std::mem::replace(&mut object.parents, parents.to_vec());
        for (handles, change) in [(parents, 1), (&old[..], -1)] {
            for parent in handles {
                self.all
                    .entry(*parent)
                    .and_modify(|parent| parent.children = parent.children.wrapping_add_signed(change));
            }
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

impl Emulator {
    /// Registers a new object that locks `bytes`, or for device memory takes them.
    pub(super) fn create_object(
        &mut self,
        context: ContextId,
        kind: Kind,
        parents: &[Handle],
        bytes: u64,
    ) -> Result<Handle, VerbError> {
        let device = self.contexts[&context].device;
        let (limit, name) = limit(&self.topology().device(device).limits, kind);
        require!(limit != 0, EOPNOTSUPP, "the device has no {}: its {name} is 0", kind.name());
        let amount = if kind == Kind::Dm { bytes } else { 1 };
        let usage = self.objects.usage.get(&(device, kind)).unwrap_or(&0).saturating_add(amount);
        require!(usage <= limit, ENOMEM, "that would exceed the device's {name}, {limit}");
        if kind != Kind::Dm {
            self.change_locked(context, 0, bytes)?;
        }
        self.objects.usage.insert((device, kind), usage);
        let objects = &mut self.objects;
        let handle = loop {
            objects.last = objects.last.wrapping_add(1);
            if objects.last != 0 && !objects.all.contains_key(&Handle(objects.last)) {
                break Handle(objects.last);
            }
        };
        objects.all.insert(handle, Object { context, kind, parents: Vec::new(), children: 0, bytes });
        objects.set_parents(handle, parents);
        self.context_mut(context).objects.insert(handle);
        Ok(handle)
    }

    /// Changes how much an object locks.
    pub(super) fn relock(&mut self, handle: Handle, bytes: u64) -> Result<(), VerbError> {
        let Object { context, bytes: old, .. } = self.objects.all[&handle];
        self.change_locked(context, old, bytes)?;
        self.objects.all.entry(handle).and_modify(|object| object.bytes = bytes);
        Ok(())
    }

    fn change_locked(&mut self, context: ContextId, old: u64, new: u64) -> Result<(), VerbError> {
        let context = &self.contexts[&context];
        let Some(limit) = self.topology().node(context.device.node).memlock else { return Ok(()) };
        let process = (context.device.node, context.pid);
        let others = self.objects.locked.get(&process).unwrap_or(&0) - old;
        require!(
            new <= old || others.saturating_add(new) <= limit,
            ENOMEM,
            "it would lock {new} bytes beside {others} locked already, and the node's memlock limit (ulimit -l) is {limit}"
        );
        match others + new {
            0 => self.objects.locked.remove(&process),
            total => self.objects.locked.insert(process, total),
        };
        Ok(())
    }

    /// Destroys an object, in use or not.
    pub(super) fn destroy(&mut self, handle: Handle) -> EventCounts {
        let Object { context, kind, .. } = self.objects.all[&handle];
        let counts = match kind {
            Kind::Cq => self.destroy_cq(handle),
            Kind::Srq => self.destroy_srq(handle),
            Kind::Qp => self.destroy_qp(handle),
            _ => EventCounts::default(),
        };
        match kind {
            Kind::Mr => self.dereg_mr(context, handle),
            Kind::Mw => self.dealloc_mw(context, handle),
            Kind::Xrcd => self.xrc.close(handle),
            Kind::Ah => self.context_mut(context).paths.release(handle),
            _ => {}
        }
        self.forget_object(handle);
        counts
    }

    /// Undoes [`Self::create_object`].
    pub(super) fn forget_object(&mut self, handle: Handle) {
        self.objects.set_parents(handle, &[]);
        let Some(Object { context, kind, bytes, .. }) = self.objects.all.remove(&handle) else { return };
        let amount = if kind == Kind::Dm { bytes } else { 1 };
        self.objects.usage.entry((self.contexts[&context].device, kind)).and_modify(|usage| *usage -= amount);
        if kind != Kind::Dm {
            let _ = self.change_locked(context, bytes, 0);
        }
        self.context_mut(context).objects.remove(&handle);
    }

    pub(super) fn alloc_parent_domain(
        &mut self,
        context: ContextId,
        pd: Handle,
        td: Option<Handle>,
    ) -> Result<Handle, VerbError> {
        let domain = Handle(self.objects.domain(context, pd)?);
        td.map_or(Ok(()), |td| self.objects.check(context, Kind::Td, td))?;
        self.create_object(context, Kind::ParentDomain, &Vec::from_iter([domain].into_iter().chain(td)), 0)
    }

    pub(super) fn alloc_dm(&mut self, context: ContextId, length: u64) -> Result<Handle, VerbError> {
        require!(length != 0, EINVAL, "the length is 0");
        self.create_object(context, Kind::Dm, &[], length)
    }

    /// Gives a QP or an SRQ its number on the wire. Numbers come round again only after all others.
    pub(super) fn new_number(&mut self, device: DeviceId, handle: Handle) -> u32 {
        const FIRST: u32 = 0x11;
        // Devices start apart, so that a program that takes its own QPN for the peer's fails.
        let last =
            self.last_numbers.entry(device).or_insert(self.network.device_index(device) % 0x1000 * 0x100 + FIRST);
        loop {
            *last = if *last >= 0xff_fffe { FIRST } else { *last + 1 };
            if let std::collections::hash_map::Entry::Vacant(place) = self.numbers.entry((device, *last)) {
                place.insert(handle);
                return *last;
            }
        }
    }
}
