//! RDMA netlink: the kernel's `nldev` answers about the node's devices.

mod framing;

use fabric::control::{Reply, Request};
use fabric::topology::{Device, Link, Node, NodeType, Port};
use fabric::{VerbError, expect_reply, verb_error};
use netlink_packet_core::NlasIterator;

pub use framing::{Record, exchange};

use crate::{driver, membership, sys, verbs};

/// The number of every device file, 1:3, in the kernel's encoding.
const DEVICE_NUMBER: u64 = 1 << 8 | 3;

/// A message's type is its client's number, then this many bits of command.
const COMMAND_BITS: u32 = 10;

/// The datagrams that the kernel would send to the socket at `port_id` in answer to one datagram.
pub fn answer(request: &[u8], port_id: u32) -> Result<Vec<Vec<u8>>, VerbError> {
    let membership = membership::current().ok_or_else(|| verb_error!(ENODEV, "the process is in no fabric"))?;
    let node = expect_reply!(membership.ask(&Request::Node)?, Reply::Node)?;
    Ok(exchange(request, port_id, |kind, is_dump, attributes| {
        Ok((kind, Query { node: &node, attributes, is_dump }.serve(kind)?))
    }))
}

/// A device with its index.
type Indexed<'a> = (u32, &'a Device);

/// One request. A failure is the errno of its acknowledgement.
struct Query<'a> {
    node: &'a Node,
    attributes: &'a [u8],
    is_dump: bool,
}

impl<'a> Query<'a> {
    fn serve(&self, kind: u16) -> Result<Vec<Record>, i32> {
        if u32::from(kind) >> COMMAND_BITS != sys::RDMA_NL_NLDEV {
            return Err(libc::EINVAL);
        }
        match (u32::from(kind) & ((1 << COMMAND_BITS) - 1), self.is_dump) {
            (sys::RDMA_NLDEV_CMD_GET, true) => Ok(self.devices().map(device_record).collect()),
            (sys::RDMA_NLDEV_CMD_GET, false) => Ok(vec![device_record(self.device()?)]),
            (sys::RDMA_NLDEV_CMD_PORT_GET, _) => self.ports(),
            (sys::RDMA_NLDEV_CMD_GET_CHARDEV, false) => Ok(vec![self.device_file()?]),
            (sys::RDMA_NLDEV_CMD_SYS_GET, false) => Ok(vec![system_record()]),
            (
                sys::RDMA_NLDEV_CMD_SET
                | sys::RDMA_NLDEV_CMD_NEWLINK
                | sys::RDMA_NLDEV_CMD_DELLINK
                | sys::RDMA_NLDEV_CMD_SYS_SET,
                _,
            ) => Err(libc::EPERM),
            _ => Err(libc::EOPNOTSUPP),
        }
    }

    fn attribute(&self, kind: u32) -> Result<&'a [u8], i32> {
        let mut attributes = NlasIterator::new(self.attributes).map_while(Result::ok);
        let found = attributes.find(|attribute| u32::from(attribute.kind()) == kind).ok_or(libc::EINVAL)?;
        let length = usize::from(found.length());
        found.into_inner().get(size_of::<libc::nlattr>()..length).ok_or(libc::EINVAL)
    }

    fn number(&self, kind: u32) -> Result<u32, i32> {
        self.attribute(kind)?.try_into().map(u32::from_ne_bytes).map_err(|_| libc::EINVAL)
    }

    fn devices(&self) -> impl Iterator<Item = Indexed<'a>> + use<'a> {
        (0..).zip(&self.node.devices).filter(|(_, device)| device.present)
    }

    /// The device that the request names.
    fn device(&self) -> Result<Indexed<'a>, i32> {
        let wanted = self.number(sys::RDMA_NLDEV_ATTR_DEV_INDEX)?;
        self.devices().find(|&(index, _)| index == wanted).ok_or(libc::EINVAL)
    }

    fn ports(&self) -> Result<Vec<Record>, i32> {
        let device = self.device()?;
        let wanted = if self.is_dump { None } else { Some(self.number(sys::RDMA_NLDEV_ATTR_PORT_INDEX)?) };
        let ports = (1..).zip(&device.1.ports).filter(|&(number, _)| wanted.is_none_or(|wanted| wanted == number));
        let records: Vec<_> = ports.map(|(number, port)| port_record(device, number, port)).collect();
        if records.is_empty() { Err(libc::EINVAL) } else { Ok(records) }
    }

    fn device_file(&self) -> Result<Record, i32> {
        let client = self.attribute(sys::RDMA_NLDEV_ATTR_CHARDEV_TYPE)?;
        let (record, name, abi) = match client.strip_suffix(b"\0").unwrap_or(client) {
            b"rdma_cm" => (Record::default(), "rdma_cm".into(), sys::RDMA_USER_CM_ABI_VERSION),
            b"uverbs" => {
                let (index, device) = self.device()?;
                // librxe matches any device named like `rxe0`. Only an ABI that it doesn't speak keeps it away.
                let abi = if device.has_provider { device.identity.uverbs_abi } else { u32::MAX };
                let record = Record::default().with_u32(sys::RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, driver::DRIVER_ID);
                (record, format!("uverbs{index}"), abi)
            }
            _ => return Err(libc::ENOENT),
        };
        Ok(record
            .with_u64(sys::RDMA_NLDEV_ATTR_CHARDEV, DEVICE_NUMBER)
            .with_u64(sys::RDMA_NLDEV_ATTR_CHARDEV_ABI, abi)
            .with_text(sys::RDMA_NLDEV_ATTR_CHARDEV_NAME, &name))
    }
}

/// The attributes that start every reply about a device.
fn handle((index, device): Indexed<'_>) -> Record {
    Record::default()
        .with_u32(sys::RDMA_NLDEV_ATTR_DEV_INDEX, index)
        .with_text(sys::RDMA_NLDEV_ATTR_DEV_NAME, &device.name)
}

fn device_record(indexed @ (_, device): Indexed<'_>) -> Record {
    let protocol = match (device.node_type, device.ports.first().map(|port| port.link)) {
        (NodeType::Usnic | NodeType::UsnicUdp, _) => Some("usnic"),
        (NodeType::Unspecified, _) | (_, None) => None,
        (_, Some(Link::Infiniband)) => Some("ib"),
        (_, Some(Link::Roce)) => Some("roce"),
        (_, Some(Link::Iwarp)) => Some("iw"),
    };
    let mut record = handle(indexed)
        .with_u32(sys::RDMA_NLDEV_ATTR_PORT_INDEX, device.ports.len() as u32)
        .with_u64(sys::RDMA_NLDEV_ATTR_CAP_FLAGS, verbs::device_cap_flags(device))
        .with_u64(sys::RDMA_NLDEV_ATTR_NODE_GUID, device.node_guid.0)
        .with_u64(sys::RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, device.sys_image_guid.0)
        .with(sys::RDMA_NLDEV_ATTR_DEV_NODE_TYPE, [device.node_type as u8])
        .with(sys::RDMA_NLDEV_ATTR_DEV_DIM, [0]);
    if !device.identity.fw_ver.is_empty() {
        record = record.with_text(sys::RDMA_NLDEV_ATTR_FW_VERSION, &device.identity.fw_ver);
    }
    if let Some(protocol) = protocol {
        record = record.with_text(sys::RDMA_NLDEV_ATTR_DEV_PROTOCOL, protocol);
    }
    record
}

fn port_record(device: Indexed<'_>, number: u32, port: &Port) -> Record {
    let mut record = handle(device).with_u32(sys::RDMA_NLDEV_ATTR_PORT_INDEX, number);
    if port.link == Link::Infiniband {
        let gid = port.gid(0).map_or(0, |entry| u128::from_be_bytes(entry.gid.0));
        record = record
            .with_u64(sys::RDMA_NLDEV_ATTR_CAP_FLAGS, port.cap_flags)
            .with_u64(sys::RDMA_NLDEV_ATTR_SUBNET_PREFIX, (gid >> 64) as u64)
            .with_u32(sys::RDMA_NLDEV_ATTR_LID, port.lid.0)
            .with_u32(sys::RDMA_NLDEV_ATTR_SM_LID, port.sm_lid.0)
            .with(sys::RDMA_NLDEV_ATTR_LMC, [port.lmc]);
    }
    if let Some(netdev) = &port.netdev {
        record = record
            .with_u32(sys::RDMA_NLDEV_ATTR_NDEV_INDEX, netdev.ifindex)
            .with_text(sys::RDMA_NLDEV_ATTR_NDEV_NAME, &netdev.name);
    }
    record
        .with(sys::RDMA_NLDEV_ATTR_PORT_STATE, [port.state as u8])
        .with(sys::RDMA_NLDEV_ATTR_PORT_PHYS_STATE, [port.phys_state()])
}

/// Devices are shared among network namespaces, and a fork needs no protection, because nothing is pinned.
fn system_record() -> Record {
    Record::default().with(sys::RDMA_NLDEV_SYS_ATTR_NETNS_MODE, [1]).with(sys::RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, [1])
}
