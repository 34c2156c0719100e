//! A topology with every default filled in. Sysfs, verbs, netlink and the connection manager all read this one model.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Dialect, EfaRdma, Features, Gateway, HwCounters, Netdev, Rate, VlanId, Wiring};
use crate::address::{Gid, Guid, Lid, Mtu, Pkey};

/// A whole cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub nodes: Vec<Node>,
    pub wiring: Wiring,
    /// Faults to arm at the start, each in the words of `fakeverbs fault`.
    pub faults: Vec<String>,
    /// The interfaces of the networks' IP routers.
    pub gateways: Vec<Gateway>,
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
    /// The management interface: `eth0`, or `mgmt0` if a port has that name. The node's name resolves to its first address.
    pub management: Netdev,
    /// The bytes that one process may lock; `None` is unlimited.
    pub memlock: Option<u64>,
    /// Whether each process's own RLIMIT_MEMLOCK counts instead.
    pub follows_ulimit: bool,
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
    pub node_desc: String,
    pub identity: Identity,
    pub pci: Pci,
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// Empty if the kernel driver has no such attribute.
    pub hca_type: String,
    pub hw_counters: HwCounters,
}

/// The PCI function behind a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pci {
    pub address: PciAddress,
    pub vendor: u16,
    pub device: u16,
    pub subsystem_vendor: u16,
    pub subsystem_device: u16,
    /// The driver bound to the function: `mlx5_core`, where the RDMA driver is `mlx5_ib`.
    pub driver: String,
    /// -1 if the platform doesn't say.
    pub numa_node: i32,
    /// The PCI Express generation, 1 to 6.
    pub generation: u8,
    pub lanes: u8,
    /// The device id of its virtual functions.
    pub vf_device: u16,
    pub sriov: Sriov,
}

/// A PCI function's part in SR-IOV.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Sriov {
    #[default]
    Off,
    /// `functions` are the enabled virtual ones, with or without an RDMA device.
    Physical { total_vfs: u16, functions: Vec<PciAddress> },
    /// `physical` is an index in [`Node::devices`].
    Virtual { physical: usize },
}

/// A place in the emulated PCI domain. Bus 0 holds the bridges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PciAddress {
    pub bus: u8,
    pub slot: u8,
    pub function: u8,
}

impl PciAddress {
    /// Far from the domains that firmware numbers from 0, and within the 16 bits that hwloc and UCX accept.
    pub const DOMAIN: u16 = 0xfa6e;
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", Self::DOMAIN, self.bus, self.slot, self.function)
    }
}

/// The limits of `ibv_device_attr`, and two that verbs only reveal by refusing. Zero means unsupported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    pub lacks: Features,
    pub dialect: Dialect,
    pub efa_rdma: EfaRdma,
}

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub link: Link,
    /// Only ports on one network reach each other.
    pub network: String,
    pub state: PortState,
    /// Whether a subnet manager or `ibportstate` has turned it off.
    pub disabled: bool,
    pub guid: Guid,
    /// Zero on Ethernet, and until a subnet manager has assigned one.
    pub lid: Lid,
    /// The LID that the port has whenever it is active. No other port of the network has it.
    pub reserved_lid: Lid,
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
    /// The VLANs on `netdev`.
    pub vlans: Vec<Netdev>,
    /// The part of the network that the port is plugged into. Only routed packets pass from one to another.
    pub segment: u32,
    /// While an Ethernet port's netdev is down, the state that the cable would give it.
    pub state_when_up: Option<PortState>,
    /// The entries that each of its IP addresses gets in the GID table.
    pub gid_types: Vec<GidType>,
    /// The slots before this one belong to other containers.
    pub first_gid_index: u8,
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Link {
    Infiniband,
    Roce,
    Iwarp,
}

impl Link {
    /// The name in topology files.
    pub fn name(self) -> &'static str {
        match self {
            Self::Infiniband => "infiniband",
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
        }
    }
}

/// `ibv_port_attr.link_layer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    Unspecified = 0,
    Infiniband,
    Ethernet,
}

/// A port's logical state. The discriminants are those of `ibv_port_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortState {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = 4,
}

/// A used slot of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GidEntry {
    pub gid: Gid,
    pub kind: GidType,
    /// The VLAN of the netdev that it belongs to.
    pub vlan: Option<VlanId>,
}

/// The encapsulation that a GID selects. The discriminants are those of `ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GidType {
    Ib = 0,
    RoceV1,
    RoceV2,
}

/// A name that no node of the topology has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown node {name:?}; the nodes are {valid}")]
pub struct UnknownNode {
    name: String,
    valid: String,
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

    /// The node with this name.
    ///
    /// # Errors
    /// If there is none. The error lists the valid names.
    pub fn node_named(&self, name: &str) -> Result<NodeId, UnknownNode> {
        const LISTED: usize = 32;
        self.find_node(name).ok_or_else(|| {
            let names: Vec<&str> = self.nodes.iter().map(|node| node.name.as_str()).collect();
            let valid = match names.as_slice() {
                [.., last] if names.len() > LISTED => format!("{}, ... {last}", names[..LISTED - 1].join(", ")),
                all => all.join(", "),
            };
            UnknownNode { name: name.to_owned(), valid }
        })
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

impl Node {
    /// The interfaces of all its ports, VLANs included.
    pub fn port_netdevs(&self) -> impl Iterator<Item = &Netdev> + Clone {
        self.devices.iter().flat_map(|device| &device.ports).flat_map(Port::netdevs)
    }
}

impl Device {
    pub fn is_efa(&self) -> bool {
        self.limits.dialect == Dialect::Efa
    }

    /// The port with this number, if there is one.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }

    /// The link layer that one of this device's ports reports. EFA, whose node type is unspecified, reports none.
    pub fn link_layer(&self, port: &Port) -> LinkLayer {
        match (self.node_type, port.link) {
            (NodeType::Unspecified, _) => LinkLayer::Unspecified,
            (_, Link::Infiniband) => LinkLayer::Infiniband,
            (_, Link::Roce | Link::Iwarp) => LinkLayer::Ethernet,
        }
    }
}

impl Port {
    /// The GID at `index`, unless that slot is empty.
    pub fn gid(&self, index: usize) -> Option<GidEntry> {
        self.gids.get(index).copied().flatten()
    }

    /// The active width and speed.
    pub fn rate(&self) -> Rate {
        Rate { width: self.active_width, speed: self.active_speed }
    }

    /// `ibv_port_attr.phys_state`: LinkUp, or what an unplugged port shows (Polling; Disabled on Ethernet or by order).
    pub fn phys_state(&self) -> u8 {
        match (self.state, self.link) {
            (PortState::Down, Link::Infiniband) if !self.disabled => 2,
            (PortState::Down, _) => 3,
            _ => 5,
        }
    }
}
