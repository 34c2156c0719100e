//! The counters of every port, of hosts on any link and of switches. Data is payload: neither headers nor management
//! datagrams count.

use rustc_hash::FxHashMap;

use super::Subnets;
use crate::shm::Traffic;
use crate::topology::{Counter, Counters, End, PortId};

/// A place in shared memory where senders count a host port's traffic. The port's total is the sum of its meters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Meter {
    Port(PortId),
    /// What the port exchanges with one LID, numbered from 0 over the fabric.
    Flow(u32),
}

/// Reads the meters.
pub type Meters = Box<dyn Fn(Meter) -> Traffic>;

/// Data counts in words of four bytes, and here in bytes until it is read.
fn unit(counter: Counter) -> u64 {
    if matches!(counter, Counter::XmitData | Counter::RcvData) { 4 } else { 1 }
}

#[derive(Default)]
pub struct Ledger {
    meters: Option<Meters>,
    flow_meters: FxHashMap<PortId, Vec<u32>>,
    /// What the meters do not show.
    added: FxHashMap<End, Counters>,
    /// The totals when each counter was last reset.
    cleared: FxHashMap<End, Counters>,
}

impl Ledger {
    pub fn read(&self, meter: Meter) -> Traffic {
        self.meters.as_ref().map(|read| read(meter)).unwrap_or_default()
    }

    pub fn assign(&mut self, flow_meter: u32, port: PortId) {
        self.flow_meters.entry(port).or_default().push(flow_meter);
    }

    pub fn add(&mut self, end: End, counter: Counter, amount: u64) {
        self.added.entry(end).or_default().add(counter, amount);
    }
}

impl Subnets {
    pub fn set_meters(&mut self, meters: Meters) {
        self.counters.meters = Some(meters);
    }

    /// What a host's port has sent and received since the fabric started.
    pub fn traffic(&self, port: PortId) -> Traffic {
        let flows = self.counters.flow_meters.get(&port).into_iter().flatten();
        flows.fold(self.counters.read(Meter::Port(port)), |sum, meter| {
            let part = self.counters.read(Meter::Flow(*meter));
            Traffic {
                tx_bytes: sum.tx_bytes.wrapping_add(part.tx_bytes),
                rx_bytes: sum.rx_bytes.wrapping_add(part.rx_bytes),
                tx_packets: sum.tx_packets.wrapping_add(part.tx_packets),
                rx_packets: sum.rx_packets.wrapping_add(part.rx_packets),
                served: std::array::from_fn(|kind| sum.served[kind].wrapping_add(part.served[kind])),
            }
        })
    }

    /// Raises a counter.
    pub fn count(&mut self, end: End, counter: Counter, amount: u64) {
        self.counters.add(end, counter, amount.saturating_mul(unit(counter)));
    }

    /// A port's counters, as sysfs and `perfquery` show them.
    pub fn counters(&mut self, end: End) -> Counters {
        let mut values = self.totals(end);
        let cleared = self.counters.cleared.get(&end).copied().unwrap_or_default();
        for &counter in Counter::ALL {
            values[counter] = values[counter].saturating_sub(cleared[counter]).div_ceil(unit(counter));
        }
        values
    }

    pub(super) fn clear_counters(&mut self, end: End, counters: impl Iterator<Item = Counter>) {
        let totals = self.totals(end);
        let cleared = self.counters.cleared.entry(end).or_default();
        counters.for_each(|counter| cleared[counter] = totals[counter]);
    }

    fn totals(&mut self, end: End) -> Counters {
        use Counter::*;
        const SENT: [Counter; 4] = [XmitData, XmitPackets, UnicastXmitPackets, MulticastXmitPackets];
        const RECEIVED: [Counter; 4] = [RcvData, RcvPackets, UnicastRcvPackets, MulticastRcvPackets];
        // A switch's port receives what the host on its cable sends.
        let host = match end {
            End::Host(port) => Some((port, SENT, RECEIVED)),
            End::Switch(..) => match self.record(end).peer() {
                Some(End::Host(port)) => Some((port, RECEIVED, SENT)),
                Some(End::Switch(..)) => {
                    self.count_flows();
                    None
                }
                None => None,
            },
        };
        let added = |end| self.counters.added.get(&end).copied().unwrap_or_default();
        let mut totals = added(end);
        if let Some((port, sent, received)) = host {
            let traffic = self.traffic(port);
            totals.add(sent[0], traffic.tx_bytes);
            totals.add(sent[1], traffic.tx_packets);
            totals.add(received[0], traffic.rx_bytes);
            totals.add(received[1], traffic.rx_packets);
            if end != End::Host(port) {
                totals.add(sent[3], added(End::Host(port))[MulticastXmitPackets]);
                totals.add(received[3], added(End::Host(port))[MulticastRcvPackets]);
            }
        }
        for [_, all, unicast, multicast] in [SENT, RECEIVED] {
            totals.add(unicast, totals[all].saturating_sub(totals[multicast]));
        }
        totals
    }
}
