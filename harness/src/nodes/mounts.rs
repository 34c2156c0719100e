//! The file system that a node sees in mount isolation.
//!
//! The node's rendered tree *is* its `/sys`, so whatever the supervisor changes shows at once. The host's entries are
//! mounted into it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use fabric::control::node_root;
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::error::{Context, Result};
use super::site::{HOSTS_NAME, Site};

/// The directories of `/sys` that hold both emulated entries and the host's, parents first.
const MERGED: [&str; 10] = [
    "",
    "class",
    "devices",
    "devices/virtual",
    "devices/virtual/misc",
    "class/misc",
    "bus",
    "bus/pci",
    "bus/pci/devices",
    "bus/pci/drivers",
];

/// Where a node keeps the host's `/dev`. Opening `ptmx` needs its `pts` beside it, on the same mount.
const HOST_DEV: &str = "/dev/.host";

/// Device nodes that programs inspect, or mount elsewhere, rather than only open. The others are links.
const BASIC_DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// Arranges the mounts of this thread's new namespace.
pub(super) fn arrange(site: &Site, node: &str) -> Result<()> {
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none).trying_to("make the node's mounts private")?;
    let root = node_root(site.directory(), node);
    arrange_sys(&root.join("sys")).trying_to("mount the node's /sys")?;
    let needed: Vec<_> = [site.directory(), site.library()].into_iter().chain(site.ssh()).collect();
    arrange_dev(&root.join("dev"), &needed).trying_to("mount the node's /dev")?;
    arrange_identity(&root, &site.directory().join(HOSTS_NAME)).trying_to("give the node its names")
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> io::Result<()> {
    let (target, flags) = (target.as_ref(), MsFlags::MS_BIND | MsFlags::MS_REC);
    mount(Some(source.as_ref()), target, None::<&str>, flags, None::<&str>)
        .map_err(|errno| io::Error::other(format!("mounting over {}: {}", target.display(), io::Error::from(errno))))
}

fn mount_tmpfs(target: &str, options: &str) -> io::Result<()> {
    Ok(mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::MS_NOSUID, Some(options))?)
}

/// Protects the files of one bind mount, and not those of the mounts below it.
fn make_read_only(target: &Path) -> io::Result<()> {
    // A user namespace may not drop the restrictions that the mount came with.
    let current = statvfs(target)?.flags();
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    flags.set(MsFlags::MS_NOSUID, current.contains(FsFlags::ST_NOSUID));
    flags.set(MsFlags::MS_NODEV, current.contains(FsFlags::ST_NODEV));
    flags.set(MsFlags::MS_NOEXEC, current.contains(FsFlags::ST_NOEXEC));
    Ok(mount(None::<&str>, target, None::<&str>, flags, None::<&str>)?)
}

/// Binds `source` at `target`, which doesn't exist yet.
fn graft(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() { fs::create_dir(target) } else { File::create(target).map(drop) }?;
    bind(source, target)
}

/// A path that keeps leading to a directory after a mount has covered it.
fn path_of(directory: &File) -> PathBuf {
    format!("/proc/thread-self/fd/{}/", directory.as_raw_fd()).into()
}

/// Whether an entry of the host would show the host's own RDMA devices or netdevs.
fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"infiniband") || name == "rdma_cm" || name == "net"
}

fn arrange_sys(rendered: &Path) -> io::Result<()> {
    let host = File::open("/sys")?;
    bind(rendered, "/sys")?;
    for directory in MERGED {
        fs::create_dir_all(Path::new("/sys").join(directory))?;
    }
    for directory in MERGED {
        let ours = Path::new("/sys").join(directory);
        for entry in fs::read_dir(path_of(&host).join(directory)).into_iter().flatten().flatten() {
            let target = ours.join(entry.file_name());
            if is_hidden(&entry.file_name()) || target.symlink_metadata().is_ok() {
                continue;
            }
            match fs::read_link(entry.path()) {
                // A link to a device on a PCI root that the node has replaced would dangle.
                Ok(link) if !ours.join(&link).exists() => {}
                Ok(link) => symlink(link, target)?,
                Err(_) => graft(&entry.path(), &target)?,
            }
        }
    }
    make_read_only("/sys".as_ref())
}

/// `needed` are paths that must stay reachable, even if they are in the host's `/dev/shm`.
fn arrange_dev(rendered: &Path, needed: &[&Path]) -> io::Result<()> {
    let (host, rendered) = (File::open("/dev")?, File::open(rendered)?);
    let host_dev = Path::new(HOST_DEV);
    // Built aside and then moved: a recursive bind of a covered `/dev` would include what covers it.
    let draft = "/dev/shm";
    let shared = File::open(draft)?;
    mount_tmpfs(draft, "mode=755")?;
    let at = |name: &OsStr| Path::new(draft).join(name);
    mount(None::<&str>, draft, None::<&str>, MsFlags::MS_UNBINDABLE, None::<&str>)?;
    graft(&path_of(&host), &at(host_dev.file_name().unwrap_or_default()))?;
    mount(None::<&str>, draft, None::<&str>, MsFlags::MS_PRIVATE, None::<&str>)?;
    for entry in fs::read_dir("/dev")? {
        let entry = entry?;
        let (name, kind) = (entry.file_name(), entry.file_type()?);
        if name == "shm" || name == "infiniband" || at(&name).symlink_metadata().is_ok() {
            continue;
        } else if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, at(&name))?;
        } else if kind.is_dir() || BASIC_DEVICES.iter().any(|basic| name == *basic) {
            graft(&entry.path(), &at(&name))?;
        } else {
            symlink(host_dev.join(&name), at(&name))?;
        }
    }
    let devices = path_of(&rendered).join("infiniband");
    if devices.exists() {
        let target = at("infiniband".as_ref());
        graft(&devices, &target)?;
        make_read_only(&target)?;
    }
    mount(Some(draft), "/dev", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    fs::create_dir("/dev/shm")?;
    mount_tmpfs("/dev/shm", "mode=1777")?;
    for top in needed.iter().filter_map(|path| path.strip_prefix("/dev/shm").ok()?.iter().next()) {
        let target = Path::new("/dev/shm").join(top);
        if !target.exists() {
            graft(&path_of(&shared).join(top), &target)?;
        }
    }
    Ok(())
}

fn arrange_identity(root: &Path, hosts: &Path) -> io::Result<()> {
    // UCX and NCCL take processes with one boot_id for neighbours, and go through shared memory.
    bind(root.join("boot_id"), "/proc/sys/kernel/random/boot_id")?;
    bind(hosts, "/etc/hosts")?;
    let cover = |source: &Path, target: &str| if Path::new(target).exists() { bind(source, target) } else { Ok(()) };
    cover(&root.join("hostname"), "/etc/hostname")?;
    // The host's resolvers and its ibacm answer through Unix sockets, and know nothing of the fabric.
    if let Ok(text) = fs::read_to_string("/etc/nsswitch.conf") {
        let lines = text.lines().filter(|line| !line.trim_start().starts_with("hosts:")).chain(["hosts: files\n"]);
        let copy = root.join("nsswitch.conf");
        fs::write(&copy, lines.collect::<Vec<_>>().join("\n"))?;
        bind(copy, "/etc/nsswitch.conf")?;
    }
    for socket in ["/var/run/nscd/socket", "/run/ibacm.sock", "/run/ibacm.port"] {
        cover("/dev/null".as_ref(), socket)?;
    }
    Ok(())
}
