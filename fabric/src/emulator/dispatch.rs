//! Takes each request to its handler, and sends the reply when the handler says so.

use std::time::Instant;

use super::environment::{Delivery, Descriptors, Effect, Peer};
use super::faults::Origin;
use super::grace::Wait;
use super::journal::Subject;
use super::{Deferred, Emulator};
use crate::cm::{Action, Command};
use crate::control::{Accusation, Call, Doorbell, FileId, FileKind, Reply, Request};
use crate::engine::News;
use crate::fault::CmCall;
use crate::ids::{ContextId, QpId};
use crate::shm::MemorySpec;
use crate::topology::{Cdev, DeviceId, NodeId};
use crate::verbs::Verb;
use crate::{BUILD_ID, VerbError, require, verb_error};

/// A handler's reply, and when it may go out.
pub enum Answer {
    Done(Reply),
    /// Once these threads have left what the request took away.
    After(Wait, Reply),
}

impl Answer {
    pub fn reply(&self) -> &Reply {
        let (Self::Done(reply) | Self::After(_, reply)) = self;
        reply
    }
}

/// Whether a request takes something away, which on a card would take longer than the packets that are on their way.
fn outlasts_packets(request: &Request) -> bool {
    match request {
        Request::Verb(call) => {
            matches!(
                call,
                Call::ModifyQp { .. }
                    | Call::Destroy(..)
                    | Call::ReregMr { .. }
                    | Call::ResizeCq { .. }
                    | Call::DetachMcast { .. }
            )
        }
        Request::Cm(Command::On(_, action)) => {
            matches!(action, Action::Disconnect | Action::Destroy | Action::DestroyIfDrained)
        }
        _ => matches!(request, Request::Close(_) | Request::Fault(_) | Request::Status | Request::RefreshCounters),
    }
}

impl Emulator {
    /// A process has connected.
    pub fn connect(&mut self, file: FileId, peer: Peer) {
        self.files.connect(file, peer);
    }

    /// The last copy of a connection was closed.
    pub fn disconnect(&mut self, now: Instant, file: FileId) {
        self.now = now;
        if self.files.get(file).is_ok_and(|file| file.opened.is_some_and(|(kind, _)| kind != FileKind::Admin)) {
            self.turn().hurry();
        }
        if let Ok(context) = self.files.context_of(file) {
            self.strict.audit_close(&self.objects, &self.network, context);
        }
        self.revoke(file, "the file is closed");
        self.files.remove(file);
        self.pass_news();
        self.queues.relax();
    }

    /// Frees what was made through a file, and fails its later requests.
    pub(super) fn revoke(&mut self, id: FileId, why: &'static str) {
        let Some(file) = self.files.get_mut(id).ok().filter(|file| file.revoked.is_none()) else { return };
        file.revoked = Some(why);
        match (file.context, file.opened) {
            (Some(context), Some((_, Some(node)))) => {
                file.leaving = self.objects.end_context(context);
                let _ = self.refresh_counters(node);
            }
            (_, Some((FileKind::RdmaCm, _))) => self.with_cm(|cm, host| cm.close(id, host)),
            (_, Some((kind @ (FileKind::Umad(_) | FileKind::Issm(_)), Some(node)))) => {
                self.close_management(id, node, kind)
            }
            _ => {}
        }
    }

    /// Serves one request. Unless it is a doorbell, an [`Effect::Reply`] with its ticket follows, now or later.
    pub fn serve(&mut self, now: Instant, delivery: Delivery) {
        self.now = now;
        if outlasts_packets(&delivery.request) {
            self.turn().hurry();
        }
        self.serve_request(delivery);
        self.queues.relax();
    }

    fn serve_request(&mut self, Delivery { file, ticket, request, site, descriptors }: Delivery) {
        let pid = self.files.get(file).map_or(0, |file| file.peer.pid);
        let done = match request {
            Request::Accuse(Accusation { is_poll: true, .. }) => "polled",
            Request::Posted(_) | Request::Accuse(_) => "posted",
            _ => "called",
        };
        let _call = self.journal.sites().during(pid, done, site);
        if let Request::Doorbell(doorbell) = request {
            self.doorbell(file, doorbell);
            return self.pass_news();
        }
        let mut descriptors = Descriptors { incoming: descriptors.into_iter(), outgoing: Vec::new() };
        let keeps_descriptors =
            matches!(request, Request::Hello { .. } | Request::Verb(Call::OpenDevice(_) | Call::CreateCompChannel));
        self.turn().catch_up();
        let room = if keeps_descriptors { self.environment.check_descriptors() } else { Ok(()) };
        let (mut wait, reply) = match room.and_then(|()| self.answer(file, request, &mut descriptors)) {
            Ok(Answer::Done(reply)) => (Wait::default(), Ok(reply)),
            Ok(Answer::After(wait, reply)) => (wait, Ok(reply)),
            Err(error) => (Wait::default(), Err(VerbError { from_kernel: true, ..error })),
        };
        if let Ok(file) = self.files.get(file) {
            wait = wait.and(&file.leaving);
        }
        let reply = Effect::Reply { ticket, reply: Box::new(reply), descriptors: descriptors.outgoing };
        if wait.is_over() {
            return self.reply(reply);
        }
        // What the request left to settle is queued first, and so is done first.
        self.pass_news();
        self.grace.push(self.now, wait, Deferred::Reply(reply));
    }

    fn answer(&mut self, file: FileId, request: Request, descriptors: &mut Descriptors) -> Result<Answer, VerbError> {
        if let Request::Hello { build, kind, node } = &request {
            let result = self.hello(file, build, *kind, node).map(|()| Answer::Done(Reply::Done));
            return result.inspect_err(|error| self.record_refused_open(file, *kind, node, error));
        }
        let (kind, node) =
            self.files.get(file)?.opened.ok_or_else(|| verb_error!(EPROTO, "a connection starts with Hello"))?;
        let node = || node.ok_or_else(|| verb_error!(EINVAL, "the connection belongs to no node"));
        let rendering = |error| VerbError::system("writing a node's sysfs tree", error);
        let now = |reply| Ok(Answer::Done(reply));
        match request {
            Request::Identify => return now(Reply::File(file)),
            Request::Node => return now(Reply::Node(Box::new(self.network.topology().node(node()?).clone()))),
            Request::Topology => return now(Reply::Topology(self.network.topology().clone())),
            Request::Status => return now(Reply::Status(self.status())),
            Request::Resources => return now(Reply::Resources(self.resources(node()?))),
            Request::Survey => return now(Reply::Survey(self.survey())),
            Request::PrepareNode(name) => {
                let id = self.node_named(&name)?;
                self.environment.prepare_node(id, self.network.topology().node(id)).map_err(rendering)?;
            }
            Request::RefreshCounters => self.refresh_counters(node()?).map_err(rendering)?,
            Request::Fault(words) => self.fault(&words, Origin::Request(self.now))?,
            Request::Cm(command) if kind == FileKind::RdmaCm => return self.cm_command(file, node()?, command),
            Request::Mad(command) => return now(Reply::Mad(self.management_command(file, command)?)),
            Request::Verb(call) => return self.verb(file, &call, descriptors),
            Request::Resolve(qp, destination) => {
                self.start_counting();
                self.objects.check(self.files.context_of(file)?, qp)?;
                return now(Reply::Route(self.objects.route_for_owner(&self.network, qp, destination).map(Box::new)));
            }
            Request::Attach(peer) => self.objects.attach(self.files.context_of(file)?, peer, descriptors)?,
            Request::Share { mr, file: id, offset } => {
                self.environment.check_descriptors()?;
                self.objects.share(self.files.context_of(file)?, mr, (id, descriptors.take()?), offset)?;
            }
            Request::Map(peer, key) => {
                return now(Reply::Share(self.objects.lend_share(
                    self.files.context_of(file)?,
                    peer,
                    key,
                    descriptors,
                )?));
            }
            Request::Adopt(memory) => self.objects.adopt(self.files.context_of(file)?, memory, descriptors.take()?)?,
            Request::Close(memory) => self.close_device(file, memory)?,
            Request::Posted(qp) => {
                let context = self.files.context_of(file)?;
                self.note_post(context, qp, u32::MAX);
                self.doorbell(file, Doorbell::Send(qp));
            }
            Request::Accuse(Accusation { qp, what, .. }) => {
                self.objects.check(self.files.context_of(file)?, qp)?;
                self.strict.accuse(self.objects.subject(qp), &what);
            }
            Request::Heard => {
                let ports = self.network.topology().ports_of(node()?);
                return now(Reply::Count(ports.map(|(port, _)| self.network.traffic(port).rx_packets).sum()));
            }
            Request::Hello { .. } | Request::Cm(_) | Request::Doorbell(_) => {
                return Err(verb_error!(EINVAL, "the request does not belong on this kind of file"));
            }
        }
        now(Reply::Done)
    }

    fn node_named(&self, name: &str) -> Result<NodeId, VerbError> {
        self.network.topology().node_named(name).map_err(|error| VerbError::new(libc::ENODEV, error.to_string()))
    }

    fn hello(&mut self, file: FileId, build: &str, kind: FileKind, node: &str) -> Result<(), VerbError> {
        require!(build == BUILD_ID, EPROTO, "this is build {build} of fakeverbs, and the fabric runs build {BUILD_ID}");
        require!(self.files.get(file)?.opened.is_none(), EPROTO, "the connection has said Hello already");
        let node = if node.is_empty() && kind == FileKind::Admin { None } else { Some(self.node_named(node)?) };
        if let Some(node) = node.filter(|_| kind != FileKind::Admin) {
            require!(!self.network.has_crashed(node), EHOSTDOWN, "the node has crashed; see `fakeverbs fault boot`");
            match kind {
                FileKind::Uverbs(index) => self.check_device_file(node, index)?,
                FileKind::Umad(_) | FileKind::Issm(_) => self.open_management(file, node, kind)?,
                _ => {
                    self.faults.rules.fail_cm_call(node, CmCall::CreateEventChannel)?;
                    self.with_cm(|cm, _| cm.open(file, node));
                }
            }
        }
        self.files.get_mut(file)?.opened = Some((kind, node));
        Ok(())
    }

    fn check_device_file(&self, node: NodeId, index: usize) -> Result<(), VerbError> {
        match self
            .network
            .topology()
            .node(node)
            .devices
            .get(index)
            .filter(|device| device.present)
            .map(|device| device.cdev)
        {
            Some(Cdev::Present) => Ok(()),
            Some(Cdev::Denied) => Err(verb_error!(EACCES, "/dev/infiniband/uverbs{index} is not open to this user")),
            _ => Err(verb_error!(ENOENT, "there is no /dev/infiniband/uverbs{index}")),
        }
    }

    /// Records that a device file did not open, so that no verb could follow.
    fn record_refused_open(&self, file: FileId, kind: FileKind, node: &str, error: &VerbError) {
        let (Some(node), Ok(file)) = (self.network.topology().find_node(node), self.files.get(file)) else { return };
        let place = if let FileKind::Uverbs(index) = kind {
            Subject::device(DeviceId { node, index })
        } else {
            Subject::node(node)
        };
        match kind {
            FileKind::RdmaCm => self.journal.cm_command(place.of_process(file.peer.pid), "open", Some(error)),
            FileKind::Issm(_) if error.errno == libc::EAGAIN => {}
            _ => self.journal.refusal(place.of_process(file.peer.pid), Verb::OpenDevice, error),
        }
    }

    /// Without regions there is nothing to protect, and a forked child may go on using the context.
    fn close_device(&mut self, file: FileId, memory: MemorySpec) -> Result<(), VerbError> {
        let id = self.files.context_of(file)?;
        let context = self.objects.context(id);
        if context.memory().spec() == memory && context.has_regions() {
            self.strict.audit_close(&self.objects, &self.network, id);
            self.revoke(file, "the device is closed");
        }
        Ok(())
    }

    /// The current call has posted up to `most` of the requests that wait in a context's QP.
    fn note_post(&self, context: ContextId, qp_id: QpId, most: u32) {
        let qp = self.objects.find_qp(qp_id).filter(|qp| qp.context() == context);
        let Some(queue) = qp.and_then(|qp| Some(&qp.sender()?.queue)) else { return };
        let (first, end) = queue.pending();
        let end = first.wrapping_add(end.wrapping_sub(first).min(most));
        self.journal.sites().note_posted(qp_id, (first, end), queue.spec.capacity);
    }

    fn doorbell(&mut self, file: FileId, doorbell: Doorbell) {
        if let Doorbell::Netdevs(port, change) = doorbell {
            return self.follow_netdevs(port, change);
        }
        self.start_counting();
        let Some((context, is_live)) =
            self.files.get(file).ok().and_then(|file| Some((file.context?, file.revoked.is_none())))
        else {
            return;
        };
        let objects = &mut self.objects;
        match doorbell {
            // A transfer that outlasted its own device has still completed a receive of its peer's.
            Doorbell::News(news @ News::Pushed(cq, _)) if objects.may_report(context, cq) => objects.hear(news),
            Doorbell::News(news @ News::SrqLimit(srq)) if objects.may_report(context, srq) => objects.hear(news),
            _ if !is_live => {}
            Doorbell::Send(qp) if objects.owner(qp) == Some(context) => {
                // Later posts don't ring, so only the first request that waits is sure to be this one's.
                self.note_post(context, qp, 1);
                self.queues.wake_at(qp, self.now);
            }
            Doorbell::PolledEmpty(cq) if objects.owner(cq) == Some(context) => objects.note_empty_poll(cq),
            Doorbell::Unacknowledged(wait) => objects.note_unacknowledged(context, wait),
            Doorbell::Receive(queue) if objects.owner(queue) == Some(context) => self.turn().receive_posted(queue),
            Doorbell::Pages(key, news) => objects.hear_of_pages(context, key, news),
            Doorbell::Touched(what) => self.strict.accuse(objects.subject_in(context, None), &what),
            Doorbell::Release(offset) => objects.release(context, offset),
            Doorbell::Refused(verb, object, error) => {
                self.journal.refusal(objects.subject_in(context, object), verb, &error)
            }
            _ => {}
        }
    }
}
