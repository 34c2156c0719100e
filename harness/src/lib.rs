//! Everything that runs outside the user's process.

pub mod supervisor;
