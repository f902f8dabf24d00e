//! When a thread with nothing to do looks again.

use std::time::Duration;

use tasklane_core::Backoff;

use crate::base::{Instant, now, simulation};

/// Tasks that take less than this, cache misses and all, cost more to hand over one by one than to run.
const TINY_TASK: Duration = Duration::from_nanos(700);
/// Time for a submitter to get a hundred or so tasks ahead. Tuned on `graph` with empty tasks.
const LEAD: Duration = Duration::from_micros(20);

/// How long a thread with nothing to do goes on looking.
#[derive(Default)]
pub(crate) struct IdleBackoff {
    backoff: Backoff,
    /// Unset during the first short spins, which mostly end before reading the clock would pay.
    since: Option<Instant>,
}

impl IdleBackoff {
    /// Pauses briefly, or returns false if it is time to sleep.
    pub(super) fn pause(&mut self, limit: Duration) -> bool {
        if simulation::is_on() {
            return false;
        } else if !self.backoff.is_spinning() {
            let now = now();
            if now - *self.since.get_or_insert(now) >= limit {
                return false;
            }
        }
        self.backoff.snooze();
        true
    }
}

/// The tasks that a worker has run since it last had none of its own.
#[derive(Default)]
pub(crate) struct BusyPeriod {
    began: Option<Instant>,
    tasks: u32,
}

impl BusyPeriod {
    #[inline]
    pub(super) fn count_task(&mut self) {
        self.began.get_or_insert_with(now);
        self.tasks = self.tasks.saturating_add(1);
    }

    /// Ends the period. Returns whether it had tasks and they were tiny on average.
    pub(super) fn end_had_tiny_tasks(&mut self) -> bool {
        let Self { began, tasks } = std::mem::take(self);
        began.is_some_and(|began| now() - began < TINY_TASK * tasks)
    }
}

/// Stays away from the queues for a moment. A worker that follows a submitter closely takes every cache line that the
/// submitter is about to write, which halves the speed of both.
pub(crate) fn let_submitter_lead(limit: Duration) {
    let mut backoff = IdleBackoff::default();
    while backoff.pause(LEAD.min(limit)) {}
}

/// Waits until a queue has stopped growing, for a millisecond at most.
pub(crate) fn await_end_of_growth(len: impl Fn() -> usize) {
    for _ in 0..10 {
        let (before, mut backoff) = (len(), IdleBackoff::default());
        while backoff.pause(Duration::from_micros(100)) {}
        if len() <= before {
            return;
        }
    }
}
