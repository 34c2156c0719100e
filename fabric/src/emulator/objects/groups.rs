//! Multicast groups, and the QPs that a datagram reaches.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::{Objects, Qp};
use crate::address::{Gid, Lid, Qpn};
use crate::ids::QpId;
use crate::network::Network;
use crate::topology::{DeviceId, Link};
use crate::verbs::{Destination, Transport};
use crate::{VerbError, require, verb_error};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Membership {
    qp: QpId,
    device: DeviceId,
    gid: Gid,
    lid: Lid,
}

/// What a device's limits count.
#[derive(Default)]
struct Usage {
    in_group: FxHashMap<Gid, u32>,
    total: u32,
}

#[derive(Default)]
pub struct Groups {
    members: FxHashMap<Gid, BTreeSet<(QpId, u16)>>,
    of_qp: FxHashMap<QpId, rustc_hash::FxHashSet<Membership>>,
    usage: FxHashMap<DeviceId, Usage>,
}

impl Groups {
    pub fn check_detached(&self, qp: QpId) -> Result<(), VerbError> {
        let joined = self.of_qp.get(&qp).and_then(|all| all.iter().next());
        joined.map_or(Ok(()), |one| Err(verb_error!(EBUSY, "it is still attached to the multicast group {}", one.gid)))
    }

    pub fn detach_all(&mut self, qp: QpId) {
        self.of_qp.remove(&qp).into_iter().flatten().for_each(|membership| self.leave(membership));
    }

    fn has(&self, membership: Membership) -> bool {
        self.of_qp.get(&membership.qp).is_some_and(|all| all.contains(&membership))
    }

    fn join(&mut self, membership: Membership) {
        self.of_qp.entry(membership.qp).or_default().insert(membership);
        self.members.entry(membership.gid).or_default().insert((membership.qp, membership.lid.0));
        let usage = self.usage.entry(membership.device).or_default();
        *usage.in_group.entry(membership.gid).or_default() += 1;
        usage.total += 1;
    }

    fn leave(&mut self, membership: Membership) {
        let Membership { qp, device, gid, lid } = membership;
        self.of_qp.entry(qp).and_modify(|all| _ = all.remove(&membership));
        if self.members.get_mut(&gid).is_some_and(|members| members.remove(&(qp, lid.0)) && members.is_empty()) {
            self.members.remove(&gid);
        }
        let usage = self.usage.entry(device).or_default();
        usage.total -= 1;
        if let Some(others @ 1..) = usage.in_group.remove(&gid).map(|count| count - 1) {
            usage.in_group.insert(gid, others);
        }
    }
}

impl Objects {
    fn membership(&self, network: &Network, qp_id: QpId, gid: Gid, lid: Lid) -> Result<Membership, VerbError> {
        let qp = &self.qps[&qp_id];
        require!(self.limits(qp.context()).max_mcast_grp != 0, EOPNOTSUPP, "the device has no multicast");
        let transport = qp.transport;
        require!(transport == Transport::Ud, EINVAL, "only a UD QP can join a group, and this one is {transport}");
        require!(gid.is_multicast(), EINVAL, "{gid} is no multicast GID");
        let infiniband = network.topology().port(qp.port()).link == Link::Infiniband;
        require!(!infiniband || lid.is_multicast(), EINVAL, "{lid} is no multicast LID: those are 0xc000 to 0xfffe");
        Ok(Membership { qp: qp_id, device: qp.device, gid, lid: if infiniband { lid } else { Lid(0) } })
    }

    pub fn attach_mcast(&mut self, network: &Network, qp_id: QpId, gid: Gid, lid: Lid) -> Result<(), VerbError> {
        let membership = self.membership(network, qp_id, gid, lid)?;
        if self.groups.has(membership) {
            return Ok(());
        }
        let usage = self.groups.usage.entry(membership.device).or_default();
        let in_group = usage.in_group.get(&gid).copied().unwrap_or(0);
        let other_groups = usage.in_group.len() as u32 - u32::from(in_group != 0);
        let limits = &network.topology().device(membership.device).limits;
        for (name, used, most) in [
            ("max_mcast_grp", other_groups, limits.max_mcast_grp),
            ("max_mcast_qp_attach", in_group, limits.max_mcast_qp_attach),
            ("max_total_mcast_qp_attach", usage.total, limits.max_total_mcast_qp_attach),
        ] {
            require!(used < most, ENOMEM, "that would exceed the device's {name}, {most}");
        }
        self.groups.join(membership);
        Ok(())
    }

    pub fn detach_mcast(&mut self, network: &Network, qp_id: QpId, gid: Gid, lid: Lid) -> Result<(), VerbError> {
        let membership = self.membership(network, qp_id, gid, lid)?;
        require!(self.groups.has(membership), EINVAL, "the QP is not attached to {gid} with LID {lid}");
        self.groups.leave(membership);
        Ok(())
    }

    /// The QPs that a datagram reaches, or why there are none.
    pub fn recipients(&self, network: &Network, qp: &Qp, destination: Destination) -> Result<Vec<QpId>, String> {
        let av = self.address_of(qp, destination)?;
        let Some(group) = av.grh.map(|grh| grh.dgid).filter(|dgid| dgid.is_multicast()) else {
            return self.datagram_responder(network, qp, destination).map(|responder| vec![responder]);
        };
        if destination.number != Qpn::MULTICAST.0 {
            return Err(format!("a datagram to the group {group} needs remote_qpn {}", Qpn::MULTICAST));
        }
        network.check_up(qp.port())?;
        // No router forwards multicast.
        let (topology, vlan) = (network.topology(), network.source_gid(qp.port(), &av)?.and_then(|gid| gid.vlan));
        let shares_link = |port| {
            let (own, other) = (topology.port(qp.port()), topology.port(port));
            own.segment == other.segment && (vlan.is_none() || other.netdev_on(vlan).is_some())
        };
        let reached = |(member, lid): &&(QpId, u16)| {
            let other = &self.qps[member];
            [0, av.dlid.0].contains(lid)
                && network.reachable(qp.port(), other.port()).is_ok()
                && shares_link(other.port())
                && self.responder_at(network, qp, other.port(), other.qpn).is_ok()
        };
        let members = self.groups.members.get(&group).into_iter().flatten();
        let members: Vec<_> = members.filter(reached).map(|(member, _)| *member).collect();
        if members.is_empty() { Err(format!("no QP within reach is attached to {group}")) } else { Ok(members) }
    }
}
