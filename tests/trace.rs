//! `--trace`: its format, its one order, and what is left of it after a crash.

mod support;

use serde_json::{Value, json};
use support::Fabric;

fn traced() -> Fabric {
    Fabric::new("ib-pair").flags(&["--trace", "trace.jsonl", "--seed", "7"])
}

/// The records after the header. Every line must be whole, and no earlier than the one before.
fn records(fabric: &Fabric) -> Vec<Value> {
    let text = fabric.read("trace.jsonl");
    let mut lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(has(&lines.remove(0), &json!({"format": "fakeverbs-trace", "version": 1, "seed": 7})), "{text}");
    assert!(lines.is_sorted_by_key(|line| line["ns"].as_u64().unwrap()), "{text}");
    lines
}

fn has(record: &Value, fields: &Value) -> bool {
    fields.as_object().unwrap().iter().all(|(name, value)| record[name] == *value)
}

#[test]
fn verbs_completions_cm_events_and_faults_of_all_nodes_are_in_one_order() {
    let fabric = traced();
    let script = "rping -s & wait_for_server $! status_has ':7174 '
        fakeverbs exec node2 -- rping -c -V -C 3 -a 198.51.100.1; wait $!
        fakeverbs exec node2 -- stdbuf -oL ibv_asyncwatch >events & wait_until test -s events
        fakeverbs fault link-down node2/fake0/1
        fakeverbs fault fail-verb node1 alloc_pd ENOMEM; fails ibv_rc_pingpong";
    fabric.script(script).assert_success();
    let records = records(&fabric);
    let mut rest = records.iter();
    for fields in [
        json!({"kind": "cm", "node": "node1", "name": "rdma_listen", "result": "OK"}),
        json!({"kind": "verb", "node": "node2", "device": "fake0", "name": "create_qp", "result": "OK"}),
        json!({"kind": "cm", "node": "node1", "name": "CONNECT_REQUEST"}),
        json!({"kind": "verb", "node": "node2", "name": "modify_qp", "detail": "RTS"}),
        json!({"kind": "verb", "node": "node2", "name": "post_send", "detail": "SEND", "bytes": 16}),
        json!({"kind": "completion", "node": "node1", "name": "RECV", "bytes": 16, "result": "SUCCESS"}),
        json!({"kind": "completion", "node": "node1", "name": "RDMA_READ", "bytes": 64}),
        json!({"kind": "cm", "node": "node1", "name": "DISCONNECTED"}),
        json!({"kind": "fault", "name": "link-down node2/fake0/1"}),
        json!({"kind": "event", "node": "node2", "name": "PORT_ERR"}),
        json!({"kind": "verb", "name": "alloc_pd", "result": "ENOMEM", "cause": "a fault was injected"}),
    ] {
        assert!(
            rest.any(|record| has(record, &fields)),
            "{fields} is missing or early in\n{}",
            fabric.read("trace.jsonl")
        );
    }
}

#[test]
fn the_trace_is_complete_when_the_program_or_fakeverbs_itself_is_killed() {
    for victim in ["0", r#"$(fakeverbs status --json | sed -n 's/.*"supervisor_pid": \([0-9]*\).*/\1/p')"#] {
        let fabric = traced().client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
        fabric.script(&format!("mistakes --only crash {victim}")).assert_code(137);
        let records = records(&fabric);
        for fields in [json!({"name": "post_send"}), json!({"kind": "completion", "result": "SUCCESS"})] {
            let ids =
                records.iter().filter(|record| has(record, &fields)).map(|record| record["wr_id"].as_u64().unwrap());
            assert_eq!(ids.collect::<Vec<_>>(), Vec::from_iter(1..=100), "{fields}");
        }
    }
}

#[test]
fn a_trace_that_cannot_be_written_is_refused_before_the_command_runs() {
    let outcome = Fabric::new("ib-pair").outside("fakeverbs run --trace no/such/trace -- echo ran");
    outcome.assert_code(2).assert_stdout("").assert_printed("no/such/trace: No such file");
}
