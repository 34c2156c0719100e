//! Memory regions.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::Objects;
use super::users::Users;
use crate::address::Key;
use crate::control::{DmId, Handle, Id, Keyed, MrId, PdId, Range};
use crate::emulator::grace::Wait;
use crate::shm::{ContextId, KeyEntry, KeyKind, ShareId, page_size};
use crate::topology::{Dialect, EfaRdma, Features};
use crate::verbs::{Access, flag_names};
use crate::{VerbError, require};

/// The slots of a context's key table.
#[derive(Default)]
pub struct KeyPool {
    used: u32,
    /// The last key of each free slot, oldest first, so that a stale key stays invalid for as long as can be.
    free: VecDeque<Key>,
    /// The region or window in each slot.
    owners: FxHashMap<u32, Handle>,
}

/// What pinning a range would lock.
fn locked_bytes(range: Range, access: Access) -> u64 {
    if access.contains(Access::ON_DEMAND) {
        0
    } else {
        (range.address % page_size()).saturating_add(range.length).div_ceil(page_size()).saturating_mul(page_size())
    }
}

impl Objects {
    /// Gives a new region or window its key, or destroys it.
    pub(super) fn new_key(&mut self, id: ContextId, owner: Handle) -> Result<Key, VerbError> {
        let context = self.context_mut(id);
        let (table, pool) = (context.side.keys(), &mut context.keys);
        let key = match pool.free.pop_front() {
            Some(old) => Ok(table.key(table.number(old), (old.0 as u8).wrapping_add(1))),
            None => table.grow(&mut context.allocator, pool.used).map(|()| {
                pool.used += 1;
                table.key(pool.used - 1, 0)
            }),
        };
        key.inspect(|key| _ = pool.owners.insert(table.number(*key), owner)).inspect_err(|_| self.forget_object(owner))
    }

    /// The region or window whose slot a key names.
    pub(super) fn key_owner(&self, id: ContextId, key: Key) -> Option<Handle> {
        let context = &self.contexts[&id];
        context.keys.owners.get(&context.side.keys().number(key)).copied()
    }

    /// Invalidates a key and frees its slot. The wait is for the copies in flight.
    pub(super) fn free_key(&mut self, id: ContextId, key: Key) -> Wait {
        let context = self.context_mut(id);
        context.side.keys().revoke(key);
        context.keys.owners.remove(&context.side.keys().number(key));
        context.keys.free.push_back(key);
        self.users(id, Users::With(key))
    }

    fn check_region(&self, id: ContextId, range: Range, access: Access, on_device: bool) -> Result<(), VerbError> {
        let limits = self.limits(id);
        let unknown = access - Access::all();
        require!(unknown.is_empty(), EINVAL, "the access flags have the unknown bits {:#x}", unknown.bits());
        require!(
            access.contains(Access::LOCAL_WRITE) || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            EINVAL,
            "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too"
        );
        if limits.dialect == Dialect::Efa {
            let mut served = Access::LOCAL_WRITE | Access::RELAXED_ORDERING;
            served.set(Access::REMOTE_READ, limits.efa_rdma >= EfaRdma::Read);
            served.set(Access::REMOTE_WRITE, limits.efa_rdma >= EfaRdma::ReadAndWrite);
            require!(served.contains(access), EOPNOTSUPP, "this EFA has no {}", flag_names(&(access - served)));
        }
        let paged = access.contains(Access::ON_DEMAND);
        require!(!paged || limits.on_demand_paging && !on_device, EOPNOTSUPP, "there is no on-demand paging here");
        if on_device {
            require!(access.contains(Access::ZERO_BASED), EINVAL, "a region of device memory must be ZERO_BASED");
            return Ok(());
        }
        let is_based = !access.contains(Access::ZERO_BASED) || !limits.lacks.contains(Features::ZERO_BASED);
        require!(is_based, EOPNOTSUPP, "this model's driver has no ZERO_BASED regions of host memory");
        let Range { address, length, iova } = range;
        require!(length != 0, EINVAL, "the length is 0");
        if paged && (address, length) == (0, u64::MAX) {
            return Ok(());
        }
        require!(
            length <= limits.max_mr_size,
            EINVAL,
            "{length} bytes exceed the device's max_mr_size, {}",
            limits.max_mr_size
        );
        require!(
            address.checked_add(length).and(iova.checked_add(length - 1)).is_some(),
            EINVAL,
            "the range wraps around"
        );
        require!(
            access.contains(Access::ZERO_BASED) || address % page_size() == iova % page_size(),
            EINVAL,
            "iova {iova:#x} and address {address:#x} must have the same offset in their pages"
        );
        Ok(())
    }

    fn grant_region(&mut self, id: ContextId, mr: MrId, key: Key, pd: PdId, range: Range, access: Access) {
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { range.iova };
        let entry = KeyEntry {
            key,
            kind: KeyKind::Region,
            pd,
            access,
            iova,
            length: range.length,
            address: range.address,
            share: ShareId::NONE,
        };
        self.unshare(mr);
        self.publish_key(id, mr, &entry);
        self.regions.insert(mr, entry);
    }

    pub fn reg_mr(
        &mut self,
        id: ContextId,
        pd: PdId,
        range: Range,
        access: Access,
        dm: Option<DmId>,
    ) -> Result<Keyed, VerbError> {
        let domain = self.registry.domain(id, pd)?;
        dm.map_or(Ok(()), |dm| self.registry.check(id, dm))?;
        self.check_region(id, range, access, dm.is_some())?;
        let locked = if dm.is_some() { 0 } else { locked_bytes(range, access) };
        let mr: MrId = self.create(id, &Vec::from_iter([pd.into()].into_iter().chain(dm.map(Handle::from))), locked)?;
        let key = self.new_key(id, mr.into())?;
        self.grant_region(id, mr, key, domain, range, access);
        self.context_mut(id).regions += 1;
        Ok(Keyed { handle: mr.into(), key })
    }

    pub fn rereg_mr(
        &mut self,
        id: ContextId,
        mr: MrId,
        pd: Option<PdId>,
        range: Option<Range>,
        access: Option<Access>,
    ) -> Result<Wait, VerbError> {
        self.registry.check(id, mr)?;
        self.registry.check_unused(mr)?;
        let old = self.regions[&mr];
        let pd = pd.unwrap_or(PdId::of(self.registry.parents(mr)[0]));
        let domain = self.registry.domain(id, pd)?;
        let pins_anew = range.is_some();
        let range = range.unwrap_or(Range { address: old.address, length: old.length, iova: old.iova });
        let access = access.unwrap_or(old.access);
        self.check_region(id, range, access, false)?;
        self.relock(mr, locked_bytes(range, access))?;
        self.registry.set_parents(mr, &[pd.into()]);
        if pins_anew {
            self.forget_pages(id, mr, old.address);
        }
        self.grant_region(id, mr, old.key, domain, range, access);
        Ok(self.users(id, Users::With(old.key)))
    }

    pub fn region(&self, mr: MrId) -> Option<&KeyEntry> {
        self.regions.get(&mr)
    }

    pub(super) fn dereg_mr(&mut self, id: ContextId, mr: MrId) -> Wait {
        let Some(region) = self.regions.remove(&mr) else { return Wait::default() };
        self.context_mut(id).regions -= 1;
        self.unshare(mr);
        self.forget_pages(id, mr, region.address);
        self.free_key(id, region.key)
    }
}
