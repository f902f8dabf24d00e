//! Finding the tasks that can't start before a running one has finished.

use rustc_hash::FxHashSet;

use super::{block::Task, job::Owner, state::TaskKind};

/// The contexts of some unfinished tasks, and of all the user's tasks that follow those, directly or not.
#[derive(Default, PartialEq)]
pub(crate) struct Dependants {
    /// These two are addresses, to compare and not to follow.
    tasks: FxHashSet<usize>,
    contexts: FxHashSet<usize>,
}

impl Dependants {
    /// Adds a task, and those that have been submitted behind it so far.
    pub(crate) fn add<O: Owner>(&mut self, task: &Task<O>) {
        let mut open = vec![task];
        while let Some(task) = open.pop() {
            if !self.tasks.insert(std::ptr::from_ref(task).addr()) {
                continue;
            } else if task.links().traits().kind() == TaskKind::User {
                self.contexts.insert(task.context_address());
            }
            let mut successors = task.links().successors();
            // SAFETY: the caller's reference comes from a right to its task, which is therefore unfinished. So is every task
            // behind it, and none of their edges has been released.
            while let Some(edge) = unsafe { successors.next() } {
                // SAFETY: the successor is unfinished, so its block is in use.
                open.push(unsafe { edge.task.cast().as_ref() });
            }
        }
    }

    /// Whether any of the tasks is of the context at this address.
    pub(crate) fn include_one_of(&self, context: usize) -> bool {
        self.contexts.contains(&context)
    }
}
