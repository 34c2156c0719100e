//! The faults that change a port's netdevs, as `ip` would.

use std::net::IpAddr;

use super::{Error, Fault, values};
use crate::spelling;
use crate::topology::{InterfaceAddress, IpRoute, Link, Netdev, NetdevChange, PortId, Topology, VlanId};

/// `NODE/NETDEV`: the port, and the VLAN if it is one.
fn netdev(word: &str, topology: &Topology) -> Result<(PortId, Option<VlanId>), Error> {
    let (node_name, name) = word.split_once('/').unwrap_or((word, ""));
    let node = values::node(node_name, topology)?;
    let all = || topology.ports_of(node).flat_map(|(id, port)| port.netdevs().map(move |netdev| (id, netdev)));
    let found = all().find(|(_, netdev)| netdev.name == name).map(|(port, netdev)| (port, netdev.vlan));
    found
        .ok_or_else(|| values::unknown("netdev", word, all().map(|(_, netdev)| format!("{node_name}/{}", netdev.name))))
}

fn spelled<T>(word: &str, what: &str, value: Option<T>) -> Result<T, Error> {
    value.ok_or_else(|| Error(format!("\"{word}\" is no {what}")))
}

fn subnet(word: &str, via: Option<IpAddr>) -> Result<InterfaceAddress, Error> {
    spelled(
        word,
        "destination; write one like 10.0.0.0/8, or default",
        spelling::destination(word, via).map(|to| to.subnet()),
    )
}

fn route(destination: &str, options: &[&str]) -> Result<IpRoute, Error> {
    let (mut via, mut metric, mut hop_limit) = (None, 0, None);
    for option in options.chunks(2) {
        match *option {
            ["via", word] => via = Some(spelled(word, "address", word.parse::<IpAddr>().ok())?),
            ["metric", word] => metric = values::number("the metric", word, 0..=u32::MAX.into())? as u32,
            ["hoplimit", word] => hop_limit = Some(values::number("the hop limit", word, 1..=255)? as u8),
            _ => return Err(values::unknown("option", &option.join(" "), ["via ADDRESS", "metric N", "hoplimit N"])),
        }
    }
    let to = subnet(destination, via)?;
    let is_mixed = via.is_some_and(|via| via.is_ipv4() != to.address.is_ipv4());
    if is_mixed {
        Err(Error(format!("{to} and its gateway are of different IP versions")))
    } else {
        Ok(IpRoute { to, via, metric, hop_limit })
    }
}

/// The fault with this name, if it is about a netdev. It has all its arguments.
pub fn parse(name: &str, arguments: &[&str], topology: &Topology) -> Result<Option<Fault>, Error> {
    let word = arguments.get(1).copied().unwrap_or_default();
    let address =
        || spelled(word, "address for a netdev", spelling::interface_address(word).filter(|it| it.is_assignable()));
    let within = |what, least: u32, most: u32| values::number(what, word, least.into()..=most.into());
    let vlan = || {
        within("the VLAN", (*VlanId::RANGE.start()).into(), (*VlanId::RANGE.end()).into()).map(|id| VlanId(id as u16))
    };
    let change = match name {
        "addr-add" => NetdevChange::AddAddress(address()?),
        "addr-del" => NetdevChange::RemoveAddress(address()?.address),
        "route-add" => NetdevChange::AddRoute(route(word, &arguments[2..])?),
        "route-del" => NetdevChange::RemoveRoute(subnet(word, None)?),
        "netdev-down" | "netdev-up" => NetdevChange::Up(name == "netdev-up"),
        "mtu" => NetdevChange::Mtu(within("the MTU", *Netdev::MTUS.start(), *Netdev::MTUS.end())? as u32),
        "mac" => NetdevChange::Mac(spelled(word, "unicast MAC address", spelling::unicast_mac(word))?),
        "vlan-add" => NetdevChange::AddVlan(vlan()?),
        "vlan-del" => NetdevChange::RemoveVlan(vlan()?),
        _ => return Ok(None),
    };
    let (port, vlan) = netdev(arguments[0], topology)?;
    let needs_ethernet = matches!(change, NetdevChange::Mac(_) | NetdevChange::AddVlan(_));
    if needs_ethernet && topology.port(port).link == Link::Infiniband {
        return Err(Error(format!("{} is an IPoIB interface, so {name} does not apply", arguments[0])));
    }
    Ok(Some(Fault::Netdev(port, vlan, change)))
}
