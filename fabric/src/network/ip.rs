//! How frames find their way on Ethernet and IPoIB: by the sender's routes, within a VLAN, and through routers.

use std::net::IpAddr;

use super::{Address, Network};
use crate::address::Gid;
use crate::topology::{Gateway, IpRoute, Netdev, PortId, VlanId, is_link_local};
use crate::{VerbError, verb_error};

/// One of a port's netdevs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Station {
    pub port: PortId,
    pub vlan: Option<VlanId>,
}

/// What a packet carries that routers look at.
#[derive(Clone, Copy)]
pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// `None` for RoCE v1, which is no IP packet at all.
    pub hop_limit: Option<u8>,
}

/// Who takes a frame from its sender.
pub enum Neighbour<'a> {
    Host(Station),
    Router(&'a Gateway),
}

fn vlan_name(vlan: Option<VlanId>) -> String {
    vlan.map_or("no VLAN".into(), |id| format!("VLAN {id}"))
}

impl Network {
    fn netdev(&self, station: Station) -> Result<&Netdev, VerbError> {
        let missing = || {
            verb_error!(
                ENODEV,
                "{} has no netdev on {}",
                self.topology.port_name(station.port),
                vlan_name(station.vlan)
            )
        };
        self.topology.port(station.port).netdev_on(station.vlan).ok_or_else(missing)
    }

    /// The route that a netdev takes to `peer`. Linux takes an IPv4 address with none to be on the link, and so does
    /// a `source` GID that is no address of the netdev.
    pub fn route(&self, from: Station, source: Option<IpAddr>, peer: IpAddr) -> Result<Option<IpRoute>, VerbError> {
        let netdev = self.netdev(from)?;
        match netdev.route_to(peer) {
            _ if !netdev.up => Err(verb_error!(ENETUNREACH, "{} is down, so it has no route to {peer}", netdev.name)),
            None if peer.is_ipv6() && source.is_none_or(|source| netdev.has(source)) => {
                Err(verb_error!(ENETUNREACH, "{} has no route to {peer}", netdev.name))
            }
            route => Ok(route),
        }
    }

    /// Who answers when a netdev asks for the next hop of `route`, or why nobody does.
    pub fn next_hop(&self, from: Station, route: Option<IpRoute>, peer: IpAddr) -> Result<Neighbour<'_>, String> {
        let (own, via) = (self.topology.port(from.port), route.and_then(|route| route.via));
        let place = (own.network.as_str(), own.segment, from.vlan);
        let mut gateways = self.topology.gateways.iter();
        if let Some(router) =
            gateways.find(|it| (it.network.as_str(), it.segment, it.vlan) == place && Some(it.address) == via)
        {
            return self.check_up(from.port).map(|()| Neighbour::Router(router));
        }
        let found = self.station_with(via.unwrap_or(peer), place, from.port).map_err(|cause| {
            let name = self.netdev(from).map_or("", |netdev| &netdev.name);
            match (route, via) {
                (None, _) => format!("{name} has no route to {peer}, and so asks on its own link: {cause}"),
                (_, Some(via)) => format!("the gateway {via} of {name} is not there: {cause}"),
                _ => cause,
            }
        })?;
        // A port needs no link to reach its own addresses.
        if found.port != from.port {
            self.reachable(from.port, found.port)?;
        }
        Ok(Neighbour::Host(found))
    }

    /// The netdev that takes a packet in the end.
    pub fn ip_destination(&self, from: Station, header: IpHeader) -> Result<Station, String> {
        let IpHeader { source, destination, hop_limit } = header;
        let route = self.route(from, Some(source), destination).map_err(|error| error.cause)?;
        let router = match self.next_hop(from, route, destination)? {
            Neighbour::Router(router) => router,
            Neighbour::Host(found) => {
                let via = route.and_then(|route| route.via).filter(|via| *via != destination);
                return via.map_or(Ok(found), |via| Err(format!("the gateway {via} is a host, and forwards nothing")));
            }
        };
        let obstacle = match hop_limit {
            None => format!("the GID {source} is RoCE v1, which can't cross"),
            Some(_) if is_link_local(source) => format!("the GID {source} is link-local, and can't cross"),
            Some(limit @ ..=1) => format!("the hop limit is {limit}, so the packet ends at"),
            Some(_) => {
                let found = self.behind_router(from.port, destination)?;
                return self.reachable(from.port, found.port).map(|()| found);
            }
        };
        Err(format!("{obstacle} the router {}, behind which {destination} lies", router.address))
    }

    /// The netdev to which the router of a port's network would hand a packet.
    pub fn behind_router(&self, from: PortId, destination: IpAddr) -> Result<Station, String> {
        let network = &self.topology.port(from).network;
        let exits =
            self.topology.gateways.iter().filter(|it| it.network == *network && it.subnet.contains(destination));
        let exit = exits.max_by_key(|exit| exit.subnet.prefix_len);
        let exit =
            exit.ok_or_else(|| format!("the router has no route to {destination}: no gateway is in its subnet"))?;
        self.station_with(destination, (network, exit.segment, exit.vlan), from)
    }

    /// The netdev of `port` that has an address, or has it as a GID.
    pub fn stations_with(&self, port: PortId, address: IpAddr) -> impl Iterator<Item = Station> {
        let (entry, gid) = (self.topology.port(port), Gid::from_ip(address));
        let has_gid = move |vlan| entry.gids.iter().flatten().any(|own| (own.gid, own.vlan) == (gid, vlan));
        let holders = entry.netdevs().filter(move |netdev| netdev.has(address) || has_gid(netdev.vlan));
        holders.map(move |netdev| Station { port, vlan: netdev.vlan })
    }

    /// Who has an address on one link. Ports of a bond share their addresses, so `asker` comes first.
    fn station_with(
        &self,
        address: IpAddr,
        place: (&str, u32, Option<VlanId>),
        asker: PortId,
    ) -> Result<Station, String> {
        let (topology, (network, segment, vlan)) = (&self.topology, place);
        let owners = [Address::Ip(address), Address::Gid(Gid::from_ip(address))].map(|key| self.directory.owners(key));
        let stations = owners.into_iter().flatten().flat_map(|port| self.stations_with(*port, address));
        let obstacle = |station: &Station| {
            let port = topology.port(station.port);
            let is_down = self.netdev(*station).is_ok_and(|netdev| !netdev.up);
            [port.network != network, station.vlan != vlan, port.segment != segment, is_down, station.port != asker]
        };
        let Some(best) = stations.min_by_key(obstacle) else {
            let mut others = topology.ports().filter(|(id, port)| *id != asker && port.network == network);
            let is_alone = vlan.is_some() && !others.any(|(_, port)| port.netdev_on(vlan).is_some());
            let hint = if is_alone { format!(", and no other has {}", vlan_name(vlan)) } else { String::new() };
            return Err(format!("no port on network \"{network}\" has the address {address}{hint}"));
        };
        let (theirs, ours) = (&topology.port(best.port).network, topology.port_name(asker));
        let why = match obstacle(&best) {
            [true, ..] => format!(" on network \"{theirs}\", but {ours} is on \"{network}\""),
            [_, true, ..] => format!(" on {}, and the frames are on {}", vlan_name(best.vlan), vlan_name(vlan)),
            [_, _, true, ..] => ", which only a router reaches".into(),
            [_, _, _, true, _] => ", whose netdev is down".into(),
            _ => return Ok(best),
        };
        Err(format!("{address} belongs to {}{why}", topology.port_name(best.port)))
    }
}
