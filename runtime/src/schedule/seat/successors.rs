//! Which of the tasks that a worker has just made ready it runs next, and where the others go.
//!
//! The order keeps memory down. A release comes first, then the earliest task that takes no memory, and then the earliest
//! that [takes some](Ready::takes_memory). The rest of those go to the backlog, and so behind all that is on the deque.

use super::LocalQueue;
use crate::schedule::{
    Scheduler,
    group::{Ready, TaskGroup},
};

/// A seat keeps room for this many successors, which is more than most tasks have.
const KEPT_CAPACITY: usize = 64;

/// The choice among one task's successors. They are added latest first.
pub(super) struct SuccessorChoice<'a> {
    scheduler: &'a Scheduler,
    local: &'a mut LocalQueue,
    earliest: Option<Ready>,
    /// Whether any has gone on the deque.
    has_pushed: bool,
    /// The releases, and the tasks that take memory. The list is the seat's, and is empty between tasks.
    kept: &'a mut Vec<Ready>,
}

impl<'a> SuccessorChoice<'a> {
    #[inline(always)]
    pub(super) fn new(scheduler: &'a Scheduler, local: &'a mut LocalQueue, kept: &'a mut Vec<Ready>) -> Self {
        Self { scheduler, local, earliest: None, has_pushed: false, kept }
    }

    #[inline(always)]
    pub(super) fn add(&mut self, task: Ready) {
        let is_plain = task.is_plain_in(&self.local.context);
        let plain = if is_plain { Some(task) } else { keep_or_queue(self.scheduler, self.local, self.kept, task) };
        if let Some(later) = plain.and_then(|task| self.earliest.replace(task)) {
            self.local.push(later);
            self.has_pushed = true;
        }
    }

    /// Returns the task to run next, once the others are queued and have been announced.
    #[inline(always)]
    pub(super) fn choose(self, group: Option<&TaskGroup>) -> Option<Ready> {
        let Self { scheduler, local, earliest, has_pushed, kept } = self;
        if has_pushed {
            scheduler.announce(&local.context, group);
        }
        if kept.is_empty() { earliest } else { choose_among_kept(scheduler, local, kept, earliest) }
    }
}

/// Returns a task that isn't plain if it can be treated as a plain one after all.
#[inline(never)]
fn keep_or_queue(scheduler: &Scheduler, local: &mut LocalQueue, kept: &mut Vec<Ready>, task: Ready) -> Option<Ready> {
    let is_local = task.is_local_to(&local.context);
    if is_local && !task.takes_memory() {
        return Some(task);
    } else if is_local || task.is_release() && local.is_in(task.context()) {
        kept.push(task);
    } else {
        scheduler.enqueue(Some(local), task);
    }
    None
}

#[inline(never)]
fn choose_among_kept(
    scheduler: &Scheduler,
    local: &mut LocalQueue,
    kept: &mut Vec<Ready>,
    mut next: Option<Ready>,
) -> Option<Ready> {
    let mut release = None;
    for task in kept.drain(..).rev() {
        let place = if task.is_release() { &mut release } else { &mut next };
        match place {
            None => *place = Some(task),
            Some(_) => scheduler.queue(task),
        }
    }
    kept.shrink_to(KEPT_CAPACITY);
    // A destructor may take any time, so other workers must be able to steal the task that a release displaces.
    if let Some(displaced) = next.take_if(|_| release.is_some()) {
        scheduler.requeue(Some(local), displaced);
    }
    release.or(next)
}
