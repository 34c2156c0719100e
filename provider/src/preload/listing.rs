//! Lists the directories that hold entries of both the node and the host.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use libc::{AT_FDCWD, DIR, dirent64};

use super::overlay::{self, Located, Owner};
use crate::hooks::descriptor::DIRECTORIES;
use crate::hooks::path::{self, locating};
use crate::hooks::{bytes, fail, interpose, serve, setting};

const GLOB_ALTDIRFUNC: c_int = 1 << 9;

/// What a directory stream shows in place of its own entries.
struct Listing {
    entries: Vec<dirent64>,
    position: usize,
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
fn merged_entries(directory: &Located) -> Option<Vec<dirent64>> {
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

fn with_listings<T>(action: impl FnOnce(&mut BTreeMap<usize, Listing>) -> T) -> T {
    action(&mut LISTINGS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Runs `action` on the stream's listing, if it has one.
///
/// # Safety
/// `stream` is null or open.
#[inline]
unsafe fn with_listing<T>(stream: *mut DIR, action: impl FnOnce(&mut Listing) -> T) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { may_be_merged(stream) }.then(|| with_listings(|all| all.get_mut(&stream.addr()).map(action)))?
}

impl Listing {
    fn advance(&mut self) -> *mut dirent64 {
        let entry = self.entries.get_mut(self.position).map_or(std::ptr::null_mut(), std::ptr::from_mut);
        self.position += usize::from(!entry.is_null());
        entry
    }
}

type Filter = Option<unsafe extern "C" fn(*const dirent64) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// `scandir` of one of the node's directories; glibc's own reads past the hooks.
///
/// # Safety
/// The arguments are those of a call to `scandir`.
unsafe fn scan(directory: &Located, list: *mut *mut *mut dirent64, filter: Filter, order: Order) -> c_int {
    let mut entries = match serve(|| Ok(merged_entries(directory).unwrap_or_default())) {
        Ok(entries) if !entries.is_empty() => entries,
        // Every directory has `.`.
        _ => return fail(libc::ENOTDIR),
    };
    // SAFETY: the caller's promise; each allocation has the size that is written to it.
    unsafe {
        entries.retain(|entry| filter.is_none_or(|filter| filter(entry) != 0));
        let array = libc::calloc(entries.len() + 1, size_of::<*mut dirent64>()).cast::<*mut dirent64>();
        if array.is_null() {
            return -1;
        }
        for (index, entry) in entries.iter().enumerate() {
            let copy = libc::malloc(size_of::<dirent64>()).cast::<dirent64>();
            if copy.is_null() {
                (0..index).for_each(|index| libc::free(array.add(index).read().cast()));
                libc::free(array.cast());
                return fail(libc::ENOMEM);
            }
            copy.write(*entry);
            array.add(index).write(copy);
        }
        if order.is_some() {
            libc::qsort(array.cast(), entries.len(), size_of::<*mut dirent64>(), order);
        }
        list.write(array);
    }
    entries.len() as c_int
}

/// `glob_t`, with the functions that the `libc` crate keeps private.
#[repr(C)]
struct Glob {
    count: usize,
    paths: *mut *mut c_char,
    offset: usize,
    flags: c_int,
    functions: [*const (); 5],
}

/// Whether a pattern may match paths of the node's; `/*/class` may.
fn may_match_node(pattern: &[u8]) -> bool {
    let starts_with_wildcard =
        path::components(pattern).next().is_some_and(|name| name.iter().any(|c| b"*?[{".contains(c)));
    path::may_concern_node(AT_FDCWD, pattern) || (pattern.starts_with(b"/") && starts_with_wildcard)
}

interpose! {
    fn fdopendir(fd: c_int) -> *mut DIR = |next| {
        if setting::preloading() && !DIRECTORIES.is_ordinary(fd) {
            path::directory(fd);
        }
        attach(next(fd))
    };
    fn readdir, readdir64(stream: *mut DIR) -> *mut dirent64 =
        |next| with_listing(stream, Listing::advance).unwrap_or_else(|| next(stream));
    fn readdir_r, readdir64_r(stream: *mut DIR, entry: *mut dirent64, result: *mut *mut dirent64) -> c_int = |next| {
        let Some(found) = with_listing(stream, Listing::advance) else { return next(stream, entry, result) };
        result.write(found.as_ref().map_or(found, |found| {
            entry.cast::<u8>().copy_from(std::ptr::from_ref(found).cast(), found.d_reclen.into());
            entry
        }));
        0
    };
    fn telldir(stream: *mut DIR) -> i64 =
        |next| with_listing(stream, |listing| listing.position as i64).unwrap_or_else(|| next(stream));
    fn seekdir(stream: *mut DIR, position: i64) -> () = |next| {
        with_listing(stream, |listing| listing.position = position as usize).unwrap_or_else(|| next(stream, position))
    };
    fn rewinddir(stream: *mut DIR) -> () = |next| next(attach(stream));
    fn closedir(stream: *mut DIR) -> c_int = |next| {
        if may_be_merged(stream) {
            with_listings(|listings| listings.remove(&stream.addr()));
        }
        next(stream)
    };
    fn scandir, scandir64(path: *const c_char, list: *mut *mut *mut dirent64, filter: Filter, order: Order) -> c_int =
        |next| locating(AT_FDCWD, path, true, |located| match located {
            Some(directory) if directory.owner() != Owner::Host => scan(directory, list, filter, order),
            _ => next(located.map_or(path, Located::real), list, filter, order),
        });
    fn glob, glob64(pattern: *const c_char, flags: c_int, on_error: *const (), found: *mut Glob) -> c_int = |next| {
        let is_ours = setting::preloading() && flags & GLOB_ALTDIRFUNC == 0 && may_match_node(bytes(pattern));
        if !is_ours || found.is_null() {
            return next(pattern, flags, on_error, found);
        }
        (*found).functions =
            [libc::closedir as _, libc::readdir64 as _, libc::opendir as _, libc::lstat64 as _, libc::stat64 as _];
        let result = next(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
        (*found).flags &= !GLOB_ALTDIRFUNC;
        result
    };
}
