//! Two files on one port, on a virtual clock.

use zerocopy::FromZeros;

use super::*;
use crate::mad::Method;
use crate::topology::{DeviceId, NodeId};

const PORT: PortId = PortId { device: DeviceId { node: NodeId(0), index: 0 }, number: 1 };
const CLIENT: FileId = FileId(1);
const SERVER: FileId = FileId(2);

fn administration(methods: u128) -> Registration {
    Registration { qpn: 1, class: 3, class_version: 2, methods, oui: 0, rmpp_version: 1, wants_pkeys: true }
}

fn agents() -> Agents {
    let mut agents = Agents::default();
    for (file, methods) in [(CLIENT, 0), (SERVER, 1 << Method::GET.0)] {
        agents.open(file, PORT);
        assert_eq!(agents.register(file, administration(methods), true).unwrap(), 0);
    }
    agents
}

fn query(method: Method) -> Vec<u8> {
    let mut header = Header::new_zeroed();
    (header.timeout_ms, header.retries) = (100, 2);
    Form::WithPkey.join(&header, Mad::request(Class::ADMINISTRATION, method, 0x11, 0).bytes())
}

#[test]
fn an_unanswered_request_is_sent_again_and_then_comes_back() {
    let (mut agents, start) = (agents(), Instant::now());
    agents.write(start, CLIENT, &query(Method::GET)).unwrap();
    assert_eq!(agents.write(start, CLIENT, &query(Method::GET)).unwrap_err().errno, libc::EINVAL);
    let mut times = Vec::new();
    while let Some(due) = agents.next_deadline() {
        times.push(((due - start).as_millis(), matches!(agents.take_overdue(due), Some(Overdue::Again(..)))));
    }
    assert_eq!(times, [(100, true), (200, true), (300, false)]);
    let [(CLIENT, message)] = &agents.outbox[..] else { panic!("{:?}", agents.outbox) };
    assert_eq!((message.len(), &message[4..8]), (64 + 24, &libc::ETIMEDOUT.to_ne_bytes()[..]));
}

#[test]
fn a_long_answer_stays_queued_until_its_reader_has_room_and_comes_only_once() {
    let (mut agents, now) = (agents(), Instant::now());
    let (_, mut datagram) = agents.write(now, CLIENT, &query(Method::GET)).unwrap();
    assert_eq!(agents.receive(PORT, datagram.clone()), None);
    datagram.mad.respond(Ok(()));
    datagram.mad = Mad::transfer([datagram.mad.bytes(), &[7; 744]].concat(), 56);
    (0..2).for_each(|_| assert_eq!(agents.receive(PORT, datagram.clone()), None));
    assert_eq!(Vec::from_iter(agents.outbox.iter().map(|(file, it)| (*file, it.len()))), [(SERVER, 320), (CLIENT, 1)]);
    assert_eq!(agents.fetch(CLIENT, 319).unwrap_err().errno, libc::EINVAL);
    assert!(matches!(agents.fetch(CLIENT, 1063), Ok(Response::Start(start)) if start.len() == 320));
    assert!(matches!(agents.fetch(CLIENT, 1064), Ok(Response::Message(all)) if all.len() == 1064));
    assert_eq!(agents.next_deadline(), None);
}

#[test]
fn a_method_has_one_agent_on_a_port_and_a_request_that_has_none_comes_back() {
    let mut agents = agents();
    let refusal = |agents: &mut Agents, asked| agents.register(CLIENT, asked, true).unwrap_err().errno;
    assert_eq!(refusal(&mut agents, administration(0b110)), libc::EINVAL);
    assert_eq!(refusal(&mut agents, Registration { qpn: 0, ..administration(0) }), libc::EINVAL);
    (1..32).for_each(|number| assert_eq!(agents.register(CLIENT, administration(0), true).unwrap(), number));
    assert_eq!(refusal(&mut agents, administration(0)), libc::ENOMEM);
    let (_, datagram) = agents.write(Instant::now(), CLIENT, &query(Method::SET)).unwrap();
    assert_eq!(agents.receive(PORT, datagram.clone()), Some(datagram));
    agents.close(CLIENT);
    assert_eq!(agents.next_deadline(), None);
}
