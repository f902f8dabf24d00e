use crate::sync;

/// Steps that spin, each twice as long as the last: 63 pauses in all, a microsecond or two.
const SPINNING_STEPS: u32 = if cfg!(loom) { 0 } else { 6 };
/// Steps in all. The later ones yield, for about as long as a sleep and a wake-up would cost.
const STEPS: u32 = if cfg!(loom) { 0 } else { 32 };

/// Growing pauses for a loop that polls.
///
/// ```
/// # use std::sync::atomic::{AtomicBool, Ordering::Acquire};
/// # let ready = AtomicBool::new(true);
/// let mut backoff = tasklane_core::Backoff::new();
/// while !ready.load(Acquire) {
///     backoff.snooze();
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Backoff {
    step: u32,
}

#[cfg_attr(loom, expect(clippy::absurd_extreme_comparisons, reason = "a model has no steps"))]
impl Backoff {
    /// Starts with the shortest pause.
    pub const fn new() -> Self {
        Self { step: 0 }
    }

    /// Pauses for longer than last time. With `std`, the later pauses offer the core to other threads.
    #[inline]
    pub fn snooze(&mut self) {
        if self.is_spinning() {
            sync::pause(1 << self.step);
        } else {
            sync::give_way();
        }
        self.step = self.step.saturating_add(1);
    }

    /// Whether the next pause is one of the short first ones, which keep the core.
    #[inline]
    pub const fn is_spinning(&self) -> bool {
        self.step < SPINNING_STEPS
    }

    /// Whether polling has gone on for so long that a caller who can sleep should.
    #[inline]
    pub const fn is_exhausted(&self) -> bool {
        self.step >= STEPS
    }
}
