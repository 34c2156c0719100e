//! A `/tmp` and a `/dev/shm` of its own for each script, because stock clients keep files there under fixed names.
//!
//! perftest has `/tmp/xrc_domain_server` and `_client`, `ibv_xsrq_pingpong` has `/tmp/xrc_domain` and libfabric has
//! `/tmp/verbs_xrcd`. Each is readable only by whoever ran the program first.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;
use nix::unistd::{chdir, mkdir};

/// The mounts to make between `fork` and `exec`, where nothing may be allocated.
pub(super) struct Scratch {
    /// The entries of the machine's `/tmp` that stay visible: each one's name, and its whole path.
    kept: Vec<(CString, CString)>,
    working_directory: CString,
}

impl Scratch {
    /// Of the machine's `/tmp`, only what leads to `working_directory` or to one of the `needed` directories stays.
    pub fn new<'a>(working_directory: &'a Path, needed: impl Iterator<Item = &'a Path>) -> Self {
        let c_string = |path: &Path| CString::new(path.as_os_str().as_bytes()).unwrap();
        let needed = needed.chain([working_directory]).filter(|path| path.is_dir());
        let names: BTreeSet<_> = needed.filter_map(|path| path.strip_prefix("/tmp").ok()?.iter().next()).collect();
        let kept = names.iter().map(|name| (c_string(name.as_ref()), c_string(&Path::new("/tmp").join(name))));
        Self { kept: kept.collect(), working_directory: c_string(working_directory) }
    }

    /// Makes the mounts, in a new mount namespace.
    pub fn mount(&self) -> nix::Result<()> {
        const NONE: Option<&CStr> = None;
        // The working directory stays in the machine's /tmp after that is covered, so relative names reach into it.
        chdir(c"/tmp")?;
        for place in [c"/tmp", c"/dev/shm"] {
            mount(Some(c"tmpfs"), place, Some(c"tmpfs"), MsFlags::empty(), NONE)?;
        }
        for (name, path) in &self.kept {
            mkdir(path.as_c_str(), Mode::S_IRWXU)?;
            mount(Some(name.as_c_str()), path.as_c_str(), NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
        }
        chdir(self.working_directory.as_c_str())
    }
}
