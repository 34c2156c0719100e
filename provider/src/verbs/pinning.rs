//! The checks that pinning a range makes. `/proc/self/mem` would ignore the pages' protection.

use fabric::shm::Span;
use fabric::{VerbError, require, verb_error};

use crate::pages::maps::{self, Area};
use crate::pages::pages_of;

/// Up to this size, faulting the pages in is quicker than reading the process's map. Larger ranges stay uncommitted.
const POPULATE_UP_TO: u64 = 256 << 10;

/// Faults a range in, as the kernel does when it pins. False if it can't, or is older than Linux 5.14.
pub fn populate(address: u64, length: u64, writable: bool) -> bool {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    let pages = pages_of(Span { address, length });
    // SAFETY: the advice changes no content. The raw call passes the hooks that UCX and libfabric put on libc's.
    unsafe { libc::syscall(libc::SYS_madvise, pages.address, pages.length, i64::from(advice)) == 0 }
}

/// Checks that a range is mapped, and writable if need be.
pub fn check(address: u64, length: u64, writable: bool) -> Result<(), VerbError> {
    // The kernel refuses an empty or wrapping range.
    let Some(end) = address.checked_add(length).filter(|_| length != 0) else { return Ok(()) };
    if length <= POPULATE_UP_TO && populate(address, length, writable) {
        return Ok(());
    }
    let areas = maps::overlapping(Span { address, length });
    let mut next = address;
    for area in areas.map_err(|error| VerbError::system("reading /proc/self/maps", error))? {
        if area.span.address > next {
            break;
        }
        require!(area.readable, EFAULT, "the page at {next:#x} is not readable");
        require!(
            !writable || area.writable,
            EFAULT,
            "the page at {next:#x} is read-only, and the access flags allow writing"
        );
        next = area.span.end();
        if next >= end {
            return Ok(());
        }
    }
    Err(verb_error!(EFAULT, "{length} bytes at {address:#x} are not all mapped: {next:#x} is not"))
}

/// Since 6.5, Linux pins no page for writing that a file system must write back: it could not tell when that changes.
pub fn check_not_on_disk(areas: &[Area]) -> Result<(), VerbError> {
    areas.iter().filter(|area| area.shared && area.is_on_disk()).try_for_each(|area| {
        let start = area.span.address;
        Err(verb_error!(
            EFAULT,
            "the mapping at {start:#x} is a shared one of a file on disk, and the access flags allow writing"
        ))
    })
}
