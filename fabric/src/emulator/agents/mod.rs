//! The kernel's side of `umadN`: the agents that programs register, and the requests that wait for an answer.

mod registration;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::ids::FileId;
use crate::mad::file::{Form, Header, LONGEST_PACKET, Registration, Response};
use crate::mad::layout::{common, rmpp};
use crate::mad::{Class, Datagram, Mad, SIZE};
use crate::topology::PortId;
use crate::{VerbError, require, verb_error};

const AGENTS_PER_FILE: usize = 32;
/// What a request that got no answer comes back with.
const COMMON_HEADER: usize = 24;
/// Stands in a file for a message that is longer than a packet, and that the library must fetch.
pub const ANNOUNCEMENT: [u8; 1] = [0];

#[derive(Clone, Copy)]
struct Agent {
    registration: Registration,
    /// The upper half of its requests' transaction ids.
    number: u32,
}

struct File {
    port: PortId,
    form: Form,
    /// Its form is settled once it has had an agent.
    is_used: bool,
    agents: [Option<Agent>; AGENTS_PER_FILE],
    announced: VecDeque<Vec<u8>>,
}

/// The two halves of a transaction id, and its class.
type Transaction = (u32, u32, Class);

fn transaction_of(mad: &Mad) -> Transaction {
    (mad.get(common::TID_AGENT) as u32, mad.get(common::TID_REQUEST) as u32, mad.class())
}

struct Pending {
    file: FileId,
    header: Header,
    datagram: Datagram,
    retries: u32,
    due: Instant,
}

/// What became of a request whose time was up.
pub enum Overdue {
    Again(FileId, PortId, Datagram),
    Failed,
}

#[derive(Default)]
pub struct Agents {
    files: FxHashMap<FileId, File>,
    by_port: FxHashMap<PortId, Vec<FileId>>,
    /// The file that has each port's `issmN` open.
    pub managers: FxHashMap<PortId, FileId>,
    last_number: u32,
    pending: FxHashMap<Transaction, Pending>,
    deadlines: BTreeSet<(Instant, Transaction)>,
    /// What programs are to read.
    pub outbox: Vec<(FileId, Vec<u8>)>,
}

impl Agents {
    pub fn open(&mut self, id: FileId, port: PortId) {
        let (form, agents, announced) = Default::default();
        self.files.insert(id, File { port, form, is_used: false, agents, announced });
        self.by_port.entry(port).or_default().push(id);
    }

    pub fn close(&mut self, id: FileId) {
        let Some(file) = self.files.remove(&id) else { return };
        self.by_port.entry(file.port).or_default().retain(|other| *other != id);
        self.cancel(|pending| pending.file == id);
    }

    fn cancel(&mut self, unwanted: impl Fn(&Pending) -> bool) {
        for (transaction, pending) in self.pending.extract_if(|_, pending| unwanted(pending)) {
            self.deadlines.remove(&(pending.due, transaction));
        }
    }

    fn file(&mut self, id: FileId) -> Result<&mut File, VerbError> {
        self.files.get_mut(&id).ok_or_else(|| verb_error!(EINVAL, "the file is no umad device"))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(due, _)| *due)
    }

    /// Takes what a program wrote, and gives the datagram to send and the port that it leaves by.
    pub fn write(&mut self, now: Instant, id: FileId, written: &[u8]) -> Result<(PortId, Datagram), VerbError> {
        let file = self.file(id)?;
        let (port, (header, bytes)) = (file.port, file.form.split(written)?);
        let agent = file.agent(header.agent)?;
        let mut mad = Mad::packet(bytes);
        let is_transfer = agent.registration.rmpp_version != 0 && mad.get(rmpp::ACTIVE) != 0;
        if let Some(headers) = mad.class().segment_header().filter(|_| is_transfer) {
            mad = Mad::transfer(bytes.into(), headers);
        } else {
            require!(bytes.len() <= SIZE, EINVAL, "{} bytes are too many without RMPP", bytes.len());
        }
        if !mad.is_response() {
            mad.set(common::TID_AGENT, agent.number);
        }
        let (transaction, datagram) = (transaction_of(&mad), header.address(mad));
        if !datagram.mad.is_response() {
            require!(!self.pending.contains_key(&transaction), EINVAL, "transaction {:#x} is pending", transaction.1);
            if header.timeout_ms != 0 {
                self.wait(
                    now,
                    Pending { file: id, header, datagram: datagram.clone(), retries: header.retries, due: now },
                );
            }
        }
        Ok((port, datagram))
    }

    fn wait(&mut self, now: Instant, mut pending: Pending) {
        let transaction = transaction_of(&pending.datagram.mad);
        pending.due = now + Duration::from_millis(pending.header.timeout_ms.into());
        self.deadlines.insert((pending.due, transaction));
        self.pending.insert(transaction, pending);
    }

    /// The next request whose time is up.
    pub fn take_overdue(&mut self, now: Instant) -> Option<Overdue> {
        self.next_deadline().filter(|due| *due <= now)?;
        let mut pending = self.pending.remove(&self.deadlines.pop_first()?.1)?;
        let file = self.files.get(&pending.file)?;
        if pending.retries == 0 {
            let header = Header::with_status(pending.header, libc::ETIMEDOUT);
            self.outbox.push((pending.file, file.form.join(&header, &pending.datagram.mad.bytes()[..COMMON_HEADER])));
            return Some(Overdue::Failed);
        }
        let again = Overdue::Again(pending.file, file.port, pending.datagram.clone());
        pending.retries -= 1;
        self.wait(now, pending);
        Some(again)
    }

    /// Hands a datagram that has reached a port to its agent. A request that no agent takes comes back.
    pub fn receive(&mut self, port: PortId, mut datagram: Datagram) -> Option<Datagram> {
        let (id, number) = if datagram.mad.is_response() {
            self.claim_answer(port, &datagram.mad)?
        } else {
            let taker = self.agents_on(port).find(|(.., agent)| agent.takes(&datagram.mad));
            let Some((id, number, _)) = taker else { return Some(datagram) };
            (id, number)
        };
        let file = self.files.get_mut(&id)?;
        if file.agent(number).ok()?.registration.rmpp_version == 0 {
            datagram.mad = Mad::packet(datagram.mad.bytes());
        }
        let message = file.form.join(&Header::of_arrival(number, &datagram, file.form), datagram.mad.bytes());
        if datagram.mad.bytes().len() <= SIZE {
            self.outbox.push((id, message));
        } else {
            file.announced.push_back(message);
            self.outbox.push((id, ANNOUNCEMENT.into()));
        }
        None
    }

    /// The file and the agent that wait for a response, if any do.
    fn claim_answer(&mut self, port: PortId, response: &Mad) -> Option<(FileId, u32)> {
        let transaction = transaction_of(response);
        self.pending.get(&transaction).filter(|pending| self.files[&pending.file].port == port)?;
        let pending = self.pending.remove(&transaction)?;
        self.deadlines.remove(&(pending.due, transaction));
        Some((pending.file, pending.header.agent))
    }

    /// Gives the oldest announced message to a reader with this much room.
    pub fn fetch(&mut self, id: FileId, room: usize) -> Result<Response, VerbError> {
        let file = self.file(id)?;
        let first = LONGEST_PACKET - (Form::WithPkey as usize - file.form as usize);
        require!(room >= first, EINVAL, "{room} bytes don't hold a header and a packet");
        if let Some(message) = file.announced.front().filter(|message| message.len() > room) {
            return Ok(Response::Start(message[..first].into()));
        }
        file.announced.pop_front().map(Response::Message).ok_or_else(|| verb_error!(EAGAIN, "no message waits"))
    }
}
