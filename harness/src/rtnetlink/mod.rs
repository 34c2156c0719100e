//! The routing-netlink requests that build a network, and read one.

mod follow;
mod news;
mod read;

pub use news::{News, Watch};

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use fabric::topology::{InterfaceAddress, IpRoute, Netdev, VlanId};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoBridge, InfoData, InfoKind, InfoVeth, InfoVlan, LinkAttribute,
    LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::neighbour_table::{NeighbourTableAttribute, NeighbourTableMessage, NeighbourTableParameter};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, SockFlag, SockProtocol, SockType};

/// A socket to the network namespace in which it was opened.
pub struct Routing(OwnedFd);

impl Routing {
    pub fn open() -> nix::Result<Self> {
        let family = socket::AddressFamily::Netlink;
        socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute).map(Self)
    }

    pub fn add_bridge(&self, index: u32) -> nix::Result<()> {
        let mut bridge = link(index, Some(true));
        // With no querier on the network, snooping would only add timers.
        let options = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(0)]);
        bridge.attributes =
            vec![LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge), LinkInfo::Data(options)])];
        self.request(RouteNetlinkMessage::NewLink(bridge), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Adds a veth pair: `port` on `bridge` here, and `netdev` in the namespace `far`. Both ends are down.
    pub fn add_cable(&self, port: u32, bridge: u32, netdev: &Netdev, far: &File) -> nix::Result<()> {
        // By default a veth gets a queue for each CPU.
        let shared = [LinkAttribute::Mtu(netdev.mtu), LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
        let mut peer = link(netdev.ifindex, None);
        peer.attributes = vec![
            LinkAttribute::IfName(netdev.name.clone()),
            LinkAttribute::Address(netdev.mac.into()),
            LinkAttribute::NetNsFd(far.as_raw_fd()),
        ];
        peer.attributes.extend(shared.clone());
        let mut near = link(port, None);
        let kind = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)))];
        near.attributes = vec![LinkAttribute::Controller(bridge), LinkAttribute::LinkInfo(kind)];
        near.attributes.extend(shared);
        self.request(RouteNetlinkMessage::NewLink(near), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Adds a VLAN that is down.
    pub fn add_vlan(&self, parent: u32, id: VlanId, netdev: &Netdev) -> nix::Result<()> {
        let mut vlan = link(netdev.ifindex, None);
        let kind = vec![LinkInfo::Kind(InfoKind::Vlan), LinkInfo::Data(InfoData::Vlan(vec![InfoVlan::Id(id.0)]))];
        vlan.attributes = vec![
            LinkAttribute::IfName(netdev.name.clone()),
            LinkAttribute::Link(parent),
            LinkAttribute::LinkInfo(kind),
        ];
        self.request(RouteNetlinkMessage::NewLink(vlan), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn remove_link(&self, index: u32) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::DelLink(link(index, None)), 0)
    }

    pub fn set_mtu(&self, index: u32, mtu: u32) -> nix::Result<()> {
        self.set_link(index, LinkAttribute::Mtu(mtu))
    }

    pub fn set_mac(&self, index: u32, mac: [u8; 6]) -> nix::Result<()> {
        self.set_link(index, LinkAttribute::Address(mac.into()))
    }

    fn set_link(&self, index: u32, attribute: LinkAttribute) -> nix::Result<()> {
        let mut change = link(index, None);
        change.attributes = vec![attribute];
        self.request(RouteNetlinkMessage::SetLink(change), 0)
    }

    pub fn add_route(&self, index: u32, route: IpRoute) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::NewRoute(route_message(index, route)), NLM_F_CREATE)
    }

    pub fn remove_route(&self, index: u32, route: IpRoute) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::DelRoute(route_message(index, route)), 0)
    }

    pub fn set_up(&self, index: u32, up: bool) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::SetLink(link(index, Some(up))), 0)
    }

    /// Has the kernel act on a change of carrier now. Left alone, it takes up to a second.
    pub fn settle(&self, index: u32) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::GetLink(link(index, None)), 0)
    }

    /// Says whether the kernel makes an IPv6 link-local address from the MAC when the netdev comes up.
    pub fn derive_link_local(&self, index: u32, is_wanted: bool) -> nix::Result<()> {
        let mode = AfSpecInet6::AddrGenMode(if is_wanted { In6AddrGenMode::Eui64 } else { In6AddrGenMode::None });
        self.set_link(index, LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(vec![mode])]))
    }

    /// Adds an address that is usable at once, with no duplicate address detection.
    pub fn add_address(&self, index: u32, address: InterfaceAddress) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::NewAddress(address_message(index, address)), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove_address(&self, index: u32, address: InterfaceAddress) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::DelAddress(address_message(index, address)), 0)
    }

    /// Has the kernel send its first probe for each neighbour of a netdev to [`NeighbourQueries`].
    pub fn query_user_space(&self, index: u32, ipv6_too: bool) -> nix::Result<()> {
        let tables = [("arp_cache", true), ("ndisc_cache", ipv6_too)];
        tables.into_iter().filter(|(_, wanted)| *wanted).try_for_each(|(name, _)| {
            let mut change = NeighbourTableMessage::default();
            let parameters = vec![NeighbourTableParameter::Ifindex(index), NeighbourTableParameter::AppProbes(1)];
            change.attributes =
                vec![NeighbourTableAttribute::Name(name.into()), NeighbourTableAttribute::Parms(parameters)];
            self.request(RouteNetlinkMessage::SetNeighbourTable(change), 0)
        })
    }

    pub fn add_permanent_neighbour(&self, index: u32, address: IpAddr, mac: [u8; 6]) -> nix::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = family(address);
        message.header.ifindex = index;
        message.header.state = NeighbourState::Permanent;
        let destination = match address {
            IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
            IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
        };
        message.attributes =
            vec![NeighbourAttribute::Destination(destination), NeighbourAttribute::LinkLocalAddress(mac.into())];
        self.request(RouteNetlinkMessage::NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    fn send(&self, body: RouteNetlinkMessage, flags: u16) -> nix::Result<()> {
        let mut message = NetlinkMessage::from(body);
        message.header.flags = flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        socket::send(self.0.as_raw_fd(), &bytes, MsgFlags::empty()).map(drop)
    }

    /// Sends a request and waits for its acknowledgement, skipping any other answer.
    fn request(&self, body: RouteNetlinkMessage, flags: u16) -> nix::Result<()> {
        self.send(body, NLM_F_REQUEST | NLM_F_ACK | flags)?;
        loop {
            // A netlink header, and the error code that follows it in an acknowledgement.
            let mut answer = [0; 20];
            socket::recv(self.0.as_raw_fd(), &mut answer, MsgFlags::empty())?;
            let [_, _, _, _, kind_0, kind_1, .., a, b, c, d] = answer;
            if i32::from(u16::from_ne_bytes([kind_0, kind_1])) == libc::NLMSG_ERROR {
                return match i32::from_ne_bytes([a, b, c, d]) {
                    0 => Ok(()),
                    negated => Err(Errno::from_raw(-negated)),
                };
            }
        }
    }
}

fn link(index: u32, up: Option<bool>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.header.change_mask.set(LinkFlags::Up, up.is_some());
    message.header.flags.set(LinkFlags::Up, up == Some(true));
    message
}

fn address_message(index: u32, address: InterfaceAddress) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(address.address);
    message.header.prefix_len = address.prefix_len;
    message.header.index = index;
    message.header.flags.set(AddressHeaderFlags::Nodad, address.address.is_ipv6());
    message.attributes = vec![AddressAttribute::Local(address.address), AddressAttribute::Address(address.address)];
    message.attributes.extend(address.broadcast().map(AddressAttribute::Broadcast));
    message
}

fn route_message(index: u32, IpRoute { to, via, metric, hop_limit }: IpRoute) -> RouteMessage {
    let address = |ip| match ip {
        IpAddr::V4(v4) => RouteAddress::Inet(v4),
        IpAddr::V6(v6) => RouteAddress::Inet6(v6),
    };
    let mut message = RouteMessage::default();
    message.header.address_family = family(to.address);
    message.header.destination_prefix_length = to.prefix_len;
    message.header.table = libc::RT_TABLE_MAIN;
    message.header.protocol = RouteProtocol::Boot;
    message.header.kind = RouteType::Unicast;
    message.header.scope = if via.is_some() { RouteScope::Universe } else { RouteScope::Link };
    message.attributes = vec![
        RouteAttribute::Destination(address(to.address)),
        RouteAttribute::Oif(index),
        RouteAttribute::Priority(metric),
    ];
    message.attributes.extend(via.map(|via| RouteAttribute::Gateway(address(via))));
    message
        .attributes
        .extend(hop_limit.map(|limit| RouteAttribute::Metrics(vec![RouteMetric::Hoplimit(limit.into())])));
    message
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
