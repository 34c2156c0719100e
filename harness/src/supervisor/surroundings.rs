//! The emulator's effects on the machine: sysfs trees, the nodes' isolation, the trace, the capture and the explanations.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use fabric::emulator::{Environment, Pipe, Record};
use fabric::tap::Frame;
use fabric::topology::{Counters, Device, Netdev, Node, NodeId, Port, PortId, PortState};
use fabric::{VerbError, verb_error};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

use super::explain::Explainer;
use super::pcap::Capture;
use super::pipe::EventPipe;
use super::trace::Trace;
use super::trees::Trees;
use super::{NodeChange, NodeObserver};
use crate::{memlock, sysfs};

/// The descriptors that are kept free, so that a supervisor at its limit can still take a request in and say so.
const SPARE_DESCRIPTORS: u64 = 16;

pub struct Surroundings {
    pub trees: Rc<RefCell<Trees>>,
    pub observer: NodeObserver,
    pub trace: Option<Trace>,
    pub capture: Option<Capture>,
    pub explainer: Option<Explainer>,
}

/// Each port's netdev, and whether it has a carrier.
fn carriers(node: &Node) -> impl Iterator<Item = (&str, bool)> {
    fn carrier<'a>(device: &Device, port: &'a Port) -> Option<(&'a str, bool)> {
        Some((
            port.netdev.as_ref()?.name.as_str(),
            device.present && port.state_when_up.unwrap_or(port.state) == PortState::Active,
        ))
    }
    node.devices.iter().flat_map(|device| device.ports.iter().filter_map(|port| carrier(device, port)))
}

impl Environment for Surroundings {
    fn prepare_node(&mut self, id: NodeId, node: &Node) -> io::Result<()> {
        self.trees.borrow_mut().prepare(id, node)
    }

    fn node_changed(&mut self, id: NodeId, old: &Node, new: &Node) -> io::Result<()> {
        for ((netdev, up), (_, was_up)) in carriers(new).zip(carriers(old)) {
            if up != was_up {
                (self.observer)(id, NodeChange::Carrier { netdev: netdev.into(), up });
            }
        }
        self.trees.borrow_mut().update(id, old, new)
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

    fn open_pipe(&mut self) -> Result<(Box<dyn Pipe>, OwnedFd), VerbError> {
        let (pipe, reader) = EventPipe::open().map_err(|error| VerbError::system("creating a pipe", error))?;
        Ok((Box::new(pipe), reader))
    }

    fn record(&mut self, record: Record) {
        self.trace.iter_mut().for_each(|trace| trace.write(&record));
        if let Some(explainer) = &mut self.explainer {
            explainer.explain(record);
        }
    }

    fn capture(&mut self, frame: Frame) {
        self.capture.iter_mut().for_each(|capture| capture.write(&frame));
    }

    fn memlock_of(&self, pid: u32) -> Option<u64> {
        memlock::of_process(&pid.to_string())
    }

    fn netdevs_changed(&mut self, port: PortId, netdevs: Vec<Netdev>) {
        (self.observer)(port.device.node, NodeChange::Netdevs(port, netdevs));
    }

    fn node_crashed(&mut self, id: NodeId) {
        (self.observer)(id, NodeChange::Crashed);
    }

    fn show_counters(&mut self, node: &Node, port: PortId, counters: &Counters, hardware: &[u64]) -> io::Result<()> {
        self.trees.borrow_mut().show_counters(
            node,
            port,
            sysfs::counter_files(&node.devices[port.device.index], counters, hardware),
        )
    }
}
