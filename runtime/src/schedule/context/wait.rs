//! Waiting for all of a context's tasks.
//!
//! A worker notifies a context's waiters when it stops running its tasks. It and a waiter each write, fence and read,
//! as in the pool, so either the waiter sees the last task counted, or a worker that sees it counted also sees the
//! waiter.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    time::Duration,
};

use super::state::ContextState;
use crate::{
    base::{Deadline, Error, ErrorKind, Instant, Mutex, Parker, Wait, WaitStep, after, block_on, now},
    schedule::{
        Scheduler,
        group::Ready,
        hooks::Placement,
        obstacle::{Obstacle, POLL_PERIOD},
        running::{self, SeatRelease},
        threads::LONGEST_SHORTAGE,
    },
};

/// The threads that wait for all of a context's tasks.
#[derive(Default)]
pub(crate) struct ContextWaiters {
    parkers: Mutex<Vec<Arc<Parker<()>>>>,
    /// Their number, which can be read without the lock.
    len: AtomicUsize,
}

impl ContextWaiters {
    fn add(&self, parker: &Arc<Parker<()>>) {
        self.parkers.lock().push(parker.clone());
        self.len.fetch_add(1, Relaxed);
        fence(SeqCst);
    }

    fn remove(&self, parker: &Arc<Parker<()>>) {
        self.len.fetch_sub(1, Relaxed);
        self.parkers.lock().retain(|other| !Arc::ptr_eq(other, parker));
    }

    /// Wakes them all if the wait `is_over`. That is asked only if there are any.
    pub(super) fn wake_if(&self, is_over: impl FnOnce() -> bool) {
        fence(SeqCst);
        if self.len.load(Relaxed) != 0 && is_over() {
            self.parkers.lock().iter().for_each(|parker| parker.unpark());
        }
    }
}

impl ContextState {
    /// Waits until it has no unfinished task.
    pub(super) fn wait(&self, scheduler: &Scheduler, limit: Option<Duration>) -> Result<(), Error> {
        scheduler.check_process()?;
        self.check_outside()?;
        scheduler.return_borrowed_seat();
        if self.unfinished() == 0 {
            return Ok(());
        }
        let (_released, parker) = (SeatRelease::begin(), Arc::new(Parker::new()));
        self.waiters().add(&parker);

        let deadline = Deadline::after(limit);
        let mut wait =
            ContextWait { scheduler, context: self, deadline, parker: &parker, period: POLL_PERIOD, starved: None };
        let outcome = block_on(&mut wait, &*parker, deadline);
        scheduler.task_waits.leave();
        self.waiters().remove(&parker);
        outcome
    }

    /// The error for a wait that this very thread keeps from ending.
    pub(super) fn self_deadlock(&self, scheduler: &Scheduler) -> Option<Error> {
        let needs_cores = || self.has_no_devices() || self.queues().backlogs().any(|backlog| backlog.any(is_for_cores));
        let is_lent = |tie| scheduler.obstacle(self, tie) == Some(Obstacle::Lent) && needs_cores();
        let cause = if scheduler.is_paused_by_this_thread() {
            "paused the runtime; resume it first"
        } else if is_lent(None) || scheduler.workers().any(|worker| self.has_ties(worker) && is_lent(Some(worker))) {
            "lent its workers; let lend() return first"
        } else {
            return None;
        };
        Some(Error::new(
            ErrorKind::Deadlock,
            format!("waited for context {:?} on the thread that has {cause}", self.name()),
        ))
    }

    /// Fails if a task of this context can't finish before the calling task does.
    pub(super) fn check_outside(&self) -> Result<(), Error> {
        if !running::is_in(self) {
            return Ok(());
        }
        let message = format!(
            "a task waited for its own context {:?}, which can't finish before it does; wait from outside the context",
            self.name()
        );
        Err(Error::new(ErrorKind::Deadlock, message))
    }
}

fn is_for_cores(task: &Ready) -> bool {
    task.placement() == Placement::Cores
}

/// A wait for all of a context's tasks.
struct ContextWait<'a> {
    scheduler: &'a Scheduler,
    context: &'a ContextState,
    deadline: Deadline,
    parker: &'a Parker<()>,
    /// How long a task sleeps before it looks for a deadlock again. It doubles up to a second.
    period: Duration,
    /// While threads are short: how many tasks have finished, and since when that has been so.
    starved: Option<(u64, Instant)>,
}

impl ContextWait<'_> {
    /// Asks again for a thread that was refused. Fails if the context's tasks are going nowhere for lack of one.
    fn check_for_threads(&mut self) -> Result<(), Error> {
        self.scheduler.recheck_queues();
        let shortage = self.scheduler.thread_shortage().filter(|_| self.context.ready() > 0);
        let (_, finished) = self.context.counts().totals();
        self.starved.take_if(|&mut (before, _)| shortage.is_none() || before != finished);
        let mut is_long = || now() - self.starved.get_or_insert_with(|| (finished, now())).1 >= LONGEST_SHORTAGE;
        shortage.filter(|_| is_long()).map_or(Ok(()), Err)
    }
}

impl Wait for ContextWait<'_> {
    type Output = ();

    fn poll(&mut self) -> Result<WaitStep<()>, Error> {
        if self.context.unfinished() == 0 {
            return Ok(WaitStep::Done(()));
        }
        let lacks_threads = self.scheduler.threads.are_short();
        if lacks_threads {
            self.check_for_threads()?;
        }
        if self.deadline.can_expire() {
            return Ok(WaitStep::Pending(lacks_threads.then(|| after(POLL_PERIOD)).flatten()));
        } else if let Some(deadlock) = self.context.self_deadlock(self.scheduler) {
            return Err(deadlock);
        }
        self.scheduler.task_waits.enter(self.context)?;
        // Nothing tells a thread that has lent workers when a task comes to need them, nor a task when another comes to follow it.
        Ok(WaitStep::Pending(if lacks_threads || self.scheduler.is_lent_by_this_thread() {
            after(POLL_PERIOD)
        } else if running::current_frame() != 0 {
            self.period = Duration::from_secs(1).min(2 * self.period);
            self.parker.soft_deadline(after(self.period))
        } else {
            None
        }))
    }

    fn timed_out(&mut self, limit: Duration) -> String {
        format!(
            "timed out after {limit:?} with {}{}",
            self.scheduler.describe_unfinished(self.context),
            self.scheduler.running_tasks()
        )
    }
}
