//! Which tasks a submitter at its bound dares to run.
//!
//! While it runs one it submits nothing, so a slow one would stop the stream. It can't know which are slow, but the odd
//! one out is the likeliest: it leaves the first task that it meets from each place in the source to the other workers.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::task::ready::Ready;

#[derive(Default)]
pub(super) struct Kinds {
    /// The flow and the sequence number of the first task that was met of each kind.
    firsts: RefCell<FxHashMap<usize, (u64, u64)>>,
}

impl Kinds {
    #[inline]
    pub(super) fn is_familiar(&self, task: &Ready) -> bool {
        task.is_chore() || self.look_up(task)
    }

    #[inline]
    fn look_up(&self, task: &Ready) -> bool {
        let this = (task.flow().id, task.identity().sequence);
        *self.firsts.borrow_mut().entry(task.kind()).or_insert(this) != this
    }
}
