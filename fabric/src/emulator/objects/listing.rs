//! The objects as `rdma resource` lists them, and the GIDs that they refer to.

use super::Objects;
use crate::address::AddressVector;
use crate::ids::{ContextId, CqId, Handle, Id, Kind, MrId, QpId};
use crate::resources::{Detail, Resource};
use crate::topology::{NodeId, PortId};
use crate::verbs::QpState;

impl Objects {
    pub fn resources(&self, node: NodeId) -> Vec<Resource> {
        let mut all = Vec::new();
        for (id, context) in self.contexts.iter().filter(|(_, context)| context.device.node == node) {
            let objects = context.objects().filter_map(|handle| self.detail(*id, handle));
            let resource =
                |(number, detail)| Resource { device: context.device.index, pid: context.pid, number, detail };
            all.extend(objects.chain([(id.0, Detail::Context)]).map(resource));
        }
        all.sort_by_key(|resource| resource.number);
        all
    }

    fn detail(&self, ContextId(context): ContextId, handle: Handle) -> Option<(u32, Detail)> {
        let (users, parents) = (self.registry.children(handle).count() as u64, self.registry.parents(handle));
        let pd = parents.first().map_or(0, |pd| pd.0);
        let detail = match self.kind_of(handle)? {
            Kind::Pd => Detail::Pd { context, users },
            Kind::Cq => Detail::Cq { context, users, entries: self.cqs.get(&CqId::of(handle))?.ring.spec.capacity - 1 },
            Kind::Mr => Detail::Mr { pd, length: self.region(MrId::of(handle))?.length },
            Kind::Srq => Detail::Srq { pd },
            Kind::Qp => {
                let qp = self.qps.get(&QpId::of(handle))?;
                let (attrs, transport, state) = (self.query_qp(QpId::of(handle)), qp.transport, qp.state);
                let peer = qp.is_connected().then_some((attrs.dest_qpn, attrs.rq_psn));
                return Some((
                    qp.qpn.0,
                    Detail::Qp { pd, port: attrs.port, transport, state, sq_psn: attrs.sq_psn, peer },
                ));
            }
            _ => return None,
        };
        Some((handle.0, detail))
    }

    /// Whether a QP or an address handle sends from a slot of a port's GID table.
    pub fn holds_gid(&self, port: PortId, slot: usize) -> bool {
        let uses = |av: &AddressVector| {
            av.port == port.number && av.grh.is_some_and(|grh| usize::from(grh.sgid_index) == slot)
        };
        let mut qps = self.qps.values().filter(|qp| qp.device == port.device && qp.state != QpState::Reset);
        let mut contexts = self.contexts.values().filter(|context| context.device == port.device);
        qps.any(|qp| uses(&qp.attrs.av)) || contexts.any(|context| context.paths.held().any(uses))
    }

    /// The nodes on which a device is open, some more than once.
    pub fn busy_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.contexts.values().map(|context| context.device.node)
    }
}
