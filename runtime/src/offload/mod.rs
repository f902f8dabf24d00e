//! Devices as workers.
//!
//! An *offload task* is one that was submitted with [`bodies`] for several kinds of worker. Once it is ready it is
//! placed, on its context's cores or on one device. That device's engine gets its data there, launches it, and finishes
//! it when the device has.
//!
//! | Step | Files |
//! |---|---|
//! | Starting the runtime | [`choice`] picks the devices, [`devices`] holds them, and [`status`] describes them to users |
//! | Submitting | [`bodies`] and [`access`] make a [`job`], whose [`plan`] says which workers can run it |
//! | Placing | [`place`] queues it for the best [`candidate`], going by the [`model`]s and by earlier [`booking`]s, whose [`queued_work`] is added up by priority |
//! | Running on a device | the [`engine`] takes it from its [`queue`], and [`stage`]s its data |

mod access;
mod bodies;
mod booking;
mod candidate;
mod choice;
mod devices;
mod engine;
mod job;
mod model;
mod place;
mod plan;
mod queue;
mod queued_work;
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
