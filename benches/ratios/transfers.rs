//! Latency and bandwidth. A server runs on core 0 and its client on core 1, and so do the references' two sides.

use std::time::Instant;

use crate::support::{Fabric, Listening, quote, require};
use crate::table::{Table, Target, number};

const PERFTEST_PORT: u16 = 18515;
const UCX_PORT: u16 = 13337;
pub const MIB: u64 = 1 << 20;
const SMALL_TAG: &str = "tag_lat -s 8";

/// Runs a perftest tool between the nodes, and gives a column of its result.
pub fn perftest(fabric: &Fabric, tool: &str, size: u64, iterations: u64, column: usize) -> f64 {
    // An atomic has one size, and perftest refuses to be told it.
    let length = if tool.contains("ib_atomic") { String::new() } else { format!("-s {size}") };
    let command = format!("{tool} -F {length} -n {iterations}");
    let (server, client) = (format!("taskset -c 0 {command}"), format!("taskset -c 1 {command} node1"));
    let outcome = fabric.pair(&server, Listening::Tcp(PERFTEST_PORT), &client);
    let (from, to) =
        if tool.contains("ib_read") || tool.contains("ib_atomic") { ("node1", "node2") } else { ("node2", "node1") };
    outcome.assert_success().assert_bytes_crossed(from, to, size * iterations);
    number(&outcome.stdout, &size.to_string(), column)
}

/// The median half round trip, in microseconds.
fn latency(fabric: &Fabric, tool: &str) -> f64 {
    perftest(fabric, tool, 8, 200_000, 4)
}

/// The average, in MiB/s.
fn bandwidth(fabric: &Fabric, tool: &str) -> f64 {
    perftest(fabric, tool, MIB, 4000, 3)
}

fn ucx_command(transports: &str, test: &str, iterations: u64, core: u8) -> String {
    format!("env UCX_TLS={transports} ucx_perftest -c {core} -t {test} -n {iterations}")
}

/// UCX's median half round trip over the emulated device, in microseconds.
fn ucx_on_device(fabric: &Fabric) -> f64 {
    let [server, client] = [0, 1].map(|core| ucx_command("rc_v", SMALL_TAG, 200_000, core));
    let outcome = fabric.pair(&server, Listening::Tcp(UCX_PORT), &format!("{client} node1"));
    outcome.assert_success().assert_bytes_crossed("node2", "node1", 8 * 200_000);
    number(&outcome.stdout, "Final:", 2)
}

/// The same with no fakeverbs at all, in a network namespace with only loopback.
pub fn ucx_alone(fabric: &Fabric, transports: &str, test: &str, iterations: u64) -> f64 {
    let [server, client] = [0, 1].map(|core| ucx_command(transports, test, iterations, core));
    let outcome = fabric.outside(&format!(
        "{server} >/dev/null &
        wait_until grep -q ':{UCX_PORT:04X} 0*:0000 0A' /proc/net/tcp
        {client} 127.0.0.1
        wait"
    ));
    number(&outcome.assert_success().stdout, "Final:", 2)
}

pub fn bare(fabric: &Fabric, measure: &str) -> f64 {
    number(&fabric.outside(&format!("bare_copy {measure}")).assert_success().stdout, measure, 1)
}

/// The supervisor's peak memory in MB, once it has moved messages of this size.
fn peak_memory(fabric: &Fabric, size: u64) -> f64 {
    let command = format!("ib_write_bw -F -s {size} -n 5");
    let pid = "$(fakeverbs status --json | sed -n 's/.*\"supervisor_pid\": *\\([0-9]*\\).*/\\1/p')";
    let client = format!("bash -ec {}", quote(&format!("{command} node1; grep VmHWM /proc/{pid}/status")));
    number(&fabric.pair(&command, Listening::Tcp(PERFTEST_PORT), &client).assert_success().stdout, "VmHWM:", 1) / 1024.0
}

fn packets(table: &Table, fast: &Fabric) {
    let chaos = Fabric::new("ib-pair").flags(&["--chaos"]);
    for tool in ["ib_write_bw", "ib_read_bw", "ib_send_bw"] {
        table.compare(&format!("`{tool}`, 1 MiB: with `--chaos` / without"), "MiB/s", Target::AtLeast(0.1), || {
            [perftest(&chaos, tool, MIB, 1000, 3), bandwidth(fast, tool)]
        });
    }
    table.compare("The supervisor's memory with `--chaos`: messages of 256 / 1 MiB", "MB", Target::AtMost(1.2), || {
        [256 * MIB, MIB].map(|size| peak_memory(&chaos, size))
    });
}

pub fn measure(table: &Table) {
    require("ib_send_lat", "perftest");
    require("ucx_perftest", "ucx-utils");
    let fabric = Fabric::new("ib-pair").client_with("bare_copy", "cc", &["-O2"]);
    table.compare("`ib_send_lat`, 8 B / UCX `tag_lat` over shared memory", "µs", Target::AtMost(1.5), || {
        [latency(&fabric, "ib_send_lat"), ucx_alone(&fabric, "sm", SMALL_TAG, 500_000)]
    });
    table.compare("`ib_write_lat`, 8 B / bare `process_vm_writev`", "µs", Target::AtMost(1.25), || {
        [latency(&fabric, "ib_write_lat"), bare(&fabric, "latency")]
    });
    for tool in ["ib_write_bw", "ib_read_bw", "ib_send_bw"] {
        table.compare(&format!("`{tool}`, 1 MiB / bare `process_vm_writev`"), "MiB/s", Target::AtLeast(0.85), || {
            [bandwidth(&fabric, tool), bare(&fabric, "bandwidth")]
        });
    }
    let efa = Fabric::new("efa-pair");
    table.compare("`ib_send_lat`, 8 B: SRD / RC", "µs", Target::AtMost(1.25), || {
        [latency(&efa, "ib_send_lat -c SRD -x 0"), latency(&fabric, "ib_send_lat")]
    });
    packets(table, &fabric);
    table.compare("`ib_send_bw`, start to end: `-q 4096` / `-q 512`", "s", Target::AtMost(10.0), || {
        [4096, 512].map(|qps| {
            let start = Instant::now();
            perftest(&fabric, &format!("ib_send_bw -q {qps} -t 8 -r 8"), 64, 8, 3);
            start.elapsed().as_secs_f64()
        })
    });
    table.compare("UCX `tag_lat`: loopback TCP / the emulated device", "µs", Target::AtLeast(5.0), || {
        [ucx_alone(&fabric, "tcp", SMALL_TAG, 30_000), ucx_on_device(&fabric)]
    });
}
