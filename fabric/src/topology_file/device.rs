//! One `[[node.device]]`.

use super::document::{Result, Table, Value};
use super::hardware::{CARD_KEYS, Hardware};
use super::port::{self, Interfaces, Position};
use super::{catalog, limits, spelling, sriov};
use crate::address::Guid;
use crate::topology::{Cdev, Device, Link, NodeType};

/// Port numbers have eight bits, and 0 and 255 are reserved.
pub const MAX_DEVICE_PORTS: usize = 254;

const KEYS: &[&str] = &["name", "model", "cdev", "node_guid", "sys_image_guid", "node_desc", "port"];

/// The tables of a device's ports. A device that lists none has one, with every default.
pub fn port_tables(device: Table) -> Result<Vec<Table>> {
    let ports = device.tables("port", MAX_DEVICE_PORTS)?;
    Ok(if ports.is_empty() { vec![device.emptied()] } else { ports })
}

/// Builds the device that comes after `earlier` on its node. Its PCI address stays zero unless the table gives one.
pub fn build(table: Table, node: (usize, &str), earlier: &[Device], interfaces: &mut Interfaces) -> Result<Device> {
    table.allow("device key", &[KEYS, CARD_KEYS, sriov::KEYS])?;
    let model = table.read("model", |value| {
        catalog::model(&value.spelled("a model's name", |text| Some(text.to_owned()))?).or_else(|e| value.refuse(e))
    })?;
    let physical = sriov::physical_function(table, earlier)?;
    let card = physical.map(|index| &earlier[index]);
    let model = model.or_else(|| catalog::model(&card?.identity.model).ok());
    let mut hardware = Hardware::of(model.unwrap_or(&catalog::MODELS[0])).clone();
    if let Some(physical) = physical {
        sriov::make_virtual(&mut hardware, physical, &earlier[physical]);
    }

    let port_tables = port_tables(table)?;
    let links = port_tables.iter().map(|port| port::link(*port, &hardware)).collect::<Result<Vec<_>>>()?;
    let is_iwarp = links[0] == Link::Iwarp;
    if let Some(odd) = links.iter().position(|link| (*link == Link::Iwarp) != is_iwarp) {
        return port_tables[odd].refuse("link", "either all ports of a device are iWARP, or none");
    }
    if is_iwarp {
        limits::restrict_to_iwarp(&mut hardware.limits);
    }
    hardware.apply(table)?;

    let position = |port| Position { node: node.0, device: earlier.len(), port };
    let ports = (port_tables.into_iter().zip(links).zip(1..=u8::MAX))
        .map(|((table, link), number)| port::build(table, link, &hardware, position(number), interfaces))
        .collect::<Result<_>>()?;

    let prefix = &hardware.name_prefix;
    let default_name = || format!("{prefix}{}", earlier.iter().filter(|other| other.name.starts_with(prefix)).count());
    let name = table.read("name", |value| value.name(63))?.unwrap_or_else(default_name);
    let mut node_desc = format!("{} {name}", node.1);
    node_desc.truncate(64);
    table.set("node_desc", &mut node_desc, |value| value.verbatim(64))?;
    let node_guid = table.read("node_guid", guid)?.unwrap_or(position(0).guid());
    let cdevs = [("present", Cdev::Present), ("missing", Cdev::Missing), ("denied", Cdev::Denied)];
    Ok(Device {
        name,
        present: true,
        has_provider: hardware.has_provider,
        cdev: table.read("cdev", |value| value.choice(&cdevs))?.unwrap_or(Cdev::Present),
        node_type: hardware.node_type.unwrap_or(if is_iwarp { NodeType::Rnic } else { NodeType::Ca }),
        node_guid,
        sys_image_guid: table
            .read("sys_image_guid", guid)?
            .unwrap_or(card.map_or(node_guid, |card| card.sys_image_guid)),
        node_desc,
        identity: hardware.identity,
        pci: hardware.pci,
        limits: hardware.limits,
        ports,
    })
}

/// A GUID, as a TOML integer or in one of its usual spellings.
pub fn guid(value: Value) -> Result<Guid> {
    if value.is_integer() {
        return value.within(0..=u64::MAX).map(Guid);
    }
    value.spelled("a GUID such as \"0002:c903:00f9:bfa0\" or \"0x0002c90300f9bfa0\"", spelling::guid)
}
