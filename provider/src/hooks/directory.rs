//! The calls that read a directory.

use std::ffi::{c_char, c_int, c_void};

use libc::{AT_FDCWD, DIR, dirent64};

use super::interpose;
use super::redirect::locating;
use crate::edge::serve;
use crate::ground::descriptor::DIRECTORIES;
use crate::ground::{bytes, fail, path, setting};
use crate::preload::listing::{Listing, attach, detach, merged_entries, with_listing};
use crate::preload::overlay::{self, Located, Owner};

const GLOB_ALTDIRFUNC: c_int = 1 << 9;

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
            overlay::directory(fd);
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
        detach(stream);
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
