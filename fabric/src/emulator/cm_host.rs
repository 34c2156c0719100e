//! The other parts, as the connection manager sees them.

use std::collections::VecDeque;
use std::time::Instant;

use super::Emulator;
use super::dispatch::Answer;
use super::environment::Effect;
use super::faults::Rules;
use super::journal::{Journal, Name, Subject};
use super::objects::Objects;
use crate::address::{Pkey, Qpn};
use crate::cm::{Command, ConnectionManager, Host, IwarpEnd, Response, Transmission};
use crate::control::Reply;
use crate::fault::{CmCall, Injected, Step};
use crate::ids::{FileId, QpId};
use crate::network::Network;
use crate::tap::{Content, Envelope, Frame, Tap};
use crate::topology::{NodeId, PortId};
use crate::verbs::QpState;
use crate::{VerbError, require, verb_error};

struct Surroundings<'a> {
    now: Instant,
    network: &'a Network,
    objects: &'a mut Objects,
    rules: &'a mut Rules,
    journal: &'a Journal,
    effects: &'a mut VecDeque<Effect>,
    tap: &'a Tap,
}

impl Emulator {
    pub(super) fn with_cm<T>(&mut self, action: impl FnOnce(&mut ConnectionManager, &mut dyn Host) -> T) -> T {
        let Self { now, cm, network, objects, faults, journal, effects, queues, .. } = self;
        let tap = &queues.tap;
        action(cm, &mut Surroundings { now: *now, network, objects, rules: &mut faults.rules, journal, effects, tap })
    }

    pub(super) fn cm_command(&mut self, id: FileId, node: NodeId, command: Command) -> Result<Answer, VerbError> {
        let file = self.files.get(id)?;
        file.check_live()?;
        let (name, subject) =
            (command.name(), Subject::node(node).of_process(file.peer.pid).about(command.id().map(Name::CmId)));
        let call = CmCall::ALL.iter().copied().find(|call| call.name() == name);
        let result = call.map_or(Ok(()), |call| self.faults.rules.fail_cm_call(node, call)).and_then(|()| {
            self.note_cm_call(id, &command);
            self.with_cm(|cm, host| cm.command(id, command, host))
        });
        if !matches!(result, Ok(Response::Undrained)) {
            self.journal.cm_command(subject, name, result.as_ref().err());
        }
        result.map(|response| Answer::Done(Reply::Cm(response)))
    }
}

impl Surroundings<'_> {
    fn idle_iwarp_qp(&self, port: PortId, qpn: Qpn) -> Result<QpId, VerbError> {
        let missing = || verb_error!(EINVAL, "{} has no qp {qpn}", self.topology().device_name(port.device));
        let (qp_id, qp) = self.objects.qp_numbered(port.device, qpn).ok_or_else(missing)?;
        require!(qp.iwarp_peer.is_none(), EINVAL, "qp {qpn} is connected already");
        require!(qp.state != QpState::Error, EINVAL, "qp {qpn} is in ERR");
        Ok(qp_id)
    }
}

impl Host for Surroundings<'_> {
    fn network(&self) -> &Network {
        self.network
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn wake(&mut self, file: FileId) {
        self.effects.push_back(Effect::Wake(file));
    }

    fn check_iwarp_qp(&self, port: PortId, qpn: Qpn) -> Result<(), VerbError> {
        self.idle_iwarp_qp(port, qpn).map(drop)
    }

    fn connect_iwarp(&mut self, a: IwarpEnd, b: IwarpEnd) -> Result<(), VerbError> {
        let (first, second) = (self.idle_iwarp_qp(a.port, a.qpn)?, self.idle_iwarp_qp(b.port, b.qpn)?);
        self.objects.connect_iwarp_qp(self.network, first, a, b);
        self.objects.connect_iwarp_qp(self.network, second, b, a);
        Ok(())
    }

    fn close_iwarp(&mut self, port: PortId, qpn: Qpn) {
        if let Some((qp_id, _)) = self.objects.qp_numbered(port.device, qpn) {
            self.objects.fail_qp(qp_id, None, "its connection was closed");
        }
    }

    fn injected(&mut self, node: NodeId, step: Step) -> Option<Injected> {
        self.rules.connection_fault(node, step)
    }

    fn taps(&self) -> bool {
        self.tap.is_on()
    }

    fn tap(&mut self, message: Transmission) {
        let pkey = message.path.map_or(Pkey(0xffff), |path| path.pkey);
        let outward = Envelope::new(self.network, message.ports, &message.av, pkey, [Qpn::MANAGEMENT; 2]);
        let envelope = if message.is_incoming { outward.reversed() } else { outward };
        self.tap.record(|| Frame { envelope, content: Content::Cm(Box::new(message)) });
    }

    fn record(&mut self, node: NodeId, id: u32, event: &str, status: i32, cause: Option<&str>) {
        self.journal.cm_event(Subject::node(node).about(Some(Name::CmId(id))), event, status, cause);
    }
}
