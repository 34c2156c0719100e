//! Datagrams: address handles, multicast groups, and delivery with its silent drops.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Emulator;
use super::execute::{Awaited, Step};
use super::qp::Qp;
use crate::address::{AddressVector, Gid, Lid, Qpn};
use crate::control::{Addressed, Handle, Kind};
use crate::engine::{Route, Sender, Stall};
use crate::shm::{ContextId, Posted};
use crate::topology::{DeviceId, Link};
use crate::verbs::{PathId, Transport, Work};
use crate::{VerbError, require, verb_error};

/// How long a reordered datagram waits for another to overtake it.
const HOLD: Duration = Duration::from_millis(10);

/// A context's distinct address vectors. They outlive their handles, as the copy in a ConnectX's request does.
#[derive(Default)]
pub struct Paths {
    all: Vec<AddressVector>,
    numbers: FxHashMap<AddressVector, PathId>,
    handles: FxHashMap<Handle, PathId>,
}

impl Paths {
    /// Path 0 is none, so that a zeroed request goes nowhere.
    pub fn get(&self, path: PathId) -> Option<AddressVector> {
        self.all.get((path.0 as usize).checked_sub(1)?).copied()
    }

    /// The path of an address handle, if no other handle has it.
    pub fn only_through(&self, ah: Handle) -> Option<PathId> {
        self.handles.get(&ah).copied().filter(|path| self.handles.values().filter(|other| *other == path).count() == 1)
    }

    pub fn release(&mut self, ah: Handle) {
        self.handles.remove(&ah);
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Member {
    qp: Handle,
    device: DeviceId,
    lid: Lid,
}

/// The QPs attached to each multicast group.
#[derive(Default)]
pub struct Groups(FxHashMap<Gid, Vec<Member>>);

impl Groups {
    pub fn check_detached(&self, qp: Handle) -> Result<(), VerbError> {
        let group = self.0.iter().find(|(_, members)| members.iter().any(|member| member.qp == qp));
        group.map_or(Ok(()), |(gid, _)| Err(verb_error!(EBUSY, "it is still attached to the multicast group {gid}")))
    }

    pub fn detach_all(&mut self, qp: Handle) {
        self.detach(|_, member| member.qp == qp);
    }

    fn detach(&mut self, leaves: impl Fn(Gid, &Member) -> bool) {
        self.0.retain(|gid, members| {
            members.retain(|member| !leaves(*gid, member));
            !members.is_empty()
        });
    }
}

/// A datagram that a fault holds back.
pub struct Late {
    work: Work,
    payload: Vec<u8>,
    due: Instant,
}

impl Emulator {
    pub(super) fn create_ah(&mut self, id: ContextId, pd: Handle, av: AddressVector) -> Result<Addressed, VerbError> {
        self.objects.check(id, Kind::Pd, pd)?;
        require!(self.device(id).limits.max_ah != 0, EOPNOTSUPP, "the device has no address handles");
        self.network.check_address(self.port_of(self.contexts[&id].device, av.port)?.0, &av)?;
        let handle = self.create_object(id, Kind::Ah, &[pd], 0)?;
        let Paths { all, numbers, handles } = &mut self.context_mut(id).paths;
        let path = *numbers.entry(av).or_insert_with(|| {
            all.push(av);
            PathId(all.len() as u32)
        });
        handles.insert(handle, path);
        Ok(Addressed { handle, path })
    }

    fn member(&self, key: Handle, gid: Gid, lid: Lid) -> Result<Member, VerbError> {
        let qp = &self.qps[&key];
        require!(
            self.topology().device(qp.device).limits.max_mcast_grp != 0,
            EOPNOTSUPP,
            "the device has no multicast"
        );
        require!(
            qp.transport == Transport::Ud,
            EINVAL,
            "only a UD QP can join a group, and this one is {}",
            qp.transport
        );
        require!(gid.is_multicast(), EINVAL, "{gid} is no multicast GID");
        let infiniband = self.topology().port(qp.port()).link == Link::Infiniband;
        require!(!infiniband || lid.is_multicast(), EINVAL, "{lid} is no multicast LID: those are 0xc000 to 0xfffe");
        Ok(Member { qp: key, device: qp.device, lid: if infiniband { lid } else { Lid(0) } })
    }

    pub(super) fn attach_mcast(&mut self, key: Handle, gid: Gid, lid: Lid) -> Result<(), VerbError> {
        let member = self.member(key, gid, lid)?;
        if self.groups.0.get(&gid).is_some_and(|members| members.contains(&member)) {
            return Ok(());
        }
        let local = |members: &Vec<Member>| members.iter().filter(|other| other.device == member.device).count() as u32;
        let in_group = self.groups.0.get(&gid).map_or(0, local);
        let others =
            self.groups.0.iter().filter(|(other, members)| **other != gid && local(members) != 0).count() as u32;
        let limits = &self.topology().device(member.device).limits;
        for (name, used, most) in [
            ("max_mcast_grp", others, limits.max_mcast_grp),
            ("max_mcast_qp_attach", in_group, limits.max_mcast_qp_attach),
            ("max_total_mcast_qp_attach", self.groups.0.values().map(local).sum(), limits.max_total_mcast_qp_attach),
        ] {
            require!(used < most, ENOMEM, "that would exceed the device's {name}, {most}");
        }
        self.groups.0.entry(gid).or_default().push(member);
        Ok(())
    }

    pub(super) fn detach_mcast(&mut self, key: Handle, gid: Gid, lid: Lid) -> Result<(), VerbError> {
        let member = self.member(key, gid, lid)?;
        let attached = self.groups.0.get(&gid).is_some_and(|members| members.contains(&member));
        require!(attached, EINVAL, "the QP is not attached to {gid} with LID {lid}");
        self.groups.detach(|group, other| group == gid && *other == member);
        Ok(())
    }

    /// The QPs that a datagram reaches.
    fn recipients(&self, qp: &Qp, work: &Work) -> Result<Vec<Handle>, String> {
        let av = self.address_of(qp, work.destination)?;
        let Some(group) = av.grh.map(|grh| grh.dgid).filter(|dgid| dgid.is_multicast()) else {
            return self.datagram_responder(qp, work.destination).map(|responder| vec![responder]);
        };
        if work.destination.number != Qpn::MULTICAST.0 {
            return Err(format!("a datagram to the group {group} needs remote_qpn {}", Qpn::MULTICAST));
        }
        self.network.check_up(qp.port())?;
        let reached = |member: &&Member| {
            let other = &self.qps[&member.qp];
            [Lid(0), av.dlid].contains(&member.lid)
                && self.network.reachable(qp.port(), other.port()).is_ok()
                && self.responder_at(qp, other.port(), other.qpn).is_ok()
        };
        let members: Vec<_> =
            self.groups.0.get(&group).into_iter().flatten().filter(reached).map(|member| member.qp).collect();
        if members.is_empty() { Err(format!("no QP within reach is attached to {group}")) } else { Ok(members) }
    }

    pub(super) fn send_datagram(&mut self, key: Handle, sender: &Sender, request: &Posted<'_>, length: u64) -> Step {
        let (work, qp) = (&request.work, self.qps.get_mut(&key).expect("the QP is executing"));
        let device = qp.device;
        let recipients = if let Some(stalled) = &mut qp.progress.stalled {
            Ok(std::mem::take(&mut stalled.remaining))
        } else {
            self.count_sent(key, length, 1);
            if self.rules.loses(device) {
                Err("a fault was injected".into())
            } else if self.qps[&key].progress.late.is_none() && self.rules.reorders(device) {
                let late = Late { work: *work, payload: self.engine.capture(), due: Instant::now() + HOLD };
                self.qp_mut(key).progress.late = Some(late);
                return self.complete(key, sender, request, Ok(1));
            } else {
                self.recipients(&self.qps[&key], work)
            }
        };
        let (remaining, busy): (Vec<_>, Vec<_>) =
            self.deliver_datagram(key, sender, work, recipients).into_iter().unzip();
        if let Some(route) = busy.first() {
            self.stall(key, request, Awaited::Sender).0.remaining = remaining;
            return self.wait_for_sender(key, request, Some(route));
        }
        self.complete(key, sender, request, Ok(1));
        self.release_late(key, sender);
        Step::Finished
    }

    /// Delivers the engine's payload, and gives the recipients that another sender was busy with.
    fn deliver_datagram(
        &mut self,
        key: Handle,
        sender: &Sender,
        work: &Work,
        recipients: Result<Vec<Handle>, String>,
    ) -> Vec<(Handle, Route)> {
        let mut busy = Vec::new();
        for responder in recipients.inspect_err(|cause| self.record_drop(key, work, cause)).unwrap_or_default() {
            if self.qps.get(&responder).is_none_or(|responder| !responder.state.receives()) {
                continue;
            }
            let route = match self.open_route(key, responder, work.destination) {
                Ok(route) => route,
                Err(unrouted) => {
                    self.record_drop(key, work, &unrouted.into_cause());
                    continue;
                }
            };
            match self.engine.deliver(sender, &route, work, None) {
                Ok(()) => self.record_receive(responder, ""),
                Err(Stall::Busy) => busy.push((responder, route)),
                Err(stall) => {
                    let cause = self.describe(stall, key, responder);
                    self.record_receive(responder, &cause);
                    match stall.receive_status() {
                        Some(status) => self.fail_qp(responder, None, &format!("a receive ended with {status}")),
                        None => self.record_drop(key, work, &cause),
                    }
                }
            }
            self.hear_engine();
        }
        busy
    }

    fn release_late(&mut self, key: Handle, sender: &Sender) {
        let Some(late) = self.qp_mut(key).progress.late.take() else { return };
        self.engine.restore(&late.payload);
        let recipients = self.recipients(&self.qps[&key], &late.work);
        if !self.deliver_datagram(key, sender, &late.work, recipients).is_empty() {
            self.qp_mut(key).progress.late = Some(Late { due: Instant::now() + HOLD, ..late });
        }
    }

    pub(super) fn release_late_if_due(&mut self, key: Handle, sender: &Sender) {
        if self.qps[&key].progress.late.as_ref().is_some_and(|late| late.due <= Instant::now()) {
            self.release_late(key, sender);
        }
        if let Some(due) = self.qps[&key].progress.late.as_ref().map(|late| late.due) {
            self.wake_at(key, due);
        }
    }
}
