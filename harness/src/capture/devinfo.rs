//! Takes what `ibv_devinfo` says about a host: the limits and MTUs that sysfs lacks, or all there is to know.

use std::net::Ipv6Addr;

use fabric::address::{Gid, Lid};
use fabric::spelling;
use fabric::topology::{GidType, NodeType, ROCE_HEADERS, Rate, is_link_local};
use fabric::topology_file::limit_maximum;

use super::host::{Device, GidSlot, Host, Netdev, Port};
use super::pasted::{self, Attributes, Section};

/// The labels that reach the topology, besides the limits and the GIDs.
const REPLAYED: &str = "hca_id transport fw_ver node_guid sys_image_guid vendor_id vendor_part_id hw_ver board_id \
    phys_port_cnt atomic_cap memory max_pkeys port state max_mtu active_mtu sm_lid port_lid port_lmc link_layer \
    port_cap_flags pkey_tbl_len gid_tbl_len active_width active_speed phys_state";

/// Adds to the devices that `host` has. Returns whether `text` mentions any.
pub fn complete(text: &str, host: &mut Host) -> bool {
    let mut is_known = false;
    for section in one_hosts_sections(text, &mut host.notes) {
        match host.devices.iter_mut().find(|device| device.name == section.name) {
            Some(device) => {
                fill(device, section);
                is_known = true;
            }
            None => host.notes.push(format!("left out {:?}, which only ibv_devinfo shows", section.name)),
        }
    }
    is_known
}

/// The host of which `text` is all that is known.
pub fn host(text: &str) -> Host {
    let mut host = Host::default();
    for section in one_hosts_sections(text, &mut host.notes) {
        let ports = section.ports.keys().map(|&number| Port { number, ..Port::default() }).collect();
        let mut device = Device { name: section.name.clone(), ports, ..Device::default() };
        let stated = number::<usize>(&section.attributes, "phys_port_cnt");
        if let Some(stated) = stated.filter(|stated| *stated > device.ports.len()) {
            device.notes.push(format!("it has {stated} ports, and the text describes {}", device.ports.len()));
        }
        fill(&mut device, section);
        for index in 0..device.ports.len() {
            if device.has_ip_gids(&device.ports[index]) {
                assume_netdev(&mut device.ports[index]);
            }
        }
        host.devices.push(device);
    }
    host
}

/// A section for each device. Reports often hold two runs of the tool: the fuller is taken of two on one host, and
/// the first of two hosts.
fn one_hosts_sections(text: &str, notes: &mut Vec<String>) -> Vec<Section> {
    let mut kept: Vec<Section> = Vec::new();
    let size =
        |section: &Section| section.ports.values().chain([&section.attributes]).flat_map(Attributes::labels).count();
    for section in pasted::sections(text) {
        let Some(earlier) = kept.iter_mut().find(|earlier| earlier.name == section.name) else {
            kept.push(section);
            continue;
        };
        let guids = [&*earlier, &section].map(|section| section.attributes.word("node_guid"));
        if matches!(guids, [Some(first), Some(second)] if first != second) {
            let Section { line, name, .. } = section;
            notes.push(format!(
                "left out the text from line {line}, where another host's {name} starts; capture it apart"
            ));
            break;
        }
        if size(&section) > size(earlier) {
            *earlier = section;
        }
    }
    kept
}

fn number<T: TryFrom<u64>>(attributes: &Attributes, label: &str) -> Option<T> {
    spelling::number(attributes.word(label)?)?.try_into().ok()
}

/// Sets what is still unknown from the value of `label`, and notes one that makes no sense.
fn take<T>(
    field: &mut Option<T>,
    (from, label): (&Attributes, &str),
    notes: &mut Vec<String>,
    read: impl FnOnce(&Attributes, &str) -> Option<T>,
) {
    if let (None, Some(word)) = (&field, from.word(label)) {
        *field = read(from, label);
        if field.is_none() {
            notes.push(format!("left out {label}: {word:?} is no value for it"));
        }
    }
}

fn text(attributes: &Attributes, label: &str) -> Option<String> {
    attributes.word(label).map(str::to_owned)
}

fn fill(device: &mut Device, mut section: Section) {
    let (from, notes) = (&section.attributes, &mut device.notes);
    let guid = |from: &Attributes, label: &str| spelling::guid(from.word(label)?);
    take(&mut device.node_type, (from, "transport"), notes, |from, label| {
        let by_transport = [NodeType::Ca, NodeType::Rnic, NodeType::Usnic, NodeType::UsnicUdp, NodeType::Unspecified];
        by_transport.get(usize::from(from.code(label)?)).map(|kind| *kind as u8)
    });
    take(&mut device.node_guid, (from, "node_guid"), notes, guid);
    take(&mut device.sys_image_guid, (from, "sys_image_guid"), notes, guid);
    take(&mut device.fw_ver, (from, "fw_ver"), notes, text);
    take(&mut device.board_id, (from, "board_id"), notes, text);
    take(&mut device.hw_rev, (from, "hw_ver"), notes, number);
    // A software device has no part id.
    device.pci.device = device.pci.device.or(number(from, "vendor_part_id").filter(|id| *id != 0));
    note_unused(from, notes);
    for index in 0..device.ports.len() {
        let Some(from) = section.ports.remove(&device.ports[index].number) else { continue };
        fill_port(&mut device.ports[index], &from);
        let has_ip_gids = device.has_ip_gids(&device.ports[index]);
        let port = &mut device.ports[index];
        if port.gids.is_empty() {
            add_gids(port, &from, has_ip_gids);
        }
        port.devinfo = from;
    }
    device.notes.extend(section.ports.keys().map(|number| format!("left out port {number}, which sysfs lacks")));
    device.devinfo = section.attributes;
}

fn fill_port(port: &mut Port, from: &Attributes) {
    let notes = &mut port.notes;
    let lid = |from: &Attributes, label: &str| number(from, label).map(Lid);
    take(&mut port.state, (from, "state"), notes, Attributes::code);
    take(&mut port.phys_state, (from, "phys_state"), notes, Attributes::code);
    take(&mut port.link_layer, (from, "link_layer"), notes, text);
    take(&mut port.lid, (from, "port_lid"), notes, lid);
    take(&mut port.sm_lid, (from, "sm_lid"), notes, lid);
    take(&mut port.lmc, (from, "port_lmc"), notes, number);
    take(&mut port.cap_mask, (from, "port_cap_flags"), notes, number);
    take(&mut port.gid_table_len, (from, "gid_tbl_len"), notes, number);
    take(&mut port.rate, (from, "active_speed"), notes, |from, label| {
        Some(Rate { width: from.code("active_width")?, speed: from.code(label)? }.to_string())
    });
    note_unused(from, notes);
}

fn add_gids(port: &mut Port, from: &Attributes, has_ip_gids: bool) {
    let index_of = |label: &str| label.strip_prefix("GID[")?.strip_suffix(']')?.parse::<u32>().ok();
    let mut labels: Vec<_> = from.labels().filter_map(|label| Some((index_of(label)?, label))).collect();
    labels.sort_unstable();
    let mut has_guessed = false;
    for (index, label) in labels {
        let mut gid = None;
        take(&mut gid, (from, label), &mut port.notes, |from, label| from.word(label)?.parse::<Ipv6Addr>().ok());
        let Some(gid) = gid.filter(|gid| !gid.is_unspecified()).map(|gid| Gid(gid.octets())) else { continue };
        let kind = match from.words(label).get(2).map(String::as_str) {
            _ if !has_ip_gids => GidType::Ib,
            Some("v1") => GidType::RoceV1,
            Some("v2") => GidType::RoceV2,
            _ => {
                has_guessed = true;
                if port.gids.last().is_some_and(|last| last.gid == gid) { GidType::RoceV2 } else { GidType::RoceV1 }
            }
        };
        port.gids.push(GidSlot { index, gid, kind, netdev: None });
    }
    if has_guessed {
        port.notes.push("assumed that a GID is RoCE v1, and v2 where it stands a second time".to_owned());
    }
}

fn note_unused(from: &Attributes, notes: &mut Vec<String>) {
    let is_replayed = |label: &str| {
        REPLAYED.split(' ').any(|known| known == label) || limit_maximum(label).is_some() || label.starts_with("GID[")
    };
    let unused: Vec<_> = from.labels().filter(|label| !is_replayed(label)).collect();
    if !unused.is_empty() {
        notes.push(format!("no key holds these, so the replay has its own: {}", unused.join(", ")));
    }
}

/// A RoCE port's MTU follows its netdev's, and its first GID the MAC.
fn assume_netdev(port: &mut Port) {
    let mac = port.gids.first().filter(|slot| is_link_local(slot.gid.to_ip())).and_then(|slot| match slot.gid.0 {
        [.., a, b, c, 0xff, 0xfe, d, e, f] => Some([a ^ 2, b, c, d, e, f]),
        _ => None,
    });
    let mtu = number::<u16>(&port.devinfo, "active_mtu").map(|bytes| match bytes {
        1024 => 1500,
        4096 => 9000,
        other => u32::from(other) + ROCE_HEADERS,
    });
    port.notes.extend(mtu.map(|mtu| format!("assumed an mtu of {mtu}, which gives the active MTU")));
    port.netdev = Some(Netdev { mac, mtu, ..Netdev::default() });
}
