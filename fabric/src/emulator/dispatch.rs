//! Takes each request to its handler, and sends the reply.

use std::os::fd::{AsFd, OwnedFd};

use super::{Effect, Emulator, File, Peer, Ticket};
use crate::control::{Call, Doorbell, EventCounts, FileId, FileKind, Handle, Kind, Reply, Request};
use crate::engine::News;
use crate::shm::ContextId;
use crate::topology::{Cdev, NodeId};
use crate::{BUILD_ID, VerbError, require, verb_error};

/// The descriptors that came with a request, and those that go with its reply.
pub struct Descriptors {
    pub incoming: std::vec::IntoIter<OwnedFd>,
    pub outgoing: Vec<OwnedFd>,
}

impl Descriptors {
    pub fn take(&mut self) -> Result<OwnedFd, VerbError> {
        self.incoming.next().ok_or_else(|| verb_error!(EPROTO, "the request lacks its descriptor"))
    }

    pub fn share(&mut self, file: impl AsFd) -> Result<(), VerbError> {
        let copy = file.as_fd().try_clone_to_owned();
        self.outgoing.push(copy.map_err(|error| VerbError::system("the supervisor can't copy a descriptor", error))?);
        Ok(())
    }
}

impl Emulator {
    /// A process has connected.
    pub fn connect(&mut self, file: FileId, peer: Peer) {
        self.files.insert(file, File { peer, opened: None, context: None, revoked: None });
    }

    /// The last copy of a connection was closed.
    pub fn disconnect(&mut self, id: FileId) {
        if let Some(context) = self.files.get(&id).and_then(|file| file.context) {
            self.note_leaks(context);
        }
        self.revoke(id, "the file is closed");
        self.files.remove(&id);
    }

    /// Frees what was made through a file, and fails its later requests.
    pub(super) fn revoke(&mut self, id: FileId, why: &'static str) {
        let Some(file) = self.files.get_mut(&id).filter(|file| file.revoked.is_none()) else { return };
        file.revoked = Some(why);
        match (file.context.take(), file.opened) {
            (Some(context), _) => self.end_context(context),
            (None, Some((FileKind::RdmaCm, _))) => self.with_cm(|cm, host| cm.close(id, host)),
            _ => {}
        }
    }

    /// Serves one request. Unless it is a doorbell, an [`Effect::Reply`] with its ticket follows, now or later.
    pub fn serve(&mut self, file: FileId, ticket: Ticket, request: Request, descriptors: Vec<OwnedFd>) {
        if let Request::Doorbell(doorbell) = request {
            if let Ok(context) = self.context_of(file) {
                self.doorbell(context, doorbell);
            }
            return self.run_queues();
        }
        let mut descriptors = Descriptors { incoming: descriptors.into_iter(), outgoing: Vec::new() };
        let keeps_descriptors =
            matches!(request, Request::Hello { .. } | Request::Verb(Call::OpenDevice(_) | Call::CreateCompChannel));
        self.catch_up();
        let earlier_waits = self.waits.len();
        let room = if keeps_descriptors { self.environment.check_descriptors() } else { Ok(()) };
        let reply = room.and_then(|()| self.answer(file, request, &mut descriptors));
        let reply = reply.map_err(|error| VerbError { from_kernel: true, ..error });
        self.after_waits_from(earlier_waits, move |kernel| {
            // What the request set off, such as a flush, is visible when it returns.
            kernel.run_queues();
            kernel.effects.push_back(Effect::Reply {
                ticket,
                reply: Box::new(reply),
                descriptors: descriptors.outgoing,
            });
        });
    }

    fn answer(&mut self, file: FileId, request: Request, descriptors: &mut Descriptors) -> Result<Reply, VerbError> {
        if let Request::Hello { build, kind, node } = &request {
            let result = self.hello(file, build, *kind, node).map(|()| Reply::Done);
            return result.inspect_err(|error| self.record_refused_open(file, *kind, node, error));
        }
        let (kind, node) =
            self.files[&file].opened.ok_or_else(|| verb_error!(EPROTO, "a connection starts with Hello"))?;
        let node = || node.ok_or_else(|| verb_error!(EINVAL, "the connection belongs to no node"));
        let rendering = |error| VerbError::system("writing a node's sysfs tree", error);
        match request {
            Request::Identify => return Ok(Reply::File(file)),
            Request::Node => return Ok(Reply::Node(Box::new(self.topology().node(node()?).clone()))),
            Request::Topology => return Ok(Reply::Topology(self.topology().clone())),
            Request::Status => return Ok(Reply::Status(self.status())),
            Request::PrepareNode(name) => {
                let id = self.node_named(&name)?;
                self.environment.prepare_node(id, self.network.topology.node(id)).map_err(rendering)?;
            }
            Request::RefreshCounters => self.refresh_counters(node()?).map_err(rendering)?,
            Request::Fault(words) => self.fault(&words)?,
            Request::Cm(command) if kind == FileKind::RdmaCm => {
                self.check_live(file)?;
                return self.cm_command(file, node()?, command).map(Reply::Cm);
            }
            Request::Verb(call) => return self.verb(file, call, descriptors),
            Request::Resolve(qp, destination) => {
                let context = self.context_of(file)?;
                self.objects.check(context, Kind::Qp, qp)?;
                let route = self.route_for_owner(qp, destination).inspect(|route| self.admit(context, route.peer));
                return Ok(Reply::Route(route.map(Box::new)));
            }
            Request::Attach(peer) => self.attach(self.context_of(file)?, peer, descriptors)?,
            Request::Adopt(memory) => self.adopt(self.context_of(file)?, memory, descriptors.take()?)?,
            Request::Close(memory) => self.close_device(file, memory)?,
            Request::Posted(qp) => self.doorbell(self.context_of(file)?, Doorbell::Send(qp)),
            Request::Polled(queues) => self.audit_polled(self.context_of(file)?, &queues),
            Request::Hello { .. } | Request::Cm(_) | Request::Doorbell(_) => {
                return Err(verb_error!(EINVAL, "the request does not belong on this kind of file"));
            }
        }
        Ok(Reply::Done)
    }

    fn node_named(&self, name: &str) -> Result<NodeId, VerbError> {
        self.topology().node_named(name).map_err(|error| VerbError::new(libc::ENODEV, error.to_string()))
    }

    fn hello(&mut self, file: FileId, build: &str, kind: FileKind, node: &str) -> Result<(), VerbError> {
        require!(build == BUILD_ID, EPROTO, "this is build {build} of fakeverbs, and the fabric runs build {BUILD_ID}");
        require!(self.files[&file].opened.is_none(), EPROTO, "the connection has said Hello already");
        let node = if node.is_empty() && kind == FileKind::Admin { None } else { Some(self.node_named(node)?) };
        if let Some(node) = node.filter(|_| kind != FileKind::Admin) {
            require!(!self.network.has_crashed(node), EHOSTDOWN, "the node has crashed; see `fakeverbs fault boot`");
            if let FileKind::Uverbs(index) = kind {
                self.check_device_file(node, index)?;
            } else {
                self.with_cm(|cm, _| cm.open(file, node));
            }
        }
        self.files.get_mut(&file).expect("the file is connected").opened = Some((kind, node));
        Ok(())
    }

    fn check_device_file(&self, node: NodeId, index: usize) -> Result<(), VerbError> {
        match self.topology().node(node).devices.get(index).filter(|device| device.present).map(|device| device.cdev) {
            Some(Cdev::Present) => Ok(()),
            Some(Cdev::Denied) => Err(verb_error!(EACCES, "/dev/infiniband/uverbs{index} is not open to this user")),
            _ => Err(verb_error!(ENOENT, "there is no /dev/infiniband/uverbs{index}")),
        }
    }

    fn check_live(&self, file: FileId) -> Result<(), VerbError> {
        self.files[&file].revoked.map_or(Ok(()), |why| Err(VerbError::new(libc::EIO, why)))
    }

    pub(super) fn context_of(&self, file: FileId) -> Result<ContextId, VerbError> {
        self.check_live(file)?;
        self.files[&file].context.ok_or_else(|| verb_error!(EINVAL, "the file is no open device"))
    }

    fn verb(&mut self, file: FileId, call: Call, descriptors: &mut Descriptors) -> Result<Reply, VerbError> {
        let device = self.device_of(file).ok_or_else(|| verb_error!(EINVAL, "verbs need a uverbs file"))?;
        let (verb, _) = call.subject();
        let note = self.note_call(file, device, &call);
        let result =
            self.check_live(file).and_then(|()| self.rules.fail_verb(device, verb)).and_then(|()| match call {
                Call::OpenDevice(memory) => self.open_device(file, device, memory, descriptors).map(Reply::Opened),
                call => self.context_verb(self.context_of(file)?, call, descriptors),
            });
        self.record_call(note, &result);
        result
    }

    fn context_verb(
        &mut self,
        context: ContextId,
        call: Call,
        descriptors: &mut Descriptors,
    ) -> Result<Reply, VerbError> {
        let done = |()| Reply::Done;
        match call {
            Call::OpenDevice(_) => Err(verb_error!(EINVAL, "the device is open already")),
            Call::QueryDevice => Ok(Reply::Device(Box::new(self.device(context).clone()))),
            Call::QueryPort(number) => {
                self.port_of(self.contexts[&context].device, number)?;
                Ok(Reply::Device(Box::new(self.device(context).clone())))
            }
            Call::AllocPd => self.create_object(context, Kind::Pd, &[], 0).map(Reply::Handle),
            Call::AllocTd => self.create_object(context, Kind::Td, &[], 0).map(Reply::Handle),
            Call::AllocParentDomain { pd, td } => self.alloc_parent_domain(context, pd, td).map(Reply::Handle),
            Call::AllocDm { length } => self.alloc_dm(context, length).map(Reply::Handle),
            Call::AllocMw { pd, kind } => self.alloc_mw(context, pd, kind).map(Reply::Keyed),
            Call::RegMr { pd, range, access, dm } => self.reg_mr(context, pd, range, access, dm).map(Reply::Keyed),
            Call::ReregMr { mr, pd, range, access } => self.rereg_mr(context, mr, pd, range, access).map(done),
            Call::CreateAh { pd, av } => self.create_ah(context, pd, av).map(Reply::Addressed),
            Call::CreateCompChannel => self.create_channel(context, descriptors).map(done),
            Call::CreateCq(new) => self.create_cq(context, new).map(Reply::Cq),
            Call::ResizeCq { cq, entries } => self.resize_cq(context, cq, entries).map(Reply::Cq),
            Call::CreateSrq(new) => self.create_srq(context, new).map(Reply::Queues),
            Call::ModifySrq { srq, limit, max_wr } => self.modify_srq(context, srq, limit, max_wr).map(done),
            Call::QuerySrq(srq) => self.srq_of(context, srq).map(|srq| Reply::SrqLimit(srq.queue.limit())),
            Call::OpenXrcd { file, create, exclusive } => {
                self.open_xrcd(context, file, create, exclusive).map(Reply::Handle)
            }
            Call::CreateQp(new) => self.create_qp(context, new).map(Reply::Queues),
            Call::OpenQp { xrcd, qpn, cookie } => self.open_qp(context, xrcd, qpn, cookie).map(Reply::Queues),
            Call::ModifyQp { qp, attrs, mask } => self.modify_qp(self.qp_key(context, qp)?, &attrs, mask).map(done),
            Call::QueryQp(qp) => Ok(Reply::QpAttrs(self.query_qp(self.qp_key(context, qp)?))),
            Call::AttachMcast { qp, gid, lid } => self.attach_mcast(self.qp_key(context, qp)?, gid, lid).map(done),
            Call::DetachMcast { qp, gid, lid } => self.detach_mcast(self.qp_key(context, qp)?, gid, lid).map(done),
            Call::Destroy(kind, handle) => self.destroy_for_owner(context, kind, handle).map(Reply::Destroyed),
            Call::Announce(..) => Ok(Reply::Done),
        }
    }

    fn destroy_for_owner(&mut self, context: ContextId, kind: Kind, handle: Handle) -> Result<EventCounts, VerbError> {
        self.objects.check(context, kind, handle)?;
        self.objects.check_unused(handle)?;
        match kind {
            Kind::Qp => self.groups.check_detached(handle)?,
            Kind::Mr | Kind::Ah => self.audit_release(context, handle),
            _ => {}
        }
        Ok(self.destroy(handle))
    }

    pub(super) fn doorbell(&mut self, context: ContextId, doorbell: Doorbell) {
        let owner = |handle| self.objects.owner(handle);
        let is_peer = |handle| {
            owner(handle).is_some_and(|owner| owner == context || self.contexts[&owner].visitors.contains(&context))
        };
        match doorbell {
            Doorbell::Send(qp) if owner(qp) == Some(context) => self.wake(qp),
            Doorbell::Receive(queue) if owner(queue) == Some(context) => self.receive_posted(queue),
            Doorbell::News(News::Pushed(cq, news)) if is_peer(cq) => self.cq_pushed(cq, news),
            Doorbell::News(News::SrqLimit(srq)) if is_peer(srq) => self.srq_limit_reached(srq),
            Doorbell::Release(offset) => self.context_mut(context).release(offset),
            Doorbell::Refused(verb, object, error) => self.record_refusal(context, verb, object, &error),
            _ => {}
        }
    }

    /// Acts on what the kernel's own engine has to tell.
    pub(super) fn hear_engine(&mut self) {
        while let Some(news) = self.engine.news.pop() {
            match news {
                News::Pushed(cq, news) => self.cq_pushed(cq, news),
                News::SrqLimit(srq) => self.srq_limit_reached(srq),
            }
        }
    }
}
