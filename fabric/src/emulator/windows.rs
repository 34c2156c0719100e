//! Memory windows: binding and invalidation.

use super::Emulator;
use super::grace::Users;
use super::qp::Qp;
use crate::address::{Key, Qpn};
use crate::control::{Handle, Keyed, Kind};
use crate::engine::KeyFault;
use crate::shm::{ContextId, KeyEntry, KeyKind, Span};
use crate::verbs::{Access, Work};
use crate::{VerbError, require};

pub struct Window {
    type_2: bool,
    key: Key,
    pd: u32,
    bound: Option<KeyEntry>,
}

/// Whether a window's old key can be let go of yet.
#[derive(PartialEq)]
pub enum Revocation {
    Done,
    /// The key is invalid, but a copy through it is still in flight.
    Pending,
}

impl Emulator {
    pub(super) fn alloc_mw(&mut self, id: ContextId, pd: Handle, kind: u32) -> Result<Keyed, VerbError> {
        let domain = self.objects.domain(id, pd)?;
        require!(matches!(kind, 1 | 2), EINVAL, "a window's type is 1 or 2, not {kind}");
        let handle = self.create_object(id, Kind::Mw, &[pd], 0)?;
        let key = self.new_key(id, handle)?;
        self.windows.insert(handle, Window { type_2: kind == 2, key, pd: domain, bound: None });
        Ok(Keyed { handle, key })
    }

    pub(super) fn dealloc_mw(&mut self, id: ContextId, mw: Handle) {
        if let Some(window) = self.windows.remove(&mw) {
            self.free_key(id, window.key);
        }
    }

    /// Makes a window's key invalid for new requests. It can be repeated, or undone by [`Self::restore_window`].
    pub(super) fn revoke_window(&mut self, mw: Handle) -> Revocation {
        let (Some(id), Some(entry)) = (self.objects.owner(mw), self.windows[&mw].bound) else {
            return Revocation::Done;
        };
        self.contexts[&id].side.keys().revoke(entry.key);
        let mut users = self.users(id, Users::With(entry.key));
        users.retain(|user| user.is_in(id));
        self.bury_dead(&mut users);
        if users.is_empty() { Revocation::Done } else { Revocation::Pending }
    }

    pub(super) fn restore_window(&mut self, mw: Handle) {
        self.rebind(mw, self.windows[&mw].bound, self.objects.parents(mw).get(1).copied());
    }

    /// Makes a window stand for `entry` of region `mr`, or for nothing.
    pub(super) fn rebind(&mut self, mw: Handle, entry: Option<KeyEntry>, mr: Option<Handle>) {
        let pd = self.objects.parents(mw)[0];
        self.objects.set_parents(mw, &Vec::from_iter([pd].into_iter().chain(mr)));
        self.windows.entry(mw).and_modify(|window| window.bound = entry);
        if let (Some(entry), Some(id)) = (entry, self.objects.owner(mw)) {
            self.windows.entry(mw).and_modify(|window| window.key = entry.key);
            self.contexts[&id].side.keys().grant(&entry);
        }
    }

    /// The window that a request may invalidate by `key`. `remote` is the QP that the request arrived at.
    pub(super) fn window_to_invalidate(
        &self,
        id: ContextId,
        pd: u32,
        key: Key,
        remote: Option<Qpn>,
    ) -> Result<Handle, String> {
        let owner = self.key_owner(id, key).and_then(|handle| Some((handle, self.windows.get(&handle)?)));
        match owner.filter(|(_, window)| window.type_2 && window.key == key) {
            None => Err(format!("{key} is not the key of a type 2 memory window")),
            Some((_, window)) if window.pd != pd => Err(format!("window {key} belongs to another PD than the QP")),
            Some((handle, window)) => match (window.bound.map(|entry| entry.kind), remote) {
                (Some(KeyKind::WindowOf(bound)), Some(qpn)) if bound != qpn => {
                    Err(format!("window {key} was bound through qp {bound}"))
                }
                _ => Ok(handle),
            },
        }
    }

    /// Checks a bind request, and gives the window with what it is to stand for.
    pub(super) fn check_bind(
        &self,
        id: ContextId,
        qp: &Qp,
        work: &Work,
    ) -> Result<(Handle, Option<(KeyEntry, Handle)>), String> {
        let mw = Handle(work.destination.number);
        self.objects.check(id, Kind::Mw, mw).map_err(|error| error.cause)?;
        let (window, key) = (&self.windows[&mw], work.rkey);
        let (range, access) = (
            Span { address: work.remote_address, length: work.operands[0] },
            Access::from_caller(work.operands[1] as u32),
        );
        let refusal = if window.pd != qp.domain {
            Some("the window belongs to another PD than the QP")
        } else if key.0 >> 8 != window.key.0 >> 8 {
            Some("the new rkey may differ from the window's in its low 8 bits alone")
        } else if window.type_2 && window.bound.is_some() {
            Some("a type 2 window must be invalidated before it is bound again")
        } else if window.type_2 && range.length == 0 {
            Some("a type 2 window can't be bound to 0 bytes")
        } else if !window.type_2 && access.contains(Access::ZERO_BASED) {
            Some("a type 1 window can't be ZERO_BASED")
        } else {
            None
        };
        if let Some(refusal) = refusal {
            return Err(refusal.into());
        } else if range.length == 0 {
            return Ok((mw, None));
        }
        let lkey = Key(work.immediate);
        let region = self.key_owner(id, lkey).and_then(|mr| Some((mr, self.regions.get(&mr)?)));
        let (mr, region) =
            region.filter(|(_, region)| region.key == lkey).ok_or_else(|| format!("{lkey} is no region's lkey"))?;
        let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let needed = Access::MW_BIND | if writes { Access::LOCAL_WRITE } else { Access::empty() };
        let opened = region.open(range, needed, window.pd, None);
        let span = opened.map_err(|denial| format!("region {}", KeyFault { key: lkey, range, denial }))?;
        let kind = if window.type_2 { KeyKind::WindowOf(qp.qpn) } else { KeyKind::Window };
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { range.address };
        Ok((
            mw,
            Some((KeyEntry { key, kind, pd: window.pd, access, iova, length: span.length, address: span.address }, mr)),
        ))
    }
}
