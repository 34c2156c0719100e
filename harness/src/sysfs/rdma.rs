//! What the kernel's RDMA core shows: devices, ports, their tables and counters, and the character devices.

use fabric::address::Gid;
use fabric::topology::{
    Counter, Counters, Device, Features, GidType, Link, LinkLayer, Node, NodeId, NodeType, Port, PortState,
};

use super::pci;
use super::tree::{Directory, Tree};

/// Opens, and then fails to read with EINVAL, as the attribute of an empty GID slot does.
const UNREADABLE: &str = "/proc/self/ns/mnt";

/// A counter's directory in its port's, its name and its value.
pub type CounterFile = (&'static str, &'static str, u64);

/// The counters that a device's driver shows for a port. Values that `hardware` lacks are zero.
pub fn counter_files(device: &Device, counters: &Counters, hardware: &[u64]) -> Vec<CounterFile> {
    /// The milliseconds for which Linux caches `hw_counters`.
    const LIFESPAN: CounterFile = ("hw_counters", "lifespan", 12);
    let standard = Counter::ALL.iter().filter(|_| !device.limits.lacks.contains(Features::PORT_COUNTERS));
    let table = device.identity.hw_counters.table();
    let own =
        table.iter().zip(hardware.iter().chain(std::iter::repeat(&0))).map(|(it, value)| ("hw_counters", it.0, *value));
    standard
        .map(|it| ("counters", it.name(), counters[*it]))
        .chain(own)
        .chain(table.first().map(|_| LIFESPAN))
        .collect()
}

/// Each `umadN` and `issmN`, with its device and its port's number.
pub fn management_files(node: &Node) -> impl Iterator<Item = (String, &Device, u8)> {
    node.management_ports(NodeId(0)).enumerate().flat_map(|(index, id)| {
        let device = &node.devices[id.device.index];
        let has_issm = device.port(id.number).is_some_and(|port| device.is_managed(port));
        let kinds = ["umad"].into_iter().chain(has_issm.then_some("issm")).filter(|_| device.present);
        kinds.map(move |kind| (format!("{kind}{index}"), device, id.number))
    })
}

fn device_directory(device: &Device) -> String {
    format!("{}/infiniband/{}", pci::directory(device), device.name)
}

pub fn port_directory(device: &Device, number: u8) -> String {
    format!("{}/ports/{number}", device_directory(device))
}

pub fn add(tree: &mut Tree, node: &Node) {
    tree.at("class/infiniband");
    tree.at("class/infiniband_verbs").text("abi_version", 6);
    tree.at("class/infiniband_mad").text("abi_version", 5);
    character_device(tree, "devices/virtual/misc", "rdma_cm").join_class("misc").text("abi_version", 4);
    for (index, device) in node.devices.iter().enumerate().filter(|(_, device)| device.present) {
        let card = pci::directory(device);
        character_device(tree, &format!("{card}/infiniband_verbs"), &format!("uverbs{index}"))
            .join_class("infiniband_verbs")
            .link("device", &card)
            .text("ibdev", &device.name)
            .text("abi_version", device.identity.uverbs_abi);
        add_device(tree, device);
    }
    for (name, device, port) in management_files(node) {
        let card = pci::directory(device);
        character_device(tree, &format!("{card}/infiniband_mad"), &name)
            .join_class("infiniband_mad")
            .link("device", &card)
            .text("ibdev", &device.name)
            .text("port", port);
    }
}

/// Every device file is `/dev/null`, so each has that number.
fn character_device<'a>(tree: &'a mut Tree, parent: &str, name: &str) -> Directory<'a> {
    let mut directory = tree.at(format_args!("{parent}/{name}"));
    directory.text("dev", "1:3").text("uevent", format_args!("MAJOR=1\nMINOR=3\nDEVNAME=infiniband/{name}"));
    directory
}

fn add_device(tree: &mut Tree, device: &Device) {
    let node_type = match device.node_type {
        NodeType::Ca => "CA",
        NodeType::Switch => "switch",
        NodeType::Router => "router",
        NodeType::Rnic => "RNIC",
        NodeType::Usnic => "usNIC",
        NodeType::UsnicUdp => "usNIC UDP",
        NodeType::Unspecified => "unspecified",
    };
    let identity = &device.identity;
    let mut directory = tree.at(device_directory(device));
    directory
        .join_class("infiniband")
        .link("device", &pci::directory(device))
        .text("uevent", format_args!("NAME={}", device.name))
        .text("node_type", format_args!("{}: {node_type}", device.node_type as u8))
        .text("node_guid", device.node_guid)
        .text("sys_image_guid", device.sys_image_guid)
        .text("node_desc", &device.node_desc)
        .text("fw_ver", &identity.fw_ver)
        .text("hw_rev", format_args!("{:x}", identity.hw_ver));
    for (name, value) in [("board_id", &identity.board_id), ("hca_type", &identity.hca_type)] {
        if !value.is_empty() {
            directory.text(name, value);
        }
    }
    for (port, number) in device.ports.iter().zip(1..=u8::MAX) {
        let path = port_directory(device, number);
        add_port(tree, &path, port, device.link_layer(port));
        add_gids(tree, &path, port);
        for (group, name, value) in counter_files(device, &Counters::default(), &[]) {
            tree.at(format_args!("{path}/{group}")).text(name, value);
        }
    }
}

fn add_port(tree: &mut Tree, path: &str, port: &Port, link_layer: LinkLayer) {
    let state = match port.state {
        PortState::Down => "DOWN",
        PortState::Init => "INIT",
        PortState::Armed => "ARMED",
        PortState::Active => "ACTIVE",
    };
    let phys_state = match port.phys_state() {
        2 => "Polling",
        3 => "Disabled",
        _ => "LinkUp",
    };
    let link_layer = match link_layer {
        LinkLayer::Unspecified => "Unknown",
        LinkLayer::Infiniband => "InfiniBand",
        LinkLayer::Ethernet => "Ethernet",
    };
    tree.at(path)
        .text("state", format_args!("{}: {state}", port.state as u8))
        .text("phys_state", format_args!("{}: {phys_state}", port.phys_state()))
        .text("link_layer", link_layer)
        .text("rate", port.rate())
        .text("lid", port.lid)
        .text("lid_mask_count", port.lmc)
        .text("sm_lid", port.sm_lid)
        .text("sm_sl", 0)
        .text("cap_mask", format_args!("{:#010x}", port.cap_flags));

    if port.pkey_table_len > 0 {
        let mut pkeys = tree.at(format_args!("{path}/pkeys"));
        for index in 0..usize::from(port.pkey_table_len) {
            pkeys.text(index, format_args!("{:#06x}", port.pkeys.get(index).map_or(0, |pkey| pkey.0)));
        }
    }
}

fn add_gids(tree: &mut Tree, path: &str, port: &Port) {
    let slots = || (0..port.gid_table_len as usize).map(|index| (index, port.gid(index)));
    let spell = |gid: Gid| std::net::Ipv6Addr::from(gid.0).segments().map(|group| format!("{group:04x}")).join(":");
    let empty = spell(Gid::default());
    let mut gids = tree.at(format_args!("{path}/gids"));
    for (index, entry) in slots() {
        gids.text(index, entry.map_or_else(|| empty.clone(), |entry| spell(entry.gid)));
    }

    let mut types = tree.at(format_args!("{path}/gid_attrs/types"));
    for (index, entry) in slots() {
        match entry.map(|entry| entry.kind) {
            Some(GidType::Ib | GidType::RoceV1) => types.text(index, "IB/RoCE v1"),
            Some(GidType::RoceV2) => types.text(index, "RoCE v2"),
            None => types.foreign_link(index, UNREADABLE),
        };
    }

    let mut ndevs = tree.at(format_args!("{path}/gid_attrs/ndevs"));
    for (index, entry) in slots() {
        match entry.and_then(|entry| port.netdev_on(entry.vlan)).filter(|_| port.link != Link::Infiniband) {
            Some(netdev) => ndevs.text(index, &netdev.name),
            None => ndevs.foreign_link(index, UNREADABLE),
        };
    }
}
