//! Subnets as a manager and a sender see them.

use proptest::prelude::*;

use super::agents::attribute::{LINEAR_FORWARDING_TABLE, NODE_DESCRIPTION, NODE_INFO, PORT_INFO, SWITCH_INFO};
use super::{Meter, Subnets};
use crate::address::Lid;
use crate::mad::layout::{administration, common, directed, node_info, notice, path_record, port_info, switch_info};
use crate::mad::{Class, Datagram, Field, Mad, Method, PERMISSIVE_LID, Refusal};
use crate::shm::Traffic;
use crate::topology::{Counter, DeviceId, End, NodeId, PortId, PortState, Topology};
use crate::topology_file::{fixture, parse};

struct Lab {
    topology: Topology,
    subnets: Subnets,
}

fn node(number: usize) -> PortId {
    PortId { device: DeviceId { node: NodeId(number - 1), index: 0 }, number: 1 }
}

fn smp(method: Method, attribute: u16, modifier: u32, path: &[u8]) -> Datagram {
    let mut mad = Mad::request(Class::DIRECTED, method, attribute, modifier);
    mad.set(directed::HOP_COUNT, path.len() as u8);
    mad.set(directed::SLID, PERMISSIVE_LID.0);
    mad.set(directed::DLID, PERMISSIVE_LID.0);
    mad.part_mut(directed::INITIAL_PATH)[1..=path.len()].copy_from_slice(path);
    Datagram::to(PERMISSIVE_LID, mad)
}

impl Lab {
    /// The `fat-tree` fixture, after some top-level keys.
    fn new(keys: &str) -> Self {
        let mut topology = parse(&format!("{keys}\n{}", fixture("fat-tree").unwrap().text), "").unwrap();
        Self { subnets: Subnets::new(&mut topology), topology }
    }

    fn switch_port(&self, name: &str, number: u8) -> End {
        End::Switch(self.topology.find_switch(name).unwrap(), number)
    }

    fn ask(&mut self, datagram: Datagram) -> Result<Mad, String> {
        self.subnets.send(&mut self.topology, node(1), datagram, &|_, _| false)?;
        Ok(self.subnets.take_arrival().unwrap().1.mad)
    }

    /// Reads an attribute, changes some fields, writes it back and gives the status.
    fn set(&mut self, attribute: u16, modifier: u32, path: &[u8], fields: &[(Field, u64)]) -> u64 {
        let mut request = smp(Method::SET, attribute, modifier, path);
        let data = request.mad.part_mut(directed::DATA);
        data.copy_from_slice(self.ask(smp(Method::GET, attribute, modifier, path)).unwrap().part(directed::DATA));
        if attribute == PORT_INFO {
            [port_info::STATE, port_info::PHYSICAL_STATE].iter().for_each(|field| field.set(data, 0u8));
        }
        fields.iter().for_each(|(field, value)| field.set(data, *value));
        self.ask(request).unwrap().get(directed::STATUS)
    }

    fn forward(&mut self, from: usize, to: usize) -> Result<(), String> {
        self.subnets.forward(&self.topology, node(from), self.topology.port(node(to)).lid, node(to))
    }

    fn unreachable_pairs(&mut self) -> usize {
        (0..64).filter(|pair| self.forward(pair / 8 + 1, pair % 8 + 1).is_err()).count()
    }
}

#[test]
fn a_directed_route_crosses_switches_and_ends_at_hosts() {
    let mut lab = Lab::new("");
    let answer = lab.ask(smp(Method::GET, NODE_DESCRIPTION, 0, &[1, 4, 3, 2])).unwrap();
    assert!(answer.part(directed::DATA).starts_with(b"node6 mlx5_0\0"));
    assert_eq!((answer.get(directed::RETURNING), &answer.part(directed::RETURN_PATH)[1..5]), (1, &[1, 1, 4, 1][..]));
    let answer = lab.ask(smp(Method::GET, NODE_INFO, 0, &[1, 4, 3])).unwrap();
    assert_eq!(node_info::LOCAL_PORT.get(answer.part(directed::DATA)), 4);
    assert!(lab.ask(smp(Method::GET, NODE_INFO, 0, &[1, 2, 1])).unwrap_err().contains("which is no switch"));
    assert!(lab.ask(smp(Method::GET, NODE_INFO, 0, &[1, 9])).unwrap_err().contains("names port 9"));
}

#[test]
fn bad_requests_get_the_specifications_status() {
    let mut lab = Lab::new("");
    let mut old_version = smp(Method::GET, NODE_INFO, 0, &[]);
    old_version.mad.set(common::CLASS_VERSION, 9u8);
    for (request, refusal) in [
        (old_version, Refusal::BadVersion),
        (smp(Method::GET, 0x7777, 0, &[]), Refusal::BadAttribute),
        (smp(Method::SET, NODE_INFO, 0, &[]), Refusal::BadAttribute),
        (smp(Method::GET, SWITCH_INFO, 0, &[]), Refusal::BadAttribute),
        (smp(Method::GET, PORT_INFO, 5, &[1]), Refusal::BadValue),
        (smp(Method::GET, LINEAR_FORWARDING_TABLE, u32::MAX, &[1]), Refusal::BadValue),
    ] {
        assert_eq!(lab.ask(request).unwrap().get(directed::STATUS), refusal as u64);
    }
}

#[test]
fn the_built_in_manager_routes_round_a_dead_spine_until_none_is_left() {
    let mut lab = Lab::new("");
    assert_eq!(lab.unreachable_pairs(), 0);
    let [first, second] = ["spine1", "spine2"].map(|name| lab.topology.find_switch(name).unwrap());
    lab.subnets.power_switch(&mut lab.topology, first, false);
    assert_eq!(lab.unreachable_pairs(), 0);
    lab.subnets.power_switch(&mut lab.topology, second, false);
    assert_eq!(lab.unreachable_pairs(), 48);
    assert_eq!(lab.forward(1, 8).unwrap_err(), "switch leaf1 has no route to LID 0x8");
    lab.subnets.power_switch(&mut lab.topology, first, true);
    assert_eq!(lab.unreachable_pairs(), 0);
}

#[test]
fn a_changed_table_cuts_off_only_those_who_use_the_entry() {
    let mut lab = Lab::new("");
    for (from, dlid) in [(1, 8), (2, 7), (3, 8)] {
        lab.subnets.open_flow(&lab.topology, node(from), Lid(dlid));
    }
    let entry = Field::in_table(&[8; 64], 8);
    assert_eq!(lab.set(LINEAR_FORWARDING_TABLE, 0, &[1], &[(entry, 255)]), 0);
    assert_eq!(Vec::from_iter(lab.subnets.take_changes().cut_off), [node(1)]);
    assert_eq!(lab.unreachable_pairs(), 2);
    assert_eq!(lab.subnets.counters(lab.switch_port("leaf1", 1))[Counter::RcvSwitchRelayErrors], 1);
}

#[test]
fn traffic_counts_on_the_links_that_it_took() {
    let mut lab = Lab::new("");
    let meter = lab.subnets.open_flow(&lab.topology, node(1), Lid(8));
    assert_ne!(meter, Meter::Port(node(1)));
    let sent = Traffic { tx_bytes: 400, tx_packets: 1, ..Traffic::default() };
    lab.subnets.set_meters(Box::new(move |asked| if asked == meter { sent } else { Traffic::default() }));
    let mut words = |name, number, counter| lab.subnets.counters(lab.switch_port(name, number))[counter];
    assert_eq!([words("leaf1", 1, Counter::RcvData), words("leaf1", 2, Counter::RcvData)], [100, 0]);
    let up = [3, 4].map(|number| words("leaf1", number, Counter::XmitData));
    assert_eq!(up[0] + up[1], 100);
    assert_eq!([3, 4].map(|number| words("leaf4", number, Counter::RcvData)), up);
}

#[test]
fn an_external_manager_raises_ports_step_by_step_and_hears_of_a_dead_link() {
    let mut lab = Lab::new("subnet_manager = 'external'");
    let state = |state: PortState| [(port_info::STATE, state as u64)];
    assert_eq!(lab.set(PORT_INFO, 0, &[], &state(PortState::Active)), Refusal::BadValue as u64);
    assert_eq!(lab.set(PORT_INFO, 0, &[], &[(port_info::LID, 5), (port_info::SM_LID, 5)]), 0);
    for next in [PortState::Armed, PortState::Active] {
        assert_eq!(lab.set(PORT_INFO, 0, &[], &state(next)), 0);
        assert_eq!(lab.topology.port(node(1)).state, next);
    }
    lab.set(PORT_INFO, 0, &[1], &[(port_info::LID, 6), (port_info::SM_LID, 5)]);
    lab.set(SWITCH_INFO, 0, &[1], &[(switch_info::LINEAR_TOP, 6)]);
    lab.set(LINEAR_FORWARDING_TABLE, 0, &[1], &[(Field::in_table(&[8; 64], 5), 1)]);

    lab.subnets.allow(&mut lab.topology, End::Host(node(2)), PortState::Down);
    let (port, Datagram { mad, lid, .. }) = lab.subnets.take_arrival().unwrap();
    let number = notice::TRAP.get(mad.part(directed::DATA));
    assert_eq!((port, lid, mad.method(), number), (node(1), Lid(6), Method::TRAP, 128));
    assert_eq!(lab.subnets.counters(lab.switch_port("leaf1", 2))[Counter::LinkDowned], 1);
}

#[test]
fn a_port_with_an_m_key_ignores_those_who_lack_it() {
    let mut lab = Lab::new("");
    lab.set(PORT_INFO, 0, &[1], &[(port_info::M_KEY, 7), (port_info::M_KEY_PROTECTION, 2)]);
    let mut request = smp(Method::GET, PORT_INFO, 0, &[1]);
    assert_eq!(lab.ask(request.clone()).unwrap_err(), "leaf1/0 has another M_Key");
    request.mad.set(directed::M_KEY, 7u8);
    assert_eq!(port_info::M_KEY_VIOLATIONS.get(lab.ask(request).unwrap().part(directed::DATA)), 1);
}

#[test]
fn a_path_has_the_rate_of_its_slowest_link() {
    const SDR_4X: u64 = 3;
    let mut lab = Lab::new("");
    let slow = super::Abilities { speeds: 1, ..super::Abilities::ALL };
    for end in [3, 4].map(|number| lab.switch_port("leaf4", number)) {
        lab.subnets.impair(&mut lab.topology, end, slow);
    }
    let mut query = Mad::request(Class::ADMINISTRATION, Method::GET, 0x35, 0);
    query.set(administration::COMPONENTS, path_record::SLID.component() | path_record::DLID.component());
    path_record::SLID.set(query.part_mut(administration::DATA), 1u8);
    path_record::DLID.set(query.part_mut(administration::DATA), 8u8);
    let answer = lab.ask(Datagram::to(Lid(1), query)).unwrap();
    assert_eq!(path_record::RATE.get(answer.part(administration::DATA)), SDR_4X);
}

/// Mostly well-formed, since random bytes would never get past the first check.
fn hostile_datagram() -> impl Strategy<Value = Datagram> {
    let byte = || prop_oneof![6 => Just(0u8), 3 => 0..6u8, 1 => any::<u8>()];
    let class = prop::sample::select(&[0x81u8, 0x81, 0x01, 0x03, 0x04, 0x32][..]);
    let method = prop_oneof![4 => 1..=2u8, 1 => Just(0x12), 1 => Just(0x15), 1 => any::<u8>()];
    let attribute = prop_oneof![4 => 0x10..=0x20u16, 2 => Just(PORT_INFO), 1 => 0x30..=0x38u16, 1 => Just(0xff90)];
    let modifier = prop_oneof![4 => 0..6u32, 1 => any::<u32>()];
    let route = (prop::collection::vec(0..6u8, 0..5), prop_oneof![Just(1u16), 0..16u16, any::<u16>()]);
    let edits = prop::collection::vec((0..64usize, any::<u8>()), 0..2);
    (class, method, attribute, modifier, route, prop::collection::vec(byte(), 72), edits).prop_map(
        |(class, method, attribute, modifier, (path, lid), data, edits)| {
            let mut bytes = smp(Method(method), attribute, modifier, &path).mad.bytes().to_vec();
            bytes[1..4].copy_from_slice(&[class, if class == 3 { 2 } else { 1 }, method]);
            bytes[54..126].copy_from_slice(&data);
            edits.into_iter().for_each(|(place, byte)| bytes[place] = byte);
            Datagram::to(Lid(lid), Mad::packet(&bytes))
        },
    )
}

proptest! {
    #[test]
    fn whatever_is_sent_only_it_its_answer_or_a_trap_arrives(
        datagrams in prop::collection::vec((1..=8usize, hostile_datagram()), 1..60),
        cut in 1..=4u8,
    ) {
        let mut lab = Lab::new("");
        for (from, datagram) in datagrams {
            lab.subnets.open_flow(&lab.topology, node(from), datagram.lid);
            let (class, attribute) = (datagram.mad.class(), datagram.mad.attribute());
            let _ = lab.subnets.send(&mut lab.topology, node(from), datagram, &|_, _| false);
            while let Some((_, Datagram { mad, .. })) = lab.subnets.take_arrival() {
                prop_assert!(mad.method() == Method::TRAP || (mad.class(), mad.attribute()) == (class, attribute));
            }
        }
        let end = lab.switch_port("leaf1", cut);
        lab.subnets.allow(&mut lab.topology, end, PortState::Down);
        lab.unreachable_pairs();
    }
}
