//! Which groups a group is nested in. No step that every level of a recursion takes may walk the whole line, so the usual
//! questions take constant or logarithmic time.

use std::{
    iter, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{
    group::TaskGroup,
    running::{self, ParentTask},
};
use crate::base::{Error, ErrorKind, TaskKey};

/// A level takes a few KiB, so a recursion that never ends meets this limit before it has used up the memory.
const DEEPEST: u64 = 1 << 17;

/// The task in which a group is nested, and that task's group.
pub(crate) struct Parent {
    group: Arc<TaskGroup>,
    task: ParentTask,
}

impl Parent {
    /// The calling task, if the caller is one. The group that is given this must end before that task does.
    pub(crate) fn current() -> Result<Option<Self>, Error> {
        let parent = running::with_current_task(|task| Self { group: task.share_owner(), task: ParentTask::new(task) });
        if parent.as_ref().is_some_and(|parent| parent.group.depth() == DEEPEST) {
            let message = format!("flows can be nested {DEEPEST} deep at most; do the innermost levels without a flow");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        Ok(parent)
    }

    pub(super) fn group(&self) -> &TaskGroup {
        &self.group
    }

    pub(super) fn task(&self) -> &ParentTask {
        &self.task
    }
}

/// A group's place among the groups that are nested in each other.
#[derive(Default)]
pub(super) struct Lineage {
    parent: Option<Parent>,
    /// An ancestor, chosen as in a skew-binary list, so that any other is a logarithmic number of steps away.
    shortcut: Option<Arc<TaskGroup>>,
    depth: u64,
    /// The task that opened it, even if it may outlive that task and so has no parent.
    opener: Option<TaskKey>,
    has_had_children: AtomicBool,
    has_seatless_task: AtomicBool,
    /// In the outermost group: whether it or any group nested in it has ever been cancelled.
    has_had_cancellation: AtomicBool,
}

impl Lineage {
    pub(super) fn new(parent: Option<Parent>) -> Self {
        let mut lineage = Self::default();
        lineage.opener = running::with_current_task(|task| (task.owner().id(), task.sequence()));
        if let Some(Parent { group, .. }) = &parent {
            let is_even = |first: &TaskGroup, second: &TaskGroup| group.depth() + second.depth() == 2 * first.depth();
            let first = group.lineage().shortcut.as_ref();
            let second = first.and_then(|first| first.lineage().shortcut.as_ref().filter(|next| is_even(first, next)));
            (lineage.shortcut, lineage.depth) = (Some(second.unwrap_or(group).clone()), group.depth() + 1);
            if !group.has_had_children() {
                group.lineage().has_had_children.store(true, Relaxed);
            }
        }
        lineage.parent = parent;
        lineage
    }
}

/// A `Canceller` may have the last reference to a long line, which must not be dropped by recursion.
impl Drop for Lineage {
    fn drop(&mut self) {
        self.shortcut = None;
        while let Some(group) = self.parent.take().and_then(|parent| Arc::into_inner(parent.group)) {
            self.parent = group.into_lineage().parent.take();
        }
    }
}

impl TaskGroup {
    pub(super) fn parent(&self) -> Option<&Parent> {
        self.lineage().parent.as_ref()
    }

    /// Whether the caller, who is its submitter, is a task in which it isn't nested. It then borrows nothing from that task.
    pub(crate) fn is_foreign_to_calling_task(&self) -> bool {
        self.parent().is_none() && running::with_current_task(|_| ()).is_some()
    }

    /// The task that opened it, if a task did.
    pub(super) fn opener(&self) -> Option<TaskKey> {
        self.lineage().opener
    }

    /// How many groups it is nested in.
    #[inline]
    pub(super) fn depth(&self) -> u64 {
        self.lineage().depth
    }

    /// Whether any group has been nested in it.
    pub(super) fn has_had_children(&self) -> bool {
        self.lineage().has_had_children.load(Relaxed)
    }

    /// This group and those that it is nested in.
    fn and_ancestors(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |group| group.parent().map(Parent::group))
    }

    /// The group at this depth that it is nested in, or itself if it lies no deeper.
    pub(super) fn ancestor_at(&self, depth: u64) -> &Self {
        let mut group = self;
        while let Some(parent) = group.parent().filter(|_| group.depth() > depth) {
            group = group.lineage().shortcut.as_deref().filter(|far| far.depth() >= depth).unwrap_or(parent.group());
        }
        group
    }

    /// Whether this is `other`, or is nested in it.
    #[inline]
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        ptr::eq(self, other) || ptr::eq(self.ancestor_at(other.depth()), other)
    }

    pub(super) fn note_cancellation(&self) {
        self.ancestor_at(0).lineage().has_had_cancellation.store(true, Relaxed);
    }

    /// Whether it, or a group that it is nested in, is cancelled.
    pub(crate) fn is_within_cancelled(&self) -> bool {
        self.ancestor_at(0).lineage().has_had_cancellation.load(Relaxed) && self.and_ancestors().any(Self::is_cancelled)
    }

    /// Notes that one of its tasks has given up its seat to wait, and wakes the waiters that have yet to know of one.
    pub(super) fn note_seatless_task(&self) {
        for group in self.and_ancestors().take_while(|group| !group.lineage().has_seatless_task.swap(true, Relaxed)) {
            group.parker().unpark();
        }
    }

    /// Whether one of its tasks, or of a group nested in it, has given up its seat since it last had none unfinished.
    pub(super) fn has_seatless_task(&self) -> bool {
        self.lineage().has_seatless_task.load(Relaxed)
    }

    /// It must have no unfinished task.
    pub(crate) fn forget_seatless_tasks(&self) {
        self.lineage().has_seatless_task.store(false, Relaxed);
    }
}
