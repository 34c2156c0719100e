//! The values of the ports' `hw_counters`.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::Network;
use crate::topology::{PortId, Source, Tally};

#[derive(Default)]
pub struct Tallies {
    seen: RefCell<FxHashMap<(PortId, Tally), u64>>,
    /// What faults have added.
    raised: FxHashMap<(PortId, &'static str), u64>,
}

impl Network {
    pub fn tally(&self, port: PortId, tally: Tally, times: u64) {
        *self.tallies.seen.borrow_mut().entry((port, tally)).or_default() += times;
    }

    pub fn raise_hw_counter(&mut self, port: PortId, name: &'static str, amount: u64) {
        let raised = self.tallies.raised.entry((port, name)).or_default();
        *raised = raised.saturating_add(amount);
    }

    /// In the order of the device's table.
    pub fn hw_counters(&self, port: PortId) -> Vec<u64> {
        let (traffic, seen) = (self.traffic(port), self.tallies.seen.borrow());
        let value = |(name, source): &(&'static str, Source)| {
            let counted = match *source {
                Source::TxBytes => traffic.tx_bytes,
                Source::RxBytes => traffic.rx_bytes,
                Source::TxPackets => traffic.tx_packets,
                Source::RxPackets => traffic.rx_packets,
                Source::WritesServed => traffic.served[0],
                Source::ReadsServed => traffic.served[1],
                Source::AtomicsServed => traffic.served[2],
                Source::Seen(tally) => seen.get(&(port, tally)).copied().unwrap_or(0),
                Source::Idle => 0,
            };
            counted.saturating_add(self.tallies.raised.get(&(port, *name)).copied().unwrap_or(0))
        };
        self.topology.device(port.device).identity.hw_counters.table().iter().map(value).collect()
    }
}
