//! Nodes: where the commands of a fabric run.
