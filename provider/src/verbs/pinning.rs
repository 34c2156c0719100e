//! The checks that pinning a range would make. Nothing is pinned, and `/proc/self/mem` ignores page protection.

use std::io::{BufRead, BufReader};

use fabric::{VerbError, require, verb_error};

const PAGE: u64 = 4096;
/// Up to this size, faulting the pages in is quicker than reading the process's map. Larger ranges stay uncommitted.
const POPULATE_UP_TO: u64 = 256 << 10;

/// Faults a range in, as the kernel does when it pins. False if it can't, or is older than Linux 5.14.
pub fn populate(address: u64, length: u64, writable: bool) -> bool {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    let (start, length) = (address - address % PAGE, length + address % PAGE);
    // SAFETY: the advice changes no content. The raw call passes the hooks that UCX and libfabric put on libc's.
    unsafe { libc::syscall(libc::SYS_madvise, start, length, i64::from(advice)) == 0 }
}

/// A line of `/proc/self/maps`: its range, and its permissions.
fn parse(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut fields = line.split(|byte| *byte == b' ');
    let (start, end) = std::str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    Some((u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?, fields.next()?))
}

/// Checks that a range is mapped, and writable if need be.
pub fn check(address: u64, length: u64, writable: bool) -> Result<(), VerbError> {
    // The kernel refuses an empty or wrapping range.
    let Some(end) = address.checked_add(length).filter(|_| length != 0) else { return Ok(()) };
    if length <= POPULATE_UP_TO && populate(address, length, writable) {
        return Ok(());
    }
    let maps =
        std::fs::File::open("/proc/self/maps").map_err(|error| VerbError::system("reading /proc/self/maps", error))?;
    let mut next = address;
    for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
        let Some((start, stop, permissions)) = parse(&line).filter(|(_, stop, _)| *stop > next) else { continue };
        if start > next {
            break;
        }
        require!(permissions.contains(&b'r'), EFAULT, "the page at {next:#x} is not readable");
        require!(
            !writable || permissions.contains(&b'w'),
            EFAULT,
            "the page at {next:#x} is read-only, and the access flags allow writing"
        );
        next = stop;
        if next >= end {
            return Ok(());
        }
    }
    Err(verb_error!(EFAULT, "{length} bytes at {address:#x} are not all mapped: {next:#x} is not"))
}
