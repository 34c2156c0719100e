//! The other contexts that this one has routes to.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;

use super::{Context, lock};
use crate::address::Key;
use crate::control::{self, QpId, Reply, Request, wire};
use crate::engine::{Regions, Route, RouteSpec, Side};
use crate::shm::{Arena, ContextId, Memory, MemorySpec, ShareId, View};
use crate::verbs::Destination;

/// The peers that this process holds descriptors of, two each.
static ATTACHED: AtomicU64 = AtomicU64::new(0);

/// One of the process's attachments, for as long as a route uses it.
struct Attachment(Arc<Side>);

impl Drop for Attachment {
    fn drop(&mut self) {
        ATTACHED.fetch_sub(1, Relaxed);
    }
}

/// A route, and what keeps its peer attached.
pub struct OpenRoute {
    pub route: Route,
    pub regions: Regions,
    _attachment: Arc<Attachment>,
}

#[derive(Default)]
pub struct Peers {
    attached: FxHashMap<(ContextId, MemorySpec), Weak<Attachment>>,
    views: FxHashMap<ShareId, Weak<View>>,
}

impl Context {
    /// The route for a QP's requests. Without one, for whatever reason, the kernel executes them.
    #[cold]
    pub(super) fn resolve(&self, qp: QpId, destination: Destination) -> Option<Box<OpenRoute>> {
        let Ok(Reply::Route(Some(spec))) = control::call(self.connection(), &Request::Resolve(qp, destination)) else {
            return None;
        };
        let _uncancellable = wire::Uncancellable::new();
        let attachment = self.attach(&spec)?;
        let route = Route::open(*spec, &self.side, Arc::clone(&attachment.0))?;
        Some(Box::new(OpenRoute { route, regions: Regions::default(), _attachment: attachment }))
    }

    /// A view of the region behind a peer's key. QPs that use one region share its view.
    #[cold]
    pub(super) fn map_region(&self, peer: ContextId, key: Key) -> Option<Arc<View>> {
        let _uncancellable = wire::Uncancellable::new();
        let answer = control::call_with(self.connection(), &Request::Map(peer, key), &[]);
        let Ok((Reply::Share(spec), descriptors)) = answer else { return None };
        let views = &mut lock(&self.peers).views;
        if let Some(view) = views.get(&spec.id).and_then(Weak::upgrade) {
            return Some(view);
        }
        let view = Arc::new(View::open(descriptors.first()?.as_fd(), spec)?);
        if views.len() == views.capacity() {
            views.retain(|_, view| view.strong_count() != 0);
        }
        views.insert(spec.id, Arc::downgrade(&view));
        Some(view)
    }

    fn attach(&self, spec: &RouteSpec) -> Option<Arc<Attachment>> {
        let mut peers = lock(&self.peers);
        let name = (spec.peer, spec.peer_memory);
        if let Some(attachment) = peers.attached.get(&name).and_then(Weak::upgrade) {
            return Some(attachment);
        }
        // Most of the process's descriptors stay its own.
        if ATTACHED.load(Relaxed) >= getrlimit(Resource::RLIMIT_NOFILE).ok()?.0 / 8 {
            return None;
        }
        let (_, descriptors) = control::call_with(self.connection(), &Request::Attach(spec.peer), &[]).ok()?;
        let [arena, memory] = descriptors.try_into().ok()?;
        // With a second mapping of the context's own arena, a thread sanitizer could not pair its atomics.
        let arena = if spec.peer == self.side.id { self.side.arena.clone() } else { Arc::new(Arena::new(arena)) };
        let side = Side::new(spec.peer, arena, Some(Memory::new(memory, spec.peer_memory)))?;
        ATTACHED.fetch_add(1, Relaxed);
        let attachment = Arc::new(Attachment(Arc::new(side)));
        if peers.attached.len() == peers.attached.capacity() {
            peers.attached.retain(|_, attachment| attachment.strong_count() != 0);
        }
        peers.attached.insert(name, Arc::downgrade(&attachment));
        Some(attachment)
    }
}
