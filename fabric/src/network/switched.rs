//! The network's InfiniBand subnets, and its ports' counters.

use rustc_hash::FxHashMap;

use super::Network;
use crate::address::Lid;
use crate::mad::Datagram;
use crate::shm::{Board, Traffic};
use crate::subnet::{Meter, Parted, Subnets};
use crate::topology::{Counter, Counters, DeviceId, End, Node, NodeId, PortId, Topology};
use crate::verbs::AsyncEvent;

/// What a change to a subnet has done to the hosts.
pub struct Managed {
    /// Each node that differs, as it was before.
    pub nodes: Vec<(NodeId, Node)>,
    pub events: Vec<(PortId, AsyncEvent)>,
    /// Whether some sender's packets no longer get to where they did.
    pub has_cut_off: bool,
    /// Whether packets that were lost may get through now.
    pub has_rerouted: bool,
}

impl Network {
    /// Has the counters follow what senders count on the board.
    pub fn read_meters_from(&mut self, board: Board) {
        let (indexes, ports) = (self.indexes.clone(), self.ports);
        self.subnets.get_mut().set_meters(Box::new(move |meter| match meter {
            Meter::Port(port) => board.traffic(indexes[&port.device].1 + u32::from(port.number) - 1),
            Meter::Flow(flow) => board.traffic(ports + flow),
        }));
    }

    /// Where on the board a port counts what it exchanges with `lid`.
    pub fn meter(&self, port: PortId, lid: Lid) -> u32 {
        match self.subnets.borrow_mut().open_flow(&self.topology, port, lid) {
            Meter::Port(port) => self.port_index(port),
            Meter::Flow(flow) => self.ports + flow,
        }
    }

    /// The first and the end of the meters that count all of a node's traffic, if no flow has a meter of its own.
    pub fn meters_of(&self, node: NodeId) -> Option<(u32, u32)> {
        let (_, first) = *self.indexes.get(&DeviceId { node, index: 0 }).filter(|_| self.flow_meters == 0)?;
        let ports: usize = self.topology.node(node).devices.iter().map(|device| device.ports.len()).sum();
        Some((first, first + ports as u32))
    }

    pub fn traffic(&self, port: PortId) -> Traffic {
        self.subnets.borrow().traffic(port)
    }

    pub fn counters(&self, port: PortId) -> Counters {
        self.subnets.borrow_mut().counters(End::Host(port))
    }

    pub fn count(&self, end: End, counter: Counter, amount: u64) {
        self.subnets.borrow_mut().count(end, counter, amount);
    }

    /// Whether a port is on an InfiniBand subnet.
    pub fn is_managed(&self, port: PortId) -> bool {
        self.subnets.borrow().manages(port)
    }

    /// The next management datagram that has reached a host.
    pub fn take_arrival(&mut self) -> Option<(PortId, Datagram)> {
        self.subnets.get_mut().take_arrival()
    }

    /// Lets `change` work on the subnets.
    pub fn manage<T>(&mut self, change: impl FnOnce(&mut Subnets, &mut Topology, Parted<'_>) -> T) -> (T, Managed) {
        let parted = |a, b| self.partitions.iter().any(|partition| partition.separates(a, b));
        let result = change(self.subnets.get_mut(), &mut self.topology, &parted);
        let changes = self.subnets.get_mut().take_changes();
        let mut before = FxHashMap::<NodeId, Node>::default();
        for (id, port) in changes.ports.into_iter().filter(|(id, old)| self.topology.port(*id) != old) {
            let node = before.entry(id.device.node).or_insert_with(|| self.topology.node(id.device.node).clone());
            node.devices[id.device.index].ports[usize::from(id.number) - 1] = port;
        }
        // A LID may have moved from one of these nodes to another.
        before.iter().for_each(|(id, old)| self.directory.remove(*id, old));
        before.keys().for_each(|id| self.directory.add(*id, self.topology.node(*id)));
        let (nodes, has_cut_off) = (before.into_iter().collect(), !changes.cut_off.is_empty());
        (result, Managed { nodes, events: changes.events, has_cut_off, has_rerouted: changes.rerouted })
    }
}
