//! Trace files.

pub(crate) mod events;
pub(super) mod file;
pub(super) mod graph;
mod history;
