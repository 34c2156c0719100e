//! What a network namespace's kernel says unasked.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{NetlinkBuffer, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, NetlinkAddr};

use super::Routing;

#[derive(Default)]
pub struct News {
    /// The neighbours that are asked for: a netdev's index, and the address that it wants to reach.
    pub queries: Vec<(u32, IpAddr)>,
    /// Whether a link, an address or a route may have changed.
    pub has_changed: bool,
}

/// Listens to the network namespace in which it was opened.
pub struct Watch(OwnedFd);

fn query(message: &[u8]) -> Option<(u32, IpAddr)> {
    let payload = NetlinkMessage::deserialize(message).ok()?.payload;
    let NetlinkPayload::InnerMessage(RouteNetlinkMessage::GetNeighbour(query)) = payload else { return None };
    query.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => Some((query.header.ifindex, (*v4).into())),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => Some((query.header.ifindex, (*v6).into())),
        _ => None,
    })
}

impl Watch {
    pub fn open() -> nix::Result<Self> {
        let addresses = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let groups =
            libc::RTMGRP_NEIGH | libc::RTMGRP_LINK | addresses | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let Routing(socket) = Routing::open()?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Takes all that waits.
    pub fn take(&self) -> News {
        let (mut news, mut buffer) = (News::default(), [0; 512]);
        loop {
            match socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                Ok(length) => match NetlinkBuffer::new(&buffer).message_type() {
                    libc::RTM_GETNEIGH => news.queries.extend(query(&buffer[..length])),
                    libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {}
                    _ => news.has_changed = true,
                },
                Err(Errno::ENOBUFS) => news.has_changed = true,
                Err(_) => return news,
            }
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
