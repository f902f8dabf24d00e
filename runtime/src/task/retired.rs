//! How finished tasks get back to their flow. This is also how they are counted, so it happens in batches: a word that
//! every worker wrote for every task would move between cores each time.

use std::{mem, ptr, sync::Arc};

use super::{block::Task, ready::Ready};
use crate::{
    base::{
        Mutex,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    },
    ranks::Link,
    schedule::TaskGroup,
};

/// One worker's finished tasks, all of one flow, that it has yet to give back. It must flush them before it turns to
/// another flow, idles or leaves its seat.
#[derive(Default)]
pub(crate) struct Retired {
    /// Keeps the flow alive through the flush that lets it end.
    flow: Option<Arc<TaskGroup>>,
    slots: Vec<u32>,
    /// How many of those are the user's.
    tasks: u64,
    /// Ready joins, while a task is being finished. Kept here for its capacity.
    pub(crate) joins: Vec<Task>,
}

impl Retired {
    #[inline]
    pub(crate) fn turn_to(&mut self, task: &Ready) {
        if !self.is_for(task.flow()) {
            self.switch_to(task);
        }
    }

    #[inline(never)]
    fn switch_to(&mut self, task: &Ready) {
        self.flush();
        self.flow = Some(task.share_flow());
    }

    #[inline]
    fn is_for(&self, flow: &TaskGroup) -> bool {
        self.flow.as_deref().is_some_and(|ours| ptr::eq(ours, flow))
    }

    /// The flow that this worker last ran a task of, if that is a distributed one.
    #[inline(always)]
    pub(crate) fn link(&self) -> Option<(&Link, &TaskGroup)> {
        let flow = self.flow.as_deref()?;
        Some((flow.link.as_deref()?, flow))
    }

    /// How many tasks of `flow` are here.
    #[inline]
    pub(crate) fn count(&self, flow: &TaskGroup) -> usize {
        if self.is_for(flow) { self.slots.len() } else { 0 }
    }

    /// Comes before the task is finished.
    #[inline]
    pub(crate) fn count_task(&mut self, task: &Ready) {
        self.turn_to(task);
        self.tasks += 1;
    }

    #[inline]
    pub(crate) fn push(&mut self, slot: u32, awaited: bool) {
        self.slots.push(slot);
        let Some(flow) = &self.flow else { unreachable!("`turn_to` comes first") };
        if awaited {
            flow.parker.unpark();
        }
        if self.slots.len() >= flow.batch.load(Relaxed) {
            self.flush();
        }
    }

    pub(crate) fn flush(&mut self) {
        if let Some(flow) = self.flow.as_ref().filter(|_| !self.slots.is_empty()) {
            flow.counts.finish(mem::take(&mut self.tasks));
            if flow.returns.give(&self.slots) {
                flow.parker.unpark();
            }
            self.slots.clear();
        }
    }

    /// Flushes, and lets go of the flow.
    pub(crate) fn clear(&mut self) {
        self.flush();
        self.flow = None;
    }
}

/// A flow's finished tasks, on their way from the workers to the submitter. Only numbers travel, so the submitter
/// learns what has finished without touching the blocks.
#[derive(Default)]
pub(crate) struct Returns {
    /// The number of slots, for polling without the lock.
    count: AtomicUsize,
    pile: Mutex<Pile>,
}

#[derive(Default)]
struct Pile {
    slots: Vec<u32>,
    wanted: Option<usize>,
}

impl Returns {
    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Returns whether the submitter should be woken.
    pub(crate) fn give(&self, slots: &[u32]) -> bool {
        let pile = &mut *self.pile.lock();
        pile.slots.extend_from_slice(slots);
        self.count.store(pile.slots.len(), Relaxed);
        pile.wanted.take_if(|wanted| pile.slots.len() >= *wanted).is_some()
    }

    /// Swaps the pile for an empty list. The caller then sees all that those tasks did.
    pub(crate) fn take(&self, empty: &mut Vec<u32>) {
        let mut pile = self.pile.lock();
        mem::swap(&mut pile.slots, empty);
        pile.wanted = None;
        self.count.store(0, Relaxed);
    }

    /// Asks for a wake-up when `wanted` slots are here. Returns false if they are already.
    pub(crate) fn wake_at(&self, wanted: usize) -> bool {
        let mut pile = self.pile.lock();
        pile.wanted = Some(wanted).filter(|&wanted| pile.slots.len() < wanted);
        pile.wanted.is_some()
    }
}
