//! The multicast groups that programs join through the administrator, as `ib_send_bw --mcg` does.

use std::collections::BTreeMap;

use super::paths::{EXACTLY, LIFETIME, mtu_codes, rate_codes, select};
use super::{Query, Table};
use crate::address::{Gid, Lid, Pkey};
use crate::mad::layout::member_record as member;
use crate::mad::{Field, Refusal};
use crate::subnet::Subnets;
use crate::topology::{PortId, Topology};

type Record = [u8; member::SIZE];

const MOST_GROUPS: usize = 1024;
/// What whoever makes a group has to say, and what later members have to agree with.
const CHOSEN: [Field; 5] = [member::QKEY, member::PKEY, member::SL, member::FLOW_LABEL, member::TRAFFIC_CLASS];

struct Group {
    record: Record,
    /// Each member's join state.
    members: BTreeMap<PortId, u64>,
}

/// The groups of one subnet.
#[derive(Default)]
pub struct Groups(BTreeMap<Gid, Group>);

fn gid_in(field: Field, record: &[u8]) -> Gid {
    let mut gid = Gid::default();
    gid.0.copy_from_slice(field.bytes(record));
    gid
}

/// The join state that a join or a leave names, for the port that it came from.
fn own_join_state(topology: &Topology, query: Query) -> Result<u64, Refusal> {
    let state = query.wants(member::JOIN_STATE).filter(|_| member::PORT_GID.is_in(query.components));
    let state = state.ok_or(Refusal::TooFewComponents)?;
    let gid = gid_in(member::PORT_GID, query.template);
    let is_own = topology.port(query.from).gids.iter().flatten().any(|entry| entry.gid == gid);
    if is_own && state != 0 { Ok(state) } else { Err(Refusal::BadRequest) }
}

fn membership(group: &Group, query: Query, state: u64) -> Record {
    let mut record = group.record;
    member::PORT_GID.copy(query.template, &mut record);
    member::JOIN_STATE.set(&mut record, state);
    record
}

impl Groups {
    /// The MGID that a join names, or a new one if it leaves that to the administrator.
    fn mgid_for(&self, query: Query) -> Result<Gid, Refusal> {
        let named = Some(gid_in(member::MGID, query.template)).filter(|_| member::MGID.is_in(query.components));
        match named.filter(|mgid| *mgid != Gid::default()) {
            Some(mgid) => Some(mgid).filter(|mgid| mgid.0[0] == 0xff).ok_or(Refusal::BadGid),
            None => {
                let mut made = (1..=u128::MAX).map(|serial| Gid((0xff12_a01b_fe80 << 80 | serial).to_be_bytes()));
                made.find(|mgid| !self.0.contains_key(mgid)).ok_or(Refusal::NoResources)
            }
        }
    }

    fn create(&mut self, topology: &Topology, query: Query, mgid: Gid) -> Result<(), Refusal> {
        if self.0.len() >= MOST_GROUPS {
            return Err(Refusal::NoResources);
        }
        if !CHOSEN.iter().all(|field| field.is_in(query.components)) {
            return Err(Refusal::TooFewComponents);
        }
        let port = topology.port(query.from);
        let mtu = select(query, member::MTU_SELECTOR, member::MTU, &mtu_codes(port.active_mtu));
        let rate = select(query, member::RATE_SELECTOR, member::RATE, &rate_codes(port.rate().megabits()));
        let mut record = [0; member::SIZE];
        CHOSEN.iter().for_each(|field| field.copy(query.template, &mut record));
        member::MGID.fill(&mut record, &mgid.0);
        member::MLID.set(&mut record, Lid::of_group(mgid).0);
        member::MTU.set(&mut record, mtu.ok_or(Refusal::BadRequest)?);
        member::RATE.set(&mut record, rate.ok_or(Refusal::BadRequest)?);
        member::LIFETIME.set(&mut record, LIFETIME);
        member::SCOPE.set(&mut record, mgid.0[1]);
        for selector in [member::MTU_SELECTOR, member::RATE_SELECTOR, member::LIFETIME_SELECTOR] {
            selector.set(&mut record, EXACTLY);
        }
        self.0.insert(mgid, Group { record, members: BTreeMap::new() });
        Ok(())
    }
}

impl Subnets {
    /// One record for each group, as an administrator gives to those who lack its key.
    pub(super) fn find_groups(&self, query: Query, table: &mut Table) -> Result<(), Refusal> {
        let compared = || CHOSEN.into_iter().chain([member::MGID, member::MLID]);
        let groups = self.subnets[query.subnet].groups.0.values();
        groups.filter(|group| query.matches(&group.record, compared())).try_for_each(|group| table.push(&group.record))
    }

    pub(super) fn join(&mut self, topology: &Topology, query: Query) -> Result<Record, Refusal> {
        let state = own_join_state(topology, query)?;
        let groups = &mut self.subnets[query.subnet].groups;
        let mgid = groups.mgid_for(query)?;
        let source = groups.0.get(&mgid).map_or(query.template, |group| &group.record);
        let pkey = Pkey(member::PKEY.get(source) as u16);
        let is_in_partition = topology.port(query.from).pkeys.iter().any(|own| own.partition() == pkey.partition());
        if !is_in_partition && (groups.0.contains_key(&mgid) || member::PKEY.is_in(query.components)) {
            return Err(Refusal::BadRequest);
        }
        if !groups.0.contains_key(&mgid) {
            groups.create(topology, query, mgid)?;
        }
        let agrees =
            |group: &&mut Group| query.matches(&group.record, CHOSEN.into_iter().filter(|it| *it != member::PKEY));
        let group = groups.0.get_mut(&mgid).filter(agrees).ok_or(Refusal::BadRequest)?;
        let joined = group.members.entry(query.from).or_default();
        *joined |= state;
        let joined = *joined;
        Ok(membership(group, query, joined))
    }

    /// A group ends with its last member.
    pub(super) fn leave(&mut self, topology: &Topology, query: Query) -> Result<Record, Refusal> {
        let state = own_join_state(topology, query)?;
        let (groups, mgid) = (&mut self.subnets[query.subnet].groups.0, gid_in(member::MGID, query.template));
        let group = groups.get_mut(&mgid).ok_or(Refusal::BadRequest)?;
        let joined = group.members.get_mut(&query.from).filter(|joined| **joined & state != 0);
        *joined.ok_or(Refusal::BadRequest)? &= !state;
        group.members.retain(|_, joined| *joined != 0);
        let record = membership(group, query, state);
        if group.members.is_empty() {
            groups.remove(&mgid);
        }
        Ok(record)
    }
}
