//! The PCI hierarchy: one root, a bridge for each bus, and the cards' functions behind them.

use std::fs;

use fabric::topology::{Device, Link, Node, Pci, PciAddress, Sriov};

use super::tree::{Directory, Tree};

/// The GT/s of each PCI Express generation.
pub const LINK_SPEEDS: [&str; 6] = ["2.5", "5.0", "8.0", "16.0", "32.0", "64.0"];

const BRIDGE: u32 = 0x06_0400;
const ETHERNET_CONTROLLER: u32 = 0x02_0000;
const INFINIBAND_CONTROLLER: u32 = 0x02_0700;

/// The generic PCI Express root port that virtual machines have, so that `lspci` knows its name.
const BRIDGE_IDS: (u16, u16) = (0x1b36, 0x000c);

fn root() -> String {
    format!("devices/pci{:04x}:00", PciAddress::DOMAIN)
}

fn bridge_address(bus: u8) -> PciAddress {
    PciAddress { bus: 0, slot: bus % 32, function: bus / 32 }
}

/// The directory of a device's PCI function.
pub fn directory(device: &Device) -> String {
    directory_at(device.pci.address)
}

fn directory_at(address: PciAddress) -> String {
    format!("{}/{}/{address}", root(), bridge_address(address.bus))
}

pub fn add(tree: &mut Tree, node: &Node) {
    tree.at("bus/pci/devices");
    tree.at("bus/pci/drivers");
    tree.at(root());
    for device in &node.devices {
        let (pci, cpus) = (&device.pci, LocalCpus::of(device.pci.numa_node));
        let (vendor, id) = BRIDGE_IDS;
        let bridge = Pci {
            address: bridge_address(pci.address.bus),
            vendor,
            device: id,
            subsystem_vendor: vendor,
            subsystem_device: 0,
            driver: String::new(),
            ..pci.clone()
        };
        function(tree, &format!("{}/{}", root(), bridge.address), &bridge, BRIDGE, &cpus)
            .bytes("config", bridge_config(&bridge, pci.address.bus))
            .text("secondary_bus_number", pci.address.bus)
            .text("subordinate_bus_number", pci.address.bus);

        let is_infiniband = device.ports.iter().all(|port| port.link == Link::Infiniband);
        let class = if is_infiniband { INFINIBAND_CONTROLLER } else { ETHERNET_CONTROLLER };
        let (path, driver) = (directory(device), format!("bus/pci/drivers/{}", pci.driver));
        tree.at(&driver).link(pci.address, &path);
        let mut card = function(tree, &path, pci, class, &cpus);
        card.bytes("config", card_config(pci, class)).link("driver", &driver);
        // The host's own provider for such a card would claim it by this file, and the provider is meant to be missing.
        if device.has_provider {
            card.text("modalias", modalias(pci, class));
        }
        add_virtual_functions(tree, node, pci, class, &cpus);
    }
}

/// Links a physical function with its virtual ones. Those without an RDMA device are bound to `vfio-pci`.
fn add_virtual_functions(tree: &mut Tree, node: &Node, card: &Pci, class: u32, cpus: &LocalCpus) {
    let Sriov::Physical { total_vfs, functions } = &card.sriov else { return };
    let path = directory_at(card.address);
    let routing_id = |at: &PciAddress| u16::from_be_bytes([at.bus, at.slot << 3 | at.function]);
    let distance = |from, to: Option<&PciAddress>| to.map_or(1, |to| routing_id(to).wrapping_sub(routing_id(from)));
    tree.at(&path)
        .text("sriov_totalvfs", total_vfs)
        .text("sriov_numvfs", functions.len())
        .text("sriov_vf_device", format_args!("{:x}", card.vf_device))
        .text("sriov_offset", distance(&card.address, functions.first()))
        .text("sriov_stride", distance(functions.first().unwrap_or(&card.address), functions.get(1)))
        .text("sriov_drivers_autoprobe", 1);
    for (number, &address) in functions.iter().enumerate() {
        let own = directory_at(address);
        if node.devices.iter().all(|device| device.pci.address != address) {
            let pci = Pci { address, device: card.vf_device, driver: "vfio-pci".to_owned(), ..card.clone() };
            let driver = format!("bus/pci/drivers/{}", pci.driver);
            tree.at(&driver).link(address, &own);
            function(tree, &own, &pci, class, cpus)
                .bytes("config", card_config(&pci, class))
                .text("modalias", modalias(&pci, class))
                .link("driver", &driver);
        }
        tree.at(&own).link("physfn", &path);
        tree.at(&path).link(format_args!("virtfn{number}"), &own);
    }
}

/// The attributes that bridges and cards share.
fn function<'a>(tree: &'a mut Tree, path: &str, pci: &Pci, class: u32, cpus: &LocalCpus) -> Directory<'a> {
    tree.at("bus/pci/devices").link(pci.address, path);
    let speed = format!("{} GT/s PCIe", LINK_SPEEDS[usize::from(pci.generation.clamp(1, 6)) - 1]);
    let driver = if pci.driver.is_empty() { String::new() } else { format!("DRIVER={}\n", pci.driver) };
    let uevent = format!(
        "{driver}PCI_CLASS={class:X}\nPCI_ID={:04X}:{:04X}\nPCI_SUBSYS_ID={:04X}:{:04X}\nPCI_SLOT_NAME={}\nMODALIAS={}",
        pci.vendor,
        pci.device,
        pci.subsystem_vendor,
        pci.subsystem_device,
        pci.address,
        modalias(pci, class)
    );
    let mut directory = tree.at(path);
    directory
        .text("vendor", format_args!("{:#06x}", pci.vendor))
        .text("device", format_args!("{:#06x}", pci.device))
        .text("subsystem_vendor", format_args!("{:#06x}", pci.subsystem_vendor))
        .text("subsystem_device", format_args!("{:#06x}", pci.subsystem_device))
        .text("class", format_args!("{class:#08x}"))
        .text("revision", "0x00")
        .text("irq", 0)
        .text("resource", [["0x0000000000000000"; 3].join(" ").as_str(); 7].join("\n"))
        .text("numa_node", pci.numa_node)
        .text("local_cpus", &cpus.mask)
        .text("local_cpulist", &cpus.list)
        .text("current_link_speed", &speed)
        .text("max_link_speed", &speed)
        .text("current_link_width", pci.lanes)
        .text("max_link_width", pci.lanes)
        .text("uevent", uevent)
        .link("subsystem", "bus/pci");
    directory
}

fn modalias(pci: &Pci, class: u32) -> String {
    let [_, base, sub, interface] = class.to_be_bytes();
    let Pci { vendor, device, subsystem_vendor: sv, subsystem_device: sd, .. } = pci;
    format!("pci:v{vendor:08X}d{device:08X}sv{sv:08X}sd{sd:08X}bc{base:02X}sc{sub:02X}i{interface:02X}")
}

/// Configuration space with the common header and a PCI Express capability, where hwloc finds the link's speed.
fn config(pci: &Pci, class: u32, port_type: u16) -> Vec<u8> {
    const EXPRESS: usize = 0x40;
    let link = u16::from(pci.generation) | (u16::from(pci.lanes) << 4);
    let mut space = vec![0; 256];
    for (offset, word) in [
        (0x00, pci.vendor),
        (0x02, pci.device),
        (0x04, 0x0006), // command: memory space, bus master
        (0x06, 0x0010), // status: there is a capability list
        (0x0a, (class >> 8) as u16),
        (0x34, EXPRESS as u16),
        (EXPRESS, 0x0010),
        (EXPRESS + 0x02, 2 | (port_type << 4)),
        (EXPRESS + 0x0c, link),
        (EXPRESS + 0x12, link),
    ] {
        space[offset..offset + 2].copy_from_slice(&word.to_le_bytes());
    }
    space
}

fn card_config(pci: &Pci, class: u32) -> Vec<u8> {
    const ENDPOINT: u16 = 0;
    let mut space = config(pci, class, ENDPOINT);
    space[0x2c..0x2e].copy_from_slice(&pci.subsystem_vendor.to_le_bytes());
    space[0x2e..0x30].copy_from_slice(&pci.subsystem_device.to_le_bytes());
    space
}

fn bridge_config(pci: &Pci, bus: u8) -> Vec<u8> {
    const ROOT_PORT: u16 = 4;
    let mut space = config(pci, BRIDGE, ROOT_PORT);
    space[0x0e] = 1; // header type
    space[0x19..=0x1a].fill(bus); // the first and the last bus behind it
    space
}

/// The host's CPUs that are near a NUMA node. Programs bind to them, so they must be real ones.
struct LocalCpus {
    mask: String,
    list: String,
}

impl LocalCpus {
    /// All CPUs, if the host has none on such a node.
    fn of(numa_node: i32) -> Self {
        let read = |path: &str| Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|list| !list.is_empty());
        let list = read(&format!("/sys/devices/system/node/node{numa_node}/cpulist"))
            .or_else(|| read("/sys/devices/system/cpu/online"))
            .unwrap_or_else(|| "0".to_owned());
        let mut words = vec![0u32];
        for range in list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            for cpu in first.parse::<usize>().unwrap_or(0)..=last.parse().unwrap_or(0) {
                words.resize(words.len().max(cpu / 32 + 1), 0);
                words[cpu / 32] |= 1 << (cpu % 32);
            }
        }
        Self { mask: words.iter().rev().map(|word| format!("{word:08x}")).collect::<Vec<_>>().join(","), list }
    }
}
