//! Copies of data in the memories of devices.
//!
//! Each datum that has been near a device has a [`directory`] of its copies, which it finds by their [`areas`]. A device's
//! memory is a [`node`], and its [`courier`]s carry out the [`transfer`]s. Locks are taken in that order.

mod areas;
pub(crate) mod courier;
pub(crate) mod directory;
pub(crate) mod node;
pub(crate) mod transfer;
