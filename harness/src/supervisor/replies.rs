//! The requests that have no reply yet, and where each one's goes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use fabric::VerbError;
use fabric::control::wire::{Claim, Mailbox, ReturnAddress};
use fabric::control::{FileId, FileKind, Reply, Request};
use fabric::emulator::Ticket;
use rustc_hash::FxHashMap;

struct Awaited {
    address: ReturnAddress,
    /// Whether the request opens a device file, whose process may need the mailbox later.
    gets_mailbox: bool,
}

pub struct Replies {
    mailbox: Mailbox,
    mailbox_file: OwnedFd,
    awaited: FxHashMap<Ticket, Awaited>,
    next_ticket: u64,
    /// The latest claim on each slot of the mailbox, and the file that it came by.
    claims: FxHashMap<u8, (FileId, Claim)>,
}

impl Replies {
    pub fn new(wants_sites: bool) -> io::Result<Self> {
        let (mailbox, mailbox_file) = Mailbox::create(wants_sites)?;
        Ok(Self { mailbox, mailbox_file, awaited: FxHashMap::default(), next_ticket: 0, claims: FxHashMap::default() })
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// Gives a request its ticket.
    pub fn expect(&mut self, file: FileId, request: &Request, address: Option<ReturnAddress>) -> Ticket {
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        let Some(address) = address else { return ticket };
        if let ReturnAddress::Slot(claim) = address {
            self.claims.insert(claim.slot(), (file, claim));
        }
        let gets_mailbox = matches!(request, Request::Hello { kind, .. } if *kind != FileKind::Admin);
        self.awaited.insert(ticket, Awaited { address, gets_mailbox });
        ticket
    }

    pub fn send(&mut self, ticket: Ticket, reply: &Result<Reply, VerbError>, descriptors: &[OwnedFd]) {
        let Some(Awaited { address, gets_mailbox }) = self.awaited.remove(&ticket) else { return };
        tracing::trace!(ticket = ticket.0, ?reply);
        let mailbox_file = (gets_mailbox && reply.is_ok()).then_some(&self.mailbox_file);
        let descriptors: Vec<_> = descriptors.iter().chain(mailbox_file).map(AsFd::as_fd).collect();
        if let Err(errno) = address.send(&self.mailbox, reply, &descriptors) {
            let failure = Err(VerbError::system("the supervisor can't send its reply", errno));
            let _ = address.send(&self.mailbox, &failure, &[]);
        }
    }

    /// Frees the slots that a closed file's callers did not live to free.
    pub fn forget(&mut self, file: FileId) {
        let dead = self.claims.extract_if(|_, (owner, _)| *owner == file);
        dead.for_each(|(_, (_, claim))| self.mailbox.release(claim));
    }
}
