//! rdma-core's own test suite, as Debian ships it, has no failure and skips only what `pyverbs_skips.txt` lists.

mod support;

use std::path::Path;
use std::time::Duration;

use support::Fabric;

const SUITE: &str = "/usr/share/doc/rdma-core/tests";

/// The tests that may be skipped on a fixture, as patterns that may end in `*`.
fn expected_skips(fixture: &str) -> Vec<&'static str> {
    let lines = include_str!("pyverbs_skips.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let entries = lines.map(|line| line.split_once(' ').unwrap_or((line, fixture)));
    entries.filter(|(_, only_on)| *only_on == fixture).map(|(test, _)| test).collect()
}

fn matches(pattern: &str, test: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == test, |prefix| test.starts_with(prefix))
}

/// The skipped tests of unittest's verbose log, whose lines are `NAME (tests.MODULE.CLASS.NAME) ... skipped 'WHY'`.
/// A docstring or a test's own output may come before the verdict, on lines of its own.
fn skipped(log: &str) -> Vec<&str> {
    let (mut current, mut skipped) = ("", Vec::new());
    for line in log.lines() {
        current = line.split_once(" (tests.").and_then(|(_, rest)| rest.split(')').next()).unwrap_or(current);
        if line.contains("skipped '") || line.contains("skipped \"") {
            skipped.push(current);
        }
    }
    skipped
}

fn suite_passes(fixture: &str, options: &str, at_least: usize) {
    let installed = Path::new(SUITE).join("run_tests.py").exists();
    assert!(installed, "{SUITE} is missing: install python3-pyverbs with its docs, or run scripts/install-test-deps");
    let outcome = Fabric::new(fixture).deadline(Duration::from_secs(240)).script(&format!(
        "cp -r {SUITE} tests
        rm tests/test_mlx5_* tests/test_efa*
        gunzip tests/*.gz
        /usr/bin/python3 tests/run_tests.py -v --dev fake0 {options}"
    ));
    // Under `--strict`, as scripts/test-clients runs it: the suite does release regions and handles that requests name.
    let findings: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with("fakeverbs: misuse")).collect();
    assert!(findings.iter().all(|line| line.contains(" still uses it")), "{outcome}");
    outcome.assert_code((!findings.is_empty()).into()).assert_bytes_crossed("node1", "node1", 1 << 20);

    let (skipped, expected) = (skipped(&outcome.stderr), expected_skips(fixture));
    outcome.assert_printed(&format!("OK (skipped={})", skipped.len()));
    let new: Vec<_> = skipped.iter().filter(|test| !expected.iter().any(|pattern| matches(pattern, test))).collect();
    assert!(new.is_empty(), "these tests were skipped, and are not in pyverbs_skips.txt: {new:#?}\n{outcome}");

    let ran = outcome.stderr.lines().find_map(|line| line.strip_prefix("Ran ")?.split(' ').next()?.parse().ok());
    let passed = ran.unwrap_or(0usize).saturating_sub(skipped.len());
    assert!(passed >= at_least, "only {passed} tests passed\n{outcome}");
}

#[test]
fn the_suite_passes_on_roce() {
    suite_passes("roce-pair", "--gid 3", 135);
}

#[test]
fn the_suite_passes_on_infiniband() {
    suite_passes("ib-pair", "", 125);
}
