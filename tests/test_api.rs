//! The Rust test API, used as a dependent crate would. No test here opens a socket to anything but 127.0.0.1.

mod support;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use fakeverbs::{Device, Error, Fabric, Node, Port, Setup};

const DEADLINE: Duration = Duration::from_secs(60);

#[link(name = "ibverbs")]
unsafe extern "C" {
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut c_void;
    fn ibv_get_device_name(device: *mut c_void) -> *const c_char;
}

fn device_names() -> Vec<String> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, and is never freed.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        let name = |index| CStr::from_ptr(ibv_get_device_name(*list.offset(index))).to_string_lossy().into_owned();
        (0..count as isize).map(name).collect()
    }
}

fn host_name() -> String {
    nix::unistd::gethostname().unwrap().into_string().unwrap()
}

fn pair() -> Setup<'static> {
    Setup::fixture("ib-pair").timeout(DEADLINE)
}

fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn tell(fabric: &Fabric, topic: &str, message: &str) {
    std::os::unix::fs::symlink(message, fabric.shared_directory().join(topic)).unwrap();
}

fn hear(fabric: &Fabric, topic: &str) -> String {
    eventually(topic, || fs::read_link(fabric.shared_directory().join(topic)).ok()).display().to_string()
}

fn hang(_: &Fabric) {
    loop {
        std::thread::park();
    }
}

/// Runs `inner` as the whole of the calling test, under a harness of its own. Gives its success, stdout and stderr.
fn harness_report(arguments: &[&str], inner: impl FnOnce()) -> Option<(bool, String, String)> {
    if std::env::var_os("INNER_TEST").is_some() {
        inner();
        return None;
    }
    let mut harness = Command::new(std::env::current_exe().unwrap());
    harness.args([std::thread::current().name().unwrap(), "--exact"]).args(arguments);
    let output = harness.env("INNER_TEST", "1").env_remove("RUST_TEST_NOCAPTURE").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Some((output.status.success(), text(output.stdout), text(output.stderr)))
}

#[test]
fn the_body_sees_the_first_node_through_libibverbs() {
    pair().run(|_| {
        assert_eq!(host_name(), "node1");
        assert_eq!(device_names(), ["fake0"]);
    });
}

#[test]
fn a_topology_comes_from_text_a_file_or_builders() {
    const TEXT: &str = "[[node]]\nname = 'a'\n[[node]]\nname = 'b'\n[[node.device]]\nname = 'mlx5_3'\n";
    Setup::toml(TEXT).on("b").run(|_| assert_eq!(device_names(), ["mlx5_3"]));

    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("lab.toml"), TEXT).unwrap();
    let fabric = Setup::file(directory.path().join("lab.toml")).start().unwrap();
    assert_eq!(fabric.port("b/mlx5_3/1").unwrap().state, "active");
}

#[test]
fn builders_set_what_a_topology_file_can() {
    let storage = Port::roce().network("storage").netdev("ens4").address("198.51.100.{n}/24").set("state", "down");
    let adapter = Device::new("mlx5_0").model("connectx-6").limit("max_qp", 64).limit("max_pd", 7);
    let node = Node::new("gpu[1-3]").device(adapter.port(Port::infiniband()).port(storage));
    Setup::nodes([node.device(Device::new("iw0").port(Port::iwarp()))]).on("gpu2").run(|fabric| {
        let mut names = device_names();
        names.sort();
        assert_eq!(names, ["iw0", "mlx5_0"]);
        let port = fabric.port("gpu3/mlx5_0/2").unwrap();
        assert_eq!([port.link, port.network, port.state, port.netdev.unwrap()], ["roce", "storage", "down", "ens4"]);
        assert_eq!(port.addresses[0], "198.51.100.3/24");

        let output = Command::new("ibv_devinfo").args(["-v", "-d", "mlx5_0"]).output().unwrap();
        let words = String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
        for line in ["vendor_part_id: 4123 ", "max_qp: 64 ", "max_pd: 7 "] {
            assert!(words.contains(line), "{line} is not in {words}");
        }
    });
}

#[test]
fn wrong_names_are_refused_with_the_valid_ones() {
    let refusal = |setup: Setup<'_>| setup.try_run(|_| Ok(())).unwrap_err().to_string();
    assert!(refusal(Setup::fixture("ib-piar")).contains("ib-pair"));
    assert!(refusal(Setup::file("absent.toml")).contains("absent.toml"));
    assert!(refusal(Setup::toml("[[node]]\nnmae = 'a'")).contains("Setup::toml:2"));
    assert!(refusal(pair().on("node3")).contains("node2"));
    assert!(refusal(pair().peer("node3", hang)).contains("node2"));
    assert!(pair().peer("node2", hang).start().is_err());

    let fabric = pair().start().unwrap();
    assert!(fabric.command("node3", "true").unwrap_err().to_string().contains("node2"));
    assert!(fabric.port("node1/fake0/2").unwrap_err().to_string().contains("node2/fake0/1"));
    assert!(fabric.fault("link-dwon node1/fake0/1").unwrap_err().to_string().contains("link-down"));
}

#[test]
fn peers_run_at_once_on_their_own_nodes() {
    let reply = |fabric: &Fabric| tell(fabric, "reply", &format!("{} to {}", host_name(), hear(fabric, "request")));
    pair().peer("node2", reply).run(|fabric| {
        tell(fabric, "request", &host_name());
        assert_eq!(hear(fabric, "reply"), "node2 to node1");
    });
}

#[test]
fn commands_move_bytes_that_the_counters_show() {
    let fabric = pair().start().unwrap();
    let pingpong = || {
        let mut command = fabric.command("node2", "timeout").unwrap();
        let port = (20000 + std::process::id() % 10000).to_string();
        command.args(["60", "ibv_rc_pingpong", "-n", "10", "-s", "100", "-p", &port]);
        command
    };
    let mut server = pingpong().stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("the ping-pong", || pingpong().arg("127.0.0.1").output().unwrap().status.success().then_some(()));
    assert!(server.wait().unwrap().success());
    assert_eq!(fabric.port("node2/fake0/1").unwrap().tx_bytes, 2000);
    assert_eq!(fabric.port("node1/fake0/1").unwrap().tx_bytes, 0);
}

#[test]
fn a_fault_stays_in_its_own_fabric() {
    let (broken, whole) = (pair().start().unwrap(), pair().start().unwrap());
    broken.fault("link-down node2/fake0/1").unwrap();
    assert_eq!(broken.port("node2/fake0/1").unwrap().state, "down");
    assert_eq!(whole.port("node2/fake0/1").unwrap().state, "active");
}

#[test]
fn stopping_a_fabric_leaves_no_process_or_file() {
    let fabric = pair().start().unwrap();
    let shared = fabric.shared_directory();
    let mut sleeper = fabric.command("node2", "sleep").unwrap().arg("120").spawn().unwrap();
    fabric.stop().unwrap();
    assert!(!sleeper.wait().unwrap().success());
    assert!(!shared.parent().unwrap().exists());
}

#[test]
#[should_panic(expected = "lost 3 packets")]
fn a_panic_of_the_body_is_the_tests_panic() {
    pair().run(|_| panic!("lost {} packets", host_name().len() - 2));
}

#[test]
#[should_panic(expected = "the server gave up")]
fn a_panic_of_a_background_closure_ends_a_waiting_body() {
    pair().background("node2", |_| panic!("the server gave up")).run(hang);
}

#[test]
fn the_test_waits_for_a_peer_until_its_timeout() {
    let limit = Duration::from_millis(300);
    let Err(Error::Timeout { nodes, .. }) = pair().timeout(limit).peer("node2", hang).try_run(|_| Ok(())) else {
        panic!("it did not time out");
    };
    assert_eq!(nodes[0], "node2");
}

#[test]
fn a_crashed_node_ends_its_background_closure_and_the_test_goes_on() {
    let victim = |fabric: &Fabric| {
        tell(fabric, "pid", &std::process::id().to_string());
        hang(fabric);
    };
    pair().background("node2", victim).run(|fabric| {
        let process = Path::new("/proc").join(hear(fabric, "pid"));
        fabric.fault("crash node2").unwrap();
        eventually("the victim's end", || (!process.exists()).then_some(()));
    });
}

#[test]
fn each_call_of_a_test_has_its_own_outcome() {
    let failure = |cause: &str| Err(Error::Closure { node: "node1".into(), cause: cause.into() });
    assert_eq!(pair().try_run(|_| Err("no route".into())), failure("no route"));
    assert!(catch_unwind(|| pair().run(|_| panic!("second"))).is_err());
    assert_eq!(pair().try_run(|_| std::process::exit(0)), failure("its process ended with exit status: 0"));
    for (fixture, link) in [("ib-pair", "infiniband"), ("roce-pair", "roce")] {
        let seen = Setup::fixture(fixture).try_run(|fabric| Err(fabric.port("node1/fake0/1")?.link.into()));
        assert_eq!(seen, failure(link));
    }
}

#[test]
fn a_body_that_cannot_be_reached_fails_instead_of_passing() {
    let call = || pair().try_run(|_| Ok(()));
    let unnamed = std::thread::spawn(call);
    let misnamed = std::thread::Builder::new().name("worker".into()).spawn(call).unwrap();
    for thread in [unnamed, misnamed] {
        assert!(matches!(thread.join().unwrap(), Err(Error::Rerun(cause)) if cause.contains("own thread")));
    }
}

#[test]
fn a_run_inside_a_closure_is_refused() {
    pair().run(|_| assert!(matches!(pair().try_run(|_| Ok(())), Err(Error::Rerun(_)))));
}

#[test]
fn only_a_strict_fabric_fails_for_misuse() {
    let sandbox = support::Fabric::new("ib-pair").client("early_dereg");
    let misused = |setup: Setup<'_>| {
        let fabric = setup.start().unwrap();
        let mut client = fabric.command("node1", sandbox.directory().join("bin/early_dereg")).unwrap();
        assert!(client.status().unwrap().success());
        fabric
    };
    assert_eq!(misused(pair()).stop(), Ok(()));
    assert!(matches!(misused(pair().strict()).stop(), Err(Error::Misuse(lines)) if lines[0].contains("deregistered")));
    let dropped = misused(pair().strict());
    assert!(catch_unwind(AssertUnwindSafe(|| drop(dropped))).is_err());
}

#[test]
fn explain_and_trace_record_a_failed_verb() {
    let inner = || {
        let directory = tempfile::tempdir().unwrap();
        let trace = directory.path().join("trace");
        let node = Node::new("small").device(Device::new("fake0").limit("max_cqe", 7));
        Setup::nodes([node]).explain().trace(&trace).run(|_| {
            assert!(!Command::new("ibv_rc_pingpong").status().unwrap().success());
        });
        assert!(fs::read_to_string(trace).unwrap().contains("create_cq"));
    };
    let Some((passed, report, stderr)) = harness_report(&[], inner) else { return };
    assert!(passed && stderr.contains("fakeverbs: small/fake0") && stderr.contains("EINVAL"), "{report}{stderr}");
}

#[test]
fn a_failure_with_random_faults_prints_their_seed() {
    let inner = || {
        pair().seed(4711).run(|fabric| {
            fabric.fault("loss node1 --rate 0.5").unwrap();
            panic!("a datagram was lost");
        });
    };
    let Some((passed, report, _)) = harness_report(&[], inner) else { return };
    assert!(!passed && report.contains("a datagram was lost") && report.contains(".seed(4711)"), "{report}");
}

#[test]
fn a_failure_is_reported_once_with_its_place_and_captured_output() {
    let inner = || {
        println!("before the fabric");
        pair().run(|_| {
            print!("said on {}", host_name());
            assert_eq!(host_name(), "node2");
        });
    };
    let Some((passed, report, stderr)) = harness_report(&["--test-threads=1"], inner) else { return };
    assert!(!passed);
    assert_eq!(stderr, "");
    for text in ["running 1 test", "before the fabric", "said on node1", "panicked at tests/test_api.rs", "1 failed"] {
        assert_eq!(report.matches(text).count(), 1, "{text} in {report}");
    }
}

#[test]
fn a_passing_test_is_silent() {
    let Some((passed, report, stderr)) = harness_report(&[], || pair().run(|_| println!("chatter"))) else { return };
    assert!(passed && !report.contains("chatter") && stderr.is_empty(), "{report}{stderr}");
}
