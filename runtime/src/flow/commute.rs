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
    schedule::{Ready, TaskGroup},
    task::{Job, SpentJob},
};

/// The keys of the records on which a task commutes.
type Commuted = SmallVec<[usize; 2]>;

fn commuted(job: &dyn Job<TaskGroup>) -> Commuted {
    let mut data = Commuted::new();
    touches(job, |record, mode| data.extend((mode == AccessMode::Commute).then(|| record.key())));
    data
}

/// The data that are busy, each with the tasks queued at it.
type Busy = FxHashMap<usize, VecDeque<(Ready, Commuted)>>;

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
        let (data, busy) = (commuted(job.get()), &mut *self.0.lock());
        let queues: SmallVec<[_; 2]> = data.iter().filter_map(|datum| busy.remove_entry(datum)).collect();
        let mut next = SmallVec::new();
        for (datum, mut queue) in queues {
            while !busy.contains_key(&datum)
                && let Some((task, data)) = queue.pop_front()
            {
                let is_obstructed =
                    task.owner().scheduler().obstacle_to(task.context(), task.placement(), task.tie()).is_some();
                next.extend(if is_obstructed { Some(task) } else { try_lock(busy, task, data) });
            }
            if let Some(newcomers) = busy.get_mut(&datum) {
                queue.append(newcomers);
                *newcomers = queue;
            }
        }
        next
    }
}

fn try_lock(busy: &mut Busy, task: Ready, data: Commuted) -> Option<Ready> {
    if let Some(&taken) = data.iter().find(|datum| busy.contains_key(datum)) {
        busy.entry(taken).or_default().push_back((task, data));
        return None;
    }
    busy.extend(data.iter().map(|&datum| (datum, VecDeque::new())));
    // SAFETY: its data are now busy, and only `unlock` frees them, which takes its spent job.
    unsafe { task.grant_locks() };
    Some(task)
}
