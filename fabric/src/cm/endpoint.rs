//! The addresses that ids bind and connect to, and the port spaces they live in.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::address::{Gid, Pkey};

/// A namespace of port numbers. The discriminants are those of `rdma_port_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PortSpace {
    Ipoib = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    /// The space with this `rdma_port_space` value.
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|space| *space as u16 == code)
    }

    /// The service id of a port in this space.
    pub fn service(self, port: u16) -> ServiceId {
        ServiceId((self as u64) << 16 | u64::from(port))
    }
}

/// What a request asks for: a port space, then a 16-bit port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServiceId(pub u64);

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match u16::try_from(self.0 >> 16).ok().and_then(PortSpace::from_code) {
            Some(space) => write!(f, "port {} of RDMA_PS_{}", self.0 as u16, format!("{space:?}").to_uppercase()),
            None => write!(f, "service {:#x}", self.0),
        }
    }
}

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
    Ib,
}

/// The content of a `sockaddr_in`, `sockaddr_in6` or `sockaddr_ib`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Endpoint {
    Ip { address: IpAddr, port: u16, scope_id: u32 },
    Ib { gid: Gid, pkey: Pkey, service: ServiceId, service_mask: u64 },
}

impl Endpoint {
    /// An IP address and port, with no scope.
    pub fn ip(address: impl Into<IpAddr>, port: u16) -> Self {
        Self::Ip { address: address.into(), port, scope_id: 0 }
    }

    /// A GID and exactly one service.
    pub fn ib(gid: Gid, pkey: Pkey, service: ServiceId) -> Self {
        Self::Ib { gid, pkey, service, service_mask: u64::MAX }
    }

    /// The service that the endpoint names for an id of `space`.
    pub fn service(&self, space: PortSpace) -> ServiceId {
        match *self {
            Self::Ip { port, .. } => space.service(port),
            Self::Ib { service, .. } => service,
        }
    }

    pub(super) fn family(&self) -> Family {
        match self {
            Self::Ip { address: IpAddr::V4(_), .. } => Family::Ipv4,
            Self::Ip { .. } => Family::Ipv6,
            Self::Ib { .. } => Family::Ib,
        }
    }

    /// The address in the shape of a GID, which all families fit in.
    pub(super) fn host(&self) -> Gid {
        match *self {
            Self::Ip { address, .. } => Gid::from_ip(address),
            Self::Ib { gid, .. } => gid,
        }
    }

    pub(super) fn port(&self) -> u16 {
        match *self {
            Self::Ip { port, .. } => port,
            Self::Ib { service, service_mask, .. } => (service.0 & service_mask) as u16,
        }
    }

    pub(super) fn is_unspecified(&self) -> bool {
        self.host().to_ip().is_unspecified()
    }

    /// Whether the address names no device. The kernel counts loopback addresses among the wildcards.
    pub(super) fn is_any(&self) -> bool {
        self.is_unspecified() || self.host().to_ip().is_loopback()
    }

    /// The interface of a link-local address, which is 0 if the caller left it out.
    pub(super) fn link_scope(&self) -> Option<u32> {
        match *self {
            Self::Ip { address: IpAddr::V6(v6), scope_id, .. } if v6.is_unicast_link_local() => Some(scope_id),
            _ => None,
        }
    }

    /// The wildcard of the same family, scope and partition, with no port.
    pub(super) fn wildcard(&self) -> Self {
        match *self {
            Self::Ip { address: IpAddr::V4(_), .. } => Self::ip(Ipv4Addr::UNSPECIFIED, 0),
            Self::Ip { scope_id, .. } => Self::Ip { address: Ipv6Addr::UNSPECIFIED.into(), port: 0, scope_id },
            Self::Ib { pkey, .. } => Self::Ib { gid: Gid::default(), pkey, service: ServiceId(0), service_mask: 0 },
        }
    }

    /// The loopback address of the same family.
    pub(super) fn loopback(&self) -> IpAddr {
        if self.family() == Family::Ipv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
    }

    /// Replaces the address and keeps the port.
    pub(super) fn set_host(&mut self, host: IpAddr) {
        match self {
            Self::Ip { address, .. } => *address = host,
            Self::Ib { gid, .. } => *gid = Gid::from_ip(host),
        }
    }

    pub(super) fn set_service(&mut self, new: ServiceId) {
        match self {
            Self::Ip { port, .. } => *port = new.0 as u16,
            Self::Ib { service, service_mask, .. } => (*service, *service_mask) = (new, u64::MAX),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ip { address, port, .. } => std::net::SocketAddr::new(address, port).fmt(f),
            Self::Ib { gid, .. } => write!(f, "gid[{gid}]:{}", self.port()),
        }
    }
}
