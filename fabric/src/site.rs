//! Where in the program a call was made.
//!
//! The library only walks the stack. A [`CallSite`] prints as a marker that names each frame by its file and offset,
//! so it can stand anywhere in the text of a finding. The harness later [`expand`]s markers to functions and lines,
//! outside the program and even after its death.

use std::ffi::{CStr, c_int, c_void};
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// ASCII's start of text, unit separator and end of text.
const OPEN: char = '\u{2}';
const BETWEEN: char = '\u{1f}';
const CLOSE: char = '\u{3}';

/// Enough to get from a verb through UCX or libfabric and MPI to the program.
const MAX_FRAMES: usize = 20;
/// With its site, a request still fits in one message.
const MAX_PATH_BYTES: usize = 2000;
/// The starts of the names of the files whose frames are not the program's.
const PLUMBING: [&str; 7] =
    ["libfakeverbs", "libibverbs", "librdmacm", "libc.so", "libc-2.", "libpthread", "libasan.so"];

static WANTED: AtomicBool = AtomicBool::new(false);

/// Says whether the fabric wants the site of each call. Walking the stack takes some microseconds.
pub fn set_wanted(wanted: bool) {
    WANTED.store(wanted, Relaxed);
}

/// What [`set_wanted`] said.
pub fn is_wanted() -> bool {
    WANTED.load(Relaxed)
}

/// A stack of the program, innermost frame first. The default is an unknown place.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallSite(String);

/// One frame of a [`CallSite`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The executable or library.
    pub file: &'a str,
    /// An address inside the call instruction, as the file's symbols count.
    pub address: u64,
}

impl CallSite {
    /// The caller's stack.
    pub fn here() -> Self {
        Stack::walk().site()
    }

    /// The caller's stack if the fabric wants it.
    pub fn if_wanted() -> Self {
        if is_wanted() { Self::here() } else { Self::default() }
    }

    pub fn is_unknown(&self) -> bool {
        self.0.is_empty()
    }

    /// The site after some words, as in `; posted in main (a.c:7)`, or nothing if it is unknown.
    pub fn after(&self, words: &str) -> String {
        if self.is_unknown() { String::new() } else { format!("{words} {self}") }
    }
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{OPEN}{}{CLOSE}", self.0)
    }
}

/// Writes what `CallSite::here()` would print. It allocates nothing, so a signal handler can call it.
pub fn write_here(out: &mut dyn Write) -> fmt::Result {
    out.write_char(OPEN)?;
    write_frames(&Stack::walk(), out)?;
    out.write_char(CLOSE)
}

/// Replaces each marker in `text` with what `describe` makes of its frames.
pub fn expand(text: &str, mut describe: impl FnMut(&[Frame<'_>]) -> String) -> String {
    let mut pieces = text.split(OPEN);
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (marker, rest) = piece.split_once(CLOSE).unwrap_or(("", piece));
        let mut file = "";
        let frames = marker.split(BETWEEN).filter_map(|frame| {
            let (named, address) = frame.rsplit_once('+')?;
            file = if named.is_empty() { file } else { named };
            Some(Frame { file, address: u64::from_str_radix(address, 16).ok()? })
        });
        expanded += &describe(&frames.collect::<Vec<_>>());
        expanded += rest;
    }
    expanded
}

/// The addresses of a stack. There is room for the frames that will be left out.
#[repr(C)]
pub struct Stack {
    addresses: [usize; 64],
    depth: usize,
}

unsafe extern "C" {
    fn _Unwind_Backtrace(each: extern "C" fn(*mut c_void, &mut Stack) -> c_int, stack: &mut Stack) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, was_interrupted: &mut c_int) -> usize;
}

impl Stack {
    /// Names the frames, which takes longer than finding them. One in a library that is gone by now is left out.
    pub fn site(&self) -> CallSite {
        let mut frames = String::new();
        let _ = write_frames(self, &mut frames);
        CallSite(frames)
    }

    /// The caller's.
    pub fn walk() -> Self {
        extern "C" fn each(frame: *mut c_void, stack: &mut Stack) -> c_int {
            const GO_ON: c_int = 0;
            const STOP: c_int = 5;
            let Some(place) = stack.addresses.get_mut(stack.depth) else { return STOP };
            let mut was_interrupted = 0;
            // SAFETY: the unwinder has just passed this frame.
            let address = unsafe { _Unwind_GetIPInfo(frame, &mut was_interrupted) };
            // A return address may belong to the line after the call.
            *place = address.saturating_sub(usize::from(was_interrupted == 0));
            stack.depth += 1;
            GO_ON
        }
        let mut stack = Self { addresses: [0; 64], depth: 0 };
        // SAFETY: the unwinder only hands the stack to `each`.
        unsafe { _Unwind_Backtrace(each, &mut stack) };
        stack
    }
}

/// A loaded file, by the loader's name for it, and how far from its own addresses it was loaded.
#[derive(Clone, Copy, PartialEq)]
struct Module<'a> {
    name: &'a [u8],
    bias: usize,
}

impl<'a> Module<'a> {
    /// The file that holds a frame.
    fn of(address: &'a usize) -> Option<Self> {
        unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid entry, with its headers and name, and the pointer that it was given.
            unsafe {
                let (info, (address, found)) = (&*info, &mut *search.cast::<(u64, Option<Module<'_>>)>());
                let inner = address.wrapping_sub(info.dlpi_addr);
                let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
                if segments.any(|segment| inner.wrapping_sub(segment.p_vaddr) < segment.p_memsz) {
                    *found =
                        Some(Module { name: CStr::from_ptr(info.dlpi_name).to_bytes(), bias: info.dlpi_addr as usize });
                }
                found.is_some().into()
            }
        }
        let mut search: (u64, Option<Self>) = (*address as u64, None);
        // SAFETY: `each` reads the pointer as the type that it has.
        unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut search).cast()) };
        search.1
    }

    fn is_plumbing(self) -> bool {
        let file = self.name.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        PLUMBING.iter().any(|start| file.starts_with(start.as_bytes()))
    }

    /// The path as another process can open it, in pieces. The loader has no name for the executable.
    fn path(self, buffer: &'a mut [u8]) -> [&'a [u8]; 3] {
        let (link, separator): (_, &[u8]) = match self.name {
            [b'/', ..] => return [b"", b"", self.name],
            [] => (c"/proc/self/exe", b""),
            _ => (c"/proc/self/cwd", b"/"),
        };
        let (start, room) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the buffer has that much room. The bare call passes the library's own hooks by.
        let length = unsafe { libc::syscall(libc::SYS_readlinkat, libc::AT_FDCWD, link.as_ptr(), start, room) };
        [&buffer[..length.max(0) as usize], separator, self.name]
    }
}

/// A frame in the same file as the one before it leaves the path out.
fn write_frames(stack: &Stack, out: &mut dyn Write) -> fmt::Result {
    let frames = stack.addresses[..stack.depth].iter().filter_map(|address| Some((Module::of(address)?, address)));
    let (mut last, mut path_bytes) = (None, 0);
    for (module, address) in frames.filter(|(module, _)| !module.is_plumbing()).take(MAX_FRAMES) {
        if last.replace(module) != Some(module) {
            let mut buffer = [0; MAX_PATH_BYTES];
            let pieces = module.path(&mut buffer);
            path_bytes += pieces.iter().map(|piece| piece.len()).sum::<usize>();
            if path_bytes > MAX_PATH_BYTES {
                break;
            }
            let letters = pieces.iter().flat_map(|piece| piece.utf8_chunks()).flat_map(|chunk| chunk.valid().chars());
            letters.filter(|letter| !letter.is_control()).try_for_each(|letter| out.write_char(letter))?;
        }
        write!(out, "+{:x}{BETWEEN}", address - module.bias)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_gives_back_its_frames_and_leaves_the_text_around_it() {
        let site = CallSite(format!("/a/c++ b+1f{BETWEEN}+20{BETWEEN}/lib.so+3{BETWEEN}"));
        let list = |frames: &[Frame<'_>]| frames.iter().map(|it| format!("[{} {}]", it.file, it.address)).collect();
        let text = expand(&format!("x {site} y {} z", CallSite::default()), list);
        assert_eq!(text, "x [/a/c++ b 31][/a/c++ b 32][/lib.so 3] y  z");
    }

    #[test]
    fn two_places_have_different_sites_in_the_executable() {
        let sites = [CallSite::here(), CallSite::here()];
        assert_ne!(sites[0], sites[1]);
        let file = expand(&sites[0].to_string(), |frames| frames[0].file.into());
        assert_eq!(std::path::Path::new(&file), std::env::current_exe().unwrap());
    }
}
