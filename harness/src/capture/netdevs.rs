//! Says in the keys of a topology file what is known about a port's interfaces.

use std::collections::HashSet;

use fabric::topology::{IPV6_MIN_MTU, IpRoute, is_link_local};

use super::draft::{Section, array, name, string};
use super::host::{Device, Netdev, Port};

/// A table for each VLAN of a port.
pub fn vlans(device: &Device, port: &Port) -> Vec<Section> {
    let (mut sections, mut tags) = (Vec::new(), HashSet::new());
    for netdev in &port.vlans {
        let Some(id) = netdev.vlan.filter(|id| tags.insert(*id)) else { continue };
        let mut section = Section::new("node.device.port.vlan", netdev.name.clone());
        section.key("id", id);
        if netdev.has_guessed_tag {
            section.note(format!("assumed the id {id}, since sysfs shows no tag"));
        }
        keys(&mut section, netdev, device.has_ip_gids(port));
        sections.push(section);
    }
    sections
}

/// The keys that ports and VLANs share.
pub fn keys(section: &mut Section, netdev: &Netdev, has_ip_gids: bool) {
    section.expected("netdev", (!netdev.name.is_empty()).then(|| name(&netdev.name)));
    section.optional(
        "bond",
        (!netdev.bond_links.is_empty()).then(|| array(netdev.bond_links.iter().map(|link| name(link)))),
    );
    section.optional("mac", netdev.mac.map(|mac| string(mac.map(|byte| format!("{byte:02x}")).join(":"))));
    section.expected("mtu", netdev.mtu);
    // A link-local address comes back by itself, and matters only for its place in a RoCE table.
    let keeps_link_local = has_ip_gids && netdev.mtu.is_none_or(|mtu| mtu >= IPV6_MIN_MTU);
    let addresses = netdev.addresses.iter().filter(|entry| keeps_link_local || !is_link_local(entry.address));
    let addresses: Vec<_> = addresses.map(string).collect();
    if addresses.is_empty() {
        section.note("no IP address was found; rdma_cm needs one in `addresses`");
    } else {
        section.key("addresses", array(addresses));
    }
    if netdev.has_guessed_prefix {
        section.note("the addresses come from the GIDs, so their prefix lengths are guesses");
    }
    if !netdev.routes.is_empty() {
        section.key("routes", array(netdev.routes.iter().map(route)));
    }
}

fn route(route: &IpRoute) -> String {
    let via = route.via.map(|via| format!(", via = {}", string(via))).unwrap_or_default();
    let hop_limit = route.hop_limit.map(|limit| format!(", hop_limit = {limit}")).unwrap_or_default();
    format!("{{ to = {}{via}, metric = {}{hop_limit} }}", string(route.to), route.metric)
}
