//! Describes the live fabric.

use rustc_hash::FxHashMap;

use super::Emulator;
use crate::control::{DeviceStatus, NodeStatus, PortStatus, QpStatus, Status};
use crate::topology::{DeviceId, NodeId, PortId};

impl Emulator {
    pub(super) fn status(&self) -> Status {
        let mut qps = self.qp_statuses();
        let node_status = |id: NodeId| {
            let node = self.network.topology().node(id);
            let present = (0..node.devices.len()).filter(|index| node.devices[*index].present);
            NodeStatus {
                name: node.name.clone(),
                address: node.management.addresses.first().map(|first| first.address.to_string()).unwrap_or_default(),
                devices: present.map(|index| self.device_status(DeviceId { node: id, index }, &mut qps)).collect(),
                listeners: self.cm.listeners(id),
            }
        };
        Status {
            isolation: self.settings.isolation.clone(),
            seed: self.settings.seed,
            supervisor_pid: std::process::id(),
            nodes: (0..self.network.topology().nodes.len()).map(NodeId).map(node_status).collect(),
        }
    }

    fn qp_statuses(&self) -> FxHashMap<DeviceId, Vec<QpStatus>> {
        let mut by_device = FxHashMap::<_, Vec<_>>::default();
        for (_, qp) in self.objects.all_qps() {
            let connected = qp.is_connected();
            by_device.entry(qp.device).or_default().push(QpStatus {
                qpn: qp.qpn.0,
                transport: qp.transport.name().into(),
                state: qp.state.name().into(),
                pid: self.objects.context(qp.context()).pid,
                peer: qp
                    .addressee(&self.network)
                    .filter(|_| connected)
                    .map(|port| self.network.topology().port_name(port)),
                peer_qpn: connected.then_some(qp.attrs.dest_qpn.0),
            });
        }
        by_device.values_mut().for_each(|qps| qps.sort_by_key(|qp| qp.qpn));
        by_device
    }

    fn device_status(&self, id: DeviceId, qps: &mut FxHashMap<DeviceId, Vec<QpStatus>>) -> DeviceStatus {
        let device = self.network.topology().device(id);
        DeviceStatus {
            name: device.name.clone(),
            model: device.identity.model.clone(),
            ports: (1..=device.ports.len() as u8)
                .map(|number| self.port_status(PortId { device: id, number }))
                .collect(),
            qps: qps.remove(&id).unwrap_or_default(),
        }
    }

    fn port_status(&self, id: PortId) -> PortStatus {
        let port = self.network.topology().port(id);
        let traffic = self.network.traffic(id);
        let addresses = port.netdev.iter().flat_map(|netdev| &netdev.addresses);
        PortStatus {
            port: id.number,
            link: port.link.name().into(),
            network: port.network.clone(),
            state: format!("{:?}", port.state).to_lowercase(),
            lid: port.lid.0,
            netdev: port.netdev.as_ref().map(|netdev| netdev.name.clone()),
            addresses: addresses.map(ToString::to_string).collect(),
            tx_bytes: traffic.tx_bytes,
            rx_bytes: traffic.rx_bytes,
            tx_packets: traffic.tx_packets,
            rx_packets: traffic.rx_packets,
        }
    }
}
