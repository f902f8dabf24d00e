//! Replicas of data in the memories of devices, and the copies that keep them coherent.
//!
//! - [`directory`]: which memories hold which rectangles of one datum.
//! - [`memory`]: the blocks on one [`device`], and their eviction. [`pool`] counts their bytes and orders them by use.
//! - [`copy`]: one copy between two memories, and waiting for it. A [`copy_queue`] carries it out, and [`traffic`] counts
//!   it.
//!
//! A directory's lock is taken before a pool's, a copy's or a copy queue's, and a copy's before its queue's. A datum's
//! directory is locked before those of its backups.

pub(super) mod copy;
mod copy_queue;
pub(super) mod device;
pub(super) mod directory;
pub(super) mod memory;
pub(super) mod pool;
pub(super) mod traffic;
