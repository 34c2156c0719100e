//! Whether each RoCE port, with the GID that programs take by default, can reach one peer.

use std::net::IpAddr;

use fabric::topology::{IpRoute, Netdev, is_link_local};

use super::inventory::{Device, Port};
use super::{Fault, Kind};

/// The port's best route to the peer, and the netdev that has it.
fn route<'a>(port: &Port, netdevs: &'a [Netdev], peer: IpAddr) -> Option<(&'a Netdev, IpRoute)> {
    let own = netdevs.iter().filter(|netdev| port.netdevs.iter().any(|own| own.name == netdev.name));
    own.filter_map(|netdev| Some((netdev, netdev.route_to(peer)?))).min_by_key(|(_, route)| route.rank())
}

pub fn faults(devices: &[Device], netdevs: &[Netdev], peer: IpAddr) -> Vec<Fault> {
    let ports = devices
        .iter()
        .flat_map(|device| device.ports.iter().map(move |it| (format!("{}/{}", device.name, it.port), it)));
    let ports: Vec<_> = ports.filter(|(_, port)| port.link == "RoCE").collect();
    let reaching = ports.iter().find(|(_, port)| route(port, netdevs, peer).is_some());
    let fault = |(name, port): &(String, &Port)| {
        let Some((netdev, route)) = route(port, netdevs, peer) else {
            let (cause, cure) = match reaching {
                Some((other, _)) => (format!("{peer} is on another rail"), format!("use {other} for this peer")),
                None => (format!("no RoCE port has a route to {peer}"), "add a route, or the peer's VLAN".into()),
            };
            return Some(Fault::new(Kind::NoRoute, name, cause, cure));
        };
        let fitting = port.gids.iter().filter(|gid| {
            let address = gid.gid.to_canonical();
            let has_scope = address.is_ipv4() == peer.is_ipv4() && is_link_local(address) == is_link_local(peer);
            has_scope
                && gid.netdev.as_ref() == Some(&netdev.name)
                && (route.via.is_none() || gid.version == Some("RoCE v2"))
        });
        let index = fitting.max_by_key(|gid| gid.version).map(|gid| gid.index);
        let cure = index.map_or(format!("give {} an address that has a RoCE v2 GID", netdev.name), |index| {
            format!("choose GID index {index} (-g {index}, -x {index}, NCCL_IB_GID_INDEX={index})")
        });
        // A netdev that only stands in for a VLAN has the tag in its name.
        let tag = netdev.vlan.map(|id| id.0).or_else(|| netdev.name.rsplit_once('.')?.1.parse().ok());
        let (kind, cause) = match (route.via, tag) {
            _ if index == Some(0) => return None,
            (Some(via), _) => (
                Kind::UnroutableGid,
                format!("{peer} is behind the router {via}, which v1 and link-local GIDs can't cross"),
            ),
            (_, Some(id)) => {
                (Kind::OtherVlan, format!("{peer} is on VLAN {id}, which GID index 0 is not, and the peer must have"))
            }
            _ => return None,
        };
        Some(Fault::new(kind, name, cause, cure))
    };
    ports.iter().filter_map(fault).collect()
}
