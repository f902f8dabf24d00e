//! Telling a forked child from its parent. A child has copies of its parent's objects, but none of its other threads, so
//! a lock that one of those held is never released.

use std::{
    marker::PhantomData,
    ptr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
};

use super::error::{Error, ErrorKind};

/// It rises in the child at each fork, from the first process that asked on.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made. Comparing it takes one load, where comparing process ids takes a system call.
#[derive(Clone, Copy)]
pub(crate) struct Process(usize);

impl Process {
    pub(crate) fn current() -> Self {
        #[cfg(unix)]
        {
            use std::sync::atomic::{AtomicBool, Ordering::Release};

            extern "C" fn count_fork() {
                FORKS.fetch_add(1, Relaxed);
            }

            // A child could inherit a `Once` that is in progress. Two threads may both add the handler here, which does no harm.
            static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
            if !HAS_HANDLER.load(Acquire) {
                // SAFETY: the handler only adds to an atomic, which is allowed in a child.
                unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
                HAS_HANDLER.store(true, Release);
            }
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller is in a child that was forked from this process.
    #[inline]
    pub(crate) fn has_forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<(), Error> {
        let fault =
            "the runtime was started before a fork, and its threads are not in this process; start a new one here";
        if self.has_forked() { Err(Error::new(ErrorKind::StaleHandle, fault)) } else { Ok(()) }
    }
}

/// A mutex for a static. A forked child gets a new one, and so never waits for a thread of its parent.
pub(crate) struct PerProcess<T> {
    /// It is null, or comes from a box that is never freed.
    latest: AtomicPtr<(Process, Mutex<T>)>,
    first_value: fn(Option<&T>) -> T,
    shares: PhantomData<Mutex<T>>,
}

impl<T> PerProcess<T> {
    /// `first_value` is called in each process. It is shown the parent's value, unless that was locked at the fork.
    pub(crate) const fn new(first_value: fn(Option<&T>) -> T) -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), first_value, shares: PhantomData }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        loop {
            let latest = self.latest.load(Acquire);
            // SAFETY: a box that has been stored there is never freed, and is only ever shared.
            let parents = match unsafe { latest.as_ref() } {
                Some((process, mutex)) if !process.has_forked() => {
                    return mutex.lock().unwrap_or_else(PoisonError::into_inner);
                }
                inherited => inherited.and_then(|(_, mutex)| mutex.try_lock().ok()),
            };
            let own = Box::into_raw(Box::new((Process::current(), Mutex::new((self.first_value)(parents.as_deref())))));
            if self.latest.compare_exchange(latest, own, AcqRel, Acquire).is_err() {
                // SAFETY: the box was made just above, and no other thread has seen it.
                drop(unsafe { Box::from_raw(own) });
            }
        }
    }
}
