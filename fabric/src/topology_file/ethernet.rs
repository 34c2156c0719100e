//! A port's VLANs and routes, and the routers and segments that follow from the gateways of a whole topology.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rustc_hash::{FxHashMap, FxHashSet};

use super::document::{Result, Table, Value};
use super::spelling;
use crate::topology::{Gateway, InterfaceAddress, IpRoute, Netdev, Port, PortId, Topology, VlanId, is_link_local};

/// The keys that [`routes`] reads.
pub const ROUTE_KEYS: &[&str] = &["gateway", "routes"];

const MAX_ROUTES: usize = 256;
/// With their link-local addresses alone, this many fill the GID slots that an address vector can name.
pub const MAX_VLANS: usize = 127;

/// The `[[node.device.port.vlan]]` tables of a port.
pub fn vlan_tables(port: Table) -> Result<Vec<Table>> {
    let keys: &[&str] = &["id", "netdev", "addresses", "mtu", "mac"];
    port.tables("vlan", MAX_VLANS)?.into_iter().map(|vlan| vlan.allow("vlan key", &[keys, ROUTE_KEYS])).collect()
}

pub fn vlan_id(value: Value) -> Result<VlanId> {
    value.within(VlanId::RANGE).map(VlanId)
}

/// The routes of `netdev`, whose addresses are final.
pub fn routes(table: Table, netdev: &Netdev) -> Result<Vec<IpRoute>> {
    // As under NetworkManager, each interface has its own metric, so that several can have a default route.
    let metric = 100 + netdev.ifindex - 3;
    let gateway = |value: Value| {
        let via = value.spelled("an IP address such as \"198.51.100.254\"", |text| text.parse().ok())?;
        netdev.check_gateway(via).or_else(|cause| value.refuse(cause)).map(|()| via)
    };
    let mut routes: Vec<IpRoute> = Vec::new();
    let mut add = |value: Value, route: IpRoute| {
        if routes.iter().any(|other| (other.to, other.metric) == (route.to, route.metric)) {
            return value.refuse(format!("{} has two routes to {} with one metric", netdev.name, route.to));
        }
        routes.push(route);
        Ok(())
    };
    table.read("gateway", |list| {
        list.list(2, |value| {
            let via = gateway(value)?;
            add(value, IpRoute { to: InterfaceAddress::everything(via), via: Some(via), metric, hop_limit: None })
        })
    })?;
    table.read("routes", |list| {
        list.list(MAX_ROUTES, |value| {
            let entry = value.table()?.allow("route key", &[&["to", "via", "metric", "hop_limit"]])?;
            let via = entry.read("via", gateway)?;
            let Some(to) = entry.get("to") else { return value.refuse("a route needs a destination in `to`") };
            let to = to.spelled("a subnet such as \"203.0.113.0/24\", or \"default\"", |text| {
                spelling::destination(text, via)
            })?;
            if to != to.subnet() {
                return entry.refuse("to", format!("{to} has host bits; the subnet is {}", to.subnet()));
            }
            if let Some(via) = via.filter(|via| via.is_ipv4() != to.address.is_ipv4()) {
                return entry.refuse("via", format!("{via} can't lead to {to}, of the other IP version"));
            }
            if netdev.source_for(to.address).is_none() {
                return entry.refuse("to", format!("{} has no address of the IP version of {to}", netdev.name));
            }
            let metric = entry.read("metric", |value| value.within(0..=u32::MAX))?.unwrap_or(metric);
            let hop_limit = entry.read("hop_limit", |value| value.within(1..=u8::MAX))?;
            add(value, IpRoute { to, via, metric, hop_limit })
        })
    })?;
    Ok(routes)
}

/// Each gateway of an interface, with each subnet that the router serves there.
fn gateways_of(netdev: &Netdev) -> impl Iterator<Item = (IpAddr, InterfaceAddress)> {
    netdev.routes.iter().filter_map(|route| route.via).flat_map(move |via| {
        let is_served = move |own: &&InterfaceAddress| match is_link_local(via) {
            true => own.address.is_ipv6() && !is_link_local(own.address),
            false => own.contains(via),
        };
        netdev.addresses.iter().filter(is_served).map(move |own| (via, own.subnet()))
    })
}

/// Sets of ports that grow by merging. The lowest member stands for its set.
struct Merged(Vec<usize>);

impl Merged {
    fn first(&mut self, mut port: usize) -> usize {
        while self.0[port] != port {
            self.0[port] = self.0[self.0[port]];
            port = self.0[port];
        }
        port
    }

    fn merge(&mut self, a: usize, b: usize) {
        let (a, b) = (self.first(a), self.first(b));
        self.0[a.max(b)] = a.min(b);
    }
}

/// The segment of each port. Ports that share a gateway or a subnet are on one, and all that no gateway serves on 0.
fn segments(ports: &[(PortId, &Port)]) -> Vec<u32> {
    let netdevs = || {
        let of_port = ports.iter().enumerate().map(|(index, (_, port))| (index, *port));
        of_port.flat_map(|(index, port)| port.netdevs().map(move |it| (index, (port.network.as_str(), it.vlan), it)))
    };
    let mut merged = Merged((0..ports.len()).collect());
    let mut first_in = FxHashMap::default();
    let (mut routed, mut prefix_lens) = (FxHashSet::default(), BTreeSet::new());
    for (index, lan, netdev) in netdevs() {
        for (via, subnet) in gateways_of(netdev) {
            routed.insert((lan, subnet));
            prefix_lens.insert(subnet.prefix_len);
            merged.merge(index, *first_in.entry((lan, subnet)).or_insert(index));
            if !is_link_local(via) {
                merged.merge(index, *first_in.entry((lan, InterfaceAddress::single(via))).or_insert(index));
            }
        }
    }
    for (index, lan, netdev) in netdevs() {
        for own in netdev.addresses.iter().filter(|own| !is_link_local(own.address)) {
            // A host with the wrong netmask is still plugged in where its address belongs.
            let around = prefix_lens.iter().rev().map(|&prefix_len| InterfaceAddress { prefix_len, ..*own }.subnet());
            let subnet = around.into_iter().find(|subnet| routed.contains(&(lan, *subnet))).unwrap_or(own.subnet());
            merged.merge(index, *first_in.entry((lan, subnet)).or_insert(index));
        }
    }
    let with_gateway: FxHashSet<_> = routed.iter().map(|key| merged.first(first_in[key])).collect();
    let number = |first: usize| if with_gateway.contains(&first) { first as u32 + 1 } else { 0 };
    (0..ports.len()).map(|index| number(merged.first(index))).collect()
}

/// Makes a router's interface of each gateway, and parts the networks into the segments between them.
pub fn place_routers(topology: &mut Topology) {
    let ports: Vec<_> = topology.ports().collect();
    if ports.iter().flat_map(|(_, port)| port.netdevs()).all(|netdev| netdev.routes.is_empty()) {
        return;
    }
    let placed: Vec<_> = ports.iter().map(|(id, _)| *id).zip(segments(&ports)).collect();
    let (mut gateways, mut seen) = (Vec::new(), FxHashSet::default());
    for (id, segment) in placed {
        let port = topology.port_mut(id);
        port.segment = segment;
        for netdev in port.netdevs() {
            for (address, subnet) in gateways_of(netdev) {
                let gateway = Gateway { network: port.network.clone(), segment, vlan: netdev.vlan, address, subnet };
                gateways.extend(seen.insert(gateway.clone()).then_some(gateway));
            }
        }
    }
    topology.gateways = gateways;
}
