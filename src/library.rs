//! Puts the embedded `libfakeverbs.so` where the dynamic loader can take it and no other user can replace it.

use std::env;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{getegid, geteuid};

const LIBRARY: &[u8] = include_bytes!(env!("FAKEVERBS_LIBRARY_FILE"));
const BUILD: &str = env!("FAKEVERBS_LIBRARY_ID");
const FILE_NAME: &str = "libfakeverbs.so";

/// Where the Debian package puts the library.
const PACKAGED: &str = "/usr/lib/fakeverbs/libfakeverbs.so";
/// Names the one directory to unpack in.
const DIRECTORY_VARIABLE: &str = "FAKEVERBS_LIBRARY_DIR";

/// A running fabric loads its library into each new process, so a build goes only when this many were used after it
/// and it has been idle for [`IDLE_BEFORE_REMOVAL`].
const BUILDS_KEPT: usize = 8;
const IDLE_BEFORE_REMOVAL: Duration = Duration::from_secs(24 * 3600);
/// How stale a build's time of last use may get. Most calls then write nothing.
const USE_RESOLUTION: Duration = Duration::from_secs(3600);

/// The library's path, for `LD_PRELOAD`. It is unpacked on first use.
///
/// # Errors
///
/// If no directory can take it. The message gives the reason for each.
pub fn path() -> io::Result<PathBuf> {
    if let Some(base) = variable(DIRECTORY_VARIABLE) {
        return unpack_in_first(vec![Place { chosen_by_user: true, ..Place::shared(base) }]);
    }
    if is_complete(Path::new(PACKAGED)) && fs::read(PACKAGED).is_ok_and(|bytes| bytes == LIBRARY) {
        return Ok(PACKAGED.into());
    }
    let home = |base, below: &str| Place { base, below: below.into(), chosen_by_user: false };
    let places = [
        variable("XDG_CACHE_HOME").map(|base| home(base, "fakeverbs/lib")),
        variable("HOME").map(|base| home(base, ".cache/fakeverbs/lib")),
        variable("XDG_RUNTIME_DIR").map(Place::shared),
        variable("TMPDIR").map(Place::shared),
        Some(Place::shared("/tmp".into())),
        Some(Place::shared("/var/tmp".into())),
    ];
    unpack_in_first(places.into_iter().flatten().collect())
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn unpack_in_first(places: Vec<Place>) -> io::Result<PathBuf> {
    let mut reasons = String::new();
    for place in places {
        match place.private_directory().and_then(|directory| unpack(&directory)) {
            Ok(library) => return Ok(library),
            Err(error) => reasons += &format!("\n  {}: {error}", place.base.display()),
        }
    }
    Err(io::Error::other(format!(
        "cannot unpack {FILE_NAME}; set {DIRECTORY_VARIABLE} to a writable directory that programs can run from{reasons}"
    )))
}

/// A candidate for the directory of builds.
struct Place {
    /// A directory that must exist already.
    base: PathBuf,
    /// Our directory, relative to `base`.
    below: PathBuf,
    /// The user vouches for the directories above ours.
    chosen_by_user: bool,
}

impl Place {
    /// A place in a directory that other users may have theirs in too.
    fn shared(base: PathBuf) -> Self {
        Self { base, below: format!("libfakeverbs-{}", geteuid()).into(), chosen_by_user: false }
    }

    /// Makes our directory if need be, and checks that a library in it is loadable and stays ours.
    fn private_directory(&self) -> io::Result<PathBuf> {
        let base = fs::canonicalize(&self.base)?;
        // Before making anything: under `sudo`, HOME may be another user's.
        self.check_path(&base)?;
        let named = base.join(&self.below);
        DirBuilder::new().recursive(true).mode(mode()).create(&named)?;
        let metadata = fs::symlink_metadata(&named)?;
        if !metadata.is_dir() || metadata.uid() != geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("{} is not a directory that only you can write", named.display())));
        }
        let directory = fs::canonicalize(&named)?;
        self.check_path(&directory)?;
        Ok(directory)
    }

    fn check_path(&self, directory: &Path) -> io::Result<()> {
        if directory.as_os_str().as_bytes().iter().any(|byte| byte.is_ascii_whitespace() || b":$".contains(byte)) {
            return Err(io::Error::other("LD_PRELOAD cannot hold a path with a space, a colon or a dollar sign"));
        }
        if statvfs(directory)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(io::Error::other("it is mounted noexec"));
        }
        if self.chosen_by_user {
            return Ok(());
        }
        // In a user namespace the system's directories belong to the overflow uid rather than to 0.
        let system = fs::metadata("/")?.uid();
        for ancestor in directory.ancestors() {
            if others_can_replace_entries(&fs::metadata(ancestor)?, system) {
                return Err(io::Error::other(format!("another user controls {}", ancestor.display())));
            }
        }
        Ok(())
    }
}

/// Root's programs may become another user and then start further ones, which must be able to load the library.
fn mode() -> u32 {
    if geteuid().is_root() { 0o755 } else { 0o700 }
}

fn others_can_replace_entries(directory: &Metadata, system: u32) -> bool {
    let others_write = if directory.gid() == getegid().as_raw() { 0o002 } else { 0o022 };
    let open = directory.mode() & others_write != 0 && directory.mode() & libc::S_ISVTX == 0;
    open || ![0, system, geteuid().as_raw()].contains(&directory.uid())
}

fn is_complete(library: &Path) -> bool {
    fs::metadata(library).is_ok_and(|metadata| metadata.is_file() && metadata.len() == LIBRARY.len() as u64)
}

/// The time since a build was last used, which is kept as the modification time of its directory.
fn idle_time(build: &Path) -> Duration {
    let used = fs::metadata(build).and_then(|metadata| metadata.modified());
    used.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

fn unpack(directory: &Path) -> io::Result<PathBuf> {
    let build = directory.join(BUILD);
    let library = build.join(FILE_NAME);
    if is_complete(&library) {
        if idle_time(&build) > USE_RESOLUTION {
            // A home that has become read-only still serves the library.
            let _ = File::open(&build).and_then(|build| build.set_modified(SystemTime::now()));
        }
        return Ok(library);
    }
    DirBuilder::new().recursive(true).mode(mode()).create(&build)?;
    let mut file = tempfile::NamedTempFile::new_in(&build)?;
    file.write_all(LIBRARY)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(mode() & 0o644))?;
    file.as_file().sync_data()?;
    file.persist(&library)?;
    remove_old_builds(directory);
    Ok(library)
}

/// A build that cannot be removed costs only space, so errors are dropped.
fn remove_old_builds(directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut builds: Vec<_> = entries.map(|entry| (idle_time(&entry.path()), entry.path())).collect();
    builds.sort();
    for (_, build) in builds.iter().skip(BUILDS_KEPT).filter(|(idle, _)| *idle > IDLE_BEFORE_REMOVAL) {
        let _ = fs::remove_dir_all(build);
    }
}
