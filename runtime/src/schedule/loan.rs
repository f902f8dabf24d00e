//! Holding seats for code that isn't a task.

use std::{cell::RefCell, mem};

use tasklane_collections::WorkerSet;
use tasklane_core::WorkerId;

use super::{Scheduler, Seat, pool::Want, running::SeatRelease};
use crate::base::{Affinity, Error, ErrorKind};

thread_local! {
    /// The scheduler whose seats this thread holds, and which they are. It needs no destructor, so it can always be
    /// read.
    static LOAN: RefCell<Option<(u64, WorkerSet)>> = const { RefCell::new(None) };
}

/// Whether this thread holds a loan. If so, it runs no tasks, since they would mistake the loan for their own.
pub(crate) fn is_held() -> bool {
    LOAN.with_borrow(Option::is_some)
}

pub(super) fn is_held_from(scheduler: &Scheduler) -> bool {
    LOAN.with_borrow(|loan| loan.as_ref().is_some_and(|(id, _)| *id == scheduler.id))
}

/// Whether this thread has lent this worker.
pub(crate) fn includes(scheduler: &Scheduler, worker: WorkerId) -> bool {
    LOAN.with_borrow(|loan| loan.as_ref().is_some_and(|(id, workers)| *id == scheduler.id && workers.contains(worker)))
}

/// Gives the seats back when it is dropped, and then regains the calling task's own.
pub(crate) struct Seats<'a> {
    scheduler: &'a Scheduler,
    seats: Vec<Seat>,
    _affinity: Option<Affinity>,
    _released: SeatRelease,
}

impl<'a> Seats<'a> {
    /// Waits for the seats of these workers, which are in rising order. Each thread starts with none and takes them in
    /// that order, so two loans can't wait for each other.
    pub(super) fn hold(scheduler: &'a Scheduler, workers: &[WorkerId]) -> Result<Self, Error> {
        if is_held() {
            let message =
                "lend() was called inside lend(), which could deadlock; lend one context that has all the workers";
            return Err(Error::new(ErrorKind::Deadlock, message));
        }
        scheduler.return_borrowed_seat();
        let (_released, held) = (SeatRelease::begin(), WorkerSet::new());
        let seats = workers.iter().map(|&worker| {
            _ = held.insert(worker);
            scheduler.await_seat(Want { among: None, or: Some(worker) })
        });
        let seats = seats.collect();
        LOAN.set(Some((scheduler.id, held)));
        let cpus = workers.iter().filter_map(|&worker| scheduler.cpu(worker));
        let _affinity = scheduler.settings.pin.then(|| Affinity::confine(cpus));
        Ok(Self { scheduler, seats, _affinity, _released })
    }
}

impl Drop for Seats<'_> {
    fn drop(&mut self) {
        LOAN.set(None);
        if self.scheduler.has_forked() {
            // A free seat would get a thread here, and run the parent's tasks.
            mem::forget(mem::take(&mut self.seats));
        }
        self.seats.drain(..).for_each(|seat| self.scheduler.release(seat));
    }
}
