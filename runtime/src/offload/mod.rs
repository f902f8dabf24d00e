//! Devices as workers.
//!
//! A task with several bodies is an [`offer`]. Once it is ready the scheduler places it, on the CPU's cores or on one
//! device of the [`fleet`]. That device's [`engine`] takes it, has it [`stage`]d, launches it, and finishes it when the
//! device has.

mod access;
mod bodies;
mod booking;
mod choice;
mod devices;
mod engine;
mod model;
mod offer;
mod place;
mod queue;
mod stage;
mod status;

pub use self::{
    access::{DeviceAccess, DeviceView},
    bodies::Bodies,
    status::{DeviceStatus, LinkStatus},
};
pub(crate) use self::{
    choice::{Chosen, DeviceChoice},
    devices::{DeviceSet, MAX_DEVICES},
    engine::WorkerDevice,
    place::DevicePlacer,
};
