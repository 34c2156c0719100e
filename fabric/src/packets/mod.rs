//! The connected transports as packets: a requester and a responder, after chapter 9 of the InfiniBand specification.
//!
//! Nothing here reads a clock or touches memory. The time is an argument, and a [`Host`] does the rest. The link takes
//! no time: a message is slow only where its [`Scheduler`] has one end dawdle.

mod host;
mod packet;
mod requester;
mod responder;
mod scheduler;
mod session;
#[cfg(test)]
mod tests;

pub use host::{Blame, End, Failure, Fate, Host, Incident, Trouble};
pub use packet::{Body, Nak, Packet, Request};
pub use scheduler::Scheduler;
pub use session::{Session, Standing, Terms};
