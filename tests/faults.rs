//! Faults under running stock tools, from the command line and from a topology file.

mod support;

use support::{Fabric, ISOLATIONS};

/// A pair with these faults in its topology file.
fn with_faults(faults: &str) -> Fabric {
    let pair = std::fs::read_to_string(support::source("sysfs-fixtures/ib-pair.toml")).unwrap();
    Fabric::from_toml(&format!("faults = [{faults}]\n{pair}"))
}

/// `watch` starts `ibv_asyncwatch` on node1, which writes to `events`.
const WATCH: &str =
    "watch() { stdbuf -oL ibv_asyncwatch >events 2>&1 & wait_for_server $! grep -qs 'async event FD' events; }\n";

#[test]
fn link_down_and_partition_end_a_running_pingpong_and_a_new_one_works_after_healing() {
    let faults = [("link-down node2/fake0/1", "link-up node2/fake0/1"), ("partition node1 node2", "heal")];
    for (isolation, (fault, repair)) in ISOLATIONS.into_iter().flat_map(|mode| faults.map(|fault| (mode, fault))) {
        // Only the end whose turn it is to send can notice. Its time-out is 8 tries of 67 ms.
        let script = format!(
            r#"start() {{
                ibv_rc_pingpong -e -p $1 -n $2 & server=$!
                wait_for_server $server listens_on_tcp node1 $1
                fakeverbs exec node2 -- ibv_rc_pingpong -e -p $1 -n $2 node1 & client=$!
            }}
            start 18515 1000000000
            wait_until status_has '^node2 .* [1-9][0-9]{{4,}} +[1-9][0-9]{{4,}} +198'
            before=$(date +%s%3N)
            fakeverbs fault {fault}
            wait_until grep -q 'retry counter exceeded' .stderr
            test $(($(date +%s%3N) - before)) -ge 536
            kill $server $client 2>/dev/null || true
            fakeverbs fault {repair}
            start 18516 10
            wait $server; wait $client"#
        );
        let outcome = Fabric::new("ib-pair").isolation(isolation).script(&script);
        outcome.assert_success().assert_printed("transport retry counter exceeded (12)").assert_printed("10 iters in");
    }
}

#[test]
fn a_link_fault_shows_everywhere_by_the_time_the_command_returns() {
    let script = r#"show() {
            echo $(cat /sys/class/infiniband/fake0/ports/1/{state,phys_state} /sys/class/net/*[b1]*/operstate) \
                $(ibv_devinfo | grep -o 'PORT_[A-Z]*') $(rdma link | grep -o ' state [A-Z]*') \
                $(fakeverbs status | awk '/^node1/ { print $5 }')
        }
        watch
        fakeverbs fault link-down node1/fake0/1; show
        fakeverbs exec node2 -- ibv_devinfo | grep -o 'PORT_[A-Z]*'
        fakeverbs fault link-up node1/fake0/1; show
        wait_until grep -q PORT_ACTIVE events; grep -o 'IBV.*' events"#;
    for (isolation, fixture) in ISOLATIONS.into_iter().zip(["roce-pair", "ib-pair"]) {
        let down = if fixture == "ib-pair" { "2: Polling" } else { "3: Disabled" };
        Fabric::new(fixture).isolation(isolation).script(&[WATCH, script].concat()).assert_success().assert_stdout(
            &format!(
                "1: DOWN {down} down PORT_DOWN state DOWN down\nPORT_ACTIVE\n\
             4: ACTIVE 5: LinkUp up PORT_ACTIVE state ACTIVE active\n\
             IBV_EVENT_PORT_ERR (10), port 1\nIBV_EVENT_PORT_ACTIVE (9), port 1\n"
            ),
        );
    }
}

#[test]
fn rping_sees_device_removal_and_connects_again_once_the_device_is_back() {
    let script = r#"listed() { echo $({ ls /sys/class/infiniband; ibv_devices; rdma dev; } | grep -c fake0); }
        serve() { fakeverbs exec node2 -- rping -s -p $1 >$1 2>&1 & wait_for_server $! status_has ":$1 "; }
        watch; serve 7000
        stdbuf -oL rping -c -v -a 198.51.100.2 -p 7000 >client 2>&1 &
        wait_for_server $! grep -qs 'ping data' client
        listed; fakeverbs fault remove node1/fake0; listed
        wait_until grep -q 'cma detected device removal' client
        wait_until grep -q IBV_EVENT_DEVICE_FATAL events
        wait_until grep -q 'DISCONNECT EVENT' 7000
        fakeverbs fault add node1/fake0; listed
        serve 7001; rping -c -V -C 3 -a 198.51.100.2 -p 7001"#;
    for isolation in ISOLATIONS {
        let outcome = Fabric::new("roce-pair").isolation(isolation).script(&[WATCH, script].concat());
        outcome.assert_success().assert_stdout("3\n0\n3\n");
    }
}

#[test]
fn rping_verifies_its_data_through_flaps_and_delay_and_hears_of_a_lost_address() {
    let script = r#"fakeverbs exec node2 -- rping -s -S 200 & wait_for_server $! status_has ':7174 '
        stdbuf -oL rping -c -v -V -S 200 -a 198.51.100.2 >client 2>&1 & client=$!
        has_more() { test "$(grep -c 'ping data' client)" -gt $(($1 + 3)); }
        goes_on() { wait_for_server $client has_more "$(grep -c 'ping data' client)"; }
        goes_on
        for fault in 'link-down node1' 'link-down node2' 'partition node1 node2'; do
            fakeverbs fault $fault --for 50ms; goes_on
        done
        fakeverbs fault delay all 2ms --rate 50%; goes_on
        fails grep -v 'ping data' client
        fakeverbs fault gid node1 3 none; wait_until grep -q RDMA_CM_EVENT_ADDR_CHANGE client"#;
    Fabric::new("roce-pair").file("client", "").script(script).assert_success().assert_bytes_crossed(
        "node1",
        "node2",
        20 * 200,
    );
}

#[test]
fn injected_rejection_and_time_out_strike_one_connection_request_each() {
    Fabric::new("ib-pair")
        .script(
            "rping -s & wait_for_server $! status_has ':7174 '
            fakeverbs fault cm-reject node1
            fakeverbs fault cm-reject node2 --nth 1
            fakeverbs fault cm-timeout all --nth 2
            ping() { fakeverbs exec node2 -- rping -c -V -C 3 -a 198.51.100.1; }
            fails ping; fails ping; ping",
        )
        .assert_success()
        .assert_printed("RDMA_CM_EVENT_REJECTED, error 28")
        .assert_printed("RDMA_CM_EVENT_UNREACHABLE, error -110")
        .assert_bytes_crossed("node2", "node1", 3 * 64);
}

#[test]
fn a_crashed_node_opens_no_device_until_it_boots() {
    let script = "fakeverbs fault crash node2; fails fakeverbs exec node2 -- ibv_devinfo
        fakeverbs fault boot node2; fakeverbs exec node2 -- ibv_devinfo";
    Fabric::new("ib-pair").script(script).assert_success().assert_printed("PORT_ACTIVE");
}

#[test]
fn a_topologys_faults_are_in_effect_from_the_start() {
    for isolation in ISOLATIONS {
        with_faults("'link-down node1', 'remove node2', 'fail-verb node1 reg_mr ENOMEM --nth 1'")
            .isolation(isolation)
            .script(
                "cat /sys/class/infiniband/fake0/ports/1/state /sys/class/net/ib0/operstate
                ip link show ib0 | grep -q NO-CARRIER || test $FAKEVERBS_ISOLATION = preload
                fakeverbs exec node2 -- ls /sys/class/infiniband
                fails ibv_rc_pingpong",
            )
            .assert_success()
            .assert_stdout("1: DOWN\ndown\n")
            .assert_printed("Couldn't register MR");
    }
}

#[test]
fn a_topologys_timed_faults_count_from_the_first_open_of_a_device() {
    // The LID fault is the clock: by its end the link's would be over, had it counted from the fabric's start.
    let script = "fakeverbs fault lid node1 0x77 --after 20ms
        wait_until grep -q 0x77 /sys/class/infiniband/fake0/ports/1/lid
        watch; wait_until grep -q PORT_ACTIVE events; grep -o 'IBV_[A-Z_]*' events";
    with_faults("'link-down node1 --after 1ms --for 1ms'")
        .script(&[WATCH, script].concat())
        .assert_success()
        .assert_stdout("IBV_EVENT_PORT_ERR\nIBV_EVENT_PORT_ACTIVE\n");
}

#[test]
fn clear_cancels_a_fault_that_is_yet_to_start() {
    let script = "fakeverbs fault clear; watch; fakeverbs fault lid node1 0x77 --after 20ms
        wait_until grep -q LID_CHANGE events; grep -o 'IBV_[A-Z_]*' events";
    let outcome = with_faults("'link-down node1 --after 1ms'").script(&[WATCH, script].concat());
    outcome.assert_success().assert_stdout("IBV_EVENT_LID_CHANGE\n");
}

#[test]
fn a_wrong_fault_in_a_topology_is_refused_with_its_line() {
    let fabric = with_faults("'heal',\n'link-down node3'");
    for command in ["fakeverbs check topology.toml", "fakeverbs run -f topology.toml -- echo ran"] {
        fabric
            .outside(command)
            .assert_code(2)
            .assert_stdout("")
            .assert_printed("topology.toml:2:")
            .assert_printed("node2");
    }
}

#[test]
fn a_timed_fault_restores_what_it_found_unless_a_later_one_took_over() {
    Fabric::new("ports-not-up")
        .script(
            "states() { echo $(fakeverbs status | awk '/^node/ { print $5 }'); }
            fakeverbs fault link-down node1/fake0/1 --for 1ms
            fakeverbs fault link-up node1/fake0/2 --for 1ms
            fakeverbs fault link-up node2/fake0/1 --for 300ms
            fakeverbs fault link-up node2/fake0/1
            fakeverbs fault --after 310ms link-up node2/fake0/2
            wait_until status_has '^node2 +fake0 +2 .* active'; states",
        )
        .assert_success()
        .assert_stdout("down init active active\n");
}

#[test]
fn a_refused_fault_lists_the_choices_and_changes_nothing() {
    let script = "fakeverbs status >before; watch
        fails fakeverbs fault link-dwon node1/fake0/1
        fails fakeverbs fault link-down node1/fake0/2
        fails fakeverbs fault link-down node1/fake0/1 --for soon
        fails fakeverbs fault fail-verb node1 query_port EWHAT
        fails fakeverbs fault lid node1 $(fakeverbs exec node2 -- cat /sys/class/infiniband/fake0/ports/1/lid)
        fakeverbs status | diff before -; ibv_devinfo >/dev/null; fails grep IBV_EVENT events";
    Fabric::new("ib-pair")
        .script(&[WATCH, script].concat())
        .assert_success()
        .assert_printed("the choices are: link-down, link-up")
        .assert_printed("the choices are: node1/fake0/1\n")
        .assert_printed("\"soon\" is no duration")
        .assert_printed("EINVAL, ENFILE")
        .assert_printed("belongs to node2/fake0/1");
    Fabric::new("ib-pair").outside("fakeverbs fault heal").assert_code(2).assert_printed("no fabric");
}

#[test]
fn status_lists_live_queue_pairs_with_state_and_peer() {
    Fabric::new("ib-pair")
        .script(
            r#"qps() { fakeverbs status | awk '$4 == "RC" { print $1, $5, $7; qpn[$1] = $3; peer[$1] = $8 }
                END { if (peer["node2"]) print qpn["node1"] == peer["node2"] && qpn["node2"] == peer["node1"] }'; }
            ibv_rc_pingpong -e -n 1000000000 >/dev/null & server=$!
            wait_for_server $server listens_on_tcp node1 18515; qps
            fakeverbs exec node2 -- ibv_rc_pingpong -e -n 1000000000 node1 >/dev/null & client=$!
            wait_until status_has '^node2 .* RTS'; qps
            kill -STOP $server; kill $client; kill -KILL $server; wait_until fails status_has ' RC ' 2>/dev/null"#,
        )
        .assert_success()
        .assert_stdout("node1 INIT -\nnode1 RTS node2/fake0/1\nnode2 RTS node1/fake0/1\n1\n");
}

#[test]
fn the_guide_to_testing_a_reconnect_path_works_as_written() {
    let page = std::fs::read_to_string(support::source("docs/faults.md")).unwrap();
    let guide = page.split_once("## Testing a reconnect path").unwrap().1;
    let mut blocks = guide.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let (script, command) = (blocks.next().unwrap(), blocks.next().unwrap());
    let outcome = Fabric::new("ib-pair").file("reconnect.sh", script).outside(command);
    outcome.assert_success().assert_printed("RETRY_EXC_ERR: a fault was injected").assert_printed("reconnected");
}
