//! The predicted work that one device, or the cores of one context, have been given.

use std::sync::Arc;

use super::{
    model::Trial,
    queued_work::{QueuedWork, Work},
};
use crate::base::{Instant, Mutex, now};

#[derive(Default)]
pub(crate) struct BookedWork(Mutex<Bookings>);

#[derive(Default)]
struct Bookings {
    queued: QueuedWork,
    started: Work,
    /// When a task last started or finished, or the first was booked.
    progress: Option<Instant>,
}

impl Bookings {
    /// The seconds until a seat should be free. They are negative if that is overdue.
    fn due(&self, seats: usize, now: Instant) -> f64 {
        let since = self.progress.map_or(0.0, |progress| now.saturating_duration_since(progress).as_secs_f64());
        self.started.seconds / self.started.tasks.clamp(1, seats) as f64 - since
    }
}

impl BookedWork {
    pub(super) fn has_queue(&self) -> bool {
        !self.0.lock().queued.is_empty()
    }

    /// Started tasks, and those that would go before one of this priority.
    pub(super) fn tasks_before(&self, priority: i32) -> usize {
        let state = self.0.lock();
        state.started.tasks + state.queued.at_least(priority).tasks
    }

    /// Whether tasks are queued, and have seen nothing start or finish for this many seconds longer than was predicted.
    pub(super) fn is_stalled(&self, seconds: f64, seats: usize) -> bool {
        let state = self.0.lock();
        !state.queued.is_empty() && state.due(seats, now()) < -seconds
    }

    /// The seconds until a task of this priority would start.
    ///
    /// Work that is overdue is expected to take as long again. That covers what isn't booked, such as plain tasks that
    /// are keeping the cores busy.
    pub(super) fn wait(&self, priority: i32, seats: usize, now: Instant) -> f64 {
        let state = self.0.lock();
        let (Bookings { queued, started, .. }, due) = (&*state, state.due(seats, now));
        let before = queued.at_least(priority);
        match before.tasks + started.tasks < seats {
            true if queued.is_empty() => 0.0,
            true => (-due).max(0.0),
            false => before.seconds / seats as f64 + due.abs(),
        }
    }

    pub(super) fn book(self: &Arc<Self>, priority: i32, seconds: f64, trial: Option<Trial>) -> Booking {
        let state = &mut *self.0.lock();
        if state.queued.is_empty() && state.started.tasks == 0 {
            state.progress = Some(now());
        }
        state.queued.add(priority, seconds);
        Booking { load: self.clone(), queued: Some(priority), seconds, trial }
    }
}

/// One task's share of a load, until this is dropped.
pub(crate) struct Booking {
    load: Arc<BookedWork>,
    /// Its priority, until it starts.
    queued: Option<i32>,
    seconds: f64,
    trial: Option<Trial>,
}

impl Booking {
    pub(super) fn seconds(&self) -> f64 {
        self.seconds
    }

    pub(super) fn is_trial(&self) -> bool {
        self.trial.is_some()
    }

    pub(super) fn start(&mut self) {
        if let Some(priority) = self.queued.take() {
            let state = &mut *self.load.0.lock();
            state.queued.remove(priority, self.seconds);
            // A device takes several at once, and starting the later ones says nothing of the first.
            if state.started.tasks == 0 {
                state.progress = Some(now());
            }
            state.started.add(self.seconds);
        }
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        let state = &mut *self.load.0.lock();
        match self.queued {
            Some(priority) => state.queued.remove(priority, self.seconds),
            None => {
                state.started.remove(self.seconds);
                state.progress = Some(now());
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_wait_counts_the_work_that_would_go_first_shared_among_the_seats() {
        let (load, start) = (Arc::<BookedWork>::default(), now());
        let mut bookings: Vec<_> =
            [(0, 10.0), (0, 10.0), (0, 30.0), (5, 4.0), (-1, 99.0)].map(|(p, s)| load.book(p, s, None)).into();
        bookings[..2].iter_mut().for_each(Booking::start);
        assert_eq!([0, 5, 6].map(|priority| load.wait(priority, 2, start)), [27.0, 12.0, 10.0]);
        assert_eq!(load.wait(0, 5, start), 0.0);
        assert!(load.wait(6, 2, start + Duration::from_secs(100)) > 80.0);
        bookings.clear();
        assert_eq!(load.wait(0, 1, start + Duration::from_secs(100)), 0.0);
    }
}
