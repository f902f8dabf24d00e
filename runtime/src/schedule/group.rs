//! The side of a flow that workers see.

use std::{
    iter, ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use crossbeam_utils::CachePadded;

use super::{Scheduler, Seat, context_state::ContextState, event::Gates, running};
use crate::{
    base::{Locals, Mutex, Parker, simulation},
    flow::{Counts, FailureLog, Turns},
    ranks::Link,
    task::Returns,
};

/// Bits of `TaskGroup::state`. Each is raised before the task that caused it finishes, so its successors see it.
pub(crate) const FAILED: u8 = 1;
pub(crate) const CANCELLED: u8 = 2;
/// Set from the start: its tasks are simulated or watched, or are of another rank than the workers.
pub(crate) const SPECIAL: u8 = 4;

/// The most finished tasks that a worker keeps before it gives them back.
const BATCH: usize = 32;

pub struct TaskGroup {
    pub(crate) id: u64,
    pub(crate) this: Weak<Self>,
    pub(crate) scheduler: Arc<Scheduler>,
    /// The context of its tasks, unless they name another.
    pub(crate) home: Arc<ContextState>,
    /// It is nested, and was opened when many tasks were waiting, each on a thread. So its tasks go past any policy, and
    /// before those of flows that are less deeply nested, which makes a recursion go depth first.
    pub(crate) is_pressing: bool,
    /// It is nested in a device's body, so that device can't run its tasks.
    pub(crate) is_under_device: bool,
    /// How many flows it is nested in.
    pub(crate) depth: u64,
    /// The flow of the task that opened this one as a scope, and the id of that task's context.
    parent: Option<(Arc<Self>, u64)>,
    pub(crate) state: AtomicU8,
    /// Those of the rank that opened it.
    pub(crate) locals: Locals,
    /// How many of its finished tasks a worker may keep.
    pub(crate) batch: AtomicUsize,
    pub(crate) counts: Counts,
    /// A distributed flow's.
    pub(crate) link: Option<Box<Link>>,
    /// Wakes the submitter.
    pub(crate) parker: Arc<Parker<Seat>>,
    pub(crate) returns: CachePadded<Returns>,
    pub(crate) turns: CachePadded<Turns>,
    pub(crate) gates: Gates,
    pub(crate) trouble: Mutex<FailureLog>,
}

impl TaskGroup {
    pub(crate) fn new(
        scheduler: Arc<Scheduler>,
        home: Arc<ContextState>,
        parent: Option<(Arc<Self>, u64)>,
        link: Option<Link>,
    ) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let locals = Locals::current();
        if locals != scheduler.locals {
            simulation::refuse("it uses a runtime that it didn't build; build one within each rank's function");
        }
        let is_special =
            scheduler.settings.simulated.is_some() || scheduler.watchdog.is_some() || locals != scheduler.locals;
        Arc::new_cyclic(|this| Self {
            id: IDS.fetch_add(1, Relaxed),
            this: this.clone(),
            // All the workers together keep back a quarter of the window at most.
            batch: if scheduler.watchdog.is_some() {
                1
            } else {
                scheduler.settings.window / (4 * scheduler.settings.workers)
            }
            .clamp(1, BATCH)
            .into(),
            counts: Counts::default(),
            is_pressing: parent.is_some() && scheduler.is_short_of_spares(),
            is_under_device: parent.as_ref().is_some_and(|(parent, _)| parent.is_under_device || running::is_device()),
            depth: parent.as_ref().map_or(0, |(parent, _)| parent.depth + 1),
            scheduler,
            home,
            parent,
            link: link.map(Box::new),
            state: AtomicU8::new(if is_special { SPECIAL } else { 0 }),
            locals,
            parker: Arc::new(Parker::new()),
            returns: CachePadded::default(),
            turns: CachePadded::default(),
            gates: Gates::default(),
            trouble: Mutex::default(),
        })
    }

    /// Whether nothing has failed or been cancelled since the last wait.
    #[inline]
    pub(crate) fn is_healthy(&self) -> bool {
        self.state.load(Relaxed) & !SPECIAL == 0
    }

    /// Whether its tasks may take the quick path.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.state.load(Relaxed) == 0
    }

    pub(crate) fn is_dry(&self) -> bool {
        self.scheduler.settings.is_dry()
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.state.load(Relaxed) & CANCELLED != 0
    }

    /// This flow and those that it is nested in.
    #[inline]
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |flow| flow.parent.as_ref().map(|(parent, _)| &**parent))
    }

    /// Whether it is nested in a task of this context.
    pub(crate) fn is_under(&self, context: &ContextState) -> bool {
        self.lineage().any(|flow| flow.parent.as_ref().is_some_and(|&(_, opener)| opener == context.id))
    }

    /// Whether a user's policy decides which worker runs each of its tasks, so that the submitter can't help.
    #[inline]
    pub(crate) fn defers_to_policy(&self) -> bool {
        self.home.has_own_policy() && !self.is_pressing
    }

    /// Whether this is `other`, or is nested in it.
    #[inline]
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.lineage().any(|flow| ptr::eq(flow, other))
    }
}
