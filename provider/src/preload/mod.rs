//! Preload isolation: a node made by the library alone.
