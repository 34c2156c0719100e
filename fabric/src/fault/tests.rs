//! The grammar, on a topology with a choice of everything.

use super::*;
use crate::topology::Topology;
use crate::topology::{InterfaceAddress, IpRoute};
use crate::topology_file;

fn lab() -> Topology {
    let text = "[[node]]\nname = 'a'\n[[node.device]]\nname = 'fake0'\n
        [[node]]\nname = 'b'\n[[node.device]]\nname = 'ib'\nport = [{}, {}]
        [[node.device]]\nname = 'eth'\nport = [{ link = 'roce' }]\n
        [[node]]\nname = 'bare'";
    topology_file::parse(text, "lab.toml").unwrap()
}

fn plan(line: &str) -> Plan {
    parse(&split(line), &lab()).unwrap_or_else(|error| panic!("{line}: {error}"))
}

fn device(node: usize, index: usize) -> DeviceId {
    DeviceId { node: NodeId(node), index }
}

fn port(node: usize, index: usize, number: u8) -> PortId {
    PortId { device: device(node, index), number }
}

#[test]
fn each_fault_reads_as_what_it_says() {
    let rule = |scope, effect, trigger| Fault::Rule(Rule { scope, effect, trigger });
    let (a, b) = (NodeId(0), NodeId(1));
    let gid = Gid::from_ip("198.51.100.9".parse().unwrap());
    let switch = lab().wiring.switches.remove(0).name;
    let netdev = |change| Fault::Netdev(port(1, 1, 1), None, change);
    let address = InterfaceAddress { address: [10, 0, 0, 1].into(), prefix_len: 8 };
    let cases = [
        ("degrade b/ib/2 1X", Fault::Degrade(End::Host(port(1, 0, 2)), Abilities { widths: 1, speeds: 0xff })),
        (&format!("switch-down {switch}"), Fault::Switch(SwitchId(0), false)),
        (&format!("switch-up {switch}"), Fault::Switch(SwitchId(0), true)),
        ("addr-add b/eth1 10.0.0.1/8", netdev(NetdevChange::AddAddress(address))),
        ("addr-del b/eth1 10.0.0.1", netdev(NetdevChange::RemoveAddress(address.address))),
        ("route-add b/eth1 10.0.0.0/8", netdev(NetdevChange::AddRoute(IpRoute::to_subnet(address)))),
        ("route-del b/eth1 10.0.0.0/8", netdev(NetdevChange::RemoveRoute(address.subnet()))),
        ("netdev-down b/eth1", netdev(NetdevChange::Up(false))),
        ("netdev-up b/eth1", netdev(NetdevChange::Up(true))),
        ("mtu b/eth1 9000", netdev(NetdevChange::Mtu(9000))),
        ("mac b/eth1 02:02:02:02:02:02", netdev(NetdevChange::Mac([2; 6]))),
        ("vlan-add b/eth1 7", netdev(NetdevChange::AddVlan(VlanId(7)))),
        ("vlan-del b/eth1 7", netdev(NetdevChange::RemoveVlan(VlanId(7)))),
        ("count b/ib/2 symbol_error 3", Fault::Count(End::Host(port(1, 0, 2)), Counter::SymbolErrors, 3)),
        ("link-down b/ib/2", Fault::Link(End::Host(port(1, 0, 2)), false)),
        ("link-up a", Fault::Link(End::Host(port(0, 0, 1)), true)),
        ("remove b/eth", Fault::Device(device(1, 1), false)),
        ("add a", Fault::Device(device(0, 0), true)),
        ("partition a,bare b", Fault::Partition([vec![a, NodeId(2)], vec![b]])),
        ("heal", Fault::Heal),
        ("crash b", Fault::Crash(b)),
        ("boot b", Fault::Boot(b)),
        ("lid a/fake0 0x20", Fault::Lid(port(0, 0, 1), Lid(32))),
        ("gid b/eth 3 198.51.100.9", Fault::Gid(port(1, 1, 1), 3, Some(gid))),
        ("gid b/eth 0 none", Fault::Gid(port(1, 1, 1), 0, None)),
        ("pkey a 1 0x8001", Fault::Pkey(port(0, 0, 1), 1, Pkey(0x8001))),
        (
            "fail-verb a ibv_reg_mr enomem --nth 3",
            rule(Scope::Node(a), Effect::FailVerb(Verb::RegMr, libc::ENOMEM), Trigger::Nth(3)),
        ),
        ("fail-verb all alloc_pd 5", rule(Scope::All, Effect::FailVerb(Verb::AllocPd, libc::EIO), Trigger::Always)),
        (
            "fail-request b/eth IBV_WC_REM_ACCESS_ERR",
            rule(Scope::Device(device(1, 1)), Effect::FailRequest(WcStatus::RemoteAccess), Trigger::Always),
        ),
        ("fail-request all 12", rule(Scope::All, Effect::FailRequest(WcStatus::RetryExceeded), Trigger::Always)),
        ("loss all --rate=25%", rule(Scope::All, Effect::Loss, Trigger::Chance(0.25))),
        ("--rate 0.5 reorder a", rule(Scope::Node(a), Effect::Reorder, Trigger::Chance(0.5))),
        ("packet-loss a --rate 1%", rule(Scope::Node(a), Effect::Packet(Mishap::Loss), Trigger::Chance(0.01))),
        ("packet-corruption a --nth 2", rule(Scope::Node(a), Effect::Packet(Mishap::Corruption), Trigger::Nth(2))),
        ("packet-duplication all", rule(Scope::All, Effect::Packet(Mishap::Duplication), Trigger::Always)),
        ("delay b 2ms", rule(Scope::Node(b), Effect::Delay(Duration::from_millis(2)), Trigger::Always)),
        ("cm-reject a", rule(Scope::Node(a), Effect::Connection(Injected::Reject, Step::Connect), Trigger::Always)),
        ("cm-timeout all", rule(Scope::All, Effect::Connection(Injected::Timeout, Step::Connect), Trigger::Always)),
        (
            "cm-disconnect b --at accept",
            rule(Scope::Node(b), Effect::Connection(Injected::Disconnect, Step::Accept), Trigger::Always),
        ),
        ("clear", Fault::Clear),
    ];
    for (line, fault) in &cases {
        assert_eq!(plan(line), Plan { fault: fault.clone(), after: None, lasting: None }, "{line}");
    }
    for kind in SYNOPSES {
        assert!(cases.iter().any(|(line, _)| split(line).contains(&kind.name.into())), "{} has no case", kind.name);
    }
}

#[test]
fn times_have_units() {
    for (word, micros) in [("500us", 500), ("20ms", 20_000), ("1.5s", 1_500_000), ("2min", 120_000_000), ("0s", 0)] {
        let (time, read) = (Some(Duration::from_micros(micros)), plan(&format!("crash a --after {word} --for={word}")));
        assert_eq!((read.after, read.lasting), (time, time), "{word}");
    }
}

#[test]
fn a_refusal_names_the_cause_and_the_choices() {
    for (line, expected) in [
        ("", "link-down, link-up"),
        ("link-dwon a", "unknown fault \"link-dwon\"; the choices are: link-down, link-up"),
        ("link-down", "usage: link-down NODE/DEV/PORT"),
        ("heal a", "usage: heal"),
        ("crash c", "a, b, bare"),
        ("remove b", "the choices are: b/ib, b/eth"),
        ("remove bare", "bare has no RDMA device"),
        ("link-down b/ib", "the choices are: b/ib/1, b/ib/2"),
        ("link-down b/ib/0", "the choices are: b/ib/1, b/ib/2"),
        ("link-down b/ib/3", "the choices are: b/ib/1, b/ib/2"),
        ("partition a b,a", "a is on both sides"),
        ("lid b/eth 4", "has no LID"),
        ("lid a 0xc000", "from 1 to 49151"),
        ("gid a 99999 none", "INDEX is \"99999\""),
        ("gid a 0 nowhere", "no GID"),
        ("pkey a 0 0x10000", "from 0 to 65535"),
        ("fail-verb every reg_mr EIO", "or all"),
        ("fail-verb a regmr EIO", "reg_mr"),
        ("fail-verb a reg_mr 0", "ENOMEM"),
        ("fail-request a SUCCESS", "RETRY_EXC_ERR"),
        ("cm-reject a/fake0", "not a device"),
        ("delay a 5", "no duration"),
        ("delay a -1s", "no duration"),
        ("delay a 1e30s", "no duration"),
        ("loss a --rate 101%", "no rate"),
        ("loss a --rate NaN", "no rate"),
        ("loss a --nth 0", "from 1 to"),
        ("loss a --nth", "needs a value"),
        ("loss a --nth 1 --nth 2", "given twice"),
        ("loss a --nth 1 --rate 1", "exclude each other"),
        ("loss a --every 2", "--after, --for, --nth, --rate"),
        ("crash a --nth 2", "neither --nth nor --rate"),
        ("heal --for 1s", "takes no --for"),
    ] {
        let refusal = parse(&split(line), &lab()).expect_err(line).to_string();
        assert!(refusal.contains(expected), "{line}: {refusal}");
    }
}
