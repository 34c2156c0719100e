//! Finds the file behind a region in shared memory, so that peers can map it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use fabric::client::Context;
use fabric::control::Keyed;
use fabric::shm::Span;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::{Mode, fstat};
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};

use crate::pages::maps::Area;

/// A path descriptor, because closing one leaves the program's POSIX locks on the file alone.
fn open_if_same(path: &Path, area: &Area) -> Option<OwnedFd> {
    let file = open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    let status = fstat(&file).ok()?;
    let is_same =
        (status.st_dev, status.st_ino) == (area.device, area.inode) && status.st_mode & libc::S_IFMT == libc::S_IFREG;
    (is_same && [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&fstatfs(&file).ok()?.filesystem_type())).then_some(file)
}

/// A file with no name is found only while the program has a descriptor of it.
fn find(area: &Area) -> Option<OwnedFd> {
    let name =
        std::fs::read_link(format!("/proc/self/map_files/{:x}-{:x}", area.span.address, area.span.end())).ok()?;
    open_if_same(&name, area).or_else(|| {
        let is_anonymous = area.is_system_v || name == Path::new("/dev/zero (deleted)");
        let descriptors = (!is_anonymous).then(|| std::fs::read_dir("/proc/self/fd").ok())??;
        let is_named_so = |link: &PathBuf| std::fs::read_link(link).is_ok_and(|target| target == name);
        descriptors.flatten().map(|entry| entry.path()).filter(is_named_so).find_map(|link| open_if_same(&link, area))
    })
}

/// Offers a region to peers, if it lies in one shared mapping of a file in memory.
pub fn offer(client: &Context, mr: Keyed, span: Span, areas: &[Area]) {
    let [area] = areas else { return };
    if area.shared
        && !area.is_on_disk()
        && span.overlap(area.span) == Some(span)
        && let Some(file) = find(area)
    {
        client.share(mr, file.as_fd(), (area.device, area.inode), area.offset + (span.address - area.span.address));
    }
}
