//! The process's mappings, as `/proc/self/maps` lists them.

use std::io::{BufRead, BufReader};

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
    /// Whether its file is on a block device.
    pub is_on_disk: bool,
    pub inode: u64,
    pub is_system_v: bool,
}

fn parse(line: &[u8]) -> Option<Area> {
    let line = String::from_utf8_lossy(line);
    let mut fields = line.split_ascii_whitespace();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.next()?.split_once('-')?;
    let (permissions, offset) = (fields.next()?, hex(fields.next()?)?);
    Some(Area {
        span: Span::between(hex(start)?, hex(end)?),
        readable: permissions.contains('r'),
        writable: permissions.contains('w'),
        shared: permissions.contains('s'),
        offset,
        is_on_disk: !fields.next()?.starts_with("00:"),
        inode: fields.next()?.parse().ok()?,
        is_system_v: fields.next().is_some_and(|path| path.starts_with("/SYSV")),
    })
}

/// The mappings that overlap `range`, in the order of their addresses, and uncut.
pub fn overlapping(range: Span) -> std::io::Result<impl Iterator<Item = Area>> {
    // The process's own list is empty once its main thread has ended.
    let file = std::fs::File::open("/proc/thread-self/maps").or_else(|_| std::fs::File::open("/proc/self/maps"))?;
    let areas = BufReader::new(file).split(b'\n').map_while(Result::ok).filter_map(|line| parse(&line));
    Ok(areas
        .skip_while(move |area| area.span.end() <= range.address)
        .take_while(move |area| area.span.address < range.end()))
}
