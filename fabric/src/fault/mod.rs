//! Faults: what can go wrong on demand.
