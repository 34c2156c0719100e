//! Memory windows: binding and invalidation.

use super::Objects;
use super::qp::Qp;
use super::users::Users;
use crate::address::{Key, Qpn};
use crate::control::{Handle, Id, Keyed, MrId, MwId, PdId};
use crate::emulator::grace::Wait;
use crate::engine::KeyFault;
use crate::shm::{ContextId, KeyEntry, KeyKind, Span};
use crate::topology::Dialect;
use crate::verbs::{Access, Work};
use crate::{VerbError, require};

pub struct Window {
    type_2: bool,
    key: Key,
    pd: PdId,
    pub(super) bound: Option<KeyEntry>,
}

/// Whether a window's old key can be let go of yet.
#[derive(PartialEq)]
pub enum Revocation {
    Done,
    /// The key is invalid, but a copy through it is still in flight.
    Pending,
}

impl Objects {
    pub fn alloc_mw(&mut self, id: ContextId, pd: PdId, kind: u32) -> Result<Keyed, VerbError> {
        let domain = self.registry.domain(id, pd)?;
        require!(matches!(kind, 1 | 2), EINVAL, "a window's type is 1 or 2, not {kind}");
        let mw: MwId = self.create(id, &[pd.into()], 0)?;
        let key = self.new_key(id, mw.into())?;
        self.windows.insert(mw, Window { type_2: kind == 2, key, pd: domain, bound: None });
        Ok(Keyed { handle: mw.into(), key })
    }

    pub(super) fn dealloc_mw(&mut self, id: ContextId, mw: MwId) -> Wait {
        self.windows.remove(&mw).map(|window| self.free_key(id, window.key)).unwrap_or_default()
    }

    /// Makes a window's key invalid for new requests. It can be repeated, or undone by [`Self::restore_window`].
    pub fn revoke_window(&mut self, mw: MwId) -> Revocation {
        let (Some(id), Some(entry)) = (self.owner(mw), self.windows[&mw].bound) else {
            return Revocation::Done;
        };
        self.contexts[&id].side.keys().revoke(entry.key);
        let mut wait = self.users(id, Users::With(entry.key)).only_in(id);
        self.bury_dead(&mut wait);
        if wait.is_over() { Revocation::Done } else { Revocation::Pending }
    }

    pub fn restore_window(&mut self, mw: MwId) {
        self.rebind(mw, self.windows[&mw].bound, self.registry.parents(mw).get(1).copied().map(MrId::of));
    }

    /// Makes a window stand for `entry` of region `mr`, or for nothing.
    pub fn rebind(&mut self, mw: MwId, entry: Option<KeyEntry>, mr: Option<MrId>) {
        let pd = self.registry.parents(mw)[0];
        self.registry.set_parents(mw, &Vec::from_iter([pd].into_iter().chain(mr.map(Handle::from))));
        self.windows.entry(mw).and_modify(|window| window.bound = entry);
        if let (Some(entry), Some(mr), Some(id)) = (entry, mr, self.owner(mw)) {
            self.windows.entry(mw).and_modify(|window| window.key = entry.key);
            self.publish_key(id, mr, &entry);
        }
    }

    /// The window that a request may invalidate by `key`. `remote` is the QP that the request arrived at.
    pub fn window_to_invalidate(&self, id: ContextId, pd: PdId, key: Key, remote: Option<Qpn>) -> Result<MwId, String> {
        let owner = self.key_owner(id, key).map(MwId::of).and_then(|handle| Some((handle, self.windows.get(&handle)?)));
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
    pub fn check_bind(&self, id: ContextId, qp: &Qp, work: &Work) -> Result<(MwId, Option<(KeyEntry, MrId)>), String> {
        let mw = MwId(work.destination.number);
        self.registry.check(id, mw).map_err(|error| error.cause)?;
        let window = &self.windows[&mw];
        let is_mlx5 = self.limits(id).dialect == Dialect::Mlx5;
        let key = if is_mlx5 { Key(window.key.0 & !0xff | work.rkey.0 & 0xff) } else { work.rkey };
        let (range, access) = (
            Span { address: work.remote_address, length: work.operands[0] },
            Access::from_caller(work.operands[1] as u32),
        );
        let refusal = if window.pd != qp.pd {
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
        let region = self.key_owner(id, lkey).map(MrId::of).and_then(|mr| Some((mr, self.regions.get(&mr)?)));
        let (mr, region) =
            region.filter(|(_, region)| region.key == lkey).ok_or_else(|| format!("{lkey} is no region's lkey"))?;
        let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let needed = Access::MW_BIND | if writes { Access::LOCAL_WRITE } else { Access::empty() };
        let opened = region.open(range, needed, window.pd, None);
        let span = opened.map_err(|denial| format!("region {}", KeyFault { key: lkey, range, denial }))?;
        let kind = if window.type_2 { KeyKind::WindowOf(qp.qpn) } else { KeyKind::Window };
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { range.address };
        let Span { address, length } = span;
        Ok((mw, Some((KeyEntry { key, kind, pd: window.pd, access, iova, length, address, share: region.share }, mr))))
    }
}
