//! rtnetlink: the kernel's answers about the node's links, addresses and routes.

use std::net::IpAddr;

use fabric::topology::InterfaceAddress;
use libc::{RT_SCOPE_HOST, RT_SCOPE_LINK, RT_SCOPE_UNIVERSE, RT_TABLE_LOCAL, RT_TABLE_MAIN};
use netlink_packet_core::NlasIterator;

use super::endpoint::is_link_local;
use super::netdev::{self, Interface, QUEUE_LENGTH};
use crate::boundary::netlink::{Record, exchange};

/// The sizes of `ifinfomsg` and `rtmsg`.
const LINK_HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;

/// Each kind of object has four message types in a row: new, delete, get and set.
const GET_OFFSET: u16 = 2;

/// The datagrams that the kernel would send to the socket at `port_id` in answer to one datagram.
pub fn answer(request: &[u8], port_id: u32) -> Vec<Vec<u8>> {
    let interfaces = netdev::interfaces().unwrap_or_default();
    exchange(request, port_id, |kind, is_dump, payload| {
        let family = payload.first().copied().unwrap_or(0);
        let wanted = |assigned: &&InterfaceAddress| family == 0 || family == family_of(assigned.address);
        let assigned = || interfaces.iter().flat_map(|it| it.addresses.iter().filter(wanted).map(move |at| (it, *at)));
        let records = match (kind, is_dump) {
            _ if kind % 4 != GET_OFFSET => return Err(libc::EPERM),
            (libc::RTM_GETLINK, true) => interfaces.iter().map(link).collect(),
            (libc::RTM_GETLINK, false) => vec![link(find_link(&interfaces, payload).ok_or(libc::ENODEV)?)],
            (libc::RTM_GETADDR, true) => assigned().map(|(interface, at)| address(interface, at)).collect(),
            (libc::RTM_GETROUTE, true) => assigned().flat_map(|(interface, at)| routes(interface, at)).collect(),
            (libc::RTM_GETROUTE, false) => vec![find_route(&interfaces, payload)?],
            (_, true) => Vec::new(),
            (_, false) => return Err(libc::EOPNOTSUPP),
        };
        Ok((kind - GET_OFFSET, records))
    })
}

fn family_of(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The value of an attribute after a header of `header` bytes.
fn attribute(payload: &[u8], header: usize, kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(payload.get(header..)?).map_while(Result::ok);
    attributes.find(|attribute| attribute.kind() == kind).map(|attribute| attribute.value().to_vec())
}

fn link(interface: &Interface) -> Record {
    let Interface { index, flags, hardware_type, .. } = interface;
    let header = [&[0, 0][..], &hardware_type.to_ne_bytes(), &index.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 4]];
    let has_carrier = flags & libc::IFF_LOWER_UP != 0;
    let state = match has_carrier {
        _ if interface.is_loopback() => libc::IF_OPER_UNKNOWN,
        true => libc::IF_OPER_UP,
        false => libc::IF_OPER_DOWN,
    };
    Record(header.concat())
        .with_text(libc::IFLA_IFNAME.into(), &interface.name)
        .with_u32(libc::IFLA_TXQLEN.into(), QUEUE_LENGTH)
        .with(libc::IFLA_OPERSTATE.into(), [state as u8])
        .with(libc::IFLA_LINKMODE.into(), [0])
        .with_u32(libc::IFLA_MTU.into(), interface.mtu)
        .with_u32(libc::IFLA_GROUP.into(), 0u32)
        .with(libc::IFLA_CARRIER.into(), [has_carrier.into()])
        .with_text(libc::IFLA_QDISC.into(), "noqueue")
        .with(libc::IFLA_ADDRESS.into(), &interface.hardware_address)
        .with(libc::IFLA_BROADCAST.into(), &interface.hardware_broadcast)
}

fn find_link<'a>(interfaces: &'a [Interface], payload: &[u8]) -> Option<&'a Interface> {
    let index = u32::from_ne_bytes(*payload.get(4..)?.first_chunk()?);
    let name = attribute(payload, LINK_HEADER, libc::IFLA_IFNAME).unwrap_or_default();
    let name = name.split(|byte| *byte == 0).next();
    interfaces.iter().find(|it| if index == 0 { Some(it.name.as_bytes()) == name } else { it.index == index })
}

fn address(interface: &Interface, assigned: InterfaceAddress) -> Record {
    let ip = assigned.address;
    let scope = match ip {
        _ if ip.is_loopback() => RT_SCOPE_HOST,
        _ if is_link_local(ip) => RT_SCOPE_LINK,
        _ => RT_SCOPE_UNIVERSE,
    };
    let header =
        [[family_of(ip), assigned.prefix_len, libc::IFA_F_PERMANENT as u8, scope], interface.index.to_ne_bytes()];
    let mut record = Record(header.concat()).with(libc::IFA_ADDRESS.into(), octets(ip));
    if ip.is_ipv4() {
        record = record.with(libc::IFA_LOCAL.into(), octets(ip)).with_text(libc::IFA_LABEL.into(), &interface.name);
    }
    if let Some(broadcast) = interface.broadcast(assigned) {
        record = record.with(libc::IFA_BROADCAST.into(), octets(broadcast));
    }
    // For ever, and made at boot.
    record.with(libc::IFA_CACHEINFO.into(), [[0xff; 8], [0; 8]].concat())
}

/// A route to `destination` from the address `source` of `interface`.
fn route(interface: &Interface, source: IpAddr, destination: InterfaceAddress, is_local: bool) -> Record {
    let (table, kind) = if is_local { (RT_TABLE_LOCAL, libc::RTN_LOCAL) } else { (RT_TABLE_MAIN, libc::RTN_UNICAST) };
    let scope = match is_local {
        _ if source.is_ipv6() => RT_SCOPE_UNIVERSE,
        true => RT_SCOPE_HOST,
        false => RT_SCOPE_LINK,
    };
    let header = [family_of(source), destination.prefix_len, 0, 0, table, libc::RTPROT_KERNEL, scope, kind, 0, 0, 0, 0];
    Record(header.into())
        .with_u32(libc::RTA_TABLE.into(), table)
        .with(libc::RTA_DST.into(), octets(destination.address))
        .with(libc::RTA_PREFSRC.into(), octets(source))
        .with_u32(libc::RTA_OIF.into(), interface.index)
}

fn single(address: IpAddr) -> InterfaceAddress {
    InterfaceAddress { address, prefix_len: if address.is_ipv4() { 32 } else { 128 } }
}

/// The routes that the kernel makes for an address: to its subnet, and to itself.
fn routes(interface: &Interface, assigned: InterfaceAddress) -> Vec<Record> {
    let subnet = InterfaceAddress { address: netdev::network(assigned), ..assigned };
    let mut routes = vec![route(interface, assigned.address, subnet, interface.is_loopback())];
    if subnet != single(assigned.address) {
        routes.push(route(interface, assigned.address, single(assigned.address), true));
    }
    routes
}

fn find_route(interfaces: &[Interface], payload: &[u8]) -> Result<Record, i32> {
    let destination = attribute(payload, ROUTE_HEADER, libc::RTA_DST).ok_or(libc::EINVAL)?;
    let as_ipv4 = <[u8; 4]>::try_from(&destination[..]).map(IpAddr::from);
    let destination = as_ipv4.or(<[u8; 16]>::try_from(&destination[..]).map(IpAddr::from)).or(Err(libc::EINVAL))?;
    let exit = attribute(payload, ROUTE_HEADER, libc::RTA_OIF).filter(|index| *index != [0; 4]);
    let allowed = interfaces.iter().filter(|it| exit.as_ref().is_none_or(|index| *index == it.index.to_ne_bytes()));
    let candidates = allowed.flat_map(|it| it.addresses.iter().map(move |assigned| (it, assigned)));
    let (interface, source) = candidates
        .filter(|(_, assigned)| assigned.contains(destination))
        .min_by_key(|(_, assigned)| (assigned.address != destination, !assigned.prefix_len))
        .ok_or(libc::ENETUNREACH)?;
    let is_local = source.address == destination || interface.is_loopback();
    // The node's own addresses are reached through loopback.
    let interface = interfaces.iter().find(|it| is_local && exit.is_none() && it.is_loopback()).unwrap_or(interface);
    Ok(route(interface, source.address, single(destination), is_local))
}
