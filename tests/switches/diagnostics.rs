//! The tools of infiniband-diags, with the built-in subnet manager.

use crate::support::trees::fat_tree;
use crate::support::{Fabric, Isolation};

const PINGPONG: &str = "fakeverbs exec node8 -- ibv_rc_pingpong -n 100 >/dev/null &
    wait_until listens_on_tcp node8 18515
    ibv_rc_pingpong -n 100 node8 >/dev/null; wait\n";

#[track_caller]
fn prints(fabric: &Fabric, script: &str, texts: &[&str]) {
    let outcome = fabric.script(&format!("{{ {script}\n}} | tr -s ' \t.' ' '"));
    outcome.assert_success().assert_not_printed("ibwarn");
    texts.iter().for_each(|text| _ = outcome.assert_printed(text));
}

#[test]
fn the_tools_know_a_tree_of_648_hosts_and_its_capture_is_the_same_tree() {
    let script = "ibnetdiscover >first; fakeverbs capture --ibnetdiscover first >again.toml 2>/dev/null
        fakeverbs run -f again.toml -- ibnetdiscover >second
        diff <(grep -v '^#' first) <(grep -v '^#' second)
        echo hosts $(grep -c ^Ca first) switches $(grep -c ^Switch first)
        echo links $(iblinkinfo | grep -c 'Active/  LinkUp') records $(saquery | grep -c 'NodeRecord dump')
        echo hops $(ibtracert 1 648 | grep -c -- '->') $(ibroute -D 0,1 | tail -1)
        smpquery nodedesc 648; sminfo; ibqueryerrors";
    let texts = [
        "hosts 648 switches 54",
        "links 2592 records 702",
        "hops 4 702 valid lids",
        "node648 mlx5_0",
        "sm lid 1 ",
        "SMINFO_MASTER",
        "702 nodes checked, 0 bad nodes found",
    ];
    prints(&Fabric::from_toml(&fat_tree(36, 18, 18)).isolation(Isolation::Preload), script, &texts);
}

#[test]
fn a_network_without_switches_looks_like_a_cable_in_both_isolations() {
    for isolation in [Isolation::Mount, Isolation::Preload] {
        let script = "fakeverbs exec node2 -- ibping -S >/dev/null &
            wait_until ibping -c 1 -t 20 2 >/dev/null; ibping -f -c 3 2; kill %1; echo $(ibnetdiscover | grep -c '^Ca') hosts";
        prints(&Fabric::new("ib-pair").isolation(isolation), script, &["3 received, 0% packet loss", "2 hosts"]);
    }
}

#[test]
fn perfquery_and_sysfs_count_the_same_traffic_and_switch_ports_see_it_too() {
    let script = format!(
        "{PINGPONG} words() {{ perfquery -x $1 $2 | sed -n 's/^PortXmitData:\\.*//p'; }}
        leaf=$(smpquery -D portinfo 0,1 0 | sed -n 's/^Lid:\\.*//p')
        echo host $(words 1 1) $(cat /sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data)
        echo down $(words $leaf 1) $(words $leaf 2) up $(($(words $leaf 3) + $(words $leaf 4)))
        perfquery -R -x 1 1; echo reset $(words 1 1)"
    );
    prints(&Fabric::new("fat-tree"), &script, &["host 102400 102400", "down 102400 0 up 102400", "reset 0"]);
}

#[test]
fn health_checks_see_cut_cables_slow_links_and_errors() {
    let script = "for fault in 'link-down leaf1/2' 'degrade leaf2/3 1xSDR' 'count spine1/1 symbol_error 7' \\
            'link-down node1' 'link-up node1'; do fakeverbs fault $fault; done
        iblinkinfo; ibqueryerrors || true
        echo downed $(cat /sys/class/infiniband/mlx5_0/ports/1/counters/link_downed)
        fakeverbs exec node2 -- ibstat mlx5_0 1
        fakeverbs draw -o now.svg; grep -c 'class=\"dead\"' now.svg";
    let texts = ["Down/ Polling", "1X 2 5 Gbps Active", "[SymbolErrorCounter == 7]", "downed 1", "State: Down"];
    prints(&Fabric::new("fat-tree"), script, &texts);
}

#[test]
fn ibportstate_turns_a_hosts_link_off_and_on() {
    let script = "for order in disable enable; do
            ibportstate -D 0,1 2 $order >/dev/null; echo $order $(fakeverbs exec node2 -- cat /sys/class/infiniband/*/ports/1/state)
        done";
    prints(&Fabric::new("fat-tree"), script, &["disable 1: DOWN", "enable 4: ACTIVE"]);
}

#[test]
fn data_goes_round_a_dead_spine_and_is_lost_when_none_is_left() {
    let script = format!(
        "fakeverbs fault switch-down spine1; {PINGPONG} fakeverbs fault switch-down spine2
        fakeverbs exec node8 -- ibv_rc_pingpong & wait_until listens_on_tcp node8 18515; ibv_rc_pingpong node8"
    );
    let outcome = Fabric::new("fat-tree").flags(&["--explain"]).script(&script);
    outcome.assert_failure().assert_bytes_crossed("node1", "node8", 409_600);
    outcome.assert_printed("RETRY_EXC_ERR").assert_printed("switch leaf1 has no route to LID 0x8");
}

#[test]
fn a_datagram_that_nobody_answers_times_out_with_the_cause() {
    let outcome = Fabric::new("fat-tree").flags(&["--explain"]).script("smpquery -t 20 nodeinfo 999");
    outcome.assert_failure().assert_printed("switch leaf1 has no route to LID 0x3e7");
}
