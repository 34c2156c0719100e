//! What a node made by the library alone looks like. Mount isolation, where the kernel answers, is the reference.

mod support;

use support::{Fabric, ISOLATIONS, Isolation};

/// Runs `script` in both isolations, and returns the output that they agree on.
#[track_caller]
fn agreed(fabric: impl Fn() -> Fabric, script: &str) -> String {
    let [mount, preload] = ISOLATIONS.map(|isolation| fabric().isolation(isolation).script(script));
    preload.assert_success().assert_stdout(&mount.assert_success().stdout);
    preload.stdout
}

#[track_caller]
fn assert_contains(output: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(output.contains(part), "no {part:?} in:\n{output}"));
}

/// Two nodes with two subnets on one port, one of them IPv6, and a subnet that only node2 is in.
fn subnets() -> Fabric {
    let topology = r#"
        [[node]]
        name = "node1"
        device = [{ name = "fake0", port = [{ link = "roce", addresses = ["198.51.100.1/24", "2001:db8::1/64"] }] }]
        [[node]]
        name = "node2"
        [[node.device]]
        name = "fake0"
        port = [{ link = "roce", addresses = ["198.51.100.2/24", "2001:db8::2/64", "203.0.113.2/25"] }]"#;
    let functions = "on() { fakeverbs exec $1 -- ip_echo \"${@:2}\" || true; }";
    Fabric::from_toml(topology).client("ip_echo").file("functions", functions)
}

#[test]
fn discovery_tools_give_the_same_output_in_both_isolations() {
    let script = "ibv_devices; ibv_devinfo -v; ibstat; rdma link; rdma dev; lspci -n
        lstopo-no-graphics --of console | grep -E 'OpenFabrics|Net'";
    for (fixture, device) in
        [("ib-pair", "fake0"), ("roce-pair", "fake0"), ("vpi", "Ethernet"), ("bond", "mlx5_bond_0")]
    {
        assert_contains(&agreed(|| Fabric::new(fixture), script), &[device, "PORT_ACTIVE", "OpenFabrics"]);
    }
}

#[test]
fn shell_tools_see_the_nodes_trees_merged_with_the_hosts() {
    let script = r#"ls /sys/class /sys/class/net /sys/devices /dev/infiniband
        echo /sys/class/inf*/*/node_guid /dev/inf*/*
        realpath /sys/class/infiniband/fake0/device /sys/class/net/eth1/device/infiniband/*
        find /sys/class /sys/devices/pci* /dev/infiniband -name 'uverbs*' | sort
        stat -L -c '%F %t:%T' /dev/infiniband/*
        cat /sys/devices/system/cpu/online /proc/sys/kernel/hostname
        ls -l /sys/class/infiniband/fake0/ 2>&1 >/dev/null
        fails cat /sys/class/infiniband/fake0/ports/1/gid_attrs/types/9 2>&1
        cd /sys/class/infiniband/fake0; pwd -P; readlink /proc/self/cwd; cat node_guid
        fakeverbs exec node2 -- sh -c 'cd /sys/class; cat infiniband/*/node_guid; hostname -i'
        cd -P ../../../../..; env pwd; ls; cd /; cat sys/class/infiniband/fake0/ports/1/state"#;
    let output = agreed(|| Fabric::new("roce-pair"), script);
    assert_contains(
        &output,
        &["character special file 1:3", "Invalid argument", "192.0.2.2", "\n/sys/devices\n", "ACTIVE"],
    );
}

#[test]
fn libc_describes_the_node_as_the_kernel_would() {
    let output = agreed(|| subnets().client("libc_discovery"), "libc_discovery");
    let names = "names: node1 node1 -1 node2 is 192.0.2.2 is node2 node2 192.0.2.2 node2\n";
    assert_contains(&output, &[names, "glob: /dev/infiniband/uverbs0", "address 2001:db8::1", "ioctl: eth1"]);
}

#[test]
fn python_and_cpp_find_the_devices() {
    let python = "import glob, os, pathlib, socket
print(sorted(os.listdir('/dev/infiniband')), glob.glob('/sys/class/*/fake0'), socket.if_nameindex(), socket.getfqdn())
print([(p.name, p.resolve()) for p in pathlib.Path('/sys/class/infiniband').iterdir()])";
    let cpp = r#"#include <filesystem>
        #include <fstream>
        #include <iostream>
        int main() {
            for (auto &device : std::filesystem::directory_iterator("/sys/class/infiniband"))
                std::cout << canonical(device.path()) << std::ifstream(device.path() / "node_type").rdbuf();
        }"#;
    support::require("c++", "g++");
    let builder = Fabric::new("ib-pair").file("list.cpp", cpp);
    builder.outside("c++ -std=c++17 -o list list.cpp").assert_success();
    let fabric = || Fabric::new("ib-pair").env("SCRIPT", python).program(&builder.directory().join("list"), "list");
    let output = agreed(fabric, r#"list; /usr/bin/python3 -c "$SCRIPT""#);
    assert_contains(
        &output,
        &["/infiniband/fake0\"1: CA", "['issm0', 'rdma_cm', 'umad0', 'uverbs0'] ['/sys/class/infiniband/fake0']"],
    );
}

#[test]
fn ip_shows_the_nodes_links_addresses_and_routes_and_follows_faults() {
    let script = r"show() { ip -br $1 | sed 's/@[^ ]*//' | tr -s ' '; }
        show link; show address; ip -4 route
        ip route get 198.51.100.2 | grep -o -E '(dev|src) [^ ]*'
        fails ip route get 203.0.113.2 2>&1
        fails ip link show none0 2>&1
        fails ip link set eth1 down 2>&1
        fakeverbs fault link-down node1/fake0/1
        ip link show eth1 | grep -o NO-CARRIER";
    let output = agreed(subnets, script);
    assert_contains(&output, &["eth1 UP 198.51.100.1/24 2001:db8::1/64", "dev eth1\nsrc 198.51.100.1", "NO-CARRIER"]);
}

#[test]
fn each_node_has_a_boot_id_of_its_own() {
    let script = "id=/proc/sys/kernel/random/boot_id
        { cat $id $id; fakeverbs exec node2 -- cat $id; LD_PRELOAD= cat $id; } | sort -u | wc -l";
    Fabric::new("ib-pair").isolation(Isolation::Preload).script(script).assert_stdout("3\n");
}

#[test]
fn two_nodes_serve_the_same_tcp_port_and_both_ends_see_fabric_addresses() {
    let script = ". functions
        on node1 serve tcp 0.0.0.0 7000; on node2 serve tcp :: 7000
        on node2 call tcp node1 7000
        on node2 call tcp 198.51.100.1 7000
        on node1 call tcp 198.51.100.2 7000
        on node1 call tcp 2001:db8::2 7000
        on node1 call tcp 198.51.100.1 7000
        on node1 call tcp 127.0.0.1 7000
        on node2 call tcp 198.51.100.1 7000 198.51.100.2
        on node2 call tcp 2001:db8::1 7000";
    let expected = "192.0.2.2 calls 192.0.2.1: node1 at 192.0.2.1 hears 192.0.2.2
198.51.100.2 calls 198.51.100.1: node1 at 198.51.100.1 hears 198.51.100.2
198.51.100.1 calls 198.51.100.2: node2 at ::ffff:198.51.100.2 hears ::ffff:198.51.100.1
2001:db8::1 calls 2001:db8::2: node2 at 2001:db8::2 hears 2001:db8::1
198.51.100.1 calls 198.51.100.1: node1 at 198.51.100.1 hears 198.51.100.1
127.0.0.1 calls 127.0.0.1: node1 at 127.0.0.1 hears 127.0.0.1
198.51.100.2 calls 198.51.100.1: node1 at 198.51.100.1 hears 198.51.100.2
connect: Connection refused\n";
    assert_eq!(agreed(subnets, script), expected);
}

#[test]
fn bind_and_connect_follow_the_kernels_rules() {
    let script = ". functions
        on node1 serve tcp 198.51.100.1 7000; on node1 serve tcp 192.0.2.1 7000
        on node2 call tcp 198.51.100.1 7000; on node2 call tcp node1 7000
        on node1 serve tcp 0.0.0.0 7000
        on node1 serve tcp 198.51.100.2 7001
        on node1 serve tcp 0.0.0.0 7001; on node1 serve tcp :: 7001 v6only
        on node1 serve tcp 198.51.100.1 7001
        on node2 call tcp 2001:db8::1 7001
        on node2 call quit node1 7001
        wait_until fails ip_echo call tcp node1 7001 >/dev/null 2>&1
        on node1 serve tcp 198.51.100.1 7001
        on node2 call tcp 198.51.100.1 7001; on node2 call tcp node1 7001
        on node1 call tcp 203.0.113.2 7001";
    let output = agreed(subnets, script);
    let errors: Vec<_> = output.lines().filter(|line| !line.contains(" calls ")).collect();
    let expected = [
        "bind: Address already in use",
        "bind: Cannot assign requested address",
        "bind: Address already in use",
        "connect: Connection refused",
        "connect: Network is unreachable",
    ];
    assert_eq!((errors, output.lines().count()), (expected.into(), 9), "{output}");
}

#[test]
fn datagrams_carry_fabric_addresses() {
    let script = ". functions
        on node1 serve udp 0.0.0.0 7000; on node2 serve udp 198.51.100.2 7000; on node2 serve udp 2001:db8::2 7000
        for how in udp sendto sendmmsg; do
            on node2 call $how 198.51.100.1 7000; on node1 call $how 198.51.100.2 7000; on node1 call $how 2001:db8::2 7000
        done
        on node1 call udp node2 7000";
    let output = agreed(subnets, script);
    assert_contains(
        &output,
        &["0.0.0.0 calls 198.51.100.1: node1 at 0.0.0.0 hears 198.51.100.2", "Connection refused"],
    );
    assert_eq!(output.matches(" calls ").count(), 9, "{output}");
}

#[test]
fn two_fabrics_at_once_serve_the_same_addresses_and_ports() {
    let fabric = r#"ip_echo serve tcp $1 7000; touch $1
        until test -e 0.0.0.0 -a -e 192.0.2.1; do sleep 0.02; done
        fakeverbs exec node2 -- ip_echo call tcp 198.51.100.1 7000 >$1.out || true
        touch $1.done
        until test -e 0.0.0.0.done -a -e 192.0.2.1.done; do sleep 0.02; done"#;
    let script = "run() { fakeverbs run --isolation preload -- sh -e fabric $1; }
        run 0.0.0.0 & run 192.0.2.1; wait $!; cat *.out";
    let outcome = Fabric::new("ib-pair").client("ip_echo").file("fabric", fabric).outside(script);
    outcome.assert_stdout(
        "198.51.100.2 calls 198.51.100.1: node1 at 198.51.100.1 hears 198.51.100.2\nconnect: Connection refused\n",
    );
}

/// The machine is a network namespace whose default routes lead into a veth pair with nothing behind it.
#[test]
fn no_packet_for_the_fabrics_subnets_leaves_the_machine() {
    let machine = r#"ip link set lo up
        ip link add world type veth peer name void
        for link in world void; do ip link set $link addrgenmode none multicast off arp off up; done
        ip address add 10.0.0.1/24 dev world; ip address add fd00::1/64 dev world nodad
        ip route add default dev world; ip -6 route add default dev world
        sent() { awk '$1 == "world:" { print $11 }' /proc/net/dev; }
        try() { fakeverbs run --isolation preload -f topology.toml -- bash -c "$1"; }
        export IP_ECHO_NO_REPLY=1
        before=$(sent)
        try 'for to in node2 192.0.2.9 192.0.2.255 198.51.100.2 ::ffff:198.51.100.9 2001:db8::2 2001:db8::9 \
                    203.0.113.2 fe80::9%eth1; do
                for how in tcp udp sendto sendmmsg; do ip_echo call $how $to 7000; done
            done; echo >/dev/udp/198.51.100.9/7000; getent hosts 198.51.100.2 198.51.100.9; true' 2>&1
        test "$(sent)" = "$before"
        try 'ip_echo call sendto 203.0.113.200 7000'
        test "$(sent)" != "$before""#;
    let outcome = subnets().file("machine", machine).outside("unshare -Urn bash -e machine");
    outcome.assert_success().assert_printed("sendto: No route to host").assert_printed("connect: Connection refused");
}

#[test]
fn the_hosts_loopback_stays_within_reach() {
    let script = "ip_echo serve tcp 127.0.0.1 7000
        fakeverbs run --isolation preload -- ip_echo call tcp localhost 7000
        ip_echo call quit 127.0.0.1 7000";
    Fabric::new("ib-pair").client("ip_echo").outside(script).assert_success().assert_printed("hears 127.0.0.1");
}

#[test]
fn a_shell_is_the_hosts_again_after_down() {
    let script = r#"look() { hostname; cat /proc/sys/kernel/random/boot_id; ls /sys/class /sys/class/net; ip -br address; }
        look >before
        eval "$(fakeverbs up)"
        test "$(hostname)" = node1
        fakeverbs down
        look | diff before -"#;
    Fabric::new("ib-pair").outside(script).assert_success();
}

#[test]
fn the_hosts_own_rdma_devices_are_hidden_and_its_missing_directories_supplied() {
    let machine = "mount -t tmpfs none /sys
        mkdir -p /sys/class/{infiniband/real0,infiniband_srp/srp0,net/real0,block/disk0}
        fakeverbs run --isolation preload -- bash -ec '
            ls -d /sys/class/{block,infiniband,net}/* /sys/bus/*
            test ! -e /sys/class/infiniband_srp -a ! -e /sys/class/infiniband/real0
            ls /sys/class | grep -c srp || true'";
    let outcome = Fabric::new("ib-pair").file("machine", machine).outside("unshare -Urm bash -e machine");
    outcome.assert_success().assert_stdout(
        "/sys/bus/pci\n/sys/class/block/disk0\n/sys/class/infiniband/fake0\n\
         /sys/class/net/eth0\n/sys/class/net/ib0\n/sys/class/net/lo\n0\n",
    );
}

#[test]
fn a_fabric_behind_a_link_with_a_long_name_keeps_its_directory_hidden() {
    let script = r#"long=$PWD/$(printf 'directory%.0s' {1..20})
        mkdir $long; ln -s $long link
        TMPDIR=$PWD/link fakeverbs run --isolation preload -- bash -ec '
            cd /sys/class/infiniband; env pwd; ls; cd /usr; ls ../sys/class/infiniband_verbs'"#;
    Fabric::new("ib-pair").outside(script).assert_stdout("/sys/class/infiniband\nfake0\nabi_version\nuverbs0\n");
}

/// Otherwise `rm -r` of that directory would go on into the host's `/dev`.
#[test]
fn a_walk_of_the_fabrics_own_directory_never_leads_to_the_hosts_files() {
    let script = r#"same() { "$@" 2>&1 | sort >hooked; LD_PRELOAD= "$@" 2>&1 | sort | diff hooked -; grep -q uverbs0 hooked; }
        tree=$FAKEVERBS_FABRIC/nodes
        same find $tree -printf '%p %y\n'
        same perl -MFile::Find -MCwd -e 'find(sub { print getcwd, " $_\n" }, @ARGV)' $tree
        same /usr/bin/python3 -c 'import os, sys
os.listdir("/sys/class"), os.environ["LD_PRELOAD"] and os.chdir("/dev/infiniband")
for path, _, files, fd in os.fwalk(sys.argv[1]): print(path, sorted(files), sorted(os.listdir(os.open("..", 0, dir_fd=fd))))' $tree
        same bash -c 'cd $0/node1/dev; pwd -P; ls; cd infiniband; echo * ../*' $tree"#;
    Fabric::new("ib-pair").isolation(Isolation::Preload).script(script).assert_success();
}

#[test]
fn changing_a_device_file_does_not_reach_the_hosts() {
    let machine = "mount -t tmpfs none elsewhere; touch elsewhere/null; mount --bind /dev/null elsewhere/null
        mkdir elsewhere/infiniband; install -m 644 /dev/null elsewhere/infiniband/uverbs0
        mount --rbind elsewhere /dev
        fakeverbs run --isolation preload -- sh -c 'file=/dev/infiniband/uverbs0; chmod 0 $file; mv $file /dev/x; rm $file' 2>&1 |
            grep -c 'Permission denied'
        stat -c %a /dev/infiniband/uverbs0";
    let outcome =
        Fabric::new("ib-pair").file("machine", machine).outside("mkdir elsewhere; unshare -Urm bash -e machine");
    outcome.assert_success().assert_stdout("3\n644\n");
}
