//! Turns a live host, or a copy of its sysfs tree, into a topology that replays it. It only reads.

pub mod host;
