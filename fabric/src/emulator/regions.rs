//! Memory regions.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::Emulator;
use super::grace::Users;
use crate::address::Key;
use crate::control::{Handle, Keyed, Kind, Range};
use crate::shm::{ContextId, KeyEntry, KeyKind};
use crate::verbs::Access;
use crate::{VerbError, require};

const PAGE: u64 = 4096;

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
        (range.address % PAGE).saturating_add(range.length).div_ceil(PAGE).saturating_mul(PAGE)
    }
}

impl Emulator {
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

    /// Invalidates a key and frees its slot. The current request's reply waits for the copies in flight.
    pub(super) fn free_key(&mut self, id: ContextId, key: Key) {
        let context = self.context_mut(id);
        context.side.keys().revoke(key);
        context.keys.owners.remove(&context.side.keys().number(key));
        context.keys.free.push_back(key);
        self.after(self.users(id, Users::With(key)), |_| {});
    }

    fn check_region(&self, id: ContextId, range: Range, access: Access, on_device: bool) -> Result<(), VerbError> {
        let limits = &self.device(id).limits;
        let unknown = access - Access::all();
        require!(unknown.is_empty(), EINVAL, "the access flags have the unknown bits {:#x}", unknown.bits());
        require!(
            access.contains(Access::LOCAL_WRITE) || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            EINVAL,
            "REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE too"
        );
        let paged = access.contains(Access::ON_DEMAND);
        require!(!paged || limits.on_demand_paging && !on_device, EOPNOTSUPP, "there is no on-demand paging here");
        if on_device {
            require!(access.contains(Access::ZERO_BASED), EINVAL, "a region of device memory must be ZERO_BASED");
            return Ok(());
        }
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
            access.contains(Access::ZERO_BASED) || address % PAGE == iova % PAGE,
            EINVAL,
            "iova {iova:#x} and address {address:#x} must have the same offset in their pages"
        );
        Ok(())
    }

    fn grant_region(&mut self, id: ContextId, mr: Handle, key: Key, pd: u32, range: Range, access: Access) {
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { range.iova };
        let entry =
            KeyEntry { key, kind: KeyKind::Region, pd, access, iova, length: range.length, address: range.address };
        self.contexts[&id].side.keys().grant(&entry);
        self.regions.insert(mr, entry);
    }

    pub(super) fn reg_mr(
        &mut self,
        id: ContextId,
        pd: Handle,
        range: Range,
        access: Access,
        dm: Option<Handle>,
    ) -> Result<Keyed, VerbError> {
        let domain = self.objects.domain(id, pd)?;
        dm.map_or(Ok(()), |dm| self.objects.check(id, Kind::Dm, dm))?;
        self.check_region(id, range, access, dm.is_some())?;
        let locked = if dm.is_some() { 0 } else { locked_bytes(range, access) };
        let handle = self.create_object(id, Kind::Mr, &Vec::from_iter([pd].into_iter().chain(dm)), locked)?;
        let key = self.new_key(id, handle)?;
        self.grant_region(id, handle, key, domain, range, access);
        Ok(Keyed { handle, key })
    }

    pub(super) fn rereg_mr(
        &mut self,
        id: ContextId,
        mr: Handle,
        pd: Option<Handle>,
        range: Option<Range>,
        access: Option<Access>,
    ) -> Result<(), VerbError> {
        self.objects.check(id, Kind::Mr, mr)?;
        self.objects.check_unused(mr)?;
        let old = self.regions[&mr];
        let pd = pd.unwrap_or(self.objects.parents(mr)[0]);
        let domain = self.objects.domain(id, pd)?;
        let range = range.unwrap_or(Range { address: old.address, length: old.length, iova: old.iova });
        let access = access.unwrap_or(old.access);
        self.check_region(id, range, access, false)?;
        self.relock(mr, locked_bytes(range, access))?;
        self.objects.set_parents(mr, &[pd]);
        self.grant_region(id, mr, old.key, domain, range, access);
        self.after(self.users(id, Users::With(old.key)), |_| {});
        Ok(())
    }

    pub(super) fn dereg_mr(&mut self, id: ContextId, mr: Handle) {
        if let Some(region) = self.regions.remove(&mr) {
            self.free_key(id, region.key);
        }
    }
}
