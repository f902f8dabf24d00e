//! Collections of workers, with fixed capacities and no allocation, behind one trait: [`WorkerCollection`].
//!
//! | Type | Order | Use |
//! |---|---|---|
//! | [`WorkerSet`] | by number | membership that threads change while others look |
//! | [`WorkerList`] | as added | round robin, preference |
//! | [`TopologyTree`] | nearest first | stealing, placement |
//!
//! ```
//! use tasklane_collections::{WorkerId, WorkerSet};
//!
//! static IDLE: WorkerSet = WorkerSet::new();
//!
//! IDLE.insert(WorkerId::new(7))?;
//! assert_eq!(IDLE.iter().next(), Some(WorkerId::new(7)));
//! # Ok::<(), tasklane_collections::CollectionError>(())
//! ```
#![no_std]
#![forbid(unsafe_code)]

mod collection;
mod list;
mod set;
mod tree;

pub use {
    collection::{CollectionError, WorkerCollection},
    list::WorkerList,
    set::WorkerSet,
    tasklane_core::WorkerId,
    tree::{GroupId, TopologyTree},
};
