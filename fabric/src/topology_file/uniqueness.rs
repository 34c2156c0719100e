//! What no two nodes, devices or ports may share, and what the ports of one network must.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::IpAddr;

use super::document::{Problem, Result, Table, Value};
use super::{device, ethernet};
use crate::address::{Gid, Guid, Lid};
use crate::topology::{
    DeviceId, Link, Netdev, NodeId, PciAddress, Port, PortId, PortState, Topology, VlanId, is_link_local,
};

/// Something that has one owner: in the topology, or within the node or the network named with it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Claim<'a> {
    DeviceName(NodeId, &'a str),
    NetdevName(NodeId, &'a str),
    Pci(NodeId, PciAddress),
    NodeGuid(Guid),
    PortGuid(Guid),
    Address(IpAddr),
    LinkLocal(&'a str, Option<VlanId>, IpAddr),
    Mac(&'a str, Option<VlanId>, [u8; 6]),
    Lid(&'a str, Lid),
    Gid(&'a str, Option<VlanId>, Gid),
}

impl fmt::Display for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DeviceName(_, name) => write!(f, "device name {name:?}"),
            Self::NetdevName(_, name) => write!(f, "netdev name {name:?}"),
            Self::Pci(_, address) => write!(f, "PCI address {address}"),
            Self::NodeGuid(guid) => write!(f, "node GUID {guid}"),
            Self::PortGuid(guid) => write!(f, "port GUID {guid}"),
            Self::Address(address) | Self::LinkLocal(.., address) => write!(f, "address {address}"),
            Self::Mac(.., mac) => write!(f, "MAC address {}", mac.map(|byte| format!("{byte:02x}")).join(":")),
            Self::Lid(_, lid) => write!(f, "LID {}", lid.0),
            Self::Gid(.., gid) => write!(f, "GID {gid}"),
        }
    }
}

/// A device, or one of its ports.
type Owner = (DeviceId, Option<u8>);

struct Claims<'a> {
    topology: &'a Topology,
    /// With the place where the owner's table states the claim, if it does.
    owners: HashMap<Claim<'a>, (Owner, Option<usize>)>,
    networks: HashMap<&'a str, PortId>,
    gateways: HashSet<IpAddr>,
}

/// Checks `topology`, whose nodes came from `tables`, before the remaining LIDs are assigned.
pub fn check(topology: &Topology, tables: &[Table]) -> Result<()> {
    let mut names = HashMap::new();
    let gateways = topology.gateways.iter().map(|gateway| gateway.address).collect();
    let mut claims = Claims { topology, owners: HashMap::new(), networks: HashMap::new(), gateways };
    for ((node, table), id) in topology.nodes.iter().zip(tables).zip((0..).map(NodeId)) {
        // Host names resolve without regard to case.
        if let Some(first) = names.insert(node.name.to_ascii_lowercase(), &node.name) {
            return table.refuse("name", format!("duplicate node name: there already is a {first:?}"));
        }
        for (index, table) in table.tables("device", usize::MAX)?.into_iter().enumerate() {
            claims.device(DeviceId { node: id, index }, table)?;
        }
    }
    Ok(())
}

impl<'a> Claims<'a> {
    /// Blames the line that states the duplicate, since the other may only have it by default.
    fn claim(&mut self, claim: Claim<'a>, owner: Owner, table: Table, key: &str) -> Result<()> {
        let stated = table.get(key).map(Value::at);
        let Some((first, first_stated)) = self.owners.insert(claim, (owner, stated)) else { return Ok(()) };
        let name = |(device, number): Owner| match number {
            Some(number) => self.topology.port_name(PortId { device, number }),
            None => self.topology.device_name(device),
        };
        let cause = match claim {
            // A RoCE address has an entry for each version.
            Claim::Gid(..) if first == owner => return Ok(()),
            Claim::DeviceName(..) => format!("duplicate {claim}: there already is a {}", name(first)),
            _ if first == owner => format!("duplicate {claim} on {}", name(owner)),
            _ if stated == first_stated => {
                format!("duplicate {claim} on {} and {}; {{n}} stands for a node's number", name(first), name(owner))
            }
            _ => format!("duplicate {claim} on {} and {}", name(first), name(owner)),
        };
        Err(Problem { at: stated.or(first_stated).unwrap_or(table.at), cause })
    }

    fn device(&mut self, id: DeviceId, table: Table) -> Result<()> {
        let (device, owner) = (self.topology.device(id), (id, None));
        self.claim(Claim::DeviceName(id.node, &device.name), owner, table, "name")?;
        self.claim(Claim::Pci(id.node, device.pci.address), owner, table, "pci")?;
        if device.node_guid != Guid(0) {
            self.claim(Claim::NodeGuid(device.node_guid), owner, table, "node_guid")?;
        }
        for ((port, table), number) in device.ports.iter().zip(device::port_tables(table)?).zip(1..=u8::MAX) {
            self.port(PortId { device: id, number }, port, table)?;
        }
        Ok(())
    }

    fn port(&mut self, id: PortId, port: &'a Port, table: Table) -> Result<()> {
        let (network, owner) = (port.network.as_str(), (id.device, Some(id.number)));
        let first = *self.networks.entry(network).or_insert(id);
        let link = self.topology.port(first).link;
        if link != port.link {
            let (ours, theirs, first) = (port.link.name(), link.name(), self.topology.port_name(first));
            return table.refuse("network", format!("this port is {ours}, but {first} on {network:?} is {theirs}"));
        }
        if port.link == Link::Infiniband && table.get("lid").is_some() {
            self.lids(port, owner, table)?;
        }
        // A port without a GUID has no identity for its link-local address and its GID to follow from.
        let has_guid = port.guid != Guid(0);
        if has_guid {
            self.claim(Claim::PortGuid(port.guid), owner, table, "guid")?;
        }
        for (netdev, table) in port.netdevs().zip([table].into_iter().chain(ethernet::vlan_tables(table)?)) {
            self.netdev(port, netdev, owner, table)?;
        }
        for entry in port.gids.iter().flatten().filter(|_| has_guid) {
            self.claim(Claim::Gid(network, entry.vlan, entry.gid), owner, table, "gids")?;
        }
        Ok(())
    }

    fn netdev(&mut self, port: &'a Port, netdev: &'a Netdev, owner: Owner, table: Table) -> Result<()> {
        let (network, node) = (port.network.as_str(), owner.0.node);
        self.claim(Claim::NetdevName(node, &netdev.name), owner, table, "netdev")?;
        for name in &netdev.bond_links {
            self.claim(Claim::NetdevName(node, name), owner, table, "bond")?;
        }
        self.claim(Claim::Mac(network, netdev.vlan, netdev.mac), owner, table, "mac")?;
        for address in netdev.addresses.iter().map(|entry| entry.address) {
            if self.gateways.contains(&address) {
                let cause = format!("{address} is a gateway, which is a router's address and can't be a port's");
                return table.refuse("addresses", cause);
            } else if !is_link_local(address) {
                self.claim(Claim::Address(address), owner, table, "addresses")?;
            } else if port.guid != Guid(0) {
                self.claim(Claim::LinkLocal(network, netdev.vlan, address), owner, table, "addresses")?;
            }
        }
        Ok(())
    }

    fn lids(&mut self, port: &'a Port, owner: Owner, table: Table) -> Result<()> {
        let (base, count) = (port.reserved_lid.0, 1 << port.lmc);
        if base == 0 {
            // A port that is not up shows 0 or 0xffff, whichever its firmware likes.
            if port.state == PortState::Active {
                return table.refuse("lid", "an active InfiniBand port's lid must be from 1 to 49151");
            }
            return Ok(());
        }
        if base % count != 0 {
            return table.refuse("lid", format!("with an lmc of {}, lid must be a multiple of {count}", port.lmc));
        }
        (base..base + count).try_for_each(|lid| self.claim(Claim::Lid(&port.network, Lid(lid)), owner, table, "lid"))
    }
}
