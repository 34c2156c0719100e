use std::time::Instant;

use fabric::emulator::{Record, RecordKind};

use super::fold::{Folder, HOLD};

fn call(name: &str, result: &str, cause: &str) -> Record {
    let cause = (!cause.is_empty()).then(|| cause.into());
    Record {
        node: Some("n".into()),
        pid: Some(1),
        name: name.into(),
        result: Some(result.into()),
        cause,
        ..Record::default()
    }
}

fn completion(qp: &str, status: &str) -> Record {
    Record { kind: RecordKind::Completion, object: Some(qp.into()), ..call("SEND", status, "why") }
}

/// The lines that are printed while the fabric runs, and those at its end. The bursts come far apart.
fn fold(bursts: Vec<Vec<Record>>) -> (Vec<String>, Vec<String>) {
    let (mut folder, mut now, mut live) = (Folder::default(), Instant::now(), Vec::new());
    for burst in bursts {
        burst.into_iter().for_each(|record| folder.add(record, now));
        now += HOLD;
        live.extend(folder.take_due(now));
    }
    (live, folder.finish())
}

#[test]
fn flushes_are_counted_in_the_line_of_the_failure_that_caused_them() {
    let flush = completion("qp 1", "WR_FLUSH_ERR");
    let (live, last) =
        fold(vec![vec![completion("qp 1", "REM_ACCESS_ERR"), flush.clone(), flush.clone()], vec![flush]]);
    assert_eq!(live, ["n qp 1: SEND: REM_ACCESS_ERR: why; that flushed 2 requests"]);
    assert_eq!(last, ["1 request flushed later: n qp 1: SEND: REM_ACCESS_ERR: why"]);
}

#[test]
fn flushes_at_teardown_are_one_line_at_the_end() {
    let (live, last) = fold(vec![(0..600).map(|qp| completion(&format!("qp {qp}"), "WR_FLUSH_ERR")).collect()]);
    assert!(live.is_empty() && last.len() == 1 && last[0].starts_with("folded 600 requests"), "{live:?} {last:?}");
}

#[test]
fn a_search_for_a_limit_is_one_line_and_hides_no_other_failure_of_the_call() {
    let too_much = |size| call("create_qp", "EINVAL", &format!("inline {size} is too much"));
    let search = vec![too_much(1024), call("create_qp", "OK", ""), too_much(896), too_much(830)];
    let (live, last) = fold(vec![search, vec![call("create_qp", "EINVAL", "no CQ")]]);
    assert_eq!(live, ["n: create_qp: EINVAL: no CQ"]);
    assert!(last.len() == 1 && last[0].contains("3 of create_qp (inline 1024 is too much)"), "{last:?}");
}

#[test]
fn a_shortage_or_another_process_makes_no_failure_a_probe() {
    let elsewhere = Record { pid: Some(2), ..call("create_cq", "OK", "") };
    let (live, _) = fold(vec![
        vec![call("reg_mr", "ENOMEM", "memlock"), call("reg_mr", "OK", "")],
        vec![call("create_cq", "EINVAL", "cqe"), elsewhere],
    ]);
    assert_eq!(live, ["n: reg_mr: ENOMEM: memlock", "n: create_cq: EINVAL: cqe"]);
}

#[test]
fn the_same_failure_of_many_objects_is_printed_once_and_counted() {
    let (live, last) = fold(vec![(1..=3).map(|qp| completion(&format!("qp {qp}"), "RETRY_EXC_ERR")).collect()]);
    assert_eq!(live, ["n qp 1: SEND: RETRY_EXC_ERR: why"]);
    assert_eq!(last, ["3 times in all: n qp 1: SEND: RETRY_EXC_ERR: why"]);
}
