//! Sleeping without a lost wake-up.
//!
//! A sleeper publishes its level and then looks at the count; a waker changes the count and then looks at the level.
//! With a fence between the two steps on both sides, at least one sees the other. The sleeper holds the lock from
//! publishing until it sleeps, so a waker that saw the level can't notify too soon.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{
    sync::PoisonError,
    time::{Duration, Instant},
};

use crate::{
    Backoff, Wait,
    sync::{AtomicUsize, Condvar, Mutex, constructor, fence},
};

/// Waits by polling briefly and then sleeping. Waking takes a lock only when a sleeper's level has been passed.
#[derive(Debug)]
pub struct Sleep {
    /// The highest level that a sleeper waits for, or 0. Written under `lock`.
    level: AtomicUsize,
    lock: Mutex<()>,
    fallen: Condvar,
}

impl Sleep {
    constructor! {
        const fn new() -> Self {
            Self { level: AtomicUsize::new(0), lock: Mutex::new(()), fallen: Condvar::new() }
        }
    }

    /// [`Wait::wait`] that returns false once `limit` has passed.
    pub(crate) fn wait_for(&self, level: usize, limit: Option<Duration>, mut done: impl FnMut() -> bool) -> bool {
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut backoff = Backoff::new();
        while !backoff.is_exhausted() && deadline.is_none() {
            if done() {
                return true;
            }
            backoff.snooze();
        }

        let mut guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            self.level.store(level.max(self.level.load(Relaxed)), Relaxed);
            fence(SeqCst);
            if done() {
                return true;
            }
            guard = match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                None => self.fallen.wait(guard).unwrap_or_else(PoisonError::into_inner),
                Some(Duration::ZERO) => return false,
                Some(left) => self.fallen.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0,
            };
        }
    }

    #[cold]
    fn wake_all(&self) {
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.level.store(0, Relaxed);
        drop(guard);
        self.fallen.notify_all();
    }
}

impl Default for Sleep {
    fn default() -> Self {
        Self::new()
    }
}

impl Wait for Sleep {
    #[cfg(not(loom))]
    const UNUSED: Self = Self::new();

    fn wait(&self, level: usize, done: impl FnMut() -> bool) {
        self.wait_for(level, None, done);
    }

    #[inline]
    fn wake(&self, count: usize) {
        fence(SeqCst);
        if count < self.level.load(Relaxed) {
            self.wake_all();
        }
    }
}
