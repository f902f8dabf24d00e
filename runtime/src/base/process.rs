//! Telling a forked child from its parent. A child has copies of its parent's objects, but none of its other threads, so
//! a lock that one of those held is never released.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::error::{Error, ErrorKind};

/// How many forks lie between the first process that asked and this one.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made. Comparing it takes one load, where comparing process ids takes a system call.
#[derive(Clone, Copy)]
pub(crate) struct Process(usize);

impl Process {
    pub(crate) fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn count_fork() {
                FORKS.fetch_add(1, Relaxed);
            }

            static HANDLER: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only adds to an atomic, which is allowed in a child.
            HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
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
