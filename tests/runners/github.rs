//! The scripts of the release workflow and of the action, run as a GitHub runner would run them.
//!
//! A directory stands in for GitHub, and the debug build for the release builds.

use std::fs;

use crate::support::{Fabric, Outcome, quote, require, source};

/// `step COMMAND` gets a new shell, with what earlier steps wrote to the runner's files. `action` runs either end.
const RUNNER: &str = r#"
export RUNNER_TEMP=$HOME/tmp GITHUB_ENV=$HOME/env GITHUB_PATH=$HOME/path GITHUB_STATE=$HOME/state
export GITHUB_SERVER_URL=file://$HOME/github GITHUB_REPOSITORY=owner/fakeverbs
: >env; : >path; : >state; chmod -R +x packaging scripts stand-ins
mkdir -p built; [ ! -e bin/fakeverbs ] || mv bin/fakeverbs built
step() {
    mapfile -t variables < <(cat env; sed 's/^/STATE_/' state)
    env "${variables[@]}" PATH="$(tr '\n' : <path)$HOME/stand-ins:$PATH" bash -ec "$1"
}
action() { step "node $(sed -n "s/^  $1: //p" action.yml)"; }
"#;

const BUILD_RELEASE: &str = r#"#!/bin/sh -e
packaging/build-tarball built/fakeverbs "$(built/fakeverbs lib)" "$(uname -m)" "$1"
cd "$1"; sha256sum -- *.tar.gz >SHA256SUMS"#;

const GH: &str = r#"#!/bin/bash -e
[ "$1 $2" = "release create" ]
release=github/$GITHUB_REPOSITORY/releases/download/$3; mkdir -p "$release"; shift 3
for word; do [[ $word = -* ]] || cp "$word" "$release"; done"#;

fn runner() -> Fabric {
    require("node", "nodejs");
    require("curl", "curl");
    let files = "action.yml Cargo.toml README.md LICENSE-APACHE LICENSE-MIT docs/install.md packaging/version \
        packaging/build-tarball packaging/action/step.js packaging/action/start packaging/action/stop";
    let copy = |runner: Fabric, name| runner.file(name, fs::read(source(name)).unwrap());
    (files.split_whitespace().fold(Fabric::new("ib-pair").without_namespaces(), copy))
        .file("packaging/build-release", BUILD_RELEASE)
        .file("scripts/test-release", "#!/bin/sh\ntest -s \"$1/SHA256SUMS\"")
        .file("stand-ins/gh", GH)
}

/// Runs the workflow's job that publishes, for a tag.
fn publish(runner: &Fabric, tag: &str) -> Outcome {
    let workflow = fs::read_to_string(source(".github/workflows/release.yml")).unwrap();
    let (job, _) = workflow.split_once("try-the-action:").unwrap();
    let steps = job.lines().filter_map(|line| line.trim_start_matches([' ', '-']).strip_prefix("run: "));
    let script: String = steps.map(|command| format!("step {}\n", quote(command))).collect();
    runner.outside(&format!("{RUNNER}\nexport GITHUB_REF_NAME={tag}\n{script}"))
}

fn released() -> Fabric {
    let runner = runner();
    publish(&runner, concat!("v", env!("CARGO_PKG_VERSION"))).assert_success();
    runner
}

fn job(runner: &Fabric, steps: &str) -> Outcome {
    runner.outside(&format!("{RUNNER}\n{steps}"))
}

#[test]
fn the_action_puts_a_job_on_the_fabric_of_a_published_release_and_ends_it() {
    let runner = released().client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
    job(
        &runner,
        "INPUT_FABRIC=soft-roce INPUT_OPTIONS='--node node2' action main
        step 'hostname; ibv_devices; fakeverbs fault fail-verb node2 alloc_pd ENOMEM; ! ibv_rc_pingpong'
        action post; fails step 'fakeverbs status'",
    )
    .assert_success()
    .assert_printed("node2\n")
    .assert_printed("rxe0")
    .assert_printed("alloc_pd: ENOMEM: a fault was injected");

    let strict = "INPUT_OPTIONS=--strict action main; step 'mistakes --only changed_buffer'; echo ran; action post";
    job(&runner, strict).assert_code(1).assert_printed("ran\n").assert_printed("fakeverbs: misuse");

    job(&runner, "INPUT_FABRIC='$(touch made) x' fails action main; action post; test ! -e made -a ! -s env")
        .assert_success()
        .assert_printed("$(touch made) x");

    job(&runner, "echo more >>github/*/*/*/*/*/*.tar.gz; action main").assert_code(1).assert_printed("did NOT match");
}

#[test]
fn a_tag_that_is_not_the_version_publishes_nothing_and_the_action_says_so() {
    let runner = runner();
    publish(&runner, "v0.0.0").assert_failure();
    job(&runner, "action main").assert_code(1).assert_printed("name a released tag");
}
