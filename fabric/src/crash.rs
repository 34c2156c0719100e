//! Tells a sweep of a crash in any process that uses the fabric, even one whose exit status nobody looks at.
//!
//! A fabric that wants to know has a file for that, to which a handler of the fatal signals appends a line.

use std::ffi::{CString, c_int};
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::OnceLock;

use nix::sys::signal::Signal;

use crate::site;

/// The file's name, in the fabric's directory.
pub const FILE_NAME: &str = "crashes";

/// The signals that a program's own mistake raises.
pub const SIGNALS: [Signal; 5] = [Signal::SIGSEGV, Signal::SIGABRT, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL];

static FILE: OnceLock<CString> = OnceLock::new();

/// Starts to report crashes, if the fabric in `directory` wants that. A signal that the program handles stays its own.
pub fn report_to(directory: &Path) {
    let path = directory.join(FILE_NAME);
    let Some(path) = path.exists().then(|| CString::new(path.into_os_string().into_vec()).ok()).flatten() else {
        return;
    };
    let _ = FILE.set(path);
    site::set_wanted(true);
    for signal in SIGNALS {
        // SAFETY: zeroes are a valid action, and the handler neither allocates nor takes a lock but the loader's.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            if libc::sigaction(signal as c_int, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_DFL
            {
                action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
                action.sa_flags = libc::SA_RESETHAND;
                libc::sigaction(signal as c_int, &action, std::ptr::null_mut());
            }
        }
    }
}

/// Text on the stack, since the heap may be what is broken.
struct Line {
    bytes: [u8; 3000],
    length: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.length..self.length + text.len()).ok_or(fmt::Error)?;
        room.copy_from_slice(text.as_bytes());
        self.length += text.len();
        Ok(())
    }
}

extern "C" fn on_signal(number: c_int) {
    let mut line = Line { bytes: [0; 3000], length: 0 };
    let name = Signal::try_from(number).map_or("a signal", Signal::as_str);
    let written = write!(line, "{name} ").and_then(|()| site::write_here(&mut line)).and_then(|()| writeln!(line));
    // SAFETY: the path and the line are alive. Bare calls pass the library's own hooks by. The signal has its default
    // action again, and so ends the process once this handler returns.
    unsafe {
        if let (Some(path), Ok(())) = (FILE.get(), written) {
            let file = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_WRONLY | libc::O_APPEND);
            libc::syscall(libc::SYS_write, file, line.bytes.as_ptr(), line.length);
        }
        libc::raise(number);
    }
}
