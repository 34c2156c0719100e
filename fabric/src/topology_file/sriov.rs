//! SR-IOV: which of a node's devices are virtual functions of which others, and where those sit on the bus.

use rustc_hash::FxHashSet;

use super::document::{Result, Table, Value, unknown};
use super::hardware::Hardware;
use crate::topology::{Device, Pci, PciAddress, Sriov};

/// The device keys that this module reads.
pub const KEYS: &[&str] = &["physfn", "virtfn", "sriov_totalvfs", "sriov_numvfs"];

/// A bus has 256 functions, and the physical one takes the first.
const MAX_VFS: u8 = 255;

/// The index in `earlier` of the physical function that a device's table names.
pub fn physical_function(table: Table, earlier: &[Device]) -> Result<Option<usize>> {
    table.read("physfn", |value| {
        let name = value.name(63)?;
        let Some(index) = earlier.iter().position(|device| device.name == name) else {
            if earlier.is_empty() {
                return value.refuse(format!("the physical function {name:?} must come before its virtual functions"));
            }
            let names: Vec<_> = earlier.iter().map(|device| device.name.as_str()).collect();
            return value.refuse(unknown("earlier device", &name, &names));
        };
        if matches!(earlier[index].pci.sriov, Sriov::Virtual { .. }) {
            return value.refuse(format!("{name} is itself a virtual function"));
        }
        Ok(index)
    })
}

/// Gives `hardware` the defaults of a virtual function of `card`, the node's device at index `physical`.
pub fn make_virtual(hardware: &mut Hardware, physical: usize, card: &Device) {
    let (device, sriov) = (card.pci.vf_device, Sriov::Virtual { physical });
    hardware.pci = Pci { address: PciAddress::default(), device, sriov, ..card.pci.clone() };
    let identity = &mut hardware.identity;
    identity.vendor_part_id = device.into();
    identity.fw_ver.clone_from(&card.identity.fw_ver);
    identity.board_id.clone_from(&card.identity.board_id);
    if card.identity.hca_type == format!("MT{}", card.pci.device) {
        identity.hca_type = format!("MT{device}");
    }
}

/// Gives each physical function its list of virtual ones, and those an address unless they state one. `tables` are
/// those of `devices`, and every other device has its address.
pub fn connect(devices: &mut [Device], tables: &[Table]) -> Result<()> {
    let mut taken: FxHashSet<_> = devices.iter().map(|device| device.pci.address).collect();
    for (index, table) in tables.iter().enumerate() {
        let is_virtual = matches!(devices[index].pci.sriov, Sriov::Virtual { .. });
        let misplaced = if is_virtual { &["sriov_totalvfs", "sriov_numvfs"][..] } else { &["virtfn"] };
        if let Some(key) = misplaced.iter().find(|key| table.get(key).is_some()) {
            let kind = if is_virtual { "a physical function, and this device has a" } else { "a device with a" };
            return table.refuse(key, format!("{key} is for {kind} physfn"));
        }
        let mut slots = numbered_functions(index, devices, tables)?;
        let at_least = |key, least: usize, what: &str| {
            table.read(key, |value: Value| match usize::from(value.within(0..=MAX_VFS)?) {
                count if count < least => value.refuse(format!("{key} is {count}, but {what} {least}")),
                count => Ok(count),
            })
        };
        let enabled = at_least("sriov_numvfs", slots.len(), "the virtual functions need")?.unwrap_or(slots.len());
        let total = at_least("sriov_totalvfs", enabled, "sriov_numvfs is")?.unwrap_or(enabled);
        if total == 0 {
            continue;
        }
        slots.resize(enabled, None);
        let own = devices[index].pci.address;
        let on_bus = (0..=u8::MAX).map(|number| PciAddress { slot: number / 8, function: number % 8, ..own });
        let mut free = on_bus.filter(|address| (address.slot, address.function) > (own.slot, own.function));
        let mut functions = Vec::new();
        for slot in slots {
            let stated = slot.map(|device| devices[device].pci.address).filter(|address| address.bus != 0);
            let Some(address) = stated.or_else(|| free.find(|address| taken.insert(*address))) else {
                return table
                    .refuse("sriov_numvfs", format!("bus {:02x} has no room for {enabled} functions", own.bus));
            };
            slot.into_iter().for_each(|device| devices[device].pci.address = address);
            functions.push(address);
        }
        devices[index].pci.sriov = Sriov::Physical { total_vfs: total as u16, functions };
    }
    Ok(())
}

/// The devices that are virtual functions of the one at `physical`, by the N of their `virtfnN`.
fn numbered_functions(physical: usize, devices: &[Device], tables: &[Table]) -> Result<Vec<Option<usize>>> {
    let mut slots = Vec::new();
    for (index, table) in tables.iter().enumerate() {
        if devices[index].pci.sriov != (Sriov::Virtual { physical }) {
            continue;
        }
        let number = table.read("virtfn", |value| value.within(0..=MAX_VFS - 1))?.map_or(slots.len(), usize::from);
        slots.resize(slots.len().max(number + 1), None);
        if let Some(other) = slots[number].replace(index) {
            let (other, physical) = (&devices[other].name, &devices[physical].name);
            return table.refuse("virtfn", format!("{other} already is virtfn{number} of {physical}"));
        }
    }
    Ok(slots)
}
