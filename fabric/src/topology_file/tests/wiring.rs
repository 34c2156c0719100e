//! Switches and cables.

use super::{refusal, valid};
use crate::address::Lid;
use crate::topology::{PortState, Topology};

/// Nodes with one port each, on lines 1 to 3, and then `rest`.
fn hosts(count: usize, rest: &str) -> String {
    format!("[[node]]\nname = 'n[1-{count}]'\ndevice = {{}}\n{rest}")
}

fn cables(topology: &Topology) -> Vec<String> {
    topology.wiring.cables.iter().map(|cable| cable.ends.map(|end| topology.end_name(end)).join(" ")).collect()
}

fn states(topology: &Topology) -> Vec<PortState> {
    topology.ports().map(|(_, port)| port.state).collect()
}

#[test]
fn to_deals_the_longer_side_out_and_to_each_joins_every_pair() {
    let topology = valid(&hosts(
        3,
        "[[switch]]\nname = 'l[1-2]'\n[[switch]]\nname = 's'\n
         [[cable]]\nfrom = 'l[1-2]'\nto = 'n[1-3]'\n[[cable]]\nfrom = 'l[1-2]'\nto_each = 's'\ncount = 2",
    ));
    let expected =
        ["l1/1 n1/fake0/1", "l1/2 n2/fake0/1", "l2/1 n3/fake0/1", "l1/3 s/1", "l1/4 s/2", "l2/2 s/3", "l2/3 s/4"];
    assert_eq!(cables(&topology), expected);
}

#[test]
fn named_ports_are_kept_free_and_a_switch_grows_to_its_cables() {
    let rest = "[[switch]]\nname = 's'\n[[cable]]\nfrom = 'n[1-40]'\nto = 's'\n[[cable]]\nfrom = 'n41'\nto = 's/1'";
    let topology = valid(&hosts(41, rest));
    assert_eq!(cables(&topology)[0], "n1/fake0/1 s/2");
    assert_eq!(topology.wiring.switches[0].ports, 41);
}

#[test]
fn a_port_without_a_cable_is_down_and_one_with_a_cable_has_its_rate() {
    let topology = valid(&hosts(3, "[[cable]]\nfrom = 'n2'\nto = 'n3/fake0/1'\nrate = '1X SDR'"));
    assert_eq!(states(&topology), [PortState::Down, PortState::Active, PortState::Active]);
    let ports: Vec<_> = topology.ports().map(|(_, port)| (port.lid, port.sm_lid, port.rate().megabits())).collect();
    assert_eq!((ports[0].0, ports[2]), (Lid(0), (Lid(3), Lid(2), 2500)));
}

#[test]
fn a_network_that_states_no_wiring_gets_a_cable_or_switches() {
    assert_eq!(cables(&valid(&hosts(2, ""))), ["n1/fake0/1 n2/fake0/1"]);
    for (count, switches) in [(1, 1), (254, 1), (255, 3)] {
        let topology = valid(&hosts(count, ""));
        assert_eq!(topology.wiring.switches.len(), switches);
        assert_eq!(states(&topology), vec![PortState::Active; count]);
    }
}

#[test]
fn an_external_manager_finds_the_ports_in_init_without_lids() {
    let topology = valid(&format!("subnet_manager = 'external'\n{}", hosts(2, "")));
    assert_eq!(states(&topology), [PortState::Init; 2]);
    assert!(topology.ports().all(|(_, port)| (port.lid, port.sm_lid) == (Lid(0), Lid(0))));
}

#[test]
fn impossible_wiring_is_refused_with_its_line() {
    let cable = |keys: &str| hosts(4, &format!("[[switch]]\nname = 's'\nports = 2\n[[cable]]\n{keys}"));
    let switch = |keys: &str| hosts(1, &format!("[[switch]]\n{keys}"));
    for (text, expected) in [
        (cable("from = 'n[1-3]'\nto = 's'"), "8: this needs port 3 of s, which has 2 ports"),
        (cable("from = 'n[1-2]'\nto = 's/1'"), "8: s/1 would have two cables"),
        (cable("from = 'n1'\nto = 'n1'"), "8: n1/fake0/1 would have two cables"),
        (cable("from = 'n1'\nto = 'leaf'"), "9: no node or switch is named \"leaf\""),
        (cable("from = 'n1/mlx5_0'\nto = 's'"), "8: \"n1/mlx5_0\" must name one of the InfiniBand ports n1/fake0/1"),
        (cable("from = 'n1'\nto = 's/0'"), "9: \"s/0\" is no port of a switch"),
        (cable("from = 'n1'"), "7: a cable needs from, and either to or to_each"),
        (cable("from = 'n1'\nto = 's/[1-4000000000]'"), "9: this names more than the 131072 cables"),
        (switch("name = 'n1'"), "5: duplicate name"),
        (switch("name = 's[1-5000]'"), "5: this makes 5000 switches"),
        (switch("name = 's[1-2]'\nlid = 7"), "6: duplicate LID 7 on s1 and s2"),
        (switch("name = 's[1-2]'\nguid = 7"), "6: duplicate GUID"),
        (switch("name = 's'\nnetwork = 'b'\n[[cable]]\nfrom = 's'\nto = 'n1'"), "8: a cable stays within one network"),
        (hosts(1, "subnet_manager = 'external'"), "4: subnet_manager belongs to the top level"),
    ] {
        assert!(refusal(&text).starts_with(&format!("lab.toml:{expected}")), "{}", refusal(&text));
    }
}
