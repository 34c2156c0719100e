//! iWARP's own rules: the driver connects the queue pairs itself, and a connection lives and dies with them.

use super::channel::Notice;
use super::exchange::{self, Message};
use super::id::{Id, Key, State};
use super::{ConnectionManager, Detail, EventKind, Host, IwarpEnd, Offer};
use crate::VerbError;
use crate::address::Qpn;
use crate::topology::PortId;

/// One end, which never has more reads outstanding than the other will serve.
fn end(id: &Id, peer: &Id) -> Result<IwarpEnd, VerbError> {
    let Offer { qpn, initiator_depth, responder_resources, .. } = id.terms.ours;
    let initiator_depth = initiator_depth.min(peer.terms.ours.responder_resources);
    Ok(IwarpEnd { port: id.bound()?.port, qpn, initiator_depth, responder_resources })
}

impl ConnectionManager {
    /// The connection of an iWARP queue pair broke: it entered the error state, was told to close, or is gone.
    pub fn iwarp_closed(&mut self, port: PortId, qpn: Qpn, host: &mut dyn Host) {
        let Some(&key) = self.offered.get(&(port.device, qpn)) else { return };
        if self.ids[key].is_iwarp() && self.ids[key].state == State::Established {
            self.hang_up(key, host);
        }
    }

    /// The reply has arrived. There is no third message: both sides are connected at once.
    pub(super) fn open_stream(&mut self, active: Key, passive: Key, host: &mut dyn Host) {
        let (a, p) = (&self.ids[active], &self.ids[passive]);
        if let Err(error) = end(a, p).and_then(|first| host.connect_iwarp(first, end(p, a)?)) {
            for key in [active, passive] {
                self.fail(key, Notice::failure(EventKind::ConnectError, -error.errno, error.cause.clone()), host);
            }
            return;
        }
        let depths = |offer: &Offer, private_data| {
            let Offer { initiator_depth, responder_resources, private_data, .. } =
                exchange::as_received(offer, private_data);
            Detail::Connection(Offer { initiator_depth, responder_resources, private_data, ..Offer::default() })
        };
        let for_passive = depths(&a.terms.ours, Vec::new());
        let for_active = depths(&p.terms.ours, p.terms.ours.private_data.clone());
        self.established(passive, for_passive, host);
        self.established(active, for_active, host);
    }

    /// Closes this end and tells the other.
    pub(super) fn hang_up(&mut self, key: Key, host: &mut dyn Host) {
        self.close_stream(key, host);
        self.send(key, Message::Close, host);
    }

    pub(super) fn close_stream(&mut self, key: Key, host: &mut dyn Host) {
        let id = &mut self.ids[key];
        id.state = State::Closed;
        if let Some(binding) = id.binding {
            host.close_iwarp(binding.port, id.terms.ours.qpn);
        }
        self.post(key, Notice::plain(EventKind::Disconnected), host);
    }
}
