//! Memory registration.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::{Context, loans, lock};
use crate::address::Key;
use crate::control::{self, Call, DmId, Doorbell, Id, Keyed, Kind, MrId, PdId, Range, Reply, Request};
use crate::engine::KeyFault;
use crate::pins::PageNews;
use crate::shm::{Canary, Denial, Memory, has_guarded_memory};
use crate::verbs::{Access, Sge};
use crate::{VerbError, expect_reply};

impl Context {
    /// Registers memory, of the process or of the device memory `dm`.
    ///
    /// # Safety
    /// Until it is deregistered, the device may read the range, and write it if `access` says so. Unless it is paged
    /// on demand, it stays mapped while a posted request names it.
    pub unsafe fn register(
        &self,
        pd: PdId,
        range: Range,
        access: Access,
        dm: Option<DmId>,
    ) -> Result<Keyed, VerbError> {
        self.follow_fork()?;
        expect_reply!(self.call(Call::RegMr { pd, range, access, dm })?, Reply::Keyed)
    }

    /// Lets peers map a region, which starts at `offset` of a file in memory. If that fails, they make system calls.
    pub fn share(&self, mr: Keyed, file: BorrowedFd<'_>, id: (u64, u64), offset: u64) {
        let request = Request::Share { mr: MrId::of(mr.handle), file: id, offset };
        let _ = control::call_with(self.connection(), &request, &[file]);
    }

    /// Changes a region.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn reregister(
        &self,
        mr: Keyed,
        pd: Option<PdId>,
        range: Option<Range>,
        access: Option<Access>,
    ) -> Result<(), VerbError> {
        self.call(Call::ReregMr { mr: MrId::of(mr.handle), pd, range, access })?;
        self.settle(mr.key);
        Ok(())
    }

    /// Deregisters a region. On return nothing writes to it any more.
    pub fn deregister(&self, mr: Keyed) -> Result<(), VerbError> {
        let result = self.destroy(Kind::Mr, mr.handle);
        self.settle(mr.key);
        if result.is_ok() {
            loans::end_with(Some(mr.key));
            let listed = lock(&self.receivers).remove(&mr.key).unwrap_or_default();
            listed.values().filter_map(Weak::upgrade).for_each(|receiver| receiver.forget_key(mr.key));
        }
        result.map(drop)
    }

    /// Tells the supervisor what is happening to a region's pinned pages.
    pub fn tell(&self, region: Key, news: PageNews) {
        let _ = self.ring(Doorbell::Pages(region, news));
    }

    /// Has a region's requests wait until [`PageNews::Settled`], and gives the ticket for [`Self::holds`].
    pub fn hold_requests(&self, region: Key) -> u64 {
        let ticket = self.moves.fetch_add(1, Relaxed) + 1;
        self.ring(Doorbell::Pages(region, PageNews::Leaving { ticket })).map_or(0, |()| ticket)
    }

    /// Whether the copies that were under way at [`Self::hold_requests`] have ended.
    pub fn holds(&self, ticket: u64) -> bool {
        self.side.header.has_held(ticket) || self.is_removed()
    }

    /// Reports the program's touch of `address`, if a request owns that byte.
    pub fn report_touch(&self, address: u64) {
        let _ = loans::describe_owner(address).map(|what| self.ring(Doorbell::Touched(what)));
    }

    /// Where a range of an on-demand region of `pd` is in this process, for prefetching it.
    pub fn paged_range(&self, pd: PdId, sge: &Sge, writable: bool) -> Result<u64, VerbError> {
        let (key, range) = (Key(sge.lkey), sge.span());
        let needed = Access::ON_DEMAND | if writable { Access::LOCAL_WRITE } else { Access::empty() };
        let opened = self.side.keys().find(key).and_then(|entry| entry.open(range, needed, pd, None));
        opened.map(|span| span.address).map_err(|denial| {
            let errno = match denial {
                Denial::Unknown | Denial::NotAnLkey => libc::ENOENT,
                Denial::Outside { .. } => libc::EFAULT,
                Denial::Lacks(access) if access.contains(Access::ON_DEMAND) && self.is_mlx5() => libc::ENOENT,
                Denial::Lacks(access) if access.contains(Access::ON_DEMAND) => libc::EINVAL,
                _ => libc::EPERM,
            };
            VerbError::new(errno, format!("lkey {}", KeyFault { key, range, denial }))
        })
    }

    /// Takes the regions that are still registered away from the device, before the program closes it.
    pub fn close(&self) {
        loans::end_with(None);
        let spec = lock(&self.own).1.spec();
        if spec.pid == std::process::id() {
            let _ = control::call(self.connection(), &Request::Close(spec));
        }
    }

    /// Scatters the small messages that wait in completions for a region's buffers, while those are the device's.
    fn settle(&self, key: Key) {
        let Some(listed) = lock(&self.receivers).get(&key).cloned() else { return };
        let cqs = listed.values().filter_map(Weak::upgrade).flat_map(|receiver| receiver.completion_queues());
        let cqs: FxHashMap<_, _> = cqs.map(|cq| (cq.handle, cq)).collect();
        let memory = self.own_memory();
        cqs.values().for_each(|cq| cq.settle(key, &memory));
    }

    /// Whether a receive that is posted, or lately was, starts with a buffer that overlaps this one.
    pub(super) fn receives_into(&self, buffer: Sge) -> bool {
        let listed = lock(&self.receivers).get(&Key(buffer.lkey)).cloned().unwrap_or_default();
        listed.values().filter_map(Weak::upgrade).any(|receiver| receiver.has_had(buffer.span()))
    }

    /// Whether registered memory is sure to be where it was registered, and open to this process's own loads and stores.
    #[inline]
    pub(super) fn has_plain_memory(&self) -> bool {
        !has_guarded_memory() && self.moves.load(Relaxed) == 0
    }

    pub(super) fn own_memory(&self) -> Arc<Memory> {
        Arc::clone(&lock(&self.own).1)
    }

    /// A daemon may open a device and then fork: the memory that its child registers is the child's.
    fn follow_fork(&self) -> Result<(), VerbError> {
        let mut own = lock(&self.own);
        if own.1.spec().pid != std::process::id() {
            let (canary, file) = Canary::plant()?;
            let memory = Memory::new(file, canary.spec());
            control::call_with(self.connection(), &Request::Adopt(memory.spec()), &[memory.file()])?;
            *own = (canary, Arc::new(memory));
        }
        Ok(())
    }
}
