//! Garbage on the control socket of a fabric in which others have traffic.

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io::IoSlice, thread};

use fabric::address::{AddressVector, Gid, Key, Lid, Qpn};
use fabric::control::{
    Call, Connection, CqId, Doorbell, FileKind, Handle, Kind, MrId, NewCq, NewQp, NewSrq, PdId, QpId, QueueId, Range,
    Reply, Request, SrqId, XrcdId, call_with, wire,
};
use fabric::engine::News;
use fabric::shm::{Canary, ContextId, Pushed, Tag};
use fabric::verbs::{Access, AttrMask, Destination, PathId, QpAttrs, QpCaps, Transport, Verb};
use fastrand::Rng;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::Value;

use crate::{leaves_nothing_behind, rounds, seed, with_hub};

/// The bystanders are on node1.
const NODE: &str = "node2";

/// Lets `client` use the fabric's directory while the bystanders run.
fn beside_bystanders(rounds: u64, client: impl Fn(&Path, &mut Rng) + Sync) {
    let fabric = with_hub(rounds);
    let (directory, deadline) = (fabric.directory(), Instant::now() + Duration::from_secs(60));
    thread::scope(|scope| {
        let rounds = scope.spawn(|| {
            while !directory.join("started").exists() {
                assert!(Instant::now() < deadline, "the bystanders did not start");
                thread::sleep(Duration::from_millis(10));
            }
            let site = fs::read_to_string(directory.join("site")).unwrap();
            (0..rounds).for_each(|round| client(site.as_ref(), &mut Rng::with_seed(seed() << 32 | round)));
        });
        scope.spawn(|| {
            let result = rounds.join();
            fs::write(directory.join("finished"), "").unwrap();
            assert!(result.is_ok(), "seed {}", seed());
        });
        leaves_nothing_behind(
            &fabric,
            r#"printf %s "$supervisor/root$FAKEVERBS_FABRIC" >site"#,
            "chaos --only bystander",
        );
    });
}

#[test]
fn random_bytes_and_descriptors_end_only_their_own_connection() {
    beside_bystanders(rounds(300), |site, random| {
        let kind = random.choice([FileKind::Uverbs(0), FileKind::RdmaCm]).unwrap();
        let (connection, null) = (Connection::open(site, kind, NODE).unwrap(), fs::File::open("/dev/null").unwrap());
        for _ in 0..4 {
            let longest = random.choice([3, 20, 6000]).unwrap();
            let mut bytes: Vec<u8> = (0..random.usize(1..longest)).map(|_| random.u8(..) >> random.u8(..8)).collect();
            bytes[0] %= 3;
            let descriptors = vec![null.as_raw_fd(); random.usize(..12)];
            let (data, rights) = ([IoSlice::new(&bytes)], [ControlMessage::ScmRights(&descriptors)]);
            // The supervisor may have hung up already.
            let _ = sendmsg::<()>(connection.0.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None);
        }
    });
}

/// A client that makes objects, so that its wild requests get past the first checks.
struct Client<'a> {
    random: &'a mut Rng,
    objects: Vec<(Kind, Handle)>,
    qpns: Vec<u32>,
    lid: Lid,
}

impl Client<'_> {
    fn object(&mut self, kind: Kind) -> Handle {
        let handles: Vec<_> = self.objects.iter().filter(|(other, _)| *other == kind).collect();
        self.random.choice(handles).map_or(Handle(0), |(_, handle)| *handle)
    }

    /// One step from RESET to RTS, or to another state.
    fn modification(&mut self, qp: QpId, av: AddressVector, dest_qpn: Qpn) -> Call {
        type M = AttrMask;
        let rtr = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
        let (state, mask) = *self
            .random
            .choice(&[
                (1, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
                (1, M::PKEY_INDEX | M::PORT | M::QKEY),
                (2, rtr),
                (2, rtr | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER),
                (3, M::SQ_PSN),
                (3, M::SQ_PSN | M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC),
                (self.objects.len() as u32 % 7, M::empty()),
            ])
            .unwrap();
        let attrs = QpAttrs { state, port: 1, path_mtu: 3, av, dest_qpn, ..QpAttrs::default() };
        Call::ModifyQp { qp, attrs, mask: mask | M::STATE, privileged: false }
    }

    /// A request that may well succeed, and the kind of object that it makes.
    fn sensible(&mut self) -> (Request, Kind) {
        let [pd, mr, cq, srq, qp, xrcd] =
            [Kind::Pd, Kind::Mr, Kind::Cq, Kind::Srq, Kind::Qp, Kind::Xrcd].map(|kind| self.object(kind).0);
        let (pd, mr, cq, srq, qp, xrcd) = (PdId(pd), MrId(mr), CqId(cq), SrqId(srq), QpId(qp), XrcdId(xrcd));
        let (range, access) = (Range { address: 4096, length: 4096, iova: 4096 }, Access::LOCAL_WRITE);
        let av = AddressVector { dlid: self.lid, port: 1, ..AddressVector::default() };
        let (gid, lid, tag) = (Gid([0xff; 16]), Lid(0xc000), Tag(1));
        let qpn = Qpn(*self.random.choice(&self.qpns).unwrap_or(&0));
        let (kind, any) = *self.random.choice(&self.objects).unwrap_or(&(Kind::Pd, pd.into()));
        let transport = *self.random.choice(Transport::ALL).unwrap();
        let new_qp = NewQp {
            transport,
            domain: if transport == Transport::XrcRecv { xrcd.into() } else { pd.into() },
            send_cq: Some(cq),
            recv_cq: Some(cq),
            srq: self.random.bool().then_some(srq),
            caps: QpCaps { max_send_wr: 4, max_recv_wr: 4, ..QpCaps::default() },
            signal_all: false,
            opcodes: None,
            cookie: 1,
            send_tag: tag,
            receive_tag: tag,
        };
        let new_srq = NewSrq { pd, max_wr: 4, xrc: self.random.bool().then_some((xrcd, cq)), ..NewSrq::default() };
        let verb = |call, kind| (Request::Verb(call), kind);
        let ring = |doorbell| (Request::Doorbell(doorbell), kind);
        match self.random.u8(..60) {
            0 | 1 => verb(Call::AllocPd, Kind::Pd),
            2 => verb(Call::AllocParentDomain { pd, td: None }, Kind::Pd),
            3 => verb(Call::AllocDm { length: 64 }, Kind::Dm),
            4 => verb(Call::AllocMw { pd, kind: 2 }, Kind::Mw),
            5 | 6 => verb(Call::RegMr { pd, range, access, dm: None }, Kind::Mr),
            7 => verb(Call::ReregMr { mr, pd: Some(pd), range: Some(range), access: Some(access) }, kind),
            8 => verb(Call::CreateAh { pd, av }, Kind::Ah),
            9 | 10 => verb(Call::CreateCq(NewCq { entries: 8, ..NewCq::default() }), Kind::Cq),
            11 => verb(Call::ResizeCq { cq, entries: 30 }, Kind::Cq),
            12 => verb(Call::CreateSrq(new_srq), Kind::Srq),
            13 => verb(Call::ModifySrq { srq, limit: Some(1), max_wr: None }, kind),
            14 => verb(Call::OpenXrcd { file: Some((1, 1)), create: true, exclusive: false }, Kind::Xrcd),
            15 | 16 => verb(Call::CreateQp(new_qp), Kind::Qp),
            17 => verb(Call::OpenQp { xrcd, qpn, cookie: 2 }, Kind::Qp),
            18 => verb(Call::QueryQp(qp), kind),
            19 => verb(Call::QueryPort(1), kind),
            20 => verb(Call::AttachMcast { qp, gid, lid }, kind),
            21 => verb(Call::DetachMcast { qp, gid, lid }, kind),
            22 => verb(Call::Destroy(kind, any), kind),
            23 => verb(Call::Announce(Verb::PostSend, any), kind),
            24 | 25 => (Request::Resolve(qp, Destination { path: PathId(1), number: qpn.0 }), kind),
            26 => (Request::Attach(ContextId(self.random.u32(..6))), kind),
            27 => (Request::Posted(QpId(any.0)), kind),
            28 => (Request::Map(ContextId(self.random.u32(..6)), Key(self.random.u32(..))), kind),
            29 => ring(Doorbell::Send(QpId(any.0))),
            30 => ring(Doorbell::Receive(if kind == Kind::Srq {
                QueueId::Srq(SrqId(any.0))
            } else {
                QueueId::Qp(QpId(any.0))
            })),
            // The lowest handles are the bystanders'.
            31 => ring(Doorbell::News(News::Pushed(CqId(self.random.u32(..12)), Pushed::Overrun))),
            32 => ring(Doorbell::News(News::Pushed(cq, Pushed::Overrun))),
            33 => ring(Doorbell::News(News::SrqLimit(SrqId(any.0)))),
            34 => ring(Doorbell::Release(self.random.u64(..16) << 12)),
            _ => verb(self.modification(qp, av, qpn), kind),
        }
    }

    /// Changes about one value in four. A result that is no request is dropped.
    fn distort(&mut self, value: &mut Value) {
        let edge = (1u64 << self.random.choice([0, 7, 8, 16, 24, 31, 32, 63]).unwrap()) - self.random.u64(..2);
        let wild = self.random.choice([edge, edge, u32::MAX.into(), u64::MAX, self.objects.len() as u64]).unwrap();
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.distort(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.distort(field)),
            _ if self.random.u8(..4) != 0 => {}
            Value::Number(_) => *value = wild.into(),
            // Sets of flags are text.
            Value::String(_) => *value = format!("{:#x}", wild as u32).into(),
            _ => *value = self.random.bool().into(),
        }
    }

    fn next(&mut self) -> (Request, Kind) {
        let (request, kind) = self.sensible();
        let attempts = if self.random.u8(..3) == 0 { 10 } else { 0 };
        let wild = (0..attempts).find_map(|_| {
            let mut value = serde_json::to_value(&request).unwrap();
            self.distort(&mut value);
            serde_json::from_value(value).ok()
        });
        (wild.unwrap_or(request), kind)
    }
}

#[test]
fn requests_with_wild_values_are_answered_and_harm_nobody_else() {
    beside_bystanders(rounds(6), |site, random| {
        let connection = Connection::open(site, FileKind::Uverbs(0), NODE).unwrap();
        let (socket, (canary, memory)) = (connection.0.as_fd(), Canary::plant().unwrap());
        call_with(socket, &Request::Verb(Call::OpenDevice(canary.spec())), &[memory.as_fd()]).unwrap();
        let Ok(Reply::Node(node)) = connection.call(&Request::Node) else { panic!("no node") };
        let mut client = Client { random, objects: Vec::new(), qpns: Vec::new(), lid: node.devices[0].ports[0].lid };
        for _ in 0..600 {
            let (request, kind) = client.next();
            if let Request::Doorbell(_) = request {
                wire::notify(socket, &request).unwrap();
                continue;
            }
            let handle = match connection.call(&request) {
                Ok(Reply::Handle(handle)) => handle,
                Ok(Reply::Keyed(keyed)) => keyed.handle,
                Ok(Reply::Addressed(addressed)) => addressed.handle,
                Ok(Reply::Cq(spec)) => spec.handle.into(),
                Ok(Reply::Queues(queues)) => {
                    client.qpns.push(queues.number);
                    queues.handle
                }
                Ok(_) => continue,
                Err(error) if error.from_kernel => continue,
                Err(error) => panic!("{request:?} got no answer: {error}"),
            };
            client.objects.push((kind, handle));
        }
        assert!(client.objects.len() > 20, "the requests were too wild to make objects");
    });
}
