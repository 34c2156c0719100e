//! Says in the keys of a topology file what is known about a host.

use std::collections::HashSet;
use std::fmt::LowerHex;

use fabric::address::{Guid, Lid};
use fabric::spelling;
use fabric::topology::{self, Cdev, GidEntry, GidType, LINK_LOCAL_PREFIX, Link, NodeType, Rate};
use fabric::topology_file::{self, limit_maximum};

use super::draft::{Draft, Section, array, name, string};
use super::host::{Device, GidSlot, Host, Port};
use super::{Capture, models, netdevs};
use crate::sysfs::LINK_SPEEDS;

/// Writes the plain facts first. Limits and GID tables follow only where that draft's replay would differ.
pub fn host(host: &Host) -> Result<Capture, String> {
    let mut draft = Draft(vec![node(host)]);
    let mut lids = HashSet::new();
    let (mut device_sections, mut port_sections) = (Vec::new(), Vec::new());
    for (index, captured) in host.devices.iter().enumerate() {
        device_sections.push(draft.0.len());
        draft.0.push(device(captured, &host.devices[..index]));
        for (one, number) in captured.ports.iter().zip(1..) {
            port_sections.push(draft.0.len());
            draft.0.push(port(captured, one, number, &mut lids));
            draft.0.extend(netdevs::vlans(captured, one));
        }
    }
    let replay = draft.settle()?;
    let mut port_sections = port_sections.into_iter();
    for ((captured, replayed), at) in host.devices.iter().zip(&replay.nodes[0].devices).zip(device_sections) {
        verbs_attributes(&mut draft.0[at], captured, replayed);
        for ((captured, replayed), at) in captured.ports.iter().zip(&replayed.ports).zip(&mut port_sections) {
            path_mtus(&mut draft.0[at], captured, replayed);
            gid_table(&mut draft.0[at], captured, replayed);
        }
    }
    draft.finish()
}

fn hex(number: impl LowerHex) -> String {
    format!("{number:#06x}")
}

fn node(host: &Host) -> Section {
    let mut section = Section::new("node", "host".to_owned());
    let is_usable = |name: &&str| {
        spelling::is_name(name, 64) && topology_file::parse(&format!("node.name = {}", string(name)), "").is_ok()
    };
    section.key("name", string(host.name.as_deref().filter(is_usable).unwrap_or("node1")));
    section.optional("memlock", host.memlock);
    host.notes.iter().for_each(|note| section.note(note));
    section
}

fn device(device: &Device, earlier: &[Device]) -> Section {
    let mut section = Section::new("node.device", device.title().to_owned());
    let card = earlier.iter().find(|card| card.pci.address.is_some() && card.pci.address == device.pci.physfn);
    let (model, is_exact) = models::closest(device, card);
    section.expected("name", (!device.name.is_empty()).then(|| name(&device.name)));
    section.key("model", string(&model.identity.model));
    if !is_exact {
        section.note("no model is known to be this card, so the closest stands in");
    }
    match device.cdev {
        Some(Cdev::Missing) => section.key("cdev", string("missing")),
        Some(Cdev::Denied) => section.key("cdev", string("denied")),
        Some(Cdev::Present) | None => {}
    }
    section.optional("provider", device.has_provider.filter(|has_one| *has_one != model.has_provider));
    // A CA or an RNIC follows from the link.
    let unusual_types = [(2, "switch"), (3, "router"), (5, "usnic"), (6, "usnic-udp"), (7, "unspecified")];
    let unusual = unusual_types.iter().find(|(code, _)| device.node_type == Some(*code));
    section.optional("node_type", unusual.map(|(_, name)| string(name)));
    section.expected("node_guid", device.node_guid.map(string));
    section.expected("sys_image_guid", device.sys_image_guid.map(string));
    section.optional("node_desc", device.node_desc.as_ref().map(string));
    section.expected("fw_ver", device.fw_ver.as_ref().map(string));
    // Not every driver has these two, so a tree that is whole otherwise shows that the card has none.
    let is_whole = device.node_type.is_some() && device.uverbs.is_some();
    for (key, value, usual) in [
        ("board_id", &device.board_id, &model.identity.board_id),
        ("hca_type", &device.hca_type, &model.identity.hca_type),
    ] {
        if value.is_some() || !usual.is_empty() {
            section.expected(key, value.as_deref().or(is_whole.then_some("")).map(string));
        }
    }
    section.optional("hw_ver", device.hw_rev.filter(|revision| *revision != 0).map(hex));
    section.expected("uverbs_abi", device.uverbs.and_then(|uverbs| uverbs.abi_version));

    let pci = &device.pci;
    section.expected("pci.address", pci.address.as_deref().map(name));
    section.expected("pci.vendor", pci.vendor.map(hex));
    section.expected("pci.device", models::pci_device(device).map(hex));
    section.optional("pci.subsystem_vendor", pci.subsystem_vendor.map(hex));
    section.optional("pci.subsystem_device", pci.subsystem_device.map(hex));
    section.expected("pci.driver", pci.driver.as_deref().map(name));
    section.expected("pci.numa_node", pci.numa_node);
    let generation = LINK_SPEEDS.iter().position(|speed| speed.parse().ok() == pci.gigatransfers);
    section.optional("pci.generation", generation.map(|index| index + 1));
    section.optional("pci.lanes", pci.lanes.filter(|lanes| *lanes != 0));
    if device.ports.is_empty() {
        section.note("no port was found, so it gets the default one");
    }
    sriov(&mut section, device, card);
    device.notes.iter().for_each(|note| section.note(note));
    section
}

/// `card` is the device's physical function, if that was captured.
fn sriov(section: &mut Section, device: &Device, card: Option<&Device>) {
    let pci = &device.pci;
    if let Some(card) = card {
        section.key("physfn", name(&card.name));
        let link = card.pci.virtfns.iter().find(|(_, address)| pci.address.as_ref() == Some(address));
        section.expected("virtfn", link.map(|(number, _)| number));
    } else if let Some(address) = &pci.physfn {
        section.note(format!("left out physfn: no earlier RDMA device is its physical function, {address}"));
    }
    if pci.sriov_totalvfs.max(pci.sriov_numvfs) > Some(0) {
        section.expected("sriov_totalvfs", pci.sriov_totalvfs);
        section.expected("sriov_numvfs", pci.sriov_numvfs);
        section.optional("pci.vf_device", pci.vf_device.map(hex));
    }
}

/// `lids` holds the LIDs of the ports so far, each with the number of its subnet.
fn port(device: &Device, port: &Port, number: usize, lids: &mut HashSet<(u32, Lid)>) -> Section {
    let mut section = Section::new("node.device.port", format!("{}/{}", device.title(), port.number));
    if usize::from(port.number) != number {
        section.note(format!("port {} becomes port {number}", port.number));
    }
    let link = device.link(port);
    section.key("link", string(link.name()));
    let state = port.state.map(|state| match state {
        2 | 3 => "init",
        4 | 5 => "active",
        _ => "down",
    });
    section.expected("state", state.map(string));
    if port.state == Some(3) {
        section.note("the port was ARMED, which like INIT can't send");
    }
    let rate = port.rate.as_deref().map(|text| Rate::parse(text).map_or_else(|| name(text), string));
    section.expected("rate", rate);
    section.expected("cap_flags", port.cap_mask.map(|mask| format!("{mask:#010x}")));
    section.optional("grh_required", port.grh_required.then_some(true));
    section.optional("lmc", port.lmc.filter(|lmc| *lmc != 0));
    if link == Link::Infiniband && device.node_type != Some(NodeType::Unspecified as u8) {
        subnet(&mut section, port, lids);
    } else {
        section.optional("lid", port.lid.map(|lid| lid.0).filter(|lid| *lid != 0));
    }
    if link == Link::Infiniband {
        let gid = port.gids.first().map(|slot| u128::from_be_bytes(slot.gid.0));
        section.expected("guid", gid.map(|gid| string(Guid(gid as u64))));
        let prefix = gid.map(|gid| (gid >> 64) as u64).filter(|prefix| *prefix != LINK_LOCAL_PREFIX);
        section.optional("subnet_prefix", prefix.map(|prefix| string(Guid(prefix))));
    }
    if let Some(pkeys) = &port.pkeys {
        let used = pkeys.iter().rposition(|pkey| pkey.0 != 0).map_or(0, |last| last + 1);
        section.key("pkeys", array(pkeys[..used].iter().map(|pkey| hex(pkey.0))));
        section.key("pkey_table_len", pkeys.len());
    } else {
        section.optional("pkey_table_len", port.devinfo.word("pkey_tbl_len").and_then(spelling::number));
        if link == Link::Infiniband {
            section.expected("pkeys", None::<u16>);
        }
    }
    section.expected("gid_table_len", port.gid_table_len);
    section.optional("first_gid_index", port.gids.first().map(|slot| slot.index).filter(|index| *index != 0));
    match &port.netdev {
        Some(found) => netdevs::keys(&mut section, found, device.has_ip_gids(port)),
        None if link != Link::Infiniband => section.expected("netdev", None::<&str>),
        None => {}
    }
    port.notes.iter().for_each(|note| section.note(note));
    section
}

/// Two ports with one LID are on different subnets.
fn subnet(section: &mut Section, port: &Port, lids: &mut HashSet<(u32, Lid)>) {
    section.expected("lid", port.lid.map(|lid| lid.0));
    section.expected("sm_lid", port.sm_lid.map(|lid| lid.0));
    let lid = port.lid.filter(|lid| (1..0xc000).contains(&lid.0));
    let subnet = lid.and_then(|lid| (1..=u32::MAX).find(|subnet| lids.insert((*subnet, lid))));
    section.optional("network", subnet.filter(|subnet| *subnet > 1).map(|n| string(format_args!("infiniband-{n}"))));
}

fn verbs_attributes(section: &mut Section, device: &Device, replayed: &topology::Device) {
    let text = |label: &str| device.devinfo.word(label);
    let identity = &replayed.identity;
    for (key, value) in [("vendor_id", identity.vendor_id), ("vendor_part_id", identity.vendor_part_id)] {
        section.optional(key, text(key).and_then(spelling::number).filter(|found| *found != u64::from(value)).map(hex));
    }
    // An EFA takes its limits from its model: some are those of SRD, which `ibv_devinfo` doesn't show.
    if text("max_qp").is_none() || replayed.node_type == NodeType::Unspecified {
        return section.note("defaulted: limits, which only `ibv_devinfo -v` shows");
    }

    if text("device_cap_flags").is_none() {
        section.note("the text lacks device_cap_flags; assumed no XRC, paging or device memory unless it names them");
    }
    let model = serde_json::json!(replayed.limits);
    let mut limits: Vec<_> = device.devinfo.labels().filter_map(|label| Some((label, text(label)?))).collect();
    // The line is "maximum available device memory".
    limits.push(("max_dm_size", text("memory").unwrap_or("0")));
    limits.extend(device.ports.iter().find_map(|port| Some(("max_msg_sz", port.devinfo.word("max_msg_sz")?))));
    for (key, value) in limits {
        let Some(most) = limit_maximum(key) else { continue };
        let Some(value) = spelling::size(value) else {
            section.note(format!("left out {key}: {value:?} is no number"));
            continue;
        };
        if value > most {
            section.note(format!("{key} was {value}, and {most} is the most that can be emulated"));
        }
        let value = value.min(most);
        if model[key] != value {
            section.key(
                format_args!("limits.{key}"),
                if value >> 32 == 0 { value.to_string() } else { string(hex(value)) },
            );
        }
    }
    let has_atomics = text("atomic_cap").map(|cap| cap != "ATOMIC_NONE").filter(|has| *has != replayed.limits.atomics);
    section.optional("limits.atomic_cap", has_atomics.map(|has| string(if has { "hca" } else { "none" })));
    for (key, flag) in [("xrc", "XRC"), ("on_demand_paging", "ODP_SUPPORT")] {
        if model[key] != device.devinfo.has_flag(flag) {
            section.key(format_args!("limits.{key}"), device.devinfo.has_flag(flag));
        }
    }
}

fn path_mtus(section: &mut Section, port: &Port, replayed: &topology::Port) {
    for (key, mtu) in [("max_mtu", replayed.max_mtu), ("active_mtu", replayed.active_mtu)] {
        let found = port.devinfo.word(key).and_then(|text| text.parse::<u32>().ok());
        section.optional(key, found.filter(|bytes| *bytes != mtu.bytes()));
    }
}

fn gid_table(section: &mut Section, port: &Port, replayed: &topology::Port) {
    let derived = (0..).zip(&replayed.gids).filter_map(|(index, entry)| Some((index, (*entry)?)));
    let entry = |slot: &GidSlot| (slot.index, GidEntry { gid: slot.gid, kind: slot.kind, vlan: port.vlan_of(slot) });
    if (port.gid_table_len.is_none() && port.gids.is_empty()) || derived.eq(port.gids.iter().map(entry)) {
        return;
    }
    let entries = port.gids.iter().map(|slot| {
        let kind = match slot.kind {
            GidType::Ib => "",
            GidType::RoceV1 => ", type = \"v1\"",
            GidType::RoceV2 => ", type = \"v2\"",
        };
        let vlan = port.vlan_of(slot).map(|id| format!(", vlan = {id}")).unwrap_or_default();
        format!("{{ index = {}, gid = {}{kind}{vlan} }}", slot.index, string(slot.gid))
    });
    section.key("gids", array(entries));
}
