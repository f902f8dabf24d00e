//! Looking at a task from any thread, for as long as it is unfinished.

use std::{ops::Deref, ptr::NonNull};

use super::{block::Task, job::Owner};

/// A reference to a task that gives no right to it. Until the task has been launched, its state is `Finished`.
pub(crate) struct Tracked<O: Owner>(NonNull<Task<O>>);

// SAFETY: the task's owner and context are `Sync`, and the rest that a `&Task` shows is atomic or read-only.
unsafe impl<O: Owner> Send for Tracked<O> {}

impl<O: Owner> Tracked<O> {
    /// # Safety
    ///
    /// The task has been written, and the result is dropped before the task is counted as finished.
    pub(super) unsafe fn new(task: NonNull<Task<O>>) -> Self {
        Self(task)
    }
}

impl<O: Owner> Deref for Tracked<O> {
    type Target = Task<O>;

    fn deref(&self) -> &Task<O> {
        // SAFETY: the task has yet to be counted as finished, so its block and its context are valid.
        unsafe { self.0.as_ref() }
    }
}
