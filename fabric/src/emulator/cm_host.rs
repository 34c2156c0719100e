//! The kernel as the connection manager sees it.

use std::time::Instant;

use super::Emulator;
use crate::address::Qpn;
use crate::cm::{Command, ConnectionManager, Host, IwarpEnd, Response};
use crate::control::{FileId, Handle};
use crate::fault::Injected;
use crate::topology::{NodeId, PortId, Topology};
use crate::verbs::QpState;
use crate::{VerbError, require, verb_error};

impl Emulator {
    pub(super) fn with_cm<T>(&mut self, action: impl FnOnce(&mut ConnectionManager, &mut dyn Host) -> T) -> T {
        let mut cm = self.cm.take().expect("the connection manager never calls itself");
        let result = action(&mut cm, self);
        self.cm = Some(cm);
        result
    }

    pub(super) fn cm_command(&mut self, file: FileId, node: NodeId, command: Command) -> Result<Response, VerbError> {
        let (name, id) = (command.name(), command.id());
        let result = self.with_cm(|cm, host| cm.command(file, command, host));
        if !matches!(result, Ok(Response::Undrained)) {
            self.record_cm_command(file, node, name, id, result.as_ref().err());
        }
        result
    }

    /// Tells the connection manager of the iWARP connections that broke while it could not be called.
    pub(super) fn report_closed_iwarp(&mut self) {
        while let Some((port, qpn)) = self.closed_iwarp.pop() {
            self.with_cm(|cm, host| cm.iwarp_closed(port, qpn, host));
        }
    }

    fn idle_iwarp_qp(&self, port: PortId, qpn: Qpn) -> Result<Handle, VerbError> {
        let found = self.qp_numbered(port.device, qpn);
        let (key, qp) =
            found.ok_or_else(|| verb_error!(EINVAL, "{} has no qp {qpn}", self.topology().device_name(port.device)))?;
        require!(qp.iwarp_peer.is_none(), EINVAL, "qp {qpn} is connected already");
        require!(qp.state != QpState::Error, EINVAL, "qp {qpn} is in ERR");
        Ok(key)
    }
}

impl Host for Emulator {
    fn topology(&self) -> &Topology {
        &self.network.topology
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn reachable(&self, from: PortId, to: PortId) -> Result<(), String> {
        self.network.reachable(from, to)
    }

    fn wake(&mut self, file: FileId) {
        self.effects.push_back(super::Effect::Wake(file));
    }

    fn check_iwarp_qp(&self, port: PortId, qpn: Qpn) -> Result<(), VerbError> {
        self.idle_iwarp_qp(port, qpn).map(drop)
    }

    fn connect_iwarp(&mut self, a: IwarpEnd, b: IwarpEnd) -> Result<(), VerbError> {
        let (first, second) = (self.idle_iwarp_qp(a.port, a.qpn)?, self.idle_iwarp_qp(b.port, b.qpn)?);
        self.connect_iwarp_qp(first, a, b);
        self.connect_iwarp_qp(second, b, a);
        Ok(())
    }

    fn close_iwarp(&mut self, port: PortId, qpn: Qpn) {
        if let Some((key, _)) = self.qp_numbered(port.device, qpn) {
            self.fail_qp(key, None, "its connection was closed");
        }
    }

    fn injected(&mut self, node: NodeId) -> Option<Injected> {
        self.rules.connection_fault(node)
    }

    fn record(&mut self, node: NodeId, id: u32, event: &str, status: i32, cause: Option<&str>) {
        self.record_cm_event(node, id, event, status, cause);
    }
}
