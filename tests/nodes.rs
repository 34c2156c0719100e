//! What a node looks like from inside.

mod support;

use support::{Fabric, ISOLATIONS};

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
