//! AWS EFA: stock clients move bytes over SRD, in any order, and what the card lacks is refused.

mod support;

use std::time::Duration;

use support::{Fabric, Listening, source};

/// The fixture without and with `--chaos`.
fn both() -> [Fabric; 2] {
    [Fabric::new("efa-pair"), Fabric::new("efa-pair").flags(&["--chaos"])]
        .map(|it| it.deadline(Duration::from_secs(120)))
}

fn with_cases(fabric: Fabric) -> Fabric {
    fabric.client_with("efa", "cc", &["rig.c", "-libverbs", "-lefa", "-pthread"])
}

#[test]
fn srd_has_the_cards_statuses_and_addresses() {
    for fabric in both().into_iter().chain([Fabric::new("efa-pair").flags(&["--strict", "--trace", "/dev/null"])]) {
        with_cases(fabric).script("efa").assert_success().assert_bytes_crossed("node1", "node2", 65536);
    }
}

#[test]
fn a_program_that_assumes_order_fails_under_chaos() {
    let [plain, chaotic] = both().map(|fabric| with_cases(fabric).script("efa --only assumes_order"));
    plain.assert_success();
    chaotic.assert_failure().assert_printed("the messages came in another order");
}

#[test]
fn perftest_sends_and_reads() {
    for (test, from, to) in [("ib_send_bw", "node2", "node1"), ("ib_read_bw", "node1", "node2")] {
        let command = format!("{test} -c SRD -x 0 -F -s 4096 -n 200");
        for fabric in both() {
            let outcome = fabric.pair(&command, Listening::Tcp(18515), &format!("{command} node1"));
            outcome.assert_success().assert_bytes_crossed(from, to, 200 * 4096);
        }
    }
}

fn libfabric_checks_all_sizes(fabric: Fabric) {
    let command = "FI_EFA_ENABLE_SHM_TRANSFER=0 fi_pingpong -p efa -e rdm -c -I 2 -S all";
    let outcome = fabric.pair(command, Listening::Tcp(47592), &format!("{command} node1"));
    outcome.assert_success().assert_bytes_crossed("node2", "node1", 8 << 20);
}

#[test]
fn libfabric_passes() {
    both().into_iter().for_each(libfabric_checks_all_sizes);
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_newest_libfabric_passes() {
    both().map(|fabric| fabric.conda("newest")).into_iter().for_each(libfabric_checks_all_sizes);
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_newest_ucx_passes() {
    for fabric in both() {
        let fabric = fabric.conda("newest").env("UCX_TLS", "srd");
        let outcome =
            fabric.pair("ucx_perftest", Listening::Tcp(13337), "ucx_perftest node1 -t tag_bw -s 65536 -n 100 -w 1");
        outcome.assert_success().assert_bytes_crossed("node2", "node1", 100 * 65536);
    }
}

#[test]
fn open_mpi_runs_over_libfabric() {
    for fabric in both() {
        fabric
            .client_with("mpi_collectives", "mpicc.openmpi", &["-O2"])
            .script("mpirun.openmpi --host node1,node2 --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include efa bin/mpi_collectives")
            .assert_success()
            .assert_printed("up to 1048576 bytes are correct on 2 ranks on 2 hosts")
            .assert_bytes_crossed("node1", "node2", 2 << 20);
    }
}

#[test]
fn rdma_cores_tests_pass() {
    let outcome = Fabric::new("efa-pair").deadline(Duration::from_secs(120)).script(
        "cp -r /usr/share/doc/rdma-core/tests .; rm tests/test_mlx5_*; gunzip tests/*.gz
        /usr/bin/python3 tests/run_tests.py -v --dev efa_0 -k test_efadv -k test_efa_srd",
    );
    outcome.assert_success().assert_printed("\nOK\n").assert_bytes_crossed("node1", "node1", 10_000);
}

#[test]
fn rc_is_refused_with_the_reason_and_ud_works() {
    let fabric = Fabric::new("efa-pair").flags(&["--explain"]);
    fabric
        .script("fails ibv_rc_pingpong -g 0")
        .assert_success()
        .assert_printed("Couldn't create QP")
        .assert_printed("SRD");
    let outcome = fabric.pair("ibv_ud_pingpong -g 0 -n 10", Listening::Tcp(18515), "ibv_ud_pingpong -g 0 -n 10 node1");
    outcome.assert_success().assert_bytes_crossed("node2", "node1", 10 * 1024);
}

#[test]
fn the_first_generation_has_no_rdma() {
    Fabric::from_toml("[[node]]\nname = 'node1'\n[[node.device]]\nmodel = 'efa'\nefa_rdma = 'none'")
        .client_with("efa", "cc", &["rig.c", "-libverbs", "-lefa", "-pthread"])
        .script("fails efa --only assumes_order")
        .assert_success()
        .assert_printed("Operation not supported");
}

#[test]
fn another_drivers_objects_go_to_libefa() {
    let code = std::fs::read_to_string(source("tests/clients/efa_stand_in.c")).unwrap();
    Fabric::new("efa-pair")
        .file("both.c", code)
        .script(
            "cc -Wall -Werror -DLIBRARY -shared -fPIC both.c -o libefa.so.1
            cc -Wall -Werror both.c ./libefa.so.1 -o ask; ./ask",
        )
        .assert_success()
        .assert_stdout("0 1024\n");
}
