//! Flows. [`Flow`] is the public face, [`Submitter`] the part that one thread owns, and [`shared::TaskGroup`] the part
//! that workers see.

mod builder;
mod cancel;
mod commute;
mod end;
mod extras;
mod failure;
mod familiar;
mod guard;
mod monitor;
mod parts;
mod register;
mod stall;
mod wait;

use std::{
    cell::{Cell, RefCell},
    fmt,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::Deref,
    sync::Arc,
    thread,
    time::Duration,
};

use self::familiar::FamiliarTasks;
pub(crate) use self::{
    builder::Submission,
    commute::{Turns, commuted},
    extras::Extras,
    failure::FailureLog,
    guard::Claim,
    monitor::Counts,
};
pub use self::{
    builder::{TaskBuilder, TaskId},
    cancel::Canceller,
    monitor::Monitor,
};
use crate::{
    base::{Error, spawn},
    graph::{Access, Graph, Journal},
    ranks::{Distribution, Link, PendingReport},
    schedule::{Context, HomeGuard, Runtime, Shard, TaskGroup, Watched, current, running},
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
    pub(crate) submitter: Ending,
    scope: PhantomData<fn(&'s ()) -> &'s ()>,
    environment: PhantomData<fn(&'env ()) -> &'env ()>,
}

/// A flow without its lifetimes. The graph is never borrowed while the user's code runs, since that code could reach
/// an owned flow through a thread-local.
pub(crate) struct Submitter {
    pub(crate) graph: RefCell<Graph>,
    pub(crate) shared: Arc<TaskGroup>,
    /// These three are a distributed flow's.
    pub(crate) distribution: Option<Box<RefCell<Distribution>>>,
    pub(crate) pending_report: RefCell<Option<Box<PendingReport>>>,
    /// How far the program had got when a wait timed out.
    pub(crate) owed: Cell<Option<(u64, u64)>>,
    shard: Shard,
    spare_extras: Cell<Option<Box<Extras>>>,
    /// Whether any task has named a context or a worker, or may go to a device.
    pub(crate) strays: Cell<bool>,
    kinds: FamiliarTasks,
    helping: Cell<bool>,
    /// How many more tasks may be submitted past the bound.
    grace: Cell<usize>,
    ended: Cell<bool>,
    /// Whether the thread was unwinding already when the flow was opened.
    born_in_panic: bool,
    _home: Option<HomeGuard>,
    _watched: Option<Watched>,
    runtime: Runtime,
}

/// Ends a flow when it is dropped. It has no lifetimes, so that a scope can lend out a flow for the flow's own `'s`.
pub(crate) struct Ending(ManuallyDrop<Submitter>);

impl<'s> Flow<'s, '_> {
    pub(crate) fn scoped(runtime: &Runtime) -> Self {
        Self::new(runtime, running::current_flow(), None)
    }

    /// It may outlive a task that opens it, so it is nested in no other.
    pub(crate) fn owned(runtime: &Runtime) -> Self {
        Self::new(runtime, None, None)
    }

    pub(crate) fn new(
        runtime: &Runtime,
        parent: Option<(Arc<TaskGroup>, u64)>,
        ranks: Option<(Link, Distribution)>,
    ) -> Self {
        let (link, distribution) = ranks.unzip();
        let shared = TaskGroup::new(runtime.scheduler().clone(), current::home(runtime.scheduler()), parent, link);
        let (mut graph, tag) = (Graph::new(&shared), shared.link.as_ref().map(|link| (link.tag, link.rank)));
        graph.tasks.journal = shared.scheduler.trace.as_ref().map(|trace| Journal::new(trace, shared.id, tag));
        let submitter = Submitter {
            graph: RefCell::new(graph),
            helping: Cell::new(shared.scheduler.settings.helping),
            _home: HomeGuard::new(&shared.scheduler, &shared.home),
            _watched: Watched::new(&shared),
            shared,
            distribution: distribution.map(|distribution| Box::new(RefCell::new(distribution))),
            pending_report: RefCell::new(None),
            owed: Cell::new(None),
            shard: Shard::of_this_thread(),
            spare_extras: Cell::new(None),
            strays: Cell::new(false),
            kinds: FamiliarTasks::default(),
            born_in_panic: thread::panicking(),
            grace: Cell::new(0),
            ended: Cell::new(false),
            runtime: runtime.clone(),
        };
        Self { submitter: Ending(ManuallyDrop::new(submitter)), scope: PhantomData, environment: PhantomData }
    }

    pub(crate) fn end(&self) -> Result<(), Error> {
        self.submitter.end()
    }

    /// The runtime that runs its tasks. A task can use it to open a nested flow.
    pub fn runtime(&self) -> &Runtime {
        &self.submitter.runtime
    }

    /// The context of its tasks, unless they [name another](TaskBuilder::context).
    pub fn context(&self) -> Context {
        Context::new(self.runtime().clone(), self.submitter.shared.home.clone())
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
        self.submitter.drain(None)
    }

    /// [`wait`](Self::wait) with a time limit, after which the error says what is unfinished, and the flow goes on as it
    /// was. The caller runs no tasks meanwhile.
    #[track_caller]
    pub fn wait_timeout(&self, limit: Duration) -> Result<(), Error> {
        self.submitter.drain(Some(limit))
    }

    /// Drops the tasks that haven't started, and those submitted from now until a wait reports the cancellation.
    /// Running tasks go on, and this doesn't wait for them.
    pub fn cancel(&self) {
        self.submitter.shared.cancel();
    }

    /// A way to cancel this flow from another thread or from a task.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.submitter.shared.clone())
    }

    /// Sets whether the submitter runs this flow's tasks while it waits. Turn that off if a long body must not hold
    /// the submitter up, or must not run on its thread.
    pub fn set_helping(&self, helping: bool) {
        self.submitter.helping.set(helping);
    }
}

impl fmt::Debug for Flow<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").field("id", &self.submitter.shared.id).finish_non_exhaustive()
    }
}

impl Deref for Ending {
    type Target = Submitter;

    #[inline]
    fn deref(&self) -> &Submitter {
        &self.0
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let submitter = ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.0) });
        if submitter.ended.get() {
            return drop(ManuallyDrop::into_inner(submitter));
        }
        if thread::panicking() && !submitter.born_in_panic {
            submitter.shared.cancel();
        }
        let (inside, stack_size) =
            (running::is_inside(&submitter.shared), submitter.shared.scheduler.settings.stack_size);
        let end = move || drop(ManuallyDrop::into_inner(submitter).end());
        if inside {
            // One of its own tasks has dropped it, and can't wait for itself. If there is no thread to be had, it leaks.
            drop(spawn("tasklane-end", stack_size, end));
        } else {
            end();
        }
    }
}
