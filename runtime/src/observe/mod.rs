//! Looking at a run from outside: trace files, the watchdog and the hypervisor.

pub mod hypervisor;
mod trace;

pub(crate) use self::trace::{events, file::TraceFile, graph::Run};
