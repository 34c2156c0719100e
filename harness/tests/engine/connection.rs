//! Plays a script on a real connection between two nodes, all in this process.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric::address::{AddressVector, Key, Lid, Mtu};
use fabric::client::{Attachments, CompletionQueue, Context, QueuePair};
use fabric::control::{self, Call, Connection, FileKind, Keyed, Kind, NewCq, NewQp, PdId, Reply};
use fabric::verbs::{Access, AttrMask as M, QpAttrs, QpCaps, QpState, SendFlags, Sge, Transport, Work};
use fakeverbs_harness::supervisor::{Config, Options, Supervisor};

use crate::model::Outcome;
use crate::script::{self, Buffers, INBOX, KeyChoice, MAX_REQUESTS, Place, Request, WINDOW};

/// Shorter than a script, so that the queue fills and wraps.
const SEND_DEPTH: u32 = 8;
const DEADLINE: Duration = Duration::from_secs(20);

/// A node's open device.
struct Host {
    context: Arc<Context>,
    pd: PdId,
    lid: Lid,
    cq: Arc<CompletionQueue>,
}

/// A fabric of two nodes.
pub struct Lab {
    hosts: [Host; 2],
    _supervisor: Supervisor,
    _directory: tempfile::TempDir,
}

/// A QP and its memory, for one script.
struct End<'a> {
    host: &'a Host,
    qp: QueuePair,
    /// The device writes it behind Rust's back, so it is reached only through its address until it is deregistered.
    memory: *mut [u8],
    /// The window for writing, the window for reading, and the inbox.
    regions: [Keyed; 3],
}

impl Host {
    fn open(connection: Connection) -> Self {
        let (context, _events) = Context::open(connection.0).unwrap();
        let Ok(Reply::Handle(pd)) = context.call(Call::AllocPd) else { panic!("no PD") };
        let Ok(Reply::Device(device)) = context.call(Call::QueryPort(1)) else { panic!("no port") };
        let cq = CompletionQueue::create(&context, NewCq { entries: MAX_REQUESTS as u32, ..NewCq::default() }).unwrap();
        Self { context, pd: PdId(pd.0), lid: device.ports[0].lid, cq }
    }
}

impl<'a> End<'a> {
    fn new(host: &'a Host, memory: Vec<u8>) -> Self {
        let memory = Box::into_raw(memory.into_boxed_slice());
        let register = |range: Range<usize>, access| {
            let address = (memory.addr() + range.start) as u64;
            let range = control::Range { address, length: range.len() as u64, iova: address };
            // SAFETY: the memory is the device's until `close` has deregistered it.
            unsafe { host.context.register(host.pd, range, access, None) }.unwrap()
        };
        let all = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let regions =
            [register(WINDOW, all), register(WINDOW, Access::REMOTE_READ), register(INBOX, Access::LOCAL_WRITE)];
        let caps = QpCaps {
            max_send_wr: SEND_DEPTH,
            max_recv_wr: MAX_REQUESTS as u32,
            max_send_sge: script::MAX_SGE as u32,
            max_recv_sge: 2,
            max_inline_data: script::MAX_INLINE as u32,
        };
        let (cq, (send_tag, receive_tag)) = (Some(host.cq.handle), Default::default());
        let new = NewQp {
            transport: Transport::Rc,
            opcodes: None,
            domain: host.pd.into(),
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            caps,
            signal_all: false,
            cookie: 1,
            send_tag,
            receive_tag,
        };
        let to = Attachments { send_cq: Some(&host.cq), recv_cq: Some(&host.cq), srq: None, pd: host.pd };
        Self { host, qp: QueuePair::create(&host.context, new, to).unwrap(), memory, regions }
    }

    fn connect(&self, peer: &Self) {
        let attrs = QpAttrs {
            port: 1,
            access: Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC,
            av: AddressVector { dlid: peer.host.lid, port: 1, ..AddressVector::default() },
            path_mtu: Mtu::B1024 as u32,
            dest_qpn: peer.qp.qpn,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            timeout: 14,
            rnr_retry: 7,
            ..QpAttrs::default()
        };
        for (state, mask) in [
            (QpState::Init, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
            (QpState::Rtr, M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER),
            (QpState::Rts, M::SQ_PSN | M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC),
        ] {
            self.qp.modify(self.qp.handle, QpAttrs { state: state as u32, ..attrs }, mask | M::STATE, false).unwrap();
        }
    }

    fn address(&self, offset: usize) -> u64 {
        (self.memory.expose_provenance() + offset) as u64
    }

    fn locate(&self, place: Place) -> (u64, Key) {
        let key = match place.key {
            KeyChoice::Writable => self.regions[0].key,
            KeyChoice::ReadOnly => self.regions[1].key,
            KeyChoice::Unknown => Key(self.regions[0].key.0 ^ 0x80),
        };
        (self.address(place.offset), key)
    }

    fn post_receive(&self, index: usize, request: &Request) {
        let lkey = self.regions[2].key.0;
        let entry = |range: Range<usize>| Sge { address: self.address(range.start), length: range.len() as u32, lkey };
        self.qp.post_recv().unwrap().push(index as u64, &request.receive_ranges(index).map(entry)).unwrap();
    }

    /// Posts a chain of requests from `first` on, as far as there is room, and gives the index after them.
    fn post_chain(&self, peer: &Self, script: &[Request], first: usize) -> usize {
        let (mut batch, mut next) = (self.qp.post_send().unwrap(), first);
        while let Some(request) = script.get(next).filter(|_| next == first || script[next - 1].chained) {
            let flags = if request.signalled { SendFlags::SIGNALED } else { SendFlags::empty() };
            let mut work = Work { operands: request.operands, ..Work::new(next as u64, request.opcode, flags) };
            (work.remote_address, work.rkey) = peer.locate(request.remote);
            let entry = |&(place, length): &(Place, usize)| {
                let (address, key) = self.locate(place);
                Sge { address, length: length as u32, lkey: key.0 }
            };
            let pushed = match &request.buffers {
                Buffers::Inline(data) => batch.push_inline(work, data),
                Buffers::List(list) => batch.push(work, &Vec::from_iter(list.iter().map(entry))),
            };
            if let Err(error) = pushed {
                assert_eq!(error.errno, libc::ENOMEM, "{error}");
                break;
            }
            next += 1;
        }
        batch.commit().unwrap();
        next
    }

    fn close(self) -> Vec<u8> {
        self.host.context.destroy(Kind::Qp, self.qp.handle).unwrap();
        self.regions.iter().for_each(|region| self.host.context.deregister(*region).unwrap());
        // SAFETY: it came from a box, and the device has let go of it.
        unsafe { Box::from_raw(self.memory) }.into()
    }
}

impl Lab {
    pub fn start(fault: Option<&str>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let supervisor = Supervisor::start(Config {
            topology: fabric::topology_file::load("ib-pair").unwrap(),
            directory: directory.path().into(),
            isolation: "mount".into(),
            options: Options::default(),
            observer: Box::new(|_, _| {}),
        });
        let _supervisor = supervisor.unwrap();
        let open = |kind, node| Connection::open(directory.path(), kind, node).unwrap();
        if let Some(fault) = fault {
            let words = fault.split(' ').map(Into::into).collect();
            open(FileKind::Admin, "node1").call(&control::Request::Fault(words)).unwrap();
        }
        let hosts = ["node1", "node2"].map(|node| Host::open(open(FileKind::Uverbs(0), node)));
        Self { hosts, _supervisor, _directory: directory }
    }

    /// Plays a script until it has had as many completions as `expected`, and takes any that follow.
    pub fn run(&self, script: &[Request], expected: &Outcome) -> Outcome {
        let [a, b] = [0, 1].map(|side| End::new(&self.hosts[side], script::INITIAL_MEMORIES[side].clone()));
        a.connect(&b);
        b.connect(&a);
        let mut receives: VecDeque<_> =
            script.iter().enumerate().filter(|(_, request)| request.consumes_receive()).collect();
        let (mut sent, mut received, mut next, start) = (Vec::new(), Vec::new(), 0, Instant::now());
        loop {
            let done = sent.len() >= expected.sent.len() && received.len() >= expected.received.len();
            if done {
                // The answer comes after whatever the kernel still had to do.
                a.host.context.call(Call::QueryQp(a.qp.handle)).unwrap();
            }
            a.host.cq.poll(usize::MAX, |_, wc| sent.push((wc.wr_id as usize, wc.status))).unwrap();
            b.host
                .cq
                .poll(usize::MAX, |_, wc| received.push((wc.wr_id as usize, wc.status, wc.byte_len as usize)))
                .unwrap();
            if done || start.elapsed() > DEADLINE {
                break Outcome { sent, received, memories: [a.close(), b.close()] };
            }
            while let Some(&(index, request)) = receives.front()
                && (!request.receive_is_late || index < next)
            {
                b.post_receive(index, request);
                receives.pop_front();
            }
            let before = next;
            if next < script.len() {
                next = a.post_chain(&b, script, next);
            }
            if next == before {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }
}
