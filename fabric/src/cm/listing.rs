//! The ids as `rdma resource` lists them.

use super::ConnectionManager;
use super::id::{Id, State};
use crate::ids::FileId;
use crate::resources::{Detail, Resource};
use crate::topology::{NodeId, PortId, Topology};

/// Linux's `rdma_cm_state`.
fn kernel_state(state: State) -> u8 {
    match state {
        State::Idle => 0,
        State::ResolvingAddress => 1,
        State::AddressResolved => 2,
        State::ResolvingRoute => 3,
        State::RouteResolved => 4,
        State::DisconnectReceived | State::TimeWait | State::Closed => 6,
        State::Bound => 7,
        State::Listening => 8,
        State::DeviceRemoved => 9,
        _ => 5,
    }
}

impl ConnectionManager {
    /// A wildcard listener shows on every device, with no port.
    pub fn resources(&self, topology: &Topology, node: NodeId, pid_of: impl Fn(FileId) -> u32) -> Vec<Resource> {
        let places = |id: &Id| match id.binding.map(|binding| binding.port) {
            Some(PortId { device, number }) => vec![(device.index, number)],
            None if id.state == State::Listening => (0..topology.node(node).devices.len()).map(|it| (it, 0)).collect(),
            None => Vec::new(),
        };
        let placed =
            self.ids.iter().filter(|id| id.node == node).flat_map(|id| places(id).into_iter().map(move |it| (id, it)));
        let resource = |(id, (device, port)): (&Id, _)| {
            let (state, addresses) = (kernel_state(id.state), [id.source, id.destination]);
            let detail = Detail::CmId { port, space: id.space, state, qpn: id.terms.ours.qpn, addresses };
            Resource { device, pid: pid_of(id.file), number: id.handle, detail }
        };
        placed.map(resource).collect()
    }
}
