//! Fuzzes the decoders of what programs write. `PROPTEST_CASES` makes the run longer.

use proptest::prelude::*;

use super::interface::Interface;
use super::netlink::messages;
use super::{nldev, rtnetlink, ucma};
use crate::control::Request;
use crate::ids::FileId;
use crate::topology::InterfaceAddress;
use crate::{VerbError, topology_file};

/// Mostly small numbers, as commands, lengths and indexes are.
fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop_oneof![6 => Just(0), 3 => 0..28_u8, 1 => any::<u8>()], 0..most)
}

/// A message with a header that is mostly right, and attributes whose lengths mostly are.
fn netlink(kinds: impl Strategy<Value = u16>, fixed: usize) -> impl Strategy<Value = Vec<u8>> {
    let attributes = prop::collection::vec((prop_oneof![0..6_u16, 60..75_u16], bytes(12), slip()), 0..4);
    let flags = prop_oneof![Just(1), Just(5), Just(0x301), any::<u16>()];
    (kinds, flags, bytes(fixed + 1), attributes, slip()).prop_map(|(kind, flags, mut body, attributes, slip)| {
        for (kind, value, slip) in attributes {
            body.resize(body.len().next_multiple_of(4), 0);
            body.extend(
                [&(value.len() as u16 + 4).wrapping_add(slip).to_ne_bytes(), &kind.to_ne_bytes(), &value[..]].concat(),
            );
        }
        let length = u32::from((body.len() as u16 + 16).wrapping_add(slip));
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[7; 8], &body].concat()
    })
}

/// What is added to a length.
fn slip() -> impl Strategy<Value = u16> {
    prop_oneof![8 => Just(0), 1 => 0xffe0..=0xffff_u16, 1 => any::<u16>()]
}

/// Whether each answer is made of whole messages.
fn are_whole(answers: &[Vec<u8>]) -> bool {
    let covered = |answer| messages(answer).map(|(_, body)| 16 + body.len().next_multiple_of(4)).sum::<usize>();
    answers.iter().all(|answer| covered(answer) == answer.len().next_multiple_of(4))
}

struct Caller;

impl ucma::Caller for Caller {
    fn is_privileged(&self) -> bool {
        false
    }

    fn channel(&self, fd: i32) -> Result<FileId, VerbError> {
        Ok(FileId(fd as _))
    }

    fn memory(&self, address: u64, length: usize) -> Vec<u8> {
        assert!(address != 0 && length <= 4 << 20, "{length} bytes at {address:#x}");
        vec![address as u8; length]
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: ProptestConfig::default().cases * 4,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_rdma_netlink_request_gets_whole_answers(request in netlink(0x1400..0x1418_u16, 0)) {
        let node = &topology_file::load("ib-pair").unwrap().nodes[0];
        prop_assert!(are_whole(&nldev::answer(node, |_| 0, &|| Ok(Default::default()), &request, 1)));
    }

    #[test]
    fn any_routing_request_gets_whole_answers(request in netlink(16..32_u16, 16)) {
        let interface = Interface {
            name: "eth1".into(),
            index: 2,
            flags: libc::IFF_UP,
            mtu: 1500,
            hardware_type: libc::ARPHRD_ETHER,
            hardware_address: vec![2; 6],
            hardware_broadcast: vec![0xff; 6],
            addresses: vec![InterfaceAddress { address: [198, 51, 100, 1].into(), prefix_len: 24 }],
            routes: Vec::new(),
        };
        prop_assert!(are_whole(&rtnetlink::answer(&[interface], &request, 1)));
    }

    #[test]
    fn any_rdma_cm_command_is_decoded_or_refused_with_a_cause(command in 0..26_u32, body in bytes(320), slip in slip(), room: u16) {
        let size = (body.len() as u16).wrapping_add(slip);
        let written = [&command.to_ne_bytes()[..], &size.to_ne_bytes(), &room.to_ne_bytes(), &body].concat();
        match ucma::decode(&written, &Caller) {
            Ok(_) => prop_assert!(usize::from(size) <= body.len()),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }

    #[test]
    fn a_control_message_that_decodes_means_the_same_when_it_is_sent_again(message in bytes(120)) {
        if let Ok(request) = postcard::from_bytes::<Request>(&message) {
            let again: Request = postcard::from_bytes(&postcard::to_stdvec(&request).unwrap()).unwrap();
            prop_assert_eq!(format!("{again:?}"), format!("{request:?}"));
        }
    }
}
