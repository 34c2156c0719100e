//! A topology with every default filled in. Sysfs, verbs, netlink and the connection manager all read this one model.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::address::{Gid, Guid, Lid, Mtu, Pkey};

/// A whole cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub nodes: Vec<Node>,
    /// Faults to arm at the start, each in the words of `fakeverbs fault`.
    pub faults: Vec<String>,
}

/// A node, by its index in [`Topology::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub usize);

/// A device, by its index in [`Node::devices`]. That index is also the N of `uverbsN` and the netlink device index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId {
    pub node: NodeId,
    pub index: usize,
}

/// A port, by its number, which starts at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortId {
    pub device: DeviceId,
    pub number: u8,
}

/// One host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// The management interface, `eth0`. The node's name resolves to its first address.
    pub management: Netdev,
    /// The bytes that one process may lock; `None` is unlimited.
    pub memlock: Option<u64>,
    pub devices: Vec<Device>,
}

/// One RDMA device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// False while a fault has removed the device.
    pub present: bool,
    /// Whether the fakeverbs driver claims the device. If not, only the kernel's view of it exists.
    pub has_provider: bool,
    pub cdev: Cdev,
    pub node_type: NodeType,
    pub node_guid: Guid,
    pub sys_image_guid: Guid,
    pub identity: Identity,
    pub limits: Limits,
    pub ports: Vec<Port>,
}

/// The state of a device's `/dev/infiniband/uverbsN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cdev {
    Present,
    Missing,
    Denied,
}

/// The kernel's `rdma_node_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeType {
    Ca = 1,
    Switch,
    Router,
    Rnic,
    Usnic,
    UsnicUdp,
    Unspecified,
}

/// What a device says that it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub model: String,
    pub kernel_driver: String,
    pub uverbs_abi: u32,
    pub fw_ver: String,
    pub board_id: String,
    /// `ibv_device_attr.vendor_id`, which is not always the PCI vendor.
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
}

/// The limits of `ibv_device_attr`, and two that verbs only reveal by refusing. Zero means unsupported.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub max_qp: u32,
    /// At most 32768.
    pub max_qp_wr: u32,
    /// At most 32, like `max_sge_rd` and `max_srq_sge`.
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_cq: u32,
    /// At most 4194303.
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_qp_rd_atom: u32,
    pub max_res_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub max_mw: u32,
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    pub max_total_mcast_qp_attach: u32,
    pub max_ah: u32,
    pub max_srq: u32,
    /// At most 32768.
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_dm_size: u64,
    /// At most 1024.
    pub max_inline_data: u32,
    /// At most 2 GiB.
    pub max_msg_sz: u32,
    pub atomics: bool,
    pub xrc: bool,
    pub on_demand_paging: bool,
}

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub link: Link,
    /// Only ports on one network reach each other.
    pub network: String,
    pub state: PortState,
    pub guid: Guid,
    /// Zero on Ethernet, and until a subnet manager has assigned one.
    pub lid: Lid,
    pub lmc: u8,
    pub sm_lid: Lid,
    /// The used part of the GID table; the slots after it, up to `gid_table_len`, are empty.
    pub gids: Vec<Option<GidEntry>>,
    pub gid_table_len: u32,
    /// The used part of the pkey table; the slots after it, up to `pkey_table_len`, are zero.
    pub pkeys: Vec<Pkey>,
    pub pkey_table_len: u16,
    pub max_mtu: Mtu,
    pub active_mtu: Mtu,
    /// `ibv_port_attr.active_width`.
    pub active_width: u8,
    /// `ibv_port_attr.active_speed`.
    pub active_speed: u8,
    /// `ibv_port_attr.port_cap_flags`.
    pub cap_flags: u32,
    pub grh_required: bool,
    /// The Ethernet interface, or the IPoIB one.
    pub netdev: Option<Netdev>,
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Link {
    Infiniband,
    Roce,
    Iwarp,
}

/// A port's logical state. The discriminants are those of `ibv_port_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortState {
    Down = 1,
    Init = 2,
    Active = 4,
}

/// A used slot of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GidEntry {
    pub gid: Gid,
    pub kind: GidType,
}

/// The encapsulation that a GID selects. The discriminants are those of `ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GidType {
    Ib = 0,
    RoceV1,
    RoceV2,
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Netdev {
    pub name: String,
    /// Unique in the node: `lo` is 1, `eth0` is 2, and the ports' interfaces follow.
    pub ifindex: u32,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// Every address, the IPv6 link-local one included.
    pub addresses: Vec<InterfaceAddress>,
}

/// An IP address with its prefix length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub address: IpAddr,
    pub prefix_len: u8,
}

impl InterfaceAddress {
    /// Whether `other` is in this address's subnet.
    pub fn contains(&self, other: IpAddr) -> bool {
        let common = match (self.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= u32::from(self.prefix_len)
    }
}

impl Topology {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    pub fn device(&self, id: DeviceId) -> &Device {
        &self.node(id.node).devices[id.index]
    }

    pub fn device_mut(&mut self, id: DeviceId) -> &mut Device {
        &mut self.nodes[id.node.0].devices[id.index]
    }

    pub fn port(&self, id: PortId) -> &Port {
        &self.device(id.device).ports[usize::from(id.number) - 1]
    }

    pub fn port_mut(&mut self, id: PortId) -> &mut Port {
        &mut self.device_mut(id.device).ports[usize::from(id.number) - 1]
    }

    /// The node with this name.
    pub fn find_node(&self, name: &str) -> Option<NodeId> {
        self.nodes.iter().position(|node| node.name == name).map(NodeId)
    }

    /// The ports of one node's present devices.
    pub fn ports_of(&self, node: NodeId) -> impl Iterator<Item = (PortId, &Port)> {
        let devices = self.node(node).devices.iter().enumerate();
        devices.filter(|(_, device)| device.present).flat_map(move |(index, device)| {
            let id = move |number| PortId { device: DeviceId { node, index }, number };
            (1..=u8::MAX).map(id).zip(&device.ports)
        })
    }

    /// The ports of all present devices.
    pub fn ports(&self) -> impl Iterator<Item = (PortId, &Port)> {
        (0..self.nodes.len()).flat_map(|node| self.ports_of(NodeId(node)))
    }

    /// `NODE/DEVICE`.
    pub fn device_name(&self, id: DeviceId) -> String {
        format!("{}/{}", self.node(id.node).name, self.device(id).name)
    }

    /// `NODE/DEVICE/PORT`.
    pub fn port_name(&self, id: PortId) -> String {
        format!("{}/{}", self.device_name(id.device), id.number)
    }
}

impl Device {
    /// The port with this number, if there is one.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }
}

impl Port {
    /// The GID at `index`, unless that slot is empty.
    pub fn gid(&self, index: usize) -> Option<GidEntry> {
        self.gids.get(index).copied().flatten()
    }

    /// `ibv_port_attr.phys_state`: LinkUp, or what an unplugged port shows (Polling; Disabled on Ethernet).
    pub fn phys_state(&self) -> u8 {
        match (self.state, self.link) {
            (PortState::Down, Link::Infiniband) => 2,
            (PortState::Down, _) => 3,
            _ => 5,
        }
    }
}
