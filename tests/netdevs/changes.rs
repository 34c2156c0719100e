//! A port follows its netdevs as on Linux. `linux.txt` has a real kernel's answers, from `scripts/ask-linux`.

use crate::support::{Fabric, Isolation, source};

const LINUX: &str = include_str!("linux.txt");

/// The link of `scripts/ask-linux`. Soft-RoCE has only RoCE v2.
const TOPOLOGY: &str = "
    [[node]]
    name = 'node1'
    [node.device.port]
    link = 'roce'
    gid_types = 'v2'
    addresses = ['198.51.100.1/24', '2001:db8:1::1/64']
    gateway = '198.51.100.254'

    [[node]]
    name = 'node2'
    [node.device.port]
    link = 'roce'
    gid_types = 'v2'
    addresses = ['198.51.100.2/24', '2001:db8:1::2/64']
    vlan = { id = 100, addresses = '198.18.100.2/24' }";

fn agrees_with_linux(change: &str, script: &str) {
    let fabric = Fabric::new("roce-pair").client_with("netdev_probe", "cc", &["-libverbs", "-lrdmacm"]);
    let fabric = fabric.file("link.toml", TOPOLOGY).file("linux.txt", LINUX).file("change", change);
    let outcome = fabric.outside(&format!("chmod +x change; export PATH=$PWD:$PATH; {script} <linux.txt"));
    // Soft-RoCE reports a port as active once when its netdev is set up, and again when it has a carrier.
    let expected = LINUX.replace("port active, 2", "port active, 1");
    for (number, (ours, theirs)) in outcome.assert_success().stdout.lines().zip(expected.lines()).enumerate() {
        assert_eq!(ours, theirs, "line {} of linux.txt", number + 1);
    }
    assert_eq!(outcome.stdout.lines().count(), expected.lines().count());
}

#[test]
fn faults_change_a_port_as_ip_does_on_linux_in_both_isolations() {
    let change = "#!/bin/sh\nword=$1 netdev=$2; shift 2; exec fakeverbs fault $word node1/$netdev \"$@\"\n";
    for isolation in ["mount", "preload"] {
        agrees_with_linux(change, &format!("fakeverbs run -f link.toml --isolation {isolation} -- netdev_probe"));
    }
}

#[test]
fn ip_itself_does_in_mount_isolation() {
    let change = std::fs::read_to_string(source("tests/netdevs/change-by-ip")).unwrap();
    // On a kernel without 8021q only a fault can make a VLAN's netdev.
    let change = change.replace(r#"id "$1" ;;"#, r#"id "$1" || fakeverbs fault $word node1/$netdev $1 ;;"#);
    // The keeper has told the supervisor of a change by the time that it has started the next command.
    let change = format!("{change}fakeverbs exec node1 -- true; fakeverbs status >/dev/null\n");
    agrees_with_linux(&change, "unshare --map-root-user fakeverbs run -f link.toml --isolation mount -- netdev_probe");
}

#[test]
fn a_fault_shows_in_ip_and_ends_when_it_is_told_to() {
    for isolation in [Isolation::Mount, Isolation::Preload] {
        let outcome = Fabric::new("roce-pair").isolation(isolation).script(
            "fakeverbs fault vlan-add node1/eth1 7; fakeverbs fault addr-add node1/eth1.7 203.0.113.1/24
            fakeverbs fault route-add node1/eth1.7 10.0.0.0/8 via 203.0.113.9
            ip -o -4 address show eth1.7; ip route
            fakeverbs fault mtu node1/eth1 9000 --for 1ms; wait_until grep -q 1500 /sys/class/net/eth1/mtu
            fails fakeverbs fault addr-del node1/eth1 203.0.113.1",
        );
        outcome
            .assert_success()
            .assert_printed("inet 203.0.113.1/24")
            .assert_printed("10.0.0.0/8 via 203.0.113.9 dev eth1.7");
        outcome.assert_printed("eth1 has no address 203.0.113.1");
    }
}
