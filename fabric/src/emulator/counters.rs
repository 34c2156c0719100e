//! Shows the counters and the objects to the tools that watch a host.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use super::Emulator;
use crate::resources::{Detail, Resource, Resources};
use crate::topology::NodeId;

/// How stale the counters can be for a program that reads sysfs past the library, as those in Go do.
const COUNT_EVERY: Duration = Duration::from_secs(1);

impl Emulator {
    /// Shows a node's port counters in its sysfs tree.
    pub(super) fn refresh_counters(&mut self, node: NodeId) -> io::Result<()> {
        let (network, topology) = (&self.network, self.network.topology());
        topology.ports_of(node).try_for_each(|(port, _)| {
            self.environment.show_counters(
                topology.node(node),
                port,
                &network.counters(port),
                &network.hw_counters(port),
            )
        })
    }

    /// Data is about to flow. Only mount isolation shows sysfs to programs that the library can't see.
    pub(super) fn start_counting(&mut self) {
        if self.settings.isolation == "mount" {
            self.next_count.get_or_insert(self.now + COUNT_EVERY);
        }
    }

    pub(super) fn count_if_due(&mut self) {
        if self.next_count.take_if(|due| *due <= self.now).is_some() {
            for node in BTreeSet::from_iter(self.objects.busy_nodes()) {
                let _ = self.refresh_counters(node);
                self.start_counting();
            }
        }
    }

    pub(super) fn resources(&self, node: NodeId) -> Resources {
        let (topology, mut objects) = (self.network.topology(), self.objects.resources(node));
        objects.extend(self.cm.list(topology, node).into_iter().map(|(device, file, number, id)| {
            let pid = self.files.get(file).map_or(0, |file| file.peer.pid);
            Resource { device, pid, number, detail: Detail::CmId(id) }
        }));
        let counters = topology.ports_of(node).map(|(port, _)| (port, self.network.hw_counters(port))).collect();
        Resources { objects, counters }
    }
}
