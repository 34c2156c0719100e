//! Network interfaces, with their addresses and routes, and the routers between their subnets.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// The prefix of IPv6 link-local addresses, which is also InfiniBand's default subnet prefix.
pub const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// Linux turns IPv6 off on an interface with a smaller MTU.
pub const IPV6_MIN_MTU: u32 = 1280;

/// A network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Netdev {
    pub name: String,
    /// Unique in the node: `lo` is 1, `eth0` is 2, and the ports' interfaces follow.
    pub ifindex: u32,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// What `ip link set` last made it, whether or not there is a carrier.
    pub up: bool,
    /// The tag of its frames, if it is a VLAN on a port's own interface.
    pub vlan: Option<VlanId>,
    /// Every address, the IPv6 link-local one included.
    pub addresses: Vec<InterfaceAddress>,
    /// The routes besides those to the subnets of its addresses.
    pub routes: Vec<IpRoute>,
    /// The interfaces under this one, if it is a bond. They exist only in sysfs.
    pub bond_links: Vec<String>,
}

/// An 802.1Q tag, from 1 to 4094.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VlanId(pub u16);

impl VlanId {
    pub const RANGE: std::ops::RangeInclusive<u16> = 1..=4094;

    /// `eth1.100`, or `vlan100` where that would be too long for an interface's name.
    pub fn default_name(self, parent: &str) -> String {
        let name = format!("{parent}.{self}");
        if name.len() < libc::IFNAMSIZ { name } else { format!("vlan{self}") }
    }
}

impl fmt::Display for VlanId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An IP address with its prefix length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub address: IpAddr,
    pub prefix_len: u8,
}

impl InterfaceAddress {
    /// The subnet of all addresses of one IP version: that of `like`.
    pub fn everything(like: IpAddr) -> Self {
        Self { address: like, prefix_len: 0 }.subnet()
    }

    /// The subnet that holds one address alone.
    pub fn single(address: IpAddr) -> Self {
        Self { address, prefix_len: if address.is_ipv4() { 32 } else { 128 } }
    }

    /// Whether a port's interface can have this address.
    pub fn is_assignable(self) -> bool {
        let is_special = match self.address {
            IpAddr::V4(v4) => v4.is_broadcast(),
            IpAddr::V6(v6) => v6.to_ipv4_mapped().is_some(),
        };
        !(is_special || self.address.is_loopback() || self.address.is_multicast() || self.address.is_unspecified())
    }

    /// Whether `other` is in this address's subnet.
    pub fn contains(&self, other: IpAddr) -> bool {
        Self { address: other, ..*self }.subnet() == self.subnet()
    }

    /// The same without the host's bits.
    pub fn subnet(self) -> Self {
        let length = u32::from(self.prefix_len);
        let address = match self.address {
            IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits() & !u32::MAX.unbounded_shr(length)).into(),
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() & !u128::MAX.unbounded_shr(length)).into(),
        };
        Self { address, ..self }
    }

    /// The subnet's broadcast address. IPv6 and point-to-point subnets have none.
    pub fn broadcast(self) -> Option<Ipv4Addr> {
        match self.address {
            IpAddr::V4(v4) if self.prefix_len < 31 => Some((v4.to_bits() | u32::MAX >> self.prefix_len).into()),
            _ => None,
        }
    }
}

impl fmt::Display for InterfaceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix_len)
    }
}

/// An entry of a node's main routing table. It displays as `ip route` prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IpRoute {
    pub to: InterfaceAddress,
    /// The router; `None` if the destinations are on the link.
    pub via: Option<IpAddr>,
    /// Of two routes with one prefix length, the lower metric wins.
    pub metric: u32,
    /// `None` is the system's, [`IpRoute::DEFAULT_HOP_LIMIT`].
    pub hop_limit: Option<u8>,
}

impl IpRoute {
    pub const DEFAULT_HOP_LIMIT: u8 = 64;

    /// The route that Linux makes to the subnet of an address.
    pub fn to_subnet(address: InterfaceAddress) -> Self {
        Self {
            to: address.subnet(),
            via: None,
            metric: if address.address.is_ipv4() { 0 } else { 256 },
            hop_limit: None,
        }
    }

    /// The better of two routes to one address has the lower rank.
    pub fn rank(&self) -> impl Ord + use<> {
        (std::cmp::Reverse(self.to.prefix_len), self.metric)
    }
}

impl fmt::Display for IpRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.to.prefix_len == 0 { f.write_str("default") } else { self.to.fmt(f) }?;
        self.via.iter().try_for_each(|via| write!(f, " via {via}"))?;
        if self.metric != 0 {
            write!(f, " metric {}", self.metric)?;
        }
        self.hop_limit.iter().try_for_each(|limit| write!(f, " hoplimit {limit}"))
    }
}

impl Netdev {
    /// From the one that fits RoCE's smallest packets to IPoIB's largest.
    pub const MTUS: std::ops::RangeInclusive<u32> = 352..=65520;

    /// An interface that is up, and has no address.
    pub fn new(name: String, ifindex: u32, mac: [u8; 6], mtu: u32) -> Self {
        let (addresses, routes, bond_links) = Default::default();
        Self { name, ifindex, mac, mtu, up: true, vlan: None, addresses, routes, bond_links }
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.address == address)
    }

    /// The interface's part of the routing table. One that is down has none.
    pub fn all_routes(&self) -> impl Iterator<Item = IpRoute> {
        let to_subnets = self.addresses.iter().copied().map(IpRoute::to_subnet);
        to_subnets.chain(self.routes.iter().copied()).filter(|_| self.up)
    }

    /// The interface's best route to `destination`; among equals, the first.
    pub fn route_to(&self, destination: IpAddr) -> Option<IpRoute> {
        self.all_routes().filter(|route| route.to.contains(destination)).min_by_key(IpRoute::rank)
    }

    /// The address that packets to `destination` leave with, unless the sender has chosen one.
    pub fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        let next_hop = self.route_to(destination).and_then(|route| route.via).unwrap_or(destination);
        let candidates = self.addresses.iter().filter(|own| own.address.is_ipv4() == destination.is_ipv4());
        let best = candidates.min_by_key(|own| {
            let has_other_scope = is_link_local(own.address) != is_link_local(destination);
            let closeness = if own.contains(next_hop) { own.prefix_len } else { 0 };
            (own.address != destination, has_other_scope, std::cmp::Reverse(closeness))
        });
        best.map(|own| own.address)
    }

    /// Checks that Linux would take `via` as a gateway of this interface.
    ///
    /// # Errors
    /// The cause in words.
    pub fn check_gateway(&self, via: IpAddr) -> Result<(), String> {
        let name = &self.name;
        let Some(own) = self.addresses.iter().find(|own| own.contains(via)) else {
            let subnets = self.addresses.iter().filter(|own| !is_link_local(own.address));
            let subnets: Vec<_> = subnets.map(|own| own.subnet().to_string()).collect();
            let known = if subnets.is_empty() { "it has no address".to_owned() } else { subnets.join(", ") };
            return Err(format!("the gateway {via} is outside the subnets of {name} ({known})"));
        };
        if self.has(via) {
            return Err(format!("the gateway {via} is {name}'s own address"));
        }
        if own.broadcast().is_some_and(|broadcast| via == broadcast || via == own.subnet().address) {
            return Err(format!("the gateway {via} is no host's address in {}", own.subnet()));
        }
        Ok(())
    }
}

/// One interface of a network's router. Each gateway that the topology file names is one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gateway {
    pub network: String,
    /// As in [`super::Port::segment`].
    pub segment: u32,
    pub vlan: Option<VlanId>,
    pub address: IpAddr,
    /// What the router reaches through this interface.
    pub subnet: InterfaceAddress,
}

/// The 64-bit form of a MAC address.
pub fn eui64([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f])
}

/// The IPv6 link-local address of an interface. RFC 4291 inverts the identifier's "locally administered" bit.
pub fn link_local(eui64: u64) -> InterfaceAddress {
    let bits = (u128::from(LINK_LOCAL_PREFIX) << 64) | u128::from(eui64 ^ (2 << 56));
    InterfaceAddress { address: Ipv6Addr::from_bits(bits).into(), prefix_len: 64 }
}

/// Whether `address` is an IPv6 link-local one.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
