//! Mutual exclusion among tasks that commute. A flow has one [`LockTable`], under one mutex, which decides who runs.

use std::ptr;

use smallvec::SmallVec;
use tasklane_core::AccessMode;

use super::lock_table::{Commuted, Contender, LockTable, Resumed, ResumedTasks};
use crate::{
    base::Mutex,
    graph::touches,
    schedule::{Ready, Task, TaskGroup},
    task::{Job, Needs, SpentJob},
};

fn commuted(job: &dyn Job<TaskGroup>) -> Commuted {
    let mut data = Commuted::new();
    touches(job, |record, mode| data.extend((mode == AccessMode::Commute).then(|| record.key())));
    data.sort_unstable();
    data
}

impl Contender for Ready {
    fn id(&self) -> u64 {
        self.sequence()
    }

    fn is_obstructed(&self) -> bool {
        self.owner().scheduler().obstacle_to(self.context(), self.placement(), self.tie()).is_some()
    }

    fn runs_elsewhere(&self) -> bool {
        self.needs(Needs::TIE | Needs::PLACER) || !ptr::eq(self.context(), &**self.owner().home())
    }

    fn may_be_set_aside(&self) -> bool {
        self.needs(Needs::INITIALISER)
    }
}

#[derive(Default)]
pub(crate) struct CommuteLocks(Mutex<LockTable<Ready>>);

impl CommuteLocks {
    /// Gives the task back if it now has its locks, and otherwise keeps it.
    pub(super) fn lock(&self, task: Ready) -> Option<Ready> {
        let (data, mut resumed) = (commuted(task.job()), ResumedTasks::new());
        let locked = self.0.lock().lock(task, data, &mut resumed);
        queue_again(resumed);
        locked.map(|task| into_ready(Resumed::Locked(task)))
    }

    /// Gives up the locks of a task that has been executed, and returns the tasks that are to be queued. Some of them have
    /// their locks, and the others ask again when they run.
    pub(super) fn unlock(&self, job: &SpentJob<'_, TaskGroup>) -> SmallVec<[Ready; 2]> {
        self.pass_on(commuted(job.get()))
    }

    /// [`unlock`](Self::unlock) for a task that has yet to run.
    pub(super) fn revoke(&self, task: &Ready) -> SmallVec<[Ready; 2]> {
        task.revoke_locks();
        self.pass_on(commuted(task.job()))
    }

    /// Visits the tasks that wait for the locks of one that is itself waiting. A task that has reserved one of those would
    /// hold up the tasks on its other data too, which the holder may be waiting for. So this cancels the reservations.
    pub(super) fn visit_waiters(&self, holder: &Task, visit: &mut dyn FnMut(&Task)) {
        if holder.needs(Needs::LOCKS) {
            let (mut table, mut resumed) = (self.0.lock(), ResumedTasks::new());
            table.cancel_reservations(&mut resumed);
            table.waiters_for(holder.sequence()).for_each(|task| visit(task));
            drop(table);
            queue_again(resumed);
        }
    }

    fn pass_on(&self, data: Commuted) -> SmallVec<[Ready; 2]> {
        let mut resumed = ResumedTasks::new();
        self.0.lock().unlock(data, &mut resumed);
        resumed.into_iter().map(into_ready).collect()
    }
}

/// Takes a task that the table has given back, and marks it if it has its locks.
fn into_ready(resumed: Resumed<Ready>) -> Ready {
    match resumed {
        Resumed::Locked(task) => {
            // SAFETY: the table has given it all its data. They are freed only by `unlock`, which takes its spent job, or
            // by `revoke`.
            unsafe { task.grant_locks() };
            task
        }
        Resumed::Unlocked(task) => task,
    }
}

fn queue_again(resumed: ResumedTasks<Ready>) {
    for task in resumed.into_iter().map(into_ready) {
        task.share_owner().scheduler().queue_again(task);
    }
}
