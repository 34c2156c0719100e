//! The one resolver of verbs and rdma_cm: which port an address leads to, and whether packets get there.

mod directory;
mod hw_counters;
pub mod interfaces;
mod ip;
mod switched;

use std::cell::RefCell;
use std::net::IpAddr;

pub use directory::Address;
use directory::Directory;
pub use ip::{IpHeader, Neighbour, Station};
use rustc_hash::{FxHashMap, FxHashSet};
pub use switched::Managed;

use crate::address::{AddressVector, GlobalRoute, Lid};
use crate::shm::BoardSpec;
use crate::subnet::Subnets;
use crate::topology::{DeviceId, GidEntry, GidType, IpRoute, Link, Node, NodeId, Port, PortId, PortState, Topology};
use crate::{VerbError, require, verb_error};

/// Two sets of nodes that can't reach each other.
#[derive(Clone)]
pub struct Partition(pub [FxHashSet<NodeId>; 2]);

impl Partition {
    fn separates(&self, a: NodeId, b: NodeId) -> bool {
        let [left, right] = &self.0;
        left.contains(&a) && right.contains(&b) || left.contains(&b) && right.contains(&a)
    }
}

impl PartialEq for Partition {
    fn eq(&self, other: &Self) -> bool {
        let ([a, b], [c, d]) = (&self.0, &other.0);
        (a, b) == (c, d) || (a, b) == (d, c)
    }
}

/// The live topology, and the faults that lie on it.
pub struct Network {
    topology: Topology,
    directory: Directory,
    /// Each device's index on the board, and its first port's.
    indexes: FxHashMap<DeviceId, (u32, u32)>,
    ports: u32,
    /// Looking a way up counts what the switches drop, and notes the flow.
    subnets: RefCell<Subnets>,
    flow_meters: u32,
    tallies: hw_counters::Tallies,
    partitions: Vec<Partition>,
    crashed: FxHashSet<NodeId>,
}

fn version(kind: GidType) -> &'static str {
    match kind {
        GidType::Ib => "InfiniBand",
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
    }
}

impl Network {
    pub fn new(mut topology: Topology) -> Self {
        let (subnets, flow_meters) = (RefCell::new(Subnets::new(&mut topology)), Subnets::flow_meters(&topology));
        let (mut indexes, mut ports) = (FxHashMap::default(), 0);
        for (node, entry) in topology.nodes.iter().enumerate() {
            for (index, device) in entry.devices.iter().enumerate() {
                indexes.insert(DeviceId { node: NodeId(node), index }, (indexes.len() as u32, ports));
                ports += device.ports.len() as u32;
            }
        }
        let mut directory = Directory::default();
        topology.nodes.iter().enumerate().for_each(|(id, node)| directory.add(NodeId(id), node));
        Self {
            topology,
            directory,
            indexes,
            ports,
            subnets,
            flow_meters,
            tallies: hw_counters::Tallies::default(),
            partitions: Vec::new(),
            crashed: FxHashSet::default(),
        }
    }

    /// The live topology.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Lets `change` alter one node, and gives the node as it was if that made a difference.
    pub fn change<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Topology) -> T) -> (T, Option<Node>) {
        let old = self.topology.node(id).clone();
        let result = change(&mut self.topology);
        let new = self.topology.node(id);
        if *new == old {
            return (result, None);
        }
        self.directory.remove(id, &old);
        self.directory.add(id, new);
        (result, Some(old))
    }

    /// Silences a node or brings it back, and gives whether it had crashed before.
    pub fn set_crashed(&mut self, node: NodeId, crashed: bool) -> bool {
        if crashed { !self.crashed.insert(node) } else { self.crashed.remove(&node) }
    }

    /// Starts or ends a partition, and gives whether it was in force before.
    pub fn set_parted(&mut self, sides: &Partition, parted: bool) -> bool {
        let old = self.partitions.extract_if(.., |other| other == sides).count() != 0;
        self.partitions.extend(parted.then(|| sides.clone()));
        old
    }

    /// Ends every partition.
    pub fn heal(&mut self) {
        self.partitions.clear();
    }

    /// A device's port, by the number that a program gave.
    pub fn port_of(&self, device: DeviceId, number: u8) -> Result<(PortId, &Port), VerbError> {
        let found = self.topology.device(device);
        let missing = || verb_error!(EINVAL, "there is no port {number}: the ports are 1 to {}", found.ports.len());
        Ok((PortId { device, number }, found.port(number).ok_or_else(missing)?))
    }

    pub fn board_spec(&self) -> BoardSpec {
        BoardSpec { ports: self.ports + self.flow_meters, devices: self.indexes.len() as u32 }
    }

    pub fn device_index(&self, device: DeviceId) -> u32 {
        self.indexes[&device].0
    }

    pub fn port_index(&self, port: PortId) -> u32 {
        self.indexes[&port.device].1 + u32::from(port.number) - 1
    }

    /// The port with this [`Self::port_index`].
    pub fn port_at(&self, index: u32) -> Option<PortId> {
        self.indexes.iter().find_map(|(device, (_, first))| {
            let number = u8::try_from(index.checked_sub(*first)? + 1).ok()?;
            self.topology.device(*device).port(number).map(|_| PortId { device: *device, number })
        })
    }

    pub fn has_crashed(&self, node: NodeId) -> bool {
        self.crashed.contains(&node)
    }

    /// Whether a port can send and receive.
    pub fn check_up(&self, id: PortId) -> Result<(), String> {
        let topology = &self.topology;
        match topology.port(id).state {
            _ if self.has_crashed(id.device.node) => Err(format!("{} has crashed", topology.node(id.device.node).name)),
            _ if !topology.device(id.device).present => Err(format!("{} was removed", topology.device_name(id.device))),
            PortState::Active => Ok(()),
            PortState::Down => Err(format!("port {} is down", topology.port_name(id))),
            _ => Err(format!("port {} is in INIT: no subnet manager has configured it", topology.port_name(id))),
        }
    }

    /// Whether packets pass between two ports.
    pub fn reachable(&self, from: PortId, to: PortId) -> Result<(), String> {
        self.reachable_at(from, to, self.topology.port(to).lid)
    }

    /// Each LID of a port has its own way through the switches.
    fn reachable_at(&self, from: PortId, to: PortId, dlid: Lid) -> Result<(), String> {
        self.check_up(from)?;
        self.check_up(to)?;
        let topology = &self.topology;
        let (here, there, (a, b)) = (topology.port(from), topology.port(to), (from.device.node, to.device.node));
        if here.network != there.network || here.link != there.link {
            let place = |id, port: &Port| {
                format!("{} is on the {} network \"{}\"", topology.port_name(id), port.link.name(), port.network)
            };
            return Err(format!("{}, and {}", place(from, here), place(to, there)));
        }
        if self.partitions.iter().any(|partition| partition.separates(a, b)) {
            return Err(format!("a partition separates {} from {}", topology.node(a).name, topology.node(b).name));
        }
        self.subnets.borrow_mut().forward(topology, from, dlid, to)
    }

    /// The entry that an address vector sends from, if it is global.
    pub fn source_gid(&self, from: PortId, av: &AddressVector) -> Result<Option<GidEntry>, String> {
        let entry = |index: u8| {
            self.topology.port(from).gid(index.into()).ok_or_else(|| format!("GID index {index} is an empty slot"))
        };
        av.grh.map(|grh| entry(grh.sgid_index)).transpose()
    }

    /// The port with an address vector's destination: one on the sender's network, or else any.
    pub fn addressee(&self, from: PortId, av: &AddressVector) -> Result<PortId, String> {
        let port = self.topology.port(from);
        let address = match (port.link, av.grh) {
            (_, Some(grh)) if self.topology.device(from.device).is_efa() => Address::Gid(grh.dgid),
            (Link::Infiniband, _) | (_, None) => Address::Lid(av.dlid),
            (_, Some(grh)) => Address::Gid(grh.dgid),
        };
        let unknown = || match address {
            Address::Lid(_) => format!("no port has LID {address}"),
            _ => format!("no port has GID {address}"),
        };
        self.owner_near(from, address).or_else(|| self.directory.owners(address).first().copied()).ok_or_else(unknown)
    }

    /// The port with an address on the network of `from`. Ports of a bond share their addresses, so `from` comes first.
    fn owner_near(&self, from: PortId, address: Address) -> Option<PortId> {
        let network = &self.topology.port(from).network;
        let near =
            self.directory.owners(address).iter().filter(|owner| self.topology.port(**owner).network == *network);
        near.min_by_key(|owner| **owner != from).copied()
    }

    /// What ARP or the subnet administrator would answer `from` about an address, or why nothing answers.
    pub fn neighbour(&self, from: PortId, address: Address) -> Result<PortId, String> {
        let (topology, network) = (&self.topology, &self.topology.port(from).network);
        self.owner_near(from, address).ok_or_else(|| match self.directory.owners(address).first() {
            Some(&far) => format!(
                "{address} belongs to {} on network \"{}\", but {} is on \"{network}\"",
                topology.port_name(far),
                topology.port(far).network,
                topology.port_name(from)
            ),
            None => format!("no port on network \"{network}\" has the address {address}"),
        })
    }

    /// The port that takes a packet sent from `from` to `av`.
    pub fn deliver(&self, from: PortId, av: &AddressVector) -> Result<PortId, String> {
        self.check_up(from)?;
        let global = self.source_gid(from, av)?.zip(av.grh);
        let to = match global.filter(|_| self.topology.port(from).link == Link::Roce) {
            Some((source, grh)) => {
                let hop_limit = (source.kind == GidType::RoceV2).then_some(grh.hop_limit);
                let header = IpHeader { source: source.gid.to_ip(), destination: grh.dgid.to_ip(), hop_limit };
                self.ip_destination(Station { port: from, vlan: source.vlan }, header)?.port
            }
            None => self.addressee(from, av).and_then(|to| self.reachable_at(from, to, av.dlid).map(|()| to))?,
        };
        if let Some((source, grh)) = global {
            let entries = self.topology.port(to).gids.iter().flatten();
            if !entries.into_iter().any(|entry| entry.gid == grh.dgid && entry.kind == source.kind) {
                return Err(format!(
                    "{} has no {} GID {}",
                    self.topology.port_name(to),
                    version(source.kind),
                    grh.dgid
                ));
            }
        }
        Ok(to)
    }

    /// Checks that two ends of a connection use one encapsulation.
    pub fn check_gid_types(&self, ends: [(PortId, &AddressVector); 2]) -> Result<(), String> {
        let [own, peer] = ends.map(|(port, av)| Ok::<_, String>(self.source_gid(port, av)?.zip(av.grh)));
        match (own?, peer?) {
            (Some((own, own_grh)), Some((peer, peer_grh))) if own.kind != peer.kind => Err(format!(
                "this QP's GID index {} is {}, and the peer's, {}, is {}",
                own_grh.sgid_index,
                version(own.kind),
                peer_grh.sgid_index,
                version(peer.kind)
            )),
            _ => Ok(()),
        }
    }

    /// The kernel's checks of a new address vector. On RoCE they include finding the destination's MAC address,
    /// after which the route's hop limit replaces the program's.
    pub fn resolve_address(&self, from: PortId, av: &AddressVector) -> Result<AddressVector, VerbError> {
        let (port, number) = (self.topology.port(from), from.number);
        if self.topology.device(from.device).is_efa() {
            require!(av.grh.is_some(), EINVAL, "EFA goes by GID, so the address needs a GRH (is_global is 0)");
            let to = self.addressee(from, av).map_err(|cause| VerbError::new(libc::EINVAL, cause))?;
            let is_near = self.topology.port(to).network == port.network;
            require!(is_near, EINVAL, "{} is on another network", self.topology.port_name(to));
        }
        let Some(grh) = av.grh else {
            require!(
                port.link == Link::Infiniband,
                EINVAL,
                "port {number} is RoCE, so the address needs a GRH (is_global is 0)"
            );
            require!(
                !port.grh_required,
                EINVAL,
                "port {number} has IBV_QPF_GRH_REQUIRED, so the address needs a GRH (is_global is 0)"
            );
            return Ok(*av);
        };
        let (index, length, dgid) = (grh.sgid_index, port.gid_table_len, grh.dgid);
        require!(u32::from(index) < length, EINVAL, "sgid_index is {index}, and port {number} has {length} GID slots");
        let used = || {
            (0..port.gids.len())
                .filter(|slot| port.gid(*slot).is_some())
                .map(|slot| slot.to_string())
                .collect::<Vec<_>>()
        };
        let source = port.gid(index.into());
        let source = source.ok_or_else(|| {
            verb_error!(ENODATA, "sgid_index {index} is an empty slot; port {number} uses {}", used().join(", "))
        })?;
        let (own, peer) = (source.gid.to_ip(), dgid.to_ip());
        // A RoCE v1 link-local GID holds its MAC address.
        let self_evident =
            source.kind == GidType::RoceV1 && matches!(peer, IpAddr::V6(v6) if v6.is_unicast_link_local());
        if port.link == Link::Infiniband || dgid.is_multicast() || self_evident {
            return Ok(*av);
        }
        require!(
            own.is_ipv4() == peer.is_ipv4(),
            EINVAL,
            "GID index {index} is {own}, and can't reach {peer}, of the other IP version"
        );
        let station = Station { port: from, vlan: source.vlan };
        let route = self.route(station, Some(own), peer)?;
        let answer = self.next_hop(station, route, peer);
        answer.map_err(|cause| verb_error!(ETIMEDOUT, "{peer} does not answer address resolution: {cause}"))?;
        let hop_limit = route.and_then(|route| route.hop_limit).unwrap_or(IpRoute::DEFAULT_HOP_LIMIT);
        Ok(AddressVector { grh: Some(GlobalRoute { hop_limit, ..grh }), ..*av })
    }
}
