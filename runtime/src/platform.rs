//! The one seam to the operating system: the clock, blocking and spawning, and the primitives that loom replaces.
//! Running on another notion of time or of threads means changing this file and no other.

use std::{
    io,
    sync::{PoisonError, TryLockError},
    time::Duration,
};

#[cfg(not(loom))]
use std::sync;

#[cfg(loom)]
pub(crate) use loom::cell::UnsafeCell;
#[cfg(loom)]
use loom::sync;
pub(crate) use {
    std::{thread::JoinHandle, time::Instant},
    sync::{MutexGuard, atomic},
};

pub(crate) fn now() -> Instant {
    Instant::now()
}

/// The moment `limit` from now, or none if that is beyond the clock's range.
pub(crate) fn after(limit: Duration) -> Option<Instant> {
    now().checked_add(limit)
}

pub(crate) fn spawn(name: &str, stack_size: usize, main: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).stack_size(stack_size).spawn(main)
}

/// Asks for a cache line that will soon be written.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(_address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch reads nothing and never faults, whatever the address. Processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
}

/// Asks for a cache line that will soon be read.
#[inline(always)]
pub(crate) fn prefetch_to_read<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
}

/// A mutex without poisoning: no lock here is held across code that can leave its contents broken.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(sync::Condvar);

impl Condvar {
    pub(crate) fn notify(&self) {
        self.0.notify_one();
    }

    /// Blocks until notified or until the deadline, or less.
    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>, deadline: Option<Instant>) -> MutexGuard<'a, T> {
        match deadline.map(|deadline| deadline.saturating_duration_since(now())) {
            None => self.0.wait(guard).unwrap_or_else(PoisonError::into_inner),
            Some(left) => self.0.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0,
        }
    }
}

/// The standard cell, with the interface through which loom checks each access.
#[cfg(not(loom))]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
