//! `class/net`: loopback, the management interface, and the ports' netdevs, each tied to its card.

use fabric::topology::{Device, Link, Netdev, Node, Port, PortState};

use super::pci;
use super::tree::{Directory, Tree};

const VIRTUAL: &str = "devices/virtual/net";

const UP_BROADCAST_MULTICAST: i32 = libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_MULTICAST;

fn colons(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}

pub fn add(tree: &mut Tree, node: &Node) {
    interface(tree, VIRTUAL, &Netdev::new("lo".to_owned(), 1, [0; 6], 65536), true)
        .text("type", libc::ARPHRD_LOOPBACK)
        .text("flags", format_args!("{:#x}", libc::IFF_UP | libc::IFF_LOOPBACK))
        .text("broadcast", colons(&[0; 6]))
        .text("operstate", "unknown");
    interface(tree, VIRTUAL, &node.management, true).text("speed", 10_000);

    let mut spare_ifindex =
        node.port_netdevs().map(|netdev| netdev.ifindex).fold(node.management.ifindex, u32::max) + 1;
    for device in &node.devices {
        for (index, port) in device.ports.iter().enumerate() {
            match &port.netdev {
                Some(netdev) if netdev.bond_links.is_empty() => physical(tree, device, index, netdev),
                Some(netdev) => bond(tree, device, index, netdev, &mut spare_ifindex),
                None => {}
            }
            port.vlans.iter().for_each(|netdev| vlan(tree, device, port, netdev));
        }
    }
}

/// An Ethernet interface in the directory `parent`. Other kinds replace some of its attributes.
fn interface<'a>(tree: &'a mut Tree, parent: &str, netdev: &Netdev, has_carrier: bool) -> Directory<'a> {
    let has_carrier = has_carrier && netdev.up;
    let flags = UP_BROADCAST_MULTICAST & if netdev.up { !0 } else { !libc::IFF_UP };
    let mut directory = tree.at(format_args!("{parent}/{}", netdev.name));
    directory
        .join_class("net")
        .text("type", libc::ARPHRD_ETHER)
        .text("address", colons(&netdev.mac))
        .text("broadcast", colons(&[0xff; 6]))
        .text("addr_len", netdev.mac.len())
        .text("ifindex", netdev.ifindex)
        .text("iflink", netdev.ifindex)
        .text("mtu", netdev.mtu)
        .text("flags", format_args!("{flags:#x}"))
        .text("carrier", u8::from(has_carrier))
        .text("operstate", if has_carrier { "up" } else { "down" })
        .text("uevent", format_args!("INTERFACE={}\nIFINDEX={}", netdev.name, netdev.ifindex));
    directory
}

/// IPoIB has no carrier until a subnet manager has brought the port up.
fn has_carrier(port: &Port) -> bool {
    port.state == PortState::Active || (port.state == PortState::Init && port.link != Link::Infiniband)
}

fn speed(port: &Port, links: usize) -> i64 {
    if has_carrier(port) { i64::from(port.rate().megabits()) * links as i64 } else { -1 }
}

fn physical(tree: &mut Tree, device: &Device, port_index: usize, netdev: &Netdev) {
    let (port, card) = (&device.ports[port_index], pci::directory(device));
    let mut directory = interface(tree, &format!("{card}/net"), netdev, has_carrier(port));
    directory
        .link("device", &card)
        .text("dev_id", format_args!("{port_index:#x}"))
        .text("dev_port", port_index)
        .text("speed", speed(port, 1))
        .text("duplex", "full");
    if port.link == Link::Infiniband {
        // RFC 4391: flags and a queue pair number, then a GID. The broadcast group's GID holds the partition.
        let gid = port.gids.iter().flatten().next().map(|entry| entry.gid).unwrap_or_default();
        let pkey = port.pkeys.first().map_or(0xffff, |pkey| pkey.0 | 0x8000);
        let broadcast = 0xff12_401b_0000_0000_0000_0000_ffff_ffff | (u128::from(pkey) << 80);
        directory
            .text("type", libc::ARPHRD_INFINIBAND)
            .text("addr_len", 20)
            .text("address", format_args!("00:00:00:48:{}", colons(&gid.0)))
            .text("broadcast", format_args!("00:ff:ff:ff:{}", colons(&broadcast.to_be_bytes())))
            .text("pkey", format_args!("{pkey:#06x}"))
            .text("mode", if netdev.mtu > port.active_mtu.bytes() { "connected" } else { "datagram" });
    }
}

fn vlan(tree: &mut Tree, device: &Device, port: &Port, netdev: &Netdev) {
    let Some(lower) = &port.netdev else { return };
    let below =
        if lower.bond_links.is_empty() { format!("{}/net", pci::directory(device)) } else { VIRTUAL.to_owned() };
    let (below, path) = (format!("{below}/{}", lower.name), format!("{VIRTUAL}/{}", netdev.name));
    let mut directory = interface(tree, VIRTUAL, netdev, has_carrier(port));
    directory
        .text("iflink", lower.ifindex)
        .text("speed", speed(port, lower.bond_links.len().max(1)))
        .text("duplex", "full")
        .text("uevent", format_args!("DEVTYPE=vlan\nINTERFACE={}\nIFINDEX={}", netdev.name, netdev.ifindex))
        .link(format_args!("lower_{}", lower.name), &below);
    if netdev.up && !has_carrier(port) {
        directory.text("operstate", "lowerlayerdown");
    }
    tree.at(below).link(format_args!("upper_{}", netdev.name), &path);
}

fn bond(tree: &mut Tree, device: &Device, port_index: usize, netdev: &Netdev, spare_ifindex: &mut u32) {
    let (port, links) = (&device.ports[port_index], &netdev.bond_links);
    let path = format!("{VIRTUAL}/{}", netdev.name);
    interface(tree, VIRTUAL, netdev, has_carrier(port))
        .text("flags", format_args!("{:#x}", UP_BROADCAST_MULTICAST | libc::IFF_MASTER))
        .text("speed", speed(port, links.len()));
    tree.at(format_args!("{path}/bonding"))
        .text("mode", "802.3ad 4")
        .text("slaves", links.join(" "))
        .text("mii_status", if has_carrier(port) { "up" } else { "down" })
        .text("ad_num_ports", links.len());
    for name in links {
        physical(tree, device, port_index, &Netdev { name: name.clone(), ifindex: *spare_ifindex, ..netdev.clone() });
        *spare_ifindex += 1;
        let link = format!("{}/net/{name}", pci::directory(device));
        tree.at(&path).link(format_args!("lower_{name}"), &link);
        tree.at(&link)
            .text("flags", format_args!("{:#x}", UP_BROADCAST_MULTICAST | libc::IFF_SLAVE))
            .link("master", &path)
            .link(format_args!("upper_{}", netdev.name), &path);
    }
}
