//! The pytest plug-in under Debian's pytest. `scripts/test-wheel` checks that the wheel installs it.

use std::fs;
use std::time::Duration;

use crate::support::{Fabric, Outcome, require, source};

/// Gives a machine's Python the plug-in, as the wheel would.
pub fn with_plugin(mut machine: Fabric) -> Fabric {
    require("pytest-3", "python3-pytest");
    for file in fs::read_dir(source("python/fakeverbs")).unwrap().flatten().filter(|file| file.path().is_file()) {
        let name = format!("site/fakeverbs/{}", file.file_name().display());
        machine = machine.file(&name, fs::read(file.path()).unwrap());
    }
    let home = machine.directory().to_owned();
    machine
        .env("PYTHONPATH", home.join("site"))
        .env("PYTEST_PLUGINS", "fakeverbs.plugin")
        .env("FAKEVERBS_COMMAND", home.join("bin/fakeverbs"))
}

/// Runs the tests in `test_user.py`, with no `fakeverbs` in PATH.
fn pytest(tests: &str, options: &str) -> Outcome {
    let machine = Fabric::new("ib-pair").client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
    with_plugin(machine).file("test_user.py", tests).deadline(Duration::from_secs(180)).outside(&format!(
        "PATH=/usr/bin:/bin /usr/bin/python3 -m pytest {options} test_user.py && status=0 || status=$?
        ls -A tmp | grep fakeverbs-fabric && echo 'a fabric was left behind'
        exit $status"
    ))
}

#[test]
fn tests_run_programs_and_apply_faults_in_parallel_under_xdist() {
    let outcome = pytest(include_str!("../../python/tests/test_fabric.py"), "-n 2 --strict-markers");
    outcome.assert_success().assert_printed(" passed").assert_not_printed("skipped").assert_not_printed("left behind");
}

#[test]
fn a_failing_test_shows_the_explanations_and_its_programs_output() {
    let tests = r#"
import pytest

@pytest.mark.fabric("roce-pair", seed=42)
def test_no_grh(fabric):
    fabric.wait_for_listener(fabric.start("node1", ["ibv_rc_pingpong"]), 18515)
    assert fabric.run("node2", ["ibv_rc_pingpong", "node1"]).returncode == 0
"#;
    for options in ["", "-n 1"] {
        pytest(tests, options)
            .assert_code(1)
            .assert_printed("fakeverbs explanations")
            .assert_printed("the address needs a GRH")
            .assert_printed("Failed to modify QP to RTR")
            .assert_printed("seed=42")
            .assert_not_printed("left behind");
    }
}

#[test]
fn misuse_fails_only_a_strict_test() {
    let tests = r#"
import pytest

def test_lenient(fabric):
    fabric.run("node1", ["bin/mistakes", "--only", "changed_buffer"], check=True)

@pytest.mark.fabric(strict=True)
def test_strict(fabric):
    test_lenient(fabric)
"#;
    pytest(tests, "")
        .assert_code(1)
        .assert_printed("2 passed, 1 error")
        .assert_printed("ERROR at teardown of test_strict")
        .assert_printed("changed before its completion was polled");
}

#[test]
fn a_wrong_marker_is_refused_with_the_cause() {
    let tests = r#"
import pytest

@pytest.mark.fabric("ib-pear")
def test_topology(fabric): pass

@pytest.mark.fabric(stict=True)
def test_argument(fabric): pass
"#;
    pytest(tests, "")
        .assert_printed("2 errors")
        .assert_printed("ib-pair, roce-pair")
        .assert_printed("no argument 'stict'; it takes topology, isolation, strict");
}

#[test]
fn a_killed_pytest_takes_its_fabric_and_programs_with_it() {
    let tests = r#"
import os, signal

def test_dies(fabric):
    server = fabric.start("node1", ["flock", "lock", "rping", "-s"])
    fabric.wait_for_listener(server, 7174)
    os.kill(os.getpid(), signal.SIGKILL)
"#;
    let script = "/usr/bin/python3 -m pytest test_user.py || test $? = 137
        wait_until flock -n lock true
        wait_until fails compgen -G 'tmp/.fakeverbs-fabric-*'";
    with_plugin(Fabric::new("ib-pair")).file("test_user.py", tests).outside(script).assert_success();
}
