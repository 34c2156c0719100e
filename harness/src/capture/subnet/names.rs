//! Names hosts, devices and switches after their node descriptions, and groups devices into hosts.

use std::net::IpAddr;

use fabric::spelling::is_name;
use fabric::topology::Link;
use fabric::topology_file::{Hardware, MODELS};
use rustc_hash::{FxHashMap, FxHashSet};

use super::listing::{Kind, Record};

pub struct Host {
    pub name: String,
    /// Whether a description gave the name.
    pub is_named: bool,
    /// Each device's name and the index of its record.
    pub devices: Vec<(String, usize)>,
}

/// Sorts `node2` before `node10`.
fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec())).collect()
}

/// The InfiniBand model with a record's device id, or else the generic one.
pub fn model(record: &Record) -> &'static Hardware {
    let is_exact = |model: &&Hardware| {
        let mut ids = model.pci_variants.iter().chain([&model.pci.device]);
        model.links.contains(&Link::Infiniband) && ids.any(|id| u64::from(*id) == record.device_id)
    };
    MODELS.iter().map(Hardware::of).find(is_exact).unwrap_or(Hardware::of(&MODELS[0]))
}

/// The host and the device in a description such as `node7 mlx5_0` or `node7 HCA-1`. Until a host sets its own, a
/// card has one such as `MT4123 ConnectX6 Mellanox Technologies`.
fn host_and_device(record: &Record) -> Option<(&str, Option<String>)> {
    let mut words = record.description.split_whitespace();
    let is_host =
        |name: &&str| is_name(name, 64) && !name.eq_ignore_ascii_case("localhost") && name.parse::<IpAddr>().is_err();
    let host = words.next().filter(is_host)?;
    let Some(device) = words.next() else { return Some((host, None)) };
    if let Some(number) = device.strip_prefix("HCA-").and_then(|number| number.parse::<u8>().ok()) {
        return Some((host, Some(format!("{}{}", model(record).name_prefix, number.saturating_sub(1)))));
    }
    let is_device = is_name(device, 63)
        && device.starts_with(|c: char| c.is_ascii_lowercase())
        && device.contains(|c: char| c.is_ascii_digit());
    is_device.then(|| (host, Some(device.to_owned())))
}

fn serial(record: &Record, index: usize) -> String {
    record.guid.map_or_else(|| (index + 1).to_string(), |guid| format!("{guid:016x}"))
}

/// The hosts, by name, with the nameless ones last. A device whose host already has one of its name gets its own.
pub fn hosts(records: &[Record]) -> Vec<Host> {
    let mut order: Vec<usize> = (0..records.len()).filter(|index| records[*index].kind != Kind::Switch).collect();
    order.sort_by_key(|index| records[*index].guid);
    let mut hosts: FxHashMap<String, Host> = FxHashMap::default();
    for index in order {
        let record = &records[index];
        let has = |host: &str, device: &String| {
            let host = hosts.get(&host.to_ascii_lowercase());
            host.is_some_and(|host| host.devices.iter().any(|(name, _)| name == device))
        };
        let named = host_and_device(record).filter(|(host, device)| !device.as_ref().is_some_and(|it| has(host, it)));
        let is_named = named.is_some();
        let (name, device) = named
            .map_or_else(|| (format!("host-{}", serial(record, index)), None), |(host, device)| (host.into(), device));
        let mut usual = (0..=u32::MAX).map(|number| format!("{}{number}", model(record).name_prefix));
        let device = device.or_else(|| usual.find(|device| !has(&name, device))).unwrap_or_default();
        let host = hosts.entry(name.to_ascii_lowercase()).or_insert(Host { name, is_named, devices: Vec::new() });
        host.devices.push((device, index));
    }
    let mut hosts: Vec<Host> = hosts.into_values().collect();
    hosts.iter_mut().for_each(|host| host.devices.sort_by_cached_key(|(name, _)| natural_order(name)));
    hosts.sort_by_cached_key(|host| (!host.is_named, natural_order(&host.name)));
    hosts
}

/// The name in a managed switch's description, `MF0;leaf1:MQM8700/U1`, or else the description's words.
fn switch_name(description: &str) -> String {
    let own = description.split_once(';').and_then(|(_, rest)| rest.split_once(':')).map_or(description, |it| it.0);
    let words = own.split(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c)).filter(|word| !word.is_empty());
    let name = words.collect::<Vec<_>>().join("-");
    if is_name(&name, 46) { name } else { "switch".to_owned() }
}

/// Each switch's name and the index of its record, by name. A name that is not unique gets the GUID added.
pub fn switches(records: &[Record], hosts: &[Host]) -> Vec<(String, usize)> {
    let switches = records.iter().enumerate().filter(|(_, record)| record.kind == Kind::Switch);
    let mut switches: Vec<_> = switches.map(|(index, record)| (switch_name(&record.description), index)).collect();
    let mut seen: FxHashSet<String> = hosts.iter().map(|host| host.name.clone()).collect();
    let shared: FxHashSet<String> =
        switches.iter().map(|it| it.0.clone()).filter(|it| !seen.insert(it.clone())).collect();
    for (name, index) in switches.iter_mut().filter(|(name, _)| shared.contains(name)) {
        *name = format!("{name}-{}", serial(&records[*index], *index));
    }
    switches.sort_by_cached_key(|(name, _)| natural_order(name));
    switches
}
