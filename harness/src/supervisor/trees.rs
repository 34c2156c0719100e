//! Keeps the nodes' trees on disk in step with the topology, also after a time without room on the disk.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use fabric::control;
use fabric::topology::{Node, NodeId, PortId};

use crate::sysfs::{self, CounterFile};

const REPAIR_EVERY: Duration = Duration::from_millis(250);

pub struct Trees {
    directory: PathBuf,
    rendered: HashSet<NodeId>,
    /// For each node whose update failed: the states that its trees may show parts of, and last the one that is right.
    stale: HashMap<NodeId, Vec<Node>>,
    last_repair: Instant,
    /// The counters that each port's files are known to show.
    counters: HashMap<PortId, Vec<CounterFile>>,
}

impl Trees {
    pub fn new(directory: PathBuf) -> Self {
        Self {
            directory,
            rendered: HashSet::new(),
            stale: HashMap::new(),
            last_repair: Instant::now(),
            counters: HashMap::new(),
        }
    }

    /// The node's trees, if it has any yet.
    fn root(&self, id: NodeId, node: &Node) -> Option<PathBuf> {
        self.rendered.contains(&id).then(|| control::node_root(&self.directory, &node.name))
    }

    /// Renders a node's trees, unless that is done.
    pub fn prepare(&mut self, id: NodeId, node: &Node) -> io::Result<()> {
        if !self.rendered.contains(&id) {
            let root = control::node_root(&self.directory, &node.name);
            fs::create_dir_all(&root)?;
            sysfs::render(node, &root).inspect_err(|_| {
                // A later attempt, perhaps with room on the disk again, must start clean.
                for tree in ["sys", "dev"] {
                    let _ = fs::remove_dir_all(root.join(tree));
                }
            })?;
            self.rendered.insert(id);
        }
        Ok(())
    }

    /// Shows a change. If that fails, it is tried again until it succeeds.
    pub fn update(&mut self, id: NodeId, old: &Node, new: &Node) -> io::Result<()> {
        let Some(root) = self.root(id, new) else { return Ok(()) };
        new.port_ids(id).for_each(|port| _ = self.counters.remove(&port));
        let earlier = self.stale.remove(&id);
        let shown = match &earlier {
            Some(states) => sysfs::restore(states, new, &root),
            None => sysfs::update(old, new, &root),
        };
        shown.map_err(|error| {
            let mut states = earlier.unwrap_or_else(|| vec![old.clone()]);
            states.retain(|state| state != new);
            states.push(new.clone());
            self.stale.insert(id, states);
            io::Error::new(error.kind(), format!("{error}; the files will follow as soon as they can be written"))
        })
    }

    pub fn show_counters(&mut self, node: &Node, port: PortId, files: Vec<CounterFile>) -> io::Result<()> {
        let Some(root) = self.root(port.device.node, node) else { return Ok(()) };
        let shown = self.counters.remove(&port).unwrap_or_default();
        let changed = files.iter().enumerate().filter(|(place, file)| shown.get(*place) != Some(file));
        sysfs::write_counters(node, port.device.index, port.number, changed.map(|(_, file)| *file), &root)?;
        self.counters.insert(port, files);
        Ok(())
    }

    /// Tries again to show the changes that failed.
    pub fn repair(&mut self, now: Instant) {
        self.last_repair = now;
        self.stale.retain(|_, states| {
            let Some(node) = states.last() else { return false };
            let restored = sysfs::restore(states, node, &control::node_root(&self.directory, &node.name));
            tracing::debug!(node = node.name, ?restored, "repair of a node's trees");
            restored.is_err()
        });
    }

    pub fn next_repair(&self) -> Option<Instant> {
        (!self.stale.is_empty()).then(|| self.last_repair + REPAIR_EVERY)
    }

    pub fn repair_if_due(&mut self, now: Instant) {
        if self.next_repair().is_some_and(|due| due <= now) {
            self.repair(now);
        }
    }
}
