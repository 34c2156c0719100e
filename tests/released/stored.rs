//! Files from the first release open whole, with the same meaning.
//!
//! That release wrote everything in `files` but `lab.toml` and `observe`. Each `.seen` file is what `observe`
//! printed in its topology. None of them may be written again by a later build.

use std::fs;

use serde_json::Value;

use crate::support::{Fabric, source};

fn stored(name: &str) -> String {
    fs::read_to_string(source("tests/released/files").join(name)).unwrap()
}

#[track_caller]
fn assert_means_the_same(name: &str, nodes: &str) {
    Fabric::from_toml(&stored(&format!("{name}.toml")))
        .file("observe", stored("observe"))
        .script(&format!("sh observe {nodes}"))
        .assert_success()
        // `docs/compatibility.md` lists the correction: an EFA has queue pairs.
        .assert_stdout(
            &stored(&format!("{name}.seen")).replace("0x1800000000\n max_qp: 0\n", "0x1800000000\n max_qp: 256\n"),
        );
}

#[test]
fn a_topology_written_by_hand_gives_the_same_hosts() {
    assert_means_the_same("lab", "gpu01 gpu02 store");
}

#[test]
fn a_printed_fixture_gives_the_same_hosts() {
    assert_means_the_same("fixture", "node1 node2");
}

#[test]
fn a_capture_gives_the_same_host() {
    assert_means_the_same("capture", "store");
}

#[test]
fn a_trace_opens_with_every_field_of_every_event() {
    let text = stored("trace.jsonl");
    let machine = Fabric::new("ib-pair").file("trace", &text);
    machine.outside("fakeverbs view trace -o out.json; fakeverbs view trace -o out.html").assert_success();
    let document: Value = serde_json::from_str(&machine.read("out.json")).unwrap();
    let entries = document["traceEvents"].as_array().unwrap();
    let events: Vec<_> = entries.iter().filter(|entry| entry["ph"] == "i").collect();
    let lines: Vec<Value> = text.lines().skip(1).map(|line| line.parse().unwrap()).collect();
    assert_eq!(events.len(), lines.len());
    for (event, line) in events.into_iter().zip(&lines) {
        assert_eq!((event["ts"].as_f64().unwrap() * 1000.0).round(), line["ns"].as_f64().unwrap());
        let process = entries.iter().find(|it| it["name"] == "process_name" && it["pid"] == event["pid"]).unwrap();
        assert_eq!(process["args"]["name"], line["node"].as_str().unwrap_or("fabric"));
        for field in ["name", "detail"].map(|field| line[field].as_str().unwrap_or_default()) {
            assert!(event["name"].as_str().unwrap().contains(field), "{event} for {line}");
        }
        for field in ["device", "pid", "object", "bytes", "result", "cause"] {
            assert_eq!(event["args"][field], line[field], "{line}");
        }
        assert_eq!(event["args"]["wr_id"].as_str(), line["wr_id"].as_u64().map(|id| format!("{id:#x}")).as_deref());
    }
    assert!(machine.read("out.html").contains(&format!("{} events", lines.len())));
}
