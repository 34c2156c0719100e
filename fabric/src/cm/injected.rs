//! What a fault makes of each step of a handshake. Either end sees what it would if the other, or the network, had
//! really done that.

use std::time::Duration;

use super::channel::Notice;
use super::exchange::{Message, Reason, Rejection};
use super::id::{Key, State};
use super::{ConnectionManager, EventKind, Host, SILENCE};
use crate::fault::{Injected, Step};
use crate::topology::Link;

fn lost(what: &str) -> String {
    format!("an injected fault lost the {what}")
}

pub(super) fn rejection() -> Rejection {
    Rejection::new(Reason::Consumer, "an injected fault rejected it".into())
}

impl ConnectionManager {
    /// Whether a fault leaves the id's resolution unanswered. Only InfiniBand asks anyone for a route.
    pub(super) fn loses_query(&mut self, key: Key, timeout: Duration, host: &mut dyn Host) -> bool {
        let id = &self.ids[key];
        let step = match id.state {
            State::ResolvingAddress => Step::Address,
            _ if id.binding.is_some_and(|binding| binding.link == Link::Infiniband) => Step::Route,
            _ => return false,
        };
        let is_lost = host.injected(id.node, step).is_some();
        if is_lost {
            self.arm(key, timeout.min(SILENCE), lost("query"), host);
        }
        is_lost
    }

    /// Sends the reply of an id that has accepted, as far as faults let it.
    pub(super) fn send_reply(&mut self, key: Key, host: &mut dyn Host) {
        let id = &self.ids[key];
        let active = id.peer.filter(|peer| self.ids.get(*peer).is_some_and(|peer| peer.state == State::RequestSent));
        let Some(active) = active.filter(|_| !id.is_datagram()) else { return self.send(key, Message::Reply, host) };
        match host.injected(id.node, Step::Accept) {
            None => self.send(key, Message::Reply, host),
            Some(Injected::Timeout) => [active, key].into_iter().for_each(|end| self.stall(end, lost("reply"), host)),
            // The active side rejects a reply when it can't bring its queue pair to RTS.
            Some(Injected::Reject) => {
                self.fail(active, Notice::failure(EventKind::ConnectError, -libc::EINVAL, rejection().cause), host);
                self.rejected(key, rejection(), host);
            }
            Some(Injected::Disconnect) => {
                self.ids[active].injected = Some(Injected::Disconnect);
                self.send(key, Message::Reply, host);
                if self.ids[key].is_iwarp() && self.ids[key].state == State::Established {
                    self.hang_up(key, host);
                }
            }
        }
    }

    /// Sends the active side's confirmation, as far as faults let it.
    pub(super) fn send_ready_to_use(&mut self, key: Key, host: &mut dyn Host) {
        let id = &self.ids[key];
        let passive = id.peer.filter(|peer| self.ids.get(*peer).is_some_and(|peer| peer.state == State::ReplySent));
        let Some(passive) = passive else { return self.send(key, Message::ReadyToUse, host) };
        // With the confirmation lost, the passive side hears of the end of a connection that it never saw begin.
        let is_overtaken = id.injected.is_some();
        match id.injected.or_else(|| host.injected(id.node, Step::Establish)) {
            Some(Injected::Timeout) => {
                self.ids[passive].injected = Some(Injected::Timeout);
                self.stall(passive, lost("confirmation"), host);
            }
            Some(Injected::Disconnect) => {
                if !is_overtaken {
                    self.send(key, Message::ReadyToUse, host);
                }
                [key, passive].into_iter().for_each(|end| self.deliver(end, Message::DisconnectRequest, host));
            }
            None | Some(Injected::Reject) => self.send(key, Message::ReadyToUse, host),
        }
    }

    /// A passive side that has waited in vain for a lost confirmation tells its peer that it gives up.
    pub(super) fn give_up_confirmation(&mut self, key: Key, host: &mut dyn Host) {
        if self.ids[key].injected == Some(Injected::Timeout) {
            self.deliver(key, Message::Reject(Rejection::new(Reason::Timeout, lost("confirmation"))), host);
        }
    }
}
