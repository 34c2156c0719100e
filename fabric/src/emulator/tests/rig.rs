//! An emulator on a virtual clock, and programs that are only their queues.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::address::{AddressVector, Key, Lid, Qpn};
use crate::control::*;
use crate::emulator::*;
use crate::shm::{Arena, Canary, Claim, CompletionRing, Header, Outcome, ReceiveQueue, Ref, SendQueue, Tag};
use crate::tap::Frame;
use crate::topology::{Node, NodeId, PortId};
use crate::verbs::*;
use crate::{BUILD_ID, VerbError, expect_reply};

/// What each pipe holds, in the order of their making.
type Pipes = Rc<RefCell<Vec<Vec<u8>>>>;

struct Nowhere(Pipes);
struct Recorder(Pipes, usize);

impl Environment for Nowhere {
    fn prepare_node(&mut self, _: NodeId, _: &Node) -> io::Result<()> {
        Ok(())
    }

    fn node_changed(&mut self, _: NodeId, _: &Node, _: &Node) -> io::Result<()> {
        Ok(())
    }

    fn netdevs_changed(&mut self, _: PortId, _: Vec<crate::topology::Netdev>) {}

    fn node_crashed(&mut self, _: NodeId) {}

    fn show_counters(&mut self, _: &Node, _: PortId, _: &crate::topology::Counters, _: &[u64]) -> io::Result<()> {
        Ok(())
    }

    fn check_descriptors(&mut self) -> Result<(), VerbError> {
        Ok(())
    }

    fn open_pipe(&mut self) -> Result<(Box<dyn Pipe>, OwnedFd), VerbError> {
        self.0.borrow_mut().push(Vec::new());
        let recorder = Recorder(Rc::clone(&self.0), self.0.borrow().len() - 1);
        Ok((Box::new(recorder), File::open("/dev/null").unwrap().into()))
    }

    fn record(&mut self, _: Record) {}

    fn capture(&mut self, _: Frame) {}

    fn memlock_of(&self, _: u32) -> Option<u64> {
        None
    }
}

impl Pipe for Recorder {
    fn inode(&self) -> u64 {
        self.1 as u64
    }

    fn write(&mut self, bytes: &[u8]) -> bool {
        self.0.borrow_mut()[self.1].extend(bytes);
        true
    }

    fn take_back(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0.borrow_mut()[self.1])
    }

    fn has_reader(&self) -> bool {
        true
    }

    fn is_empty(&self) -> bool {
        self.0.borrow()[self.1].is_empty()
    }
}

pub struct World {
    pub emulator: Emulator,
    pub now: Instant,
    pipes: Pipes,
    files: u32,
}

/// A context with one of each object.
pub struct Program {
    pub file: FileId,
    pub context: ContextId,
    pub arena: Arena,
    pub header: Ref<Header>,
    pub mr: Keyed,
    pub cq: CompletionRing,
    pub qp: QpId,
    pub qpn: Qpn,
    pub buffer: Vec<u8>,
    channel: usize,
    sends: SendQueue,
    receives: ReceiveQueue,
    received: u32,
    polled: u64,
    _canary: Canary,
}

impl World {
    pub fn new(settings: Settings) -> Self {
        let (now, pipes, topology) = (Instant::now(), Pipes::default(), crate::topology_file::load("ib-pair").unwrap());
        let emulator = Emulator::new(now, topology, settings, Box::new(Nowhere(Rc::clone(&pipes)))).unwrap();
        Self { emulator, now, pipes, files: 0 }
    }

    pub fn send(&mut self, file: FileId, request: Request, descriptors: Vec<OwnedFd>) {
        self.emulator
            .serve(self.now, Delivery { file, ticket: Ticket(0), request, site: Default::default(), descriptors });
    }

    pub fn reply(&mut self) -> Option<(Result<Reply, VerbError>, Vec<OwnedFd>)> {
        let Effect::Reply { reply, descriptors, .. } = self.emulator.take_effect()? else { panic!("no reply") };
        Some((*reply, descriptors))
    }

    fn ask(&mut self, file: FileId, request: Request) -> Reply {
        self.send(file, request, Vec::new());
        self.reply().unwrap().0.unwrap()
    }

    fn call(&mut self, file: FileId, call: Call) -> Reply {
        self.ask(file, Request::Verb(call))
    }

    fn open(&mut self, kind: FileKind, node: &str) -> FileId {
        self.files += 1;
        self.emulator.connect(FileId(self.files), Peer { pid: self.files });
        self.ask(FileId(self.files), Request::Hello { build: BUILD_ID.into(), kind, node: node.into() });
        FileId(self.files)
    }

    pub fn fault(&mut self, words: &str) {
        let file = self.open(FileKind::Admin, "");
        self.ask(file, Request::Fault(crate::fault::split(words)));
    }

    /// Lets this much time pass.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.emulator.next_deadline().filter(|due| *due <= end) {
            self.now = self.now.max(due);
            self.emulator.tick(self.now);
        }
        self.now = end;
    }

    fn program(&mut self, node: &str, size: usize) -> Program {
        let (file, (canary, memory)) = (self.open(FileKind::Uverbs(0), node), Canary::plant().unwrap());
        self.send(file, Request::Verb(Call::OpenDevice(canary.spec())), vec![memory]);
        let (opened, mut descriptors) = self.reply().unwrap();
        let (arena, mut buffer) = (Arena::new(descriptors.remove(0)), vec![0; size]);
        let pd = PdId::of(expect_reply!(self.call(file, Call::AllocPd), Reply::Handle).unwrap());
        let address = buffer.as_mut_ptr() as u64;
        let (range, access) = (Range { address, length: size as u64, iova: address }, Access::LOCAL_WRITE);
        let mr = expect_reply!(self.call(file, Call::RegMr { pd, range, access, dm: None }), Reply::Keyed).unwrap();
        self.call(file, Call::CreateCompChannel);
        let channel = self.pipes.borrow().len() - 1;
        let new = NewCq { entries: 8, channel: Some(channel as u64), ..NewCq::default() };
        let cq = expect_reply!(self.call(file, Call::CreateCq(new)), Reply::Cq).unwrap();
        let new = NewQp {
            transport: Transport::Rc,
            domain: pd.into(),
            send_cq: Some(cq.handle),
            recv_cq: Some(cq.handle),
            srq: None,
            caps: QpCaps { max_send_wr: 4, max_recv_wr: 4, ..QpCaps::default() },
            signal_all: false,
            opcodes: None,
            cookie: 0,
            send_tag: Tag(0),
            receive_tag: Tag(1),
        };
        let queues = expect_reply!(self.call(file, Call::CreateQp(new)), Reply::Queues).unwrap();
        Program {
            context: expect_reply!(opened.unwrap(), Reply::Opened).unwrap().context,
            header: arena.one(0).unwrap(),
            cq: CompletionRing::open(&arena, cq).unwrap(),
            sends: SendQueue::open(&arena, queues.send.unwrap()).unwrap(),
            receives: ReceiveQueue::open(&arena, queues.receive.unwrap()).unwrap(),
            qp: QpId::of(queues.handle),
            qpn: Qpn(queues.number),
            received: 0,
            polled: 0,
            _canary: canary,
            file,
            arena,
            mr,
            buffer,
            channel,
        }
    }

    /// Two connected programs, each with a buffer of `size` bytes.
    pub fn pair(&mut self, attrs: QpAttrs, size: usize) -> [Program; 2] {
        use AttrMask as M;
        let programs = ["node1", "node2"].map(|node| self.program(node, size));
        for (own, peer) in [(0, 1), (1, 0)] {
            let av = AddressVector { dlid: Lid(peer as u16 + 1), port: 1, ..AddressVector::default() };
            for (state, mask) in [
                (QpState::Init, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
                (
                    QpState::Rtr,
                    M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER,
                ),
                (QpState::Rts, M::SQ_PSN | M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC),
            ] {
                let attrs =
                    QpAttrs { state: state as u32, port: 1, path_mtu: 3, av, dest_qpn: programs[peer].qpn, ..attrs };
                let Program { file, qp, .. } = programs[own];
                self.call(file, Call::ModifyQp { qp, attrs, mask: mask | M::STATE, privileged: false });
            }
        }
        programs
    }

    /// Sends the whole buffer.
    pub fn post_send(&mut self, program: &Program) {
        let end = program.sends.pending().1;
        program.sends.write(end, &Work::new(0, Opcode::Send, SendFlags::SIGNALED), &[program.whole_buffer()]);
        program.sends.publish(end + 1);
        self.send(program.file, Request::Doorbell(Doorbell::Send(program.qp)), Vec::new());
    }

    pub fn post_receive(&mut self, program: &mut Program) {
        let claim = Claim { position: program.received, slot: program.received };
        program.receives.post(claim, 0, &[program.whole_buffer()]);
        program.received += 1;
        if program.receives.take_want() {
            self.send(program.file, Request::Doorbell(Doorbell::Receive(QueueId::Qp(program.qp))), Vec::new());
        }
    }

    pub fn completion_events(&self, program: &Program) -> usize {
        self.pipes.borrow()[program.channel].len() / size_of::<u64>()
    }
}

impl Program {
    fn whole_buffer(&self) -> Sge {
        let Key(lkey) = self.mr.key;
        Sge { address: self.buffer.as_ptr() as u64, length: self.buffer.len() as u32, lkey }
    }

    pub fn poll(&mut self) -> Option<WcStatus> {
        let entry = self.cq.at(self.polled)?;
        self.polled += 1;
        Some(match self.receives.outcome(Claim { position: entry.slot(), slot: entry.slot() }) {
            Some(Outcome::Completed { completion, .. }) if entry.tag() == Tag(1) => completion.status,
            _ => self.sends.completion(entry.slot(), self.qpn).status,
        })
    }
}
