use std::time::Duration;

use tasklane_core::Backoff;

use crate::platform::{Instant, now};

/// How long a thread with nothing to do goes on looking.
#[derive(Default)]
pub(super) struct Patience {
    backoff: Backoff,
    /// Unset during the first short spins, which mostly end before reading the clock would pay.
    since: Option<Instant>,
}

impl Patience {
    /// Pauses briefly, or returns false if it is time to sleep.
    pub(super) fn pause(&mut self, limit: Duration) -> bool {
        if !self.backoff.is_spinning() {
            let now = now();
            if now - *self.since.get_or_insert(now) >= limit {
                return false;
            }
        }
        self.backoff.snooze();
        true
    }
}
