//! Turns a sysfs tree into a topology that replays it.
