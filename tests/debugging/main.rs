//! The tools that find a program's bug: the report of a hang, the sweep, and the call sites in findings.

mod hangs;
mod sites;
#[path = "../support/mod.rs"]
mod support;
mod sweep;

use support::Outcome;

/// Asserts that one line of the output has all the parts.
#[track_caller]
fn assert_line(outcome: &Outcome, parts: &[&str]) {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(outcome.output().lines().any(has_all), "no line has {parts:?}\n{outcome}");
}

/// `FILE:LINE` of the first line of a client that has `code`.
fn place(file: &str, code: &str) -> String {
    let source = std::fs::read_to_string(support::source("tests/clients").join(file)).unwrap();
    format!("{file}:{}", source.lines().position(|line| line.contains(code)).unwrap() + 1)
}
