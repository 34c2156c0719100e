//! The RDMA devices as the kernel shows them, read the way any program would, so that a node looks like a host.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv6Addr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use fabric::topology::is_link_local;
use fabric::topology::{GidType, InterfaceAddress, Link};
use serde::Serialize;

use crate::capture::host::{self, Host};
use crate::capture::live;

/// One entry of `class/infiniband`.
#[derive(Clone, Debug, Serialize)]
pub struct Device {
    pub name: String,
    /// As the kernel words it: `CA`, `RNIC`, `usNIC UDP`, ...
    pub node_type: &'static str,
    pub node_guid: Option<String>,
    /// The driver of its PCI function.
    pub kernel_driver: Option<String>,
    /// Where its `uverbsN` belongs. Absent without the `ib_uverbs` module.
    pub device_node: Option<PathBuf>,
    pub has_device_node: bool,
    /// Whether `ibv_get_device_list` has it.
    pub listed: bool,
    /// The library that serves it, once it has been opened.
    pub provider: Option<PathBuf>,
    pub ports: Vec<Port>,
}

/// One port.
#[derive(Clone, Debug, Serialize)]
pub struct Port {
    pub port: u8,
    /// `InfiniBand`, `RoCE`, `iWARP`, `Ethernet` (usNIC) or `unspecified` (EFA).
    pub link: &'static str,
    /// `ACTIVE`, `INIT`, `DOWN`, ...
    pub state: &'static str,
    pub physical_state: &'static str,
    pub rate: Option<String>,
    pub lid: u16,
    pub netdevs: Vec<Netdev>,
    /// The used slots of its GID table.
    pub gids: Vec<Gid>,
}

/// A network interface on a port.
#[derive(Clone, Debug, Serialize)]
pub struct Netdev {
    pub name: String,
    /// All but the IPv6 link-local ones.
    #[serde(serialize_with = "as_text")]
    pub addresses: Vec<InterfaceAddress>,
}

/// A used slot of a GID table.
#[derive(Clone, Debug, Serialize)]
pub struct Gid {
    pub index: u32,
    pub gid: Ipv6Addr,
    /// `RoCE v1` or `RoCE v2`, on RoCE.
    pub version: Option<&'static str>,
    pub netdev: Option<String>,
}

fn as_text<S: serde::Serializer>(addresses: &[InterfaceAddress], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(addresses.iter().map(ToString::to_string))
}

/// The kernel's words for its numbers, from 1 on.
const NODE_TYPES: [&str; 7] = ["CA", "switch", "router", "RNIC", "usNIC", "usNIC UDP", "unspecified"];
const STATES: [&str; 5] = ["DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"];
const PHYSICAL_STATES: [&str; 7] =
    ["Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery", "Phy Test"];

fn word(words: &[&'static str], number: Option<u8>) -> &'static str {
    number.and_then(|number| words.get(usize::from(number).checked_sub(1)?)).unwrap_or(&"unknown")
}

/// The tree that libibverbs reads.
fn sysfs() -> PathBuf {
    std::env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from)
}

/// The entries of a directory, sorted; none if it can't be read.
pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.to_owned())
}

/// Whether a file in `/dev` is a character device.
pub fn is_device_node(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_char_device())
}

/// Every device, with nothing known yet of what libibverbs makes of it.
pub fn devices() -> Vec<Device> {
    let mut addresses = live::interface_addresses();
    addresses.retain(|(_, address)| !is_link_local(address.address));
    let device = |device: &host::Device| {
        let device_node = device.uverbs.map(|uverbs| PathBuf::from(format!("/dev/infiniband/uverbs{}", uverbs.number)));
        Device {
            name: device.name.clone(),
            node_type: word(&NODE_TYPES, device.node_type),
            node_guid: device.node_guid.map(|guid| guid.to_string()),
            kernel_driver: device.pci.driver.clone(),
            has_device_node: device_node.as_deref().is_some_and(is_device_node),
            device_node,
            listed: false,
            provider: None,
            ports: device.ports.iter().map(|read| port(device, read, &addresses)).collect(),
        }
    };
    Host::read(&sysfs()).unwrap_or_default().devices.iter().map(device).collect()
}

fn port(device: &host::Device, port: &host::Port, addresses: &[(String, InterfaceAddress)]) -> Port {
    let gid = |slot: &host::GidSlot| {
        let version = match slot.kind {
            GidType::Ib => None,
            GidType::RoceV1 => Some("RoCE v1"),
            GidType::RoceV2 => Some("RoCE v2"),
        };
        Gid { index: slot.index, gid: slot.gid.0.into(), version, netdev: slot.netdev.clone() }
    };
    let netdev = |name: String| Netdev {
        addresses: addresses.iter().filter(|(owner, _)| *owner == name).map(|&(_, address)| address).collect(),
        name,
    };
    Port {
        port: port.number,
        link: match (device.link(port), port.link_layer.as_deref()) {
            (Link::Iwarp, _) => "iWARP",
            (Link::Roce, _) if device.has_ip_gids(port) => "RoCE",
            (Link::Roce, _) => "Ethernet",
            (Link::Infiniband, None | Some("InfiniBand")) => "InfiniBand",
            (Link::Infiniband, _) => "unspecified",
        },
        state: word(&STATES, port.state),
        physical_state: word(&PHYSICAL_STATES, port.phys_state),
        rate: port.rate.clone(),
        lid: port.lid.map_or(0, |lid| lid.0),
        netdevs: netdev_names(device, port).into_iter().map(netdev).collect(),
        gids: port.gids.iter().map(gid).collect(),
    }
}

/// The port's own interface, and the bonds, VLANs and IPoIB partitions on top of it, which may hold the addresses.
fn netdev_names(device: &host::Device, port: &host::Port) -> BTreeSet<String> {
    let parent = |directory: &Path| Some(fs::read_to_string(directory.join("parent")).ok()?.trim().to_owned());
    let mut names: BTreeSet<_> = port.gids.iter().filter_map(|slot| slot.netdev.clone()).collect();
    // A software device has no card, and names its interface itself.
    let own = port.netdev.as_ref().map(|netdev| netdev.name.clone());
    if let Some(own) = own.or_else(|| parent(&sysfs().join("class/infiniband").join(&device.name))) {
        let is_above =
            |other: &PathBuf| other.join(format!("lower_{own}")).exists() || parent(other) == Some(own.clone());
        names.extend(
            entries(&sysfs().join("class/net")).into_iter().filter(is_above).filter_map(|path| file_name(&path)),
        );
        names.insert(own);
    }
    names
}

/// The PCI functions that could do RDMA, each with the module that would make it so.
pub fn idle_cards() -> Vec<(String, &'static str)> {
    const MODULES: [(&str, &str); 6] = [
        ("mlx4_core", "mlx4_ib"),
        ("mlx5_core", "mlx5_ib"),
        ("bnxt_en", "bnxt_re"),
        ("cxgb4", "iw_cxgb4"),
        ("ice", "irdma"),
        ("qede", "qedr"),
    ];
    let card = |function: PathBuf| {
        let driver = fs::read_link(function.join("driver")).ok()?;
        Some((file_name(&function)?, MODULES.iter().find(|(base, _)| driver.ends_with(base))?.1))
    };
    entries(&sysfs().join("bus/pci/devices")).into_iter().filter_map(card).collect()
}
