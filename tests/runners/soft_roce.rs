//! The `soft-roce` fixture gives a suite what it assumes of `rxe0` on `eth0`.

use crate::support::{Fabric, ISOLATIONS, Listening};

#[test]
fn the_device_and_its_gid_table_are_soft_roces() {
    let script = r"ibv_devinfo -v | tr -s '\t ' ' ' | grep -E 'hca_id|active_mtu|GID\[' | sed 's/fe80:[0-9a-f:]*/LOCAL/'
        cat /sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/1";
    for isolation in ISOLATIONS {
        Fabric::new("soft-roce").isolation(isolation).script(script).assert_stdout(
            "hca_id: rxe0\n active_mtu: 1024 (3)\n GID[ 0]: LOCAL, RoCE v2\n GID[ 1]: ::ffff:198.51.100.1, RoCE v2\neth0\n",
        );
    }
}

#[test]
fn both_gid_indices_reach_the_second_host() {
    for index in [0, 1] {
        let command = format!("ibv_rc_pingpong -d rxe0 -g {index} -c -n 10");
        Fabric::new("soft-roce")
            .pair(&command, Listening::Tcp(18515), &format!("{command} 198.51.100.1"))
            .assert_success()
            .assert_bytes_crossed("node2", "node1", 10 * 4096);
    }
}

#[test]
fn a_host_connects_to_itself_by_its_netdevs_address() {
    let script = r#"address=$(ip -4 -o address show eth0 | grep -oP 'inet \K[0-9.]+')
        rping -s -C 3 -a $address & wait_for_server $! status_has ':7174 '
        rping -c -V -C 3 -a $address; wait $!"#;
    for isolation in ISOLATIONS {
        let outcome = Fabric::new("soft-roce").isolation(isolation).script(script);
        outcome.assert_success().assert_bytes_crossed("node1", "node1", 3 * 64);
    }
}
