//! How an RDMA port follows its netdevs, as Linux has it do: its GID table, its MTU and its state.

use std::net::IpAddr;

use super::{GidEntry, GidType, Link, Netdev, Port, PortState, VlanId, eui64, link_local};
use crate::address::{Gid, Mtu};

/// The headers that Linux leaves room for when it fits a RoCE MTU into the netdev's.
pub const ROCE_HEADERS: u32 = 96;
/// An address vector names its source GID with eight bits.
pub const GID_SLOTS: usize = 256;

impl Netdev {
    /// The largest path MTU whose packets fit this interface.
    pub fn path_mtu(&self, link: Link) -> Mtu {
        let room = match link {
            Link::Roce => self.mtu.saturating_sub(ROCE_HEADERS),
            Link::Iwarp => self.mtu,
            Link::Infiniband => u32::MAX,
        };
        Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() <= room).unwrap_or(Mtu::B256)
    }

    /// The GID that a RoCE port has from its own interface's MAC, with or without such an address.
    pub fn default_gid(&self) -> Gid {
        Gid::from_ip(link_local(eui64(self.mac)).address)
    }

    /// An iWARP port's only GID.
    pub fn mac_gid(&self) -> Gid {
        let mut gid = Gid::default();
        gid.0[..6].copy_from_slice(&self.mac);
        gid
    }

    /// The RoCE GIDs of this interface, in the order in which Linux adds them.
    fn gids(&self) -> Vec<Gid> {
        let mut addresses: Vec<IpAddr> = self.addresses.iter().map(|own| own.address).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        let default = self.vlan.is_none().then(|| self.default_gid());
        default.into_iter().chain(addresses.into_iter().map(Gid::from_ip).filter(|gid| Some(*gid) != default)).collect()
    }
}

impl Port {
    /// The port's own interface, and then its VLANs.
    pub fn netdevs(&self) -> impl Iterator<Item = &Netdev> + Clone {
        self.netdev.iter().chain(&self.vlans)
    }

    /// The interface with this tag, or the port's own for none.
    pub fn netdev_on(&self, vlan: Option<VlanId>) -> Option<&Netdev> {
        self.netdevs().find(|netdev| netdev.vlan == vlan)
    }

    /// Replaces the port's interfaces with `netdevs`, its own first, and gives the number of GID slots written.
    /// Linux doesn't reuse a slot that objects still refer to: `is_held` says which those are.
    pub fn adopt(&mut self, mut netdevs: Vec<Netdev>, is_held: impl Fn(usize) -> bool) -> usize {
        let old: Vec<Netdev> = self.netdevs().cloned().collect();
        let (Some(before), Some(own)) = (old.first(), netdevs.first()) else { return 0 };
        if self.link != Link::Infiniband {
            if own.mtu != before.mtu {
                self.active_mtu = own.path_mtu(self.link).min(self.max_mtu);
            }
            match (own.up, self.state_when_up) {
                (false, None) => self.state_when_up = Some(std::mem::replace(&mut self.state, PortState::Down)),
                (true, Some(state)) => (self.state, self.state_when_up) = (state, None),
                _ => {}
            }
        }
        let written = match self.link {
            Link::Roce if !self.gid_types.is_empty() => self.follow_addresses(&old, &netdevs, is_held),
            Link::Iwarp => {
                self.gids.iter_mut().flatten().for_each(|entry| entry.gid = own.mac_gid());
                0
            }
            _ => 0,
        };
        self.vlans = netdevs.split_off(1);
        self.netdev = netdevs.pop();
        written
    }

    fn follow_addresses(&mut self, old: &[Netdev], new: &[Netdev], is_held: impl Fn(usize) -> bool) -> usize {
        // A new MAC takes all of an interface's GIDs out of the table, and puts them back.
        let beyond = |netdev: &Netdev, others: &[Netdev]| {
            let same = others.iter().find(|other| (other.vlan, other.mac) == (netdev.vlan, netdev.mac));
            let kept = same.map(Netdev::gids).unwrap_or_default();
            netdev.gids().into_iter().filter(move |gid| !kept.contains(gid))
        };
        let mut written = 0;
        for netdev in old {
            let before = written;
            for gid in beyond(netdev, new) {
                let is_gone = |entry: &mut GidEntry| (entry.gid, entry.vlan) == (gid, netdev.vlan);
                written += self.gids.iter_mut().filter_map(|slot| slot.take_if(is_gone)).count();
            }
            // Linux announces the loss of a whole interface's GIDs once.
            if new.iter().all(|other| (other.vlan, other.mac) != (netdev.vlan, netdev.mac)) {
                written = written.min(before + 1);
            }
        }
        for netdev in new {
            for gid in beyond(netdev, old) {
                for kind in self.gid_types.clone() {
                    let is_default = netdev.vlan.is_none() && gid == netdev.default_gid();
                    written +=
                        usize::from(self.add_gid(GidEntry { gid, kind, vlan: netdev.vlan }, is_default, &is_held));
                }
            }
        }
        written
    }

    /// The first slots are kept for the default GID. As on Linux, an address that finds the table full has no GID.
    fn add_gid(&mut self, entry: GidEntry, is_default: bool, is_held: impl Fn(usize) -> bool) -> bool {
        if self.gids.contains(&Some(entry)) {
            return false;
        }
        let first = usize::from(self.first_gid_index) + if is_default { 0 } else { self.gid_types.len() };
        let is_free = |slot: &usize| self.gid(*slot).is_none() && (is_default || !is_held(*slot));
        let Some(slot) = (first..GID_SLOTS.min(self.gid_table_len as usize)).find(is_free) else { return false };
        self.gids.resize(self.gids.len().max(slot + 1), None);
        self.gids[slot] = Some(entry);
        true
    }

    /// The slot that holds a GID of one type, on one of the port's interfaces.
    pub fn gid_index(&self, gid: Gid, kind: GidType, vlan: Option<VlanId>) -> Option<usize> {
        self.gids.iter().position(|entry| *entry == Some(GidEntry { gid, kind, vlan }))
    }
}
