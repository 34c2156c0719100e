//! Takes each verb to the objects, and records it.

use super::Emulator;
use super::dispatch::Answer;
use super::environment::Descriptors;
use super::journal::Subject;
use super::objects::Opening;
use crate::control::{Call, Opened, Reply};
use crate::ids::{ContextId, FileId, Handle, PdId, TdId};
use crate::shm::MemorySpec;
use crate::topology::DeviceId;
use crate::verbs::AttrMask;
use crate::{VerbError, require, verb_error};

/// The object that a verb has made.
fn made(reply: &Reply) -> Option<Handle> {
    match reply {
        Reply::Handle(handle) => Some(*handle),
        Reply::Keyed(made) => Some(made.handle),
        Reply::Addressed(made) => Some(made.handle),
        Reply::Cq(made) => Some(made.handle.into()),
        Reply::Queues(made) => Some(made.handle),
        _ => None,
    }
}

fn handle(id: impl Into<Handle>) -> Reply {
    Reply::Handle(id.into())
}

impl Emulator {
    pub(super) fn verb(&mut self, id: FileId, call: &Call, descriptors: &mut Descriptors) -> Result<Answer, VerbError> {
        let (file, (verb, object)) = (self.files.get(id)?, call.subject());
        let device = file.device().ok_or_else(|| verb_error!(EINVAL, "verbs need a uverbs file"))?;
        // The object is named while it still exists.
        let name = object.and_then(|object| self.objects.name_of(object));
        let subject = Subject::device(device).of_process(file.peer.pid).about(name);
        let allowed = file.check_live().and_then(|()| self.faults.rules.fail_verb(device, verb));
        let result = allowed.and_then(|()| match *call {
            Call::OpenDevice(memory) => self.open_device(id, device, memory, descriptors),
            _ => self.context_verb(self.files.context_of(id)?, call, descriptors),
        });
        let name = result.as_ref().ok().and_then(|answer| self.objects.name_of(made(answer.reply())?));
        self.journal.call(subject.about(name), call, result.as_ref().err());
        result
    }

    fn open_device(
        &mut self,
        id: FileId,
        device: DeviceId,
        memory: MemorySpec,
        descriptors: &mut Descriptors,
    ) -> Result<Answer, VerbError> {
        let file = self.files.get_mut(id)?;
        require!(file.context.is_none(), EINVAL, "the device is open already");
        let memory = (descriptors.take()?, memory);
        let (events, reader) = self.environment.open_pipe()?;
        let id = self.objects.open_device(&self.network, Opening { device, pid: file.peer.pid, memory, events })?;
        let context = self.objects.context(id);
        let opened = Opened {
            context: id,
            board: self.network.board_spec(),
            iwarp: context.iwarp,
            reads: context.read_rules(),
            atomics: context.limits.atomics,
            reports: self.journal.explains(),
            lacks: context.limits.lacks,
            dialect: context.limits.dialect,
            pci_vendor: self.network.topology().device(device).pci.vendor,
            efa_rdma: context.limits.efa_rdma,
            chaos: self.settings.chaos.then_some(self.settings.seed),
            strict: self.settings.strict,
            node_meters: self.network.meters_of(device.node),
        };
        let shared = descriptors.share(context.side.arena.file()).and_then(|()| descriptors.share(&self.board_file));
        shared.inspect_err(|_| _ = self.objects.end_context(id))?;
        descriptors.outgoing.push(reader);
        file.context = Some(id);
        Ok(Answer::Done(Reply::Opened(opened)))
    }

    fn context_verb(&mut self, id: ContextId, call: &Call, descriptors: &mut Descriptors) -> Result<Answer, VerbError> {
        let (objects, network) = (&mut self.objects, &self.network);
        let device = objects.context(id).device;
        if network.topology().node(device.node).follows_ulimit && !matches!(call, Call::Announce(..)) {
            objects.set_memlock(id, self.environment.memlock_of(objects.context(id).pid));
        }
        let describe = || Reply::Device(Box::new(network.topology().device(device).clone()));
        let (done, after) = (|()| Reply::Done, |wait| Answer::After(wait, Reply::Done));
        let reply = match *call {
            Call::OpenDevice(_) => Err(verb_error!(EINVAL, "the device is open already")),
            Call::QueryDevice => Ok(describe()),
            Call::QueryPort(number) => network.port_of(device, number).map(|_| describe()),
            Call::SourceGid(number) => {
                let entry = network.port_at(number.into()).and_then(|port| network.topology().port(port).gid(0));
                entry.map(|entry| Reply::Gid(entry.gid)).ok_or_else(|| verb_error!(ENOENT, "port {number} has no GID"))
            }
            Call::AllocPd => objects.create::<PdId>(id, &[], 0).map(handle),
            Call::AllocTd => objects.create::<TdId>(id, &[], 0).map(handle),
            Call::AllocParentDomain { pd, td } => objects.alloc_parent_domain(id, pd, td).map(handle),
            Call::AllocDm { length } => objects.alloc_dm(id, length).map(handle),
            Call::AllocMw { pd, kind } => objects.alloc_mw(id, pd, kind).map(Reply::Keyed),
            Call::RegMr { pd, range, access, dm } => objects.reg_mr(id, pd, range, access, dm).map(Reply::Keyed),
            Call::ReregMr { mr, pd, range, access } => return objects.rereg_mr(id, mr, pd, range, access).map(after),
            Call::CreateAh { pd, av } => objects.create_ah(network, id, pd, av).map(Reply::Addressed),
            Call::CreateCompChannel => self.environment.open_pipe().map(|(pipe, reader)| {
                objects.create_channel(id, pipe);
                descriptors.outgoing.push(reader);
                Reply::Done
            }),
            Call::CreateCq(new) => objects.create_cq(id, new).map(Reply::Cq),
            Call::ResizeCq { cq, entries } => {
                return objects.resize_cq(id, cq, entries).map(|(spec, wait)| Answer::After(wait, Reply::Cq(spec)));
            }
            Call::CreateSrq(new) => objects.create_srq(id, new).map(Reply::Queues),
            Call::ModifySrq { srq, limit, max_wr } => objects.modify_srq(id, srq, limit, max_wr).map(done),
            Call::QuerySrq(srq) => objects.srq_of(id, srq).map(|srq| Reply::SrqLimit(srq.queue.limit())),
            Call::OpenXrcd { file, create, exclusive } => objects.open_xrcd(id, file, create, exclusive).map(handle),
            Call::CreateQp(new) => objects.create_qp(id, new).map(Reply::Queues),
            Call::OpenQp { xrcd, qpn, cookie } => objects.open_qp(id, xrcd, qpn, cookie).map(Reply::Queues),
            Call::ModifyQp { qp, ref attrs, mask, privileged } => {
                let is_reserved = mask.contains(AttrMask::QKEY) && attrs.qkey >> 31 != 0;
                require!(
                    privileged || !is_reserved,
                    EPERM,
                    "qkey {:#x} has its top bit set, which takes CAP_NET_RAW",
                    attrs.qkey
                );
                return objects.modify_qp(network, objects.qp_of(id, qp)?, attrs, mask).map(after);
            }
            Call::QueryQp(qp) => Ok(Reply::QpAttrs(objects.query_qp(objects.qp_of(id, qp)?))),
            Call::AttachMcast { qp, gid, lid } => {
                objects.attach_mcast(network, objects.qp_of(id, qp)?, gid, lid).map(done)
            }
            Call::DetachMcast { qp, gid, lid } => {
                objects.detach_mcast(network, objects.qp_of(id, qp)?, gid, lid).map(done)
            }
            Call::Destroy(kind, handle) => {
                objects.check_destroy(id, kind, handle)?;
                self.strict.audit_release(objects, id, handle);
                let (counts, wait) = objects.destroy(handle);
                return Ok(Answer::After(wait, Reply::Destroyed(counts)));
            }
            Call::Announce(..) => Ok(Reply::Done),
        };
        reply.map(Answer::Done)
    }
}
