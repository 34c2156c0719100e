//! The libc functions that the library interposes.
