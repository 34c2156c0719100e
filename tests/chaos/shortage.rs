//! Too few descriptors, or too little disk.

use crate::run_case;
use crate::support::Fabric;

#[test]
fn a_client_out_of_descriptors_is_told_so_and_can_still_send() {
    run_case("chaos_descriptors", "*").assert_success().assert_printed("Too many open files");
}

/// The limit decides which call of a filler meets it, so the range is wider than what one filler takes.
#[test]
fn a_supervisor_out_of_descriptors_says_so_and_serves_on() {
    let fabric = Fabric::new("ib-pair").client_with("chaos_descriptors", "cc", &["rig.c", "-libverbs"]);
    for limit in 96..128 {
        let outcome = fabric
            .outside(&format!("ulimit -n {limit}; fakeverbs run -- chaos_descriptors --only fill_the_supervisor"));
        let cause = format!("the fabric's supervisor has used its {limit} descriptors; raise `ulimit -n`");
        let refusals: Vec<&str> = outcome.assert_success().stderr.split_terminator("refused\n").collect();
        assert!(refusals.len() == 3 && refusals.iter().all(|said| said.contains(&cause)), "{outcome}");
    }
}

/// Raises `limit` step by step until `ibv_devinfo` works. Until then each run must fail and name one of `causes`.
fn fails_clearly_until_it_works(limits: &str, command: &str, causes: &str) {
    let fabric = Fabric::new("ib-pair").file("attempt", command);
    for isolation in ["mount", "preload"] {
        let script = format!(
            "for limit in {limits}; do
                bash -e attempt $limit fakeverbs run --explain --isolation {isolation} -- ibv_devinfo >out 2>&1 && exit
                echo $limit: $(cat out)
                grep -qE '{causes}' out
                fails grep -q panicked out
            done
            exit 1"
        );
        let outcome = fabric.outside(&script);
        assert!(!outcome.assert_success().stdout.is_empty(), "even the lowest limit was enough");
    }
}

#[test]
fn a_fabric_with_too_few_descriptors_names_the_cause() {
    fails_clearly_until_it_works(
        "$(seq 5 3 80)",
        r#"ulimit -n "$1"; shift; exec "$@""#,
        "Too many open files|ulimit -n",
    );
}

#[test]
fn a_fabric_on_a_full_disk_names_the_cause_and_leaves_nothing() {
    let on_small_disk = r#"mkdir -p small
        exec unshare -Urm bash -ec '
            mount -t tmpfs -o "$1" tmpfs small
            shift
            TMPDIR=$PWD/small "$@" || status=$?
            if [ -n "$(ls -A small)" ]; then echo "panicked, or left files behind"; exit 1; fi
            exit $status' bash "$@""#;
    for limits in ["size={4k,64k,256k,1m,4m,64m}", "nr_inodes={1,2,4,16,64,256,64k}"] {
        fails_clearly_until_it_works(limits, on_small_disk, "No space left on device");
    }
}

#[test]
fn a_bystander_keeps_its_verbs_while_others_use_up_the_supervisors_descriptors() {
    let fabric = Fabric::new("ib-pair").client_with("chaos_descriptors", "cc", &["rig.c", "-libverbs"]);
    fabric.outside("ulimit -n 96; fakeverbs run -- chaos_descriptors --only stand_by").assert_success();
}

#[test]
fn a_device_added_on_a_full_disk_gets_its_files_once_there_is_room() {
    let inside = "fakeverbs fault remove node1
        cat /dev/zero >small/fill || true
        fakeverbs fault add node1/fake0 || echo refused
        rm small/fill
        until cat /sys/class/infiniband/fake0/ports/1/state 2>/dev/null; do sleep 0.02; done
        ibv_devinfo | grep -c PORT_ACTIVE";
    let script = "mkdir small
        unshare -Urm bash -ec 'mount -t tmpfs -o size=8m tmpfs small
            TMPDIR=$PWD/small fakeverbs run --isolation preload -- bash -e inside'";
    let outcome = Fabric::new("ib-pair").file("inside", inside).outside(script);
    outcome.assert_success().assert_stdout("refused\n4: ACTIVE\n1\n").assert_printed("No space left on device");
}

#[test]
fn a_trace_on_a_full_disk_ends_at_a_whole_line_and_the_run_goes_on() {
    let script = "mkdir small
        unshare -Urm bash -ec 'mount -t tmpfs -o size=4k tmpfs small
            fakeverbs run --trace small/trace -- bash -ec \"for round in {1..20}; do ibv_devinfo; done\" >/dev/null
            tail -c 2 small/trace'";
    Fabric::new("ib-pair").outside(script).assert_success().assert_stdout("}\n").assert_printed("ends here: No space");
}
