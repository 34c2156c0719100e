//! Machines that are unlike this one. Old kernels and headers have scripts of their own.

mod support;

use support::{Fabric, Isolation};

#[test]
fn a_child_forked_during_a_listing_or_a_search_for_devices_does_not_hang() {
    let fabric = Fabric::new("ib-pair").client_with("forking", "cc", &["rig.c", "-libverbs", "-pthread"]);
    fabric.isolation(Isolation::Preload).script("forking").assert_success();
}

#[test]
fn netlink_and_queues_work_without_what_gvisor_lacks() {
    let fabric = Fabric::new("ib-pair").client("like_gvisor");
    let fabric = fabric.client_with("verbs_queues", "cc", &["rig.c", "-libverbs", "-pthread"]);
    let job = "ip -4 -o address show ib0; rdma link; verbs_queues";
    fabric
        .outside(&format!("like_gvisor fakeverbs run --isolation preload -- bash -ec '{job}'"))
        .assert_success()
        .assert_printed("inet 198.51.100.1/24")
        .assert_printed("link fake0/1 ");
}

#[test]
fn doctor_knows_the_renamed_libibverbs_of_a_wheel() {
    let script = "echo 'int ibv_fork_init(void) { return 0; }' >verbs.c
        echo 'int ibv_fork_init(void); int start(void) { return ibv_fork_init(); }' >user.c
        cc -shared -fPIC -o libibverbs-0f3a91bc.so.1.14 -Wl,-soname,libibverbs-0f3a91bc.so.1.14 verbs.c
        cc -shared -fPIC -o libuser.so user.c ./libibverbs-0f3a91bc.so.1.14 -Wl,-rpath,'$ORIGIN'
        fakeverbs doctor ./libuser.so";
    Fabric::new("ib-pair").script(script).assert_printed("libibverbs-0f3a91bc").assert_not_printed("links no RDMA");
}
