//! What one process's death, stop or misbehaviour does to the others. docs/robustness.md has the long forms.

mod garbage;
mod shortage;
mod stalls;
#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use support::{Fabric, Outcome};

/// A number from the environment, for the long forms.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number: {text}")))
}

fn seed() -> u64 {
    setting("FAKEVERBS_CHAOS_SEED", 1)
}

fn rounds(default: u64) -> u64 {
    setting("FAKEVERBS_CHAOS_ROUNDS", default)
}

/// Runs `script`, and then checks that the supervisor is back to its descriptors at the start, and to within
/// the allocator's slack of its memory after `warm_up`.
fn leaves_nothing_behind(fabric: &Fabric, warm_up: &str, script: &str) {
    let outcome = fabric.script(&format!(
        r#"supervisor=/proc/$(fakeverbs status --json | sed -nE 's/.*"supervisor_pid": *([0-9]+).*/\1/p')
        descriptors() {{ ls $supervisor/fd | wc -l; }}
        memory() {{ awk '/^Rss(Anon|Shmem)/ {{ sum += $2 }} END {{ print sum }}' $supervisor/status; }}
        as_before() {{ [ $(descriptors) -le $descriptors ] && [ $(memory) -lt $((${{memory:-$(memory)}} + 512)) ]; }}
        descriptors=$(descriptors)
        {warm_up}
        wait_until as_before
        memory=$(memory)
        {script}
        wait_until as_before
        echo "before: $descriptors descriptors, $memory kB; after: $(descriptors), $(memory) kB"
        "#
    ));
    outcome.assert_success().assert_bytes_crossed("node1", "node1", 1);
    print!("{}", outcome.stdout);
}

/// A fabric with time for that many rounds, and with the options of `run` that the long forms ask for.
fn fabric(rounds: u64) -> Fabric {
    let options = std::env::var("FAKEVERBS_CHAOS_OPTIONS").unwrap_or_default();
    let options: Vec<_> = options.split_whitespace().collect();
    Fabric::new("ib-pair").flags(&options).deadline(Duration::from_secs(60 + rounds))
}

fn with_hub(rounds: u64) -> Fabric {
    fabric(rounds).client_with("chaos", "cc", &["chaos_hub.c", "rig.c", "-libverbs", "-pthread"])
}

fn play(case: &str, default_rounds: u64, waiting: &str) {
    let (rounds, seed) = (rounds(default_rounds), seed());
    let command = |rounds| format!("chaos --only {case} {rounds} {seed} {waiting}");
    leaves_nothing_behind(&with_hub(rounds), &command(3), &command(rounds));
}

#[test]
fn killed_senders_do_no_harm_to_a_receiver_that_polls() {
    play("kills", 60, "polling");
}

#[test]
fn killed_senders_do_no_harm_to_a_receiver_that_sleeps() {
    play("kills", 60, "events");
}

#[test]
fn stopped_senders_hold_up_no_other_connection() {
    play("stops", 12, "events");
}

#[test]
fn garbage_in_a_clients_queues_harms_no_other_connection() {
    play("scribbles", 30, "events");
}

#[test]
fn faults_under_traffic_cause_no_hang_no_wrong_byte_and_no_late_write() {
    let (rounds, seed) = (rounds(40), seed());
    let fabric = fabric(rounds).client_with("chaos_faults", "cc", &["rig.c", "-libverbs", "-pthread"]);
    let outcome = fabric.script(&format!("chaos_faults --only faults {rounds} {seed}"));
    outcome
        .assert_success()
        .assert_bytes_crossed("node1", "node2", rounds)
        .assert_bytes_crossed("node2", "node1", rounds);
    print!("{}", outcome.stdout);
}

fn run_case(client: &str, pattern: &str) -> Outcome {
    let fabric = Fabric::new("ib-pair").client_with(client, "cc", &["rig.c", "-libverbs"]);
    fabric.script(&format!("{client} '{pattern}'"))
}

#[test]
fn dereg_mr_waits_for_copies_in_flight() {
    run_case("chaos_memory", "dereg_mr_*").assert_success();
}

#[test]
fn a_process_that_execs_is_never_written_to_afterwards() {
    run_case("chaos_memory", "exec_*").assert_success();
}
