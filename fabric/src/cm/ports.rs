//! Port numbers: which ids hold them on a node, and who may share one.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::id::{Id, Key};
use super::{ConnectionManager, Endpoint, PortSpace, ServiceId};
use crate::topology::NodeId;
use crate::{VerbError, require, verb_error};

/// Linux's default `ip_local_port_range`.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
const FIRST_UNPRIVILEGED: u16 = 1024;

#[derive(Default)]
pub struct Ports {
    holders: FxHashMap<ServiceId, Vec<Key>>,
    /// Where the search for a free ephemeral port goes on, so that a port rests before it is used again.
    rover: usize,
}

impl Ports {
    pub fn all_holders(&self) -> impl Iterator<Item = Key> {
        self.holders.values().flatten().copied()
    }

    fn free_service(&mut self, space: PortSpace) -> Option<ServiceId> {
        for _ in EPHEMERAL {
            let service = space.service(EPHEMERAL.start() + self.rover as u16);
            self.rover = (self.rover + 1) % EPHEMERAL.len();
            if !self.holders.contains_key(&service) {
                return Some(service);
            }
        }
        None
    }
}

/// The space in which an id takes its port. An `AF_IB` address may name one in the upper part of its service id.
fn space_for(id: &Id, source: Endpoint) -> Result<PortSpace, VerbError> {
    let Endpoint::Ib { service, service_mask, .. } = source else { return Ok(id.space) };
    let mask = service_mask & !0xffff;
    let fits = |space: &PortSpace| {
        (id.space == *space || id.space == PortSpace::Ib) && (service.0 ^ space.service(0).0) & mask == 0
    };
    let space = [PortSpace::Ib, PortSpace::Tcp, PortSpace::Udp].into_iter().find(fits);
    space.ok_or_else(|| verb_error!(EPROTONOSUPPORT, "{service} is outside the id's port space, {:?}", id.space))
}

impl ConnectionManager {
    /// The ids that hold a port on a node.
    pub(super) fn holders(&self, node: NodeId, service: ServiceId) -> &[Key] {
        self.nodes.get(&node).and_then(|tables| tables.ports.holders.get(&service)).map_or(&[], Vec::as_slice)
    }

    /// Takes the port of the id's source address, or a free one if that is 0.
    pub(super) fn take_port(&mut self, key: Key, mut source: Endpoint, privileged: bool) -> Result<(), VerbError> {
        let node = self.ids[key].node;
        let space = space_for(&self.ids[key], source)?;
        let service = match source.port() {
            0 => self.tables(node).ports.free_service(space),
            port => {
                let allowed = privileged || port >= FIRST_UNPRIVILEGED;
                require!(allowed, EACCES, "port {port} is below {FIRST_UNPRIVILEGED}, which only root may bind");
                self.check_sharing(key, space.service(port), self.ids[key].options.reuse_address)?;
                Some(space.service(port))
            }
        };
        let service = service.ok_or_else(|| verb_error!(EADDRNOTAVAIL, "every port in {EPHEMERAL:?} is taken"))?;
        self.tables(node).ports.holders.entry(service).or_default().push(key);
        source.set_service(service);
        self.ids[key].source = Some(source);
        self.ids[key].service = Some(service);
        Ok(())
    }

    /// Checks that the id may have a port together with its present holders.
    pub(super) fn check_sharing(&self, key: Key, service: ServiceId, reuse: bool) -> Result<(), VerbError> {
        let id = &self.ids[key];
        for other in self.holders(id.node, service).iter().filter(|other| **other != key) {
            let other = &self.ids[*other];
            let (Some(ours), Some(theirs)) = (id.source, other.source) else { continue };
            let same_family = ours.family() == theirs.family();
            if reuse && other.options.reuse_address || !same_family && id.is_family_only() && other.is_family_only() {
                continue;
            }
            let holder = other.handle;
            // Unlike a socket, an id gets EADDRNOTAVAIL when either address is a wildcard.
            let overlap = ours.is_any() || theirs.is_any();
            require!(!overlap, EADDRNOTAVAIL, "{ours} overlaps {theirs}, which id {holder} holds");
            let same = same_family && ours.host() == theirs.host() && ours.link_scope() == theirs.link_scope();
            require!(!same, EADDRINUSE, "id {holder} holds {theirs}");
        }
        Ok(())
    }

    pub(super) fn free_port(&mut self, key: Key) {
        let Some(service) = self.ids[key].service.take() else { return };
        let holders = &mut self.tables(self.ids[key].node).ports.holders;
        holders.entry(service).or_default().retain(|holder| *holder != key);
        if holders[&service].is_empty() {
            holders.remove(&service);
        }
    }
}
