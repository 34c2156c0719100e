//! A port's GID table: derived as the kernel would, or listed slot by slot.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::document::{Result, Table, Value};
use super::hardware::roce_version;
use super::{device, ethernet};
use crate::address::Gid;
use crate::topology::{
    GID_SLOTS, GidEntry, GidType, LINK_LOCAL_PREFIX, Link, Netdev, NodeType, Port, eui64, is_link_local,
};

/// The keys that [`table`] reads.
pub const KEYS: &[&str] = &["first_gid_index", "gids", "subnet_prefix"];

fn join(prefix: u64, interface_id: u64) -> Ipv6Addr {
    Ipv6Addr::from((u128::from(prefix) << 64) | u128::from(interface_id))
}

pub fn is_usnic(node_type: Option<NodeType>) -> bool {
    matches!(node_type, Some(NodeType::Usnic | NodeType::UsnicUdp))
}

/// The used part of the GID table of `port`, whose other fields are final.
pub fn table(table: Table, port: &Port, node_type: Option<NodeType>) -> Result<Vec<Option<GidEntry>>> {
    let mut slots = vec![None; port.first_gid_index.into()];
    let is_usnic = is_usnic(node_type);
    if let Some(listed) = table.get("gids") {
        listed.list(GID_SLOTS, |entry| place(entry, port, port.link == Link::Roce && !is_usnic, &mut slots))?;
        return Ok(slots);
    }
    let only = |gid| Some(GidEntry { gid, kind: GidType::Ib, vlan: None });
    match (port.link, &port.netdev) {
        (_, Some(netdev)) if is_usnic => slots.push(only(usnic_gid(netdev))),
        (Link::Roce, Some(_)) => {
            for netdev in port.netdevs() {
                for gid in roce_addresses(netdev).into_iter().map(Gid::from_ip) {
                    slots.extend(port.gid_types.iter().map(|&kind| Some(GidEntry { gid, kind, vlan: netdev.vlan })));
                }
            }
        }
        (Link::Iwarp, Some(netdev)) => slots.push(only(netdev.mac_gid())),
        _ => {
            let prefix = table.read("subnet_prefix", device::guid)?.map_or(LINK_LOCAL_PREFIX, |prefix| prefix.0);
            slots.push(only(Gid(join(prefix, port.guid.0).octets())));
        }
    }
    if slots.len() > GID_SLOTS {
        let last = slots.len() - 1;
        let key = if port.vlans.is_empty() { "first_gid_index" } else { "vlan" };
        return table.refuse(key, format!("the GIDs would end at index {last}, past {}", GID_SLOTS - 1));
    }
    Ok(slots)
}

/// The addresses in table order. The one made from the MAC comes first, unless the topology lists another in its stead.
fn roce_addresses(netdev: &Netdev) -> Vec<IpAddr> {
    let default = netdev.default_gid().to_ip();
    let mut addresses: Vec<_> = netdev.addresses.iter().map(|entry| entry.address).collect();
    if addresses.contains(&default) || netdev.vlan.is_none() && !addresses.iter().copied().any(is_link_local) {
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
fn place(entry: Value, port: &Port, is_roce: bool, slots: &mut Vec<Option<GidEntry>>) -> Result<()> {
    let (mut index, mut kind, mut gid) = (slots.len(), if is_roce { GidType::RoceV2 } else { GidType::Ib }, entry);
    let mut vlan = None;
    if entry.is_table() {
        let table = entry.table()?.allow("gids key", &[&["index", "gid", "type", "vlan"]])?;
        table.set("index", &mut index, |value| value.within(0..=GID_SLOTS - 1))?;
        if !is_roce && table.get("type").is_some() {
            return table.refuse("type", "only a RoCE port's GIDs have a type");
        }
        table.set("type", &mut kind, roce_version)?;
        vlan = table.read("vlan", ethernet::vlan_id)?;
        if let Some(id) = vlan.filter(|_| port.netdev_on(vlan).is_none()) {
            return table.refuse("vlan", format!("the port has no VLAN {id}"));
        }
        gid = table.get("gid").map_or_else(|| entry.refuse("an entry of gids needs a gid"), Ok)?;
    }
    let gid = gid.spelled("a GID other than zero, written as an IPv6 or IPv4 address", |text| {
        text.parse().ok().map(Gid::from_ip).filter(|gid| *gid != Gid::default())
    })?;
    if index >= GID_SLOTS {
        return entry.refuse(format!("this GID would have index {index}, past {}", GID_SLOTS - 1));
    }
    slots.resize(slots.len().max(index + 1), None);
    if slots[index].replace(GidEntry { gid, kind, vlan }).is_some() {
        return entry.refuse(format!("GID index {index} is given twice"));
    }
    Ok(())
}
