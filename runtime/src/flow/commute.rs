//! Mutual exclusion among tasks that commute.
//!
//! A task takes all its data or none, under one lock, so no cycle can form, and a task that can't run stands in
//! nobody's way. It queues at one busy datum; whoever gives that up tries again on its behalf.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tasklane_core::AccessMode;

use crate::{
    base::Mutex,
    graph::touches,
    schedule::{Ready, Task, TaskGroup},
    task::{Job, SpentJob},
};

/// The keys of the records on which a task commutes.
type Commuted = SmallVec<[usize; 2]>;

fn commuted(job: &dyn Job<TaskGroup>) -> Commuted {
    let mut data = Commuted::new();
    touches(job, |record, mode| data.extend((mode == AccessMode::Commute).then(|| record.key())));
    data
}

/// The data that are busy.
type Busy = FxHashMap<usize, Lock>;

struct Lock {
    /// The sequence number of the task that has it.
    holder: u64,
    queue: VecDeque<(Ready, Commuted)>,
}

#[derive(Default)]
pub(crate) struct CommuteLocks(Mutex<Busy>);

impl CommuteLocks {
    /// Gives the task back if it now has its locks, and otherwise keeps it.
    pub(super) fn lock(&self, task: Ready) -> Option<Ready> {
        let data = commuted(task.job());
        try_lock(&mut self.0.lock(), task, data)
    }

    /// Gives up the locks of a task that has been executed, and returns the tasks that now have theirs. Those that no worker
    /// would come for are returned without, to ask again when they run.
    pub(super) fn unlock(&self, job: &SpentJob<'_, TaskGroup>) -> SmallVec<[Ready; 2]> {
        self.pass_on(commuted(job.get()))
    }

    /// [`unlock`](Self::unlock) for a task that has yet to run.
    pub(super) fn revoke(&self, task: &Ready) -> SmallVec<[Ready; 2]> {
        task.revoke_locks();
        self.pass_on(commuted(task.job()))
    }

    pub(super) fn visit_waiters(&self, holder: &Task, visit: &mut dyn FnMut(&Task)) {
        for lock in self.0.lock().values().filter(|lock| lock.holder == holder.sequence()) {
            lock.queue.iter().for_each(|(task, _)| visit(task));
        }
    }

    fn pass_on(&self, data: Commuted) -> SmallVec<[Ready; 2]> {
        let busy = &mut *self.0.lock();
        let queues: SmallVec<[_; 2]> = data.iter().filter_map(|datum| busy.remove_entry(datum)).collect();
        let mut next = SmallVec::new();
        for (datum, Lock { mut queue, .. }) in queues {
            while !busy.contains_key(&datum)
                && let Some((task, data)) = queue.pop_front()
            {
                let is_obstructed =
                    task.owner().scheduler().obstacle_to(task.context(), task.placement(), task.tie()).is_some();
                next.extend(if is_obstructed { Some(task) } else { try_lock(busy, task, data) });
            }
            if let Some(Lock { queue: newcomers, .. }) = busy.get_mut(&datum) {
                queue.append(newcomers);
                *newcomers = queue;
            }
        }
        next
    }
}

fn try_lock(busy: &mut Busy, task: Ready, data: Commuted) -> Option<Ready> {
    if let Some(taken) = data.iter().copied().find(|datum| busy.contains_key(datum)) {
        busy.get_mut(&taken).expect("it was found just now").queue.push_back((task, data));
        return None;
    }
    busy.extend(data.iter().map(|&datum| (datum, Lock { holder: task.sequence(), queue: VecDeque::new() })));
    // SAFETY: its data are now busy, and are freed only by `unlock`, which takes its spent job, or by `revoke`.
    unsafe { task.grant_locks() };
    Some(task)
}
