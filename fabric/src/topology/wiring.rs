//! InfiniBand's switches and cables, and who manages them.

use serde::{Deserialize, Serialize};

use super::{Device, DeviceId, Link, NodeId, NodeType, Port, PortId, Rate, Topology};
use crate::address::{Guid, Lid};

/// What joins the InfiniBand ports of a topology.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wiring {
    pub manager: Manager,
    pub switches: Vec<Switch>,
    pub cables: Vec<Cable>,
}

/// Who gives out LIDs, fills the forwarding tables and makes ports active.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manager {
    #[default]
    BuiltIn,
    /// A program on a node, such as OpenSM.
    External,
}

/// A switch, by its index in [`Wiring::switches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SwitchId(pub usize);

/// One InfiniBand switch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub name: String,
    pub network: String,
    pub node_desc: String,
    pub guid: Guid,
    pub sys_image_guid: Guid,
    pub vendor_id: u32,
    pub device_id: u16,
    /// How many ports take a cable. They count from 1, since port 0 is the switch itself.
    pub ports: u8,
    /// The rate of the ports that have no cable, and the default of those to other switches.
    pub rate: Rate,
    /// Zero until a subnet manager has assigned one.
    pub lid: Lid,
    /// False while a fault has turned it off.
    pub powered: bool,
    /// Whether it only stands in for the switch of a network that the file gave none.
    pub implied: bool,
}

/// A port of a host or of a switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum End {
    Host(PortId),
    Switch(SwitchId, u8),
}

/// A cable between two ports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cable {
    pub ends: [End; 2],
    /// What the link runs at when nothing is wrong with it.
    pub rate: Rate,
    /// What it runs at now; `None` while it is down.
    pub active: Option<Rate>,
}

impl End {
    /// The port's number on its device or switch.
    pub fn number(self) -> u8 {
        match self {
            Self::Host(port) => port.number,
            Self::Switch(_, number) => number,
        }
    }

    /// Another port of the same device or switch.
    pub fn sibling(self, number: u8) -> Self {
        match self {
            Self::Host(port) => Self::Host(PortId { number, ..port }),
            Self::Switch(switch, _) => Self::Switch(switch, number),
        }
    }
}

impl Device {
    /// Whether one of this device's ports is on an InfiniBand subnet. EFA's only resembles that.
    pub fn is_managed(&self, port: &Port) -> bool {
        port.link == Link::Infiniband && self.node_type != NodeType::Unspecified
    }
}

impl super::Node {
    /// All its ports, those of removed devices too.
    pub fn port_ids(&self, node: NodeId) -> impl Iterator<Item = PortId> {
        self.devices.iter().enumerate().flat_map(move |(index, device)| {
            (1..=device.ports.len() as u8).map(move |number| PortId { device: DeviceId { node, index }, number })
        })
    }

    /// The port behind each `umadN` and `issmN`, in the order of N. iWARP, EFA and usNIC have no such files.
    pub fn management_ports(&self, node: NodeId) -> impl Iterator<Item = PortId> {
        let has_files = |kind| matches!(kind, NodeType::Ca | NodeType::Switch | NodeType::Router);
        self.port_ids(node).filter(move |id| has_files(self.devices[id.device.index].node_type))
    }
}

impl Topology {
    pub fn switch(&self, id: SwitchId) -> &Switch {
        &self.wiring.switches[id.0]
    }

    pub fn switch_mut(&mut self, id: SwitchId) -> &mut Switch {
        &mut self.wiring.switches[id.0]
    }

    /// The switch with this name.
    pub fn find_switch(&self, name: &str) -> Option<SwitchId> {
        self.wiring.switches.iter().position(|switch| switch.name == name).map(SwitchId)
    }

    /// The ports that are on an InfiniBand subnet.
    pub fn managed_ports(&self) -> impl Iterator<Item = (PortId, &Port)> {
        self.ports().filter(|(id, port)| self.device(id.device).is_managed(port))
    }

    /// `NODE/DEVICE/PORT` or `SWITCH/PORT`.
    pub fn end_name(&self, end: End) -> String {
        match end {
            End::Host(port) => self.port_name(port),
            End::Switch(switch, number) => format!("{}/{number}", self.switch(switch).name),
        }
    }

    /// The network that a port is on.
    pub fn network_of(&self, end: End) -> &str {
        match end {
            End::Host(port) => &self.port(port).network,
            End::Switch(switch, _) => &self.switch(switch).network,
        }
    }
}
