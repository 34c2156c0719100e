//! `fakeverbs view` takes time in proportion to the trace.

use std::fmt::Write;
use std::time::{Duration, Instant};

use crate::support::Fabric;
use crate::table::{Table, Target};

/// Writes with a `wr_id` and an address of their own, on 64 queue pairs, and their completions.
fn trace(events: u64) -> String {
    let mut text = String::new();
    for request in 0..events / 2 {
        let (ns, qp, address) = (2000 * request, request % 64, 4096 * request);
        let both = format!(r#""node":"node1","device":"fake0","object":"qp {qp:#x}","wr_id":{request},"bytes":4096"#);
        let arguments = format!(r#"{{"send_flags":"SIGNALED","remote_addr":"{address:#x}","rkey":"0x1200"}}"#);
        let post = format!(r#""name":"post_send","detail":"RDMA_WRITE","peer":"node2/fake0 qp {qp:#x}""#);
        writeln!(text, r#"{{"ns":{ns},"kind":"verb",{both},{post},"args":{arguments},"result":"OK"}}"#).unwrap();
        writeln!(text, r#"{{"ns":{ns},"kind":"completion",{both},"name":"RDMA_WRITE","result":"SUCCESS"}}"#).unwrap();
    }
    text
}

pub fn measure(table: &Table) {
    for format in ["html", "json"] {
        let name = format!("`view -o FILE.{format}`: 1,000,000 / 100,000 events");
        if !table.wants(&name) {
            continue;
        }
        let machine = Fabric::new("ib-pair").file("long", trace(1_000_000)).file("short", trace(100_000));
        let machine = machine.deadline(Duration::from_secs(600));
        let seconds = |trace| {
            let start = Instant::now();
            machine.outside(&format!("fakeverbs view {trace} -o /tmp/out.{format}")).assert_success();
            start.elapsed().as_secs_f64()
        };
        table.compare(&name, "s", Target::AtMost(12.0), || ["long", "short"].map(seconds));
    }
}
