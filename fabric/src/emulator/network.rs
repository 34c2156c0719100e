//! The switches and the subnet manager: which port an address leads to, and whether packets get there.

use std::net::IpAddr;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::address::{AddressVector, Gid, Lid};
use crate::shm::BoardSpec;
use crate::topology::{DeviceId, GidEntry, GidType, Link, NodeId, Port, PortId, PortState, Topology};
use crate::{VerbError, require, verb_error};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Address {
    Lid(Lid),
    Gid(Gid),
}

pub struct Network {
    pub topology: Topology,
    /// The ports with each address, on whatever network.
    directory: FxHashMap<Address, Vec<PortId>>,
    /// Each device's index on the board, and its first port's.
    indexes: FxHashMap<DeviceId, (u32, u32)>,
    ports: u32,
    /// Pairs of sets of nodes that can't reach each other.
    pub partitions: Vec<[FxHashSet<NodeId>; 2]>,
    pub crashed: FxHashSet<NodeId>,
}

fn version(kind: GidType) -> &'static str {
    match kind {
        GidType::Ib => "InfiniBand",
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
    }
}

fn addresses(port: &Port) -> Vec<Address> {
    match port.link {
        Link::Infiniband if port.lid == Lid(0) => Vec::new(),
        Link::Infiniband => {
            (0..1u16 << port.lmc.min(7)).map(|bits| Address::Lid(Lid(port.lid.0.wrapping_add(bits)))).collect()
        }
        _ => port.gids.iter().flatten().map(|entry| Address::Gid(entry.gid)).collect(),
    }
}

impl Network {
    pub fn new(topology: Topology) -> Self {
        let (mut indexes, mut ports) = (FxHashMap::default(), 0);
        for (node, entry) in topology.nodes.iter().enumerate() {
            for (index, device) in entry.devices.iter().enumerate() {
                indexes.insert(DeviceId { node: NodeId(node), index }, (indexes.len() as u32, ports));
                ports += device.ports.len() as u32;
            }
        }
        let mut network = Self {
            topology,
            directory: FxHashMap::default(),
            indexes,
            ports,
            partitions: Vec::new(),
            crashed: FxHashSet::default(),
        };
        network.sweep();
        network
    }

    /// Learns the ports' addresses anew.
    pub fn sweep(&mut self) {
        self.directory.clear();
        for (id, port) in self.topology.ports() {
            for address in addresses(port) {
                self.directory.entry(address).or_default().push(id);
            }
        }
    }

    pub fn board_spec(&self) -> BoardSpec {
        BoardSpec { ports: self.ports, devices: self.indexes.len() as u32 }
    }

    pub fn device_index(&self, device: DeviceId) -> u32 {
        self.indexes[&device].0
    }

    pub fn port_index(&self, port: PortId) -> u32 {
        self.indexes[&port.device].1 + u32::from(port.number) - 1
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
            PortState::Init => {
                Err(format!("port {} is in INIT: no subnet manager has configured it", topology.port_name(id)))
            }
            PortState::Down => Err(format!("port {} is down", topology.port_name(id))),
        }
    }

    /// Whether packets pass between two ports.
    pub fn reachable(&self, from: PortId, to: PortId) -> Result<(), String> {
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
        let parted = |[left, right]: &[FxHashSet<NodeId>; 2]| {
            left.contains(&a) && right.contains(&b) || left.contains(&b) && right.contains(&a)
        };
        if self.partitions.iter().any(parted) {
            return Err(format!("a partition separates {} from {}", topology.node(a).name, topology.node(b).name));
        }
        Ok(())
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
        let (address, text) = match (port.link, av.grh) {
            (Link::Infiniband, _) | (_, None) => (Address::Lid(av.dlid), "LID"),
            (_, Some(grh)) => (Address::Gid(grh.dgid), "GID"),
        };
        let owners = self.directory.get(&address).map_or(&[][..], Vec::as_slice);
        let near = owners.iter().find(|owner| self.topology.port(**owner).network == port.network);
        near.or(owners.first()).copied().ok_or_else(|| match address {
            Address::Lid(lid) => format!("no port has {text} {lid}"),
            Address::Gid(gid) => format!("no port has {text} {gid}"),
        })
    }

    /// The port that takes a packet sent from `from` to `av`.
    pub fn deliver(&self, from: PortId, av: &AddressVector) -> Result<PortId, String> {
        self.check_up(from)?;
        let to = self.addressee(from, av)?;
        self.reachable(from, to)?;
        if let (Some(source), Some(grh)) = (self.source_gid(from, av)?, av.grh) {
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

    /// The kernel's checks of a new address vector. On RoCE they include finding the destination's MAC address.
    pub fn check_address(&self, from: PortId, av: &AddressVector) -> Result<(), VerbError> {
        let (port, number) = (self.topology.port(from), from.number);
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
            return Ok(());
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
            return Ok(());
        }
        require!(
            own.is_ipv4() == peer.is_ipv4(),
            EINVAL,
            "GID index {index} is {own}, and can't reach {peer}, of the other IP version"
        );
        let answer = self.addressee(from, av).and_then(|to| if to == from { Ok(()) } else { self.reachable(from, to) });
        answer.map_err(|cause| {
            if port.netdev.iter().flat_map(|netdev| &netdev.addresses).any(|subnet| subnet.contains(peer)) {
                verb_error!(ETIMEDOUT, "{peer} does not answer address resolution: {cause}")
            } else {
                verb_error!(ENETUNREACH, "port {number} has no route to {peer}: {cause}")
            }
        })
    }
}
