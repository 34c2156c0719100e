//! The paths that data takes. Knowing them, a change disturbs only the senders that it cuts off, and the ports between
//! switches have counters although no packet passes through the supervisor.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};

use super::forward::Lane;
use super::{Meter, Subnets};
use crate::address::Lid;
use crate::topology::{Counter, End, PortId, Topology};

/// The most flows that get a meter: every pair among 512 ports. Later ones count only at the hosts' links.
const MOST_METERS: usize = 1 << 18;

/// What one port sends to one LID.
struct Flow {
    /// Where it arrives, if anywhere.
    destination: Option<End>,
    /// The way out and the way in of each link between switches.
    trunks: Vec<[End; 2]>,
    meter: Option<u32>,
    /// The bytes and packets that were added to the trunks' counters.
    counted: (u64, u64),
}

pub struct Flows {
    by_lid: BTreeMap<Lid, BTreeMap<PortId, Flow>>,
    meters_used: u32,
    meters: u32,
    /// The first and last LID whose paths may have changed.
    doubted: Option<(Lid, Lid)>,
}

impl Flows {
    pub fn new(topology: &Topology) -> Self {
        Self { by_lid: BTreeMap::new(), meters_used: 0, meters: Subnets::flow_meters(topology), doubted: None }
    }

    /// Notes that the paths to these LIDs may have changed.
    pub fn doubt(&mut self, lids: impl RangeBounds<u16>) {
        let bound = |bound: Bound<&u16>, widest| match bound {
            Bound::Included(lid) | Bound::Excluded(lid) => Lid(*lid),
            Bound::Unbounded => Lid(widest),
        };
        let (first, last) = (bound(lids.start_bound(), 0), bound(lids.end_bound(), u16::MAX));
        let (old_first, old_last) = self.doubted.unwrap_or((first, last));
        self.doubted = Some((first.min(old_first), last.max(old_last)));
    }
}

fn is_trunk(ends: [End; 2]) -> bool {
    ends.iter().all(|end| matches!(end, End::Switch(..)))
}

impl Subnets {
    /// How many [`Meter::Flow`]s a topology may use. One with no cable between switches needs none.
    pub fn flow_meters(topology: &Topology) -> u32 {
        if !topology.wiring.cables.iter().any(|cable| is_trunk(cable.ends)) {
            return 0;
        }
        let lids: usize = topology.managed_ports().map(|(_, port)| 1 << port.lmc).sum();
        (lids * lids).min(MOST_METERS) as u32
    }

    /// Notes that `from` sends data to `dlid`, and gives the meter on which to count its side of that.
    pub fn open_flow(&mut self, topology: &Topology, from: PortId, dlid: Lid) -> Meter {
        if !self.manages(from) || dlid.is_multicast() {
            return Meter::Port(from);
        }
        let known = self.flows.by_lid.get(&dlid).and_then(|flows| flows.get(&from));
        let meter = known.map(|flow| flow.meter).unwrap_or_else(|| {
            let (destination, trunks) = self.trace(topology, from, dlid);
            let meter = (self.flows.meters_used < self.flows.meters).then_some(self.flows.meters_used);
            if let Some(meter) = meter {
                self.flows.meters_used += 1;
                self.counters.assign(meter, from);
            }
            let flow = Flow { destination, trunks, meter, counted: (0, 0) };
            self.flows.by_lid.entry(dlid).or_default().insert(from, flow);
            meter
        });
        meter.map_or(Meter::Port(from), Meter::Flow)
    }

    fn trace(&self, topology: &Topology, from: PortId, dlid: Lid) -> (Option<End>, Vec<[End; 2]>) {
        let mut trunks = Vec::new();
        let note = |out, into| trunks.extend(Some([out, into]).filter(|ends| is_trunk(*ends)));
        (self.walk(topology, End::Host(from), dlid, Lane::Data, note).ok(), trunks)
    }

    /// Finds the doubted paths anew.
    pub(super) fn follow_flows(&mut self, topology: &Topology) {
        let Some((first, last)) = self.flows.doubted.take() else { return };
        self.changes.rerouted = true;
        let mut all = std::mem::take(&mut self.flows.by_lid);
        for (dlid, flows) in all.range_mut(first..=last) {
            for (from, flow) in flows {
                let (destination, trunks) = self.trace(topology, *from, *dlid);
                if flow.destination.is_some() && destination != flow.destination {
                    self.changes.cut_off.insert(*from);
                }
                self.count_flow(flow);
                flow.destination = destination;
                flow.trunks = trunks;
            }
        }
        self.flows.by_lid = all;
    }

    /// Brings the counters of the ports between switches up to date.
    pub(super) fn count_flows(&mut self) {
        let mut all = std::mem::take(&mut self.flows.by_lid);
        all.values_mut().flat_map(BTreeMap::values_mut).for_each(|flow| self.count_flow(flow));
        self.flows.by_lid = all;
    }

    fn count_flow(&mut self, flow: &mut Flow) {
        let Some(meter) = flow.meter else { return };
        let traffic = self.counters.read(Meter::Flow(meter));
        let (old_bytes, old_packets) = std::mem::replace(&mut flow.counted, (traffic.tx_bytes, traffic.tx_packets));
        let bytes = traffic.tx_bytes.wrapping_sub(old_bytes);
        let packets = traffic.tx_packets.wrapping_sub(old_packets);
        for [out, into] in flow.trunks.iter().filter(|_| (bytes, packets) != (0, 0)) {
            self.counters.add(*out, Counter::XmitData, bytes);
            self.counters.add(*out, Counter::XmitPackets, packets);
            self.counters.add(*into, Counter::RcvData, bytes);
            self.counters.add(*into, Counter::RcvPackets, packets);
        }
    }
}
