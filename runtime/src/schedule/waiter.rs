//! A thread that waits for a flow, and runs the flow's tasks meanwhile.
//!
//! It runs only what its wait needs: anything else could be long, or could itself wait for this thread. When it meets
//! other work, or has none, it gives its seat to the pool and sleeps.

use std::{ptr, sync::Arc, time::Duration};

use super::{
    Scheduler, Seat,
    backlog::Batch,
    guest,
    patience::Patience,
    pool::Claimant,
    queues::Filter,
    running::{self, Absence},
    worker::STREAK,
};
use crate::{
    flow::shared::Shared,
    platform::{Instant, after},
    task::{block::Ready, retired::Retired},
};

/// How often a waiter looks for itself when no thread could be started to do its work.
const RETRY: Duration = Duration::from_millis(1);

/// What a wait is for.
pub(crate) trait Goal {
    /// `unflushed` more tasks have finished than the flow has heard of. A waiter that is `idle` may settle for less.
    fn is_reached(&self, unflushed: usize, idle: bool) -> bool;

    /// Whether this task, of the flow or of one nested in it, brings the goal nearer.
    fn needs(&self, task: &Ready) -> bool;
}

pub(crate) struct Waiter<'a> {
    flow: &'a Arc<Shared>,
    seat: Option<Seat>,
    /// Whether it came with the seat of a task, and so must leave with one.
    in_task: bool,
    /// Whether it would take a seat to help.
    eager: bool,
    helps: bool,
    /// A task of another runtime leaves that one's seat free.
    _absence: Absence,
}

enum Stop {
    Reached,
    Idle,
    /// Other flows need the seat.
    Crowded,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(flow: &'a Arc<Shared>, helps: bool) -> Self {
        let own = running::take_seat(&flow.scheduler);
        let (in_task, _absence) = (own.is_some(), Absence::begin());
        let seat = own.or_else(|| flow.scheduler.unshelve());
        let eager = helps && seat.is_none() && !guest::is_shy();
        Self { flow, seat, in_task, eager, helps, _absence }
    }

    /// Runs tasks for as long as it can. Returns true, keeping its seat, if that reached the goal.
    pub(crate) fn help(&mut self, goal: &impl Goal) -> bool {
        let scheduler = &*self.flow.scheduler;
        if self.seat.is_none() && self.helps && (self.eager || scheduler.threads.are_short()) {
            self.seat = scheduler.pool.take();
        }
        let Some(seat) = self.seat.take() else { return false };
        self.eager = false;
        let (mut seat, stop) = if self.helps { self.work(seat, goal) } else { (seat, Stop::Idle) };
        match stop {
            Stop::Reached => {
                seat.retired.flush();
                self.seat = Some(seat);
                return true;
            }
            Stop::Crowded if !self.in_task => guest::become_shy(),
            Stop::Crowded | Stop::Idle => {}
        }
        scheduler.release(seat);
        false
    }

    fn work(&self, mut seat: Seat, goal: &impl Goal) -> (Seat, Stop) {
        let (flow, scheduler) = (&**self.flow, &*self.flow.scheduler);
        let queues = &scheduler.queues;
        let mut filter = Filter { flow: Some(self.flow), wanted: |task: &Ready| goal.needs(task) };
        let mut patience = None;
        let mut next = None;
        let stop = loop {
            if goal.is_reached(seat.retired.count(flow), false) {
                break Stop::Reached;
            }
            // A task keeps its seat until it ends, as any other task does. A guest has to share.
            if seat.streak >= STREAK && !self.in_task {
                seat.streak = 0;
                if scheduler.pool.is_claimed_by_task() || queues.backlog.has_others(flow) {
                    break Stop::Crowded;
                }
                // The oldest task is left to a spare worker if there is one, in case it is slow.
                if !scheduler.pool.has_spare_worker() {
                    let older = queues.draw(&mut seat, &mut filter, 0).or_else(|| queues.oldest(&seat));
                    scheduler.prefer(&mut seat, older, &mut next);
                }
            }

            let task = scheduler.find(&mut seat, next.take(), &mut filter);
            if scheduler.pool.is_paused() {
                next = task;
                break Stop::Idle;
            }
            match task {
                Some(task) if task.flow().is_within(flow) && goal.needs(&task) => {
                    (seat, next) = scheduler.run(seat, task);
                    patience = None;
                }
                Some(task) => {
                    let foreign = !task.flow().is_within(flow);
                    scheduler.post(task);
                    if foreign && !queues.backlog.reaches(Some(flow), i32::MIN) {
                        break Stop::Crowded;
                    }
                }
                None => {
                    seat.retired.flush();
                    if goal.is_reached(0, true) {
                        break Stop::Reached;
                    } else if scheduler.pool.is_claimed_by_task() || queues.backlog.has_others(flow) {
                        break Stop::Crowded;
                    }
                    // With tasks queued that it won't run, it stays only for the first short spins.
                    let unwanted = queues.backlog.reaches(Some(flow), i32::MIN);
                    let limit = if unwanted { Duration::ZERO } else { scheduler.settings.spin };
                    if !patience.get_or_insert_with(Patience::default).pause(limit) {
                        break Stop::Idle;
                    }
                }
            }
        };
        if let Some(task) = next {
            queues.push(&mut seat.deque, task);
            scheduler.announce();
        }
        (seat, stop)
    }

    /// Sleeps until the flow's bell rings, the deadline passes, or the runtime is no longer as `paused` says. If it has
    /// yet to help, it asks for a seat meanwhile.
    pub(crate) fn sleep(&mut self, paused: bool, deadline: Option<Instant>) {
        let (scheduler, bell) = (&*self.flow.scheduler, &self.flow.bell);
        let retry = scheduler.threads.are_short().then(|| after(RETRY)).flatten();
        let deadline = deadline.into_iter().chain(retry).min();
        if !self.eager || paused {
            return scheduler.pool.block(bell, paused, deadline);
        }
        self.seat = scheduler.pool.claim(bell, Claimant::Guest).or_else(|| {
            scheduler.pool.block(bell, paused, deadline);
            scheduler.pool.withdraw(bell)
        });
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let scheduler = &*self.flow.scheduler;
        match (self.seat.take(), self.in_task) {
            (seat, true) => running::put_seat(seat.unwrap_or_else(|| scheduler.regain_seat())),
            (Some(seat), false) => scheduler.shelve(seat, STREAK),
            (None, false) => {}
        }
    }
}

/// What a waiter can do while the runtime is paused, and no worker will come.
impl Scheduler {
    /// Whether a task that the goal needs is ready, and held back.
    pub(crate) fn is_holding_back(&self, flow: &Shared, goal: &impl Goal) -> bool {
        self.queues.sweep();
        self.look_back();
        self.queues.backlog.any(|task| task.flow().is_within(flow) && goal.needs(task))
    }

    /// Drops the ready tasks of a cancelled flow, which takes no seat since no body runs.
    pub(crate) fn discard(&self, flow: &Arc<Shared>) {
        assert!(flow.is_cancelled() && ptr::eq(&*flow.scheduler, self));
        self.queues.sweep();
        let (mut tasks, mut retired) = (Batch::new(), Retired::default());
        loop {
            if tasks.is_empty() {
                self.queues.backlog.take(Some(flow), i32::MIN, |_| true, &mut tasks);
            }
            let Some(task) = tasks.pop() else { break };
            if let Some(task) = task.take_turn() {
                running::execute(task, None).0.finish(&mut retired, |task| tasks.push(task));
            }
        }
        retired.flush();
        self.look_back();
    }
}
