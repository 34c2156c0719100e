//! The words of a fault.

use super::Injected;
use super::{Effect, Error, Fault, Mishap, Plan, Rule, Trigger, values};
use crate::address::{Lid, Pkey};
use crate::topology::{End, Link, Topology};

/// One kind of fault, for help texts.
pub struct Synopsis {
    pub name: &'static str,
    pub arguments: &'static str,
    pub summary: &'static str,
}

const fn synopsis(name: &'static str, arguments: &'static str, summary: &'static str) -> Synopsis {
    Synopsis { name, arguments, summary }
}

/// Every kind of fault.
pub const SYNOPSES: &[Synopsis] = &[
    synopsis("link-down", "NODE/DEV/PORT|SWITCH/PORT", "Pull the cable"),
    synopsis("link-up", "NODE/DEV/PORT|SWITCH/PORT", "Make the port active"),
    synopsis("degrade", "NODE/DEV/PORT|SWITCH/PORT RATE|none", "Limit an InfiniBand link, as to 1x, SDR or 2xEDR"),
    synopsis("count", "NODE/DEV/PORT|SWITCH/PORT COUNTER N", "Raise a counter, such as symbol_error"),
    synopsis("switch-down", "SWITCH", "Turn the switch off"),
    synopsis("switch-up", "SWITCH", "Turn it on, with empty tables"),
    synopsis("remove", "NODE/DEV", "Unplug the device"),
    synopsis("add", "NODE/DEV", "Plug it back in"),
    synopsis("partition", "NODE[,NODE...] NODE[,NODE...]", "Drop the RDMA packets between two sets of nodes"),
    synopsis("heal", "", "End every partition"),
    synopsis("crash", "NODE", "Silence the node's devices and kill its processes"),
    synopsis("boot", "NODE", "Bring a crashed node back"),
    synopsis("lid", "NODE/DEV/PORT LID", "Change the port's LID"),
    synopsis("gid", "NODE/DEV/PORT INDEX GID|none", "Change a slot of the GID table"),
    synopsis("pkey", "NODE/DEV/PORT INDEX PKEY", "Change a slot of the pkey table"),
    synopsis("addr-add", "NODE/NETDEV ADDRESS/PREFIX", "Give a port's netdev an address, and so its GIDs"),
    synopsis("addr-del", "NODE/NETDEV ADDRESS", "Take one away"),
    synopsis("route-add", "NODE/NETDEV SUBNET|default [via ADDRESS] [metric N] [hoplimit N]", "Add a route"),
    synopsis("route-del", "NODE/NETDEV SUBNET|default", "Remove one"),
    synopsis("netdev-down", "NODE/NETDEV", "Set the netdev down"),
    synopsis("netdev-up", "NODE/NETDEV", "Set it up"),
    synopsis("mtu", "NODE/NETDEV MTU", "Change its MTU"),
    synopsis("mac", "NODE/NETDEV MAC", "Change its MAC address"),
    synopsis("vlan-add", "NODE/NETDEV ID", "Add a VLAN on it"),
    synopsis("vlan-del", "NODE/NETDEV ID", "Remove one"),
    synopsis("fail-verb", "WHERE VERB ERRNO", "Fail calls of a verb, or of rdma_cm"),
    synopsis("fail-request", "WHERE STATUS", "Complete send requests with an error"),
    synopsis("loss", "WHERE", "Lose datagrams"),
    synopsis("reorder", "WHERE", "Let the next datagram overtake"),
    synopsis("packet-loss", "WHERE", "Lose packets of reliable connections"),
    synopsis("packet-corruption", "WHERE", "Have them arrive with a bad checksum"),
    synopsis("packet-duplication", "WHERE", "Have them arrive twice"),
    synopsis("delay", "WHERE TIME", "Execute send requests, and read their buffers, that much later"),
    synopsis("cm-reject", "NODE|all", "Have the node's rdma_cm connection requests rejected"),
    synopsis("cm-timeout", "NODE|all", "Leave them unanswered"),
    synopsis("cm-disconnect", "NODE|all", "End its connections as soon as they are made"),
    synopsis("clear", "", "Disarm fail-verb to cm-disconnect, and cancel faults yet to start"),
];

const OPTIONS: [&str; 5] = ["--after", "--for", "--nth", "--rate", "--at"];

/// The words of a line.
pub fn split(line: &str) -> Vec<String> {
    line.split_whitespace().map(Into::into).collect()
}

/// Parts the values of [`OPTIONS`] from the other words.
fn take_options(words: &[String]) -> Result<(Vec<&str>, [Option<&str>; 5]), Error> {
    let (mut plain, mut options, mut words) = (Vec::new(), [None; 5], words.iter().map(String::as_str));
    while let Some(word) = words.next() {
        if !word.starts_with("--") {
            plain.push(word);
            continue;
        }
        let (name, value) =
            word.split_once('=').map_or_else(|| (word, words.next()), |(name, value)| (name, Some(value)));
        let index = OPTIONS
            .iter()
            .position(|option| *option == name)
            .ok_or_else(|| values::unknown("option", name, OPTIONS))?;
        if options[index].replace(value.ok_or_else(|| Error(format!("{name} needs a value")))?).is_some() {
            return Err(Error(format!("{name} is given twice")));
        }
    }
    Ok((plain, options))
}

/// Reads a fault, and checks it against a topology.
pub fn parse(words: &[String], topology: &Topology) -> Result<Plan, Error> {
    let (plain, [after, lasting, nth, rate, step]) = take_options(words)?;
    let (name, arguments) = plain.split_first().map_or(("", &[][..]), |(name, arguments)| (*name, arguments));
    let kind = SYNOPSES.iter().find(|kind| kind.name.eq_ignore_ascii_case(name));
    let kind = kind.ok_or_else(|| values::unknown("fault", name, SYNOPSES.iter().map(|kind| kind.name)))?;
    let words = || kind.arguments.split_whitespace();
    if !(words().take_while(|word| !word.starts_with('[')).count()..=words().count()).contains(&arguments.len()) {
        return Err(Error(format!("usage: {} {}", kind.name, kind.arguments).trim_end().into()));
    }
    let trigger = match (nth, rate) {
        (Some(_), Some(_)) => return Err(Error("--nth and --rate exclude each other".into())),
        (Some(nth), None) => Trigger::Nth(values::number("--nth", nth, 1..=u32::MAX.into())?),
        (None, Some(rate)) => Trigger::Chance(values::rate(rate)?),
        (None, None) => Trigger::Always,
    };
    let effect = effect(kind.name, arguments, step)?;
    if step.is_some() && !matches!(effect, Some(Effect::Connection(..))) {
        return Err(Error(format!("{} takes no --at; that is for the cm- faults", kind.name)));
    }
    let fault = match effect {
        Some(Effect::Connection(..) | Effect::FailCmCall(..)) if arguments[0].contains('/') => {
            let what = arguments.get(1).map_or(kind.name.into(), |call| format!("{} {call}", kind.name));
            return Err(Error(format!("{what} strikes a node or all, not a device")));
        }
        Some(effect) => Fault::Rule(Rule { scope: values::scope(arguments[0], topology)?, effect, trigger }),
        None if trigger != Trigger::Always => {
            return Err(Error(format!("{} takes neither --nth nor --rate", kind.name)));
        }
        None => change(kind.name, arguments, topology)?,
    };
    if lasting.is_some()
        && matches!(fault, Fault::Heal | Fault::Boot(_) | Fault::Count(..) | Fault::CountInHardware(..) | Fault::Clear)
    {
        return Err(Error(format!("{} can't be undone, so it takes no --for", kind.name)));
    }
    Ok(Plan {
        fault,
        after: after.map(values::duration).transpose()?,
        lasting: lasting.map(values::duration).transpose()?,
    })
}

fn effect(name: &str, arguments: &[&str], step: Option<&str>) -> Result<Option<Effect>, Error> {
    if let Some(&fault) = Injected::ALL.iter().find(|fault| fault.name() == name) {
        return Ok(Some(Effect::Connection(fault, values::step(fault, step)?)));
    }
    if let Some(&mishap) = Mishap::ALL.iter().find(|mishap| mishap.name() == name) {
        return Ok(Some(Effect::Packet(mishap)));
    }
    Ok(Some(match name {
        "fail-verb" => match values::cm_call(arguments[1]) {
            Some(call) => Effect::FailCmCall(call, values::errno(arguments[2])?),
            None => Effect::FailVerb(values::verb(arguments[1])?, values::errno(arguments[2])?),
        },
        "fail-request" => Effect::FailRequest(values::status(arguments[1])?),
        "loss" => Effect::Loss,
        "reorder" => Effect::Reorder,
        "delay" => Effect::Delay(values::duration(arguments[1])?),
        _ => return Ok(None),
    }))
}

fn change(name: &str, arguments: &[&str], topology: &Topology) -> Result<Fault, Error> {
    if let Some(fault) = super::netdev::parse(name, arguments, topology)? {
        return Ok(fault);
    }
    let port = || values::port(arguments[0], topology);
    let end = || values::end(arguments[0], topology);
    let slot = |table: &str, length: u32| match length {
        0 => Err(Error(format!("{} has no {table} table", arguments[0]))),
        _ => Ok(values::number("INDEX", arguments[1], 0..=u64::from(length) - 1)? as usize),
    };
    Ok(match name {
        "link-down" | "link-up" => Fault::Link(end()?, name == "link-up"),
        "switch-down" | "switch-up" => Fault::Switch(values::switch(arguments[0], topology)?, name == "switch-up"),
        "degrade" if matches!(end()?, End::Host(id) if !topology.device(id.device).is_managed(topology.port(id))) => {
            return Err(Error(format!("{} is no InfiniBand port, so its link can't be degraded", arguments[0])));
        }
        "degrade" => Fault::Degrade(end()?, values::abilities(arguments[1])?),
        "count" => values::raise(end()?, arguments[1], values::number("N", arguments[2], 1..=u64::MAX)?, topology)?,
        "remove" | "add" => Fault::Device(values::device(arguments[0], topology)?, name == "add"),
        "crash" => Fault::Crash(values::node(arguments[0], topology)?),
        "boot" => Fault::Boot(values::node(arguments[0], topology)?),
        "partition" => {
            let sides = [values::nodes(arguments[0], topology)?, values::nodes(arguments[1], topology)?];
            if let Some(both) = sides[0].iter().find(|node| sides[1].contains(node)) {
                return Err(Error(format!("{} is on both sides of the partition", topology.node(*both).name)));
            }
            Fault::Partition(sides)
        }
        "lid" if topology.port(port()?).link != Link::Infiniband => {
            return Err(Error(format!("{} is no InfiniBand port, so it has no LID", arguments[0])));
        }
        "lid" => {
            let (lid, lmc) = (values::number("LID", arguments[1], 1..=0xbfff)?, topology.port(port()?).lmc);
            if !lid.is_multiple_of(1 << lmc) {
                return Err(Error(format!("the port's LMC is {lmc}, so its LID must be a multiple of {}", 1 << lmc)));
            }
            Fault::Lid(port()?, Lid(lid as u16))
        }
        "gid" => Fault::Gid(port()?, slot("GID", topology.port(port()?).gid_table_len)?, values::gid(arguments[2])?),
        "pkey" => {
            let index = slot("pkey", topology.port(port()?).pkey_table_len.into())?;
            Fault::Pkey(port()?, index, Pkey(values::number("PKEY", arguments[2], 0..=0xffff)? as u16))
        }
        "heal" => Fault::Heal,
        _ => Fault::Clear,
    })
}
