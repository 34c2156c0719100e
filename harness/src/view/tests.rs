use serde_json::{Value, json};

use super::{Trace, chart, links, write_chrome_json};

const HEADER: &str = r#"{"format":"fakeverbs-trace","version":1,"seed":7,"start_unix_ns":1}"#;

/// A trace of events on `fake0`, each given as its node, object, kind, name and other fields.
fn text(events: &[(&str, &str, &str, &str, Value)]) -> String {
    let line = |(index, (node, object, kind, name, more)): (usize, &(&str, &str, &str, &str, Value))| {
        let mut line =
            json!({"ns": 1000 * index, "node": node, "device": "fake0", "object": object, "kind": kind, "name": name});
        line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        format!("{line}\n")
    };
    format!("{HEADER}\n{}", events.iter().enumerate().map(line).collect::<String>())
}

fn parse(text: &str) -> Trace {
    Trace::parse(text.as_bytes()).unwrap()
}

/// Each row as `FROM>TO LABEL`.
fn chart(text: &str) -> Vec<String> {
    let trace = parse(text);
    let node = |end: Option<usize>| end.map_or("", |end| &trace.nodes[trace.ends[end].node]);
    let describe =
        |row: &chart::Row<'_>| format!("{}>{} {}", node(row.from), node(row.to), row.label().next().unwrap());
    chart::rows(&trace).iter().map(describe).collect()
}

fn failure() -> String {
    text(&[
        ("a", "qp 0x1", "verb", "post_send", json!({"detail": "SEND", "wr_id": u64::MAX, "bytes": 8})),
        ("a", "qp 0x1", "completion", "SEND", json!({"wr_id": u64::MAX, "result": "RETRY_EXC_ERR", "cause": "5 µs"})),
    ])
}

#[test]
fn a_trace_cut_at_any_byte_keeps_its_whole_lines() {
    let whole = failure().into_bytes();
    for length in HEADER.len()..=whole.len() {
        let trace = Trace::parse(&whole[..length]).unwrap();
        let ended = whole[..whole.len().min(length + 1)].iter().filter(|&&byte| byte == b'\n').count();
        assert_eq!(trace.events.len(), ended - 1, "{length}");
        assert_eq!(trace.cut_off, !whole[..length].trim_ascii_end().ends_with(b"}"), "{length}");
    }
}

#[test]
fn a_trace_that_an_editor_or_jq_has_saved_gives_the_same_chart() {
    let clean = failure();
    let pretty: String = clean.lines().map(|line| format!("{:#}\n", line.parse::<Value>().unwrap())).collect();
    for saved in [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n\r\n"), clean.replace(HEADER, ""), pretty] {
        assert_eq!(chart(&saved), ["a> qp 0x1 SEND", "a> qp 0x1 SEND RETRY_EXC_ERR"], "{saved}");
    }
}

#[test]
fn what_is_no_whole_trace_is_refused_with_the_cause() {
    let clean = failure();
    for (file, cause) in [
        (" \n".into(), "holds no trace"),
        ("[[node]]\n".into(), "not a trace"),
        (r#"{"traceEvents": []}"#.into(), "not a trace"),
        (clean.replace(r#""version":1"#, r#""version":2"#), "version 2, which needs a later fakeverbs"),
        (clean.replace(r#""ns":1000"#, r#""ns":?"#), "damaged: expected value at line 3"),
        (clean.repeat(2), "a second trace starts on line 4"),
    ] {
        let error = Trace::parse(file.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_request_of_the_first_release_goes_to_its_qps_only_receiver() {
    let post = |qp, opcode| ("a", qp, "verb", "post_send", json!({"detail": opcode}));
    let receive = |node| (node, "qp 0x9", "completion", "RECV", json!({}));
    let connected = [post("qp 0x1", "RDMA_READ"), post("qp 0x1", "SEND"), receive("b"), post("qp 0x1", "BIND_MW")];
    assert_eq!(
        chart(&text(&connected)),
        ["a>b qp 0x1 RDMA_READ", "a>b qp 0x1 SEND", "b> qp 0x9 RECV", "a> qp 0x1 BIND_MW"]
    );
    let datagrams =
        [post("qp 0x2", "SEND"), receive("b"), post("qp 0x2", "SEND"), receive("c"), post("qp 0x2", "SEND")];
    let arrows: Vec<_> = chart(&text(&datagrams)).iter().step_by(2).map(|row| row[..3].to_owned()).collect();
    assert_eq!(arrows, ["a>b", "a>c", "a> "]);
}

#[test]
fn a_named_peer_outranks_a_neighbouring_line() {
    let events = [
        ("a", "qp 0x1", "verb", "post_send", json!({"detail": "SEND", "peer": "c/fake0 qp 0x3"})),
        ("b", "qp 0x2", "completion", "RECV", json!({})),
    ];
    assert_eq!(chart(&text(&events))[0], "a>c qp 0x1 SEND");
}

#[test]
fn a_connection_request_follows_the_call_that_sent_it() {
    let events =
        [("a", "cm_id 0", "cm", "CONNECT_REQUEST", json!({})), ("b", "cm_id 1", "cm", "rdma_connect", json!({}))];
    assert_eq!(chart(&text(&events)), ["b> cm_id 1 rdma_connect", "b>a cm_id 0 CONNECT_REQUEST"]);
}

#[test]
fn a_completion_ends_the_oldest_signalled_request_with_its_wr_id() {
    let post = |flags| ("a", "qp 0x1", "verb", "post_send", json!({"wr_id": 0, "args": {"send_flags": flags}}));
    let done = |name| ("a", "qp 0x1", "completion", name, json!({"wr_id": 0}));
    let events = [post(""), post("SIGNALED"), post(""), post("SIGNALED"), done("RECV"), done("SEND"), done("SEND")];
    assert_eq!(links::posts(&parse(&text(&events)))[4..], [None, Some(1), Some(3)]);
}

#[test]
fn chromes_format_has_a_span_for_a_request_and_keeps_unknown_fields() {
    let mut written = Vec::new();
    write_chrome_json(&mut written, &parse(&failure().replace(r#""bytes":8"#, r#""bytes":8,"later":[1]"#))).unwrap();
    let document: Value = serde_json::from_slice(&written).unwrap();
    let phase =
        |ph: &str| Vec::from_iter(document["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == ph));
    let (begin, end) = (phase("b")[0], phase("e")[0]);
    assert_eq!((&begin["ts"], &end["ts"], &begin["id2"]), (&json!(0.0), &json!(1.0), &end["id2"]));
    let [post, completion] = phase("i")[..] else { panic!("{document}") };
    assert_eq!((&post["args"]["wr_id"], &post["args"]["later"]), (&json!("0xffffffffffffffff"), &json!([1])));
    assert_eq!((&completion["cat"], &completion["args"]["cause"]), (&json!("failure"), &json!("5 µs")));
    assert!(phase("M").iter().any(|it| it["tid"] == post["tid"] && it["args"]["name"] == "a/fake0 qp 0x1"));
}
