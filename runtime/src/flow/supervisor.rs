//! What a flow does for its tasks on the workers' threads: it gets them their data, and keeps their failures.

use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use crossbeam_utils::CachePadded;

use super::{budget::Budget, commute::CommuteLocks, failure::FailureLog};
use crate::{
    base::{Error, Mutex, MutexGuard},
    data::{Ledger, Permit},
    graph::{Merge, prefetch_to_host, touches, undo_writes},
    schedule::{Ready, Supervisor, Task, TaskGroup},
    task::{Job, Needs, SpentJob, State, Tracked},
};

/// The order of the tasks that make smaller data than this doesn't matter: a whole window of those takes 4 MiB.
const LARGE: u64 = 4 << 10;

#[derive(Default)]
pub(super) struct FlowSupervisor {
    locks: CachePadded<CommuteLocks>,
    failures: Mutex<FailureLog>,
    /// These two are made when they are first needed.
    ledger: OnceLock<Arc<Ledger>>,
    budget: OnceLock<Box<Budget>>,
}

impl FlowSupervisor {
    pub(super) fn of(group: &TaskGroup) -> &Self {
        (group.supervisor() as &dyn Any).downcast_ref().expect("every group is a flow's")
    }

    pub(super) fn failures_of(group: &TaskGroup) -> MutexGuard<'_, FailureLog> {
        Self::of(group).failures.lock()
    }

    pub(super) fn ledger_of(group: &TaskGroup) -> &Arc<Ledger> {
        Self::of(group).ledger.get_or_init(|| Ledger::new(group.scheduler().trace().cloned()))
    }

    pub(super) fn start_budget(&self, group: &TaskGroup) -> &Budget {
        self.budget.get_or_init(|| Box::new(Budget::new(Self::ledger_of(group).clone())))
    }

    pub(super) fn budget(&self) -> Option<&Budget> {
        self.budget.get().map(|budget| &**budget)
    }

    fn tracker(&self) -> &Budget {
        self.budget().expect("only a flow with a budget tracks its tasks")
    }
}

impl Supervisor for FlowSupervisor {
    fn prefetch(&self, task: &Ready) {
        prefetch_to_host(task);
    }

    fn acquire(&self, mut task: Ready) -> Option<Ready> {
        let mut making = None;
        if task.needs(Needs::INITIALISER) {
            if task.owner().tracks(&task) {
                task = self.tracker().admit(task)?;
            }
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

    fn takes_memory(&self, task: &Ready) -> bool {
        let mut is_large = false;
        touches(task.job(), |record, _| is_large |= record.uncharged().is_some_and(|account| account.bytes() >= LARGE));
        is_large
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

    fn track(&self, task: Tracked<TaskGroup>) {
        self.tracker().track(task);
    }

    fn untrack(&self, task: &Task) {
        self.tracker().untrack(task);
    }

    fn after_finish(&self, group: &TaskGroup) {
        self.tracker().after_finish(group);
    }

    fn note_context_wait(&self, task: &Task) {
        if task.owner().tracks(task) {
            self.tracker().note_context_wait(task);
        }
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
