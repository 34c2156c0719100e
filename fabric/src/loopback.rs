//! The loopback aliases that stand for a fabric's IP addresses in preload isolation.
//!
//! Each fabric has a block of 127.0.0.0/8 to itself. Every address of a node has an alias there, and so have its two
//! wildcards, `0.0.0.0` and `::`. The supervisor writes the table once; the library maps it and reads it in place.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use crate::address::Gid;
use crate::topology::{InterfaceAddress, Netdev, Node, Topology, is_link_local};

/// The table of aliases, in the fabric's directory.
pub const TABLE_NAME: &str = "aliases";
/// The directory, in the fabric's, where the library notes which ports are bound to a wildcard.
pub const PORTS_NAME: &str = "ports";

/// Hosts use the start of 127.0.0.0/8 themselves, and its last address is a broadcast.
const FIRST_ALIAS: u32 = Ipv4Addr::new(127, 2, 0, 0).to_bits();
const BLOCK_SIZE: u32 = 1 << 14;
const BLOCK_COUNT: u32 = (Ipv4Addr::new(127, 255, 0, 0).to_bits() - FIRST_ALIAS) / BLOCK_SIZE;

/// An entry is the address, its prefix length, the alias, the interface's index, whether that has a gateway, and
/// the node's name as a C string.
const ENTRY_SIZE: usize = 16 + 1 + 4 + 4 + 1 + 65;

/// One address of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a>(&'a [u8; ENTRY_SIZE]);

impl<'a> Entry<'a> {
    fn encode(
        node: &str,
        netdev: Option<&Netdev>,
        address: InterfaceAddress,
        alias: Ipv4Addr,
    ) -> impl Iterator<Item = u8> {
        let fixed = Gid::from_ip(address.address).0.into_iter().chain([address.prefix_len]).chain(alias.octets());
        let is_routed = !is_link_local(address.address)
            && netdev.iter().flat_map(|it| &it.routes).any(|route| route.via.is_some_and(|via| address.contains(via)));
        let ifindex = netdev.map_or(0, |netdev| netdev.ifindex);
        fixed
            .chain(ifindex.to_ne_bytes())
            .chain([is_routed.into()])
            .chain(node.bytes().take(64))
            .chain(std::iter::repeat(0))
            .take(ENTRY_SIZE)
    }

    /// The address that programs see.
    pub fn address(self) -> IpAddr {
        Gid(std::array::from_fn(|index| self.0[index])).to_ip()
    }

    /// The address that the kernel sees.
    pub fn alias(self) -> Ipv4Addr {
        Ipv4Addr::new(self.0[17], self.0[18], self.0[19], self.0[20])
    }

    /// The address with its prefix length.
    pub fn assigned(self) -> InterfaceAddress {
        InterfaceAddress { address: self.address(), prefix_len: self.0[16] }
    }

    /// The interface that has the address; zero for a wildcard.
    pub fn ifindex(self) -> u32 {
        u32::from_ne_bytes(std::array::from_fn(|index| self.0[21 + index]))
    }

    /// The name of the node.
    pub fn node(self) -> &'a CStr {
        CStr::from_bytes_until_nul(&self.0[26..]).unwrap_or_default()
    }

    /// Whether the entry stands for all addresses of its node.
    pub fn is_wildcard(self) -> bool {
        self.address().is_unspecified()
    }

    /// Whether its subnet has a gateway. Routers join all such subnets of one IP version.
    pub fn is_routed(self) -> bool {
        self.0[25] != 0
    }

    /// Whether `other` is in this address's subnet.
    pub fn is_next_to(self, other: IpAddr) -> bool {
        !self.is_wildcard() && self.assigned().contains(other)
    }
}

/// Entries of the table: all of them, or those of one node.
#[derive(Clone, Copy, Debug)]
pub struct Table<'a>(&'a [[u8; ENTRY_SIZE]]);

impl<'a> Table<'a> {
    /// The table in the content of [`TABLE_NAME`].
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.as_chunks().0)
    }

    /// The entries. Those of a node are together: its wildcards, then its management addresses, then the rest.
    pub fn entries(self) -> impl Iterator<Item = Entry<'a>> + Clone {
        self.0.iter().map(Entry)
    }

    /// The entries of the node with this name.
    pub fn of_node(self, name: impl Iterator<Item = u8> + Clone) -> Self {
        let belongs = |entry: &Entry<'_>| entry.node().to_bytes().iter().copied().eq(name.clone());
        let start = self.entries().take_while(|entry| !belongs(entry)).count();
        Self(&self.0[start..][..self.entries().skip(start).take_while(belongs).count()])
    }

    /// The entry of an address.
    pub fn find(self, address: IpAddr) -> Option<Entry<'a>> {
        self.entries().find(|entry| entry.address() == address)
    }

    /// The entry that has this alias.
    pub fn find_alias(self, alias: Ipv4Addr) -> Option<Entry<'a>> {
        let first = self.entries().next()?.alias();
        self.0.get(alias.to_bits().wrapping_sub(first.to_bits()) as usize).map(Entry)
    }

    /// Whether `address` is in the subnet of any entry.
    pub fn covers(self, address: IpAddr) -> bool {
        self.entries().any(|entry| entry.is_next_to(address))
    }

    /// The address that a node with these entries uses to talk to `peer`: the same, one in its subnet, one with
    /// a gateway, or the first.
    pub fn facing(self, peer: IpAddr) -> Option<Entry<'a>> {
        let is_remote = !peer.is_unspecified() && !peer.is_loopback();
        let usable = self.entries().filter(|entry| !entry.is_wildcard() && entry.address().is_ipv4() == peer.is_ipv4());
        usable.min_by_key(|entry| (entry.address() != peer, !entry.is_next_to(peer), is_remote && !entry.is_routed()))
    }
}

/// A fabric's hold on its block of aliases, until it is dropped or the process ends.
#[derive(Debug)]
pub struct Reservation {
    /// An abstract socket's name is unique in a network namespace, just as far as a loopback address is.
    _name: UnixDatagram,
}

/// Reserves a block and writes the table into the fabric's `directory`.
///
/// # Errors
/// The fabric has more addresses than a block, every block is taken, or the table can't be written.
pub fn reserve(directory: &Path, topology: &Topology) -> io::Result<Reservation> {
    // A random block is unlikely to have the last fabric's connections in TIME_WAIT.
    let start = fastrand::u32(..BLOCK_COUNT);
    for block in (start..BLOCK_COUNT).chain(0..start) {
        let first = FIRST_ALIAS + block * BLOCK_SIZE;
        let name = SocketAddr::from_abstract_name(format!("fakeverbs/{}", Ipv4Addr::from_bits(first)))?;
        match UnixDatagram::bind_addr(&name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
            Ok(socket) => {
                std::fs::write(directory.join(TABLE_NAME), encode(topology, first)?)?;
                std::fs::create_dir_all(directory.join(PORTS_NAME))?;
                return Ok(Reservation { _name: socket });
            }
        }
    }
    Err(io::Error::other(format!("{BLOCK_COUNT} fabrics are running, which leaves no loopback addresses for another")))
}

/// A node's addresses, each with its interface.
fn addresses(node: &Node) -> impl Iterator<Item = (Option<&Netdev>, InterfaceAddress)> {
    let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let netdevs = [&node.management].into_iter().chain(node.port_netdevs());
    let assigned = netdevs.flat_map(|netdev| netdev.addresses.iter().map(move |address| (Some(netdev), *address)));
    wildcards.map(|address| (None, InterfaceAddress { address, prefix_len: 0 })).into_iter().chain(assigned)
}

fn encode(topology: &Topology, first_alias: u32) -> io::Result<Vec<u8>> {
    let all = || topology.nodes.iter().flat_map(|node| addresses(node).map(|address| (&node.name, address)));
    let count = all().count();
    if count > BLOCK_SIZE as usize {
        let cause = format!("the fabric needs {count} loopback addresses, and preload isolation has {BLOCK_SIZE}");
        return Err(io::Error::other(cause));
    }
    let entries = all().zip((first_alias..).map(Ipv4Addr::from_bits));
    Ok(entries.flat_map(|((node, (netdev, address)), alias)| Entry::encode(node, netdev, address, alias)).collect())
}
