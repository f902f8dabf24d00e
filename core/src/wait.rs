use crate::Backoff;

/// How a thread waits for a count to fall. Implement it to wait on an interrupt, or on an RTOS's primitive.
pub trait Wait: Default {
    /// The state in which nobody waits.
    #[cfg(not(loom))]
    const UNUSED: Self;

    /// Returns once `done` has returned true. Whoever makes it true then calls [`wake`](Self::wake) with a count
    /// below `level`, and that call must not be missed.
    fn wait(&self, level: usize, done: impl FnMut() -> bool);

    /// Makes every waiter whose level is above `count` look again.
    fn wake(&self, count: usize);
}

/// [`Sleep`](crate::Sleep) with the `std` feature, and [`Spin`] without.
#[cfg(feature = "std")]
pub type DefaultWait = crate::Sleep;
/// `Sleep` with the `std` feature, and [`Spin`] without.
#[cfg(not(feature = "std"))]
pub type DefaultWait = Spin;

/// Waits by polling, with [`Backoff`]. Waking costs nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spin;

impl Wait for Spin {
    #[cfg(not(loom))]
    const UNUSED: Self = Self;

    fn wait(&self, _level: usize, mut done: impl FnMut() -> bool) {
        let mut backoff = Backoff::new();
        while !done() {
            backoff.snooze();
        }
    }

    #[inline]
    fn wake(&self, _count: usize) {}
}
