//! What one thread sleeps on. A ring is remembered, so it doesn't matter whether it comes before the sleep or after.

use super::{
    sync::Mutex,
    thread::{Condvar, Instant, now},
};

/// A wake-up, which may bring a seat `S` with it.
pub(crate) struct Parker<S> {
    state: Mutex<ParkState<S>>,
    sound: Condvar,
}

struct ParkState<S> {
    rung: bool,
    /// Saves a system call when nobody is listening.
    sleeping: bool,
    seat: Option<S>,
}

impl<S> Parker<S> {
    pub(crate) fn new() -> Self {
        Self { state: Mutex::new(ParkState { rung: false, sleeping: false, seat: None }), sound: Condvar::default() }
    }

    pub(crate) fn unpark(&self) {
        self.deliver(None).into_iter().for_each(PendingWake::wake);
    }

    /// Rings, and leaves waking the sleeper to the caller, who may have a lock to let go of first.
    pub(crate) fn deliver(&self, seat: Option<S>) -> Option<PendingWake<'_>> {
        let mut state = self.state.lock();
        state.rung = true;
        if seat.is_some() {
            assert!(state.seat.is_none(), "a thread asks for one seat at a time");
            state.seat = seat;
        }
        state.sleeping.then_some(PendingWake(&self.sound))
    }

    /// Sleeps until a ring or the deadline.
    pub(crate) fn park(&self, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        let mut has_dozed = false;
        while !state.rung && !has_dozed && deadline.is_none_or(|deadline| now() < deadline) {
            state.sleeping = true;
            (state, has_dozed) = self.sound.wait(&self.state, state, deadline);
        }
        (state.rung, state.sleeping) = (false, false);
    }

    /// The deadline for a sleeper that wants to look around by `until`, although no ring should be missing.
    pub(crate) fn soft_deadline(&self, until: Option<Instant>) -> Option<Instant> {
        self.sound.soft_deadline(until)
    }

    pub(crate) fn take_seat(&self) -> Option<S> {
        self.state.lock().seat.take()
    }
}

#[must_use]
pub(crate) struct PendingWake<'a>(&'a Condvar);

impl PendingWake<'_> {
    pub(crate) fn wake(self) {
        self.0.notify();
    }
}
