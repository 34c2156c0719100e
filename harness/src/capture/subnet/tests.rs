//! What listings of a subnet turn into, and which are refused.

use fabric::address::{Guid, Lid};
use fabric::topology::{PortState, Topology};
use proptest::prelude::*;

use super::capture_subnet;

const LISTING: &str = r#"#
# Topology file: generated on Mon Jan  5 10:00:00 2026

vendid=0x2c9
devid=0xd2f0
sysimgguid=0xa0
switchguid=0xa0(a0)
Switch	41 "S-00000000000000a0"		# "MF0;leaf1:MQM8700/U1" enhanced port 0 lid 3 lmc 0
[1]	"H-0000000000000010"[1](11) 		# "gpu10 mlx5_2" lid 9 4xHDR
[2][ext 7]	"H-0000000000000020"[2](22) 		# "gpu9 HCA-1" lid 4 2xHDR
[41]	"H-0000000000000030"[1](31) 		# "localhost HCA-1" lid 6 4xFDR10

vendid=0x2c9
devid=0x101b
caguid=0x10
Ca	1 "H-0000000000000010"		# "gpu10 mlx5_2"
[1](11) 	"S-00000000000000a0"[1]		# lid 9 lmc 0 "MF0;leaf1:MQM8700/U1" lid 3 4xHDR

caguid=0x20
Ca	2 "H-0000000000000020"		# "gpu9 HCA-1"
[2](22) 	"S-00000000000000a0"[2][ext 7]		# lid 4 lmc 1 "MF0;leaf1:MQM8700/U1" lid 3 2xHDR

devid=0xa2dc
caguid=0x30
Ca	1 "H-0000000000000030"		# "localhost HCA-1"
[1](31) 	"S-00000000000000a0"[41]		# lid 6 lmc 0 "MF0;leaf1:MQM8700/U1" lid 3 4xFDR10
"#;

fn replay(text: &str, anonymise: bool) -> Topology {
    let capture = capture_subnet(text, "net", anonymise).unwrap_or_else(|error| panic!("{error}\n{text}"));
    fabric::topology_file::parse(&capture.topology, "").unwrap()
}

fn cables(topology: &Topology) -> Vec<String> {
    let ends = |cable: &fabric::topology::Cable| cable.ends.map(|end| topology.end_name(end)).join(" ");
    topology.wiring.cables.iter().map(|cable| format!("{} {}", ends(cable), cable.rate.short_name())).collect()
}

#[test]
fn hosts_devices_and_switches_are_named_by_their_descriptions() {
    let topology = replay(LISTING, false);
    let expected = [
        "gpu9/mlx5_0/2 leaf1/2 2xHDR",
        "gpu10/mlx5_2/1 leaf1/1 4xHDR",
        "host-0000000000000030/fake0/1 leaf1/41 4xFDR10",
    ];
    assert_eq!(cables(&topology), expected);
    let device = &topology.nodes[0].devices[0];
    assert_eq!((device.identity.model.as_str(), device.node_desc.as_str()), ("connectx-6", "gpu9 HCA-1"));
    assert_eq!(device.ports[0].state, PortState::Down);
    assert_eq!((device.ports[1].guid, device.ports[1].lid, device.ports[1].lmc), (Guid(0x22), Lid(4), 1));
    assert_eq!(topology.nodes[2].devices[0].identity.vendor_part_id, 0xa2dc);
    let switch = &topology.wiring.switches[0];
    assert_eq!((switch.guid, switch.lid, switch.ports, switch.device_id), (Guid(0xa0), Lid(3), 41, 0xd2f0));
}

#[test]
fn a_paste_gives_what_the_clean_file_does() {
    let clean = LISTING;
    let each_line = |prefix: &str| clean.lines().flat_map(|line| [prefix, line, "\n"]).collect::<String>();
    for pasted in [
        format!("It hangs here:\n```text\n[root@gpu9 ~]# ibnetdiscover\n{clean}[root@gpu9 ~]#\n```\n"),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\t', "\u{a0} ").replace("\n\n", "\n"),
        clean.replace(" \"", " \u{201c}").replace("\"[", "\u{201d}["),
        each_line("> "),
        each_line("    "),
    ] {
        assert_eq!(replay(&pasted, false), replay(clean, false), "{pasted}");
    }
}

#[test]
fn an_ibsim_file_needs_only_names_and_one_end_of_each_cable() {
    let text = "Switch 8 \"s\"\n[1] \"a\"[1] w=1 s=2\n[2] \"b\" [2] e=2\n\nHca 1 \"a\"\n[1] \"s\"[1]\n\nHca 2 \"b\"\n";
    assert_eq!(cables(&replay(text, false)), ["a/fake0/1 s/1 1xDDR", "b/fake0/2 s/2 4xEDR"]);
}

#[test]
fn anonymising_keeps_the_wiring_and_no_name_or_guid() {
    let capture = capture_subnet(LISTING, "net", true).unwrap();
    assert!(
        !["gpu", "leaf", "guid", "0030"].iter().any(|word| capture.topology.contains(word)),
        "{}",
        capture.topology
    );
    assert_eq!(cables(&replay(LISTING, true))[0], "node1/mlx5_0/2 switch1/2 2xHDR");
}

#[test]
fn a_contradiction_is_refused_with_its_line() {
    for (old, new, expected) in [
        ("Switch\t41", "Switch\t40", "net:11: \"S-00000000000000a0\" has 40 ports"),
        ("a0\"[1]", "a0\"[5]", "net:9: this leads to port 1 of \"H-0000000000000010\", but line 17 leads elsewhere"),
        ("lid 9 lmc", "lid 8 lmc", "net:9: a LID is 9 here, and 8 on line 17"),
        ("lid 3 4xHDR", "lid 3 4xEDR", "net:9: the rate is 4xHDR here, and 4xEDR on line 17"),
        ("lid 9", "lid 5", "net:17: duplicate LID 5 on gpu9/mlx5_0/2 and gpu10/mlx5_2/1"),
        ("caguid=0x20", "caguid=0x21", "net:20: this node is named for GUID 0x20"),
        ("[2][ext 7]\t\"H", "[1]\t\"H", "net:10: port 1 of \"S-00000000000000a0\" is listed on line 9 too"),
    ] {
        let refusal = capture_subnet(&LISTING.replace(old, new), "net", false).unwrap_err().to_string();
        assert!(refusal.starts_with(expected), "{refusal}");
    }
}

#[test]
fn a_file_cut_anywhere_is_refused_or_has_lost_nothing() {
    let (text, whole) = (LISTING, replay(LISTING, false));
    let last_comment = text.rfind('#').unwrap();
    for end in 0..text.len() {
        if capture_subnet(&text[..end], "net", false).is_ok() {
            assert!(end + 2 >= last_comment, "{}", &text[..end]);
            assert_eq!(replay(&text[..end], false), whole);
        }
    }
}

proptest! {
    #[test]
    fn no_edit_panics(edits in prop::collection::vec((any::<prop::sample::Index>(), "[\\[\\]()\"#=x0-9\n é]{0,2}"), 1..6)) {
        let mut pieces: Vec<String> = LISTING.chars().map(String::from).collect();
        for (place, text) in edits {
            let place = place.index(pieces.len());
            pieces[place] = text;
        }
        if let Ok(capture) = capture_subnet(&pieces.concat(), "net", false) {
            prop_assert!(fabric::topology_file::parse(&capture.topology, "").is_ok());
        }
    }
}
