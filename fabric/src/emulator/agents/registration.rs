//! Which agents may be registered, and which requests each takes.

use super::{AGENTS_PER_FILE, Agent, Agents, File};
use crate::ids::FileId;
use crate::mad::file::{Form, Registration};
use crate::mad::layout::{common, rmpp};
use crate::mad::{Class, Mad};
use crate::topology::PortId;
use crate::{VerbError, require, verb_error};

impl Agent {
    fn serves(&self, class: Class, version: u8, oui: u32, methods: u128) -> bool {
        let own = &self.registration;
        let is_class = class.0 != 0 && (own.class, own.class_version) == (class.0, version);
        is_class && own.methods & methods != 0 && (!class.has_oui() || own.oui == oui)
    }

    pub(super) fn takes(&self, request: &Mad) -> bool {
        let (version, oui) = (request.get(common::CLASS_VERSION) as u8, request.get(rmpp::OUI) as u32);
        self.serves(request.class(), version, oui, 1 << request.method().0)
    }
}

impl File {
    pub(super) fn agent(&self, number: u32) -> Result<Agent, VerbError> {
        let found = self.agents.get(number as usize).copied().flatten();
        found.ok_or_else(|| verb_error!(EINVAL, "agent {number} is not registered on this file"))
    }
}

impl Agents {
    pub(super) fn agents_on(&self, port: PortId) -> impl Iterator<Item = (FileId, u32, Agent)> {
        self.by_port.get(&port).into_iter().flatten().flat_map(|id| {
            (0..).zip(&self.files[id].agents).filter_map(|(number, agent)| Some((*id, number, (*agent)?)))
        })
    }

    pub fn enable_pkeys(&mut self, id: FileId) -> Result<(), VerbError> {
        let file = self.file(id)?;
        require!(!file.is_used, EINVAL, "the file has had an agent, so its headers can't change");
        file.form = Form::WithPkey;
        Ok(())
    }

    /// Gives the agent's id. Only an InfiniBand port has QP 0.
    pub fn register(&mut self, id: FileId, registration: Registration, has_qp0: bool) -> Result<u32, VerbError> {
        let Registration { qpn, class, class_version, methods, oui, rmpp_version, wants_pkeys } = registration;
        let (class, port) = (Class(class), self.file(id)?.port);
        require!(qpn <= 1, EINVAL, "an agent uses QP 0 or 1, not {qpn}");
        require!(qpn == 1 || has_qp0, EPROTONOSUPPORT, "the port is no InfiniBand port, so it has no QP 0");
        require!(rmpp_version <= 1, EINVAL, "there is no RMPP version {rmpp_version}");
        if class.0 != 0 {
            require!(class.0 < 0x50 || class == Class::DIRECTED, EINVAL, "{:#04x} is no management class", class.0);
            require!(class.is_smp() == (qpn == 0), EINVAL, "class {:#04x} does not use QP {qpn}", class.0);
            require!(
                rmpp_version == 0 || class.segment_header().is_some(),
                EINVAL,
                "class {:#04x} has no RMPP",
                class.0
            );
            require!(!class.has_oui() || oui != 0, EINVAL, "class {:#04x} needs an OUI", class.0);
        }
        let is_taken = self.agents_on(port).any(|(.., other)| other.serves(class, class_version, oui, methods));
        require!(!is_taken, EINVAL, "another agent on the port takes those methods of class {:#04x}", class.0);
        self.last_number = self.last_number.wrapping_add(1).max(1);
        let (number, file) = (self.last_number, self.file(id)?);
        let free = file.agents.iter().position(Option::is_none);
        let free = free.ok_or_else(|| verb_error!(ENOMEM, "a file has at most {AGENTS_PER_FILE} agents"))?;
        file.agents[free] = Some(Agent { registration, number });
        if !std::mem::replace(&mut file.is_used, true) && wants_pkeys {
            file.form = Form::WithPkey;
        }
        Ok(free as u32)
    }

    pub fn unregister(&mut self, id: FileId, number: u32) -> Result<(), VerbError> {
        let file = self.file(id)?;
        file.agent(number)?;
        file.agents[number as usize] = None;
        self.cancel(|pending| (pending.file, pending.header.agent) == (id, number));
        Ok(())
    }
}
