//! Beyond the small send: other sizes and kinds of memory, events, registration, and what checks cost.

use crate::support::Fabric;
use crate::table::{Table, Target, number};
use crate::transfers::{MIB, bare, perftest, ucx_alone};

/// The column of perftest's median latency, of its average bandwidth, and of its message rate.
const LATENCY: usize = 4;
const BANDWIDTH: usize = 3;
const RATE: usize = 4;

/// A fabric on each of whose nodes `/dev/shm/buffer` is a file to map.
fn with_shared_file() -> Fabric {
    Fabric::new("ib-pair").file("shared", "truncate -s 8M /dev/shm/buffer; exec \"$@\" --mmap=/dev/shm/buffer")
}

fn reference(fabric: &Fabric, measure: &str) -> f64 {
    number(&fabric.script(&format!("references {measure}")).assert_success().stdout, measure, 1)
}

fn memory(table: &Table, fabric: &Fabric) {
    let shared = with_shared_file();
    table.compare("`ib_write_lat`, 8 B, shared file / UCX `ucp_put_lat`", "µs", Target::AtMost(3.0), || {
        [
            perftest(&shared, "sh shared ib_write_lat", 8, 50_000, LATENCY),
            ucx_alone(fabric, "sm", "ucp_put_lat -s 8", 200_000),
        ]
    });
    table.compare("`ib_write_bw`, 1 MiB, shared file / `memcpy`", "MiB/s", Target::AtLeast(0.8), || {
        [perftest(&shared, "sh shared ib_write_bw", MIB, 2000, BANDWIDTH), reference(fabric, "memcpy")]
    });
    table.compare("`ib_write_lat`, 4 KiB / bare 8-byte `process_vm_writev`", "µs", Target::AtMost(2.0), || {
        [perftest(fabric, "ib_write_lat", 4096, 50_000, LATENCY), bare(fabric, "latency")]
    });
    for tool in ["ib_read_lat", "ib_atomic_lat"] {
        for (memory, place, start) in [("private memory", fabric, ""), ("shared file", &shared, "sh shared ")] {
            table.compare(&format!("`{tool}`, 8 B, {memory} / bare `process_vm_writev`"), "µs", Target::None, || {
                [perftest(place, &format!("{start}{tool}"), 8, 50_000, LATENCY), bare(fabric, "latency")]
            });
        }
    }
    table.compare("`ib_write_bw`, 8 B: lists of 32 / single requests", "M/s", Target::None, || {
        ["ib_write_bw -l 32", "ib_write_bw"].map(|tool| perftest(fabric, tool, 8, 128_000, RATE))
    });
}

pub fn measure(table: &Table) {
    let fabric = Fabric::new("ib-pair").client_with("bare_copy", "cc", &["-O2"]);
    let fabric = fabric.client_with("references", "cc", &["-O2", "-libverbs"]);
    for size in [256, 4096] {
        table.compare(
            &format!("`ib_send_lat`, {size} B / UCX `tag_lat` over shared memory"),
            "µs",
            Target::AtMost(1.5),
            || {
                let test = format!("tag_lat -s {size}");
                [perftest(&fabric, "ib_send_lat", size, 50_000, LATENCY), ucx_alone(&fabric, "sm", &test, 100_000)]
            },
        );
    }
    memory(table, &fabric);
    table.compare("`ib_send_lat -e` / waking a process through a pipe", "µs", Target::AtMost(1.5), || {
        [perftest(&fabric, "ib_send_lat -e", 8, 10_000, LATENCY), reference(&fabric, "wake")]
    });
    table.compare("`ibv_reg_mr` or `ibv_dereg_mr` / the same wake", "µs", Target::AtMost(3.0), || {
        ["register", "wake"].map(|measure| reference(&fabric, measure))
    });
    for flags in [&["--strict"][..], &["--trace", "/dev/null"]] {
        let checked = Fabric::new("ib-pair").flags(flags);
        table.compare(
            &format!("`ib_send_lat`, 8 B: with `{}` / without", flags[0]),
            "µs",
            Target::AtMost(10.0),
            || {
                [
                    perftest(&checked, "ib_send_lat", 8, 10_000, LATENCY),
                    perftest(&fabric, "ib_send_lat", 8, 100_000, LATENCY),
                ]
            },
        );
    }
}
