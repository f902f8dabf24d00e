//! The loop of a pool thread, and the steps that it shares with a waiter.

use std::sync::Arc;

use super::{LocalQueue, WorkerState};
use crate::{
    base::{Builtin, Parker},
    schedule::{
        Scheduler, Seat,
        backlog::Filter,
        backoff::{self, BusyPeriod, IdleBackoff},
        group::Ready,
        hooks::URGENT,
    },
    task::Fate,
};

/// How many tasks a worker runs from its newest work before it serves older work once, so that nothing starves.
pub(crate) const STREAK: u32 = 64;

impl Scheduler {
    /// Runs tasks, starting as a searcher, until there are none or the seat is wanted.
    pub(in crate::schedule) fn work(&self, mut seat: Seat, thread: &Arc<Parker<Seat>>) {
        let mut filter = Filter::all_of(None);
        let (mut search, mut busy, mut next) = (Some(IdleBackoff::default()), BusyPeriod::default(), None);
        self.pin_thread(&seat);
        while !self.pool.wants_back(seat.worker) {
            self.refresh(&mut seat);
            if search.is_some() {
                self.let_shuffles_fill(&seat);
            } else if seat.has_other_contexts()
                && let Some(other) = seat.due()
            {
                next.take().into_iter().for_each(|task| self.requeue(Some(&mut seat.local), task));
                self.switch_context(&mut seat, other);
            }
            if seat.streak >= STREAK {
                seat.streak = 0;
                self.serve_older(&mut seat, &mut next, &mut filter);
            }
            if next.is_none() && seat.is_member() {
                next = seat.local.deque.newest();
                if next.is_none() && busy.end_had_tiny_tasks() && self.lending.has_guests_in(&seat.local.context) {
                    self.flush(&mut seat);
                    backoff::let_submitter_lead(self.settings.spin);
                }
            }

            next = self.find(&mut seat, next, &mut filter).or_else(|| self.find_elsewhere(&mut seat));
            // After the task is found, so that one submitted during a pause can't slip through.
            if self.pool.is_paused() {
                break;
            } else if let Some(task) = next {
                if search.take().is_some() {
                    self.end_search(&mut seat);
                }
                busy.count_task();
                (seat, next) = self.run(seat, task);
            } else {
                self.flush(&mut seat);
                if let Some(group) = seat.retired.owner() {
                    group.poll_progress();
                }
                let backoff = search.get_or_insert_with(|| {
                    self.become_idle(&mut seat);
                    self.pool.start_searching(seat.worker);
                    IdleBackoff::default()
                });
                if !backoff.pause(self.settings.spin) {
                    break;
                }
            }
        }
        next.into_iter().for_each(|task| self.requeue(Some(&mut seat.local), task));
        self.vacate(seat, Some(thread));
    }

    fn end_search(&self, seat: &mut WorkerState) {
        self.pool.stop_searching(seat.worker);
        self.idle_clocks.set_idle(seat.worker, false);
        if self.pool.has_free_seat() {
            // After the fence, so that it knows of every context whose pushers have counted on it.
            self.refresh(seat);
            self.wake_for_work(seat.contexts());
        }
    }

    /// A worker that took each task as it came would leave nothing to shuffle.
    fn let_shuffles_fill(&self, seat: &WorkerState) {
        let mut shuffles = seat.contexts().filter(|context| matches!(context.order, Builtin::Shuffle { .. }));
        if let Some(context) = shuffles.find(|context| context.queues.backlog.has_tasks()) {
            backoff::await_end_of_growth(|| context.queues.backlog.len());
        }
    }

    /// Puts an older task before the next one.
    pub(in crate::schedule) fn serve_older(
        &self,
        seat: &mut WorkerState,
        next: &mut Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) {
        if seat.is_member() && seat.local.context.order == Builtin::WorkStealing {
            let LocalQueue { context, deque, .. } = &mut seat.local;
            let older = context.queues.take_from_backlog(deque, filter, 0).or_else(|| context.queues.oldest(deque));
            self.prefer(seat, older, next);
        }
    }

    /// Makes `better`, if there is one, the next task, and queues the one that it displaces.
    #[inline]
    fn prefer(&self, seat: &mut WorkerState, better: Option<Ready>, next: &mut Option<Ready>) {
        if let Some(better) = better {
            match next.replace(better) {
                Some(displaced) => self.requeue(Some(&mut seat.local), displaced),
                // A batch is in no queue while it moves, so a searcher may have missed it.
                None => self.recheck_queues_of([&*seat.local.context]),
            }
        }
    }

    /// Claims the best task of the seat's context: an urgent one, the one handed on, its own, the backlog's,
    /// a stolen one, one of negative priority, and last the choice of the user's policy. Tied ones take turns with these.
    #[inline(always)]
    pub(in crate::schedule) fn find(
        &self,
        seat: &mut WorkerState,
        mut next: Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) -> Option<Ready> {
        let queues = &seat.local.context.queues;
        if next.is_none() || queues.backlog.reaches(1) || queues.tied_to(seat.worker).is_some() {
            next = self.search(seat, next, filter);
        }
        let task = next?;
        if seat.is_member() {
            return Some(task);
        }
        self.requeue(Some(&mut seat.local), task);
        None
    }

    #[inline(never)]
    fn search(
        &self,
        seat: &mut WorkerState,
        mut next: Option<Ready>,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
    ) -> Option<Ready> {
        if !seat.is_member() {
            return next;
        }
        let LocalQueue { context, deque, .. } = &mut seat.local;
        let above = next.as_ref().map_or(0, |task| task.priority()).saturating_add(1);
        let tied = context.queues.tied_to(seat.worker).filter(|tied| {
            let lead = tied.top() - context.queues.backlog.top().max(i64::from(above) - 1);
            seat.favours_ties ^= lead == 0;
            lead > 0 || lead == 0 && !seat.favours_ties
        });
        let tied = tied.and_then(|tied| tied.take(filter, i32::MIN).pop());
        let urgent = tied.or_else(|| context.queues.take_from_backlog(deque, filter, above));
        self.prefer(seat, urgent, &mut next);

        let WorkerState { local: LocalQueue { context, deque, .. }, victims, worker, .. } = seat;
        next.or_else(|| deque.newest()).or_else(|| {
            let queues = &context.queues;
            let task = queues.take_from_backlog(deque, filter, 0).or_else(|| queues.steal(deque, victims));
            let task = task.or_else(|| queues.take_from_backlog(deque, filter, i32::MIN));
            let task =
                task.or_else(|| Some(context.orphans()?.take(filter, i32::MIN).pop()?.with_fate(Fate::ContextDeleted)));
            let user_policy = context
                .user_policy
                .as_ref()
                .filter(|policy| task.is_none() && filter.group.is_none() && policy.may_have_task_for(*worker));
            let task = task.or_else(|| user_policy?.pop(*worker, &context.members));
            let task = task.or_else(|| queues.tied_to(*worker)?.take(filter, i32::MIN).pop());
            if user_policy.is_some_and(|policy| policy.is_stuck()) {
                self.pool.wake_waiters();
            }
            // A batch is in no queue while it moves, and a policy may have kept a task for another worker.
            if task.is_some() || user_policy.is_some() {
                self.recheck_queues_of([&**context]);
            }
            task
        })
    }

    fn find_elsewhere(&self, seat: &mut WorkerState) -> Option<Ready> {
        let other = seat.has_other_contexts().then(|| seat.alternative())??;
        self.switch_context(seat, other);
        self.find(seat, None, &mut Filter::all_of(None))
    }

    /// Runs a task, and hands on the earliest of the successors that it made ready, where the context allows. The seat
    /// that comes back is another if the task gave this one up to wait.
    #[inline(always)]
    pub(in crate::schedule) fn run(&self, mut seat: Seat, task: Ready) -> (Seat, Option<Ready>) {
        let Some(task) = task.acquire() else { return (seat, None) };
        seat.retired.prepare_for(&task);
        task.begin(seat.worker);
        if let Some(log) = &mut seat.log {
            log.begin((task.owner().id(), task.sequence()), 0);
        }
        let (done, seat) = task.execute_as(Some(seat.worker), Some(seat));
        let mut seat = seat.expect("a wait inside a task ends with a seat");
        if let Some(log) = &mut seat.log {
            log.end(done.failed());
        }
        self.serve(&mut seat, done.context());
        (seat.streak, seat.has_unreported_tasks) = (seat.streak + 1, true);

        let (WorkerState { retired, local, worker, .. }, mut next, mut queued) = (&mut *seat, None, false);
        done.finish(Some(*worker), retired, |task| {
            if !task.is_plain_in(&local.context) {
                self.enqueue(Some(local), task);
            } else if let Some(later) = next.replace(task) {
                local.context.queues.push(&mut local.deque, later);
                queued = true;
            }
        });
        if queued {
            self.announce(&local.context);
        }
        if let Some(group) = retired.owner()
            && let Some(progress) = group.progress()
        {
            progress.after_task(group, local.context.queues.backlog.reaches(URGENT));
        }
        (seat, next)
    }
}
