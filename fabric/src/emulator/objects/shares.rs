//! The regions that lie in shared files, and the descriptors by which peers map them.

use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;

use super::Objects;
use crate::address::Key;
use crate::emulator::environment::Descriptors;
use crate::ids::{ContextId, Id, MrId, MwId};
use crate::shm::{ShareId, ShareSpec, Span};
use crate::{VerbError, require, verb_error};

/// Regions in further files are reached by system calls, so that the supervisor keeps its descriptors for devices.
const MOST_FILES: usize = 128;

/// A device and an inode.
type FileName = (u64, u64);

#[derive(Default)]
pub struct Shares {
    last_id: u32,
    regions: FxHashMap<MrId, (ShareSpec, Rc<OwnedFd>)>,
    files: FxHashMap<(ContextId, FileName), Weak<OwnedFd>>,
}

impl Objects {
    /// Notes that a region starts at `offset` of a file.
    pub fn share(&mut self, id: ContextId, mr: MrId, file: (FileName, OwnedFd), offset: u64) -> Result<(), VerbError> {
        self.registry.check(id, mr)?;
        let (Shares { last_id, regions, files }, (name, descriptor)) = (&mut self.shares, file);
        files.retain(|_, file| file.strong_count() != 0);
        let known = files.get(&(id, name)).and_then(Weak::upgrade);
        require!(known.is_some() || files.len() < MOST_FILES, EMFILE, "{MOST_FILES} files are shared already");
        require!(*last_id < ShareId::COUNT - 1, ENOSPC, "{last_id} regions have been shared");
        let file = known.unwrap_or_else(|| Rc::new(descriptor));
        files.insert((id, name), Rc::downgrade(&file));
        *last_id += 1;
        let region = self.regions.get_mut(&mr).expect("the handle was checked");
        region.share = ShareId(*last_id);
        let span = Span { address: region.address, length: region.length };
        regions.insert(mr, (ShareSpec { id: region.share, span, offset, writable: region.access.writes() }, file));
        self.publish_region(id, mr);
        Ok(())
    }

    /// The region is gone, or its pages are no longer those that were shared. The caller publishes its keys.
    pub(super) fn unshare(&mut self, mr: MrId) {
        if self.shares.regions.remove(&mr).is_none() {
            return;
        }
        self.regions.entry(mr).and_modify(|region| region.share = ShareId::NONE);
        for (_, mw) in self.registry.children(mr) {
            let bound = self.windows.get_mut(&MwId::of(mw)).and_then(|window| window.bound.as_mut());
            bound.into_iter().for_each(|entry| entry.share = ShareId::NONE);
        }
    }

    /// Gives a visitor the file behind one of a context's keys.
    pub fn lend_share(
        &self,
        visitor: ContextId,
        peer: ContextId,
        key: Key,
        to: &mut Descriptors,
    ) -> Result<ShareSpec, VerbError> {
        let is_visitor = self.contexts.get(&peer).is_some_and(|host| host.visitors.contains(&visitor));
        require!(is_visitor, EPERM, "no route leads to context {}", peer.0);
        let share = self.region_behind(peer, key).and_then(|mr| self.shares.regions.get(&mr));
        let (spec, file) = share.ok_or_else(|| verb_error!(ENOENT, "{key} is not in a shared file"))?;
        to.share(file).map(|()| *spec)
    }
}
