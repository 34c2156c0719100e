//! Everything that runs outside the user's process.

pub mod capture;
pub mod doctor;
pub mod nodes;
pub mod supervisor;
pub mod symbols;
pub mod sysfs;
