//! Path records: whether two ports can talk, and with which LIDs, partition, MTU and rate.

use super::{Query, Table};
use crate::address::{Lid, Mtu, Pkey};
use crate::mad::layout::{node_info, path_record as path, port_info};
use crate::mad::{Field, Refusal};
use crate::subnet::agents::attribute;
use crate::subnet::forward::Lane;
use crate::subnet::{Subnets, lids};
use crate::topology::{End, Topology};

/// The code of each rate, by its Mb/s, slowest first.
const RATES: [(u32, u8); 23] = [
    (2_500, 2),
    (5_000, 5),
    (10_000, 3),
    (14_000, 11),
    (20_000, 6),
    (25_000, 15),
    (28_000, 19),
    (30_000, 4),
    (40_000, 7),
    (50_000, 20),
    (56_000, 12),
    (60_000, 8),
    (80_000, 9),
    (100_000, 16),
    (112_000, 13),
    (120_000, 10),
    (168_000, 14),
    (200_000, 17),
    (300_000, 18),
    (400_000, 21),
    (600_000, 22),
    (800_000, 23),
    (1_200_000, 24),
];

/// The selector of an answer's MTU, rate and lifetime.
pub const EXACTLY: u8 = 2;
/// About a second, as OpenSM has it.
pub const LIFETIME: u8 = 18;
/// The most pairs of ports that one query may cover.
const MOST_PAIRS: usize = super::MOST_BYTES / path::SIZE;

/// The codes of the rates up to `megabits`, slowest first.
pub fn rate_codes(megabits: u32) -> Vec<u8> {
    RATES.iter().filter(|(rate, _)| *rate <= megabits).map(|(_, code)| *code).collect()
}

/// The codes of the MTUs up to `mtu`, smallest first.
pub fn mtu_codes(mtu: Mtu) -> Vec<u8> {
    (1..=mtu as u8).collect()
}

/// The best of the `possible` codes, in rising order, that a query's selector and value allow.
pub(super) fn select(query: Query, selector: Field, value: Field, possible: &[u8]) -> Option<u8> {
    let best = possible.last().copied();
    let Some(wanted) = query.wants(value) else { return best };
    let place = possible.iter().position(|code| u64::from(*code) == wanted);
    match (query.wants(selector).unwrap_or(EXACTLY.into()), place) {
        // Greater than, less than, exactly, and the largest there is.
        (0, place) => best.filter(|_| place.is_some_and(|place| place + 1 < possible.len())),
        (1, Some(place)) => possible[..place].last().copied(),
        (2, place) => place.map(|place| possible[place]),
        _ => best,
    }
}

/// One end of a path.
struct Terminal {
    end: End,
    gid: [u8; 16],
    lids: std::ops::Range<u16>,
    pkeys: Vec<Pkey>,
}

impl Subnets {
    /// The ports that a query's GID and LID fields allow.
    fn terminals(&self, topology: &Topology, query: Query, gid: Field, lid: Field) -> Vec<Terminal> {
        let terminal = |end: End| {
            let mut lids = lids(topology, end);
            if let Some(lid) = query.wants(lid).map(|lid| lid as u16) {
                lids = lids.contains(&lid).then(|| lid..lid + 1)?;
            }
            let mut own = self.gids(topology, end).into_iter();
            let gid = own.find(|own| !gid.is_in(query.components) || own == gid.bytes(query.template))?;
            let mut pkeys = self.pkeys(topology, end);
            pkeys.retain(|pkey| pkey.partition() != 0);
            Some(Terminal { end, gid, lids, pkeys })
        };
        self.known_ports(topology, query.subnet).filter_map(terminal).collect()
    }

    fn gids(&self, topology: &Topology, end: End) -> Vec<[u8; 16]> {
        if let End::Host(id) = end {
            return topology.port(id).gids.iter().flatten().map(|entry| entry.gid.0).collect();
        }
        let info = self.get_attribute(topology, end, attribute::NODE_INFO, 0).unwrap_or([0; 64]);
        let prefix = u128::from(port_info::GID_PREFIX.get(&self.record(end).info));
        vec![(prefix << 64 | u128::from(node_info::PORT_GUID.get(&info))).to_be_bytes()]
    }

    /// Lists at most `most` paths, or else as many as the query asks, for each pair of ports that it allows.
    pub(super) fn find_paths(
        &self,
        topology: &Topology,
        query: Query,
        most: Option<u64>,
        table: &mut Table,
    ) -> Result<(), Refusal> {
        let sources = self.terminals(topology, query, path::SGID, path::SLID);
        let destinations = self.terminals(topology, query, path::DGID, path::DLID);
        if sources.len() * destinations.len() > MOST_PAIRS {
            return Err(Refusal::NoResources);
        }
        let most = most.or(query.wants(path::PATHS)).filter(|most| *most != 0).map_or(usize::MAX, |most| most as usize);
        for (source, destination) in sources.iter().flat_map(|one| destinations.iter().map(move |other| (one, other))) {
            let pairs = source.lids.clone().cycle().zip(destination.lids.clone());
            let paths = pairs.filter_map(|lids| self.path(topology, query, [source, destination], lids.into()));
            paths.take(most).try_for_each(|path| table.push(&path))?;
        }
        Ok(())
    }

    fn path(
        &self,
        topology: &Topology,
        query: Query,
        ends: [&Terminal; 2],
        lids: [u16; 2],
    ) -> Option<[u8; path::SIZE]> {
        let [source, destination] = ends;
        let is_asked =
            |pkey: &&Pkey| query.wants(path::PKEY).is_none_or(|it| Pkey(it as u16).partition() == pkey.partition());
        let pkey =
            source.pkeys.iter().filter(is_asked).find(|own| destination.pkeys.iter().any(|it| own.admits(*it)))?;

        let mut megabits = self.record(source.end).rate.megabits();
        let note = |out, _| megabits = megabits.min(self.record(out).rate.megabits());
        self.walk(topology, source.end, Lid(lids[1]), Lane::Data, note).ok()?;
        self.walk(topology, destination.end, Lid(lids[0]), Lane::Data, |_, _| {}).ok()?;
        let mtu_of = |end| if let End::Host(id) = end { topology.port(id).active_mtu } else { Mtu::B4096 };
        let mtu = mtu_of(source.end).min(mtu_of(destination.end));

        let mut record = [0; path::SIZE];
        let echoed =
            [path::SERVICE_HIGH, path::SERVICE_LOW, path::FLOW_LABEL, path::TRAFFIC_CLASS, path::QOS_CLASS, path::SL];
        for field in echoed.into_iter().filter(|field| field.is_in(query.components)) {
            field.copy(query.template, &mut record);
        }
        path::SGID.fill(&mut record, &source.gid);
        path::DGID.fill(&mut record, &destination.gid);
        path::SLID.set(&mut record, lids[0]);
        path::DLID.set(&mut record, lids[1]);
        path::REVERSIBLE.set(&mut record, true);
        path::PKEY.set(&mut record, query.wants(path::PKEY).unwrap_or(pkey.0.into()));
        path::MTU.set(&mut record, select(query, path::MTU_SELECTOR, path::MTU, &mtu_codes(mtu))?);
        path::RATE.set(&mut record, select(query, path::RATE_SELECTOR, path::RATE, &rate_codes(megabits))?);
        path::LIFETIME.set(&mut record, if source.end == destination.end { 0 } else { LIFETIME });
        for selector in [path::MTU_SELECTOR, path::RATE_SELECTOR, path::LIFETIME_SELECTOR] {
            selector.set(&mut record, EXACTLY);
        }
        Some(record)
    }
}
