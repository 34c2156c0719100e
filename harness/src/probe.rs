//! Asks the host's own libibverbs which devices it lists and can open.
//!
//! That runs the providers' code, which may print, crash or hang, so it happens in a process of its own.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use fabric::control::{self, Connection, FileKind, Reply, Request};
use fabric::topology::Node;
use fabric::{VerbError, expect_reply};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// How long a driver may take.
const PATIENCE_SECONDS: u32 = 30;

/// The offset of `dev_name` in the public `ibv_device`.
const DEV_NAME: usize = 2 * size_of::<usize>() + 72;

/// The index of `ops.post_send` among the words of the public `ibv_context`.
const POST_SEND_WORD: usize = 26;

/// The offset of `flags` in the public `ibv_port_attr`, and its `IBV_QPF_GRH_REQUIRED`.
const PORT_FLAGS: usize = 47;
const GRH_REQUIRED: u8 = 1;

/// A device that libibverbs lists.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// The errno with which its device node or `ibv_open_device` refused.
    pub open_error: Option<i32>,
    /// The file that serves the open device.
    pub provider: Option<PathBuf>,
    /// The ports that refuse an address without a GRH.
    pub grh_ports: Vec<u8>,
}

/// The node that this process is on, if it is in a fabric.
pub fn current_node() -> Result<Option<Node>, VerbError> {
    let directory = env::var_os(control::FABRIC_VARIABLE).filter(|directory| !directory.is_empty());
    let (Some(directory), Ok(name)) = (directory, env::var(control::NODE_VARIABLE)) else { return Ok(None) };
    let reply = Connection::open(directory.as_ref(), FileKind::Admin, &name)?.call(&Request::Node)?;
    expect_reply!(reply, Reply::Node).map(|node| Some(*node))
}

/// Runs `command`, which calls [`probe`] and prints its answer. A failure is in words.
pub fn ask(mut command: Command) -> Result<Vec<Listed>, String> {
    let mut answer = Vec::new();
    let mut run = || -> io::Result<_> {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        child.stdout.take().map(|mut output| output.read_to_end(&mut answer)).transpose()?;
        child.wait()
    };
    let status = run().map_err(|error| format!("it could not be tried: {error}"))?;
    // A provider may have printed before it.
    let last_line = answer.trim_ascii().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    serde_json::from_slice(last_line).unwrap_or_else(|_| {
        Err(match status.signal() {
            Some(libc::SIGALRM) => format!("opening the devices took more than {PATIENCE_SECONDS} s"),
            _ => format!("the process that listed and opened the devices ended with {status}"),
        })
    })
}

/// Loads libibverbs into this process, and tries every device. The answer is a line for [`ask`].
pub fn probe() -> String {
    nix::unistd::alarm::set(PATIENCE_SECONDS);
    // SAFETY: libibverbs is a library that any program may load.
    let answer = unsafe { list(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL)) };
    format!("\n{}", serde_json::json!(answer))
}

/// # Safety
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned() }
}

/// # Safety
/// `library` is the result of a `dlopen` of libibverbs.
unsafe fn list(library: *mut c_void) -> Result<Vec<Listed>, String> {
    type Pointer = *mut c_void;
    macro_rules! function {
        ($name:literal: $type:ty) => {{
            let address = if library.is_null() { library } else { libc::dlsym(library, $name.as_ptr()) };
            std::mem::transmute::<Pointer, Option<$type>>(address).ok_or_else(|| text(libc::dlerror()))?
        }};
    }
    // SAFETY: the signatures and offsets are libibverbs' public ones, and each object is used while it lives.
    unsafe {
        let devices = function!(c"ibv_get_device_list": extern "C" fn(*mut c_int) -> *const Pointer);
        let name = function!(c"ibv_get_device_name": extern "C" fn(Pointer) -> *const c_char);
        let open = function!(c"ibv_open_device": extern "C" fn(Pointer) -> Pointer);
        let query_port = function!(c"ibv_query_port": extern "C" fn(Pointer, u8, Pointer) -> c_int);
        let close = function!(c"ibv_close_device": extern "C" fn(Pointer) -> c_int);

        let mut count = 0;
        let devices = devices(&mut count);
        let try_device = |device: Pointer| {
            let name = text(name(device));
            // libibverbs would wait 5 s for udev, try another path, and report that one's errno.
            let node = format!("/dev/infiniband/{}", text(device.byte_add(DEV_NAME).cast()));
            if let Err(error) = File::options().read(true).write(true).open(node) {
                return Listed { open_error: error.raw_os_error(), name, ..Listed::default() };
            }
            let context = open(device);
            if context.is_null() {
                return Listed { open_error: Some(Errno::last_raw()), name, ..Listed::default() };
            }
            let flags = |port| {
                let mut attributes = [0_u64; 32];
                let known = query_port(context, port, attributes.as_mut_ptr().cast()) == 0;
                known.then(|| (port, attributes.as_ptr().cast::<u8>().add(PORT_FLAGS).read()))
            };
            let ports = (1..=u8::MAX).map_while(flags);
            let grh_ports = ports.filter(|(_, flags)| flags & GRH_REQUIRED != 0).map(|(port, _)| port).collect();
            let mut origin: libc::Dl_info = std::mem::zeroed();
            let is_known = libc::dladdr(context.cast::<Pointer>().add(POST_SEND_WORD).read(), &mut origin) != 0;
            let provider = is_known.then(|| text(origin.dli_fname).into());
            close(context);
            Listed { name, open_error: None, provider, grh_ports }
        };
        Ok((0..count as usize).map(|index| try_device(devices.add(index).read())).collect())
    }
}
