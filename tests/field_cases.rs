//! Host configurations from public bug reports: each fixture shows its symptom to a stock tool, and has a control.

mod support;

use support::{Fabric, Listening, Outcome};

/// Runs `ibv_rc_pingpong` with these options on each side.
fn pingpong(fabric: &Fabric, server: &str, client: &str) -> Outcome {
    let command = "ibv_rc_pingpong -c -n 10";
    fabric.pair(&format!("{command} {server}"), Listening::Tcp(18515), &format!("{command} {client} node1"))
}

#[track_caller]
fn assert_pingpong_works(fabric: &Fabric, options: &str) {
    pingpong(fabric, options, options).assert_success().assert_bytes_crossed("node2", "node1", 10 * 4096);
}

/// The server is the first to move its queue pair to RTR.
#[track_caller]
fn assert_rtr_is_refused(fabric: &Fabric, options: &str) {
    pingpong(fabric, options, options).assert_failure().assert_printed("Failed to modify QP to RTR");
}

fn rping(fabric: &Fabric, address: &str) -> Outcome {
    let (server, client) =
        (format!("stdbuf -oL rping -s -d -C 3 -a {address}"), format!("rping -c -V -C 3 -a {address}"));
    fabric.pair(&server, Listening::Printed("rdma_listen"), &client)
}

/// A fixture with one change to its text.
fn mended(fixture: &str, wrong: &str, right: &str) -> Fabric {
    let text = fabric::topology_file::fixture(fixture).unwrap().text;
    assert!(text.contains(wrong), "{fixture} has no {wrong:?}");
    Fabric::from_toml(&text.replace(wrong, right))
}

const LISTED: &str = "ibv_devices | awk 'NR > 2 { print $1 }' | sort | xargs";

#[test]
fn mixed_nic_warns_of_each_usnic_except_in_quiet_mode() {
    let fabric = Fabric::new("mixed-nic").env("IBV_SHOW_WARNINGS", "1");
    let warnings = |outcome: &Outcome| outcome.stderr.matches("no userspace device-specific driver found").count();
    assert_eq!(warnings(fabric.script(LISTED).assert_stdout("fake0\n")), 2);
    assert_eq!(warnings(fabric.script(&format!("fakeverbs quiet -- {LISTED}")).assert_stdout("fake0\n")), 0);
    assert_pingpong_works(&fabric, "");
    assert_pingpong_works(&fabric.env("FAKEVERBS_QUIET", "usnic_verbs"), "");
}

#[test]
fn missing_provider_shows_in_ibstat_and_not_in_libibverbs() {
    let script = format!("ibstat -l; {LISTED}");
    Fabric::new("missing-provider").script(&script).assert_stdout("mlx4_0\n\n");
    mended("missing-provider", "provider = false", "").script(&script).assert_stdout("mlx4_0\nmlx4_0\n");
}

#[test]
fn back_to_back_has_verbs_and_no_address_for_rdma_cm() {
    let fabric = Fabric::new("back-to-back");
    assert_pingpong_works(&fabric, "");
    fabric.script("rping -s -a node1").assert_failure().assert_printed("rdma_bind_addr: No such device");
    fabric.script("rping -c -a node2").assert_failure().assert_printed("RDMA_CM_EVENT_ADDR_ERROR");
    let with_ipoib = mended("back-to-back", "model =", "port.addresses = '198.51.100.{n}/24'\nmodel =");
    rping(&with_ipoib, "198.51.100.1").assert_success().assert_bytes_crossed("node2", "node1", 1);
}

#[test]
fn back_to_back_runs_open_mpi_over_udcm() {
    Fabric::new("back-to-back")
        .client_with("mpi_collectives", "mpicc.openmpi", &[])
        .script(
            "mpirun.openmpi --host node1,node2 --mca pml ob1 --mca btl self,openib --mca btl_openib_allow_ib 1 \
                --mca btl_openib_cpc_include udcm mpi_collectives",
        )
        .assert_success()
        .assert_bytes_crossed("node2", "node1", 1 << 20);
}

#[test]
fn iwarp_alias_connects_within_each_subnet() {
    for address in ["198.51.100.1", "203.0.113.1"] {
        rping(&Fabric::new("iwarp-alias"), address).assert_success().assert_bytes_crossed("node2", "node1", 1);
    }
}

#[test]
fn iwarp_alias_connects_two_addresses_of_one_node() {
    Fabric::new("iwarp-alias")
        .script(
            "stdbuf -oL rping -s -d -C 3 -a 203.0.113.1 >server & wait_for_server $! grep -qs rdma_listen server
            rping -c -V -C 3 -I 198.51.100.1 -a 203.0.113.1; wait $!",
        )
        .assert_success()
        .assert_bytes_crossed("node1", "node1", 1);
}

#[test]
fn iwarp_alias_gives_each_id_the_source_address_of_its_subnet() {
    Fabric::new("iwarp-alias")
        .client("source_address")
        .script("source_address resolve 198.51.100.2 203.0.113.2 203.0.113.1")
        .assert_stdout("198.51.100.1 fake0\n203.0.113.1 fake0\n203.0.113.1 fake0\n");
}

#[test]
fn netdev_name_is_no_device_name_and_sysfs_leads_to_the_one_that_is() {
    let fabric = Fabric::new("netdev-name");
    fabric
        .script("fails ibv_rc_pingpong -d ens4; ls /sys/class/net/ens4/device/infiniband")
        .assert_printed("IB device ens4 not found")
        .assert_stdout("mlx4_0\n");
    assert_rtr_is_refused(&fabric, "-d mlx4_0");
    assert_pingpong_works(&fabric, "-d mlx4_0 -g 3");
}

#[test]
fn container_subset_lists_only_the_devices_that_have_a_file() {
    let fabric = Fabric::new("container-subset");
    fabric
        .script(&format!("ls /sys/class/infiniband | xargs; {LISTED}"))
        .assert_stdout("mlx5_0 mlx5_1 mlx5_2 mlx5_3\nmlx5_1 mlx5_3\n");
    assert_pingpong_works(&fabric, "-d mlx5_3");
}

#[test]
fn denied_device_file_is_listed_and_does_not_open() {
    mended("container-subset", "\"missing\"", "\"denied\"")
        .script(&format!("{LISTED}; fails ibv_devinfo -d mlx5_0; ibv_devinfo -d mlx5_1 >/dev/null"))
        .assert_success()
        .assert_stdout("mlx5_0 mlx5_1 mlx5_2 mlx5_3\n")
        .assert_printed("Failed to open device");
}

#[test]
fn ports_not_up_are_refused_by_perftest_until_they_come_up() {
    let fabric = Fabric::new("ports-not-up");
    fabric
        .script("fails ib_send_bw -i 1; fails ib_send_bw -i 2; ibstat fake0 2")
        .assert_success()
        .assert_printed("Port number 1 state is Down")
        .assert_printed("Port number 2 state is Init")
        .assert_printed("Base lid: 0\n");
    let command = "ib_send_bw -F -i 2 -s 4096 -n 10";
    let server = format!("for node in node1 node2; do fakeverbs fault link-up $node/fake0/2; done; {command}");
    fabric.pair(&server, Listening::Tcp(18515), &format!("{command} node1")).assert_success().assert_bytes_crossed(
        "node2",
        "node1",
        10 * 4096,
    );
}

#[test]
fn vpi_ports_each_have_their_own_link_layer_and_gids() {
    let fabric = Fabric::new("vpi");
    let port = |number| fabric.script(&format!("ibv_devinfo -v -i {number} | tr -s '\\t' ' '"));
    port(1).assert_printed("link_layer: Ethernet").assert_printed("GID[ 3]: ::ffff:198.51.100.1, RoCE v2");
    port(2).assert_printed("link_layer: InfiniBand").assert_printed("GID[ 0]: fe80:").assert_not_printed("GID[ 1]");
    assert_rtr_is_refused(&fabric, "-i 1");
    assert_pingpong_works(&fabric, "-i 1 -g 3");
    assert_pingpong_works(&fabric, "-i 2");
}

#[test]
fn low_memlock_refuses_a_large_cq_and_a_large_region() {
    let (large_cq, large_region) = ("-r 4095", "-s 131072");
    for (options, refusal) in [(large_cq, "Couldn't create CQ"), (large_region, "Couldn't register MR")] {
        Fabric::new("low-memlock")
            .flags(&["--explain"])
            .script(&format!("ibv_rc_pingpong {options}"))
            .assert_failure()
            .assert_printed(refusal)
            .assert_printed("ENOMEM");
    }
    assert_pingpong_works(&Fabric::new("low-memlock"), "-r 16");
    assert_pingpong_works(&mended("low-memlock", "64 KiB", "unlimited"), &format!("{large_cq} {large_region}"));
}

#[test]
fn gid_holes_read_as_empty_and_each_sides_own_index_works() {
    let fabric = Fabric::new("gid-holes");
    fabric
        .script(
            "cd /sys/class/infiniband/fake0/ports/1
            cat gids/3 gid_attrs/{types,ndevs}/7
            for slot in gid_attrs/{types,ndevs}/3; do exec 3<$slot; fails cat <&3; done",
        )
        .assert_success()
        .assert_stdout("0000:0000:0000:0000:0000:0000:0000:0000\nRoCE v2\nnet1\n")
        .assert_printed("Invalid argument");
    assert_rtr_is_refused(&fabric, "-g 3");
    pingpong(&fabric, "-g 7", "-g 9").assert_success().assert_bytes_crossed("node2", "node1", 10 * 4096);
}

#[test]
fn zero_guid_has_verbs_and_librdmacm_cannot_match_it() {
    let fabric = Fabric::new("zero-guid");
    assert_pingpong_works(&fabric, "-g 3");
    let bind = |fabric: Fabric| fabric.client("source_address").script("source_address bind 198.51.100.1");
    bind(fabric).assert_stdout("198.51.100.1 no device\n");
    bind(mended("zero-guid", "0000:0000:0000:0000", "0200:0000:0000:000{n}")).assert_stdout("198.51.100.1 fake0\n");
}

#[test]
fn grh_required_refuses_an_address_with_only_a_lid() {
    let fabric = Fabric::new("grh-required");
    assert_rtr_is_refused(&fabric, "");
    assert_pingpong_works(&fabric, "-g 0");
}

#[test]
fn bond_shows_its_two_links_and_carries_data() {
    let fabric = Fabric::new("bond");
    fabric
        .script(
            "netdev=$(cat /sys/class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs/3)
            cat /sys/class/net/$netdev/bonding/{ad_num_ports,slaves}",
        )
        .assert_stdout("2\nens1f0 ens1f1\n");
    assert_pingpong_works(&fabric, "-d mlx5_bond_0 -g 3");
}
