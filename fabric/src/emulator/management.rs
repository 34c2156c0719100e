//! Carries management datagrams between programs' files and the subnets.

use super::agents::{ANNOUNCEMENT, Overdue};
use super::faults::Changer;
use super::journal::Subject;
use super::{Effect, Emulator};
use crate::control::{FileId, FileKind};
use crate::mad::Datagram;
use crate::mad::file::{Command, Response};
use crate::subnet::{Parted, Subnets};
use crate::topology::{Cdev, NodeId, PortId, Topology};
use crate::{VerbError, require, verb_error};

impl Emulator {
    /// The port behind a `umadN` or an `issmN`.
    pub(super) fn management_port(&self, node: NodeId, kind: FileKind) -> Option<PortId> {
        let (FileKind::Umad(number) | FileKind::Issm(number)) = kind else { return None };
        self.network.topology().node(node).management_ports(node).nth(number)
    }

    pub(super) fn open_management(&mut self, file: FileId, node: NodeId, kind: FileKind) -> Result<(), VerbError> {
        let missing = || verb_error!(ENOENT, "no port has that device file");
        let port = self.management_port(node, kind).ok_or_else(missing)?;
        let device = self.network.topology().device(port.device);
        let is_there = device.present && device.cdev != Cdev::Missing;
        if !is_there || matches!(kind, FileKind::Issm(_)) && !self.network.is_managed(port) {
            return Err(missing());
        }
        require!(device.cdev != Cdev::Denied, EACCES, "the files of {} are not open to this user", device.name);
        if let FileKind::Umad(_) = kind {
            self.agents.open(file, port);
            return Ok(());
        }
        require!(!self.agents.managers.contains_key(&port), EAGAIN, "another subnet manager runs on the port");
        self.agents.managers.insert(port, file);
        self.manage(|subnets, topology, _| subnets.host_manager(topology, port, true));
        self.pass_datagrams();
        Ok(())
    }

    pub(super) fn close_management(&mut self, file: FileId, node: NodeId, kind: FileKind) {
        if let FileKind::Umad(_) = kind {
            // Whoever waits on it must wake, and fail to fetch.
            self.agents.outbox.push((file, ANNOUNCEMENT.into()));
            self.agents.close(file);
        } else if let Some(port) = self.management_port(node, kind) {
            self.agents.managers.remove(&port);
            self.manage(|subnets, topology, _| subnets.host_manager(topology, port, false));
        }
        self.pass_datagrams();
    }

    pub(super) fn management_command(&mut self, id: FileId, command: Command) -> Result<Response, VerbError> {
        let file = self.files.get(id)?;
        file.check_live()?;
        let (opened, pid) = (file.opened, file.peer.pid);
        let port = || opened.and_then(|(kind, node)| self.management_port(node?, kind));
        let (name, result) = match command {
            Command::Fetch(room) => return self.agents.fetch(id, room),
            Command::EnablePkey => return self.agents.enable_pkeys(id).map(|()| Response::Done),
            Command::Unregister(agent) => {
                ("umad_unregister", self.agents.unregister(id, agent).map(|()| Response::Done))
            }
            Command::Register(registration) => {
                let has_qp0 = port().is_some_and(|port| self.network.is_managed(port));
                ("umad_register", self.agents.register(id, registration, has_qp0).map(Response::Agent))
            }
            Command::Write(bytes) => {
                let sent = self.agents.write(self.now, id, &bytes).map(|(port, it)| self.send_datagram(id, port, it));
                ("umad_send", sent.map(|()| Response::Done))
            }
        };
        result.inspect_err(|error| {
            let subject = opened.and_then(|(_, node)| node).map(Subject::node).unwrap_or_default().of_process(pid);
            self.journal.failure(
                subject,
                name,
                &format!("{:?}", nix::errno::Errno::from_raw(error.errno)),
                &error.cause,
            );
        })
    }

    pub(super) fn retry_datagrams(&mut self) {
        while let Some(overdue) = self.agents.take_overdue(self.now) {
            match overdue {
                Overdue::Again(file, port, datagram) => self.send_datagram(file, port, datagram),
                Overdue::Failed => self.pass_datagrams(),
            }
        }
    }

    fn send_datagram(&mut self, file: FileId, port: PortId, datagram: Datagram) {
        let name = self.journal.explains().then(|| format!("MAD of {}", datagram.mad));
        let sent = match self.network.is_managed(port) {
            true => self.manage(|subnets, topology, parted| subnets.send(topology, port, datagram, parted)),
            false => Err("only InfiniBand ports carry management datagrams here".into()),
        };
        if let (Some(name), Err(cause), Ok(file)) = (name, sent, self.files.get(file)) {
            self.journal.failure(Subject::device(port.device).of_process(file.peer.pid), &name, "dropped", &cause);
        }
        self.pass_datagrams();
    }

    /// Hands what has reached the hosts to their programs.
    pub(super) fn pass_datagrams(&mut self) {
        while let Some((port, datagram)) = self.network.take_arrival() {
            if let Some(untaken) = self.agents.receive(port, datagram) {
                let _unanswered = self.network.manage(|subnets, topology, _| subnets.refuse(topology, port, untaken));
            }
        }
        self.effects.extend(self.agents.outbox.drain(..).map(|(file, message)| Effect::Message(file, message)));
    }

    /// Works on the subnets. Most datagrams change nothing that a host sees, and those cost no route its validity.
    fn manage<T>(&mut self, change: impl FnOnce(&mut Subnets, &mut Topology, Parted<'_>) -> T) -> T {
        let mut changer = Changer::new(&mut self.network, &|_, _| false);
        let result = changer.manage(change);
        let Changer { consequences, has_cut_off, has_rerouted, .. } = changer;
        if has_cut_off || !consequences.is_empty() {
            // Trees that can't be written now are repaired later.
            let _ = self.spread(consequences);
        } else if has_rerouted {
            self.try_lost_ways();
        }
        result
    }
}
