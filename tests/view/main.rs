//! `fakeverbs view`: the command, and its pages in Firefox.

#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use serde_json::Value;
use support::Fabric;

const RELEASED: &str = include_str!("../released/files/trace.jsonl");

/// Leaves `trace.jsonl`: an rping whose link is then cut under a second one.
const RECORD: &str = r#"fakeverbs run --trace trace.jsonl -- bash -ec "$(declare -f)"'
    rping -s -C 2 & wait_for_server $! status_has ":7174 "
    fakeverbs exec node2 -- rping -c -V -C 2 -a 198.51.100.1; wait $!
    fakeverbs fault fail-verb node2 alloc_pd ENOMEM; fails fakeverbs exec node2 -- ibv_rc_pingpong'"#;

fn machine() -> Fabric {
    Fabric::new("ib-pair").file("released.jsonl", RELEASED)
}

fn instants(machine: &Fabric, file: &str) -> Vec<Value> {
    let mut document: Value = serde_json::from_str(&machine.read(file)).unwrap();
    let Value::Array(entries) = document["traceEvents"].take() else { panic!("{document}") };
    entries.into_iter().filter(|entry| entry["ph"] == "i").collect()
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn pages_work_in_a_browser() {
    machine()
        .conda("browser")
        .file("test_page.py", include_str!("test_page.py"))
        .deadline(Duration::from_secs(400))
        .outside(&format!("{RECORD}\npytest -q test_page.py"))
        .assert_success()
        .assert_printed(" passed")
        .assert_not_printed("skipped");
}

#[test]
fn chromes_format_has_every_event_of_a_new_trace() {
    let machine = machine();
    machine.outside(&format!("{RECORD}\nfakeverbs view trace.jsonl -o out.json")).assert_success();
    let events = instants(&machine, "out.json");
    assert_eq!(events.len(), machine.read("trace.jsonl").lines().count() - 1);
    let failure = events.iter().find(|event| event["name"] == "alloc_pd ENOMEM").unwrap();
    assert_eq!(failure["args"]["cause"], "a fault was injected");
}

#[test]
fn a_trace_that_a_kill_cut_off_keeps_its_whole_lines_and_says_so() {
    let machine = machine();
    machine
        .outside("head -n 101 released.jsonl | head -c -20 >cut; for end in json html; do fakeverbs view cut -o out.$end; done")
        .assert_success()
        .assert_printed("cut is cut off");
    assert_eq!(instants(&machine, "out.json").len(), 99);
    assert!(machine.read("out.html").contains("The trace is cut off"));
}

#[test]
fn a_wrong_file_is_refused_with_the_cause_and_nothing_is_overwritten() {
    let machine = machine().file("kept.html", "kept").file("trace.json", RELEASED).file("lab.toml", "[[node]]\n");
    for (arguments, cause) in [
        ("absent -o kept.html", "absent: No such file"),
        ("lab.toml -o kept.html", "lab.toml: it is not a trace"),
        ("trace.json -o out.png", "must end in .html or .json"),
        ("trace.json -o ./trace.json", "is the trace itself"),
        ("trace.json -o absent/out.html", "can't write absent/out.html"),
    ] {
        machine.outside(&format!("fakeverbs view {arguments}")).assert_code(2).assert_printed(cause);
    }
    assert_eq!((&*machine.read("kept.html"), &*machine.read("trace.json")), ("kept", RELEASED));
}
