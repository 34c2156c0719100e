//! The recipes of docs/testing.md for test runners and CI services, run as they are written there.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::pytest::with_plugin;
use crate::support::{Fabric, quote, require, source};

/// A user's test, which passes only on a node with the fixture that the recipes name.
const CHECK: &str = "ibv_devinfo -d fake0 | grep link_layer.*Ethernet";

/// The first code block in `language` under a heading.
fn recipe(heading: &str, language: &str) -> String {
    let page = fs::read_to_string(source("docs/testing.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).expect(heading);
    let (_, block) = section.split_once(&format!("```{language}\n")).expect(language);
    block.split_once("```").unwrap().0.into()
}

/// The commands of a CI job, without those that install, which `scripts/test-release` covers.
fn steps(service: &str, prefix: &str) -> Vec<String> {
    let job = recipe(service, "yaml");
    let commands = job.lines().filter_map(|line| line.trim().strip_prefix(prefix));
    commands.filter(|command| !command.contains(" install ") && !command.starts_with("curl ")).map(Into::into).collect()
}

/// A CI machine that forbids namespaces, with Debian's tools.
fn machine() -> Fabric {
    require("ibv_devinfo", "ibverbs-utils");
    require("make", "make");
    Fabric::new("ib-pair").without_namespaces().file("Makefile", format!("check:\n\t@{CHECK}\n"))
}

#[test]
fn cargos_runner_gives_a_test_binary_a_fabric() {
    let project = tempfile::tempdir().unwrap();
    let test = format!(
        "#[test] fn on_a_node() {{
            assert!(std::process::Command::new(\"sh\").args([\"-c\", {CHECK:?}]).status().unwrap().success());
        }}"
    );
    let manifest = "[package]\nname = 'user'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[workspace]\n";
    fs::create_dir(project.path().join(".cargo")).unwrap();
    fs::write(project.path().join(".cargo/config.toml"), recipe("Cargo's runner", "toml")).unwrap();
    fs::write(project.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(project.path().join("lib.rs"), test).unwrap();

    let programs = Path::new(env!("CARGO_BIN_EXE_fakeverbs")).parent().unwrap();
    let output = Command::new(env!("CARGO"))
        .args(["test", "--lib", "--offline", "--target-dir", "target"])
        .current_dir(&project)
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
        .output()
        .unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
fn ctest_gives_a_test_a_fabric() {
    require("ctest", "cmake");
    let project = "cmake_minimum_required(VERSION 3.18)\nproject(user C)\nadd_executable(verbs_test test.c)\n";
    machine()
        .file("CMakeLists.txt", project.to_owned() + &recipe("CTest", "cmake"))
        .file("test.c", format!("#include <stdlib.h>\nint main(void) {{ return system({CHECK:?}) != 0; }}\n"))
        .outside("cmake -B build && cd build && make && ctest --output-on-failure")
        .assert_success()
        .assert_printed("0 tests failed out of 1");
}

/// Debian's Python is the one that has pytest and pyverbs.
const ENTER_PYTHON_PROJECT: &str = "cd project; PATH=$HOME/bin:/usr/bin:/bin";

#[test]
fn pytest_calls_verbs_in_a_shared_fabric() {
    require("pytest-3", "python3-pytest");
    let test = "from pyverbs.device import get_device_list\n\
                def test_device():\n    assert [device.name for device in get_device_list()] == [b'fake0']\n";
    let script = format!("{ENTER_PYTHON_PROJECT}\n{}", recipe("pytest", "sh"));
    machine().file("project/test_user.py", test).outside(&script).assert_success().assert_printed("1 passed");
}

#[test]
fn the_pytest_fixture_gives_a_test_a_fabric() {
    let script = format!("{ENTER_PYTHON_PROJECT}\npython3 -m pytest");
    with_plugin(machine())
        .file("project/test_user.py", recipe("pytest", "python"))
        .outside(&script)
        .assert_success()
        .assert_printed("2 passed");
}

#[test]
fn a_github_job_keeps_its_fabric_across_steps() {
    // Each step is a new shell, with the variables that earlier steps wrote to GITHUB_ENV.
    let step =
        |command| format!("mapfile -t variables <$GITHUB_ENV; env \"${{variables[@]}}\" bash -ec {}\n", quote(command));
    let job: String = steps("GitHub Actions, by hand", "- run: ").iter().map(String::as_str).map(step).collect();
    let machine = machine().file("variables", "").env("GITHUB_ENV", "variables");
    machine.outside(&job).assert_success().assert_printed("Ethernet");
}

#[test]
fn a_gitlab_job_keeps_its_fabric_across_steps() {
    machine().outside(&steps("GitLab", "- ").join("\n")).assert_success().assert_printed("Ethernet");
}
