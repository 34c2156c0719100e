//! The namespaces of mount isolation. A node gets its own when something first runs on it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use fabric::topology::{NodeId, Topology};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid, sethostname};

use super::error::{Context, Error, Result};
use super::network::Network;
use super::{Site, mounts, processes};

/// What makes a node look like a host, apart from its network.
struct Host {
    mount: File,
    uts: File,
    ipc: File,
}

/// The namespaces of every node that has been used.
pub(super) struct Namespaces<'a> {
    site: &'a Site,
    topology: &'a Topology,
    hosts: HashMap<NodeId, Host>,
    pub network: Network,
}

impl<'a> Namespaces<'a> {
    /// Follows [`leave_host`].
    pub fn new(site: &'a Site, topology: &'a Topology) -> Result<Self> {
        Ok(Self { site, topology, hosts: HashMap::new(), network: Network::new(topology)? })
    }

    /// Sets a node up, unless it is. Its trees must have been rendered.
    pub fn boot(&mut self, node: NodeId) -> Result<()> {
        self.network.plug_in(node)?;
        if !self.hosts.contains_key(&node) {
            let name = &self.topology.node(node).name;
            let host =
                inside_new(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC, || {
                    sethostname(name).trying_to(format_args!("name the host {name}"))?;
                    mounts::arrange(self.site, name)?;
                    Ok(Host { mount: own("mnt")?, uts: own("uts")?, ipc: own("ipc")? })
                })?;
            self.hosts.insert(node, host);
        }
        Ok(())
    }

    /// Moves this process, which must have one thread, onto a node that has booted.
    pub fn enter(&self, node: NodeId) -> Result<()> {
        let host = &self.hosts[&node];
        let all = [self.network.namespace(node), &host.uts, &host.ipc, &host.mount];
        all.into_iter().try_for_each(|namespace| setns(namespace, CloneFlags::empty())).trying_to("enter the node")
    }

    /// Ends a node's processes.
    pub fn crash(&self, node: NodeId) {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let Some(uts) = self.hosts.get(&node).and_then(|host| host.uts.metadata().ok()).map(identity) else { return };
        let name = &self.topology.node(node).name;
        processes::end_those(|pid| {
            fs::metadata(format!("/proc/{pid}/ns/uts")).is_ok_and(|theirs| identity(theirs) == uts)
                || processes::is_member(pid, self.site.directory(), Some(name))
        });
    }
}

/// Moves this process into the fabric's user namespace, and into the network namespace of its switch.
pub(super) fn leave_host() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    // In a user namespace, root would lose its access to other users' files.
    if !uid.is_root() || unshare(CloneFlags::CLONE_NEWNET).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET).trying_to("make a user namespace")?;
        // The user keeps their uid: Open MPI, for one, refuses to run as root.
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))
            .and_then(|()| fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))
            .trying_to("map the user into a user namespace")?;
    }
    Ok(())
}

/// Runs `action` in new namespaces, on a thread of its own, so that the process stays where it is.
pub(super) fn inside_new<T: Send>(kinds: CloneFlags, action: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let work = || unshare(kinds).trying_to("make a node's namespaces").and_then(|()| action());
        let thread = std::thread::Builder::new().spawn_scoped(scope, work).trying_to("start a thread")?;
        thread.join().map_err(|_| Error("setting up a node panicked".into()))?
    })
}

/// This thread's namespace of one kind.
pub(super) fn own(kind: &str) -> Result<File> {
    File::open(format!("/proc/thread-self/ns/{kind}")).trying_to(format_args!("open a node's {kind} namespace"))
}
