//! Looking at a run from outside: trace files, the watchdog and the hypervisor.

pub mod hypervisor;
mod trace;
mod watchdog;

pub(crate) use self::{trace::TraceWriter, watchdog::Watchdog};
