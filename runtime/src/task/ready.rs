//! The rights to a task that has been submitted. The rules that they cite are those of [`block`](super::block).

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    ptr::{self, NonNull},
    sync::Arc,
};

use tasklane_core::WorkerId;

use super::{
    block::{Identity, Job, Task, Whereabouts},
    links::flag::{self, Flags},
    retired::Retired,
};
use crate::schedule::{ContextState, TaskGroup, TaskInfo};

/// One count of a task's `pending`, held on behalf of an event.
#[must_use = "a dropped `Hold` is a task that never runs"]
pub(crate) struct Hold(pub(crate) Task);

impl Hold {
    pub(crate) fn sequence(&self) -> u64 {
        self.0.identity().sequence
    }

    pub(crate) fn is_in(&self, context: &ContextState) -> bool {
        ptr::eq(self.0.header().context, context)
    }

    pub(crate) fn release(self, abandoned: bool) -> Option<Ready> {
        if abandoned {
            self.0.links().raise(flag::ABANDONED);
        }
        self.0.links().release(1).then_some(Ready(self.0))
    }
}

/// A way to look at a task while it runs.
pub(crate) struct Running(ManuallyDrop<Ready>);

impl Deref for Running {
    type Target = Ready;

    #[inline]
    fn deref(&self) -> &Ready {
        &self.0
    }
}

/// The right to run a task whose predecessors have all finished.
#[must_use = "a dropped `Ready` is a task that never runs"]
pub(crate) struct Ready(pub(crate) Task);

impl Ready {
    #[inline]
    pub(crate) fn priority(&self) -> i32 {
        self.0.header().priority
    }

    #[inline]
    pub(crate) fn flow(&self) -> &TaskGroup {
        // SAFETY: this task is not retired (rule 3).
        unsafe { &*self.0.header().flow }
    }

    /// The flow, for use after this task has gone.
    pub(crate) fn share_flow(&self) -> Arc<TaskGroup> {
        let flow = self.0.header().flow;
        // SAFETY: the pointer came from an `Arc`, which is alive while this task is not retired (rule 3).
        unsafe {
            Arc::increment_strong_count(flow);
            Arc::from_raw(flow)
        }
    }

    #[inline]
    pub(crate) fn context(&self) -> &ContextState {
        // SAFETY: this task has yet to be counted as finished, or is a chore of a flow that has the context as its home.
        unsafe { &*self.0.header().context }
    }

    /// The context, for use after this task has gone.
    pub(crate) fn share_context(&self) -> Arc<ContextState> {
        let context = self.0.header().context;
        // SAFETY: as above, and the pointer came from an `Arc`.
        unsafe {
            Arc::increment_strong_count(context);
            Arc::from_raw(context)
        }
    }

    #[inline]
    pub(crate) fn flags(&self) -> Flags {
        self.0.links().flags()
    }

    #[inline]
    pub(crate) fn flops(&self) -> u64 {
        self.0.header().flops
    }

    #[inline]
    pub(crate) fn identity(&self) -> &Identity {
        self.0.identity()
    }

    pub(crate) fn info(&self) -> TaskInfo {
        let Identity { label, mark, .. } = self.identity();
        let mark = (self.flags() & flag::MARKED != 0).then_some(*mark);
        TaskInfo { label: label.clone(), priority: self.priority(), flops: self.flops(), mark }
    }

    pub(crate) fn whereabouts(&self) -> Whereabouts {
        self.0.whereabouts()
    }

    pub(crate) fn tie(&self) -> Option<WorkerId> {
        self.whereabouts().tie
    }

    /// The same for all the tasks that one place in the source submits.
    #[inline]
    pub(crate) fn kind(&self) -> usize {
        ptr::from_ref(self.identity().label.location).addr()
    }

    #[inline]
    pub(crate) fn is_chore(&self) -> bool {
        self.flags() & flag::CHORE != 0
    }

    /// Whether it can go on a deque of this context, or straight to a worker that is serving it.
    #[inline(always)]
    pub(crate) fn is_plain_in(&self, context: &ContextState) -> bool {
        ptr::eq(self.0.header().context, context)
            && self.priority() == 0
            && self.flags() & (flag::TIED | flag::CHORE | flag::ROAMS | flag::OFFER) == 0
            && context.is_plain()
    }

    /// Whether it goes through the user's policy, if its context has one.
    pub(crate) fn obeys_policy(&self) -> bool {
        self.flags() & (flag::CHORE | flag::FORFEIT | flag::HOPELESS) == 0 && !self.flow().is_pressing
    }

    pub(crate) fn forfeit(self) -> Self {
        self.0.links().raise(flag::FORFEIT);
        self
    }

    pub(crate) fn evict(self) -> Self {
        self.0.links().raise(flag::EVICTED);
        self
    }

    /// # Safety
    ///
    /// The result is gone before the task is finished.
    #[inline]
    pub(crate) unsafe fn running(&self) -> Running {
        Running(ManuallyDrop::new(Self(self.0)))
    }

    /// Lets a report of a stall see that it is running.
    #[inline]
    pub(crate) fn note_start(&self, worker: WorkerId) {
        self.0.links().begin(worker.index() as u16);
    }

    pub(crate) fn set_wants_memory(&self, wants: bool) {
        if wants != (self.flags() & flag::WANTS_MEMORY != 0) {
            self.0.links().toggle(flag::WANTS_MEMORY);
        }
    }

    pub(crate) fn set_held_back(&self, held_back: bool) {
        if held_back { self.0.links().raise(flag::HELD_BACK) } else { self.0.links().lower(flag::HELD_BACK) }
    }

    /// Records that the data on which it commutes are now locked for it.
    pub(crate) fn grant_turn(&self) {
        self.0.links().toggle(flag::WANTS_TURN | flag::HAS_TURN);
    }

    /// The job, which is valid until [`drop_job`](Self::drop_job).
    #[inline]
    pub(crate) fn job(&self) -> NonNull<dyn Job> {
        self.0.header().job.expect("only joins have no job, and they are never handed out")
    }

    /// # Safety
    ///
    /// This is the last use of the job.
    #[inline]
    pub(crate) unsafe fn drop_job(&self) {
        let job = self.job().as_ptr();
        // SAFETY: the job is ours (rule 2), and `fill` put it in the payload or else in a box. A box of no size has a
        // dangling address, which could equal the payload's by chance, but has nothing to free either.
        unsafe {
            if job.cast() == self.0.payload() {
                job.drop_in_place();
            } else {
                drop(Box::from_raw(job));
            }
        }
    }

    /// Releases the successors, passing on those that became ready, latest first. Joins finish here, in a loop.
    #[inline(always)]
    pub(crate) fn finish(self, failed: bool, retired: &mut Retired, mut ready: impl FnMut(Ready)) {
        retired.turn_to(&self);
        let (mut task, mut failed) = (self.0, failed);
        loop {
            let awaited = task.links().flags() & flag::AWAITED != 0;
            let mut successors = task.links().close(failed);
            // SAFETY: closing gave us these edges, and each is released only after the walk has left it.
            while let Some(edge) = unsafe { successors.next() } {
                let successor = Task(edge.task.cast());
                successor.prefetch();
                if failed && edge.explicit {
                    successor.links().raise(flag::DOOMED);
                }
                if successor.links().release(1) {
                    match successor.links().flags() & flag::JOIN {
                        0 => ready(Ready(successor)),
                        _ => retired.joins.push(successor),
                    }
                }
            }
            retired.push(task.slot(), awaited);
            let Some(join) = retired.joins.pop() else { return };
            (task, failed) = (join, join.links().flags() & flag::DOOMED != 0);
        }
    }
}
