//! The routing-netlink requests that build a network.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use fabric::topology::{InterfaceAddress, Netdev};
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoBridge, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags,
    LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::neighbour_table::{NeighbourTableAttribute, NeighbourTableMessage, NeighbourTableParameter};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};

/// A socket to the network namespace in which it was opened.
pub(super) struct Routing(OwnedFd);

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

    pub fn set_up(&self, index: u32, up: bool) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::SetLink(link(index, Some(up))), 0)
    }

    /// Has the kernel act on a change of carrier now. Left alone, it takes up to a second.
    pub fn settle(&self, index: u32) -> nix::Result<()> {
        self.request(RouteNetlinkMessage::GetLink(link(index, None)), 0)
    }

    /// Stops the kernel from making up an IPv6 link-local address.
    pub fn forgo_link_local(&self, index: u32) -> nix::Result<()> {
        let mut change = link(index, None);
        let mode = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        change.attributes = vec![LinkAttribute::AfSpecUnspec(vec![mode])];
        self.request(RouteNetlinkMessage::SetLink(change), 0)
    }

    /// Adds an address that is usable at once, with no duplicate address detection.
    pub fn add_address(&self, index: u32, address: InterfaceAddress) -> nix::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = family(address.address);
        message.header.prefix_len = address.prefix_len;
        message.header.index = index;
        message.attributes = vec![AddressAttribute::Local(address.address), AddressAttribute::Address(address.address)];
        match address.address {
            IpAddr::V4(v4) if address.prefix_len < 31 => {
                let broadcast = Ipv4Addr::from_bits(v4.to_bits() | u32::MAX >> address.prefix_len);
                message.attributes.push(AddressAttribute::Broadcast(broadcast));
            }
            IpAddr::V4(_) => {}
            IpAddr::V6(_) => message.header.flags = AddressHeaderFlags::Nodad,
        }
        self.request(RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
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

    /// Sends a request and waits for its acknowledgement, skipping any other answer.
    fn request(&self, body: RouteNetlinkMessage, flags: u16) -> nix::Result<()> {
        let mut message = NetlinkMessage::from(body);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        socket::send(self.0.as_raw_fd(), &bytes, MsgFlags::empty())?;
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

/// The questions for neighbours of the network namespace in which it was opened.
pub(super) struct NeighbourQueries(OwnedFd);

impl NeighbourQueries {
    pub fn open() -> nix::Result<Self> {
        let Routing(socket) = Routing::open()?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, libc::RTMGRP_NEIGH as u32))?;
        Ok(Self(socket))
    }

    /// The next question that waits: a netdev's index, and the address that it wants to reach.
    pub fn next(&self) -> Option<(u32, IpAddr)> {
        let mut buffer = [0; 512];
        loop {
            let length = socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).ok()?;
            let payload = NetlinkMessage::deserialize(&buffer[..length]).map(|message| message.payload);
            if let Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::GetNeighbour(query))) = payload {
                let address = query.attributes.iter().find_map(|attribute| match attribute {
                    NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => Some(IpAddr::V4(*v4)),
                    NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => Some(IpAddr::V6(*v6)),
                    _ => None,
                });
                return Some((query.header.ifindex, address?));
            }
        }
    }
}

impl AsFd for NeighbourQueries {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn link(index: u32, up: Option<bool>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.header.change_mask.set(LinkFlags::Up, up.is_some());
    message.header.flags.set(LinkFlags::Up, up == Some(true));
    message
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
