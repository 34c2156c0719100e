//! Reads what a sysfs tree says about a host's RDMA devices. Partial, old and odd trees are read as far as they go.

use std::collections::HashSet;
use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::net::Ipv6Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use fabric::address::{Gid, Lid, Pkey};
use fabric::spelling;
use fabric::topology::{GidType, VlanId};
use fabric::topology_file::MAX_VLANS;

use super::host::{Device, GidSlot, Host, Netdev, Pci, Port, Uverbs};

impl Host {
    /// Reads `root`: `/sys`, a copy of it, a directory that holds such a copy, or a copy of `class/infiniband` alone.
    ///
    /// # Errors
    /// If `root` can't be read. A tree without RDMA devices is a host without any.
    pub fn read(root: &Path) -> io::Result<Self> {
        fs::read_dir(root)?;
        let fence = if root == Path::new("/sys") { None } else { Some(root.canonicalize()?) };
        let top = Folder { path: root.to_owned(), fence: fence.as_deref() };
        let is_device = |folder: &Folder| ["ports", "node_guid", "fw_ver"].iter().any(|name| folder.has(name));
        let devices = ["class/infiniband", "sys/class/infiniband", "infiniband", "."].iter().find_map(|place| {
            let class = top.join(place);
            let entries = class.names().into_iter().map(|name| (class.join(&name), name));
            let devices: Vec<_> = entries.filter(|(folder, _)| is_device(folder)).collect();
            (!devices.is_empty()).then(|| (class.join(".."), devices))
        });
        let Some((classes, devices)) = devices else { return Ok(Self::default()) };
        let mut devices: Vec<_> = devices.into_iter().map(|(folder, name)| device(&folder, name, &classes)).collect();
        devices.sort_by_key(|device| device.uverbs.map_or(u32::MAX, |uverbs| uverbs.number));
        Ok(Self { devices, ..Self::default() })
    }
}

/// A directory of the tree, which need not exist.
struct Folder<'a> {
    path: PathBuf,
    /// A copied tree is somebody else's: its links must not lead to this machine's files.
    fence: Option<&'a Path>,
}

impl Folder<'_> {
    fn join(&self, name: &str) -> Self {
        Self { path: self.path.join(name), fence: self.fence }
    }

    fn inside(&self, name: &str) -> Option<PathBuf> {
        let path = self.path.join(name);
        match self.fence {
            Some(fence) => path.canonicalize().ok().filter(|path| path.starts_with(fence)),
            None => Some(path),
        }
    }

    fn has(&self, name: &str) -> bool {
        self.inside(name).is_some_and(|path| path.exists())
    }

    /// The entries' names, sorted.
    fn names(&self) -> Vec<String> {
        let entries = self.inside(".").and_then(|path| path.read_dir().ok()).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The entries whose names are numbers, in their order.
    fn numbered<T: std::str::FromStr + Ord>(&self) -> Vec<T> {
        let mut numbers: Vec<T> = self.names().iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort();
        numbers.dedup();
        numbers
    }

    /// An attribute is at most a page long. Archivers that believe its stated size pad it with NULs.
    fn text(&self, name: &str) -> Option<String> {
        let path = self.inside(name).filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        file.take(4096).read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?);
        Some(text.trim_end_matches(['\r', '\n']).to_owned())
    }

    fn parsed<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        parse(self.text(name)?.trim())
    }

    /// A number, or the one at the start of a value such as `4: ACTIVE`.
    fn number<T: TryFrom<u64>>(&self, name: &str) -> Option<T> {
        self.parsed(name, |text| spelling::number(text.split(':').next()?)?.try_into().ok())
    }

    /// The last component of a link's target, which need not have been copied.
    fn link_name(&self, name: &str) -> Option<String> {
        Some(fs::read_link(self.inside(".")?.join(name)).ok()?.file_name()?.to_str()?.to_owned())
    }

    fn uevent(&self, key: &str) -> Option<String> {
        self.text("uevent")?.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
    }
}

fn device(folder: &Folder, name: String, classes: &Folder) -> Device {
    let function = folder.join("device");
    let uverbs = [function.join("infiniband_verbs"), classes.join("infiniband_verbs")].iter().find_map(|class| {
        let entry = class.names().into_iter().find(|entry| class.join(entry).text("ibdev").as_ref() == Some(&name))?;
        let number = entry.strip_prefix("uverbs")?.parse().ok()?;
        Some(Uverbs { number, abi_version: class.join(&entry).number("abi_version") })
    });
    let virtfn = |link: &String| Some((link.strip_prefix("virtfn")?.parse().ok()?, function.link_name(link)?));
    let mut device = Device {
        name,
        node_type: folder.number("node_type"),
        node_guid: folder.parsed("node_guid", spelling::guid),
        sys_image_guid: folder.parsed("sys_image_guid", spelling::guid),
        node_desc: folder.text("node_desc"),
        fw_ver: folder.text("fw_ver"),
        board_id: folder.text("board_id"),
        hca_type: folder.text("hca_type"),
        hw_rev: folder.parsed("hw_rev", |text| u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()),
        pci: Pci {
            address: function.uevent("PCI_SLOT_NAME").or_else(|| folder.link_name("device")),
            driver: function.link_name("driver").or_else(|| function.uevent("DRIVER")),
            vendor: function.number("vendor"),
            device: function.number("device"),
            subsystem_vendor: function.number("subsystem_vendor"),
            subsystem_device: function.number("subsystem_device"),
            numa_node: function.parsed("numa_node", |text| text.parse().ok()),
            gigatransfers: function.parsed("current_link_speed", |text| text.split(' ').next()?.parse().ok()),
            lanes: function.number("current_link_width"),
            physfn: function.link_name("physfn"),
            virtfns: function.names().iter().filter_map(virtfn).collect(),
            sriov_totalvfs: function.number("sriov_totalvfs"),
            sriov_numvfs: function.number("sriov_numvfs"),
            vf_device: function.parsed("sriov_vf_device", spelling::hex_id),
        },
        uverbs,
        ..Device::default()
    };
    for number in folder.join("ports").numbered::<u8>() {
        let mut port = port(&folder.join(&format!("ports/{number}")), number, &device);
        add_netdevs(&mut port, &function.join("net"), &classes.join("net"));
        device.ports.push(port);
    }
    device
}

fn port(folder: &Folder, number: u8, device: &Device) -> Port {
    let gid_indexes = folder.join("gids").numbered::<u16>();
    let mut port = Port {
        number,
        state: folder.number("state"),
        phys_state: folder.number("phys_state"),
        link_layer: folder.parsed("link_layer", |text| Some(text.to_owned())),
        rate: folder.text("rate"),
        lid: folder.number("lid").map(Lid),
        sm_lid: folder.number("sm_lid").map(Lid),
        lmc: folder.number("lid_mask_count"),
        cap_mask: folder.number("cap_mask"),
        gid_table_len: gid_indexes.last().map(|last| u32::from(*last) + 1),
        pkeys: pkeys(&folder.join("pkeys")),
        ..Port::default()
    };
    let has_ip_gids = device.has_ip_gids(&port);
    let slot = |index: u16| {
        let address: Ipv6Addr = folder.parsed(&format!("gids/{index}"), |text| text.parse().ok())?;
        // Some drivers show an empty slot as the subnet prefix alone.
        let has_prefix_only = address.to_bits() as u64 == 0 && address.segments()[0] & 0xff00 == 0xfe00;
        let kind = match folder.text(&format!("gid_attrs/types/{index}")).as_deref() {
            _ if !has_ip_gids => GidType::Ib,
            Some("RoCE v2") => GidType::RoceV2,
            _ => GidType::RoceV1,
        };
        let netdev = folder.text(&format!("gid_attrs/ndevs/{index}")).filter(|name| !name.is_empty());
        let slot = GidSlot { index: index.into(), gid: Gid(address.octets()), kind, netdev };
        (!address.is_unspecified() && !has_prefix_only).then_some(slot)
    };
    if folder.has("counters") || folder.has("hw_counters") {
        port.notes.push("left out the values of the counters, which start from zero".to_owned());
    }
    port.gids = gid_indexes.into_iter().filter_map(slot).collect();
    port
}

/// A slot that is missing from the tree is empty.
fn pkeys(folder: &Folder) -> Option<Vec<Pkey>> {
    let indexes = folder.numbered::<u16>();
    let mut table = vec![Pkey(0); usize::from(*indexes.last()?) + 1];
    for index in indexes {
        table[usize::from(index)] = folder.parsed(&index.to_string(), spelling::pkey).unwrap_or_default();
    }
    Some(table)
}

/// The interface that the port's GIDs name, or else the card's own for that port. Old kernels number it in `dev_id`.
fn own_netdev(port: &Port, of_card: &Folder) -> Option<String> {
    port.gids.iter().find_map(|slot| slot.netdev.clone()).or_else(|| {
        of_card.names().into_iter().find(|name| {
            let folder = of_card.join(name);
            let index = folder.number::<u8>("dev_port").max(folder.number("dev_id")).unwrap_or(0);
            let is_ipoib_child = folder.has("parent");
            Some(index) == port.number.checked_sub(1) && !is_ipoib_child
        })
    })
}

/// Reads the port's own interface, and those on top of it.
fn add_netdevs(port: &mut Port, of_card: &Folder, of_host: &Folder) {
    let Some(own) = own_netdev(port, of_card) else { return };
    let folder_of = |name: &str| if of_host.has(name) { of_host.join(name) } else { of_card.join(name) };
    let mut above: Vec<_> = port.gids.iter().filter_map(|slot| slot.netdev.clone()).collect();
    above.extend(folder_of(&own).names().iter().filter_map(|link| Some(link.strip_prefix("upper_")?.to_owned())));
    above.extend(of_card.names().into_iter().filter(|name| of_card.join(name).text("parent").as_ref() == Some(&own)));
    let mut seen = HashSet::from([own.clone()]);
    for name in above.into_iter().filter(|name| seen.insert(name.clone())) {
        let folder = folder_of(&name);
        let is_free = |id: &VlanId| VlanId::RANGE.contains(&id.0) && port.vlans.iter().all(|it| it.vlan != Some(*id));
        let in_name = name.rsplit_once('.').map(|(_, tag)| tag).or(name.strip_prefix("vlan"));
        let in_name = in_name.and_then(|tag| tag.parse().ok()).map(VlanId).filter(is_free);
        let vlan = match folder.uevent("DEVTYPE").as_deref() {
            _ if port.link_layer.as_deref() != Some("Ethernet") || port.vlans.len() == MAX_VLANS => None,
            Some("vlan") => in_name.or_else(|| VlanId::RANGE.rev().map(VlanId).find(is_free)),
            None if !folder.has("uevent") => in_name,
            _ => None,
        };
        match vlan {
            Some(_) => port.vlans.push(Netdev { vlan, has_guessed_tag: true, ..netdev(&folder, name) }),
            None => port.notes.push(format!("left out the interface {name}; its GIDs, if any, are {own}'s")),
        }
    }
    let folder = folder_of(&own);
    if folder.number::<i32>("flags").is_some_and(|flags| flags & libc::IFF_UP == 0) {
        port.notes.push(format!("{own} was set down, which the fault netdev-down does"));
    }
    port.netdev = Some(netdev(&folder, own));
}

fn netdev(folder: &Folder, name: String) -> Netdev {
    Netdev {
        name,
        mac: folder.parsed("address", spelling::mac),
        mtu: folder.number("mtu"),
        bond_links: folder.text("bonding/slaves").unwrap_or_default().split_whitespace().map(str::to_owned).collect(),
        ..Netdev::default()
    }
}
