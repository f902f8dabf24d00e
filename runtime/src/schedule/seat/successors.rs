//! Which of the tasks that a worker has just made ready it runs next, and where the others go.
//!
//! The order keeps memory down. A release comes first, then the earliest task that takes no memory, and then the earliest
//! that [takes some](Ready::takes_memory). The rest of those go to the backlog, and so behind all that is on the deque.

use super::LocalQueue;
use crate::schedule::{
    Scheduler,
    group::{Ready, TaskGroup},
};

/// The successors of one task. They are added latest first.
#[derive(Default)]
pub(super) struct Successors {
    earliest: Option<Ready>,
    /// Whether any has gone on the deque.
    has_pushed: bool,
    unusual: Option<Unusual>,
}

#[derive(Default)]
struct Unusual {
    release: Option<Ready>,
    taking_memory: Vec<Ready>,
}

impl Successors {
    #[inline(always)]
    pub(super) fn add(&mut self, scheduler: &Scheduler, local: &mut LocalQueue, task: Ready) {
        if task.is_plain_in(&local.context) {
            self.put_first(local, task);
        } else if let Some(task) = add_unusual(&mut self.unusual, scheduler, local, task) {
            self.put_first(local, task);
        }
    }

    #[inline(always)]
    fn put_first(&mut self, local: &mut LocalQueue, task: Ready) {
        if let Some(later) = self.earliest.replace(task) {
            local.push(later);
            self.has_pushed = true;
        }
    }

    /// Returns the task to run next, once the others are queued and have been announced.
    #[inline(always)]
    pub(super) fn choose(
        mut self,
        scheduler: &Scheduler,
        local: &mut LocalQueue,
        group: Option<&TaskGroup>,
    ) -> Option<Ready> {
        if let Some(Unusual { release, mut taking_memory }) = self.unusual.take() {
            self.earliest = self.earliest.or_else(|| taking_memory.pop());
            taking_memory.into_iter().rev().for_each(|task| scheduler.queue(task));
            // A destructor may take any time, so other workers must be able to steal the task that a release displaces.
            if let Some(release) = release {
                self.put_first(local, release);
            }
        }
        if self.has_pushed {
            scheduler.announce(&local.context, group);
        }
        self.earliest
    }
}

/// Keeps or queues a task that isn't plain. Returns it if it can be treated as a plain one after all.
#[inline(never)]
fn add_unusual(
    unusual: &mut Option<Unusual>,
    scheduler: &Scheduler,
    local: &mut LocalQueue,
    task: Ready,
) -> Option<Ready> {
    if task.is_local_to(&local.context) {
        if !task.takes_memory() {
            return Some(task);
        }
        unusual.get_or_insert_default().taking_memory.push(task);
    } else if task.is_release() && local.is_in(task.context()) {
        if let Some(later) = unusual.get_or_insert_default().release.replace(task) {
            scheduler.enqueue(Some(local), later);
        }
    } else {
        scheduler.enqueue(Some(local), task);
    }
    None
}
