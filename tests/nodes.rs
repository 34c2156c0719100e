//! What a node looks like from inside.

mod support;

use support::{Fabric, ISOLATIONS};

const TWO_NETWORKS: &str = r#"
[[node]]
name = "node[1-2]"
[[node.device]]
name = "fake0"
[[node.device.port]]
link = "roce"
netdev = "ens4"
mtu = 9000
addresses = ["198.51.100.{n}/24", "2001:db8::{n}/64"]

[[node]]
name = "node3"
[[node.device]]
name = "fake0"
[[node.device.port]]
link = "roce"
network = "other"
addresses = ["198.51.100.3/24"]
"#;

/// `answers ADDRESS`: whether a host there refuses a connection, which only one that is reachable does.
const ANSWERS: &str = r#"answers() { timeout "${2:-30}" bash -c ": >/dev/tcp/$1/9" 2>&1 | grep -q refused; }
"#;

#[test]
fn each_node_is_a_host_of_its_own_and_the_user_keeps_their_uid() {
    for isolation in ISOLATIONS {
        Fabric::new("ib-pair")
            .isolation(isolation)
            .script(
                r#"hostname; fakeverbs exec node2 -- hostname
                getent hosts node2 | tr -s ' '
                test "$(id -u)" != 0
                test "$(fakeverbs exec node2 -- id -u)" = "$(stat -c %u .)"
                boot=/proc/sys/kernel/random/boot_id
                test "$(cat $boot)" != "$(fakeverbs exec node2 -- cat $boot)"
                test "$(cat $boot)" = "$(fakeverbs exec node1 -- cat $boot)""#,
            )
            .assert_success()
            .assert_stdout("node1\nnode2\n192.0.2.2 node2\n");
    }
}

#[test]
fn nodes_share_neither_dev_shm_nor_system_v_objects() {
    Fabric::new("ib-pair")
        .script(
            r#"touch /dev/shm/segment; ipcmk -M 4096
            fakeverbs exec node1 -- test -e /dev/shm/segment
            fakeverbs exec node2 -- test ! -e /dev/shm/segment
            test "$(wc -l </proc/sysvipc/shm) $(fakeverbs exec node2 -- cat /proc/sysvipc/shm | wc -l)" = "2 1""#,
        )
        .assert_success();
}

#[test]
fn the_kernels_netdevs_agree_with_sysfs_and_have_the_topologys_addresses() {
    Fabric::from_toml(TWO_NETWORKS)
        .script(
            r#"for netdev in eth0 ens4; do
                cd /sys/class/net/$netdev
                ip -o link show $netdev | grep "^$(cat ifindex): .* mtu $(cat mtu) .* state UP .* $(cat address) "
            done
            ip -o address show ens4"#,
        )
        .assert_success()
        .assert_printed("mtu 9000")
        .assert_printed("inet 198.51.100.1/24")
        .assert_printed("inet6 2001:db8::1/64")
        .assert_not_printed("tentative");
}

#[test]
fn an_unused_node_answers_on_its_own_networks_only() {
    Fabric::from_toml(TWO_NETWORKS)
        .script(&format!(
            r#"{ANSWERS}answers 2001:db8::2; answers 198.51.100.2; answers node3
            fails answers 198.51.100.3 0.3
            test ! -e "$FAKEVERBS_FABRIC/nodes/node2""#
        ))
        .assert_success();
}

#[test]
fn link_down_takes_the_netdevs_carrier_until_link_up() {
    Fabric::from_toml(TWO_NETWORKS)
        .script(&format!(
            r#"{ANSWERS}answers 198.51.100.2
            fakeverbs fault link-down node2/fake0/1
            fakeverbs exec node2 -- ip link show ens4 | grep NO-CARRIER
            fails answers 198.51.100.2 0.3
            answers node2
            fakeverbs fault link-up node2/fake0/1
            answers 198.51.100.2"#
        ))
        .assert_success();
}

#[test]
fn a_removed_device_leaves_sys_and_dev_and_comes_back() {
    Fabric::new("ib-pair")
        .script(
            "show() { echo $(ls /sys/class/infiniband /dev/infiniband | grep -e fake -e uverbs); }
            show; fakeverbs fault remove node1/fake0
            show; fakeverbs fault add node1/fake0
            show; test -c /dev/infiniband/uverbs0; cat /sys/class/infiniband/fake0/ports/1/state",
        )
        .assert_success()
        .assert_stdout("uverbs0 fake0\n\nuverbs0 fake0\n4: ACTIVE\n");
}

#[test]
fn the_emulated_trees_cannot_be_written() {
    Fabric::new("ib-pair")
        .script(
            "fails touch /dev/infiniband/new; fails rm /sys/class/infiniband/fake0; test -w /dev/infiniband/uverbs0",
        )
        .assert_success();
}

#[test]
fn the_rest_of_the_hosts_sys_and_dev_stays_usable() {
    let fabric = Fabric::new("ib-pair");
    let script = "cat /sys/devices/system/cpu/online; ls /sys/fs/cgroup /sys/class/mem/null/
        head -c 3 /dev/zero | wc -c; script -qec 'test -t 0 && echo terminal' /dev/null";
    let on_host = fabric.outside(script);
    fabric.script(script).assert_success().assert_printed("terminal").assert_stdout(&on_host.stdout);
}

#[test]
fn a_crash_kills_the_processes_of_that_node_alone() {
    for isolation in ISOLATIONS {
        Fabric::new("ib-pair")
            .isolation(isolation)
            .script(
                r#"sleep 600 & ours=$!
                fakeverbs exec node2 -- bash -c 'setsid sleep 600 & echo $! >orphan; exec sleep 600' & theirs=$!
                wait_until test -s orphan
                fakeverbs fault crash node2
                wait $theirs || echo "exit $?"
                wait_until test ! -e "/proc/$(cat orphan)"
                kill $ours"#,
            )
            .assert_success()
            .assert_stdout("exit 137\n");
    }
}

#[test]
fn thirty_two_nodes_reach_each_other_without_learned_neighbours() {
    Fabric::from_toml("[[node]]\nname = 'node[1-32]'\n[[node.device]]\nname = 'fake0'\n")
        .file(
            "visit",
            "for n in {1..32}; do : >/dev/tcp/node$n/9; done 2>&1 | grep -c 'connect: .*refused'; ip -4 neighbour",
        )
        .script(
            "for n in {1..32}; do fakeverbs exec node$n -- bash visit >visit-$n & done; wait
            cat visit-* | awk '{ print $NF }' | sort | uniq -c | tr -s ' '",
        )
        .assert_success()
        .assert_stdout(" 32 32\n 992 PERMANENT\n");
}

#[test]
fn a_fabric_starts_inside_another() {
    for isolation in ISOLATIONS {
        Fabric::new("ib-pair")
            .isolation(isolation)
            .script("fakeverbs run -f roce-pair --node node2 -- sh -c 'hostname; cat /sys/class/infiniband/*/ports/1/link_layer'")
            .assert_success()
            .assert_stdout("node2\nEthernet\n");
    }
}
