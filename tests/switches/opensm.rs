//! Debian's OpenSM as the only subnet manager.

use std::time::Duration;

use crate::support::trees::fat_tree;
use crate::support::{Fabric, Isolation};

const SET_UP: &str = "export OSM_CACHE_DIR=$PWD OSM_TMP_DIR=$PWD
    state() { fakeverbs exec $1 -- cat /sys/class/infiniband/mlx5_0/ports/1/state; }
    is_up() { grep -qs 'SUBNET UP' log; }\n";

fn unmanaged(tree: &str) -> Fabric {
    Fabric::from_toml(&format!("subnet_manager = 'external'\n{tree}")).deadline(Duration::from_secs(180))
}

#[test]
fn it_brings_648_hosts_up_with_minhop_and_with_ftree() {
    for (engine, isolation) in [("minhop", Isolation::Mount), ("ftree", Isolation::Preload)] {
        let outcome = unmanaged(&fat_tree(36, 18, 18)).isolation(isolation).script(&format!(
            "{SET_UP} state node648; opensm -o -R {engine} -f $PWD/log >/dev/null; is_up; state node648
            grep -e ERR -e 'tables configured' log >&2
            fakeverbs exec node648 -- ibv_rc_pingpong -c >/dev/null &
            wait_until listens_on_tcp node648 18515; ibv_rc_pingpong -c node648 >/dev/null; wait"
        ));
        outcome.assert_success().assert_stdout("2: INIT\n4: ACTIVE\n").assert_not_printed("ERR");
        outcome
            .assert_printed(&format!("{engine} tables configured"))
            .assert_bytes_crossed("node1", "node648", 4_096_000);
    }
}

#[test]
fn its_partitions_reach_the_ports_and_it_answers_queries_itself() {
    let outcome =
        unmanaged(&fat_tree(2, 2, 2)).file("partitions", "Default=0x7fff,ipoib:ALL=full;\nblue=0x42:ALL=full;\n");
    let outcome = outcome.script(&format!(
        "{SET_UP} opensm -P $PWD/partitions -d2 -f $PWD/log >/dev/null & wait_until is_up
        fakeverbs exec node4 -- cat /sys/class/infiniband/mlx5_0/ports/1/pkeys/1
        fakeverbs exec node4 -- saquery | grep -c 'NodeRecord dump'
        fakeverbs exec node4 -- sminfo | grep -o SMINFO_MASTER
        fakeverbs exec node4 -- rping -s -C 3 2>/dev/null &
        wait_until status_has :7174; rping -c -C 3 -a 100.64.0.4 2>/dev/null"
    ));
    outcome.assert_success().assert_stdout("0x8042\n8\nSMINFO_MASTER\n").assert_bytes_crossed("node1", "node4", 3 * 64);
}

/// The spine that dies is the one that the job's packets take. OpenSM sweeps only when a trap tells it to.
#[test]
fn an_mpi_job_outlives_a_spine_on_the_new_routes() {
    let fabric = unmanaged(&fat_tree(2, 2, 2)).client_with("mpi_until", "mpicc.openmpi", &[]);
    let outcome = fabric.script(&format!(
        "{SET_UP} opensm -s 0 -d2 -f $PWD/log >/dev/null & wait_until is_up
        spine() {{ ibtracert $(for n in 1 4; do fakeverbs exec node$n -- cat /sys/class/infiniband/*/ports/1/lid; done) | grep -o 'spine[12]'; }}
        mpirun.openmpi --host node1,node4 --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \\
            -x UCX_TLS=rc_v,self mpi_until &
        wait_until test -e started
        first=$(spine); fakeverbs fault switch-down $first; touch stop; wait $!
        test $(spine) != $first"
    ));
    outcome.assert_success().assert_printed("100 more rounds").assert_bytes_crossed("node1", "node4", 100 * 65536);
}
