//! A fabric's private directory: making it, removing it, and clearing those of fabrics that were killed.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::errno::Errno;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access, geteuid};

use super::error::{Context, Result};

/// Hidden, so that `rm -rf /dev/shm/*` spares it and test collectors don't follow the link cycles of its sysfs.
const PREFIX: &str = ".fakeverbs-fabric-";
/// The size from which a file system in memory is used. Docker's `/dev/shm` has 64 MB, which MPI needs.
const ROOMY: u128 = 512 << 20;

/// The directory of a live fabric. Dropping it removes it.
pub(super) struct Directory {
    path: PathBuf,
    /// Marks the fabric as alive, for as long as any process has a copy.
    _lock: File,
}

impl Directory {
    /// In TMPDIR if that is set.
    pub fn create() -> Result<Self> {
        let chosen = env::var_os("TMPDIR").filter(|path| !path.is_empty());
        Self::create_in(&chosen.map_or_else(default_parent, PathBuf::from))
    }

    /// A directory whose path [`is_plain`].
    pub fn create_plain() -> Result<Self> {
        Self::create_in(&default_parent())
    }

    fn create_in(parent: &Path) -> Result<Self> {
        let purpose = format!("make the fabric's directory in {}", parent.display());
        let parent = parent.canonicalize().trying_to(&purpose)?;
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            clear_if_abandoned(&entry.path());
        }
        loop {
            let mut builder = tempfile::Builder::new();
            builder.prefix(PREFIX).permissions(Permissions::from_mode(0o700));
            let path = builder.tempdir_in(&parent).trying_to(&purpose)?.keep();
            // Until it is locked, another fabric that starts may take it for abandoned.
            match lock(&path) {
                Ok(lock) if path.exists() => return Ok(Self { path, _lock: lock }),
                Ok(_) => {}
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::WouldBlock) => {}
                Err(error) => {
                    let _ = fs::remove_dir(&path);
                    return Err(error).trying_to(&purpose);
                }
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = remove(&self.path);
    }
}

/// Removes `path` if it is the directory of one of this user's fabrics and that fabric is dead.
pub(super) fn clear_if_abandoned(path: &Path) -> bool {
    let ours = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
        && path.symlink_metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw());
    ours && lock(path).is_ok_and(|_held| remove(path).is_ok())
}

/// Removes a fabric's directory, whose lock the caller holds.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    // Under its own name, the library shows a process of that fabric the nodes' trees merged with the host's.
    let mut doomed = path.as_os_str().to_owned();
    doomed.push("-ended");
    fs::rename(path, &doomed)?;
    fs::remove_dir_all(doomed)
}

/// Whether a path means itself to a shell and to `mpirun`, which splits its launcher's at spaces and colons.
pub(super) fn is_plain(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte))
}

/// Memory is preferred, where a node's sysfs takes a fraction of the time.
fn default_parent() -> PathBuf {
    // `su` and containers hand down a runtime directory that is another user's, or absent.
    let usable = |path: &PathBuf| {
        let size = statvfs(path).map_or(0, |space| u128::from(space.blocks()) * u128::from(space.fragment_size()));
        let open = access(path, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
        path.is_absolute() && is_plain(path) && open && size >= ROOMY
    };
    let in_memory = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    in_memory.into_iter().chain(["/dev/shm".into()]).find(usable).unwrap_or_else(|| "/tmp".into())
}

fn lock(path: &Path) -> io::Result<File> {
    let directory = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    // SAFETY: the descriptor is open, and the call takes no pointer.
    Errno::result(unsafe { libc::flock(directory.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) })?;
    Ok(directory)
}
