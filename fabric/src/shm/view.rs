//! A peer's region that lies in a shared file, mapped into this process, so that a transfer needs no system call.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};

use super::{Mapping, Span, rescue};

/// Names one registration of pages of a file. 0 is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShareId(pub u32);

impl ShareId {
    pub const NONE: Self = Self(0);
    /// A key's entry has room for this many.
    pub const COUNT: u32 = 1 << 30;
}

/// Where a region is in its file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ShareSpec {
    pub id: ShareId,
    /// As its own process sees it.
    pub span: Span,
    pub offset: u64,
    pub writable: bool,
}

pub struct View {
    pub spec: ShareSpec,
    /// Where the region's first byte is here.
    address: u64,
    _mapping: Mapping,
}

fn is_locked(file: &File) -> bool {
    let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err() || lock.l_type != libc::F_UNLCK as _
}

impl View {
    /// Maps a region from the path descriptor of its file.
    pub fn open(path: BorrowedFd<'_>, spec: ShareSpec) -> Option<Self> {
        static HAS_MET_LOCK: AtomicBool = AtomicBool::new(false);
        if HAS_MET_LOCK.load(Relaxed) || !rescue::prepare() {
            return None;
        }
        let file =
            File::options().read(true).write(spec.writable).open(format!("/proc/self/fd/{}", path.as_raw_fd())).ok()?;
        // Closing any descriptor of a file drops the process's POSIX locks on it. So this one stays open, and is the last.
        if is_locked(&file) {
            HAS_MET_LOCK.store(true, Relaxed);
            std::mem::forget(file);
            return None;
        }
        // On hugetlbfs that is the size of its pages.
        let unit = file.metadata().ok()?.blksize().max(super::page_size());
        let within = spec.offset % unit;
        let length = within.checked_add(spec.span.length)?.checked_next_multiple_of(unit)?;
        let mapping = Mapping::of_any_file(file.as_fd(), spec.offset - within, length, spec.writable).ok()?;
        Some(Self { spec, address: mapping.address() + within, _mapping: mapping })
    }

    /// Copies between this process's `here` and the region's `there`, in order. False if that takes a system call after all.
    ///
    /// # Safety
    /// `here` is mapped, and unless this `writes` to the region, it is the caller's to overwrite.
    #[inline]
    pub(super) unsafe fn copy(&self, writes: bool, here: &[Span], there: &[Span]) -> bool {
        if writes && !self.spec.writable || !rescue::is_ready() {
            return false;
        }
        let mut done = 0;
        for span in there {
            if span.overlap(self.spec.span) != Some(*span) {
                return false;
            }
            let mut inside = self.address + (span.address - self.spec.span.address);
            for Span { address, length } in Span::window(here, done, span.length) {
                let (to, from) = if writes { (inside, address) } else { (address, inside) };
                // SAFETY: the caller's promise, and `span` lies in the mapping, which allows the access.
                if !unsafe { rescue::copy(to, from, length) } {
                    return false;
                }
                inside += length;
            }
            done += span.length;
        }
        true
    }
}
