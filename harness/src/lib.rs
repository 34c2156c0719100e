//! Everything that runs outside the user's process.

pub mod capture;
pub mod doctor;
pub mod draw;
pub mod hang;
mod memlock;
pub mod nodes;
pub mod probe;
mod rtnetlink;
pub mod supervisor;
pub mod sweep;
pub mod symbols;
pub mod sysfs;
pub mod view;
