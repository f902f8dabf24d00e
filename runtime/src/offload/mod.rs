//! Devices as workers.
//!
//! A task with several bodies is an [`offer`]. Once it is ready the scheduler places it, on the CPU's cores or on one
//! device of the [`fleet`]. That device's [`engine`] takes it, has it [`stage`]d, launches it, and finishes it when the
//! device has.

pub(crate) mod any;
pub(crate) mod choice;
mod engine;
pub(crate) mod fleet;
pub(crate) mod offer;
mod stage;
pub(crate) mod status;
