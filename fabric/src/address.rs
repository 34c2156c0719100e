//! The names that ports, queue pairs and paths go by on the wire.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($repr:ty);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $repr);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    )+};
}

numbers! {
    /// An InfiniBand local identifier.
    Lid(u16);
    /// A partition key; the top bit means full membership.
    Pkey(u16);
    /// A queue pair number, 24 bits.
    Qpn(u32);
    /// A packet sequence number, 24 bits.
    Psn(u32);
    /// An lkey or rkey: a 24-bit index, then an 8-bit variant.
    Key(u32);
}

impl Lid {
    /// A group's LID. Groups may share one, so a hash will do, and every node gets the same.
    pub fn of_group(mgid: Gid) -> Self {
        Self(0xc000 + (u128::from_be_bytes(mgid.0) % 0x3fff) as u16)
    }

    /// Whether the LID names a multicast group.
    pub fn is_multicast(self) -> bool {
        (0xc000..0xffff).contains(&self.0)
    }
}

impl Pkey {
    /// The partition, without the membership bit.
    pub fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    /// Whether the two may talk: one partition, and at least one full member.
    pub fn admits(self, other: Self) -> bool {
        self.partition() != 0 && self.partition() == other.partition() && (self.0 | other.0) & 0x8000 != 0
    }
}

impl Qpn {
    /// The general services QP, which connection managers use.
    pub const MANAGEMENT: Self = Self(1);
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(0xff_ffff);
}

/// A 64-bit globally unique identifier, in host order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

/// A global identifier, in wire order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The RoCE GID of an IP address.
    pub fn from_ip(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self(v4.to_ipv6_mapped().octets()),
            IpAddr::V6(v6) => Self(v6.octets()),
        }
    }

    /// The IP address that a RoCE GID stands for.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether the GID names a multicast group, as an MGID or as an IPv4 group.
    pub fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

/// A maximum transfer unit. The discriminants are those of `ibv_mtu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Mtu {
    B256 = 1,
    B512,
    B1024,
    B2048,
    B4096,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// The MTU with this `ibv_mtu` value.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| *mtu as u32 == code)
    }

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }
}

/// The global part of an address vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// Where packets go: the content of `ibv_ah_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AddressVector {
    pub grh: Option<GlobalRoute>,
    pub dlid: Lid,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub port: u8,
}

impl AddressVector {
    pub fn is_multicast(&self) -> bool {
        self.grh.is_some_and(|grh| grh.dgid.is_multicast())
    }
}
