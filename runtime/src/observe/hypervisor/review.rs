//! What a strategy sees, and the rules that its moves must pass.

use std::{fmt, time::Duration};

use tasklane_core::WorkerId;

use super::{controller::Controller, history::MoveHistory};
use crate::{
    offload::DevicePlacer,
    schedule::{Context, Ties},
};

/// One context, as it was at the start of a review, but for the workers, which follow the review's moves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Load {
    /// Which it is.
    pub context: Context,
    /// Its workers.
    pub workers: Vec<WorkerId>,
    /// Tasks that are waiting for nothing but a worker.
    pub ready: u64,
    /// Tasks that have been submitted and aren't over.
    pub unfinished: u64,
    /// What is left of the flops that were [declared](super::Hypervisor::declare) for it.
    pub remaining_flops: u64,
    /// What one busy worker has achieved for it lately. It is none until a task with flops has finished.
    pub flops_per_second: Option<f64>,
}

/// An entry in a hypervisor's [log](super::Hypervisor::log).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    /// The time since the hypervisor started.
    pub at: Duration,
    /// The worker that was moved.
    pub worker: WorkerId,
    /// The name of the context that it left.
    pub from: String,
    /// The name of the context that it joined.
    pub to: String,
    /// What the strategy said.
    pub reason: String,
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, worker, from, to, reason } = self;
        write!(f, "{:.4} s: {worker} from {from:?} to {to:?}: {reason}", at.as_secs_f64())
    }
}

/// One chance for a [`Strategy`](super::Strategy) to look at the contexts and to move workers.
pub struct Review<'a> {
    controller: &'a Controller,
    history: &'a mut MoveHistory,
    loads: Vec<Load>,
    mark: Option<u32>,
}

impl<'a> Review<'a> {
    pub(super) fn new(
        controller: &'a Controller,
        history: &'a mut MoveHistory,
        loads: Vec<Load>,
        mark: Option<u32>,
    ) -> Self {
        Self { controller, history, loads, mark }
    }

    /// The contexts, in the order in which the hypervisor was given them, less any that have been deleted.
    pub fn loads(&self) -> &[Load] {
        &self.loads
    }

    /// The mark of the task whose end this review is for, if it is for one.
    pub fn mark(&self) -> Option<u32> {
        self.mark
    }

    /// How long a worker has had no task of any context. It is none for one that is busy.
    pub fn idle_for(&self, worker: WorkerId) -> Option<Duration> {
        self.controller.scheduler().idle_for(worker)
    }

    /// Whether [`move_worker`](Self::move_worker) would agree.
    ///
    /// It doesn't if that would break either context's limits, if the worker is in `to` already, or if it has
    /// unfinished tasks of `from` tied to it. Nor does it, except in the review of a mark, if the worker was moved a
    /// moment ago: that is four periods, and doubles each time that the worker is moved again soon, up to 512.
    pub fn can_move(&self, worker: WorkerId, from: &Context, to: &Context) -> bool {
        let find = |context: &Context| {
            Some((self.loads.iter().find(|load| load.context == *context)?, self.controller.find(context)?.limits()))
        };
        let (Some((giver, least)), Some((taker, most))) = (find(from), find(to)) else { return false };
        giver.workers.contains(&worker)
            && !taker.workers.contains(&worker)
            && giver.workers.len() > least.min
            && taker.workers.len() < most.max
            && !least.fixed.contains(&worker)
            && !from.state().has_ties(worker)
            && (self.mark.is_some()
                || self.history.allows(worker, self.controller.period(), to.state().members_like(worker).is_empty()))
    }

    /// Moves a worker and logs the reason, if the [rules](Self::can_move) allow it. Returns whether they did.
    pub fn move_worker(&mut self, worker: WorkerId, from: &Context, to: &Context, reason: impl Into<String>) -> bool {
        let shift = || from.scheduler().move_worker(worker, Some(from.state()), Some(to.state()), Ties::Respect);
        if !self.can_move(worker, from, to) || !self.controller.record(worker, from, to, reason.into(), shift) {
            return false;
        }
        self.history.note(worker, from, to, self.controller.period());
        for load in &mut self.loads {
            if load.context == *from {
                load.workers.retain(|&other| other != worker);
            } else if load.context == *to {
                load.workers.insert(load.workers.partition_point(|&other| other < worker), worker);
            }
        }
        true
    }

    /// The worker that `from` would miss least, of those that can be moved: the one that has been idle for longest.
    ///
    /// A device counts only if `to` has a ready task that it can run, and a core doesn't if `to` has ready tasks for
    /// devices alone.
    pub fn spare_worker(&self, from: &Context, to: &Context) -> Option<WorkerId> {
        self.spare_among(from, to, |_| true)
    }

    pub(super) fn spare_among(
        &self,
        from: &Context,
        to: &Context,
        suits: impl Fn(WorkerId) -> bool,
    ) -> Option<WorkerId> {
        let (scheduler, context) = (to.scheduler(), to.state());
        let is_of_use = |worker| match scheduler.device_index(worker) {
            Some(_) => DevicePlacer::of(scheduler).has_work_for(context, worker),
            None => !context.has_placed_tasks() || DevicePlacer::of(scheduler).has_work_for(context, worker),
        };
        let workers = self.loads.iter().filter(|load| load.context == *from).flat_map(|load| &load.workers);
        let movable =
            workers.copied().filter(|&worker| self.can_move(worker, from, to) && suits(worker) && is_of_use(worker));
        movable.max_by_key(|&worker| self.idle_for(worker))
    }
}

impl fmt::Debug for Review<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Review").field("loads", &self.loads).field("mark", &self.mark).finish_non_exhaustive()
    }
}
