//! Reports transfers that touch memory which is not the program's.

use super::Strict;
use crate::emulator::objects::Objects;
use crate::engine::Misuse;
use crate::ids::QpId;
use crate::network::Network;
use crate::shm::{Flaw, Span};
use crate::verbs::{Access, Work};

const WRITES: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

impl Strict {
    /// A request of the QP has gone through. A program that is built with AddressSanitizer has asked for its findings,
    /// so those need no `--strict`.
    pub fn audit_transfer(&mut self, objects: &Objects, network: &Network, qp_id: QpId, work: &Work, misuse: Misuse) {
        let Misuse { context, touch, flaw } = misuse;
        let Some(mr) = objects.region_behind(context, touch.key) else { return };
        if !self.enabled && !matches!(flaw, Flaw::Poisoned(..)) {
            return;
        }
        let request = format!("{} wr_id {:#x} of {}", work.opcode, work.wr_id, objects.qp(qp_id).name(network));
        let (verb, Span { address, length }) =
            (if touch.needed.intersects(WRITES) { "writes" } else { "reads" }, touch.range);
        let lost = if matches!(flaw, Flaw::Lost(_)) { objects.lost_at(mr).after("; given up") } else { String::new() };
        self.accuse(objects.subject(mr), &format!("{request} {verb} {length} bytes at {address:#x}, and {flaw}{lost}"));
    }
}
