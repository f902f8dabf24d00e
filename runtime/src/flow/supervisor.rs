//! What a flow does for its tasks on the workers' threads: it gets them their data, and keeps their failures.

use std::{any::Any, sync::Arc};

use crossbeam_utils::CachePadded;

use super::{commute::CommuteLocks, failure::FailureLog};
use crate::{
    base::{Error, Mutex, MutexGuard},
    data::Permit,
    graph::{Merge, prefetch_to_host, touches, undo_writes},
    schedule::{Ready, Supervisor, Task, TaskGroup},
    task::{Job, Needs, SpentJob, State},
};

#[derive(Default)]
pub(super) struct FlowSupervisor {
    locks: CachePadded<CommuteLocks>,
    failures: Mutex<FailureLog>,
}

impl FlowSupervisor {
    pub(super) fn failures_of(group: &TaskGroup) -> MutexGuard<'_, FailureLog> {
        let this: &Self = (group.supervisor() as &dyn Any).downcast_ref().expect("every group is a flow's");
        this.failures.lock()
    }
}

impl Supervisor for FlowSupervisor {
    fn prefetch(&self, task: &Ready) {
        prefetch_to_host(task);
    }

    fn acquire(&self, task: Ready) -> Option<Ready> {
        let mut making = None;
        if task.needs(Needs::INITIALISER) {
            touches(task.job(), |record, _| making = making.take().or_else(|| record.making()));
        }
        match making {
            // The task has yet to start, so it can wait without a thread.
            Some(making) => {
                making.set_aside(task);
                None
            }
            None if task.state() == State::Unlocked => self.locks.lock(task),
            None => Some(task),
        }
    }

    fn unlock(&self, task: &Task, job: &SpentJob<'_, TaskGroup>) {
        for next in self.locks.unlock(job) {
            task.owner().scheduler().queue_again(next);
        }
    }

    fn revoke_locks(&self, task: &Ready) {
        for next in self.locks.revoke(task) {
            task.owner().scheduler().queue_again(next);
        }
    }

    fn visit_lock_waiters(&self, holder: &Task, visit: &mut dyn FnMut(&Task)) {
        self.locks.visit_waiters(holder, visit);
    }

    fn skips(&self, task: &Task, job: &dyn Job<TaskGroup>) -> bool {
        self.failures.lock().skips(task, job)
    }

    #[cold]
    fn failed(&self, task: &Task, job: Option<&dyn Job<TaskGroup>>, error: Error) {
        if let Some(job) = job {
            // SAFETY: the scheduler reports a failure with its job while it executes the task, once the body is over.
            unsafe { undo_writes(job) };
        }
        let displaced = self.failures.lock().record(task, job, error);
        // It may hold an error of the user's, whose destructor must run outside the lock.
        drop(displaced);
    }
}

/// The body of the task that closes an access group.
pub(super) fn close_access_group(
    group: &TaskGroup,
    datum: Permit<'_>,
    merge: Option<Arc<dyn Merge>>,
    is_cut: bool,
) -> Result<(), Error> {
    if !is_cut {
        group.poison_if_tainted(datum.record());
    }
    match merge {
        Some(merge) if group.check_poison(datum.record()).is_ok() && !group.is_dry() => merge.merge_into(datum),
        _ => Ok(()),
    }
}
