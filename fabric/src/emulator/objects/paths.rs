//! Address handles, and the address vectors that requests name in their place.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Objects;
use crate::address::AddressVector;
use crate::control::Addressed;
use crate::ids::{AhId, ContextId, PdId, QpId};
use crate::network::Network;
use crate::topology::{Dialect, PortId};
use crate::verbs::PathId;
use crate::{VerbError, require};

/// The paths without a handle that are kept in any case. Programs that make a handle for each message come back to them.
const FEWEST_IDLE: usize = 64;

struct Path {
    av: AddressVector,
    handles: u32,
    has_answered: bool,
}

/// A context's distinct address vectors. One outlives its handles while a request names it, as the copy in a ConnectX's
/// request does. Their numbers start at 1, so that a zeroed request goes nowhere, and are never used again.
#[derive(Default)]
pub struct Paths {
    all: FxHashMap<PathId, Path>,
    last: u32,
    numbers: FxHashMap<AddressVector, PathId>,
    handles: FxHashMap<AhId, PathId>,
    idle: FxHashSet<PathId>,
}

impl Paths {
    pub fn get(&self, path: PathId) -> Option<AddressVector> {
        self.all.get(&path).map(|path| path.av)
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &AddressVector> {
        self.all.values().filter(|path| path.handles != 0).map(|path| &path.av)
    }

    fn open(&mut self, ah: AhId, av: AddressVector) -> PathId {
        let path = *self.numbers.entry(av).or_insert_with(|| {
            self.last = self.last.wrapping_add(1).max(1);
            PathId(self.last)
        });
        self.all.entry(path).or_insert(Path { av, handles: 0, has_answered: false }).handles += 1;
        self.idle.remove(&path);
        self.handles.insert(ah, path);
        path
    }

    fn close(&mut self, ah: AhId) {
        let Some((id, path)) = self.handles.remove(&ah).and_then(|id| Some((id, self.all.get_mut(&id)?))) else {
            return;
        };
        path.handles -= 1;
        if path.handles == 0 {
            self.idle.insert(id);
        }
    }

    fn free_idle(&mut self, in_use: &FxHashSet<PathId>) {
        for path in self.idle.extract_if(|path| !in_use.contains(path)).filter_map(|path| self.all.remove(&path)) {
            self.numbers.remove(&path.av);
        }
    }
}

impl Objects {
    pub fn create_ah(
        &mut self,
        network: &Network,
        id: ContextId,
        pd: PdId,
        av: AddressVector,
    ) -> Result<Addressed, VerbError> {
        self.registry.check(id, pd)?;
        require!(self.limits(id).max_ah != 0, EOPNOTSUPP, "the device has no address handles");
        // The route's hop limit stays in the kernel: a provider writes the program's own into each datagram.
        network.resolve_address(network.port_of(self.contexts[&id].device, av.port)?.0, &av)?;
        let ah = self.create(id, &[pd.into()], 0)?;
        let path = self.context_mut(id).paths.open(ah, av);
        self.renew_srd_routes(id);
        let is_efa = self.limits(id).dialect == Dialect::Efa;
        let far = is_efa.then(|| network.addressee(PortId { device: self.contexts[&id].device, number: av.port }, &av));
        let number = far.and_then(Result::ok).map_or(0, |port| network.port_index(port) as u16);
        Ok(Addressed { path, handle: ah.into(), number })
    }

    /// An EFA serves reads and writes only to those that it has an address handle for, and routes say whether it does.
    fn renew_srd_routes(&mut self, id: ContextId) {
        let mut live = std::mem::take(&mut self.context_mut(id).srd_qps);
        live.retain(|qp_id| self.qps.contains_key(qp_id));
        self.context_mut(id).srd_qps.clone_from(&live);
        for qp_id in live {
            self.restamp_qp(qp_id);
        }
    }

    /// Notes if a QP's destination has answered now, and gives whether it ever has.
    pub fn note_answer(&mut self, qp_id: QpId, path: PathId, has_answered: bool) -> bool {
        let path = self.context_mut(self.qps[&qp_id].context()).paths.all.get_mut(&path);
        path.is_some_and(|path| {
            path.has_answered |= has_answered;
            path.has_answered
        })
    }

    /// The path of an address handle, if no other handle has it.
    pub fn path_only_through(&self, id: ContextId, ah: AhId) -> Option<PathId> {
        let paths = &self.contexts[&id].paths;
        paths.handles.get(&ah).copied().filter(|path| paths.all.get(path).is_some_and(|path| path.handles == 1))
    }

    pub(super) fn destroy_ah(&mut self, id: ContextId, ah: AhId) {
        self.context_mut(id).paths.close(ah);
        self.renew_srd_routes(id);
        let context = &self.contexts[&id];
        // The search visits every object, so it waits until it has as many paths to free.
        if context.paths.idle.len() < FEWEST_IDLE.max(context.objects.len()) {
            return;
        }
        let senders = context.objects().filter_map(|handle| self.qps.get(&QpId(handle.0))?.sender());
        let requests = senders.flat_map(|sender| sender.queue.pending_requests());
        let in_use = requests.map(|request| request.work.destination.path).collect();
        self.context_mut(id).paths.free_idle(&in_use);
    }
}
