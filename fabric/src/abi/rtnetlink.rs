//! rtnetlink: the kernel's answers about the node's links, addresses and routes.

use std::net::IpAddr;

use libc::{RT_SCOPE_HOST, RT_SCOPE_LINK, RT_SCOPE_UNIVERSE, RT_TABLE_LOCAL, RT_TABLE_MAIN};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::interface::{Interface, QUEUE_LENGTH, is_link_local, network};
use super::netlink::{Attributes, Record, exchange};
use crate::topology::{InterfaceAddress, IpRoute};

/// `ifinfomsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    family: u8,
    padding: u8,
    hardware_type: u16,
    index: u32,
    flags: i32,
    change: u32,
}

/// `ifaddrmsg`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct AddressHeader {
    family: u8,
    prefix_len: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

/// `rtmsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_len: u8,
    source_len: u8,
    tos: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

/// Each kind of object has four message types in a row: new, delete, get and set.
const GET_OFFSET: u16 = 2;

/// The datagrams that the kernel would send to the socket at `port_id` in answer to one datagram.
pub fn answer(interfaces: &[Interface], request: &[u8], port_id: u32) -> Vec<Vec<u8>> {
    exchange(request, port_id, |kind, is_dump, payload| {
        let family = payload.first().copied().unwrap_or(0);
        let wanted = |assigned: &&InterfaceAddress| family == 0 || family == family_of(assigned.address);
        let assigned = || interfaces.iter().flat_map(|it| it.addresses.iter().filter(wanted).map(move |at| (it, *at)));
        let records = match (kind, is_dump) {
            _ if kind % 4 != GET_OFFSET => return Err(libc::EPERM),
            (libc::RTM_GETLINK, true) => interfaces.iter().map(link).collect(),
            (libc::RTM_GETLINK, false) => vec![link(find_link(interfaces, payload).ok_or(libc::ENODEV)?)],
            (libc::RTM_GETADDR, true) => assigned().map(|(interface, at)| address(interface, at)).collect(),
            (libc::RTM_GETROUTE, true) => {
                let added = interfaces.iter().flat_map(|it| it.routes.iter().map(move |route| (it, route)));
                let added = added.filter(|(_, route)| wanted(&&route.to)).map(|(it, route)| added_route(it, route));
                added.chain(assigned().flat_map(|(interface, at)| routes(interface, at))).collect()
            }
            (libc::RTM_GETROUTE, false) => vec![find_route(interfaces, payload)?],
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

fn link(interface: &Interface) -> Record {
    let Interface { index, flags, hardware_type, .. } = *interface;
    let header = LinkHeader { hardware_type, index, flags, ..FromZeros::new_zeroed() };
    let has_carrier = flags & libc::IFF_LOWER_UP != 0;
    let state = match has_carrier {
        _ if interface.is_loopback() => libc::IF_OPER_UNKNOWN,
        true => libc::IF_OPER_UP,
        false => libc::IF_OPER_DOWN,
    };
    Record::headed(header)
        .with_text(libc::IFLA_IFNAME, &interface.name)
        .with_u32(libc::IFLA_TXQLEN, QUEUE_LENGTH)
        .with(libc::IFLA_OPERSTATE, [state as u8])
        .with(libc::IFLA_LINKMODE, [0])
        .with_u32(libc::IFLA_MTU, interface.mtu)
        .with_u32(libc::IFLA_GROUP, 0u32)
        .with(libc::IFLA_CARRIER, [has_carrier.into()])
        .with_text(libc::IFLA_QDISC, "noqueue")
        .with(libc::IFLA_ADDRESS, &interface.hardware_address)
        .with(libc::IFLA_BROADCAST, &interface.hardware_broadcast)
}

fn find_link<'a>(interfaces: &'a [Interface], payload: &[u8]) -> Option<&'a Interface> {
    let (LinkHeader { index, .. }, attributes) = LinkHeader::read_from_prefix(payload).ok()?;
    let name = Attributes(attributes).text(libc::IFLA_IFNAME);
    interfaces.iter().find(|it| if index == 0 { Some(it.name.as_bytes()) == name } else { it.index == index })
}

fn address(interface: &Interface, assigned: InterfaceAddress) -> Record {
    let ip = assigned.address;
    let scope = match ip {
        _ if ip.is_loopback() => RT_SCOPE_HOST,
        _ if is_link_local(ip) => RT_SCOPE_LINK,
        _ => RT_SCOPE_UNIVERSE,
    };
    let flags = libc::IFA_F_PERMANENT as u8;
    let header =
        AddressHeader { family: family_of(ip), prefix_len: assigned.prefix_len, flags, scope, index: interface.index };
    let mut record = Record::headed(header).with(libc::IFA_ADDRESS, octets(ip));
    if ip.is_ipv4() {
        record = record.with(libc::IFA_LOCAL, octets(ip)).with_text(libc::IFA_LABEL, &interface.name);
    }
    if let Some(broadcast) = interface.broadcast(assigned) {
        record = record.with(libc::IFA_BROADCAST, octets(broadcast));
    }
    // For ever, and made at boot.
    record.with(libc::IFA_CACHEINFO, [[0xff; 8], [0; 8]].concat())
}

/// A route to `destination` from the address `source` of `interface`.
fn route(interface: &Interface, source: IpAddr, destination: InterfaceAddress, is_local: bool) -> Record {
    let (table, kind) = if is_local { (RT_TABLE_LOCAL, libc::RTN_LOCAL) } else { (RT_TABLE_MAIN, libc::RTN_UNICAST) };
    let scope = match is_local {
        _ if source.is_ipv6() => RT_SCOPE_UNIVERSE,
        true => RT_SCOPE_HOST,
        false => RT_SCOPE_LINK,
    };
    let header = RouteHeader {
        family: family_of(source),
        destination_len: destination.prefix_len,
        table,
        protocol: libc::RTPROT_KERNEL,
        scope,
        kind,
        ..FromZeros::new_zeroed()
    };
    Record::headed(header)
        .with_u32(libc::RTA_TABLE, table)
        .with(libc::RTA_DST, octets(destination.address))
        .with(libc::RTA_PREFSRC, octets(source))
        .with_u32(libc::RTA_OIF, interface.index)
}

fn added_route(interface: &Interface, IpRoute { to, via, metric, .. }: &IpRoute) -> Record {
    let header = RouteHeader {
        family: family_of(to.address),
        destination_len: to.prefix_len,
        table: RT_TABLE_MAIN,
        protocol: libc::RTPROT_BOOT,
        scope: if via.is_none() && to.address.is_ipv4() { RT_SCOPE_LINK } else { RT_SCOPE_UNIVERSE },
        kind: libc::RTN_UNICAST,
        ..FromZeros::new_zeroed()
    };
    let record = Record::headed(header).with_u32(libc::RTA_TABLE, RT_TABLE_MAIN).with_u32(libc::RTA_PRIORITY, *metric);
    let addresses = [(libc::RTA_DST, (to.prefix_len != 0).then_some(to.address)), (libc::RTA_GATEWAY, *via)];
    let addresses = addresses.into_iter().filter_map(|(kind, address)| Some((kind, octets(address?))));
    addresses.fold(record.with_u32(libc::RTA_OIF, interface.index), |record, (kind, bytes)| record.with(kind, bytes))
}

/// The routes that the kernel makes for an address: to its subnet, and to itself.
fn routes(interface: &Interface, assigned: InterfaceAddress) -> Vec<Record> {
    let subnet = InterfaceAddress { address: network(assigned), ..assigned };
    let mut routes = vec![route(interface, assigned.address, subnet, interface.is_loopback())];
    if subnet != InterfaceAddress::single(assigned.address) {
        routes.push(route(interface, assigned.address, InterfaceAddress::single(assigned.address), true));
    }
    routes
}

fn find_route(interfaces: &[Interface], payload: &[u8]) -> Result<Record, i32> {
    let attributes = Attributes(RouteHeader::read_from_prefix(payload).or(Err(libc::EINVAL))?.1);
    let as_ipv4 = attributes.value::<[u8; 4]>(libc::RTA_DST).map(IpAddr::from);
    let destination = as_ipv4.or(attributes.value::<[u8; 16]>(libc::RTA_DST).map(IpAddr::from)).ok_or(libc::EINVAL)?;
    let exit = attributes.value::<u32>(libc::RTA_OIF).filter(|index| *index != 0);
    let allowed = interfaces.iter().filter(|it| exit.is_none_or(|index| index == it.index));
    let ways = allowed.flat_map(|it| {
        let direct = it.addresses.iter().map(move |own| (it, own, IpRoute::to_subnet(*own)));
        let source = |route: &IpRoute| it.addresses.iter().find(|own| route.via.is_none_or(|via| own.contains(via)));
        direct.chain(it.routes.iter().filter_map(move |route| Some((it, source(route)?, *route))))
    });
    let (interface, source, way) = ways
        .filter(|(.., way)| way.to.contains(destination))
        .min_by_key(|(_, own, way)| (own.address != destination, way.rank()))
        .ok_or(libc::ENETUNREACH)?;
    let is_local = source.address == destination || interface.is_loopback();
    // The node's own addresses are reached through loopback.
    let interface = interfaces.iter().find(|it| is_local && exit.is_none() && it.is_loopback()).unwrap_or(interface);
    let found = route(interface, source.address, InterfaceAddress::single(destination), is_local);
    Ok(way.via.into_iter().fold(found, |record, via| record.with(libc::RTA_GATEWAY, octets(via))))
}
