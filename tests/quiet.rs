//! Quiet mode removes libibverbs' warnings about drivers and chosen devices, and changes nothing else.

mod support;

use support::{Fabric, ISOLATIONS, Outcome, quote};

const NO_DRIVER: &str = "no userspace device-specific driver found for";
const STALE: &str = "couldn't load driver";

/// The host's own libmlx4 claims the ConnectX, and nothing claims the usNIC.
const HOST: &str = r#"
    [[node]]
    name = "host"
    device = [{ name = "mlx4_0", model = "connectx-3" }, { name = "usnic_0", model = "usnic" }]
"#;

/// Runs a command in no fabric, on what looks like a real host with a stale driver file.
fn on_host(fabric: Fabric, command: &str) -> Outcome {
    let inside = format!(
        r#"mount --bind drivers "${{CONDA_PREFIX-}}/etc/libibverbs.d"
        mount -t tmpfs none /dev
        mkdir /dev/infiniband
        touch /dev/infiniband/uverbs0 /dev/infiniband/uverbs1
        export SYSFS_PATH=$PWD/sys IBV_SHOW_WARNINGS=1
        {command}"#
    );
    let outcome = fabric
        .file("host.toml", HOST)
        .file("drivers/mlx4.driver", "driver mlx4\n")
        .file("drivers/nes.driver", "driver nes\n")
        .outside(&format!(
            "fakeverbs render -f ./host.toml -o sys
            export LIBRARY=$(fakeverbs lib) FAKEVERBS_LIBRARY_DIR=$TMPDIR
            unshare -Urm bash -ec {}",
            quote(&inside)
        ));
    outcome.assert_success();
    outcome
}

fn system() -> Fabric {
    Fabric::new("ib-pair")
}

fn drops_both_warnings_and_keeps_the_devices(fabric: impl Fn() -> Fabric) {
    let plain = on_host(fabric(), "ibv_devices");
    plain.assert_printed(STALE).assert_printed(&format!("{NO_DRIVER} usnic_0"));
    assert_eq!(plain.stderr.matches("libibverbs: ").count(), 2, "{plain}");
    assert!(plain.stdout.contains("mlx4_0") && !plain.stdout.contains("usnic"), "{plain}");
    for command in ["LD_PRELOAD=$LIBRARY ibv_devices", "fakeverbs quiet -- ibv_devices"] {
        let quiet = on_host(fabric(), command);
        quiet.assert_stdout(&plain.stdout).assert_not_printed("libibverbs: ");
    }
}

#[test]
fn the_system_libibverbs_is_silenced_and_lists_the_same_devices() {
    drops_both_warnings_and_keeps_the_devices(system);
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn the_oldest_and_the_newest_libibverbs_are_silenced_too() {
    for release in ["rdma-core-28.9", "rdma-core-65.0"] {
        drops_both_warnings_and_keeps_the_devices(|| system().conda(release));
    }
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn warnings_about_the_configuration_and_a_kernel_abi_go_in_every_release() {
    let cases = [
        ("echo nonsense >$drivers/bad.driver", "ignoring bad config directive"),
        ("ln -s nowhere $drivers/gone.driver", "couldn't stat config file"),
        ("mount -t tmpfs none ${drivers%/*}", "couldn't open config directory"),
        ("echo 99 >abi; mount --bind abi sys/class/infiniband_verbs/uverbs0/abi_version", "support the kernel ABI"),
    ];
    for release in [None, Some("rdma-core-28.9"), Some("rdma-core-65.0")] {
        for (damage, warning) in cases {
            let script = format!(
                "drivers=${{CONDA_PREFIX-}}/etc/libibverbs.d; {damage}
                ibv_devices 2>&1 >plain
                fakeverbs quiet --device 'mlx4*' --device 'usnic*' -- ibv_devices >quiet
                cmp plain quiet"
            );
            let outcome = on_host(release.into_iter().fold(system(), Fabric::conda), &script);
            assert!(outcome.stdout.contains(warning) && outcome.stderr.is_empty(), "{release:?}\n{outcome}");
        }
    }
}

#[test]
fn a_kernel_abi_warning_about_another_device_stays() {
    let script = "echo 99 >abi; mount --bind abi sys/class/infiniband_verbs/uverbs0/abi_version
        fakeverbs quiet -- ibv_devices";
    on_host(system(), script).assert_printed("does not support the kernel ABI of 99");
}

#[test]
fn a_device_that_a_real_provider_claims_is_listed_even_if_it_matches() {
    let outcome = on_host(system(), "fakeverbs quiet --device '*' -- ibv_devices");
    assert!(outcome.stdout.contains("mlx4_0") && outcome.stderr.is_empty(), "{outcome}");
}

#[test]
fn only_matching_devices_are_silenced() {
    on_host(system(), "fakeverbs quiet --device 'qib*' -- ibv_devices")
        .assert_printed(NO_DRIVER)
        .assert_not_printed(STALE);
    let by_driver = on_host(system(), "fakeverbs quiet --device 'qib*' --device '*_verbs' -- ibv_devices");
    by_driver.assert_not_printed(NO_DRIVER);
}

#[test]
fn an_empty_list_turns_quiet_mode_off() {
    on_host(system(), "FAKEVERBS_QUIET= LD_PRELOAD=$LIBRARY ibv_devices")
        .assert_printed(NO_DRIVER)
        .assert_printed(STALE);
}

#[test]
fn a_fixture_warns_as_its_host_would_until_it_is_quiet() {
    for isolation in ISOLATIONS {
        let fabric = Fabric::new("mixed-nic").isolation(isolation).env("IBV_SHOW_WARNINGS", "1");
        let plain = fabric.script("ibv_devinfo");
        plain.assert_success().assert_printed("hca_id:\tfake0");
        plain.assert_printed(&format!("{NO_DRIVER} usnic_0")).assert_printed(&format!("{NO_DRIVER} usnic_1"));
        for script in ["fakeverbs quiet -- ibv_devinfo", "FAKEVERBS_QUIET=usnic_verbs ibv_devinfo"] {
            fabric.script(script).assert_success().assert_stdout(&plain.stdout).assert_not_printed(NO_DRIVER);
        }
    }
}

#[test]
fn other_output_passes_unchanged() {
    for fortified in ["-D_FORTIFY_SOURCE=0", "-D_FORTIFY_SOURCE=2"] {
        let fabric = system().client_with("formatter", "cc", &["-O1", "-U_FORTIFY_SOURCE", fortified]);
        let (plain, quiet) = (fabric.outside("formatter word"), fabric.outside("fakeverbs quiet -- formatter word"));
        assert_eq!(plain.stderr, "libibverbs: 2 2 3 4 5 6 word 3.0 5.0 No such file or directory\n");
        assert_eq!((quiet.stdout, quiet.stderr), (plain.stdout, plain.stderr));
    }
}

#[test]
fn the_command_keeps_its_status_and_its_own_preloads() {
    let fabric = system();
    fabric.outside("fakeverbs quiet -- sh -c 'exit 7'").assert_code(7);
    fabric.outside("fakeverbs quiet -- no-such-command").assert_code(127).assert_printed("no-such-command");
    let outcome = fabric.outside("LD_PRELOAD=libm.so.6 fakeverbs quiet -- printenv LD_PRELOAD");
    outcome.assert_printed("libm.so.6").assert_printed("libfakeverbs.so");
}
