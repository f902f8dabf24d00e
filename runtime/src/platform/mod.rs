//! The one seam to the operating system: the clock, blocking and spawning, and the primitives that loom replaces.
//! Running on another notion of time or of threads means changing this module and no other.

pub(crate) mod simulation;
mod thread;

#[cfg(not(loom))]
use std::sync;
use std::sync::{PoisonError, TryLockError};

#[cfg(loom)]
pub(crate) use loom::cell::UnsafeCell;
#[cfg(loom)]
use loom::sync;
#[cfg(target_os = "linux")]
pub(crate) use tasklane_comm::Locals;
pub(crate) use {
    self::thread::{Condvar, JoinHandle, after, now, spawn},
    std::time::Instant,
    sync::{MutexGuard, atomic},
};

/// Elsewhere a process is one rank.
#[cfg(not(target_os = "linux"))]
#[derive(PartialEq)]
pub(crate) struct Locals;

#[cfg(not(target_os = "linux"))]
impl Locals {
    pub(crate) fn current() -> Self {
        Self
    }

    pub(crate) fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        work()
    }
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
