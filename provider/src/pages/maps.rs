//! The process's mappings, as `/proc/self/maps` lists them.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;

use fabric::shm::Span;

/// One line of the list.
#[derive(Clone, Copy)]
pub struct Area {
    pub span: Span,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    /// Where it starts in its file.
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    pub is_system_v: bool,
}

impl Area {
    /// Whether its file is on a block device.
    pub fn is_on_disk(&self) -> bool {
        libc::major(self.device) != 0
    }
}

fn parse(line: &[u8]) -> Option<Area> {
    let line = String::from_utf8_lossy(line);
    let mut fields = line.split_ascii_whitespace();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.next()?.split_once('-')?;
    let (permissions, offset) = (fields.next()?, hex(fields.next()?)?);
    let (major, minor) = fields.next()?.split_once(':')?;
    Some(Area {
        span: Span::between(hex(start)?, hex(end)?),
        readable: permissions.contains('r'),
        writable: permissions.contains('w'),
        shared: permissions.contains('s'),
        offset,
        device: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
        inode: fields.next()?.parse().ok()?,
        is_system_v: fields.next().is_some_and(|path| path.starts_with("/SYSV")),
    })
}

/// Linux's `procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    permissions: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    major: u32,
    minor: u32,
    name_and_build_id: [u64; 3],
}

/// The private mapping that holds all of `range`, if there is one. Linux 6.11 finds that without listing the others.
fn private_around(list: &File, range: Span) -> Option<Area> {
    const PROCMAP_QUERY: u64 = 0xc068_6611;
    let mut query = Query { size: size_of::<Query>() as u64, address: range.address, ..Query::default() };
    // SAFETY: the call fills in the structure, which names no buffer.
    let is_found =
        unsafe { libc::syscall(libc::SYS_ioctl, i64::from(list.as_raw_fd()), PROCMAP_QUERY, &raw mut query) } == 0;
    let [readable, writable, _, shared] = [1, 2, 4, 8].map(|bit| query.permissions & bit != 0);
    let Query { start, end, offset, inode, major, minor, .. } = query;
    let (span, device) = (Span::between(start, end), libc::makedev(major, minor));
    (is_found && !shared && range.end() <= end).then_some(Area {
        span,
        readable,
        writable,
        shared,
        offset,
        device,
        inode,
        is_system_v: false,
    })
}

/// The mappings that overlap `range`, in the order of their addresses, and uncut.
pub fn overlapping(range: Span) -> std::io::Result<impl Iterator<Item = Area>> {
    // The process's own list is empty once its main thread has ended.
    let list = File::open("/proc/thread-self/maps").or_else(|_| File::open("/proc/self/maps"))?;
    let only = private_around(&list, range);
    let lines = only.is_none().then(|| BufReader::new(list).split(b'\n')).into_iter().flatten();
    let areas = only.into_iter().chain(lines.map_while(Result::ok).filter_map(|line| parse(&line)));
    Ok(areas
        .skip_while(move |area| area.span.end() <= range.address)
        .take_while(move |area| area.span.address < range.end()))
}
