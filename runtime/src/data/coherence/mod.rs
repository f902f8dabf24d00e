//! Copies of data in the memories of devices.
//!
//! Each datum that has been near a device has a [`directory`] of its copies, which it finds by their [`areas`]. A device's
//! memory is a [`node`], and its [`courier`]s carry out the [`transfer`]s. Locks are taken in that order.

mod areas;
pub(super) mod copy;
mod copy_queue;
pub(super) mod device;
pub(super) mod directory;
pub(super) mod memory;
