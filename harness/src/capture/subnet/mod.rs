//! Turns the output of `ibnetdiscover`, or an ibsim file, into a topology of the whole subnet.

mod cables;
mod listing;
mod names;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::Ipv4Addr;

use cables::Cabling;
use fabric::address::Guid;
use fabric::topology::Rate;
use fabric::topology_file::{self, Error};
use listing::{Kind, Listing, Record, Refusal};
use names::Host;

use super::Capture;
use super::draft::string;

/// Reserved for carriers, so it is unlikely to hide a network that the machine is on.
const IPOIB_SUBNET: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);

/// A topology file in the making.
struct Writer<'a> {
    records: &'a [Record],
    cabling: &'a Cabling,
    anonymise: bool,
    /// With the line of the listing that each comes from.
    lines: Vec<(String, usize)>,
    origin: usize,
    addresses: u32,
    notes: BTreeSet<String>,
}

/// Describes the subnet that `text` lists. `origin` names it in errors. `anonymise` leaves out names and GUIDs.
///
/// # Errors
/// If the text is cut short or contradicts itself, with the line.
pub fn capture_subnet(text: &str, origin: &str, anonymise: bool) -> Result<Capture, Error> {
    describe(text, anonymise).map_err(|Refusal(line, cause)| Error::Invalid { origin: origin.to_owned(), line, cause })
}

fn describe(text: &str, anonymise: bool) -> Result<Capture, Refusal> {
    let Listing { records, skipped } = Listing::read(text)?;
    let cabling = Cabling::of(&records)?;
    let mut hosts = names::hosts(&records);
    if hosts.is_empty() {
        let cause =
            "no line starts with Ca or Hca, so there is no host; give the output of ibnetdiscover without -p or -l";
        return Err(Refusal(1, cause.to_owned()));
    }
    let mut switches = names::switches(&records, &hosts);
    let (lines, notes) = Default::default();
    let mut writer = Writer { records: &records, cabling: &cabling, anonymise, lines, origin: 1, addresses: 0, notes };
    if anonymise {
        hosts.iter_mut().zip(1..).for_each(|(host, number)| host.name = format!("node{number}"));
        switches.iter_mut().zip(1..).for_each(|((name, _), number)| *name = format!("switch{number}"));
    } else if let count @ 1.. = hosts.iter().filter(|host| !host.is_named).count() {
        writer.note(format!("named host-GUID, since their descriptions name no host of their own: {count} devices"));
    }
    if let Some(first) = skipped.first() {
        writer.note(format!(
            "skipped {} lines that describe no node or cable, the first being line {first}",
            skipped.len()
        ));
    }
    writer.note(format!("made up IPoIB addresses in {IPOIB_SUBNET}/16, for rdma_cm"));
    writer.note("defaulted: partitions, MTUs, routes, firmware, and the subnet manager's place".to_owned());

    hosts.iter().for_each(|host| writer.host(host));
    switches.iter().for_each(|(name, index)| writer.switch(name, *index));
    writer.cables(&hosts, &switches);
    writer.finish()
}

impl Writer<'_> {
    fn note(&mut self, text: String) {
        self.notes.insert(text);
    }

    fn table(&mut self, name: &str, origin: usize) {
        self.origin = origin;
        self.lines.extend([(String::new(), origin), (format!("[[{name}]]"), origin)]);
    }

    fn key(&mut self, name: &str, value: Option<impl Display>) {
        self.lines.extend(value.map(|value| (format!("{name} = {value}"), self.origin)));
    }

    fn guid(&mut self, name: &str, guid: Option<u64>) {
        self.key(name, guid.filter(|_| !self.anonymise).map(|guid| string(Guid(guid))));
    }

    /// An id of zero is ibsim's default.
    fn id(&mut self, name: &str, id: u64, default: u32) {
        self.key(name, (id != 0 && id != u64::from(default)).then(|| format!("{id:#x}")));
    }

    fn identity(&mut self, record: &Record, guid_key: &str, usual_description: &str) {
        self.guid(guid_key, record.guid);
        self.guid("sys_image_guid", record.sys_image_guid.filter(|guid| Some(*guid) != record.guid));
        // A description has 64 bytes, but a node name map can put a longer name in its place.
        let fitting = record.description.char_indices().take_while(|(at, c)| at + c.len_utf8() <= 64);
        let description: String = fitting.map(|(_, c)| if c.is_control() { ' ' } else { c }).collect();
        self.key("node_desc", (!self.anonymise && description != usual_description).then(|| string(description)));
    }

    fn host(&mut self, host: &Host) {
        self.table("node", self.records[host.devices[0].1].line);
        self.key("name", Some(string(&host.name)));
        for (name, index) in &host.devices {
            let record = &self.records[*index];
            let model = &names::model(record).identity;
            self.table("node.device", record.line);
            self.key("name", Some(string(name)));
            self.key("model", Some(string(&model.model)));
            self.key("node_type", (record.kind == Kind::Router).then(|| string("router")));
            self.id("vendor_id", record.vendor_id, model.vendor_id);
            self.id("vendor_part_id", record.device_id, model.vendor_part_id);
            self.identity(record, "node_guid", &format!("{} {name}", host.name));
            if model.model == topology_file::MODELS[0].name && record.device_id > model.vendor_part_id.into() {
                self.note(format!("no model has device id {:#x}, so those devices are generic", record.device_id));
            }
            (1..=record.ports).for_each(|number| self.port(*index, number));
        }
    }

    fn port(&mut self, index: usize, number: u8) {
        let cabled = self.cabling.ports.get(&(index, number));
        self.table("node.device.port", cabled.map_or(self.records[index].line, |(line, _)| *line));
        self.key("link", Some(string("infiniband")));
        let Some((_, facts)) = cabled else { return self.key("state", Some(string("down"))) };
        self.guid("guid", facts.guid);
        self.key("lid", facts.lid);
        self.key("lmc", facts.lmc);
        self.addresses += 1;
        let address = Ipv4Addr::from_bits(IPOIB_SUBNET.to_bits() + self.addresses);
        self.key("addresses", Some(string(format!("{address}/16"))));
    }

    fn switch(&mut self, name: &str, index: usize) {
        let record = &self.records[index];
        self.table("switch", record.line);
        self.key("name", Some(string(name)));
        self.key("ports", Some(record.ports));
        self.id("vendor_id", record.vendor_id, 0);
        self.id("device_id", record.device_id, 0);
        self.identity(record, "guid", name);
        self.key("lid", record.lid);
    }

    /// In the order of the hosts and then the switches, whatever order the listing had.
    fn cables(&mut self, hosts: &[Host], switches: &[(String, usize)]) {
        let mut names = vec![(0, String::new()); self.records.len()];
        let devices = hosts
            .iter()
            .flat_map(|host| host.devices.iter().map(|(device, index)| (format!("{}/{device}", host.name), *index)));
        for (rank, (name, index)) in devices.chain(switches.iter().cloned()).enumerate() {
            names[index] = (rank, name);
        }
        let mut cables: Vec<_> = (self.cabling.cables.iter())
            .map(|cable| {
                let [a, b] = cable.ends.map(|(index, number)| (&names[index], number));
                ([a.min(b), a.max(b)], cable)
            })
            .collect();
        cables.sort_by_key(|(ends, _)| *ends);
        for (ends, cable) in cables {
            self.table("cable", cable.line);
            for (key, ((_, name), number)) in ["from", "to"].into_iter().zip(ends) {
                self.key(key, Some(string(format!("{name}/{number}"))));
            }
            match cable.rate.as_deref().map(|text| Rate::parse(text).ok_or(text)) {
                Some(Ok(rate)) => self.key("rate", Some(string(rate.short_name()))),
                Some(Err(text)) => self.note(format!("left out the rate {text:?}, which is not among SDR to NDR")),
                None => self.note("defaulted: the rate of the cables that state none".to_owned()),
            }
        }
    }

    /// The parser is the judge of duplicates and limits. Its objections go to the listing's line.
    fn finish(self) -> Result<Capture, Refusal> {
        let body: String = self.lines.iter().flat_map(|(line, _)| [line, "\n"]).collect();
        if let Err(error) = topology_file::parse(&body, "") {
            let Error::Invalid { line, cause, .. } = error else { return Err(Refusal(1, error.to_string())) };
            return Err(Refusal(self.lines.get(line - 1).map_or(1, |(_, origin)| *origin), cause));
        }
        let comments: String = self.notes.iter().flat_map(|note| ["# ", note, "\n"]).collect();
        let topology = format!(
            "# A captured subnet. Replay it with: fakeverbs run -f FILE -- COMMAND\n{comments}version = 1\n{body}"
        );
        Ok(Capture { topology, notes: self.notes.into_iter().collect() })
    }
}
