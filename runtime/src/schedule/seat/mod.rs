//! What goes with a seat, and how a worker that has several contexts divides its time among them.

mod work;

use std::{mem, ptr, sync::Arc, time::Duration};

use tasklane_core::WorkerId;

use super::{
    Scheduler, Seat,
    context::state::ContextState,
    group::{Ready, TaskGroup},
    queues::Deque,
    shelf::ShelfKey,
};
use crate::{
    base::{Affinity, Instant, Parker, WorkerLog, now},
    task::Retired,
};

/// How many tasks a worker runs from its newest work before it serves older work once, so that nothing starves.
pub(crate) const STREAK: u32 = 64;
/// How far ahead of another a context gets before the worker turns away. It keeps tiny tasks in runs.
const SLICE: Duration = Duration::from_micros(10);
/// How many of its other contexts a worker looks into between two tasks, while none has had work.
const PROBES: usize = 4;

#[repr(align(128))]
pub(crate) struct WorkerState {
    worker: WorkerId,
    /// The context that it is serving.
    local: LocalQueue,
    retired: Retired<TaskGroup>,
    log: Option<Box<WorkerLog>>,
    /// Tasks run since the holder last looked beyond its newest work.
    streak: u32,
    /// Whether it has finished a task since it last told the context's waiters.
    has_unreported_tasks: bool,
    /// Whether a tied task goes before the next untied one of its priority. They take turns.
    favours_ties: bool,
    /// Whether the watcher knows that a guest has it.
    lent: bool,
    /// The key to its shelf. It is none only while the seat lies there.
    shelf_key: Option<ShelfKey>,
    /// The other workers, nearest first.
    victims: Box<[WorkerId]>,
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
    context: Arc<ContextState>,
    deque: Deque,
    /// The worker's time that the context has had while others wanted it.
    used: Duration,
}

impl LocalQueue {
    fn new(context: &Arc<ContextState>, worker: WorkerId) -> Self {
        Self { context: context.clone(), deque: Deque::new(worker), used: Duration::ZERO }
    }

    fn has_work(&self, worker: WorkerId) -> bool {
        self.context.has_member(worker) && self.context.has_task_for(worker)
    }

    #[inline]
    pub(super) fn is_in(&self, context: &ContextState) -> bool {
        ptr::eq(&*self.context, context)
    }

    /// Queues a task of its context that has no priority. The context must use work stealing.
    #[inline]
    pub(super) fn push(&mut self, task: Ready) {
        self.context.queues().push(&mut self.deque, task);
    }
}

impl WorkerState {
    pub(super) fn new(
        worker: WorkerId,
        victims: Box<[WorkerId]>,
        default: &Arc<ContextState>,
        log: Option<Box<WorkerLog>>,
        shelf_key: ShelfKey,
    ) -> Self {
        Self {
            worker,
            local: LocalQueue::new(default, worker),
            retired: Retired::default(),
            log,
            streak: 0,
            has_unreported_tasks: false,
            favours_ties: true,
            lent: false,
            shelf_key: Some(shelf_key),
            victims,
            others: Vec::new(),
            memberships: 0,
            epoch: 0,
            cursor: 0,
            timed_since: None,
            floor: Duration::ZERO,
        }
    }

    #[inline]
    pub(super) fn worker(&self) -> WorkerId {
        self.worker
    }

    /// The worker's trace log, in a traced run.
    #[inline]
    pub(super) fn log(&mut self) -> Option<&mut WorkerLog> {
        self.log.as_deref_mut()
    }

    /// How many tasks of this group it has finished since it last [flushed](Self::flush).
    #[inline]
    pub(super) fn unflushed(&self, group: &TaskGroup) -> usize {
        self.retired.len_for(group)
    }

    #[inline]
    pub(super) fn is_lent(&self) -> bool {
        self.lent
    }

    pub(super) fn set_lent(&mut self, lent: bool) {
        self.lent = lent;
    }

    #[inline]
    pub(super) fn take_shelf_key(&mut self) -> ShelfKey {
        self.shelf_key.take().expect("a seat that is off its shelf has the key")
    }

    #[inline]
    pub(super) fn return_shelf_key(&mut self, key: ShelfKey) {
        self.shelf_key = Some(key);
    }

    /// Counts a guest's submissions as if they were tasks that it had run.
    #[inline]
    pub(super) fn extend_streak(&mut self, submissions: u32) {
        self.streak += submissions;
    }

    /// Starts a new streak if the present one has reached [`STREAK`]. Returns whether it had.
    #[inline]
    pub(super) fn end_streak(&mut self) -> bool {
        let is_over = self.streak >= STREAK;
        if is_over {
            self.streak = 0;
        }
        is_over
    }

    /// Queues the task, if there is one, that it had meant to run next.
    #[inline]
    pub(super) fn put_back(&mut self, scheduler: &Scheduler, next: Option<Ready>) {
        if let Some(task) = next {
            scheduler.requeue(Some(&mut self.local), task);
        }
    }

    /// Whether it is a member of the context that it is serving.
    #[inline]
    pub(super) fn is_member(&self) -> bool {
        self.local.context.has_member(self.worker)
    }

    #[inline]
    fn has_other_contexts(&self) -> bool {
        self.memberships > 0
    }

    /// Its contexts, and perhaps one that it has just left.
    fn contexts(&self) -> impl Iterator<Item = &ContextState> {
        self.others[..self.memberships].iter().chain([&self.local]).map(|local| &*local.context)
    }

    fn partition_others(&mut self) {
        self.memberships = 0;
        for index in 0..self.others.len() {
            if self.others[index].context.has_member(self.worker) {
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
    fn due(&mut self) -> Option<usize> {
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
    fn alternative(&mut self) -> Option<usize> {
        if let Some(timed_since) = self.timed_since.take() {
            self.local.used += now() - timed_since;
        }
        self.least_served(usize::MAX)
    }

    fn stop_timing(&mut self) {
        self.timed_since = None;
    }

    /// Brings a seat up to date with the contexts that exist, and with its memberships.
    #[inline]
    fn refresh(&mut self, scheduler: &Scheduler) {
        if self.epoch != scheduler.registry.epoch() {
            self.reload(scheduler);
        }
    }

    #[cold]
    fn reload(&mut self, scheduler: &Scheduler) {
        self.epoch = scheduler.registry.epoch();
        let mut known: Vec<_> = mem::take(&mut self.others);
        for context in scheduler.registry.listed().iter().filter(|context| !Arc::ptr_eq(context, &self.local.context)) {
            let index = known.iter().position(|local| Arc::ptr_eq(&local.context, context));
            self.others
                .push(index.map_or_else(|| LocalQueue::new(context, self.worker), |index| known.swap_remove(index)));
        }
        self.partition_others();
    }

    /// Turns a seat to a context, which is listed.
    #[inline]
    pub(super) fn serve(&mut self, scheduler: &Scheduler, context: &ContextState) {
        if !self.local.is_in(context) {
            self.seek(scheduler, context);
        }
    }

    #[inline(never)]
    fn seek(&mut self, scheduler: &Scheduler, context: &ContextState) {
        let find = |seat: &Self| seat.others.iter().position(|local| local.is_in(context));
        let index = find(self).or_else(|| {
            self.reload(scheduler);
            find(self)
        });
        self.switch_context(scheduler, index.expect("a context with a task or a flow is listed"));
    }

    /// Turns a seat to one of its other contexts.
    pub(super) fn switch_context(&mut self, scheduler: &Scheduler, index: usize) {
        self.leave_context(scheduler);
        mem::swap(&mut self.local, &mut self.others[index]);
        self.floor = self.floor.max(self.local.used);
        self.local.used = self.floor;
        if index >= self.memberships || !self.others[index].context.has_member(self.worker) {
            self.partition_others();
        }
    }

    fn leave_context(&mut self, scheduler: &Scheduler) {
        self.flush(scheduler);
        self.local.context.queues().close(&mut self.local.deque);
    }

    /// Tells the group and the context of the tasks that this worker has finished. It must do so before it idles, turns to
    /// another context or leaves its seat.
    pub(super) fn flush(&mut self, scheduler: &Scheduler) {
        self.retired.flush();
        if mem::take(&mut self.has_unreported_tasks) {
            scheduler.notify_waiters(&self.local.context);
        }
    }

    /// Whether a guest is keeping its seat from a task or a context that needs it.
    #[inline]
    pub(super) fn is_contested(&mut self, scheduler: &Scheduler) -> bool {
        self.refresh(scheduler);
        scheduler.pool.is_claimed_by_task(self.worker)
            || self.has_other_contexts() && self.is_needed_elsewhere(scheduler)
    }

    /// The context to which a task that is helping a nested group should leave its seat. That takes another thread.
    #[inline]
    pub(super) fn context_to_yield_to(&mut self, scheduler: &Scheduler) -> Option<usize> {
        self.refresh(scheduler);
        self.has_other_contexts().then(|| self.due())?.filter(|_| !scheduler.threads.is_short_of_spares())
    }

    fn is_needed_elsewhere(&mut self, scheduler: &Scheduler) -> bool {
        self.least_served(PROBES).is_some_and(|index| {
            let other = &self.others[index].context;
            !other.queues().any_work() || scheduler.pool.spare(other.members()).next().is_none()
        })
    }

    /// Must come before this thread runs a task on a seat that it has just taken.
    #[inline]
    pub(super) fn pin_thread(&self, scheduler: &Scheduler) {
        if scheduler.settings.pin
            && let Some(cpu) = scheduler.cpu(self.worker)
        {
            Affinity::pin(cpu);
        }
    }

    /// Notes that a worker has nothing to do.
    fn become_idle(&mut self, scheduler: &Scheduler) {
        self.stop_timing();
        if scheduler.idle_clocks.set_idle(self.worker, true) {
            for context in self.contexts().filter(|context| context.has_member(self.worker)) {
                context.report_idle(self.worker);
            }
        }
    }

    /// Clears a seat of what belongs to its holder, and gives it up.
    pub(super) fn vacate(mut self: Box<Self>, scheduler: &Scheduler, thread: Option<&Arc<Parker<Seat>>>) {
        self.leave_context(scheduler);
        self.retired.clear();
        scheduler.lending.end_loan(&mut self);
        self.refresh(scheduler);
        self.become_idle(scheduler);
        scheduler.pool.release(self.worker, self, thread);
        scheduler.recheck_queues();
    }
}
