//! A port's GID table: derived as the kernel would, or listed slot by slot.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::device;
use super::document::{Result, Table, Value};
use super::hardware::roce_version;
use crate::address::Gid;
use crate::topology::{GidEntry, GidType, InterfaceAddress, Link, Netdev, NodeType, Port};

/// The keys that [`table`] reads.
pub const KEYS: &[&str] = &["first_gid_index", "gids", "subnet_prefix"];

/// An address vector names its source GID with eight bits.
const SLOTS: usize = 256;
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;

fn join(prefix: u64, interface_id: u64) -> Ipv6Addr {
    Ipv6Addr::from((u128::from(prefix) << 64) | u128::from(interface_id))
}

/// The 64-bit form of a MAC address.
pub fn eui64([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f])
}

/// The IPv6 link-local address of an interface. RFC 4291 inverts the identifier's "locally administered" bit.
pub fn link_local(eui64: u64) -> InterfaceAddress {
    InterfaceAddress { address: join(LINK_LOCAL_PREFIX, eui64 ^ (2 << 56)).into(), prefix_len: 64 }
}

/// Whether `address` is an IPv6 link-local one.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

/// The used part of the GID table of `port`, whose other fields are final.
pub fn table(
    table: Table,
    port: &Port,
    versions: &[GidType],
    node_type: Option<NodeType>,
) -> Result<Vec<Option<GidEntry>>> {
    let first = table.read("first_gid_index", |value| value.within(0..=SLOTS - 1))?.unwrap_or(0);
    let mut slots = vec![None; first];
    let is_usnic = matches!(node_type, Some(NodeType::Usnic | NodeType::UsnicUdp));
    if let Some(listed) = table.get("gids") {
        listed.list(SLOTS, |entry| place(entry, port.link == Link::Roce && !is_usnic, &mut slots))?;
        return Ok(slots);
    }
    let only = |gid| Some(GidEntry { gid, kind: GidType::Ib });
    match (port.link, &port.netdev) {
        (_, Some(netdev)) if is_usnic => slots.push(only(usnic_gid(netdev))),
        (Link::Roce, Some(netdev)) => {
            slots.extend(roce_addresses(netdev).into_iter().flat_map(|address| {
                versions.iter().map(move |&kind| Some(GidEntry { gid: Gid::from_ip(address), kind }))
            }))
        }
        (Link::Iwarp, Some(netdev)) => {
            let mut gid = Gid::default();
            gid.0[..6].copy_from_slice(&netdev.mac);
            slots.push(only(gid));
        }
        _ => {
            let prefix = table.read("subnet_prefix", device::guid)?.map_or(LINK_LOCAL_PREFIX, |prefix| prefix.0);
            slots.push(only(Gid(join(prefix, port.guid.0).octets())));
        }
    }
    if slots.len() > SLOTS {
        let last = slots.len() - 1;
        return table.refuse("first_gid_index", format!("the GIDs would end at index {last}, past {}", SLOTS - 1));
    }
    Ok(slots)
}

/// The addresses in table order. The one made from the MAC comes first, unless the topology lists another in its stead.
fn roce_addresses(netdev: &Netdev) -> Vec<IpAddr> {
    let default = link_local(eui64(netdev.mac)).address;
    let mut addresses: Vec<_> = netdev.addresses.iter().map(|entry| entry.address).collect();
    if addresses.contains(&default) || !addresses.iter().copied().any(is_link_local) {
        addresses.retain(|address| *address != default);
        addresses.insert(0, default);
    }
    addresses
}

/// `fe80:0000`, the IPv4 address, and the interface id.
fn usnic_gid(netdev: &Netdev) -> Gid {
    let ipv4 = netdev.addresses.iter().find_map(|entry| match entry.address {
        IpAddr::V4(v4) => Some(v4),
        IpAddr::V6(_) => None,
    });
    let prefix = LINK_LOCAL_PREFIX | u64::from(ipv4.unwrap_or(Ipv4Addr::UNSPECIFIED).to_bits());
    Gid(join(prefix, eui64(netdev.mac) ^ (2 << 56)).octets())
}

/// Puts one entry of `gids` in its slot: a GID for the next slot, or `{ index, gid, type }`.
fn place(entry: Value, is_roce: bool, slots: &mut Vec<Option<GidEntry>>) -> Result<()> {
    let (mut index, mut kind, mut gid) = (slots.len(), if is_roce { GidType::RoceV2 } else { GidType::Ib }, entry);
    if entry.is_table() {
        let table = entry.table()?.allow("gids key", &[&["index", "gid", "type"]])?;
        table.set("index", &mut index, |value| value.within(0..=SLOTS - 1))?;
        if !is_roce && table.get("type").is_some() {
            return table.refuse("type", "only a RoCE port's GIDs have a type");
        }
        table.set("type", &mut kind, roce_version)?;
        gid = table.get("gid").map_or_else(|| entry.refuse("an entry of gids needs a gid"), Ok)?;
    }
    let gid = gid.spelled("a GID other than zero, written as an IPv6 or IPv4 address", |text| {
        text.parse().ok().map(Gid::from_ip).filter(|gid| *gid != Gid::default())
    })?;
    if index >= SLOTS {
        return entry.refuse(format!("this GID would have index {index}, past {}", SLOTS - 1));
    }
    slots.resize(slots.len().max(index + 1), None);
    if slots[index].replace(GidEntry { gid, kind }).is_some() {
        return entry.refuse(format!("GID index {index} is given twice"));
    }
    Ok(())
}
