//! The Rust API of the first release, used in every way that a change could break: struct literals, patterns with no
//! `..`, exact signatures and trait bounds. If this file stops compiling, so do users' programs: change the API instead.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use fakeverbs::{Device, DeviceStatus, Error, Fabric, Node, NodeStatus, Port, PortStatus, QpStatus, Setup, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

fn status_literal() -> Status {
    let port = PortStatus {
        port: 1_u8,
        link: String::from("infiniband"),
        network: String::from("ib"),
        state: String::from("active"),
        lid: 2_u16,
        netdev: Some(String::from("ib0")),
        addresses: vec![String::from("198.51.100.1/24")],
        tx_bytes: 3_u64,
        rx_bytes: 4_u64,
        tx_packets: 5_u64,
        rx_packets: 6_u64,
    };
    let qp = QpStatus {
        qpn: 18_u32,
        transport: String::from("RC"),
        state: String::from("RTS"),
        pid: 7_u32,
        peer: Some(String::from("node2/fake0/1")),
        peer_qpn: Some(19_u32),
    };
    let device =
        DeviceStatus { name: String::from("fake0"), model: String::from("generic"), ports: vec![port], qps: vec![qp] };
    let node = NodeStatus {
        name: String::from("node1"),
        address: String::from("192.0.2.1"),
        devices: vec![device],
        listeners: Vec::new(),
    };
    Status { isolation: String::from("preload"), seed: 8_u64, supervisor_pid: 9_u32, nodes: vec![node] }
}

#[test]
fn a_status_that_a_user_saved_as_json_equals_its_literal() {
    let mut saved = json!({"isolation": "preload", "seed": 8, "supervisor_pid": 9, "nodes": [{
        "name": "node1", "address": "192.0.2.1", "listeners": [],
        "devices": [{
            "name": "fake0", "model": "generic",
            "ports": [{
                "port": 1, "link": "infiniband", "network": "ib", "state": "active", "lid": 2, "netdev": "ib0",
                "addresses": ["198.51.100.1/24"], "tx_bytes": 3, "rx_bytes": 4, "tx_packets": 5, "rx_packets": 6,
            }],
            "qps": [
                {"qpn": 18, "transport": "RC", "state": "RTS", "pid": 7, "peer": "node2/fake0/1", "peer_qpn": 19},
            ],
        }],
    }]});
    assert_eq!(serde_json::from_value::<Status>(saved.clone()).unwrap(), status_literal());

    saved["nodes"][0]["listeners"] = json!([{"space": "tcp", "address": "0.0.0.0:7174", "port": 7174}]);
    let listener = serde_json::from_value::<Status>(saved).unwrap().nodes.remove(0).listeners.remove(0);
    let fields: (String, String, u16) = (listener.space, listener.address, listener.port);
    assert_eq!(fields, ("tcp".into(), "0.0.0.0:7174".into(), 7174));
}

fn describe(error: Error) -> String {
    match error {
        Error::Topology(text) | Error::Fabric(text) | Error::Rerun(text) => text,
        Error::Closure { node, cause } => node + &cause,
        Error::Timeout { limit, nodes } => format!("{} {}", Duration::as_secs(&limit), nodes.join(" ")),
        Error::Misuse(lines) => lines.concat(),
        _ => "a later release's".into(),
    }
}

#[test]
fn errors_are_built_and_taken_apart_by_their_fields() {
    assert_eq!(describe(Error::Timeout { limit: Duration::from_secs(3), nodes: vec!["a".into()] }), "3 a");
    assert_eq!(describe(Error::Closure { node: "a".into(), cause: "b".into() }), "ab");
    assert!(matches!(Setup::fixture("no-such").start(), Err(Error::Topology(_))));
    assert!(matches!(Setup::file("no/such.toml").start(), Err(Error::Topology(_))));
    assert!(matches!(Setup::toml("[").start(), Err(Error::Topology(_))));
}

const _: fn() = || {
    fn data<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + UnwindSafe + 'static>() {}
    fn builder<T: Clone + Debug + Send + Sync + UnwindSafe + RefUnwindSafe + 'static>() {}
    fn error<T: std::error::Error + Eq>() {}
    fn shared_by_threads<T: Send + Sync + 'static>() {}
    data::<(Status, NodeStatus, DeviceStatus, PortStatus, QpStatus, Error)>();
    builder::<(Node, Device, Port)>();
    error::<Error>();
    shared_by_threads::<Fabric>();
};

#[test]
fn every_builder_and_method_keeps_its_signature_and_meaning() {
    let roce = Port::roce().network("rail").netdev("ens4").address("198.51.100.{n}/24").set("mtu", 9000);
    let node = Node::new("gpu[1-2]")
        .set("memlock", "64 MiB")
        .device(Device::new("mlx5_0").model("connectx-6").limit("max_qp", 64_i64).set("fw_ver", "1.2.3").port(roce))
        .device(Device::new("ib0").port(Port::infiniband()))
        .device(Device::new("iw0").port(Port::iwarp().address("203.0.113.{n}/24")));
    let directory = tempfile::tempdir().unwrap();
    let trace = directory.path().join("trace.jsonl");
    let started: Result<Fabric, Error> = Setup::nodes([node]).explain().strict().seed(7_u64).trace(&trace).start();
    let fabric = started.unwrap();

    let command: Result<Command, Error> = fabric.command("gpu2", "cat");
    let firmware = command.unwrap().arg("/sys/class/infiniband/mlx5_0/fw_ver").output().unwrap().stdout;
    assert_eq!(firmware, b"1.2.3\n");
    let (): () = fabric.fault("link-down gpu2/mlx5_0/1").unwrap();
    let port: Result<PortStatus, Error> = fabric.port("gpu2/mlx5_0/1");
    assert_eq!(port.unwrap().state, "down");
    let Status { isolation: _, seed, supervisor_pid: _, nodes } = fabric.status().unwrap();
    assert_eq!((seed, nodes.len()), (7, 2));
    let shared: PathBuf = fabric.shared_directory();
    assert!(shared.is_dir());
    let stopped: Result<(), Error> = fabric.stop();
    assert_eq!(stopped, Ok(()));
    assert!(std::fs::read_to_string(trace).unwrap().contains("link-down gpu2/mlx5_0/1"));
}

#[test]
fn closures_borrow_and_need_not_be_send() {
    let name = std::rc::Rc::new(String::from("node2"));
    let setup: Setup<'_> = Setup::fixture("ib-pair")
        .on(&name)
        .timeout(Duration::from_secs(60))
        .peer("node1", |_: &Fabric| assert_eq!(*name, "node2"))
        .background("node1", |_: &Fabric| drop(name.clone()));
    let failed: Result<(), Error> = setup.try_run(|_: &Fabric| Err(name.as_str().into()));
    assert_eq!(failed, Err(Error::Closure { node: "node2".into(), cause: "node2".into() }));
    let (): () = Setup::fixture("ib-pair").run(|fabric: &Fabric| assert!(fabric.port("node1/fake0/1").is_ok()));
}

#[test]
fn every_fixture_and_model_keeps_its_name() {
    let fixtures = "back-to-back bond container-subset gid-holes grh-required ib-pair iwarp-alias iwarp-pair \
        low-memlock missing-provider mixed-nic netdev-name ports-not-up roce-pair vpi zero-guid";
    for name in fixtures.split(' ') {
        assert_eq!(Setup::fixture(name).start().unwrap().status().unwrap().nodes[1].name, "node2", "{name}");
    }
    let models = "broadcom chelsio connectx-3 connectx-5 connectx-6-dx connectx-6 connectx-7 e810 efa generic \
        omni-path qib usnic";
    for model in models.split(' ') {
        let fabric = Setup::nodes([Node::new("host").device(Device::new("card0").model(model))]).start().unwrap();
        assert_eq!(fabric.status().unwrap().nodes[0].devices[0].model, model);
    }
}
