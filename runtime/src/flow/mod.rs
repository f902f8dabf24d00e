//! Submitting, waiting and failing.
//!
//! [`Flow`] is the public face, and [`Submitter`] is the state that its thread owns. Workers see a flow as a `TaskGroup`
//! with a [`supervisor`]. A [`router`] may send its tasks elsewhere.

mod budget;
mod builder;
mod cancel;
mod commute;
mod end;
mod extras;
mod failure;
mod familiar;
mod goal;
mod graph_cell;
mod guard;
mod lock_table;
mod monitor;
mod parts;
mod register;
mod router;
mod scope;
mod sequence_set;
mod stall;
mod submit;
mod submitter;
mod supervisor;
mod take;
mod throttle;
mod wait;

use std::{fmt, marker::PhantomData, time::Duration};

use self::end::EndOnDrop;
pub use self::{
    builder::{TaskBuilder, TaskId},
    cancel::Canceller,
    monitor::Monitor,
};
pub(crate) use self::{
    extras::Extras,
    failure::PoisonedPart,
    router::{DataStep, Route, RoutedTask, Router, SEQUENCE_STRIDE, SleepAdvice, SleepingWait, VisitAccesses},
    submit::Submission,
    submitter::{Remote, Submitter},
};
use crate::{
    base::Error,
    graph::Access,
    schedule::{Context, Runtime},
};

/// One submitter's sequence of tasks: the unit of ordering, waiting, cancelling and failing.
///
/// Tasks run in parallel wherever their accesses allow, and the result is that of running them one by one in the order
/// of submission. [`Runtime::scope`] opens a flow that may borrow for `'s`, and [`Runtime::flow`] one that is
/// `Flow<'static, 'static>`. A function that takes `&Flow<'s, '_>` serves both.
///
/// ```
/// use tasklane::{Flow, Handle};
///
/// fn halve<'s>(flow: &Flow<'s, '_>, x: Handle<'s, f64>) {
///     flow.task(x.update()).name("halve").run(|x| *x /= 2.0);
/// }
///
/// let flow = tasklane::Runtime::new()?.flow();
/// let x = flow.own(100.0);
/// while *flow.read(x)? > 1.0 {
///     halve(&flow, x);
/// }
/// flow.wait()?;
/// # Ok::<(), tasklane::Error>(())
/// ```
///
/// A flow has a bounded number of unfinished tasks. At the bound, and while it waits, the submitter runs the flow's
/// tasks itself, unless [helping](Self::set_helping) is off. A body must not wait for its submitter.
pub struct Flow<'s, 'env: 's> {
    submitter: EndOnDrop,
    scope: PhantomData<fn(&'s ()) -> &'s ()>,
    environment: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl<'s> Flow<'s, '_> {
    /// Dropping it ends the flow. Only `scope.rs` makes one, and that drops it within `'s`, unless that is `'static`.
    fn new(submitter: Submitter) -> Self {
        Self { submitter: EndOnDrop::new(submitter), scope: PhantomData, environment: PhantomData }
    }

    #[inline]
    pub(crate) fn submitter(&self) -> &Submitter {
        &self.submitter
    }

    /// The runtime that runs its tasks. A task can use it to open a nested flow.
    pub fn runtime(&self) -> &Runtime {
        &self.submitter.runtime
    }

    /// The context of its tasks, unless they [name another](TaskBuilder::context).
    pub fn context(&self) -> Context {
        Context::new(self.runtime().clone(), self.submitter.group.home().clone())
    }

    /// Starts a task with these [accesses](crate::access). Its body gets a view of each, in the same arrangement.
    #[track_caller]
    #[inline]
    pub fn task<A: Access<'s>>(&self, accesses: A) -> TaskBuilder<'_, 's, A> {
        TaskBuilder::new(&self.submitter, accesses)
    }

    /// Waits for every task submitted so far.
    ///
    /// If any failed, this reports the one that was submitted first. That clears the poison and any cancellation, and
    /// the flow can be used again; what a failed task was writing holds whatever the task left there.
    ///
    /// In a [distributed](Runtime::scope_on) flow it is collective, and waits for every rank's tasks.
    #[track_caller]
    pub fn wait(&self) -> Result<(), Error> {
        self.submitter.wait_and_report(None)
    }

    /// [`wait`](Self::wait) with a time limit, after which the error says what is unfinished, and the flow goes on as it
    /// was. The caller runs no tasks meanwhile.
    #[track_caller]
    pub fn wait_timeout(&self, limit: Duration) -> Result<(), Error> {
        self.submitter.wait_and_report(Some(limit))
    }

    /// Drops the tasks that haven't started, and those submitted from now until a wait reports the cancellation.
    /// Running tasks go on, and this doesn't wait for them.
    pub fn cancel(&self) {
        self.submitter.group.cancel();
    }

    /// A way to cancel this flow from another thread or from a task.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.submitter.group.clone())
    }

    /// Sets whether the submitter runs this flow's tasks while it waits. Turn that off if a long body must not hold
    /// the submitter up, or must not run on its thread.
    pub fn set_helping(&self, helping: bool) {
        self.submitter.helping.set(helping);
    }
}

impl fmt::Debug for Flow<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").field("id", &self.submitter.group.id()).finish_non_exhaustive()
    }
}
