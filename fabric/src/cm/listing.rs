//! The ids as `rdma resource` lists them.

use serde::{Deserialize, Serialize};

use super::id::{Id, State};
use super::{ConnectionManager, Endpoint, PortSpace};
use crate::address::Qpn;
use crate::ids::FileId;
use crate::topology::{NodeId, PortId, Topology};

/// An id on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedId {
    pub port: u8,
    pub space: PortSpace,
    /// Linux's `rdma_cm_state`.
    pub state: u8,
    pub qpn: Qpn,
    pub addresses: [Option<Endpoint>; 2],
}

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
    /// Each id with its device's index, its file and its handle. A wildcard listener shows on every device, with no port.
    pub fn list(&self, topology: &Topology, node: NodeId) -> Vec<(usize, FileId, u32, ListedId)> {
        let places = |id: &Id| match id.binding.map(|binding| binding.port) {
            Some(PortId { device, number }) => vec![(device.index, number)],
            None if id.state == State::Listening => (0..topology.node(node).devices.len()).map(|it| (it, 0)).collect(),
            None => Vec::new(),
        };
        let placed =
            self.ids.iter().filter(|id| id.node == node).flat_map(|id| places(id).into_iter().map(move |it| (id, it)));
        let resource = |(id, (device, port)): (&Id, _)| {
            let (state, addresses) = (kernel_state(id.state), [id.source, id.destination]);
            (device, id.file, id.handle, ListedId { port, space: id.space, state, qpn: id.terms.ours.qpn, addresses })
        };
        placed.map(resource).collect()
    }
}
