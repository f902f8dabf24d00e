//! Describing a task, and submitting it.

use std::{borrow::Cow, fmt, marker::PhantomData};

use tasklane_core::WorkerId;

use super::{extras::Extras, submitter::Submitter};
use crate::{
    base::{BoxError, Label},
    graph::{Access, Graph, Launched, View},
    schedule::{Context, Event, TaskGroup},
};

/// Names a submitted task, so that a later one of the same flow can come [`after`](TaskBuilder::after) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    pub(super) flow: u64,
    pub(super) slot: u32,
    pub(super) sequence: u64,
    /// Which rank runs it, as the flow's router numbers them. The slot and the sequence number mean something only there.
    pub(super) rank: u32,
}

impl TaskId {
    /// The rank of a task that every part of the flow runs.
    pub(crate) const EVERYWHERE: u32 = u32::MAX;

    #[inline(always)]
    pub(crate) fn new(group: &TaskGroup, task: Launched) -> Self {
        Self { flow: group.id(), slot: task.ticket().slot(), sequence: task.sequence(), rank: Self::EVERYWHERE }
    }

    pub(crate) fn is_of(self, group: &TaskGroup) -> bool {
        self.flow == group.id()
    }

    pub(crate) fn rank(self) -> u32 {
        self.rank
    }

    pub(crate) fn sequence(self) -> u64 {
        self.sequence
    }

    /// Makes the graph's next task follow this one and share its failure. Returns false if this has finished already.
    pub(crate) fn precede_next(self, graph: &mut Graph) -> bool {
        graph.follow_explicitly(self.slot, self.sequence)
    }
}

/// A task that is yet to be given its body. [`Flow::task`](crate::Flow::task) makes one.
///
/// ```
/// # let runtime = tasklane::Runtime::new()?;
/// runtime.scope(|flow| {
///     let first = flow.task(()).name("greet").priority(1).run(|()| print!("hello, "));
///     flow.task(()).after(first).run(|()| println!("world"));
/// })?;
/// # Ok::<(), tasklane::Error>(())
/// ```
#[must_use = "nothing is submitted until it is given a body"]
pub struct TaskBuilder<'f, 's, A> {
    pub(super) submitter: &'f Submitter,
    pub(super) accesses: A,
    pub(super) label: Label,
    pub(super) priority: i32,
    pub(super) flops: u64,
    pub(super) extras: Option<Box<Extras>>,
    scope: PhantomData<fn(&'s ()) -> &'s ()>,
}

impl<'f, 's, A: Access<'s>> TaskBuilder<'f, 's, A> {
    #[track_caller]
    #[inline]
    pub(super) fn new(submitter: &'f Submitter, accesses: A) -> Self {
        let label = Label::here();
        Self { submitter, accesses, label, priority: 0, flops: 0, extras: None, scope: PhantomData }
    }

    /// What errors call it, besides its source line.
    #[inline]
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.label.name = Some(name.into());
        self
    }

    /// Among tasks that are ready, higher priorities start first. The default is 0, which is also the cheapest, so mark
    /// only the few tasks that matter.
    #[inline]
    pub fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }

    /// Starts only after an earlier task of this flow has finished, and is skipped if that one fails or is skipped.
    pub fn after(mut self, task: TaskId) -> Self {
        self.extras().tasks.push(task);
        self
    }

    /// Starts only after the event has been completed, and fails if its trigger is dropped instead.
    pub fn after_event(mut self, event: &Event) -> Self {
        self.extras().events.push(event.clone());
        self
    }

    /// Runs in this context instead of the flow's. Dependencies hold across contexts.
    pub fn context(mut self, context: &Context) -> Self {
        self.extras().context = Some(context.state().clone());
        self
    }

    /// Runs on this worker, which must be in the task's context. If it is removed, the task waits for its return.
    pub fn worker(mut self, worker: WorkerId) -> Self {
        self.extras().tie = Some(worker);
        self
    }

    /// How much work it is, for the performance models, the context's [counters](Context::counters) and the [hypervisor](crate::hypervisor).
    #[inline]
    pub fn flops(mut self, flops: u64) -> Self {
        self.flops = flops;
        self
    }

    /// Gives it a number that observers see. A hypervisor [acts](crate::hypervisor::OnMark) as soon as such a task ends.
    pub fn mark(mut self, mark: u32) -> Self {
        self.extras().mark = Some(mark);
        self
    }

    pub(crate) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_with(|| self.submitter.spare_extras.take().unwrap_or_default())
    }

    /// Submits the task. It starts as soon as it can, and a panic in it is a failure that a wait reports.
    #[inline]
    pub fn run(self, body: impl for<'a> FnOnce(<A as View<'a>>::Out) + Send + 's) -> TaskId {
        self.try_run(move |views| {
            body(views);
            Ok(())
        })
    }

    /// [`run`](Self::run) for a body that can fail. The tasks that depend on it are then skipped.
    #[inline]
    pub fn try_run(
        self,
        body: impl for<'a> FnOnce(<A as View<'a>>::Out) -> Result<(), BoxError> + Send + 's,
    ) -> TaskId {
        self.submit_body(body)
    }
}

impl<A> fmt::Debug for TaskBuilder<'_, '_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskBuilder")
            .field("label", &self.label)
            .field("priority", &self.priority)
            .finish_non_exhaustive()
    }
}
