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
    task::{Job, Ready},
};

/// The keys of the records on which a task commutes.
pub(crate) type Commuted = SmallVec<[usize; 2]>;

pub(crate) fn commuted(job: &dyn Job) -> Commuted {
    let mut data = Commuted::new();
    job.touches(&mut |record, mode| data.extend((mode == AccessMode::Commute).then(|| record.key())));
    data
}

/// The data that are busy, each with the tasks queued at it.
type Busy = FxHashMap<usize, VecDeque<(Ready, Commuted)>>;

#[derive(Default)]
pub(crate) struct Turns(Mutex<Busy>);

impl Turns {
    /// Gives the task back if it has its turn, and otherwise keeps it.
    pub(crate) fn take(&self, task: Ready, data: Commuted) -> Option<Ready> {
        attempt(&mut self.0.lock(), task, data)
    }

    /// Ends a turn, and returns the tasks whose turn it now is. Those that no worker would come for are returned without
    /// a turn, to ask again when they run.
    pub(crate) fn give_up(&self, data: &Commuted) -> SmallVec<[Ready; 2]> {
        let busy = &mut *self.0.lock();
        let queues: SmallVec<[_; 2]> = data.iter().filter_map(|datum| busy.remove_entry(datum)).collect();
        let mut next = SmallVec::new();
        for (datum, mut queue) in queues {
            while !busy.contains_key(&datum)
                && let Some((task, data)) = queue.pop_front()
            {
                let is_obstructed = task.flow().scheduler.obstacle_to(task.context(), task.whereabouts()).is_some();
                next.extend(if is_obstructed { Some(task) } else { attempt(busy, task, data) });
            }
            if let Some(newcomers) = busy.get_mut(&datum) {
                queue.append(newcomers);
                *newcomers = queue;
            }
        }
        next
    }
}

fn attempt(busy: &mut Busy, task: Ready, data: Commuted) -> Option<Ready> {
    if let Some(&taken) = data.iter().find(|datum| busy.contains_key(datum)) {
        busy.entry(taken).or_default().push_back((task, data));
        return None;
    }
    busy.extend(data.iter().map(|&datum| (datum, VecDeque::new())));
    task.grant_turn();
    Some(task)
}
