//! RDMA netlink: the kernel's `nldev` answers about the node's devices.

mod resources;

use super::netlink::{Attributes, Record, exchange};
use super::ucma;
use crate::resources::Resources;
use crate::topology::{Device, Link, Node, NodeType, Port};

/// The `rdma_driver_id` of every emulated device. No kernel driver has it, and a match on it outranks the match on a
/// PCI id by which a linked libmlx5 would take an emulated ConnectX.
pub const DRIVER_ID: u32 = u32::from_be_bytes(*b"fake");

/// The number of every device file, 1:3, in the kernel's encoding.
const DEVICE_NUMBER: u64 = 1 << 8 | 3;

/// A message's type is its client's number, then this many bits of command.
const COMMAND_BITS: u32 = 10;

/// `RDMA_NL_NLDEV`.
const CLIENT: u16 = 5;

/// `RDMA_NLDEV_CMD_*`.
pub mod command {
    pub const GET: u16 = 1;
    pub const SET: u16 = 2;
    pub const NEWLINK: u16 = 3;
    pub const DELLINK: u16 = 4;
    pub const PORT_GET: u16 = 5;
    pub const SYS_GET: u16 = 6;
    pub const SYS_SET: u16 = 7;
    pub const RES_GET: u16 = 9;
    pub const GET_CHARDEV: u16 = 15;
    pub const STAT_GET: u16 = 17;
}

/// `RDMA_NLDEV_ATTR_*` and `RDMA_NLDEV_SYS_ATTR_*`.
pub mod attribute {
    pub const DEV_INDEX: u16 = 1;
    pub const DEV_NAME: u16 = 2;
    pub const PORT_INDEX: u16 = 3;
    pub const CAP_FLAGS: u16 = 4;
    pub const FW_VERSION: u16 = 5;
    pub const NODE_GUID: u16 = 6;
    pub const SYS_IMAGE_GUID: u16 = 7;
    pub const SUBNET_PREFIX: u16 = 8;
    pub const LID: u16 = 9;
    pub const SM_LID: u16 = 10;
    pub const LMC: u16 = 11;
    pub const PORT_STATE: u16 = 12;
    pub const PORT_PHYS_STATE: u16 = 13;
    pub const DEV_NODE_TYPE: u16 = 14;
    pub const NDEV_INDEX: u16 = 50;
    pub const NDEV_NAME: u16 = 51;
    pub const NETNS_MODE: u16 = 66;
    pub const DEV_PROTOCOL: u16 = 67;
    pub const CHARDEV_TYPE: u16 = 69;
    pub const CHARDEV_NAME: u16 = 70;
    pub const CHARDEV_ABI: u16 = 71;
    pub const CHARDEV: u16 = 72;
    pub const UVERBS_DRIVER_ID: u16 = 73;
    pub const DEV_DIM: u16 = 84;
    pub const COPY_ON_FORK: u16 = 93;
}

/// Gives a device's `device_cap_flags`.
pub type Capabilities = fn(&Device) -> u64;

/// Gives the node's objects and counters, or an errno. Few requests need them.
pub type Lister<'a> = &'a dyn Fn() -> Result<Resources, i32>;

/// The datagrams that the kernel of `node` would send to the socket at `port_id` in answer to one datagram.
pub fn answer(
    node: &Node,
    capabilities: Capabilities,
    resources: Lister<'_>,
    request: &[u8],
    port_id: u32,
) -> Vec<Vec<u8>> {
    exchange(request, port_id, |kind, is_dump, payload| {
        Ok((kind, Query { node, capabilities, resources, attributes: Attributes(payload), is_dump }.serve(kind)?))
    })
}

/// A device with its index.
type Indexed<'a> = (u32, &'a Device);

/// One request. A failure is the errno of its acknowledgement.
struct Query<'a> {
    node: &'a Node,
    capabilities: Capabilities,
    resources: Lister<'a>,
    attributes: Attributes<'a>,
    is_dump: bool,
}

impl<'a> Query<'a> {
    fn serve(&self, kind: u16) -> Result<Vec<Record>, i32> {
        if kind >> COMMAND_BITS != CLIENT {
            return Err(libc::EINVAL);
        }
        match (kind & ((1 << COMMAND_BITS) - 1), self.is_dump) {
            (command::GET, true) => Ok(self.devices().map(|it| device_record(it, self.capabilities)).collect()),
            (command::GET, false) => Ok(vec![device_record(self.device()?, self.capabilities)]),
            (command::PORT_GET, _) => self.ports(),
            (command::GET_CHARDEV, false) => Ok(vec![self.device_file()?]),
            (command::SYS_GET, false) => Ok(vec![system_record()]),
            (command::SET | command::NEWLINK | command::DELLINK | command::SYS_SET, _) => Err(libc::EPERM),
            (other, _) => self.serve_resources(other).unwrap_or(Err(libc::EOPNOTSUPP)),
        }
    }

    fn number(&self, kind: u16) -> Result<u32, i32> {
        self.attributes.value(kind).ok_or(libc::EINVAL)
    }

    fn devices(&self) -> impl Iterator<Item = Indexed<'a>> + use<'a> {
        (0..).zip(&self.node.devices).filter(|(_, device)| device.present)
    }

    /// The device that the request names.
    fn device(&self) -> Result<Indexed<'a>, i32> {
        let wanted = self.number(attribute::DEV_INDEX)?;
        self.devices().find(|&(index, _)| index == wanted).ok_or(libc::EINVAL)
    }

    fn ports(&self) -> Result<Vec<Record>, i32> {
        let device = self.device()?;
        let wanted = if self.is_dump { None } else { Some(self.number(attribute::PORT_INDEX)?) };
        let ports = (1..).zip(&device.1.ports).filter(|&(number, _)| wanted.is_none_or(|wanted| wanted == number));
        let records: Vec<_> = ports.map(|(number, port)| port_record(device, number, port)).collect();
        if records.is_empty() { Err(libc::EINVAL) } else { Ok(records) }
    }

    fn device_file(&self) -> Result<Record, i32> {
        let client = self.attributes.text(attribute::CHARDEV_TYPE).ok_or(libc::EINVAL)?;
        let (record, name, abi) = match client {
            b"rdma_cm" => (Record::default(), "rdma_cm".into(), ucma::ABI_VERSION),
            b"uverbs" => {
                let (index, device) = self.device()?;
                // librxe matches any device named like `rxe0`. Only an ABI that it doesn't speak keeps it away.
                let abi = if device.has_provider { device.identity.uverbs_abi } else { u32::MAX };
                let record = Record::default().with_u32(attribute::UVERBS_DRIVER_ID, DRIVER_ID);
                (record, format!("uverbs{index}"), abi)
            }
            _ => return Err(libc::ENOENT),
        };
        Ok(record
            .with_u64(attribute::CHARDEV, DEVICE_NUMBER)
            .with_u64(attribute::CHARDEV_ABI, abi)
            .with_text(attribute::CHARDEV_NAME, &name))
    }
}

/// The attributes that start every reply about a device.
fn handle((index, device): Indexed<'_>) -> Record {
    Record::default().with_u32(attribute::DEV_INDEX, index).with_text(attribute::DEV_NAME, &device.name)
}

fn device_record(indexed @ (_, device): Indexed<'_>, capabilities: Capabilities) -> Record {
    let protocol = match (device.node_type, device.ports.first().map(|port| port.link)) {
        (NodeType::Usnic | NodeType::UsnicUdp, _) => Some("usnic"),
        (NodeType::Unspecified, _) | (_, None) => None,
        (_, Some(Link::Infiniband)) => Some("ib"),
        (_, Some(Link::Roce)) => Some("roce"),
        (_, Some(Link::Iwarp)) => Some("iw"),
    };
    let mut record = handle(indexed)
        .with_u32(attribute::PORT_INDEX, device.ports.len() as u32)
        .with_u64(attribute::CAP_FLAGS, capabilities(device))
        .with_u64(attribute::NODE_GUID, device.node_guid.0)
        .with_u64(attribute::SYS_IMAGE_GUID, device.sys_image_guid.0)
        .with(attribute::DEV_NODE_TYPE, [device.node_type as u8])
        .with(attribute::DEV_DIM, [0]);
    if !device.identity.fw_ver.is_empty() {
        record = record.with_text(attribute::FW_VERSION, &device.identity.fw_ver);
    }
    if let Some(protocol) = protocol {
        record = record.with_text(attribute::DEV_PROTOCOL, protocol);
    }
    record
}

fn port_record(device: Indexed<'_>, number: u32, port: &Port) -> Record {
    let mut record = handle(device).with_u32(attribute::PORT_INDEX, number);
    if port.link == Link::Infiniband {
        let gid = port.gid(0).map_or(0, |entry| u128::from_be_bytes(entry.gid.0));
        record = record
            .with_u64(attribute::CAP_FLAGS, port.cap_flags)
            .with_u64(attribute::SUBNET_PREFIX, (gid >> 64) as u64)
            .with_u32(attribute::LID, port.lid.0)
            .with_u32(attribute::SM_LID, port.sm_lid.0)
            .with(attribute::LMC, [port.lmc]);
    }
    if let Some(netdev) = &port.netdev {
        record = record.with_u32(attribute::NDEV_INDEX, netdev.ifindex).with_text(attribute::NDEV_NAME, &netdev.name);
    }
    record.with(attribute::PORT_STATE, [port.state as u8]).with(attribute::PORT_PHYS_STATE, [port.phys_state()])
}

/// Devices are shared among network namespaces, and a fork needs no protection.
fn system_record() -> Record {
    Record::default().with(attribute::NETNS_MODE, [1]).with(attribute::COPY_ON_FORK, [1])
}
