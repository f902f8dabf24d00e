//! Which tasks a submitter at its bound dares to run.
//!
//! While it runs one it submits nothing, so a slow one would stop the stream. It can't know which are slow, but the odd
//! one out is the likeliest: it leaves the first task that it meets from each place in the source to the other workers.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;

use crate::task::Ready;

#[derive(Default)]
pub(crate) struct FamiliarTasks {
    /// The sequence number of the first task that was met of each kind.
    firsts: RefCell<FxHashMap<usize, u64>>,
    /// The entry that was last looked up.
    last: Cell<(usize, u64)>,
}

impl FamiliarTasks {
    #[inline(always)]
    pub(crate) fn is_familiar(&self, task: &Ready) -> bool {
        if self.last.get().0 != task.kind() {
            self.look_up(task);
        }
        self.last.get().1 != task.identity().sequence
    }

    #[inline(never)]
    fn look_up(&self, task: &Ready) {
        self.last.set((task.kind(), *self.firsts.borrow_mut().entry(task.kind()).or_insert(task.identity().sequence)));
    }
}
