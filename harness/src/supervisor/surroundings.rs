//! The kernel's effects on the machine: sysfs trees, the nodes' isolation, the trace and the explanations.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;

use fabric::control::{self, Traffic};
use fabric::emulator::{Environment, Record, Settings};
use fabric::topology::{Device, Node, NodeId, Port, PortId, PortState};
use fabric::{VerbError, verb_error};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

use super::explain::Explainer;
use super::trace::Trace;
use super::{NodeChange, NodeObserver, Options};
use crate::sysfs;

/// The descriptors that are kept free, so that a supervisor at its limit can still take a request in and say so.
const SPARE_DESCRIPTORS: u64 = 16;

pub struct Surroundings {
    directory: PathBuf,
    rendered: HashSet<NodeId>,
    observer: NodeObserver,
    trace: Option<Trace>,
    explainer: Option<Explainer>,
}

impl Surroundings {
    pub fn new(directory: PathBuf, options: &Options, settings: &Settings, observer: NodeObserver) -> io::Result<Self> {
        let trace = options.trace.as_deref().map(|path| Trace::create(path, settings.seed)).transpose()?;
        let explainer = options.explain.then(Explainer::default);
        Ok(Self { directory, rendered: HashSet::new(), observer, trace, explainer })
    }

    /// The node's trees, if it has any yet.
    fn root(&self, id: NodeId, node: &Node) -> Option<PathBuf> {
        self.rendered.contains(&id).then(|| control::node_root(&self.directory, &node.name))
    }
}

/// Each port's netdev, and whether it has a carrier.
fn carriers(node: &Node) -> impl Iterator<Item = (&str, bool)> {
    fn carrier<'a>(device: &Device, port: &'a Port) -> Option<(&'a str, bool)> {
        Some((port.netdev.as_ref()?.name.as_str(), device.present && port.state == PortState::Active))
    }
    node.devices.iter().flat_map(|device| device.ports.iter().filter_map(|port| carrier(device, port)))
}

impl Environment for Surroundings {
    fn prepare_node(&mut self, id: NodeId, node: &Node) -> io::Result<()> {
        if !self.rendered.contains(&id) {
            let root = control::node_root(&self.directory, &node.name);
            std::fs::create_dir_all(&root)?;
            sysfs::render(node, &root).inspect_err(|_| {
                // A later attempt, perhaps with room on the disk again, must start clean.
                for tree in ["sys", "dev"] {
                    let _ = std::fs::remove_dir_all(root.join(tree));
                }
            })?;
            self.rendered.insert(id);
        }
        Ok(())
    }

    fn node_changed(&mut self, id: NodeId, old: &Node, new: &Node) -> io::Result<()> {
        for ((netdev, up), (_, was_up)) in carriers(new).zip(carriers(old)) {
            if up != was_up {
                (self.observer)(id, NodeChange::Carrier { netdev: netdev.into(), up });
            }
        }
        self.root(id, new).map_or(Ok(()), |root| sysfs::update(old, new, &root))
    }

    /// The table has holes, so only taking the spare descriptors shows that they are there.
    fn check_descriptors(&mut self) -> Result<(), VerbError> {
        if (0..SPARE_DESCRIPTORS)
            .map(|_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC))
            .collect::<Result<Vec<_>, _>>()
            .is_ok()
        {
            return Ok(());
        }
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let error = verb_error!(EMFILE, "the fabric's supervisor has used its {limit} descriptors; raise `ulimit -n`");
        Err(VerbError { is_own_shortage: true, ..error })
    }

    fn record(&mut self, record: Record) {
        self.trace.iter_mut().for_each(|trace| trace.write(&record));
        if let Some(explainer) = self.explainer.as_mut().filter(|_| record.cause.is_some()) {
            explainer.explain(record);
        }
    }

    fn node_crashed(&mut self, id: NodeId) {
        (self.observer)(id, NodeChange::Crashed);
    }

    fn show_counters(&mut self, node: &Node, port: PortId, traffic: Traffic) -> io::Result<()> {
        let Some(root) = self.root(port.device.node, node) else { return Ok(()) };
        sysfs::write_counters(node, port.device.index, port.number, traffic, &root)
    }
}
