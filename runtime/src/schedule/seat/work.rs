//! The loop of a pool thread, and the steps that it shares with a waiter.

use std::{mem, ptr, sync::Arc};

use super::{LocalQueue, WorkerState, successors::SuccessorChoice};
use crate::{
    base::{Builtin, Parker},
    schedule::{
        Scheduler, Seat,
        backlog::{Filter, Groups},
        backoff::{self, BusyPeriod, IdleBackoff},
        group::{Ready, TaskGroup},
    },
    task::Fate,
};

impl WorkerState {
    /// Runs tasks until there are none or another thread wants the seat, and then gives it up. It starts as a searcher.
    pub(in crate::schedule) fn work(mut self: Box<Self>, scheduler: &Scheduler, thread: &Arc<Parker<Seat>>) {
        let mut filter = Filter::all_of(None);
        let (mut search, mut busy, mut next) = (Some(IdleBackoff::default()), BusyPeriod::default(), None);
        self.pin_thread(scheduler);
        while !scheduler.pool.wants_back(self.worker) {
            self.refresh(scheduler);
            if search.is_some() {
                self.let_shuffles_fill();
            } else if self.has_other_contexts()
                && let Some(other) = self.due()
            {
                self.put_back(scheduler, next.take());
                self.switch_context(scheduler, other);
            }
            if self.end_streak() {
                self.serve_older(scheduler, &mut next, &mut filter);
            }
            if next.is_none() && self.is_member() {
                next = self.local.deque.newest();
                if next.is_none() && busy.end_had_tiny_tasks() && scheduler.lending.has_guests_in(&self.local.context) {
                    self.flush(scheduler);
                    backoff::let_submitter_lead(scheduler.settings.spin);
                }
            }

            next = self.find(scheduler, next, &mut filter).or_else(|| self.find_elsewhere(scheduler));
            // The pause is checked after the task is found, so that one submitted during a pause can't slip through.
            if scheduler.pool.is_paused() {
                break;
            } else if let Some(task) = next {
                if search.take().is_some() {
                    self.end_search(scheduler);
                }
                busy.count_task();
                (self, next) = self.run(scheduler, task);
            } else {
                self.flush(scheduler);
                if let Some(group) = self.retired.owner() {
                    group.poll_progress();
                }
                let backoff = search.get_or_insert_with(|| {
                    self.become_idle(scheduler);
                    scheduler.pool.start_searching(self.worker);
                    IdleBackoff::default()
                });
                if !backoff.pause(scheduler.settings.spin) {
                    break;
                }
            }
        }
        self.put_back(scheduler, next);
        self.vacate(scheduler, Some(thread));
    }

    /// Notes that a searcher has found a task, and wakes the next searcher if there is more work.
    fn end_search(&mut self, scheduler: &Scheduler) {
        scheduler.pool.stop_searching(self.worker);
        scheduler.idle_clocks.set_idle(self.worker, false);
        if scheduler.pool.has_free_seat() {
            // This comes after the fence, so that the seat knows of every context whose pushers have counted on it.
            self.refresh(scheduler);
            scheduler.wake_for_work(self.contexts());
        }
    }

    /// Lets a shuffled backlog fill up. A worker that took each task as it came would leave nothing to shuffle.
    fn let_shuffles_fill(&self) {
        let mut shuffles = self.contexts().filter(|context| matches!(context.order(), Builtin::Shuffle { .. }));
        if let Some(context) = shuffles.find(|context| context.backlog().has_tasks()) {
            backoff::await_end_of_growth(|| context.backlog().len());
        }
    }

    /// Puts an older task before the next one.
    pub(in crate::schedule) fn serve_older(
        &mut self,
        scheduler: &Scheduler,
        next: &mut Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) {
        if self.is_member() && self.local.context.order() == Builtin::WorkStealing {
            let LocalQueue { context, deque, .. } = &mut self.local;
            // A batch of tasks that take memory would leave the present batch half done, with its data alive.
            let mut has_taken_memory = false;
            let wanted =
                |task: &Ready| (filter.wanted)(task) && !mem::replace(&mut has_taken_memory, task.takes_memory());
            let filter = &mut Filter { groups: filter.groups, wanted };
            let older = context.queues().take_from_backlog(deque, filter, 0).or_else(|| context.queues().oldest(deque));
            self.prefer(scheduler, older, next);
        }
    }

    /// Makes `better`, if there is one, the next task, and queues the one that it displaces.
    #[inline]
    fn prefer(&mut self, scheduler: &Scheduler, better: Option<Ready>, next: &mut Option<Ready>) {
        if let Some(better) = better {
            match next.replace(better) {
                Some(displaced) => scheduler.requeue(Some(&mut self.local), displaced),
                // A batch is in no queue while it moves, so a searcher may have missed it.
                None => scheduler.recheck_queues_of([&*self.local.context]),
            }
        }
    }

    /// Claims the best task of the context that it is serving. In order, that is one with a higher priority than
    /// `next`, `next` itself, its own newest, the backlog's, a stolen one, one of negative priority, and the choice of
    /// the user's policy. Tied tasks alternate with untied ones of the same priority.
    #[inline(always)]
    pub(in crate::schedule) fn find(
        &mut self,
        scheduler: &Scheduler,
        mut next: Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) -> Option<Ready> {
        if next.is_none() || self.local.context.may_have_better_task(self.worker) {
            next = self.search(scheduler, next, filter);
        }
        let task = next?;
        if self.is_member() {
            return Some(task);
        }
        scheduler.requeue(Some(&mut self.local), task);
        None
    }

    /// The slow path of [`find`](Self::find).
    #[inline(never)]
    fn search(
        &mut self,
        scheduler: &Scheduler,
        mut next: Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) -> Option<Ready> {
        if !self.is_member() {
            return next;
        }
        let LocalQueue { context, deque, .. } = &mut self.local;
        let above = next.as_ref().map_or(0, |task| task.priority()).saturating_add(1);
        let tied = context.queues().tied_to(self.worker).filter(|tied| {
            let lead = tied.top() - context.backlog().top().max(i64::from(above) - 1);
            self.favours_ties ^= lead == 0;
            lead > 0 || lead == 0 && !self.favours_ties
        });
        let tied = tied.and_then(|tied| tied.take(filter, i32::MIN).pop());
        let urgent = tied.or_else(|| context.queues().take_from_backlog(deque, filter, above));
        self.prefer(scheduler, urgent, &mut next);

        let Self { local: LocalQueue { context, deque, .. }, victims, worker, .. } = self;
        next.or_else(|| deque.newest()).or_else(|| {
            let queues = context.queues();
            let task = queues.take_from_backlog(deque, filter, 0).or_else(|| queues.steal(deque, victims));
            let task = task.or_else(|| queues.take_from_backlog(deque, filter, i32::MIN));
            let task =
                task.or_else(|| Some(context.orphans()?.take(filter, i32::MIN).pop()?.with_fate(Fate::ContextDeleted)));
            let user_policy = context.user_policy().filter(|policy| match filter.groups {
                Groups::All => task.is_none() && policy.may_have_task_for(*worker),
                Groups::Within(_) => task.is_none() && policy.len() > 0,
                Groups::Only(_) | Groups::InTurn(_) => false,
            });
            let task = task.or_else(|| match filter.groups {
                Groups::Within(group) => user_policy?.pop_within(group, *worker, context.members(), &mut filter.wanted),
                _ => user_policy?.pop(*worker, context.members()),
            });
            let task = task.or_else(|| queues.tied_to(*worker)?.take(filter, i32::MIN).pop());
            if user_policy.is_some_and(|policy| policy.is_stuck()) {
                scheduler.pool.wake_waiters();
            }
            // A batch is in no queue while it moves, and a policy may have kept a task for another worker.
            if task.is_some() || user_policy.is_some() {
                scheduler.recheck_queues_of([&**context]);
            }
            task
        })
    }

    /// [`find`](Self::find) for a seat that is reserved for a group. A deque has to be emptied to see what is in it, so the
    /// other tasks that it meets there go to the backlog.
    #[inline(always)]
    pub(in crate::schedule) fn find_within(
        &mut self,
        scheduler: &Scheduler,
        group: &TaskGroup,
        mut next: Option<Ready>,
        wanted: impl Fn(&Ready) -> bool,
    ) -> Option<Ready> {
        let (mut filter, mut left) = (Filter { groups: Groups::Within(group), wanted: &wanted }, None);
        loop {
            let task = self.find(scheduler, next.take(), &mut filter)?;
            if task.owner().is_within(group) && wanted(&task) {
                return Some(task);
            }
            let context = &self.local.context;
            if context.has_own_policy() && ptr::eq(task.owner(), group) {
                // The policy would only choose it again.
                context.backlog().push(task);
                scheduler.recheck_queues_of([&**context]);
            } else {
                scheduler.queue_again(task);
            }
            // Other workers may fill their deques as fast as it empties them.
            left = Some(left.unwrap_or_else(|| context.queues().len()).checked_sub(1)?);
        }
    }

    /// Switches to another of its contexts that has work, and claims a task there.
    fn find_elsewhere(&mut self, scheduler: &Scheduler) -> Option<Ready> {
        let other = self.has_other_contexts().then(|| self.alternative())??;
        self.switch_context(scheduler, other);
        self.find(scheduler, None, &mut Filter::all_of(None))
    }

    /// Runs a task, and returns the best of the successors that it made ready, if the context lets that run next.
    /// The seat that comes back is another if the task gave this one up to wait.
    #[inline(always)]
    pub(in crate::schedule) fn run(mut self: Box<Self>, scheduler: &Scheduler, task: Ready) -> (Seat, Option<Ready>) {
        let Some(task) = task.acquire() else { return (self, None) };
        self.retired.prepare_for(&task);
        task.begin(self.worker);
        if let Some(log) = &mut self.log {
            log.begin((task.owner().id(), task.sequence()), 0);
        }
        let (done, seat) = task.execute_as(Some(self.worker), Some(self));
        self = seat.expect("a wait inside a task ends with a seat");
        if let Some(log) = &mut self.log {
            log.end(done.failed());
        }
        self.serve(scheduler, done.context());
        (self.streak, self.has_unreported_tasks) = (self.streak + 1, true);

        let Self { retired, local, worker, kept_successors, .. } = &mut *self;
        let mut successors = SuccessorChoice::new(scheduler, local, kept_successors);
        done.finish(Some(*worker), retired, |task| successors.add(task));
        let next = successors.choose(retired.owner());
        if let Some(group) = retired.owner()
            && let Some(progress) = group.progress()
        {
            progress.after_task(group, local.context.has_urgent_task());
        }
        (self, next)
    }

    /// Queues the tasks that a submitter on this seat has made ready.
    #[inline(always)]
    pub(in crate::schedule) fn push_submitted(
        &mut self,
        scheduler: &Scheduler,
        group: &TaskGroup,
        ready: &mut Vec<Ready>,
    ) {
        if !group.home().has_member(self.worker) {
            return ready.drain(..).for_each(|task| scheduler.queue(task));
        }
        self.serve(scheduler, group.home());
        let mut queued = false;
        for task in ready.drain(..) {
            if task.is_plain_in(group.home()) {
                self.local.push(task);
                queued = true;
            } else {
                // The backlog keeps tasks in the order of submission, which is the one that needs the least memory.
                scheduler.enqueue((!task.takes_memory()).then_some(&mut self.local), task);
            }
        }
        if queued {
            scheduler.announce(group.home(), Some(group));
        }
    }
}
