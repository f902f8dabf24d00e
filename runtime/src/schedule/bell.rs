//! What one thread sleeps on. A ring is remembered, so it doesn't matter whether it comes before the sleep or after.

use crate::platform::{Condvar, Instant, Mutex, now};

/// A wake-up, which may bring a seat `S` with it.
pub(crate) struct Bell<S> {
    state: Mutex<State<S>>,
    sound: Condvar,
}

struct State<S> {
    rung: bool,
    /// Saves a system call when nobody is listening.
    sleeping: bool,
    seat: Option<S>,
}

impl<S> Bell<S> {
    pub(crate) fn new() -> Self {
        Self { state: Mutex::new(State { rung: false, sleeping: false, seat: None }), sound: Condvar::default() }
    }

    pub(crate) fn ring(&self) {
        self.deliver(None).into_iter().for_each(Sleeper::wake);
    }

    /// Rings, and leaves waking the sleeper to the caller, who may have a lock to let go of first.
    pub(super) fn deliver(&self, seat: Option<S>) -> Option<Sleeper<'_>> {
        let mut state = self.state.lock();
        state.rung = true;
        if seat.is_some() {
            assert!(state.seat.is_none(), "a thread asks for one seat at a time");
            state.seat = seat;
        }
        state.sleeping.then_some(Sleeper(&self.sound))
    }

    /// Sleeps until a ring or the deadline.
    pub(crate) fn sleep(&self, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        let mut has_dozed = false;
        while !state.rung && !has_dozed && deadline.is_none_or(|deadline| now() < deadline) {
            state.sleeping = true;
            (state, has_dozed) = self.sound.wait(&self.state, state, deadline);
        }
        (state.rung, state.sleeping) = (false, false);
    }

    /// The deadline for a sleeper that wants to look around by `until`, although no ring should be missing.
    pub(crate) fn doze(&self, until: Option<Instant>) -> Option<Instant> {
        self.sound.doze(until)
    }

    pub(super) fn take_seat(&self) -> Option<S> {
        self.state.lock().seat.take()
    }
}

#[must_use]
pub(super) struct Sleeper<'a>(&'a Condvar);

impl Sleeper<'_> {
    pub(super) fn wake(self) {
        self.0.notify();
    }
}
