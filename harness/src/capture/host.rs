//! What is known about a captured host, whichever source it came from.

use std::collections::HashSet;
use std::net::IpAddr;

use fabric::address::{Gid, Guid, Lid, Pkey};
use fabric::topology::{Cdev, GidType, InterfaceAddress, IpRoute, Link, VlanId, is_link_local};

use super::pasted::Attributes;

/// A host. `None` stands for an attribute that is missing, unreadable or senseless.
#[derive(Clone, Debug, Default)]
pub struct Host {
    pub name: Option<String>,
    /// `None` is unlimited, or unknown.
    pub memlock: Option<u64>,
    /// What could not be found out, about no device in particular.
    pub notes: Vec<String>,
    /// In the order of their `uverbsN`, then of their names.
    pub devices: Vec<Device>,
}

/// One entry of `class/infiniband`.
#[derive(Clone, Debug, Default)]
pub struct Device {
    pub name: String,
    /// The kernel's `rdma_node_type`.
    pub node_type: Option<u8>,
    pub node_guid: Option<Guid>,
    pub sys_image_guid: Option<Guid>,
    pub node_desc: Option<String>,
    pub fw_ver: Option<String>,
    pub board_id: Option<String>,
    pub hca_type: Option<String>,
    pub hw_rev: Option<u32>,
    pub pci: Pci,
    pub uverbs: Option<Uverbs>,
    pub ports: Vec<Port>,
    pub cdev: Option<Cdev>,
    pub has_provider: Option<bool>,
    pub devinfo: Attributes,
    /// What was assumed or left out in reading it.
    pub notes: Vec<String>,
}

/// The function that a device's `device` link leads to.
#[derive(Clone, Debug, Default)]
pub struct Pci {
    pub address: Option<String>,
    pub driver: Option<String>,
    pub vendor: Option<u16>,
    pub device: Option<u16>,
    pub subsystem_vendor: Option<u16>,
    pub subsystem_device: Option<u16>,
    pub numa_node: Option<i32>,
    pub gigatransfers: Option<f32>,
    pub lanes: Option<u8>,
    /// The address of its physical function, if it is a virtual one.
    pub physfn: Option<String>,
    /// The address that each `virtfnN` link leads to, by its N.
    pub virtfns: Vec<(u8, String)>,
    pub sriov_totalvfs: Option<u32>,
    pub sriov_numvfs: Option<u32>,
    pub vf_device: Option<u16>,
}

/// A device's entry in `class/infiniband_verbs`.
#[derive(Clone, Copy, Debug)]
pub struct Uverbs {
    /// The N of `uverbsN`.
    pub number: u32,
    pub abi_version: Option<u32>,
}

/// One entry of a device's `ports`.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub number: u8,
    /// An `ibv_port_state`.
    pub state: Option<u8>,
    pub phys_state: Option<u8>,
    pub link_layer: Option<String>,
    pub rate: Option<String>,
    pub lid: Option<Lid>,
    pub sm_lid: Option<Lid>,
    pub lmc: Option<u8>,
    pub cap_mask: Option<u32>,
    pub gid_table_len: Option<u32>,
    /// The slots that are in use.
    pub gids: Vec<GidSlot>,
    /// The whole table.
    pub pkeys: Option<Vec<Pkey>>,
    pub netdev: Option<Netdev>,
    /// The VLANs on `netdev`. Each has a tag of its own.
    pub vlans: Vec<Netdev>,
    pub grh_required: bool,
    pub devinfo: Attributes,
    /// What was assumed or left out in reading it.
    pub notes: Vec<String>,
}

/// A used slot of a GID table.
#[derive(Clone, Debug)]
pub struct GidSlot {
    pub index: u32,
    pub gid: Gid,
    pub kind: GidType,
    pub netdev: Option<String>,
}

/// The network interface of a port.
#[derive(Clone, Debug, Default)]
pub struct Netdev {
    /// Empty if only its addresses are known.
    pub name: String,
    /// IPoIB has none.
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u32>,
    pub vlan: Option<VlanId>,
    pub bond_links: Vec<String>,
    pub routes: Vec<IpRoute>,
    pub addresses: Vec<InterfaceAddress>,
    /// Whether some address came from a GID, which has no prefix length.
    pub has_guessed_prefix: bool,
    /// Whether `vlan` is a guess: sysfs shows no tag.
    pub has_guessed_tag: bool,
}

impl Device {
    /// What notes call it. A pasted text may start after the name.
    pub fn title(&self) -> &str {
        if self.name.is_empty() { "the first device" } else { &self.name }
    }

    /// What one of this device's ports speaks. Kernels before 2.6.37 had no `link_layer`, and no RoCE.
    pub fn link(&self, port: &Port) -> Link {
        const RNIC: u8 = 4;
        match port.link_layer.as_deref() {
            _ if self.node_type == Some(RNIC) => Link::Iwarp,
            Some("Ethernet") => Link::Roce,
            _ => Link::Infiniband,
        }
    }

    /// Whether the GIDs of this port are IP addresses. Those of usNIC, node types 5 and 6, are not.
    pub fn has_ip_gids(&self, port: &Port) -> bool {
        self.link(port) == Link::Roce && !matches!(self.node_type, Some(5 | 6))
    }
}

impl Port {
    /// The port's own interface, and then its VLANs.
    pub fn netdevs(&self) -> impl Iterator<Item = &Netdev> {
        self.netdev.iter().chain(&self.vlans)
    }

    pub fn netdevs_mut(&mut self) -> impl Iterator<Item = &mut Netdev> {
        self.netdev.iter_mut().chain(&mut self.vlans)
    }

    /// The VLAN that one of its GIDs is on.
    pub fn vlan_of(&self, slot: &GidSlot) -> Option<VlanId> {
        self.vlans.iter().find(|vlan| slot.netdev.as_ref() == Some(&vlan.name))?.vlan
    }
}

impl Netdev {
    fn put_first(&mut self, addresses: impl Iterator<Item = IpAddr>, known: &[InterfaceAddress]) {
        let first = addresses.map(|address| {
            known.iter().copied().find(|entry| entry.address == address).unwrap_or_else(|| {
                self.has_guessed_prefix |= !is_link_local(address);
                InterfaceAddress { address, prefix_len: if address.is_ipv4() { 24 } else { 64 } }
            })
        });
        let mut seen = HashSet::new();
        let all = first.chain(std::mem::take(&mut self.addresses));
        self.addresses = all.filter(|entry| seen.insert(entry.address)).collect();
    }
}

impl Host {
    /// Puts the addresses that RoCE GIDs stand for on their ports' netdevs, in the table's order and before any others.
    /// Their prefix lengths come from `known`, or else are the usual ones.
    pub fn add_gid_addresses(&mut self, known: &[InterfaceAddress]) {
        for device in &mut self.devices {
            for index in 0..device.ports.len() {
                let has_ip_gids = device.has_ip_gids(&device.ports[index]);
                let port = &mut device.ports[index];
                if !has_ip_gids || port.gids.is_empty() {
                    continue;
                }
                port.netdev.get_or_insert_default();
                let gids: Vec<_> = port.gids.iter().map(|slot| (port.vlan_of(slot), slot.gid.to_ip())).collect();
                for netdev in port.netdevs_mut() {
                    let tag = netdev.vlan;
                    netdev.put_first(gids.iter().filter(|(vlan, _)| *vlan == tag).map(|(_, address)| *address), known);
                }
            }
        }
    }
}
