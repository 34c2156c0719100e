//! Each model behaves as its driver does. The cases are in `clients/models.c`.

use crate::support::Fabric;

fn host(keys: &str) -> Fabric {
    let topology = format!("[[node]]\nname = 'node1'\n{keys}");
    Fabric::from_toml(&topology).client_with("models", "cc", &["rig.c", "-libverbs", "-pthread"])
}

#[test]
fn the_cards_that_mlx5_drives_have_its_habits_and_generic_has_not() {
    for model in ["connectx-5", "connectx-6", "connectx-6-dx", "connectx-7"] {
        let keys = format!("device.model = '{model}'\ndevice.port.addresses = ['198.51.100.1/24']");
        host(&keys).script("models 'mlx5_*'").assert_success();
    }
    host("device.model = 'connectx-6'").flags(&["--chaos"]).script("models 'mlx5_*' '-*undefined*'").assert_success();
    host("device.model = 'generic'").script("models 'generic_*'").assert_success();
}

#[test]
fn each_model_lacks_what_its_driver_lacks() {
    let rdmavt = "rereg_mr extended_cq extended_qp parent_domain clock atomic_write zero_based advise_mr";
    for (model, lacking) in [
        ("generic", ""),
        ("connectx-7", "atomic_write zero_based"),
        ("connectx-3", "extended_qp parent_domain atomic_write zero_based advise_mr"),
        (
            "chelsio",
            "resize_cq rereg_mr extended_cq extended_qp parent_domain clock atomic_write zero_based uc advise_mr",
        ),
        ("e810", "extended_qp parent_domain clock atomic_write zero_based uc advise_mr"),
        ("broadcom", "rereg_mr extended_cq parent_domain clock atomic_write zero_based uc advise_mr"),
        ("omni-path", rdmavt),
        ("qib", rdmavt),
    ] {
        let keys = format!("device.model = '{model}'\ndevice.port.addresses = ['198.51.100.1/24']");
        let outcome = host(&keys).script("models --only lists_what_is_lacking");
        assert_eq!(outcome.assert_success().stdout.trim(), lacking, "{model}");
    }
}

#[test]
fn a_reserved_qkey_takes_a_capability() {
    let script = "models --only sets_a_reserved_qkey; unshare --map-root-user models --only sets_a_reserved_qkey";
    host("[[node.device]]").script(script).assert_stdout("Operation not permitted\nSuccess\n");
}

#[test]
fn memlock_can_follow_the_process_and_by_default_does_not() {
    let script = "models --only follows_its_own_memlock";
    host("memlock = 'ulimit'\n[[node.device]]").script(script).assert_success();
    host("[[node.device]]").script(script).assert_failure().assert_printed("succeeded");
}
