//! The entries of a port's GID and partition tables that a connection uses.

use std::net::IpAddr;

use super::id::Binding;
use crate::address::{Gid, Pkey};
use crate::network::Station;
use crate::topology::{GidType, Link, Port, Topology};
use crate::{VerbError, require, verb_error};

const DEFAULT_PKEY: Pkey = Pkey(0xffff);
const FULL_MEMBER: u16 = 0x8000;

/// The index of the port's entry for a partition, preferring full membership.
pub fn pkey_index(port: &Port, pkey: Pkey) -> Option<usize> {
    let position = |wanted: u16| port.pkeys.iter().position(|own| own.0 == wanted && own.partition() != 0);
    position(pkey.0 | FULL_MEMBER).or_else(|| position(pkey.partition()))
}

/// Whether a port of each can talk to the other in a partition.
pub fn share_partition(a: &Port, b: &Port, pkey: Pkey) -> bool {
    let own = |port: &Port| pkey_index(port, pkey).map(|index| port.pkeys[index]);
    a.link != Link::Infiniband || own(a).zip(own(b)).is_some_and(|(a, b)| a.admits(b))
}

/// The partition of the port's IP interface.
pub fn interface_pkey(port: &Port) -> Pkey {
    match (port.link, port.pkeys.first()) {
        (Link::Infiniband, Some(first)) => Pkey(first.0 | FULL_MEMBER),
        _ => DEFAULT_PKEY,
    }
}

/// The identity that a port has for one of its addresses, or for none in particular. RoCE prefers version 2.
pub fn binding(topology: &Topology, station: Station, address: Option<IpAddr>) -> Result<Binding, VerbError> {
    let Station { port: id, vlan } = station;
    require!(
        !topology.device(id.device).is_efa(),
        ENODEV,
        "{} is an EFA, which has no rdma_cm",
        topology.port_name(id)
    );
    let port = topology.port(id);
    let wanted = address.filter(|_| port.link == Link::Roce).map(Gid::from_ip);
    let entries = port.gids.iter().enumerate().filter_map(|(slot, entry)| Some((slot, (*entry)?)));
    let entries = entries.filter(|(_, entry)| wanted.is_none_or(|gid| (entry.gid, entry.vlan) == (gid, vlan)));
    let Some((slot, entry)) = entries.min_by_key(|(_, entry)| entry.kind != GidType::RoceV2) else {
        let name = topology.port_name(id);
        return Err(match wanted {
            Some(gid) => verb_error!(ENODEV, "the GID table of {name} has no entry for {}", gid.to_ip()),
            None => verb_error!(ENODEV, "the GID table of {name} is empty"),
        });
    };
    Ok(Binding {
        port: id,
        link: port.link,
        sgid: entry.gid,
        gid_type: entry.kind,
        vlan,
        slot,
        pkey: interface_pkey(port),
    })
}

impl Binding {
    /// Where the port has this identity's GID now. Only RoCE has GIDs for each VLAN.
    pub fn gid_index(&self, topology: &Topology) -> Option<usize> {
        topology.port(self.port).gid_index(self.sgid, self.gid_type, self.vlan.filter(|_| self.link == Link::Roce))
    }
}
