//! A pool thread that runs tasks on a reserved seat, in place of a waiting task that may not run them on its own thread.
//!
//! It brings the seat back when it runs out of tasks. If the wait ends first, the task *recalls* it, and goes on with that seat
//! or with any other that is free sooner. Either way no third thread gets the seat while the task has none.

use std::{mem, sync::Arc};

use super::{
    Seat,
    group::{Ready, TaskGroup},
    initialisation::Lenders,
    pool::{Claimant, Want},
    reservation::run_within,
    waiter::Goal,
};
use crate::base::{Mutex, Parker};

/// One trip of a reserved seat to a stand-in and back.
pub(super) struct Errand {
    group: Arc<TaskGroup>,
    lenders: Lenders,
    /// This lock is taken before the pool's.
    state: Mutex<ErrandState>,
}

enum ErrandState {
    Away,
    Back(Seat),
    /// The task has claimed a seat, for this parker.
    Recalled(Arc<Parker<Seat>>),
}

impl Errand {
    /// Hands the seat to a pool thread, which begins with the task `first`. Gives both back if there is no thread.
    pub(super) fn start(group: &Arc<TaskGroup>, mut seat: Seat, first: Ready) -> Result<Arc<Self>, (Seat, Ready)> {
        let scheduler = group.scheduler();
        let errand = Arc::new(Self {
            group: group.clone(),
            lenders: Lenders::of_this_thread(),
            state: Mutex::new(ErrandState::Away),
        });
        seat.set_errand(errand.clone(), first);
        if let Some(seat) = scheduler.pool.delegate(seat.worker(), seat)
            && let Err(mut seat) = scheduler.threads.spawn_spare(scheduler, seat)
        {
            let (_, first) = seat.take_errand().expect("no thread has had the seat");
            return Err((seat, first));
        }
        Ok(errand)
    }

    /// The stand-in's part. Its `thread` is idle afterwards.
    pub(super) fn run(&self, seat: Seat, first: Ready, thread: &Arc<Parker<Seat>>) {
        let scheduler = self.group.scheduler();
        let (seat, _) =
            self.lenders.lend(|| run_within(seat, &self.group, Some(first), self, |_| scheduler.settings.spin));
        scheduler.pool.list_as_idle(thread, seat.worker());
        let mut state = self.state.lock();
        if let ErrandState::Recalled(claimant) = &*state {
            if let Some(seat) = scheduler.pool.meet_claim(claimant, seat.worker(), seat) {
                scheduler.release(seat);
            }
        } else {
            *state = ErrandState::Back(seat);
            drop(state);
            self.group.parker().unpark();
        }
    }

    /// The seat, if the stand-in has brought it back.
    pub(super) fn take_returned_seat(&self) -> Option<Seat> {
        Self::take_from(&mut self.state.lock())
    }

    fn take_from(state: &mut ErrandState) -> Option<Seat> {
        match mem::replace(state, ErrandState::Away) {
            ErrandState::Back(seat) => Some(seat),
            ErrandState::Away | ErrandState::Recalled(_) => None,
        }
    }

    /// Waits for the seat, or for another that the task wants.
    pub(super) fn recall(&self, want: Want) -> Seat {
        let (scheduler, mut state) = (self.group.scheduler(), self.state.lock());
        if let Some(seat) = Self::take_from(&mut state) {
            return seat;
        }
        let parker = Arc::new(Parker::new());
        *state = ErrandState::Recalled(parker.clone());
        let seat = scheduler.pool.claim(&parker, Claimant::Task, want);
        drop(state);
        scheduler.await_claimed_seat(seat, &parker)
    }
}

/// A stand-in can't tell which tasks the wait needs, so it runs them all.
impl Goal for Errand {
    fn is_reached(&self, _unflushed: usize, idle: bool) -> bool {
        idle && self.group.completions().unfinished() == 0 || matches!(*self.state.lock(), ErrandState::Recalled(_))
    }

    fn needs(&self, _task: &Ready) -> bool {
        true
    }
}
