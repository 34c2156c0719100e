//! The verbs behave as a ConnectX's do. The cases are in `clients/verbs_*.c`, and each program runs on both link
//! types. A case whose name ends in `_on_infiniband` or `_on_roce` runs on that link alone. One that ends in
//! `_without_chaos` relies on more than a card promises.

mod support;

use support::Fabric;

/// The devices of each node: a name, more keys for the device, and more for its port.
const DEVICES: [(&str, &str, &str); 5] = [
    ("fake0", "", ""),
    ("fake1", "", ""),
    ("apart", "", "network = 'apart'"),
    ("unplugged", "", "state = 'down'"),
    (
        "small",
        "limits = { max_qp = 3, max_cq = 4, max_pd = 3, max_mr = 3, max_mw = 2, max_ah = 2, max_srq = 2, \
         max_mcast_grp = 2, max_msg_sz = 8192, max_mr_size = 65536, atomic_cap = 'none', xrc = false, \
         on_demand_paging = false }",
        "",
    ),
];

fn topology(link: &str) -> String {
    let pkeys = if link == "infiniband" { "pkeys = [0xffff, 0x8001, 0x0001, 0x8002]" } else { "" };
    let devices = DEVICES.iter().enumerate().map(|(index, (name, device, port))| {
        let address = format!("198.51.100.{{n+{}}}/24", 10 * index);
        format!(
            "[[node.device]]\nname = '{name}'\n{device}\n\
             [[node.device.port]]\nlink = '{link}'\naddresses = ['{address}']\n{pkeys}\n{port}\n"
        )
    });
    format!("[[node]]\nname = 'node[1-2]'\n{}", String::from_iter(devices))
}

fn with_cases(fabric: Fabric, program: &str) -> Fabric {
    fabric.client_with(program, "cc", &["rig.c", "-Wl,--as-needed", "-libverbs", "-lrdmacm", "-pthread"])
}

/// With a trace the supervisor executes every request; without one the posting thread does what it can. Under
/// `--chaos` requests are packets.
fn passes(program: &str) {
    for (link, other, flags) in [
        ("infiniband", "roce", &[][..]),
        ("roce", "infiniband", &[]),
        ("infiniband", "roce", &["--trace", "/dev/null"]),
        ("roce", "infiniband", &["--chaos"]),
    ] {
        let lenient = if flags == ["--chaos"] { "'-*_without_chaos'" } else { "" };
        with_cases(Fabric::from_toml(&topology(link)), program)
            .flags(flags)
            .script(&format!("# {link} {flags:?}\nRIG_DEVICE_B=fake1 {program} '-*_on_{other}' {lenient}"))
            .assert_success();
    }
}

#[test]
fn requests_move_their_bytes_in_order() {
    passes("verbs_transfers");
}

#[test]
fn failures_have_the_hardwares_status_event_and_state() {
    passes("verbs_failures");
}

#[test]
fn queues_fill_flush_and_notify() {
    passes("verbs_queues");
}

#[test]
fn unreliable_transports_deliver_or_drop_silently() {
    passes("verbs_unreliable");
}

#[test]
fn regions_and_windows_open_what_they_name() {
    passes("verbs_memory");
}

#[test]
fn objects_are_checked_limited_and_kept_while_in_use() {
    passes("verbs_objects");
}

#[test]
fn processes_share_queues_fork_and_stay_passive() {
    passes("verbs_processes");
}

#[test]
fn a_drained_queue_pair_moves_to_another_port() {
    let topology = "[[node]]\nname = 'node1'\ndevice = [{ name = 'fake0', port = [{}, {}] }]";
    let outcome =
        with_cases(Fabric::from_toml(topology), "verbs_queues").script("verbs_queues --only change_port_in_sqd");
    let ports = &outcome.assert_success().status().nodes[0].devices[0].ports;
    let traffic: Vec<_> = ports.iter().map(|port| (port.tx_bytes, port.rx_bytes)).collect();
    assert_eq!(traffic, [(100 + 4000, 100 + 2000), (2000, 4000)]);
}

#[test]
fn iwarp_has_its_own_restrictions() {
    with_cases(Fabric::new("iwarp-pair"), "verbs_iwarp").script("verbs_iwarp").assert_success();
}

#[test]
fn a_small_send_and_its_receive_make_no_system_call() {
    with_cases(Fabric::new("ib-pair"), "verbs_processes")
        .script("verbs_processes --only ping_without_system_calls")
        .assert_success()
        .assert_bytes_crossed("node1", "node2", 8 * 1000)
        .assert_bytes_crossed("node2", "node1", 8 * 1000);
}
