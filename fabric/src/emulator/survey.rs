//! Gathers what every part knows of who waits.

use super::Emulator;
use crate::cm::{Action, Command, Waiter};
use crate::ids::FileId;
use crate::survey::{Handshake, Release, Survey};

impl Emulator {
    pub(super) fn survey(&self) -> Survey {
        let name = |node| self.network.topology().node(node).name.clone();
        let handshake = |Waiter { node, file, handle, awaiting, words }| {
            let file = self.files.get(file).ok()?;
            let called = file.cm_calls.began.get(&handle).cloned().unwrap_or_default();
            Some(Handshake { node: name(node), pid: file.peer.pid, id: handle, awaiting, words, called })
        };
        let releases = self.files.all().filter_map(|file| {
            let (id, address, called) = file.cm_calls.released.clone()?;
            Some(Release { node: name(file.opened?.1?), pid: file.peer.pid, id, address, called })
        });
        Survey {
            contexts: self.objects.survey(&self.network, |qp_id, queue| self.queues.stall_of(qp_id, queue)),
            handshakes: self.cm.waiters().into_iter().filter_map(handshake).collect(),
            releases: releases.collect(),
            struck: self.faults.rules.first_strike().map(|strike| strike.pid),
        }
    }

    /// Takes note of a command that is about to be served.
    pub(super) fn note_cm_call(&mut self, file: FileId, command: &Command) {
        let (Command::On(id, action), Ok(open)) = (command, self.files.get_mut(file)) else { return };
        let (calls, site) = (&mut open.cm_calls, self.journal.sites().current());
        match action {
            Action::Destroy | Action::DestroyIfDrained => {
                calls.began.remove(id);
                calls.released = self.cm.uid_of(file, *id).map(|address| (*id, address, site));
            }
            Action::Query | Action::QpAttributes { .. } | Action::Set(_) => {}
            _ if site.is_unknown() || self.cm.uid_of(file, *id).is_none() => {}
            _ => drop(calls.began.insert(*id, site)),
        }
    }
}
