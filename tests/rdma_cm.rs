//! Stock librdmacm and its example programs, between two nodes.

mod support;

use support::{Fabric, Listening};

const LINKS: [&str; 3] = ["ib-pair", "roce-pair", "iwarp-pair"];
const DATAGRAM_LINKS: [&str; 2] = ["ib-pair", "roce-pair"];
const NEWEST: &str = "rdma-core-65.0";

/// A server's command, its port, its client's command, and the payload that the client sends at least.
type Example = (&'static str, u16, &'static str, u64);

const CONNECTED: [Example; 6] = [
    ("rping -s -V -C 10 -S 4096", 7174, "rping -c -a 198.51.100.1 -V -C 10 -S 4096", 10 * 4096),
    ("ucmatose -c 4 -C 10 -S 100", 7471, "ucmatose -s 198.51.100.1 -c 4 -C 10 -S 100", 4 * 10 * 100),
    ("ucmatose -m", 7471, "ucmatose -m -s 198.51.100.1", 10 * 100),
    ("rdma_server", 7471, "rdma_client -s 198.51.100.1", 16),
    ("rstream -T v -T b -S 70000 -C 5 -I 2", 7471, "rstream -s 198.51.100.1 -T v -T b -S 70000 -C 5 -I 2", 700_000),
    ("ib_write_bw -R -F -n 50 -s 4096", 18515, "ib_write_bw -R -F -n 50 -s 4096 198.51.100.1", 50 * 4096),
];

#[track_caller]
fn moves_data(fabric: &Fabric, (server, port, client, bytes): Example) {
    fabric.pair(server, Listening::RdmaCm(port), client).assert_success().assert_bytes_crossed("node2", "node1", bytes);
}

/// The conda programs find their own libraries; perftest is Debian's, and is pointed at them.
fn with_rdma_core(fixture: &str, release: &str) -> Fabric {
    Fabric::new(fixture).conda(release).env("LD_LIBRARY_PATH", support::conda(release).join("lib"))
}

fn datagrams_move(fabric: &Fabric) {
    moves_data(fabric, ("udaddy -C 10 -S 100", 7174, "udaddy -s 198.51.100.1 -C 10 -S 100", 1000));
    let receiver = "stdbuf -oL mckey -m 239.1.1.1 -b 198.51.100.1 -C 10 -S 100";
    let sender = "mckey -m 239.1.1.1 -b 198.51.100.2 -C 10 -S 100 -s";
    let outcome = fabric.pair(receiver, Listening::Printed("joined dgid"), sender);
    outcome.assert_success().assert_printed("data transfers complete").assert_bytes_crossed("node2", "node1", 1000);
}

#[test]
fn connected_examples_move_data_on_every_link() {
    for fabric in LINKS.map(Fabric::new) {
        CONNECTED.into_iter().for_each(|example| moves_data(&fabric, example));
    }
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn connected_examples_move_data_with_the_newest_librdmacm() {
    for fabric in LINKS.map(|fixture| with_rdma_core(fixture, NEWEST)) {
        CONNECTED.into_iter().for_each(|example| moves_data(&fabric, example));
    }
}

#[test]
fn an_xrc_client_sends_inline_without_asking_for_room() {
    moves_data(&Fabric::new("ib-pair"), ("rdma_xserver -c x", 7471, "rdma_xclient -c x -s 198.51.100.1", 16));
}

/// Its structures are shorter, and it calls `__fxstat`.
#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_oldest_librdmacm_connects() {
    moves_data(&with_rdma_core("roce-pair", "rdma-core-28.9"), CONNECTED[0]);
}

/// mckey sleeps for three seconds, so the links run side by side.
#[test]
fn datagrams_reach_a_service_and_a_group() {
    std::thread::scope(|scope| {
        for fixture in DATAGRAM_LINKS {
            scope.spawn(move || datagrams_move(&Fabric::new(fixture)));
        }
    });
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn datagrams_reach_a_service_and_a_group_with_the_newest_librdmacm() {
    std::thread::scope(|scope| {
        for fixture in DATAGRAM_LINKS {
            scope.spawn(move || datagrams_move(&with_rdma_core(fixture, NEWEST)));
        }
    });
}

#[test]
fn a_program_connects_its_own_queue_pair() {
    for fixture in ["ib-pair", "gid-holes", "grh-required"] {
        moves_data(&Fabric::new(fixture), ("rping -s -q -V -C 3", 7174, "rping -c -q -a 198.51.100.1 -V -C 3", 3 * 64));
    }
}

#[test]
fn ipv6_connects() {
    let topology = "[[node]]
        name = 'node[1-2]'
        device = [{ name = 'fake0', port = [{ link = 'roce', addresses = ['2001:db8::{n}/64'] }] }]";
    moves_data(
        &Fabric::from_toml(topology),
        ("rping -s -a :: -V -C 3", 7174, "rping -c -a 2001:db8::1 -V -C 3", 3 * 64),
    );
}

#[test]
fn a_gid_connects_where_no_ip_address_does() {
    let gid = "$(fakeverbs exec node1 -- cat /sys/class/infiniband/mlx4_0/ports/1/gids/0)";
    let (server, client) = (format!("ucmatose -f gid -b {gid}"), format!("ucmatose -f gid -s {gid}"));
    let fabric = Fabric::new("back-to-back");
    fabric
        .pair(&server, Listening::RdmaCm(7471), &client)
        .assert_success()
        .assert_bytes_crossed("node2", "node1", 1000);
    fabric.script("rping -c -a 198.51.100.2").assert_failure().assert_printed("Network is unreachable");
}

#[test]
fn an_alias_connects_from_another_node_and_from_the_same() {
    let fabric = Fabric::new("iwarp-alias");
    moves_data(&fabric, ("rping -s -a 203.0.113.1 -V -C 3", 7174, "rping -c -a 203.0.113.1 -V -C 3", 3 * 64));
    let own_node = "fakeverbs exec node1 -- rping -c -I 198.51.100.1 -a 203.0.113.1 -V -C 3";
    fabric.pair("rping -s -V -C 3", Listening::RdmaCm(7174), own_node).assert_success();
}

#[test]
fn no_listener_is_rejected_with_the_links_status() {
    for (fixture, status) in LINKS.into_iter().zip([8, 8, -libc::ECONNREFUSED]) {
        let outcome = Fabric::new(fixture).flags(&["--explain"]).script("rping -c -a 198.51.100.2");
        outcome.assert_failure().assert_printed(&format!("RDMA_CM_EVENT_REJECTED, error {status}\n"));
        outcome.assert_printed("nothing on node2 listens on port 7174");
    }
}

#[test]
fn an_address_without_a_device_fails_and_is_explained() {
    let fabric = Fabric::new("roce-pair").flags(&["--explain"]);
    for (command, symptom, cause) in [
        ("rping -c -a node2", "RDMA_CM_EVENT_ADDR_ERROR, error -19", "eth0, which has no RDMA device"),
        ("rping -s -a 192.0.2.1", "rdma_bind_addr: No such device", "eth0, which has no RDMA device"),
        ("rping -c -a 203.0.113.9", "rdma_resolve_addr: Network is unreachable", "no route to 203.0.113.9"),
        ("rping -c -a 127.0.0.1", "rdma_resolve_route: No such device", "addresses of node1 are 198.51.100.1/24"),
    ] {
        fabric.script(command).assert_failure().assert_printed(symptom).assert_printed(cause);
    }
}

#[test]
fn a_killed_peer_disconnects() {
    for fixture in LINKS {
        let script = "rping -s 2>server & server=$!
            wait_until status_has ':7174 '
            fakeverbs exec node2 -- sh -c 'echo $$ >pid; exec stdbuf -oL rping -c -v -a 198.51.100.1' >pings &
            wait_until test -s pings
            kill -KILL $(cat pid)
            wait_until grep -q 'server DISCONNECT EVENT' server";
        Fabric::new(fixture).script(script).assert_success();
    }
}

/// One test for each case of `cm_channel.c`.
macro_rules! channel_tests {
    ($($test:ident: $case:literal,)+) => {$(
        #[test]
        fn $test() {
            Fabric::new("ib-pair").client("cm_channel").script(concat!("cm_channel ", $case)).assert_success();
        }
    )+};
}

channel_tests! {
    a_channel_is_readable_exactly_while_events_wait: "readiness",
    migration_takes_readiness_along: "migration",
    each_waiting_thread_gets_one_event: "threads",
    a_thread_that_polled_gets_the_event_of_an_id_that_is_being_destroyed: "polling_thread",
    a_stalled_event_thread_does_not_hold_up_destruction: "stalled_thread",
    a_waiting_thread_can_be_cancelled: "cancellation",
    a_signal_interrupts_the_wait_unless_it_restarts: "signals",
    a_channel_lives_as_long_as_any_copy_of_it: "inheritance",
    a_path_record_comes_back_as_it_was_set: "own_path",
    the_commands_from_before_af_ib_work: "old_commands",
    a_malformed_command_gets_the_kernels_errno: "bad_commands",
}

#[test]
fn a_dead_supervisor_is_an_error_not_a_hang() {
    let script = r#"eval "$(fakeverbs up)"
        supervisor=$(fakeverbs status --json | sed -n 's/.*"supervisor_pid": \([0-9]*\).*/\1/p')
        cm_channel orphan >out & client=$!
        wait_for_server $client grep -q waiting out
        kill -KILL "$supervisor"
        wait $client"#;
    Fabric::new("ib-pair").client("cm_channel").outside(script).assert_success();
}

/// What `clients/credentials.c` prints on Linux 6.1 with Soft-RoCE: verbs always work, and so does a new channel.
#[test]
fn a_channel_serves_only_the_credentials_that_opened_it() {
    let kept = ["nothing", "another thread", "dup", "parent of a fork", "seteuid to itself", "setegid to itself"];
    let lost = ["fork", "exec", "setuid to itself", "setgid to itself", "setreuid to itself", "capset to the same"];
    let outcome = Fabric::new("roce-pair").flags(&["--explain"]).client("credentials").script("credentials");
    for (changes, result) in [(&kept[..], "ok"), (&["failed setuid"], "ok"), (&lost, "EACCES")] {
        for change in changes {
            let verbs = if *change == "exec" { "closed" } else { "ok" };
            let line = format!("{change}: create_id {result}, get_event {result}, new channel ok, verbs {verbs}");
            assert!(outcome.stdout.lines().any(|printed| printed == line), "no {line:?} in {outcome}");
        }
    }
    outcome.assert_success().assert_printed("EACCES: the event channel was opened with other credentials");
}
