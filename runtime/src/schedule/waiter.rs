//! A thread that waits for a group, and runs the group's tasks meanwhile.
//!
//! It runs only what its wait needs, in the group's own context: anything else could be long, or could itself wait for
//! this thread. When it meets other work, or has none, it gives its seat to the pool and sleeps.

use std::{sync::Arc, time::Duration};

use tasklane_core::WorkerId;

use super::{
    Seat,
    backlog::Filter,
    backoff::IdleBackoff,
    group::{Ready, TaskGroup},
    guest,
    hooks::PROGRESS_SPIN,
    loan,
    obstacle::POLL_PERIOD,
    pool::{Claimant, WakeEpoch, Want},
    running::{self, SeatRelease},
    seat::STREAK,
};
use crate::base::{Affinity, Instant, after, earliest};

/// What a wait is for.
pub(crate) trait Goal {
    /// Whether the wait is over, given that `unflushed` more tasks have finished than the group has heard of. A waiter
    /// that is `idle` may settle for less.
    fn is_reached(&self, unflushed: usize, idle: bool) -> bool;

    /// Whether this task, of the group or of one nested in it, brings the goal nearer.
    fn needs(&self, task: &Ready) -> bool;
}

pub(crate) struct Waiter<'a> {
    group: &'a Arc<TaskGroup>,
    seat: Option<Seat>,
    /// The worker that it came as, if it came with the seat of a task, and so must leave with one.
    origin: Option<WorkerId>,
    /// Whether it would take a seat to help.
    eager: bool,
    /// Whether it may run tasks.
    helps: bool,
    /// Whether more submissions are sure to follow.
    resumes: bool,
    /// It was read before the wait's last step, so that a wake-up of the waiters since then isn't missed.
    wake_epoch: WakeEpoch,
    /// The CPU mask to restore, for a guest that has been pinned.
    affinity: Option<Affinity>,
    /// If the caller is a task of another runtime, this frees its seat there meanwhile.
    _released: SeatRelease,
}

/// Why a waiter has stopped running tasks.
enum Stop {
    Reached,
    Idle,
    /// Other groups need the seat.
    Contested,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(group: &'a Arc<TaskGroup>, helps: bool, resumes: bool) -> Self {
        let mut own = running::take_seat(group.scheduler());
        if let Some(log) = own.as_mut().and_then(|seat| seat.log()) {
            log.suspend();
        }
        let (origin, _released) = (own.as_ref().map(|seat| seat.worker()), SeatRelease::begin());
        let (seat, helps) = (
            own.or_else(|| guest::unshelve(group.scheduler())),
            helps && !group.defers_to_policy() && !loan::is_held(),
        );
        let eager = helps && origin.is_none() && !guest::is_borrowing_suspended();
        Self {
            group,
            seat,
            origin,
            eager,
            helps,
            resumes,
            wake_epoch: group.scheduler().wake_epoch(),
            affinity: None,
            _released,
        }
    }

    fn want(&self) -> Want {
        Want { among: Some(self.group.home().clone()), or: None }
    }

    /// Runs tasks for as long as it can. Returns true, keeping its seat, if that reached the goal.
    fn run_tasks(&mut self, goal: &impl Goal) -> bool {
        let scheduler = &**self.group.scheduler();
        if let Some(outsider) = self.seat.take_if(|seat| !self.group.home().has_member(seat.worker())) {
            scheduler.release(outsider);
        }
        if self.seat.is_none() && self.helps && (self.eager || scheduler.threads.are_short()) {
            self.seat = scheduler.pool.take(&self.want()).map(|seat| scheduler.occupy(seat));
        }
        let Some(seat) = self.seat.take() else { return false };
        self.eager = false;
        let (mut seat, stop) = if self.helps { self.work(seat, goal) } else { (seat, Stop::Idle) };
        match stop {
            Stop::Reached => {
                seat.flush(scheduler);
                self.seat = Some(seat);
                return true;
            }
            Stop::Contested if self.origin.is_none() => guest::suspend_borrowing(),
            Stop::Contested | Stop::Idle => {}
        }
        scheduler.release(seat);
        false
    }

    fn work(&mut self, mut seat: Seat, goal: &impl Goal) -> (Seat, Stop) {
        let (group, scheduler, is_guest) = (&**self.group, &**self.group.scheduler(), self.origin.is_none());
        if is_guest && scheduler.settings.pin {
            self.affinity.get_or_insert_with(Affinity::save);
        }
        seat.pin_thread(scheduler);
        seat.serve(scheduler, group.home());
        let (home, backlog) = (&**group.home(), group.home().backlog());
        let has_others =
            |seat: &Seat| backlog.has_tasks_besides_those_of(group) || home.has_task_tied_to(seat.worker());
        let mut filter = Filter { group: Some(group), overtakes: !is_guest, wanted: |task: &Ready| goal.needs(task) };
        let (mut backoff, mut next) = (None, None);
        let stop = loop {
            if goal.is_reached(seat.unflushed(group), false) {
                break Stop::Reached;
            }
            // A guest gives way to any other work. A task gives way only to other contexts, as its worker would.
            if !is_guest && let Some(other) = seat.context_to_yield_to(scheduler) {
                seat.put_back(scheduler, next.take());
                seat.switch_context(scheduler, other);
                break Stop::Contested;
            } else if is_guest && seat.is_contested(scheduler) {
                break Stop::Contested;
            } else if is_guest && seat.end_streak() {
                if has_others(&seat) {
                    break Stop::Contested;
                }
                // The oldest task is left to a spare worker if there is one, in case it is slow.
                if scheduler.pool.spare(home.members()).next().is_none() {
                    seat.serve_older(scheduler, &mut next, &mut filter);
                }
            }

            let task = seat.find(scheduler, next.take(), &mut filter);
            if scheduler.pool.is_paused() {
                next = task;
                break Stop::Idle;
            }
            match task {
                Some(task) if task.owner().is_within(group) && goal.needs(&task) => {
                    (seat, next) = seat.run(scheduler, task);
                    backoff = None;
                }
                Some(task) => {
                    let foreign = !task.owner().is_within(group);
                    scheduler.queue_again(task);
                    if foreign && !backlog.has_tasks_of(group) {
                        break Stop::Contested;
                    }
                }
                None => {
                    seat.flush(scheduler);
                    let had_tasks = backlog.has_tasks();
                    group.poll_progress();
                    if goal.is_reached(0, true) {
                        break Stop::Reached;
                    } else if !seat.is_member() {
                        break Stop::Idle;
                    } else if seat.is_contested(scheduler) || has_others(&seat) {
                        break Stop::Contested;
                    }
                    // With tasks queued that it won't run, it stays only for the first short spins.
                    let spin = scheduler.settings.spin.max(if group.progress().is_some() {
                        PROGRESS_SPIN
                    } else {
                        Duration::ZERO
                    });
                    let limit = if had_tasks { Duration::ZERO } else { spin };
                    if !backoff.get_or_insert_with(IdleBackoff::default).pause(limit) {
                        break Stop::Idle;
                    }
                }
            }
        };
        seat.put_back(scheduler, next);
        (seat, stop)
    }
}

impl Waiter<'_> {
    /// Runs tasks for as long as it can. It comes before each step of the wait.
    /// Returns true, keeping its seat, if that reached the goal.
    pub(crate) fn work_toward(&mut self, goal: &impl Goal) -> bool {
        let scheduler = self.group.scheduler();
        let is_reached = self.run_tasks(goal);
        if !is_reached && scheduler.is_paused_by_this_thread() {
            // This makes the tasks that are waiting say whether the pause holds them back.
            scheduler.wake_waiters();
        }
        self.wake_epoch = scheduler.wake_epoch();
        is_reached
    }

    /// Sleeps until the group's parker is unparked, the deadline passes, or the waiters have been woken since it last
    /// worked. If it has yet to help, it asks for a seat meanwhile.
    pub(crate) fn park(&mut self, deadline: Option<Instant>) {
        let wake_epoch = self.wake_epoch;
        let (scheduler, parker) = (&**self.group.scheduler(), self.group.parker());
        // With no thread to be had for its work, it has to look for itself.
        let retry = scheduler.threads.are_short().then(|| after(POLL_PERIOD)).flatten();
        let deadline = earliest([deadline, retry]);
        if self.origin.is_some() {
            scheduler.threads.count_waiting(true);
            scheduler.pool.block(parker, wake_epoch, deadline);
            return scheduler.threads.count_waiting(false);
        } else if !self.eager || scheduler.is_paused() {
            return scheduler.pool.block(parker, wake_epoch, deadline);
        }
        let seat = scheduler.pool.claim(parker, Claimant::Guest, self.want()).or_else(|| {
            scheduler.pool.block(parker, wake_epoch, deadline);
            scheduler.pool.withdraw(parker)
        });
        self.seat = seat.map(|seat| scheduler.occupy(seat));
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let scheduler = &**self.group.scheduler();
        match (self.seat.take(), self.origin) {
            (seat, Some(origin)) => running::resume(scheduler, seat, origin),
            // If it goes off to do something else, its next task must not have to wait for the watcher.
            (Some(seat), None)
                if self.resumes || scheduler.pool.spare(self.group.home().members()).next().is_some() =>
            {
                guest::shelve(scheduler, seat, STREAK);
            }
            (Some(seat), None) => scheduler.release(seat),
            (None, None) => {}
        }
    }
}
