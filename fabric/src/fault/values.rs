//! The values in a fault's words. Each refusal lists the valid choices.

use std::net::IpAddr;
use std::time::Duration;

use nix::errno::Errno;

use super::{CmCall, Error, Fault, Injected, Scope, Step};
use crate::address::Gid;
use crate::subnet::Abilities;
use crate::topology::{Counter, DeviceId, End, NodeId, PortId, Rate, SwitchId, Topology};
use crate::verbs::{Verb, WcStatus};

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

pub fn unknown<T: AsRef<str>>(what: &str, word: &str, choices: impl IntoIterator<Item = T>) -> Error {
    let choices: Vec<String> = choices.into_iter().map(|choice| choice.as_ref().into()).collect();
    Error(format!("unknown {what} \"{word}\"; the choices are: {}", choices.join(", ")))
}

pub fn node(word: &str, topology: &Topology) -> Result<NodeId, Error> {
    topology.node_named(word).map_err(|error| Error(error.to_string()))
}

pub fn nodes(word: &str, topology: &Topology) -> Result<Vec<NodeId>, Error> {
    word.split(',').map(|name| node(name, topology)).collect()
}

/// `NODE/DEVICE`, or `NODE` if it has one device.
pub fn device(word: &str, topology: &Topology) -> Result<DeviceId, Error> {
    let (node_name, name) = word.split_once('/').map_or((word, None), |(node, name)| (node, Some(name)));
    let node = node(node_name, topology)?;
    let devices = &topology.node(node).devices;
    let index = match name {
        Some(name) => devices.iter().position(|device| device.name == name),
        None => (devices.len() == 1).then_some(0),
    };
    if devices.is_empty() {
        return Err(Error(format!("{node_name} has no RDMA device")));
    }
    let choices = devices.iter().map(|device| format!("{node_name}/{}", device.name));
    index.map(|index| DeviceId { node, index }).ok_or_else(|| unknown("device", word, choices))
}

/// `NODE/DEVICE/PORT`; the parts that leave no choice may be left out.
pub fn port(word: &str, topology: &Topology) -> Result<PortId, Error> {
    let split = word.rsplit_once('/').filter(|(device, _)| device.contains('/'));
    let device = device(split.map_or(word, |(device, _)| device), topology)?;
    let count = topology.device(device).ports.len() as u8;
    let number = split.map_or((count == 1).then_some(1), |(_, number)| number.parse().ok());
    let choices = (1..=count).map(|number| topology.port_name(PortId { device, number }));
    let port = number.filter(|number| (1..=count).contains(number)).map(|number| PortId { device, number });
    port.ok_or_else(|| unknown("port", word, choices))
}

pub fn switch(word: &str, topology: &Topology) -> Result<SwitchId, Error> {
    const LISTED: usize = 64;
    topology.find_switch(word).ok_or_else(|| match &topology.wiring.switches[..] {
        [] => Error("the topology has no switch".into()),
        all => unknown("switch", word, all.iter().take(LISTED).map(|switch| &switch.name)),
    })
}

/// `SWITCH/PORT`, or a host's port.
pub fn end(word: &str, topology: &Topology) -> Result<End, Error> {
    let (name, rest) = word.split_once('/').unwrap_or((word, ""));
    let Some(id) = topology.find_switch(name).filter(|_| topology.find_node(name).is_none()) else {
        return port(word, topology).map(End::Host);
    };
    Ok(End::Switch(id, number(&format!("the port of {name}"), rest, 1..=topology.switch(id).ports.into())? as u8))
}

/// A width, a speed or both, as `ibnetdiscover` writes them; or `none`.
pub fn abilities(word: &str) -> Result<Abilities, Error> {
    let rates = (0..5).flat_map(|width| (0..8).map(move |speed| Rate { width: 1 << width, speed: 1 << speed }));
    let mut spellings = rates.flat_map(|rate| {
        let (name, both) = (rate.short_name(), Abilities::up_to(rate));
        let (width, speed) = name.split_at(name.find('x').map_or(0, |place| place + 1));
        let (narrow, slow) = (Abilities { speeds: !0, ..both }, Abilities { speeds: both.speeds, ..Abilities::ALL });
        [(width.into(), narrow), (speed.into(), slow), (name.clone(), both), ("none".into(), Abilities::ALL)]
    });
    let found = spellings.find(|(name, _): &(String, _)| name.eq_ignore_ascii_case(word)).map(|(_, left)| left);
    found.ok_or_else(|| Error(format!("\"{word}\" is no width or speed; write one like 1x, SDR or 2xEDR, or none")))
}

/// The fault that raises a counter, which on a host may be one of its `hw_counters`.
pub fn raise(end: End, word: &str, amount: u64, topology: &Topology) -> Result<Fault, Error> {
    let mut faults: Vec<_> = Counter::ALL.iter().map(|it| (it.name(), Fault::Count(end, *it, amount))).collect();
    if let End::Host(port) = end {
        let names = topology.device(port.device).identity.hw_counters.table().iter().map(|(name, _)| *name);
        faults.extend(names.map(|name| (name, Fault::CountInHardware(port, name, amount))));
    }
    let found = faults.iter().find(|(name, _)| is_named(word, "", name)).map(|(_, fault)| fault.clone());
    found.ok_or_else(|| unknown("counter", word, faults.iter().map(|(name, _)| name)))
}

pub fn scope(word: &str, topology: &Topology) -> Result<Scope, Error> {
    match word {
        "all" if topology.find_node(word).is_none() => Ok(Scope::All),
        _ if word.contains('/') => device(word, topology).map(Scope::Device),
        _ => node(word, topology).map(Scope::Node).map_err(|Error(error)| Error(format!("{error}; or all"))),
    }
}

/// Decimal or `0x` hexadecimal.
pub fn number(what: &str, word: &str, range: std::ops::RangeInclusive<u64>) -> Result<u64, Error> {
    let hexadecimal = word.strip_prefix("0x").or(word.strip_prefix("0X"));
    let number = hexadecimal.map_or_else(|| word.parse(), |digits| u64::from_str_radix(digits, 16));
    let (least, most) = (range.start(), range.end());
    let refusal = || Error(format!("{what} is \"{word}\", and must be a number from {least} to {most}"));
    number.ok().filter(|number| range.contains(number)).ok_or_else(refusal)
}

/// A time with its unit, like `20ms`.
pub fn duration(word: &str) -> Result<Duration, Error> {
    let units = [("ms", 1e-3), ("us", 1e-6), ("µs", 1e-6), ("s", 1.0), ("min", 60.0), ("m", 60.0)];
    let seconds = units.iter().find_map(|(unit, size)| Some(word.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    let duration =
        seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| Error(format!("\"{word}\" is no duration; write one like 500us, 20ms, 1.5s or 2min")))
}

pub fn rate(word: &str) -> Result<f64, Error> {
    let rate = word
        .strip_suffix('%')
        .map_or_else(|| word.parse(), |percent| percent.parse().map(|percent: f64| percent / 100.0));
    let refusal = || Error(format!("\"{word}\" is no rate; write one from 0 to 1, or from 0% to 100%"));
    rate.ok().filter(|rate| (0.0..=1.0).contains(rate)).ok_or_else(refusal)
}

pub fn gid(word: &str) -> Result<Option<Gid>, Error> {
    if word.eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    let address: IpAddr =
        word.parse().map_err(|_| Error(format!("\"{word}\" is no GID; write an IPv6 or IPv4 address, or none")))?;
    Ok((!address.is_unspecified()).then(|| Gid::from_ip(address)))
}

/// In any letter case, with or without the prefix that C has.
fn is_named(word: &str, prefix: &str, name: &str) -> bool {
    let word = word.to_ascii_lowercase().replace('-', "_");
    word.strip_prefix(prefix).unwrap_or(&word).eq_ignore_ascii_case(name)
}

pub fn verb(word: &str) -> Result<Verb, Error> {
    let found = Verb::ALL.iter().copied().find(|verb| is_named(word, "ibv_", verb.name()));
    let choices = Verb::ALL.iter().map(|verb| verb.name()).chain(CmCall::ALL.iter().map(|call| call.name()));
    found.ok_or_else(|| unknown("verb", word, choices))
}

pub fn cm_call(word: &str) -> Option<CmCall> {
    CmCall::ALL.iter().copied().find(|call| is_named(word, "", call.name()))
}

/// The step that `--at` names, or the fault's usual one.
pub fn step(fault: Injected, word: Option<&str>) -> Result<Step, Error> {
    let Some(word) = word else { return Ok(fault.steps()[0]) };
    let found = fault.steps().iter().copied().find(|step| step.name().eq_ignore_ascii_case(word));
    found.ok_or_else(|| unknown(&format!("step of {fault}"), word, fault.steps().iter().map(|step| step.name())))
}

pub fn status(word: &str) -> Result<WcStatus, Error> {
    let errors = || WcStatus::ALL.iter().copied().filter(|status| *status != WcStatus::Success);
    let found = errors().find(|status| is_named(word, "ibv_wc_", status.name()) || word.parse() == Ok(*status as u8));
    found.ok_or_else(|| unknown("status", word, errors().map(WcStatus::name)))
}

pub fn errno(word: &str) -> Result<i32, Error> {
    let known = || (1..=133).filter(|errno| Errno::from_raw(*errno) != Errno::UnknownErrno);
    let name = |errno| format!("{:?}", Errno::from_raw(errno));
    let found = known().find(|errno| word.eq_ignore_ascii_case(&name(*errno)) || word.parse() == Ok(*errno));
    found.ok_or_else(|| unknown("errno", word, known().map(name)))
}
