//! `doctor` passes what works, and names the cause of what doesn't.

mod support;

use serde_json::Value;
use support::{Fabric, ISOLATIONS, Outcome, quote};

const DOCTOR: &str = "fakeverbs doctor --json";

fn report(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|error| panic!("{error}\n{outcome}"))
}

/// Asserts the faults, each as `KIND SUBJECT`, and the exit status that goes with them.
#[track_caller]
fn assert_faults<'a>(outcome: &'a Outcome, expected: &[&str]) -> &'a Outcome {
    let report = report(outcome);
    let brief = |fault: &Value| {
        assert!(fault["cause"] != "" && fault["cure"] != "", "{outcome}");
        let subject = fault["subject"].as_str().unwrap();
        let subject = if subject.starts_with('/') { subject.rsplit('/').next().unwrap() } else { subject };
        format!("{} {subject}", fault["kind"].as_str().unwrap())
    };
    let faults: Vec<_> = report["faults"].as_array().unwrap().iter().map(brief).collect();
    assert_eq!(faults, expected, "{outcome}");
    outcome.assert_code(i32::from(!expected.is_empty()))
}

#[test]
fn working_fixtures_have_no_fault() {
    for fixture in ["ib-pair", "roce-pair", "iwarp-pair", "netdev-name", "vpi", "bond"] {
        for isolation in ISOLATIONS {
            assert_faults(&Fabric::new(fixture).isolation(isolation).script(DOCTOR), &[]);
        }
    }
}

#[test]
fn each_broken_fixture_gets_its_own_cause() {
    let cases: [(&str, &[&str], &str); 10] = [
        ("mixed-nic", &["missing-provider usnic_0", "missing-provider usnic_1"], "usnic_verbs"),
        ("missing-provider", &["missing-provider mlx4_0"], "libmlx4-rdmav"),
        ("back-to-back", &["no-address mlx4_0/1"], "ib_ipoib"),
        ("iwarp-alias", &["several-subnets fake0/1"], "198.51.100.1/24, 203.0.113.1/24"),
        (
            "container-subset",
            &["missing-device-node mlx5_0", "missing-device-node mlx5_2"],
            "--device /dev/infiniband/uverbs2",
        ),
        ("ports-not-up", &["port-down fake0/1", "no-subnet-manager fake0/2"], "opensm"),
        ("low-memlock", &["low-memlock memlock"], "64 KiB"),
        ("gid-holes", &["empty-gid fake0/1"], "GID index 7"),
        ("zero-guid", &["zero-guid fake0"], "librdmacm"),
        ("grh-required", &["grh-required fake0/1"], "is_global"),
    ];
    for (fixture, faults, words) in cases {
        for isolation in ISOLATIONS {
            assert_faults(&Fabric::new(fixture).isolation(isolation).script(DOCTOR), faults).assert_printed(words);
        }
    }
}

#[test]
fn a_device_node_that_cannot_be_opened_is_a_fault() {
    let topology = "[[node]]\nname = \"node1\"\ndevice = [{ name = \"fake0\", cdev = \"denied\" }]";
    for isolation in ISOLATIONS {
        assert_faults(&Fabric::from_toml(topology).isolation(isolation).script(DOCTOR), &["device-node-denied fake0"]);
    }
}

#[test]
fn a_device_that_fails_to_open_is_a_fault_with_its_errno() {
    let script = format!("fakeverbs fault fail-verb node1 open_device EIO; {DOCTOR}");
    assert_faults(&Fabric::new("ib-pair").script(&script), &["open-fails fake0"]).assert_printed("I/O error");
}

#[test]
fn a_container_that_was_not_given_rdma_cm_is_told_so() {
    let inside =
        format!("mkdir given; cp -a /dev/infiniband/uverbs0 given; mount --bind given /dev/infiniband; {DOCTOR}");
    let outcome = Fabric::new("ib-pair").script(&format!("unshare -Urm bash -ec {}", quote(&inside)));
    assert_faults(&outcome, &["no-rdma-cm rdma_cm"]).assert_printed("modprobe rdma_ucm");
}

#[test]
fn the_report_leads_from_a_netdev_to_its_device() {
    let outcome = Fabric::new("netdev-name").script("fakeverbs doctor");
    let lines: Vec<_> =
        outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "kernel driver mlx4_core",
        "device node /dev/infiniband/uverbs0",
        "netdev ens4 198.51.100.1/24",
        "GID 3 ::ffff:198.51.100.1, RoCE v2, ens4",
        "No faults found.",
    ];
    assert!(expected.iter().all(|&line| lines.contains(&line.into())), "{outcome}");
    outcome.assert_success().assert_printed("\nmlx4_0 (CA").assert_printed("libfakeverbs.so");
}

/// Runs doctor in no fabric, on a host with a ConnectX-3 and only the driver files that `prepare` writes.
fn on_host(prepare: &str) -> Outcome {
    let topology = "[[node]]\nname = \"host\"\ndevice = [{ name = \"mlx4_0\", model = \"connectx-3\" }]";
    // The real libmlx4 finds no kernel behind /dev/null.
    let inside = format!(
        "mount --bind drivers /etc/libibverbs.d
        touch null; mount --bind /dev/null null
        mount -t tmpfs none /dev
        mkdir /dev/infiniband
        for file in null infiniband/uverbs0 infiniband/rdma_cm; do touch /dev/$file; mount --bind null /dev/$file; done
        ulimit -Sl hard
        export SYSFS_PATH=$PWD/sys
        {prepare}
        {DOCTOR}"
    );
    let script =
        format!("mkdir drivers; fakeverbs render -f ./topology.toml -o sys; unshare -Urm bash -ec {}", quote(&inside));
    Fabric::from_toml(topology).outside(&script)
}

/// The kinds of fault, apart from the memlock limit of the machine that runs the tests.
fn kinds(outcome: &Outcome) -> Vec<String> {
    let faults = report(outcome.assert_code(1))["faults"].as_array().unwrap().clone();
    faults.iter().map(|fault| fault["kind"].as_str().unwrap().to_owned()).filter(|kind| kind != "low-memlock").collect()
}

#[test]
fn a_provider_that_no_driver_file_names_is_told_from_one_that_is_gone() {
    let unnamed = on_host("");
    assert_eq!(
        kinds(unnamed.assert_printed("echo 'driver mlx4' > /etc/libibverbs.d/mlx4.driver")),
        ["missing-provider"]
    );
    let stale = on_host("echo 'driver nes' >drivers/nes.driver");
    assert_eq!(kinds(stale.assert_printed("libnes-rdmav")), ["stale-driver-file", "missing-provider"]);
}

#[test]
fn a_provider_for_another_libibverbs_is_named() {
    let outcome = on_host("mkdir old; touch old/libnes-rdmav2.so; echo \"driver $PWD/old/libnes\" >drivers/nes.driver");
    assert_eq!(
        kinds(outcome.assert_printed("old/libnes-rdmav2.so, of another ABI")),
        ["provider-abi", "missing-provider"]
    );
}

#[test]
fn missing_kernel_modules_are_named() {
    assert_eq!(kinds(on_host("rm -r sys/class/infiniband/*").assert_printed("modprobe mlx4_ib")), ["no-devices"]);
    let no_uverbs = on_host("rm -r sys/class/infiniband_verbs sys/class/infiniband/mlx4_0/device/infiniband_verbs");
    assert_eq!(kinds(no_uverbs.assert_printed("modprobe ib_uverbs")), ["no-uverbs"]);
}

#[test]
fn a_libibverbs_that_is_missing_is_told_from_one_that_crashes() {
    let missing = on_host("mount --bind null $(cc -print-file-name=libibverbs.so.1)");
    assert_eq!(kinds(missing.assert_printed("install libibverbs1")), ["no-libibverbs"]);
    let crashing = on_host(
        "echo '__attribute__((constructor)) void crash(void) { __builtin_abort(); }' >crash.c
        cc -shared -fPIC crash.c -o libibverbs.so.1
        ulimit -c 0
        export LD_LIBRARY_PATH=$PWD",
    );
    assert_eq!(kinds(crashing.assert_printed("SIGABRT")), ["libibverbs-fails"]);
}

#[test]
fn the_real_memlock_limit_counts_outside_a_fabric() {
    let outcome = on_host("ulimit -l 32");
    assert_eq!(report(outcome.assert_code(1).assert_printed("only 32 KiB"))["memlock"], 32 << 10);
}

/// Builds `app` against libraries that are then taken away. Were it run, it would leave a file behind.
const BUILD_APP: &str = r#"
    mkdir build
    echo 'int ibv_from_the_future(void) { return 0; }' >verbs.c
    echo 'IBVERBS_9.9 { ibv_from_the_future; };' >verbs.map
    cc -shared -fPIC verbs.c -Wl,--version-script=verbs.map,-soname,libibverbs.so.1 -o build/libibverbs.so
    cc -shared -xc /dev/null -Wl,-soname,libefa.so.9 -o build/libefa.so
    cc -shared -xc /dev/null -Wl,--no-as-needed -Lbuild -lefa -o libtransport.so
    echo 'int ibv_from_the_future(void), creat(const char *, int);
          int main(void) { return creat("ran", 0600) + ibv_from_the_future(); }' >app.c
    cc app.c -Wl,--no-as-needed,-rpath,'$ORIGIN',-rpath-link,build -Lbuild -L. -libverbs -ltransport -o app
"#;

#[test]
fn a_program_is_told_the_libraries_and_versions_that_the_host_lacks() {
    let fabric = Fabric::new("ib-pair");
    let outcome = fabric.script(&format!("{BUILD_APP}\n{DOCTOR} ./app"));
    assert_faults(&outcome, &["missing-symbol-version app", "missing-library app"])
        .assert_printed("it needs IBVERBS_9.9")
        .assert_printed("it needs libefa.so.9")
        .assert_printed("libtransport.so links it");
    assert!(!fabric.directory().join("ran").exists());
    let cured =
        fabric.script(&format!("cp build/libefa.so build/libefa.so.9; LD_LIBRARY_PATH=$PWD/build {DOCTOR} ./app"));
    assert_faults(&cured, &["missing-symbol-version app"]);
}

#[test]
fn a_program_that_can_start_has_its_rdma_libraries_listed() {
    let outcome = Fabric::new("ib-pair").script(&format!("{DOCTOR} rping"));
    let libraries = report(assert_faults(&outcome, &[]))["program"]["libraries"].clone();
    let mut names: Vec<_> =
        libraries.as_array().unwrap().iter().map(|library| library["name"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert_eq!(names, ["libibverbs.so.1", "librdmacm.so.1"]);
}

#[test]
fn a_program_that_cannot_be_read_is_an_error_and_no_verdict() {
    let fabric = Fabric::new("ib-pair").file("script", "#!/bin/sh\n").file("empty", "");
    let cases = [
        ("fakeverbs doctor ./absent", "./absent: No such file"),
        ("fakeverbs doctor ./script", "a script"),
        ("fakeverbs doctor ./empty", "not an ELF"),
        ("mkfifo pipe; fakeverbs doctor ./pipe", "not a regular file"),
        ("head -c 999 /bin/sh >cut; fakeverbs doctor ./cut", "a damaged ELF file"),
    ];
    for (script, cause) in cases {
        fabric.outside(script).assert_code(2).assert_printed(cause).assert_stdout("");
    }
}
