//! Reads the text that `ibnetdiscover` prints and ibsim loads: a record for each node, with a line for each cable.

use std::collections::BTreeMap;

use fabric::spelling;

/// What is wrong, and on which line.
#[derive(Debug)]
pub struct Refusal(pub usize, pub String);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Adapter,
    Router,
}

/// A switch or a host's device.
pub struct Record {
    pub line: usize,
    pub kind: Kind,
    /// What other records call it.
    pub id: String,
    pub description: String,
    pub ports: u8,
    pub vendor_id: u64,
    pub device_id: u64,
    pub guid: Option<u64>,
    pub sys_image_guid: Option<u64>,
    /// A switch's.
    pub lid: Option<u64>,
    pub links: BTreeMap<u8, Link>,
}

/// What a line says about one of the two ports of its cable.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    pub guid: Option<u64>,
    pub lid: Option<u64>,
    pub lmc: Option<u64>,
}

/// A cable, as one of its ends lists it.
#[derive(Clone)]
pub struct Link {
    pub line: usize,
    pub peer: String,
    pub peer_port: u8,
    pub near: Facts,
    pub far: Facts,
    /// Such as `4xEDR`.
    pub rate: Option<String>,
    /// ibsim's masks of the enabled widths, speeds and extended speeds.
    pub enabled: [Option<u64>; 3],
}

/// The records, and the lines that belong to none.
#[derive(Default)]
pub struct Listing {
    pub records: Vec<Record>,
    pub skipped: Vec<usize>,
}

/// The `key=value` lines before a record. As in ibsim, all but the GUIDs last until they are set again.
#[derive(Default)]
struct Settings {
    vendor_id: u64,
    device_id: u64,
    guid: Option<u64>,
    sys_image_guid: Option<u64>,
    enabled: [Option<u64>; 3],
    /// Where they began, while no record has followed.
    open_since: Option<usize>,
}

/// The GUID in a name that `ibnetdiscover` gave, such as `H-0002c903000004ee`.
pub fn guid_in(id: &str) -> Option<u64> {
    let digits = ["S-", "H-", "R-"].iter().find_map(|kind| id.strip_prefix(kind))?;
    u64::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 16)
}

/// Takes what stands between `open` and `close` from the start of `text`.
fn enclosed<'a>(text: &mut &'a str, open: char, close: char) -> Option<&'a str> {
    let (inside, rest) = text.trim_start().strip_prefix(open)?.split_once(close)?;
    *text = rest;
    Some(inside)
}

/// The number after a word such as `lid`. Zero is what a port shows that has none.
fn number_after(word: &str, text: &str) -> Option<u64> {
    let number = text.split_whitespace().skip_while(|other| *other != word).nth(1)?;
    spelling::number(number).filter(|number| (1..0xc000).contains(number))
}

/// Parts a comment into what stands before, in and after its quotes. A description may hold quotes itself.
fn around_quotes(comment: &str) -> [&str; 3] {
    match comment.split_once('"') {
        Some((before, rest)) => {
            rest.rsplit_once('"').map_or([before, "", ""], |(inside, after)| [before, inside, after])
        }
        None => [comment, "", ""],
    }
}

/// `[PORT]`, then perhaps the number on the chassis and the port's GUID.
fn port(text: &mut &str) -> Option<(u8, Option<u64>)> {
    let number = enclosed(text, '[', ']')?.trim().parse().ok()?;
    if text.trim_start().starts_with("[ext") {
        enclosed(text, '[', ']')?;
    }
    if !text.trim_start().starts_with('(') {
        return Some((number, None));
    }
    let guid = u64::from_str_radix(enclosed(text, '(', ')')?.trim_start_matches("0x"), 16).ok()?;
    Some((number, Some(guid)))
}

fn link(mut text: &str, line: usize, mut enabled: [Option<u64>; 3]) -> Option<(u8, Link)> {
    let (number, guid) = port(&mut text)?;
    let peer = enclosed(&mut text, '"', '"')?.to_owned();
    let has_port = text.trim_start().starts_with('[') || guid_in(&peer).is_some();
    let (peer_port, peer_guid) = if has_port { port(&mut text)? } else { (1, None) };
    let (options, comment) = text.split_once('#').unwrap_or((text, ""));
    for option in options.split_whitespace() {
        let (key, value) = option.split_once('=')?;
        if let Some(place) = ["w", "s", "e"].iter().position(|known| *known == key) {
            enabled[place] = Some(spelling::number(value)?);
        }
    }
    let [before, _, after] = around_quotes(comment);
    let is_rate =
        |word: &&str| word.split_once(['x', 'X']).is_some_and(|(lanes, _)| lanes.parse::<u8>().is_ok_and(|n| n > 0));
    let link = Link {
        line,
        peer,
        peer_port,
        near: Facts { guid, lid: number_after("lid", before), lmc: number_after("lmc", before) },
        far: Facts { guid: peer_guid, lid: number_after("lid", after), lmc: None },
        rate: before.split_whitespace().chain(after.split_whitespace()).find(is_rate).map(str::to_owned),
        enabled,
    };
    Some((number, link))
}

/// The kind of record that a line starts, its number of ports, and the rest of the line.
fn header(text: &str) -> Option<(Kind, &str, &str)> {
    let (word, rest) = text.split_once(char::is_whitespace)?;
    let kind = match word.to_ascii_lowercase().as_str() {
        "switch" => Kind::Switch,
        "ca" | "hca" => Kind::Adapter,
        "rt" => Kind::Router,
        _ => return None,
    };
    let rest = rest.trim_start();
    let (ports, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    (!ports.is_empty()).then_some((kind, ports, rest))
}

impl Settings {
    /// Takes a line, if it is a setting.
    fn take(&mut self, text: &str, line: usize) -> Result<bool, String> {
        let Some((key, value)) = text.split_once('=') else { return Ok(false) };
        let digits = value.split(['(', '#']).next().unwrap_or_default().trim();
        let value = || spelling::number(digits).ok_or_else(|| format!("{} must be a number", key.trim()));
        match key.trim().to_ascii_lowercase().as_str() {
            "vendid" => self.vendor_id = value()?,
            "devid" => self.device_id = value()?,
            "sysimgguid" => self.sys_image_guid = Some(value()?),
            "switchguid" | "caguid" | "hcaguid" | "rtguid" => self.guid = Some(value()?),
            "width" => self.enabled[0] = Some(value()?),
            "speed" => self.enabled[1] = Some(value()?),
            "speedext" => self.enabled[2] = Some(value()?),
            _ => return Ok(false),
        }
        self.open_since.get_or_insert(line);
        Ok(true)
    }

    fn record(&mut self, (kind, ports, mut rest): (Kind, &str, &str), line: usize) -> Result<Record, String> {
        let ports = ports.parse().ok().filter(|ports| (1..=254).contains(ports)).ok_or("a node has 1 to 254 ports")?;
        let id = enclosed(&mut rest, '"', '"').ok_or("the line is cut short: the node's name in quotes is missing")?;
        let guid = self.guid.take();
        if let Some((named, stated)) = guid_in(id).zip(guid).filter(|(named, stated)| named != stated) {
            return Err(format!("this node is named for GUID {named:#x}, but the line before says {stated:#x}"));
        }
        let [_, description, after] = around_quotes(rest);
        self.open_since = None;
        Ok(Record {
            line,
            kind,
            id: id.to_owned(),
            description: if description.is_empty() && guid_in(id).is_none() { id } else { description }.to_owned(),
            ports,
            vendor_id: self.vendor_id,
            device_id: self.device_id,
            guid: guid.or(guid_in(id)),
            sys_image_guid: self.sys_image_guid.take(),
            lid: number_after("lid", after),
            links: BTreeMap::new(),
        })
    }
}

impl Listing {
    pub fn read(text: &str) -> Result<Self, Refusal> {
        let (mut listing, mut settings) = (Self::default(), Settings::default());
        // Mail and web pages quote lines and curl quotes.
        let text = text.replace(['\u{201c}', '\u{201d}'], "\"");
        for (text, line) in text.lines().zip(1..) {
            let text = text.trim_start_matches(|c: char| c.is_whitespace() || ['>', '\u{feff}'].contains(&c));
            listing.take(text.trim_end(), line, &mut settings).map_err(|cause| Refusal(line, cause))?;
        }
        match settings.open_since {
            Some(line) => Err(Refusal(line, "the file is cut short: no Switch or Ca line follows this".to_owned())),
            None => Ok(listing),
        }
    }

    fn take(&mut self, text: &str, line: usize, settings: &mut Settings) -> Result<(), String> {
        let is_decoration = ["#", "```", "~~~", "Chassis ", "Non-Chassis "].iter().any(|start| text.starts_with(start));
        if text.is_empty() || is_decoration || settings.take(text, line)? {
            return Ok(());
        }
        if ["include \"", "netprefix", "@["].iter().any(|start| text.starts_with(start)) {
            return Err("ibsim's includes, prefixes and aliases are not read; run ibnetdiscover under ibsim".to_owned());
        }
        if let Some(header) = header(text) {
            self.records.push(settings.record(header, line)?);
            return Ok(());
        }
        // A prompt or a log's time may start with a bracket too.
        let in_brackets = text.strip_prefix('[').map(|rest| rest.split(']').next().unwrap_or_default().trim());
        if !in_brackets.is_some_and(|inside| inside.bytes().all(|byte| byte.is_ascii_digit())) {
            self.skipped.push(line);
            return Ok(());
        }
        let record = self.records.last_mut().filter(|_| settings.open_since.is_none());
        let record = record.ok_or("this port has no Switch or Ca line above it; is the file's start cut off?")?;
        let (number, link) = link(text, line, settings.enabled)
            .ok_or("the line is cut short or garbled: a cable reads [PORT] \"PEER\"[PORT]")?;
        if !(1..=record.ports).contains(&number) {
            return Err(format!("{:?} has {} ports, so no port {number}", record.id, record.ports));
        }
        match record.links.insert(number, link) {
            Some(first) => Err(format!("port {number} of {:?} is listed on line {} too", record.id, first.line)),
            None => Ok(()),
        }
    }
}
