//! One build of the library serves every supported rdma-core, however it is loaded, and discovery goes by netlink.

mod support;

use support::{Fabric, ISOLATIONS, Listening};

const PINGPONG: Listening = Listening::Tcp(18515);
const ROUNDS: u64 = 20;

/// A fabric whose tools and libibverbs come from a conda environment, or from the system.
fn fabric(fixture: &str, release: Option<&str>) -> Fabric {
    let fabric = Fabric::new(fixture);
    match release {
        Some(release) => fabric.conda(&format!("rdma-core-{release}")),
        None => fabric,
    }
}

fn serves(release: Option<&str>) {
    let library = if release.is_some() { "$CONDA_PREFIX/lib/libibverbs.so.1" } else { "libibverbs.so.1" };
    let infiniband = fabric("ib-pair", release).client("late_loader");
    let described = infiniband.script("ldd $(command -v ibv_devinfo); ibv_devinfo -v");
    described.assert_success().assert_printed("hca_id:\tfake0").assert_printed("PORT_ACTIVE (4)");
    described.assert_not_printed("libibverbs: ").assert_not_printed("fakeverbs: ");
    if let Some(release) = release {
        described.assert_printed(&format!("rdma-core-{release}/"));
    }
    infiniband.script(&format!("late_loader {library}")).assert_stdout("fake0 active\nfake0 active\n");

    let roce = fabric("roce-pair", release);
    let cases = [
        (&infiniband, "", 4096),
        (&infiniband, "-e", 4096),
        (&infiniband, "-s 65536", 65536),
        // `ibv_wr_*` and extended CQs depend on the two measurements that no public slot gives.
        (&infiniband, "-N -t", 4096),
        (&roce, "-g 3", 4096),
    ];
    for (fabric, options, size) in cases {
        let command = format!("ibv_rc_pingpong -c -n {ROUNDS} {options}");
        fabric
            .pair(&command, PINGPONG, &format!("{command} node1"))
            .assert_success()
            .assert_not_printed("invalid data")
            .assert_bytes_crossed("node1", "node2", size * ROUNDS)
            .assert_bytes_crossed("node2", "node1", size * ROUNDS);
    }
}

#[test]
fn serves_the_system_rdma_core() {
    serves(None);
}

macro_rules! releases {
    ($($test:ident: $release:literal,)+) => {$(
        #[test]
        #[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
        fn $test() {
            serves(Some($release));
        }
    )+};
}

releases! {
    serves_rdma_core_28: "28.9",
    serves_rdma_core_53: "53.0",
    serves_rdma_core_57: "57.0",
    serves_rdma_core_59: "59.0",
    serves_rdma_core_63: "63.1",
    serves_rdma_core_65: "65.0",
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn two_releases_in_one_process_each_get_their_own_layout() {
    let [old, new] = ["rdma-core-28.9", "rdma-core-65.0"].map(|name| support::conda(name).join("lib/libibverbs.so.1"));
    Fabric::new("ib-pair")
        .client("late_loader")
        .script(&format!("late_loader {} {}", old.display(), new.display()))
        .assert_stdout(&"fake0 active\n".repeat(4));
}

#[test]
fn a_linked_libmlx5_does_not_take_an_emulated_connectx() {
    for isolation in ISOLATIONS {
        Fabric::new("bond")
            .isolation(isolation)
            .script(
                "grep -q v000015B3 /sys/class/infiniband/mlx5_bond_0/device/modalias
                    LD_PRELOAD=$LD_PRELOAD:libmlx5.so.1 ibv_devinfo",
            )
            .assert_success()
            .assert_printed("PORT_ACTIVE (4)");
    }
}

#[test]
fn nobody_claims_a_device_without_a_provider() {
    // The host's libmlx4 goes by PCI id, and its librxe by name.
    let topology = r#"
        [[node]]
        name = "node1"
        device = [{ name = "mlx4_0", model = "connectx-3", provider = false }, { name = "rxe0", provider = false }]
    "#;
    Fabric::from_toml(topology)
        .script("ls /sys/class/infiniband; LD_PRELOAD=$LD_PRELOAD:libmlx4.so.1 ibv_devices | tail -n +3")
        .assert_stdout("mlx4_0\nrxe0\n");
}

#[test]
fn rdma_shows_the_devices_and_ports_that_sysfs_does() {
    support::require("rdma", "iproute2");
    for isolation in ISOLATIONS {
        let fabric = Fabric::new("vpi").isolation(isolation);
        let outcome = fabric.script(
            "cd /sys/class/infiniband/mlx4_0; cat node_guid >~/guid; echo $(($(cat ports/2/lid))) >~/lid
            rdma dev; rdma link; rdma link show mlx4_0/2; rdma system",
        );
        let (guid, lid) = (fabric.read("guid"), fabric.read("lid"));
        let (guid, lid) = (guid.trim(), lid.trim());
        let lines: Vec<_> = outcome.assert_success().stdout.lines().map(str::trim_end).collect();
        let [device, ethernet, infiniband, named, system] = lines[..] else { panic!("{outcome}") };
        assert!(device.starts_with("0: mlx4_0: node_type ca fw "), "{outcome}");
        assert!(device.contains(&format!("node_guid {guid}")), "{outcome}");
        assert_eq!(ethernet, "link mlx4_0/1 state ACTIVE physical_state LINK_UP netdev eth1");
        assert!(
            infiniband.starts_with(&format!("link mlx4_0/2 subnet_prefix fe80:0000:0000:0000 lid {lid} ")),
            "{outcome}"
        );
        assert_eq!((named, system), (infiniband, "netns shared copy-on-fork on"));
    }
}

#[test]
fn rdma_is_refused_a_change_and_a_port_that_does_not_exist() {
    Fabric::new("ib-pair")
        .script("fails rdma dev set fake0 name other; fails rdma link show fake0/2; ls /sys/class/infiniband")
        .assert_success()
        .assert_printed("Operation not permitted")
        .assert_stdout("fake0\n");
}

#[test]
fn a_dump_longer_than_a_datagram_arrives_whole() {
    let devices: String = (0..48).map(|number| format!("[[node.device]]\nname = \"fake{number}\"\n")).collect();
    Fabric::from_toml(&format!("[[node]]\nname = \"node1\"\n{devices}"))
        .script("rdma dev | wc -l; ibv_devices | grep -c fake")
        .assert_stdout("48\n48\n");
}

#[test]
fn a_libibverbs_that_cannot_be_measured_is_named_once_and_left_alone() {
    // Its contexts are all zeros, and a registration would end the process.
    let source = "#include <stdlib.h>
        void verbs_register_driver_99(void) { abort(); }
        void verbs_set_ops(void) {}
        void verbs_uninit_context(void) {}
        void *_verbs_init_and_alloc_context(void *device, int fd, size_t size) { return calloc(1, size); }";
    let outcome = Fabric::new("ib-pair").file("odd.c", source).script(
        "cc -shared -fPIC odd.c -o libibverbs.so.1
        printf 'dev\\nlink\\n' | LD_PRELOAD=$LD_PRELOAD:$PWD/libibverbs.so.1 rdma -b -",
    );
    outcome.assert_success().assert_printed("link fake0/1");
    let message = "libibverbs.so.1 can't use emulated devices: its verbs_context holds no ibv_context";
    assert_eq!(outcome.stderr.matches(message).count(), 1, "{outcome}");
}
