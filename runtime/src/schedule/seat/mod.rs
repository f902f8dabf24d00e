//! What goes with a seat, and how a worker that has several contexts divides its time among them.

pub(super) mod work;

use std::{mem, ptr, sync::Arc, time::Duration};

use tasklane_core::WorkerId;

use super::{Scheduler, context::state::ContextState, group::TaskGroup, queues::Deque};
use crate::{
    base::{Instant, WorkerLog, now},
    task::Retired,
};

/// How far ahead of another a context gets before the worker turns away. It keeps tiny tasks in runs.
const SLICE: Duration = Duration::from_micros(10);
/// How many of its other contexts a worker looks into between two tasks, while none has had work.
const PROBES: usize = 4;

#[repr(align(128))]
pub(crate) struct WorkerState {
    pub(super) worker: WorkerId,
    /// The context that it is serving.
    pub(super) local: LocalQueue,
    pub(super) retired: Retired<TaskGroup>,
    pub(super) log: Option<Box<WorkerLog>>,
    /// Tasks run since the holder last looked beyond its newest work.
    pub(super) streak: u32,
    /// Whether it has finished a task since it last told the context's waiters.
    pub(super) has_unreported_tasks: bool,
    /// Whether a tied task goes before the next untied one of its priority. They take turns.
    pub(super) favours_ties: bool,
    /// Whether the watcher knows that a guest has it.
    pub(super) lent: bool,
    /// The other workers, nearest first.
    pub(super) victims: Box<[WorkerId]>,
    /// The other listed contexts, as of the registry's `epoch`. It was a member of the first `memberships`.
    others: Vec<LocalQueue>,
    memberships: usize,
    epoch: u64,
    /// The rival to look into next.
    cursor: usize,
    /// While contexts compete for it: when its time was last charged.
    timed_since: Option<Instant>,
    /// What a context that has had no work is deemed to have used, so that it can't save up.
    floor: Duration,
}

/// A worker's place in one context.
pub(crate) struct LocalQueue {
    pub(super) context: Arc<ContextState>,
    pub(super) deque: Deque,
    /// The worker's time that the context has had while others wanted it.
    used: Duration,
}

impl LocalQueue {
    fn new(context: &Arc<ContextState>, worker: WorkerId) -> Self {
        Self { context: context.clone(), deque: Deque::new(worker), used: Duration::ZERO }
    }

    fn has_work(&self, worker: WorkerId) -> bool {
        self.context.members.contains(worker) && self.context.has_task_for(worker)
    }
}

impl WorkerState {
    pub(super) fn new(
        worker: WorkerId,
        victims: Box<[WorkerId]>,
        default: &Arc<ContextState>,
        log: Option<Box<WorkerLog>>,
    ) -> Self {
        let (retired, others, floor) = Default::default();
        Self {
            worker,
            local: LocalQueue::new(default, worker),
            retired,
            log,
            streak: 0,
            has_unreported_tasks: false,
            favours_ties: true,
            lent: false,
            victims,
            others,
            memberships: 0,
            epoch: 0,
            cursor: 0,
            timed_since: None,
            floor,
        }
    }

    /// Whether it is a member of the context that it is serving.
    #[inline]
    pub(super) fn is_member(&self) -> bool {
        self.local.context.members.contains(self.worker)
    }

    #[inline]
    pub(super) fn has_other_contexts(&self) -> bool {
        self.memberships > 0
    }

    /// Its contexts, and perhaps one that it has just left.
    pub(super) fn contexts(&self) -> impl Iterator<Item = &ContextState> {
        self.others[..self.memberships].iter().chain([&self.local]).map(|local| &*local.context)
    }

    fn partition_others(&mut self) {
        self.memberships = 0;
        for index in 0..self.others.len() {
            if self.others[index].context.members.contains(self.worker) {
                self.others.swap(index, self.memberships);
                self.memberships += 1;
            }
        }
    }

    /// The other context with work that has had the least of this worker's time.
    fn least_served(&mut self, probes: usize) -> Option<usize> {
        let (start, probes) = (self.cursor, probes.min(self.memberships));
        self.cursor = if probes < self.memberships { (start + probes) % self.memberships } else { 0 };
        let indices = (start..start + probes)
            .map(|index| if index < self.memberships { index } else { index % self.memberships });
        indices.filter(|&index| self.others[index].has_work(self.worker)).min_by_key(|&index| self.others[index].used)
    }

    /// The context that is due this worker's next task, if that isn't the present one.
    pub(super) fn due(&mut self) -> Option<usize> {
        let Some(index) = self.least_served(if self.timed_since.is_some() { usize::MAX } else { PROBES }) else {
            self.timed_since = None;
            return None;
        };
        let (now, other) = (now(), &mut self.others[index]);
        other.used = other.used.max(self.floor);
        // What came before the first sight of a rival wasn't timed, and counts as one slice.
        self.local.used += self.timed_since.replace(now).map_or(SLICE, |timed_since| now - timed_since);
        (other.used + SLICE <= self.local.used).then_some(index)
    }

    /// Another context with work, for a worker that has run out.
    pub(super) fn alternative(&mut self) -> Option<usize> {
        if let Some(timed_since) = self.timed_since.take() {
            self.local.used += now() - timed_since;
        }
        self.least_served(usize::MAX)
    }

    pub(super) fn stop_timing(&mut self) {
        self.timed_since = None;
    }
}

impl Scheduler {
    /// Brings a seat up to date with the contexts that exist, and with its memberships.
    #[inline]
    pub(super) fn refresh(&self, seat: &mut WorkerState) {
        if seat.epoch != self.registry.epoch() {
            self.reload(seat);
        }
    }

    #[cold]
    fn reload(&self, seat: &mut WorkerState) {
        seat.epoch = self.registry.epoch();
        let mut known: Vec<_> = mem::take(&mut seat.others);
        for context in self.registry.listed().iter().filter(|context| !Arc::ptr_eq(context, &seat.local.context)) {
            let index = known.iter().position(|local| Arc::ptr_eq(&local.context, context));
            seat.others
                .push(index.map_or_else(|| LocalQueue::new(context, seat.worker), |index| known.swap_remove(index)));
        }
        seat.partition_others();
    }

    /// Turns a seat to a context, which is listed.
    #[inline]
    pub(super) fn serve(&self, seat: &mut WorkerState, context: &ContextState) {
        if !ptr::eq(&*seat.local.context, context) {
            self.seek(seat, context);
        }
    }

    #[inline(never)]
    fn seek(&self, seat: &mut WorkerState, context: &ContextState) {
        let find = |seat: &WorkerState| seat.others.iter().position(|local| ptr::eq(&*local.context, context));
        let index = find(seat).or_else(|| {
            self.reload(seat);
            find(seat)
        });
        self.switch_context(seat, index.expect("a context with a task or a flow is listed"));
    }

    /// Turns a seat to one of its other contexts.
    pub(super) fn switch_context(&self, seat: &mut WorkerState, index: usize) {
        self.leave_context(seat);
        mem::swap(&mut seat.local, &mut seat.others[index]);
        seat.floor = seat.floor.max(seat.local.used);
        seat.local.used = seat.floor;
        if index >= seat.memberships || !seat.others[index].context.members.contains(seat.worker) {
            seat.partition_others();
        }
    }

    pub(super) fn leave_context(&self, seat: &mut WorkerState) {
        self.flush(seat);
        seat.local.context.queues.close(&mut seat.local.deque);
    }

    /// Tells the group and the context of the tasks that this worker has finished. It must do so before it idles, turns to
    /// another context or leaves its seat.
    pub(super) fn flush(&self, seat: &mut WorkerState) {
        seat.retired.flush();
        if mem::take(&mut seat.has_unreported_tasks) {
            self.notify_waiters(&seat.local.context);
        }
    }

    /// Whether a guest is keeping its seat from a task or a context that needs it.
    #[inline]
    pub(super) fn is_contested(&self, seat: &mut WorkerState) -> bool {
        self.refresh(seat);
        self.pool.is_claimed_by_task(seat.worker) || seat.has_other_contexts() && self.is_needed_elsewhere(seat)
    }

    /// The context to which a task that is helping a nested group should leave its seat. That takes another thread.
    #[inline]
    pub(super) fn context_to_yield_to(&self, seat: &mut WorkerState) -> Option<usize> {
        self.refresh(seat);
        seat.has_other_contexts().then(|| seat.due())?.filter(|_| !self.is_short_of_spares())
    }

    fn is_needed_elsewhere(&self, seat: &mut WorkerState) -> bool {
        seat.least_served(PROBES).is_some_and(|index| {
            let other = &seat.others[index].context;
            !other.queues.any_work() || self.pool.spare(&other.members).next().is_none()
        })
    }
}
