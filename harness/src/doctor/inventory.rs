//! The RDMA devices as the kernel shows them, read the way any program would, so that a node looks like a host.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use fabric::topology::InterfaceAddress;
use nix::sys::socket::SockaddrStorage;
use serde::Serialize;

/// One entry of `class/infiniband`.
#[derive(Clone, Debug, Serialize)]
pub struct Device {
    pub name: String,
    /// As the kernel words it: `CA`, `RNIC`, `usNIC UDP`, ...
    pub node_type: String,
    pub node_guid: String,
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
    /// `InfiniBand`, `RoCE`, `iWARP`, or the kernel's word for anything else.
    pub link: String,
    /// `ACTIVE`, `INIT`, `DOWN`, ...
    pub state: String,
    pub physical_state: String,
    pub rate: String,
    pub lid: u32,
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
    pub version: Option<String>,
    pub netdev: Option<String>,
}

fn as_text<S: serde::Serializer>(addresses: &[InterfaceAddress], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(addresses.iter().map(ToString::to_string))
}

/// A sysfs directory. What can't be read is absent, as the attributes of an empty GID slot are.
struct Directory(PathBuf);

impl Directory {
    fn at(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    fn text(&self, file: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.0.join(file)).ok()?.trim().to_owned())
    }

    /// The name in an attribute like `4: ACTIVE`.
    fn named(&self, file: &str) -> String {
        let text = self.text(file).unwrap_or_else(|| "unknown".into());
        text.split_once(": ").map_or(text.as_str(), |(_, name)| name).to_owned()
    }

    fn number(&self, file: &str) -> Option<u32> {
        let text = self.text(file)?;
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
    }

    fn link_name(&self, link: &str) -> Option<String> {
        Some(fs::read_link(self.0.join(link)).ok()?.file_name()?.to_string_lossy().into_owned())
    }

    /// The entries, with `x2` before `x10`.
    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort_by_cached_key(|name| {
            (name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(), name.len(), name.clone())
        });
        names
    }
}

/// The tree that libibverbs reads.
fn sysfs() -> Directory {
    Directory(std::env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from))
}

/// Whether a file in `/dev` is a character device.
pub fn is_device_node(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_char_device())
}

/// Every device, with nothing known yet of what libibverbs makes of it.
pub fn devices() -> Vec<Device> {
    let (class, verbs) = (sysfs().at("class/infiniband"), sysfs().at("class/infiniband_verbs"));
    let owners: Vec<_> = verbs.names().into_iter().map(|uverbs| (verbs.at(&uverbs).text("ibdev"), uverbs)).collect();
    let addresses = addresses();
    let device = |name: String| {
        let directory = class.at(&name);
        let uverbs = owners.iter().find(|(owner, _)| owner.as_ref() == Some(&name));
        let device_node = uverbs.map(|(_, uverbs)| Path::new("/dev/infiniband").join(uverbs));
        let numbers: Vec<u8> = directory.at("ports").names().iter().filter_map(|name| name.parse().ok()).collect();
        Device {
            node_type: directory.named("node_type"),
            node_guid: directory.text("node_guid").unwrap_or_default(),
            kernel_driver: directory.link_name("device/driver"),
            has_device_node: device_node.as_deref().is_some_and(is_device_node),
            device_node,
            listed: false,
            provider: None,
            ports: numbers.iter().map(|&number| port(&directory, number, numbers.len() == 1, &addresses)).collect(),
            name,
        }
    };
    class.names().into_iter().map(device).collect()
}

fn port(device: &Directory, number: u8, is_only: bool, addresses: &[(String, InterfaceAddress)]) -> Port {
    let directory = device.at(format!("ports/{number}"));
    // Kernels before 2.6.37 have no `link_layer`, and only InfiniBand and iWARP.
    let layer = directory.text("link_layer").unwrap_or_else(|| "InfiniBand".into());
    let link = match (device.named("node_type").as_str(), layer.as_str()) {
        ("RNIC", _) => "iWARP".into(),
        ("CA", "Ethernet") => "RoCE".into(),
        _ => layer,
    };
    let gid = |slot: String| {
        let gid: Ipv6Addr = directory.at("gids").text(&slot)?.parse().ok()?;
        // An unused InfiniBand slot still shows the subnet prefix.
        let is_used = if link == "InfiniBand" { gid.to_bits() as u64 != 0 } else { !gid.is_unspecified() };
        let attribute = |kind: &str| directory.at("gid_attrs").at(kind).text(&slot).filter(|_| link == "RoCE");
        let index = slot.parse().ok().filter(|_| is_used)?;
        Some(Gid {
            index,
            gid,
            version: attribute("types").map(|kind| kind.replace("IB/", "")),
            netdev: attribute("ndevs"),
        })
    };
    let gids: Vec<_> = directory.at("gids").names().into_iter().filter_map(gid).collect();

    let card = device.at("device/net");
    let on_this_port = |name: &String| {
        // IPoIB gave its port in `dev_id` before it had a `dev_port`.
        let index =
            ["dev_port", "dev_id"].iter().filter_map(|file| card.at(name).number(file)).find(|&index| index != 0);
        is_only || index.unwrap_or(0) + 1 == u32::from(number)
    };
    let mut names: Vec<_> = gids.iter().filter_map(|gid| gid.netdev.clone()).collect();
    if names.is_empty() {
        names.extend(card.names().into_iter().filter(on_this_port).chain(device.text("parent")));
        // Bonds and VLANs on top hold the addresses.
        let above: Vec<_> = names.iter().flat_map(|name| sysfs().at("class/net").at(name).names()).collect();
        names.extend(above.iter().filter_map(|entry| Some(entry.strip_prefix("upper_")?.to_owned())));
    }
    names.sort();
    names.dedup();
    let netdev = |name: String| Netdev {
        addresses: addresses.iter().filter(|(owner, _)| *owner == name).map(|&(_, address)| address).collect(),
        name,
    };
    Port {
        port: number,
        state: directory.named("state"),
        physical_state: directory.named("phys_state"),
        rate: directory.text("rate").unwrap_or_default(),
        lid: directory.number("lid").unwrap_or(0),
        netdevs: names.into_iter().map(netdev).collect(),
        gids,
        link,
    }
}

/// Every address but the IPv6 link-local ones, with its interface.
fn addresses() -> Vec<(String, InterfaceAddress)> {
    let ip = |socket: SockaddrStorage| {
        let v4 = socket.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        v4.or_else(|| socket.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip())))
    };
    let entry = |entry: nix::ifaddrs::InterfaceAddress| {
        let address = ip(entry.address?).filter(|ip| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local()))?;
        let prefix_len = match ip(entry.netmask?)? {
            IpAddr::V4(mask) => mask.to_bits().leading_ones(),
            IpAddr::V6(mask) => mask.to_bits().leading_ones(),
        };
        // An alias is labelled like `eth1:0`.
        let name = entry.interface_name.split(':').next()?.to_owned();
        Some((name, InterfaceAddress { address, prefix_len: prefix_len as u8 }))
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(entry).collect()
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
    let bus = sysfs().at("bus/pci/devices");
    let card = |address: String| {
        let driver = bus.at(&address).link_name("driver")?;
        MODULES.iter().find(|(base, _)| *base == driver).map(|&(_, module)| (address, module))
    };
    bus.names().into_iter().filter_map(card).collect()
}
