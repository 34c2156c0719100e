//! Resolves paths as if the node's `sys` and `dev` trees were mounted over the host's.

use std::ffi::{c_char, c_int};

use super::entrance;
use crate::ground::descriptor::DIRECTORIES;
use crate::ground::path::{self, NODES, PathBuffer, components, read_link, starts_in_tree};

/// The directories that show the entries of both the node and the host. Any other belongs to one of the two.
const MERGED: [&[u8]; 11] = [
    b"/dev",
    b"/sys",
    b"/sys/bus",
    b"/sys/bus/pci",
    b"/sys/bus/pci/devices",
    b"/sys/bus/pci/drivers",
    b"/sys/class",
    b"/sys/class/misc",
    b"/sys/devices",
    b"/sys/devices/virtual",
    b"/sys/devices/virtual/misc",
];

const MAX_LINKS: u32 = 40;
/// Links in sysfs are far shorter.
const LINK_ROOM: usize = 256;

/// Whether the host's entry `name` of a merged directory belongs to its own RDMA stack, which a node must not see.
pub fn hides(name: &[u8]) -> bool {
    name.starts_with(b"infiniband") || name == b"rdma_cm"
}

/// The path that programs know for one that the kernel has reported. That may be in the tree of any node, because
/// `fakeverbs exec` keeps the working directory, and links in the path of the fabric's directory are resolved in it.
pub fn visible(real: &[u8]) -> &[u8] {
    let inside = |start: usize| {
        let (fabric, rest) = (&real[..start], real[start..].strip_prefix(NODES)?);
        let rest = &rest[rest.iter().position(|byte| *byte == b'/')?..];
        let ours = PathBuffer::in_fabric(b"").ok()?;
        (starts_in_tree(rest) && components(fabric).next_back() == components(ours.as_bytes()).next_back())
            .then_some(rest)
    };
    // A merged directory that the host has too is opened there, so the node's half was reached by its real name.
    let is_half = |rest: &&[u8]| {
        let mut on_host = PathBuffer::new();
        MERGED.contains(rest) && on_host.push(rest).is_ok() && on_host.exists()
    };
    (0..real.len()).find_map(inside).filter(|rest| !is_half(rest)).unwrap_or(real)
}

/// The name that programs know for the directory `at`. Whether it is the node's is noted for the next time.
pub fn directory(at: c_int) -> Option<PathBuffer> {
    let mut path = PathBuffer::of_directory(at);
    if let Some(path) = &mut path {
        let hidden = path.as_bytes().len() - visible(path.as_bytes()).len();
        if hidden > 0 && entrance::is_through_node(at) {
            path.drop_front(hidden);
        }
    }
    DIRECTORIES.learn(at, path.as_ref().is_some_and(|path| starts_in_tree(path.as_bytes())));
    path
}

/// Whose file a path names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Host,
    Node,
    /// A merged directory.
    Both,
}

/// Where a path leads.
pub struct Located {
    /// The node's directory, then the path that programs know.
    path: PathBuffer,
    root_length: usize,
    /// The owner of the first name that is not a merged directory, and the length of the path up to that name.
    claim: Option<(Owner, usize)>,
    /// The target of an absolute link in the node's tree. Such a link stands in for a special file.
    special: [u8; 64],
    links_followed: u32,
}

/// Resolves `path`, relative to the directory `at`. `None` leaves it to the kernel as it is.
pub fn locate(at: c_int, path: &[u8], follow: bool) -> Result<Option<Located>, c_int> {
    let Ok(root) = PathBuffer::in_node(b"") else { return Ok(None) };
    let root_length = root.as_bytes().len();
    let mut located = Located { path: root, root_length, claim: None, special: [0; 64], links_followed: 0 };
    if !path.starts_with(b"/") {
        let Some(base) = directory(at) else { return Ok(None) };
        let base = base.as_bytes();
        let reaches_root = components(path).take_while(|name| *name == b"..").count() >= components(base).count();
        if starts_in_tree(base) {
            located.walk(base, true)?;
        } else if !(reaches_root && starts_in_tree(path)) {
            return Ok(None);
        }
    }
    let wants_directory = path.ends_with(b"/") || path.ends_with(b"/.");
    located.walk(path, follow || wants_directory)?;
    if located.visible().is_empty() || (wants_directory && located.owner() != Owner::Both) {
        located.path.push(b"/")?;
    }
    if wants_directory && located.owner() == Owner::Node && !located.path.exists() {
        return Err(libc::ENOTDIR);
    }
    Ok(Some(located))
}

impl Located {
    /// The absolute path that programs know. It has no links, except in a part that is the host's.
    pub fn visible(&self) -> &[u8] {
        &self.path.as_bytes()[self.root_length..]
    }

    pub fn owner(&self) -> Owner {
        match self.claim {
            Some((owner, _)) => owner,
            None if MERGED.contains(&self.visible()) => Owner::Both,
            None => Owner::Host,
        }
    }

    /// The path in the node's tree.
    pub fn on_node(&self) -> *const c_char {
        self.path.as_ptr()
    }

    /// The path on the host.
    pub fn on_host(&self) -> *const c_char {
        self.visible().as_ptr().cast()
    }

    /// The path to give to the kernel.
    pub fn real(&self) -> *const c_char {
        match self.owner() {
            _ if self.is_special() => self.special.as_ptr().cast(),
            Owner::Node => self.on_node(),
            // SAFETY: the path is a C string.
            Owner::Both if !unsafe { path::exists(self.on_host()) } => self.on_node(),
            Owner::Both | Owner::Host => self.on_host(),
        }
    }

    /// Whether the path names a special file, which is no link whatever the node's tree has in its place.
    pub fn is_special(&self) -> bool {
        self.special[0] != 0
    }

    /// Follows `path` from here.
    fn walk(&mut self, path: &[u8], follow: bool) -> Result<(), c_int> {
        let mut remaining = components(path).count();
        let mut ascents = components(path).filter(|name| *name == b"..").count();
        for name in components(path) {
            remaining -= 1;
            if self.is_special() {
                return Err(libc::ENOTDIR);
            }
            let in_sysfs = self.visible().starts_with(b"/sys");
            if name == b".." && (in_sysfs || self.claim.is_none_or(|(owner, _)| owner == Owner::Node)) {
                ascents -= 1;
                self.ascend();
            } else {
                // The kernel can follow the host's links, unless a `..` may lead back from them. It must follow
                // those outside sysfs, like /dev/stdin.
                let reads_host_links = in_sysfs && ascents > 0;
                self.descend(name, follow || remaining > 0, reads_host_links)?;
            }
        }
        Ok(())
    }

    fn ascend(&mut self) {
        let length = self.root_length + self.visible().iter().rposition(|byte| *byte == b'/').unwrap_or(0);
        self.path.truncate(length);
        self.claim = self.claim.filter(|(_, claimed)| *claimed <= length);
    }

    fn descend(&mut self, name: &[u8], follow: bool, reads_host_links: bool) -> Result<(), c_int> {
        let parent = self.owner();
        self.path.push(b"/")?;
        self.path.push(name)?;
        if self.claim.is_none() && self.owner() == Owner::Both {
            return Ok(());
        }
        let mut room = [0; LINK_ROOM];
        // SAFETY: both paths are C strings.
        let mut read = |path| unsafe { read_link(path, &mut room) }.map(<[u8]>::len);
        let mut link = if parent == Owner::Host { Err(libc::ENOENT) } else { read(self.on_node()) };
        let owner = match (parent, link) {
            (Owner::Host, _) => Owner::Host,
            (_, Ok(_) | Err(libc::EINVAL)) => Owner::Node,
            (Owner::Node, Err(errno)) => return Err(errno),
            (_, Err(_)) if hides(name) && super::is_active() => return Err(libc::ENOENT),
            (_, Err(_)) => Owner::Host,
        };
        self.claim = self.claim.or(Some((owner, self.path.as_bytes().len())));
        if owner == Owner::Host && reads_host_links {
            link = read(self.on_host());
        }
        match link.map(|length| &room[..length]) {
            Ok(target @ [b'/', ..]) if owner == Owner::Node => {
                self.special.get_mut(..=target.len()).ok_or(libc::ENAMETOOLONG)?[..target.len()]
                    .copy_from_slice(target);
                Ok(())
            }
            Ok(target) if follow && !target.starts_with(b"/") => {
                self.links_followed += 1;
                if self.links_followed > MAX_LINKS {
                    return Err(libc::ELOOP);
                }
                self.ascend();
                self.walk(target, true)
            }
            Err(errno) if owner == Owner::Host && reads_host_links && errno != libc::EINVAL => Err(errno),
            _ => Ok(()),
        }
    }
}
