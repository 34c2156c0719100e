//! What each id waits for, for the report of a hang.

use super::ConnectionManager;
use super::id::{Id, State};
use crate::ids::FileId;
use crate::survey::Awaiting;
use crate::topology::NodeId;

/// An id that listens, waits for an answer, or has outlived its connection.
pub struct Waiter {
    pub node: NodeId,
    pub file: FileId,
    pub handle: super::Handle,
    pub awaiting: Awaiting,
    pub words: String,
}

impl ConnectionManager {
    pub fn waiters(&self) -> Vec<Waiter> {
        let waiter = |id: &Id| {
            let (awaiting, words) = self.wait_of(id)?;
            Some(Waiter { node: id.node, file: id.file, handle: id.handle, awaiting, words })
        };
        let mut waiters: Vec<_> = self.ids.iter().filter_map(waiter).collect();
        waiters.sort_by_key(|waiter| (waiter.node, waiter.handle));
        waiters
    }

    /// The program's own name for an id of a file.
    pub fn uid_of(&mut self, file: FileId, handle: super::Handle) -> Option<u64> {
        self.find(file, handle).ok().map(|key| self.ids[key].uid)
    }

    fn wait_of(&self, id: &Id) -> Option<(Awaiting, String)> {
        let to = id.destination.map(|peer| peer.to_string()).unwrap_or_default();
        let (what, owed) = match id.state {
            State::Listening => return Some((Awaiting::Request, format!("listens on {}", id.source?))),
            State::ResolvingAddress => (format!("rdma_resolve_addr of {to}"), ""),
            State::ResolvingRoute => (format!("rdma_resolve_route to {to}"), ""),
            State::RequestSent => (format!("the connection request to {to}"), "rdma_accept or rdma_reject"),
            State::ReplySent => (format!("rdma_accept of {to}"), "rdma_establish"),
            State::DisconnectSent => (format!("rdma_disconnect from {to}"), "rdma_disconnect or rdma_destroy_id"),
            State::DisconnectReceived | State::TimeWait | State::Closed if !id.is_datagram() => {
                let ending = id.ending.as_ref().map(|ending| format!(": {ending}")).unwrap_or_default();
                let unread = if id.queued.is_empty() { "" } else { "; rdma_get_cm_event has not fetched that" };
                return Some((Awaiting::Nothing, format!("{}{ending}{unread}", id.state)));
            }
            _ => return None,
        };
        let timer = id.timer.as_ref();
        let why = match id.peer.and_then(|peer| self.ids.get(peer)).filter(|_| timer.is_none_or(|it| !it.stalled)) {
            Some(peer) if self.has_unfetched_event(peer) => "the program there has not called rdma_get_cm_event".into(),
            Some(_) => format!("the program there has the event, and has not called {owed}"),
            None => timer?.cause.clone(),
        };
        Some((Awaiting::Answer, format!("{what} was never answered: {why}")))
    }
}
