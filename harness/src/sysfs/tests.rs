//! The rendered tree's shape, and that an update leaves what a fresh rendering would.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use fabric::address::{Lid, Pkey};
use fabric::topology::{self, PortState};
use fabric::topology_file::{self, FIXTURES};
use tempfile::TempDir;

use fabric::topology::{Counter, Counters};

use super::*;

fn first_node(fixture: &str) -> Node {
    topology_file::load(fixture).unwrap().nodes.remove(0)
}

fn rendered(node: &Node) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    render(node, root.path()).unwrap();
    root
}

/// Every entry under `root`: a link's target, a file's content, or nothing for a directory.
fn snapshot(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut entries, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let content = if let Ok(target) = fs::read_link(&path) {
            format!("-> {}", target.display())
        } else if let Ok(children) = path.read_dir() {
            pending.extend(children.map(|child| child.unwrap().path()));
            String::new()
        } else {
            String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned()
        };
        entries.insert(path.strip_prefix(root).unwrap().to_owned(), content);
    }
    entries
}

#[test]
fn no_link_of_any_fixture_dangles() {
    for fixture in FIXTURES {
        let root = rendered(&first_node(fixture.name));
        for path in snapshot(root.path()).into_keys() {
            assert!(root.path().join(&path).exists(), "{}: {}", fixture.name, path.display());
        }
    }
}

#[test]
fn class_link_leads_to_two_levels_below_the_pci_function() {
    let root = rendered(&first_node("back-to-back"));
    let device = root.path().join("sys/class/infiniband/mlx4_0").canonicalize().unwrap();
    let function = device.ancestors().nth(2).unwrap();
    assert_eq!(device.join("device").canonicalize().unwrap(), function);
    assert_eq!(fs::read_to_string(function.join("vendor")).unwrap(), "0x15b3\n");
    assert!(fs::read_link(function.join("driver")).unwrap().ends_with("mlx4_core"));
}

#[test]
fn each_update_leaves_the_tree_of_a_fresh_rendering() {
    let changes: [fn(&mut topology::Device); 8] = [
        |device| device.ports[1].state = PortState::Down,
        |device| device.ports[1].lid = Lid(77),
        |device| device.ports[1].pkeys.push(Pkey(0x8001)),
        |device| device.ports[0].gids[1] = None,
        |device| {
            device.ports[0].gids.push(Some(topology::GidEntry {
                gid: Default::default(),
                kind: topology::GidType::RoceV2,
                vlan: None,
            }))
        },
        |device| device.present = false,
        |device| device.present = true,
        |device| device.cdev = Cdev::Missing,
    ];
    let mut node = first_node("vpi");
    let root = rendered(&node);
    for change in changes {
        let (old, before) = (node.clone(), snapshot(root.path()));
        change(&mut node.devices[0]);
        update(&old, &node, root.path()).unwrap();
        assert_ne!(snapshot(root.path()), before);
        assert_eq!(snapshot(root.path()), snapshot(rendered(&node).path()));
    }
}

#[test]
fn counters_change_alone() {
    let node = first_node("ib-pair");
    let root = rendered(&node);
    let before = snapshot(root.path());
    let mut counters = Counters::default();
    counters.add(Counter::XmitData, 1024);
    counters.add(Counter::XmitPackets, 3);
    write_counters(&node, 0, 1, counter_files(&node.devices[0], &counters, &[]).into_iter(), root.path()).unwrap();
    let changed = snapshot(root.path()).into_iter().filter(|(path, content)| before.get(path) != Some(content));
    let changed: Vec<_> =
        changed.map(|(path, content)| format!("{} {content}", path.file_name().unwrap().display())).collect();
    assert_eq!(changed, ["port_xmit_data 1024\n", "port_xmit_packets 3\n"]);
}
