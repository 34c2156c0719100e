//! Lists the directories that hold entries of both the node and the host.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use libc::{AT_FDCWD, DIR, dirent64};

use super::overlay::{self, Located, Owner};
use crate::edge::serve;
use crate::forks;
use crate::ground::descriptor::DIRECTORIES;
use crate::ground::{bytes, setting};

/// What a directory stream shows in place of its own entries.
pub struct Listing {
    entries: Vec<dirent64>,
    pub position: usize,
}

/// By the address of the stream.
static LISTINGS: Mutex<BTreeMap<usize, Listing>> = Mutex::new(BTreeMap::new());

fn name(entry: &dirent64) -> &[u8] {
    // SAFETY: the kernel ends each name with a zero.
    unsafe { bytes(entry.d_name.as_ptr()) }
}

/// The entries of a directory as the kernel has it; none if it can't be read.
fn real_entries(path: *const c_char) -> Vec<dirent64> {
    let (mut entries, mut buffer) = (Vec::new(), vec![0u8; 8192]);
    // SAFETY: the path is a C string, the new descriptor is ours, and the kernel fills the buffer with whole records.
    unsafe {
        let fd = libc::syscall(libc::SYS_openat, AT_FDCWD, path, libc::O_DIRECTORY | libc::O_CLOEXEC);
        let Some(directory) = (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as c_int)) else { return entries };
        loop {
            let length = libc::syscall(libc::SYS_getdents64, directory.as_raw_fd(), buffer.as_mut_ptr(), buffer.len());
            let Ok(length @ 1..) = usize::try_from(length) else { return entries };
            let mut records = &buffer[..length];
            while !records.is_empty() {
                let size =
                    records.as_ptr().add(std::mem::offset_of!(dirent64, d_reclen)).cast::<u16>().read_unaligned();
                let mut entry: dirent64 = std::mem::zeroed();
                (&raw mut entry).cast::<u8>().copy_from(records.as_ptr(), size_of::<dirent64>().min(size.into()));
                entries.push(entry);
                records = &records[size.into()..];
            }
        }
    }
}

/// The entries of a directory that is not shown as the kernel has it.
pub fn merged_entries(directory: &Located) -> Option<Vec<dirent64>> {
    let mut entries = Vec::new();
    match directory.owner() {
        Owner::Host => return None,
        Owner::Node => entries.extend(real_entries(directory.on_node())),
        Owner::Both => {
            entries.extend(real_entries(directory.on_node()));
            let (own, mut hosts) = (entries.len(), real_entries(directory.on_host()));
            let is_own = |entry: &dirent64| entries.iter().any(|other| name(other) == name(entry));
            hosts.retain(|entry| own == 0 || !(overlay::hides(name(entry)) || is_own(entry)));
            entries.extend(hosts);
        }
    }
    for (entry, position) in entries.iter_mut().zip(1..) {
        entry.d_off = position;
        // A link that stands in for a special file is none.
        let path = [directory.visible(), b"/", name(entry)].concat();
        if entry.d_type == libc::DT_LNK
            && matches!(overlay::locate(AT_FDCWD, &path, false), Ok(Some(it)) if it.is_special())
        {
            entry.d_type = if path.starts_with(b"/dev/") { libc::DT_CHR } else { libc::DT_REG };
        }
    }
    Some(entries)
}

/// Whether a stream may have a listing. Any other is served without a lock.
///
/// # Safety
/// `stream` is null or open.
#[inline]
unsafe fn may_be_merged(stream: *mut DIR) -> bool {
    // SAFETY: the caller's promise.
    setting::preloading() && !stream.is_null() && DIRECTORIES.is_suspect(unsafe { libc::dirfd(stream) })
}

/// Gives a stream that has just been opened or rewound its listing, if it needs one.
///
/// # Safety
/// `stream` is null or open.
#[inline]
pub unsafe fn attach(stream: *mut DIR) -> *mut DIR {
    // SAFETY: the caller's promise.
    if let Some(fd) = unsafe { may_be_merged(stream).then(|| libc::dirfd(stream)) } {
        let _ = serve(|| {
            if let Some(entries) = overlay::locate(fd, b".", true).ok().flatten().as_ref().and_then(merged_entries) {
                with_listings(|listings| listings.insert(stream.addr(), Listing { entries, position: 0 }));
            }
            Ok(())
        });
    }
    stream
}

/// Drops the listing of a stream that is about to be closed.
///
/// # Safety
/// `stream` is null or open.
#[inline]
pub unsafe fn detach(stream: *mut DIR) {
    // SAFETY: the caller's promise.
    if unsafe { may_be_merged(stream) } {
        with_listings(|listings| listings.remove(&stream.addr()));
    }
}

fn with_listings<T>(action: impl FnOnce(&mut BTreeMap<usize, Listing>) -> T) -> T {
    let _forks = forks::Deferral::begin();
    action(&mut LISTINGS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Runs `action` on the stream's listing, if it has one.
///
/// # Safety
/// `stream` is null or open.
#[inline]
pub unsafe fn with_listing<T>(stream: *mut DIR, action: impl FnOnce(&mut Listing) -> T) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { may_be_merged(stream) }.then(|| with_listings(|all| all.get_mut(&stream.addr()).map(action)))?
}

impl Listing {
    /// The next entry, or null at the end.
    pub fn advance(&mut self) -> *mut dirent64 {
        let entry = self.entries.get_mut(self.position).map_or(std::ptr::null_mut(), std::ptr::from_mut);
        self.position += usize::from(!entry.is_null());
        entry
    }
}
