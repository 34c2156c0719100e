//! One `[[node.device.port]]`, with its netdev.

use super::document::{Result, Table, Value};
use super::hardware::{Hardware, MAX_TABLE_LEN, PORT_KEYS};
use super::{device, ethernet, gids, spelling};
use crate::address::{Guid, Lid, Mtu, Pkey};
use crate::topology::{
    IPV6_MIN_MTU, InterfaceAddress, Link, Netdev, Port, PortState, eui64, is_link_local, link_local,
};

const KEYS: &[&str] = &["link", "network", "state", "pkeys", "guid", "sm_lid", "grh_required"];
const NETDEV_KEYS: &[&str] = &["netdev", "addresses", "mtu", "mac", "bond", "vlan"];

/// Two GIDs each, with the link-local address, fill the 256 slots that an address vector can name.
const MAX_ADDRESSES: usize = 127;

/// Where a port is in the topology. Its default identifiers follow from that, so they are the same on every run.
#[derive(Clone, Copy)]
pub struct Position {
    pub node: usize,
    pub device: usize,
    /// 0 stands for the device itself.
    pub port: u8,
}

impl Position {
    fn serial(self) -> u64 {
        ((self.node as u64 + 1) << 16) | ((self.device as u64) << 8) | u64::from(self.port)
    }

    /// The prefix has the "locally administered" bit, so no vendor's card has it.
    pub fn guid(self) -> Guid {
        Guid(0x02fa_6e00_0000_0000 | self.serial())
    }

    pub fn mac(self) -> [u8; 6] {
        let [_, _, mac @ ..] = (0x02fa_0000_0000 | self.serial()).to_be_bytes();
        mac
    }
}

/// Numbers and names the netdevs of one node.
pub struct Interfaces {
    /// The names that the topology gives, which the defaults must avoid.
    given: Vec<String>,
    last_ifindex: u32,
    next_ipoib: u32,
    next_ethernet: u32,
}

impl Interfaces {
    pub fn new(devices: &[Table]) -> Result<Self> {
        let mut given = Vec::new();
        for device in devices {
            for port in device::port_tables(*device)? {
                given.extend(port.read("netdev", netdev_name)?);
                given.extend(bond_links(port)?);
                for vlan in ethernet::vlan_tables(port)? {
                    given.extend(vlan.read("netdev", netdev_name)?);
                }
            }
        }
        given.sort();
        Ok(Self { given, last_ifindex: 2, next_ipoib: 0, next_ethernet: 1 })
    }

    fn is_given(&self, name: &String) -> bool {
        self.given.binary_search(name).is_ok()
    }

    /// `eth0`, unless a port has that name.
    pub fn management_name(&self) -> String {
        let fallbacks = (0..=u32::MAX).map(|number| format!("mgmt{number}"));
        std::iter::once("eth0".to_owned()).chain(fallbacks).find(|name| !self.is_given(name)).unwrap_or_default()
    }

    fn next_ifindex(&mut self) -> u32 {
        self.last_ifindex += 1;
        self.last_ifindex
    }

    fn default_name(&mut self, link: Link) -> String {
        loop {
            let (prefix, next) = match link {
                Link::Infiniband => ("ib", &mut self.next_ipoib),
                Link::Roce | Link::Iwarp => ("eth", &mut self.next_ethernet),
            };
            let name = format!("{prefix}{next}");
            *next += 1;
            if !self.is_given(&name) {
                return name;
            }
        }
    }
}

/// Checks a port's keys, and reads its link. `ethernet` means whichever the card speaks there.
pub fn link(table: Table, hardware: &Hardware) -> Result<Link> {
    table.allow("port key", &[KEYS, NETDEV_KEYS, ethernet::ROUTE_KEYS, gids::KEYS, PORT_KEYS])?;
    let Some(value) = table.get("link") else { return Ok(hardware.links[0]) };
    let ethernet = hardware.links.iter().copied().find(|link| *link != Link::Infiniband).unwrap_or(Link::Roce);
    let link = value.choice(&[
        ("infiniband", Link::Infiniband),
        ("roce", Link::Roce),
        ("iwarp", Link::Iwarp),
        ("ib", Link::Infiniband),
        ("ethernet", ethernet),
        ("eth", ethernet),
    ])?;
    if !hardware.links.contains(&link) {
        let offered: Vec<_> = hardware.links.iter().map(|link| link.name()).collect();
        let model = &hardware.identity.model;
        return value.refuse(format!("model {model:?} has no {} ports, only {}", link.name(), offered.join(" and ")));
    }
    Ok(link)
}

/// Builds a port. `reserved_lid` is zero if the subnet manager is still to choose one.
pub fn build(table: Table, link: Link, card: &Hardware, at: Position, interfaces: &mut Interfaces) -> Result<Port> {
    let mut hardware = card.port(link).clone();
    hardware.apply(table)?;
    let states = [("active", PortState::Active), ("init", PortState::Init), ("down", PortState::Down)];
    let state = table.read("state", |value| value.choice(&states))?.unwrap_or(PortState::Active);
    let guid = table.read("guid", device::guid)?.unwrap_or(at.guid());

    let mut netdev_keys = NETDEV_KEYS.iter().chain(ethernet::ROUTE_KEYS);
    let has_netdev = link != Link::Infiniband || netdev_keys.any(|key| table.get(key).is_some());
    let netdev = has_netdev.then(|| own_netdev(table, link, at, guid, interfaces)).transpose()?;

    let max_mtu = hardware.max_mtu.unwrap_or(Mtu::B4096);
    let fitting = netdev.as_ref().map_or(Mtu::B4096, |netdev| netdev.path_mtu(link));
    if table.get("active_mtu").is_some() && hardware.active_mtu > Some(max_mtu) {
        return table.refuse("active_mtu", format!("active_mtu is above the port's max_mtu, {}", max_mtu.bytes()));
    }

    let default_pkeys = vec![Pkey(0xffff); usize::from(hardware.pkey_table_len.min(1))];
    let pkeys = table.read("pkeys", |value| value.list(MAX_TABLE_LEN.into(), pkey))?.unwrap_or(default_pkeys);
    let lid = Lid(hardware.lid.unwrap_or(0));
    let mut port = Port {
        link,
        network: table.read("network", |value| value.name(63))?.unwrap_or_else(|| link.name().to_owned()),
        state,
        disabled: false,
        guid,
        lid,
        reserved_lid: if link == Link::Infiniband && lid.0 >= 0xc000 { Lid(0) } else { lid },
        lmc: hardware.lmc,
        sm_lid: Lid(table.read("sm_lid", |value| value.within(0..=u16::MAX))?.unwrap_or(0)),
        gids: Vec::new(),
        gid_table_len: 0,
        pkey_table_len: table_len(table, "pkey_table_len", hardware.pkey_table_len, pkeys.len())?,
        pkeys,
        max_mtu,
        active_mtu: hardware.active_mtu.unwrap_or(fitting).min(max_mtu),
        active_width: hardware.rate.width,
        active_speed: hardware.rate.speed,
        cap_flags: hardware.cap_flags,
        grh_required: table.read("grh_required", Value::flag)?.unwrap_or(false),
        vlans: vlans(table, link, netdev.as_ref(), interfaces)?,
        netdev,
        segment: 0,
        state_when_up: None,
        gid_types: if link == Link::Roce && !gids::is_usnic(card.node_type) { hardware.gid_types } else { Vec::new() },
        first_gid_index: table.read("first_gid_index", |value| value.within(0..=u8::MAX))?.unwrap_or(0),
    };
    port.gids = gids::table(table, &port, card.node_type)?;
    port.gid_table_len = table_len(table, "gid_table_len", hardware.gid_table_len, port.gids.len())?.into();
    Ok(port)
}

/// A table grows to hold its entries, unless the topology states its length.
fn table_len(table: Table, key: &str, length: u16, used: usize) -> Result<u16> {
    if table.get(key).is_some() && used > length.into() {
        return table.refuse(key, format!("{key} is {length}, but the entries need {used} slots"));
    }
    Ok(length.max(used as u16))
}

fn own_netdev(table: Table, link: Link, at: Position, guid: Guid, interfaces: &mut Interfaces) -> Result<Netdev> {
    let is_ipoib = link == Link::Infiniband;
    let name = table.read("netdev", netdev_name)?.unwrap_or_else(|| interfaces.default_name(link));
    let plain = Netdev::new(name, interfaces.next_ifindex(), at.mac(), if is_ipoib { 2044 } else { 1500 });
    configure(table, Netdev { bond_links: bond_links(table)?, ..plain }, is_ipoib.then_some(guid))
}

fn vlans(table: Table, link: Link, parent: Option<&Netdev>, interfaces: &mut Interfaces) -> Result<Vec<Netdev>> {
    let mut vlans: Vec<Netdev> = Vec::new();
    for entry in ethernet::vlan_tables(table)? {
        let Some(parent) = parent.filter(|_| link != Link::Infiniband) else {
            return table.refuse("vlan", "vlan is for Ethernet ports; InfiniBand has pkeys");
        };
        let Some(id) = entry.read("id", ethernet::vlan_id)? else { return entry.refuse("id", "a VLAN needs an id") };
        if vlans.iter().any(|other| other.vlan == Some(id)) {
            return entry.refuse("id", format!("duplicate VLAN {id} on {}", parent.name));
        }
        let name = entry.read("netdev", netdev_name)?.unwrap_or_else(|| id.default_name(&parent.name));
        let plain = Netdev::new(name, interfaces.next_ifindex(), parent.mac, parent.mtu);
        let vlan = configure(entry, Netdev { vlan: Some(id), ..plain }, None)?;
        if vlan.mtu > parent.mtu {
            return entry.refuse("mtu", format!("a VLAN's mtu can't be above that of {}, {}", parent.name, parent.mtu));
        }
        vlans.push(vlan);
    }
    Ok(vlans)
}

/// Applies the keys that ports and VLANs share. IPoIB makes its link-local address from the port's `guid`.
fn configure(table: Table, mut netdev: Netdev, guid: Option<Guid>) -> Result<Netdev> {
    table.set("mac", &mut netdev.mac, |value| {
        value.spelled("a unicast MAC address such as \"02:00:00:12:34:56\"", spelling::unicast_mac)
    })?;
    table.set("mtu", &mut netdev.mtu, |value| value.within(Netdev::MTUS))?;
    table.set("addresses", &mut netdev.addresses, |value| value.list(MAX_ADDRESSES, address))?;
    if netdev.mtu < IPV6_MIN_MTU {
        if netdev.addresses.iter().any(|entry| entry.address.is_ipv6()) {
            return table.refuse("mtu", format!("an interface with an IPv6 address needs an mtu of {IPV6_MIN_MTU}"));
        }
    } else if !netdev.addresses.iter().any(|entry| is_link_local(entry.address)) {
        netdev.addresses.push(link_local(guid.map_or(eui64(netdev.mac), |guid| guid.0)));
    }
    Ok(Netdev { routes: ethernet::routes(table, &netdev)?, ..netdev })
}

fn netdev_name(value: Value) -> Result<String> {
    let name = value.name(15)?;
    if ["lo", "all", "default"].contains(&name.as_str()) {
        return value.refuse(format!("the kernel reserves the interface name {name:?}"));
    }
    Ok(name)
}

fn bond_links(table: Table) -> Result<Vec<String>> {
    Ok(table.read("bond", |value| value.list(16, netdev_name))?.unwrap_or_default())
}

fn address(value: Value) -> Result<InterfaceAddress> {
    let entry = value.spelled("IP addresses such as \"198.51.100.1/24\"", spelling::interface_address)?;
    if !entry.is_assignable() {
        return value.refuse(format!("{} can't be a port's address", entry.address));
    }
    Ok(entry)
}

fn pkey(value: Value) -> Result<Pkey> {
    if value.is_integer() {
        return value.within(0..=u16::MAX).map(Pkey);
    }
    value.spelled("16-bit keys such as 0xffff", spelling::pkey)
}
