//! Describes the live fabric.

use super::Kernel;
use crate::control::{DeviceStatus, NodeStatus, PortStatus, Status};
use crate::topology::{DeviceId, NodeId, PortId};

impl Kernel {
    pub(super) fn status(&self) -> Status {
        let node_status = |id: NodeId| {
            let node = self.topology.node(id);
            let present = (0..node.devices.len()).filter(|index| node.devices[*index].present);
            NodeStatus {
                name: node.name.clone(),
                address: node.management.addresses.first().map(|first| first.address.to_string()).unwrap_or_default(),
                devices: present.map(|index| self.device_status(DeviceId { node: id, index })).collect(),
            }
        };
        Status {
            isolation: self.settings.isolation.clone(),
            seed: self.settings.seed,
            supervisor_pid: std::process::id(),
            nodes: (0..self.topology.nodes.len()).map(NodeId).map(node_status).collect(),
        }
    }

    fn device_status(&self, id: DeviceId) -> DeviceStatus {
        let device = self.topology.device(id);
        DeviceStatus {
            name: device.name.clone(),
            model: device.identity.model.clone(),
            ports: (1..=device.ports.len() as u8)
                .map(|number| self.port_status(PortId { device: id, number }))
                .collect(),
            qps: Vec::new(),
        }
    }

    fn port_status(&self, id: PortId) -> PortStatus {
        let port = self.topology.port(id);
        let traffic = crate::control::Traffic::default();
        let addresses = port.netdev.iter().flat_map(|netdev| &netdev.addresses);
        PortStatus {
            port: id.number,
            link: format!("{:?}", port.link).to_lowercase(),
            network: port.network.clone(),
            state: format!("{:?}", port.state).to_lowercase(),
            lid: port.lid.0,
            netdev: port.netdev.as_ref().map(|netdev| netdev.name.clone()),
            addresses: addresses.map(|entry| format!("{}/{}", entry.address, entry.prefix_len)).collect(),
            tx_bytes: traffic.tx_bytes,
            rx_bytes: traffic.rx_bytes,
            tx_packets: traffic.tx_packets,
            rx_packets: traffic.rx_packets,
        }
    }
}
