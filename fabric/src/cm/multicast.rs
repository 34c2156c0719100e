//! Multicast: the group that an address stands for. Joining only names it; the program attaches its queue pair.

use std::net::IpAddr;

use super::channel::{Notice, Subject};
use super::id::{Binding, Key, State};
use super::resolve::IP_HOP_LIMIT;
use super::{ConnectionManager, Detail, Endpoint, EventKind, Handle, Host, PortSpace, Response, Transport};
use crate::address::{AddressVector, Gid, Lid, Qpn};
use crate::ids::FileId;
use crate::topology::{GidType, Link, NodeId, PortState};
use crate::{VerbError, require, verb_error};

/// The kernel's internal "not supported", which reaches programs unchanged.
const ENOTSUPP: i32 = 524;
/// Marks an MGID that the subnet manager chose.
const ASSIGNED_SIGNATURE: [u8; 2] = [0xa0, 0x1b];

pub struct Membership {
    owner: Key,
    uid: u64,
    /// Whether the subnet manager has dropped it.
    lost: bool,
    pub events_reported: u32,
}

/// The MGID of a group on InfiniBand, by RFC 4391. `fresh` names a group that is yet to be made.
fn infiniband_mgid(group: Endpoint, binding: Binding, space: PortSpace, fresh: u64) -> Gid {
    let raw = group.host().0;
    let (mut signature, low) = match group {
        _ if group.is_any() => (ASSIGNED_SIGNATURE, u128::from(fresh)),
        Endpoint::Ib { gid, .. } => return gid,
        _ if raw[0] == 0xff && raw[1] >> 4 == 1 && raw[2..4] == ASSIGNED_SIGNATURE => return group.host(),
        Endpoint::Ip { address: IpAddr::V4(v4), .. } => ([0x40, 0x1b], u128::from(v4.to_bits() & 0x0fff_ffff)),
        Endpoint::Ip { address: IpAddr::V6(v6), .. } => ([0x60, 0x1b], v6.to_bits()),
    };
    // Linux keeps these groups apart from IPoIB's own.
    if space == PortSpace::Udp && signature != ASSIGNED_SIGNATURE {
        signature[1] = 0x01;
    }
    let mut mgid = low.to_be_bytes();
    mgid[..6].copy_from_slice(&[[0xff, 0x12], signature, binding.pkey.0.to_be_bytes()].concat());
    Gid(mgid)
}

fn roce_mgid(group: Endpoint, binding: Binding) -> Result<Gid, VerbError> {
    require!(!group.is_unspecified(), EINVAL, "RoCE has no subnet manager to choose a group for {group}");
    let mut mgid = group.host();
    match (group, binding.gid_type) {
        (Endpoint::Ip { address: IpAddr::V4(_), .. }, GidType::RoceV2) => {}
        (Endpoint::Ip { address: IpAddr::V4(_), .. }, _) => mgid.0[..2].copy_from_slice(&[0xff, 0x0e]),
        (_, GidType::RoceV2) => {
            return Err(VerbError::new(ENOTSUPP, format!("Linux joins only IPv4 groups over RoCE v2, not {group}")));
        }
        _ => {}
    }
    Ok(mgid)
}

impl ConnectionManager {
    pub(super) fn join(
        &mut self,
        key: Key,
        uid: u64,
        group: Endpoint,
        host: &mut dyn Host,
    ) -> Result<Handle, VerbError> {
        let (id, topology) = (&self.ids[key], host.topology());
        let (binding, node, qkey) = (id.bound()?, id.node, id.qkey());
        id.expect(&[State::Bound, State::AddressResolved])?;
        require!(id.transport == Transport::Ud, EINVAL, "only a UD id can join a group, not {:?}", id.transport);
        let (mgid, dlid) = match binding.link {
            Link::Iwarp => return Err(verb_error!(ENOSYS, "iWARP has no multicast")),
            Link::Roce => (roce_mgid(group, binding)?, Lid(0)),
            Link::Infiniband => {
                let (name, state) = (topology.port_name(binding.port), topology.port(binding.port).state);
                require!(state == PortState::Active, EADDRNOTAVAIL, "{name} is {state:?}: it has no subnet manager");
                self.serial += 1;
                let mgid = infiniband_mgid(group, binding, id.space, self.serial);
                (mgid, Lid::of_group(mgid))
            }
        };
        let hop_limit = if binding.gid_type == GidType::RoceV2 { IP_HOP_LIMIT } else { 1 };
        let grh = Some(binding.global_route(topology, mgid, hop_limit)?);
        let address = AddressVector { grh, dlid, port: binding.port.number, ..AddressVector::default() };

        let memberships = &mut self.tables(node).memberships;
        require!(!memberships.is_full(), ENOMEM, "the node has too many multicast memberships");
        let handle = memberships.insert(Membership { owner: key, uid, lost: false, events_reported: 0 });
        self.ids[key].memberships.insert(handle);
        let detail = Detail::Datagram { qpn: Qpn::MULTICAST, qkey, address, private_data: Vec::new() };
        self.post_about(key, Subject::Membership { handle, uid }, Notice::new(EventKind::MulticastJoin, detail), host);
        Ok(handle)
    }

    pub(super) fn leave(&mut self, node: NodeId, file: FileId, handle: Handle) -> Result<Response, VerbError> {
        let Some(&mut Membership { owner, events_reported, .. }) = self.tables(node).memberships.get_mut(handle) else {
            return Err(verb_error!(ENOENT, "there is no multicast membership {handle}"));
        };
        require!(self.ids[owner].file == file, EINVAL, "membership {handle} belongs to another event channel");
        self.check_device(owner)?;
        self.tables(node).memberships.remove(handle);
        self.ids[owner].memberships.remove(&handle);
        Ok(Response::Released { events_reported, take_byte: self.unqueue_membership(owner, handle) })
    }

    /// An InfiniBand port that leaves its subnet loses its groups, and programs must join them again.
    pub(super) fn lose_memberships(&mut self, key: Key, binding: Binding, host: &mut dyn Host) {
        let state = host.topology().port(binding.port).state;
        if binding.link != Link::Infiniband || state == PortState::Active {
            return;
        }
        for handle in self.ids[key].memberships.clone() {
            let membership = self.tables(binding.port.device.node).memberships.get_mut(handle);
            let Some(membership) = membership.filter(|membership| !membership.lost) else { continue };
            membership.lost = true;
            let subject = Subject::Membership { handle, uid: membership.uid };
            let cause = format!("{} is {state:?}, so it has left its groups", host.topology().port_name(binding.port));
            self.post_about(key, subject, Notice::failure(EventKind::MulticastError, -libc::ENETRESET, cause), host);
        }
    }
}
