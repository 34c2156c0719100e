//! Reads a network namespace's interfaces, with their addresses and routes.
//!
//! Only the attributes that are needed are decoded, so that those which a newer kernel has lengthened do no harm.

use std::net::IpAddr;
use std::os::fd::AsRawFd;

use fabric::topology::{InterfaceAddress, IpRoute, Netdev, VlanId};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::address::AddressMessageBuffer;
use netlink_packet_route::link::LinkMessageBuffer;
use netlink_packet_route::route::RouteMessageBuffer;
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

use super::Routing;

const IFLA_VLAN_ID: u16 = 1;
const RTAX_HOPLIMIT: u16 = 10;

/// An interface as the kernel has it.
#[derive(Clone, Debug)]
pub struct Interface {
    pub netdev: Netdev,
    /// The index of the interface under it, if it is a VLAN.
    pub parent: Option<u32>,
    /// Whether it has routes that [`Netdev::routes`] can't hold: with several next hops, or in other tables.
    pub has_other_routes: bool,
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|attribute| attribute.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_ne_bytes(attribute(attributes, kind)?.try_into().ok()?))
}

fn text(attributes: &[u8], kind: u16) -> Option<&str> {
    Some(str::from_utf8(attribute(attributes, kind)?).ok()?.trim_end_matches('\0'))
}

fn ip(attributes: &[u8], kind: u16) -> Option<IpAddr> {
    let bytes = attribute(attributes, kind)?;
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn interface(message: &[u8]) -> Option<Interface> {
    let link = LinkMessageBuffer::new_checked(message).ok()?;
    let attributes = link.payload();
    let info =
        attribute(attributes, libc::IFLA_LINKINFO).filter(|info| text(info, libc::IFLA_INFO_KIND) == Some("vlan"));
    let tag = info.and_then(|info| attribute(attribute(info, libc::IFLA_INFO_DATA)?, IFLA_VLAN_ID)?.first_chunk());
    let vlan = tag.map(|tag| VlanId(u16::from_ne_bytes(*tag)));
    let mac = attribute(attributes, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).unwrap_or_default();
    let (name, mtu) = (text(attributes, libc::IFLA_IFNAME)?, number(attributes, libc::IFLA_MTU)?);
    let up = link.flags() & libc::IFF_UP as u32 != 0;
    let netdev = Netdev { up, vlan, ..Netdev::new(name.to_owned(), link.link_index(), mac, mtu) };
    Some(Interface { netdev, parent: vlan.and(number(attributes, libc::IFLA_LINK)), has_other_routes: false })
}

fn add_address(interfaces: &mut [Interface], message: &[u8]) -> Option<()> {
    let entry = AddressMessageBuffer::new_checked(message).ok()?;
    let address = ip(entry.payload(), libc::IFA_LOCAL).or_else(|| ip(entry.payload(), libc::IFA_ADDRESS))?;
    let owner = interfaces.iter_mut().find(|it| it.netdev.ifindex == entry.index())?;
    owner.netdev.addresses.push(InterfaceAddress { address, prefix_len: entry.prefix_len() });
    Some(())
}

fn add_route(interfaces: &mut [Interface], message: &[u8]) -> Option<()> {
    let entry = RouteMessageBuffer::new_checked(message).ok()?;
    let attributes = entry.payload();
    if entry.kind() != libc::RTN_UNICAST || entry.protocol() == libc::RTPROT_KERNEL {
        return None;
    }
    let hops = attribute(attributes, libc::RTA_MULTIPATH);
    // `rtnexthop` has the interface's index after four bytes.
    let first_hop = hops.and_then(|hops| Some(u32::from_ne_bytes(*hops.get(4..)?.first_chunk()?)));
    let index = number(attributes, libc::RTA_OIF).or(first_hop)?;
    let owner = interfaces.iter_mut().find(|it| it.netdev.ifindex == index)?;
    if entry.table() != libc::RT_TABLE_MAIN || hops.is_some() {
        owner.has_other_routes = true;
        return None;
    }
    let any = match i32::from(entry.address_family()) {
        libc::AF_INET => IpAddr::from([0; 4]),
        _ => IpAddr::from([0; 16]),
    };
    let address = ip(attributes, libc::RTA_DST).unwrap_or(any);
    let hop_limit = attribute(attributes, libc::RTA_METRICS).and_then(|metrics| number(metrics, RTAX_HOPLIMIT));
    owner.netdev.routes.push(IpRoute {
        to: InterfaceAddress { address, prefix_len: entry.destination_prefix_length() },
        via: ip(attributes, libc::RTA_GATEWAY),
        metric: number(attributes, libc::RTA_PRIORITY).unwrap_or(0),
        hop_limit: hop_limit.and_then(|limit| limit.try_into().ok()).filter(|limit| *limit != 0),
    });
    Some(())
}

impl Routing {
    /// Every interface of the namespace.
    pub fn interfaces(&self) -> nix::Result<Vec<Interface>> {
        let mut all = Vec::new();
        self.dump(RouteNetlinkMessage::GetLink(Default::default()), |message| all.extend(interface(message)))?;
        self.dump(RouteNetlinkMessage::GetAddress(Default::default()), |message| _ = add_address(&mut all, message))?;
        self.dump(RouteNetlinkMessage::GetRoute(Default::default()), |message| _ = add_route(&mut all, message))?;
        Ok(all)
    }

    /// Hands `take` the body of each answer.
    fn dump(&self, request: RouteNetlinkMessage, mut take: impl FnMut(&[u8])) -> nix::Result<()> {
        self.send(request, NLM_F_REQUEST | NLM_F_DUMP)?;
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..length];
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                match i32::from(message.message_type()) {
                    libc::NLMSG_DONE => return Ok(()),
                    libc::NLMSG_ERROR => return Err(Errno::EPROTO),
                    _ => take(message.payload()),
                }
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
