//! The side of a flow that workers see.

use std::{
    iter, ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
    },
};

use crossbeam_utils::CachePadded;

use super::{event::Gates, trouble::Trouble, turns::Turns};
use crate::{
    platform::Mutex,
    schedule::{Lane, Scheduler, Seat, bell::Bell},
    task::retired::Returns,
};

/// Bits of `Shared::state`. Each is raised before the task that caused it finishes, so its successors see it.
pub(super) const FAILED: u8 = 1;
pub(super) const CANCELLED: u8 = 2;

/// The most finished tasks that a worker keeps before it gives them back.
const BATCH: usize = 32;

pub struct Shared {
    pub(crate) id: u64,
    pub(crate) this: Weak<Self>,
    pub(crate) scheduler: Arc<Scheduler>,
    /// The flow of the task that opened this one as a scope.
    parent: Option<Arc<Self>>,
    pub(super) state: AtomicU8,
    pub(crate) batch: usize,
    /// Wakes the submitter.
    pub(crate) bell: Arc<Bell<Seat>>,
    pub(crate) returns: CachePadded<Returns>,
    pub(crate) lane: CachePadded<Lane>,
    pub(crate) turns: CachePadded<Turns>,
    pub(super) gates: Gates,
    pub(super) trouble: Mutex<Trouble>,
}

impl Shared {
    pub(super) fn new(scheduler: Arc<Scheduler>, parent: Option<Arc<Self>>) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Arc::new_cyclic(|this| Self {
            id: IDS.fetch_add(1, Relaxed),
            this: this.clone(),
            // All the workers together keep back a quarter of the window at most.
            batch: (scheduler.settings.window / (4 * scheduler.settings.workers)).clamp(1, BATCH),
            scheduler,
            parent,
            state: AtomicU8::new(0),
            bell: Arc::new(Bell::new()),
            returns: CachePadded::default(),
            lane: CachePadded::default(),
            turns: CachePadded::default(),
            gates: Gates::default(),
            trouble: Mutex::default(),
        })
    }

    /// Whether nothing has failed or been cancelled since the last wait.
    #[inline]
    pub(crate) fn is_calm(&self) -> bool {
        self.state.load(Relaxed) == 0
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.state.load(Relaxed) & CANCELLED != 0
    }

    /// This flow and those that it is nested in.
    #[inline]
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |flow| flow.parent.as_deref())
    }

    /// Whether this is `other`, or is nested in it.
    #[inline]
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.lineage().any(|flow| ptr::eq(flow, other))
    }
}
