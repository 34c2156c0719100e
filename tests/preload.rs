//! Stock clients and tools on a machine that forbids namespaces and capabilities.

mod support;

use std::time::Duration;

use support::{Fabric, Listening};

const PINGPONG_BYTES: u64 = 20 * 4096;

fn machine(fixture: &str) -> Fabric {
    Fabric::new(fixture).without_namespaces().deadline(Duration::from_secs(120))
}

/// Runs `command` as the server, then with `server` after it as the client, and checks the bytes that this sends.
#[track_caller]
fn moves_bytes(fabric: &Fabric, command: &str, port: u16, server: &str, bytes: u64) {
    let outcome = fabric.pair(command, Listening::Tcp(port), &format!("{command} {server}"));
    outcome.assert_success().assert_bytes_crossed("node2", "node1", bytes);
    assert_eq!(outcome.status().isolation, "preload");
}

/// The ping-pong, with `wrapper` before both sides.
#[track_caller]
fn pingpong_under(fabric: &Fabric, wrapper: &str) {
    moves_bytes(fabric, &format!("{wrapper} ibv_rc_pingpong -c -e -n 20"), 18515, "node1", PINGPONG_BYTES);
}

#[test]
fn ibstat_shows_an_active_port() {
    let outcome = machine("ib-pair").script("fails unshare -U true; grep CapBnd /proc/self/status; ibstat");
    outcome.assert_success().assert_printed("CapBnd:\t0000000000000000");
    outcome.assert_printed("CA 'fake0'").assert_printed("State: Active");
}

#[test]
fn pingpong_reaches_node2_by_name() {
    let script = "fakeverbs exec node2 -- ibv_rc_pingpong -c -n 20 &
        wait_for_server $! listens_on_tcp node2 18515
        ibv_rc_pingpong -c -n 20 node2
        wait $!";
    let outcome = machine("ib-pair").script(script);
    outcome.assert_success().assert_not_printed("invalid data");
    outcome.assert_bytes_crossed("node1", "node2", PINGPONG_BYTES).assert_bytes_crossed(
        "node2",
        "node1",
        PINGPONG_BYTES,
    );
}

#[test]
fn rping_connects_through_the_connection_manager() {
    let (server, client) = ("rping -s -V -C 10 -S 4096", "rping -c -a 198.51.100.1 -V -C 10 -S 4096");
    let outcome = machine("roce-pair").pair(server, Listening::When("fakeverbs status --json | grep -q :7174"), client);
    outcome.assert_success().assert_bytes_crossed("node2", "node1", 10 * 4096);
}

#[test]
fn fi_pingpong_moves_data() {
    for provider in ["-p verbs -e msg -d fake0", "-p 'verbs;ofi_rxm' -e rdm"] {
        moves_bytes(&machine("roce-pair"), &format!("fi_pingpong {provider} -c -I 10 -S 4096"), 47592, "node1", 40960);
    }
}

/// No transport is named, so UCX would take shared memory if the nodes looked like one host.
#[test]
fn ucx_chooses_the_device_by_itself() {
    moves_bytes(&machine("roce-pair"), "ucx_perftest -t tag_bw -s 65536 -n 20 -w 2", 13337, "node1", 20 * 65536);
}

/// It asks rtnetlink for a route to the peer before it believes in RoCE.
#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_newest_ucx_finds_a_route_over_roce() {
    let fabric = machine("roce-pair").conda("newest");
    moves_bytes(&fabric, "ucx_perftest -t tag_bw -s 65536 -n 20 -w 2", 13337, "node1", 20 * 65536);
}

fn mpirun(options: &str) -> support::Outcome {
    let fabric = machine("ib-pair").client_with("mpi_collectives", "mpicc.openmpi", &["-O2"]);
    let outcome = fabric.script(&format!("mpirun.openmpi --host node1,node2 {options} bin/mpi_collectives 65536"));
    outcome.assert_success().assert_printed("correct on 2 ranks on 2 hosts");
    outcome
}

#[test]
fn mpirun_uses_the_device_between_two_nodes_although_shared_memory_is_allowed() {
    for options in [
        "--mca pml ob1 --mca btl self,vader,openib --mca btl_openib_allow_ib 1",
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
    ] {
        mpirun(options).assert_bytes_crossed("node1", "node2", 65536).assert_bytes_crossed("node2", "node1", 65536);
    }
}

/// Open MPI's TCP transport drops a connection from an address that the peer has not announced.
#[test]
fn mpirun_also_runs_over_tcp() {
    assert_eq!(mpirun("--mca pml ob1 --mca btl self,tcp").tx_bytes("node1"), 0);
}

#[test]
fn perftest_runs_where_seccomp_refuses_process_vm_calls() {
    let fabric = machine("ib-pair").client("without_process_vm");
    for test in ["ib_write_bw", "ib_send_bw", "ib_read_bw"] {
        let command = format!("without_process_vm {test} -F -n 10 -s 1048576");
        let outcome = fabric.pair(&command, Listening::Tcp(18515), &format!("{command} node1"));
        let (from, to) = if test == "ib_read_bw" { ("node1", "node2") } else { ("node2", "node1") };
        outcome.assert_success().assert_bytes_crossed(from, to, 10 << 20);
    }
}

#[test]
fn address_sanitizer_finds_nothing_in_a_program_on_a_node() {
    let fabric = machine("roce-pair").client_with("libc_discovery", "cc", &["-fsanitize=address"]);
    // Without the variable, the library's own default lets the sanitizer start behind it.
    fabric.script("env -u ASAN_OPTIONS libc_discovery").assert_success().assert_printed("ioctl: eth1");
    // The ping-pong leaks what it allocates itself.
    let sanitizer = r#"ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$(cc -print-file-name=libasan.so):$LD_PRELOAD""#;
    pingpong_under(&machine("ib-pair"), sanitizer);
}

#[test]
fn valgrind_finds_nothing_in_a_pingpong() {
    pingpong_under(&machine("ib-pair"), "valgrind -q --error-exitcode=9");
}

#[test]
fn gdb_stops_and_resumes_a_pingpong() {
    let debugger = "gdb -q -batch -return-child-result -ex 'set breakpoint pending on' \
        -ex 'tbreak ibv_get_cq_event' -ex run -ex backtrace -ex continue --args";
    pingpong_under(&machine("ib-pair"), debugger);
}

#[test]
fn jemalloc_works_before_and_behind_the_library() {
    for preloads in ["libjemalloc.so.2:$LD_PRELOAD", "$LD_PRELOAD:libjemalloc.so.2"] {
        let wrapper = format!("export LD_PRELOAD={preloads}; grep -q libjemalloc /proc/self/maps;");
        pingpong_under(&machine("ib-pair"), &wrapper);
    }
}
