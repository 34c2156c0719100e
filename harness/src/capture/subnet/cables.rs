//! Pairs up the two lines that list each cable, and checks that they agree.

use fabric::topology::Rate;
use rustc_hash::FxHashMap;

use super::listing::{Facts, Kind, Link, Record, Refusal, guid_in};

/// A record's index and a port's number.
pub type End = (usize, u8);

pub struct Cable {
    pub line: usize,
    pub ends: [End; 2],
    pub rate: Option<String>,
}

/// The cables, and what their lines say about each port.
#[derive(Default)]
pub struct Cabling {
    pub cables: Vec<Cable>,
    pub ports: FxHashMap<End, (usize, Facts)>,
}

/// The one value that two lines give, of which either may be silent.
fn agreed<T: PartialEq + std::fmt::Display>(what: &str, own: Option<T>, other: Option<T>) -> Result<Option<T>, String> {
    match (own, other) {
        (Some(own), Some(other)) if own != other => Err(format!("{what} is {own} here, and {other}")),
        (own, other) => Ok(own.or(other)),
    }
}

fn merged(own: Facts, other: Facts) -> Result<Facts, String> {
    if let Some((own, other)) = own.guid.zip(other.guid).filter(|(own, other)| own != other) {
        return Err(format!("a port's GUID is {own:#x} here, and {other:#x}"));
    }
    Ok(Facts { guid: own.guid.or(other.guid), lid: agreed("a LID", own.lid, other.lid)?, lmc: own.lmc.or(other.lmc) })
}

/// The best rate that ibsim's masks enable on both ends, if they state any.
fn enabled_rate(ends: [&Link; 2]) -> Option<String> {
    let [widths, speeds, extended] =
        [0, 1, 2].map(|mask| ends.iter().filter_map(|end| end.enabled[mask]).reduce(|a, b| a & b));
    widths.or(speeds).or(extended)?;
    let speeds = speeds.unwrap_or(1) & 7 | (extended.unwrap_or(0) & 15) << 4;
    let speed = 1 << speeds.max(1).ilog2();
    let rates = (0..5).map(|bit| Rate { width: 1 << bit, speed });
    let best = rates.filter(|rate| widths.unwrap_or(2) & u64::from(rate.width) != 0).max_by_key(|rate| rate.lanes());
    best.map(Rate::short_name)
}

impl Cabling {
    pub fn of(records: &[Record]) -> Result<Self, Refusal> {
        let mut indexes = FxHashMap::default();
        for (index, record) in records.iter().enumerate() {
            if let Some(first) = indexes.insert(record.id.as_str(), index) {
                return Err(Refusal(record.line, format!("{:?} is on line {} too", record.id, records[first].line)));
            }
        }
        let mut cabling = Self::default();
        for (index, record) in records.iter().enumerate() {
            for (&number, link) in &record.links {
                let missing = || format!("{:?} has no record of its own; is the file cut short?", link.peer);
                let peer = indexes.get(link.peer.as_str()).ok_or_else(missing);
                peer.and_then(|peer| cabling.add(records, [(index, number), (*peer, link.peer_port)], link))
                    .map_err(|cause| Refusal(link.line, cause))?;
            }
        }
        Ok(cabling)
    }

    fn add(&mut self, records: &[Record], ends: [End; 2], link: &Link) -> Result<(), String> {
        let [(own, number), (peer, peer_port)] = ends.map(|(index, number)| (&records[index], number));
        let far_port = format!("port {peer_port} of {:?}", peer.id);
        if !(1..=peer.ports).contains(&peer_port) {
            return Err(format!("this leads to {far_port}, which has {} ports", peer.ports));
        }
        let silent = Link { near: Facts::default(), far: Facts::default(), ..link.clone() };
        let back = match peer.links.get(&peer_port) {
            _ if ends[0] == ends[1] => return Err("this cable leads back to its own port".to_owned()),
            Some(back) if (&back.peer, back.peer_port) == (&own.id, number) => back,
            Some(back) => return Err(format!("this leads to {far_port}, but line {} leads elsewhere", back.line)),
            // ibsim lets one end speak for both. ibnetdiscover always lists both.
            None if guid_in(&peer.id).is_none() => &silent,
            None => {
                return Err(format!("{far_port}, on line {}, does not lead back; is the file cut short?", peer.line));
            }
        };
        if self.ports.contains_key(&ends[0]) && back.line != link.line {
            return Ok(());
        }
        let elsewhere = |cause| format!("{cause} on line {}", back.line);
        for (end, record, line, here, there) in
            [(ends[0], own, link.line, link.near, back.far), (ends[1], peer, back.line, link.far, back.near)]
        {
            let facts = merged(here, there).map_err(elsewhere)?;
            if record.kind == Kind::Switch {
                agreed("the switch's LID", facts.lid, record.lid)
                    .map_err(|cause| format!("{cause} on line {}", record.line))?;
            }
            if let Some((first, _)) = self.ports.insert(end, (line, facts)) {
                return Err(format!("line {first} leads to {far_port} too"));
            }
        }
        let rate = agreed("the rate", link.rate.clone(), back.rate.clone()).map_err(elsewhere)?;
        self.cables.push(Cable { line: link.line, ends, rate: rate.or_else(|| enabled_rate([link, back])) });
        Ok(())
    }
}
