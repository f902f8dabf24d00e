//! Describing a task, and submitting it.

use std::{borrow::Cow, fmt, marker::PhantomData, panic::Location};

use tasklane_comm::Rank;
use tasklane_core::{AccessMode, WorkerId};

use super::{Submitter, extras::Extras};
use crate::{
    base::{BoxError, Error, Label},
    data::Record,
    graph::{Access, Binder, Grant, Graph, Rights, View},
    ranks::{EVERYWHERE, Route, Sequels},
    schedule::{Context, Event, TaskGroup},
    task::{Draft, Flags, Identity, Job, Plan, flag},
};

/// Names a submitted task, so that a later one of the same flow can come [`after`](TaskBuilder::after) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    pub(crate) flow: u64,
    pub(crate) sequence: u64,
    pub(crate) slot: u32,
    /// Which rank runs it. The other fields mean something only there.
    pub(crate) rank: u32,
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
    submitter: &'f Submitter,
    accesses: A,
    label: Label,
    priority: i32,
    flops: u64,
    extras: Option<Box<Extras>>,
    scope: PhantomData<fn(&'s ()) -> &'s ()>,
}

impl<'f, 's, A: Access<'s>> TaskBuilder<'f, 's, A> {
    #[track_caller]
    #[inline]
    pub(crate) fn new(submitter: &'f Submitter, accesses: A) -> Self {
        let label = Label { name: None, location: Location::caller() };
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
        self.extras().context = Some(context.state.clone());
        self
    }

    /// Runs on this worker, which must be in the task's context. If it is removed, the task waits for its return.
    pub fn worker(mut self, worker: WorkerId) -> Self {
        self.extras().tie = Some(worker);
        self
    }

    /// Runs on this rank of a [distributed](crate::Runtime::scope_on) flow, and not where its data are.
    pub fn on_rank(mut self, rank: Rank) -> Self {
        self.extras().rank = Some(rank);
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

    fn extras(&mut self) -> &mut Extras {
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
        let make = |grant, ()| Body::<A, _> { grant, body: Some(body), accesses: PhantomData };
        // SAFETY: the grant and the body live for `'s`, and the job touches only what was granted.
        unsafe { self.submit(|_, _| Ok((0, ())), make) }
    }

    /// `vet` may refuse a task whose accesses are in order, or give it flags. It runs none of the user's code.
    ///
    /// # Safety
    ///
    /// What the job holds lives for `'s`, and it touches no data but its grant's.
    #[inline(always)]
    pub(crate) unsafe fn submit<T, J: Job>(
        self,
        vet: impl FnOnce(Submission<'_>, &mut A::Grant) -> Result<(Flags, T), Error>,
        make: impl FnOnce(A::Grant, T) -> J,
    ) -> TaskId {
        // SAFETY: the caller's promise.
        unsafe {
            if self.submitter.distribution.is_none() {
                self.submit_here(vet, make)
            } else {
                self.submit_among_ranks(vet, make)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline(never)]
    unsafe fn submit_among_ranks<T, J: Job>(
        mut self,
        vet: impl FnOnce(Submission<'_>, &mut A::Grant) -> Result<(Flags, T), Error>,
        make: impl FnOnce(A::Grant, T) -> J,
    ) -> TaskId {
        let (submitter, priority) = (self.submitter, self.priority);
        match submitter.route(&mut self.accesses, &self.label, priority, self.extras.as_deref_mut()) {
            Route::Elsewhere(id) => id,
            Route::Here { rank, is_planned } => {
                let _sequels = is_planned.then(|| Sequels { submitter, label: self.label.clone(), priority });
                // SAFETY: the caller's promise.
                let id = unsafe { self.submit_here(vet, make) };
                TaskId { rank, ..id }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    unsafe fn submit_here<T, J: Job>(
        self,
        vet: impl FnOnce(Submission<'_>, &mut A::Grant) -> Result<(Flags, T), Error>,
        make: impl FnOnce(A::Grant, T) -> J,
    ) -> TaskId {
        let Self { submitter, accesses, label, priority, flops, extras, .. } = self;
        let (flow, mut graph) = (&*submitter.shared, submitter.graph.borrow_mut());

        let mut binder = Binder::new(&mut graph, &flow.scheduler.settings, label.location);
        let mut grant = accesses.bind(&mut binder);
        let admitted = binder.finish().and_then(|flags| {
            let tie = extras.as_ref().and_then(|extras| extras.tie);
            let task = Submission { submitter, graph: &mut graph, label: &label, flops, tie };
            let (more, vetted) = vet(task, grant.as_mut().expect("a binder that fails says why"))?;
            match &extras {
                None => flow.scheduler.admit(&flow.home, submitter.shard),
                Some(extras) => submitter.admit_with(extras, more),
            }?;
            Ok((flags | more, vetted))
        });
        match (admitted, grant) {
            (Ok((flags, vetted)), Some(grant)) => {
                if flags & flag::DECLARED != 0 {
                    graph.note_made();
                }
                let job = make(grant, vetted);
                flow.counts.submit();
                // SAFETY: the job lives for `'s`, which the flow's end is within, and its accesses are in `uses`, each
                // with its rights, so the histories give every earlier task that conflicts. It has been admitted.
                let draft = unsafe { graph.tasks.draft(Plan { label, priority, flops, flags }, job) };
                let id = graph.identify(flow, &draft);
                match extras {
                    None => graph.launch(draft),
                    // SAFETY: it was admitted with them just now.
                    Some(extras) => unsafe { submitter.launch_with(&mut graph, draft, extras) },
                }
                submitter.dispatch(graph);
                id
            }
            (outcome, _grant) => {
                let id = graph.launch_rejection(flow, label, outcome.err().expect("a binder that fails says why"));
                submitter.dispatch(graph);
                id
            }
        }
    }
}

/// A task that is being submitted, whose accesses are in the graph's `uses`.
pub(crate) struct Submission<'a> {
    pub(crate) submitter: &'a Submitter,
    pub(crate) graph: &'a mut Graph,
    pub(crate) label: &'a Label,
    pub(crate) flops: u64,
    pub(crate) tie: Option<WorkerId>,
}

impl Graph {
    #[inline(always)]
    pub(crate) fn identify(&self, flow: &TaskGroup, draft: &Draft) -> TaskId {
        TaskId { flow: flow.id, sequence: self.tasks.sequence(), slot: draft.ticket.slot(), rank: EVERYWHERE }
    }

    /// Starts a task with the accesses in `uses`.
    fn launch(&mut self, draft: Draft) {
        self.enter_histories(&draft);
        drop(self.tasks.launch(draft, 0));
    }

    #[cold]
    fn launch_rejection(&mut self, flow: &TaskGroup, label: Label, fault: Error) -> TaskId {
        let job = self.reject(fault);
        // SAFETY: the job touches no elements, and borrows nothing.
        let draft = unsafe { self.tasks.draft(Plan::chore(label), job) };
        let id = self.identify(flow, &draft);
        self.launch(draft);
        self.strip_rights();
        id
    }

    #[inline(always)]
    pub(crate) fn enter_histories(&mut self, draft: &Draft) {
        if let Some(journal) = &mut self.tasks.journal {
            let Identity { label, sequence, .. } = draft.identity();
            journal.introduce(&self.data, &self.uses);
            journal.task(label, *sequence, draft.flags & flag::CHORE != 0, &self.uses);
        }
        for (index, &(id, mode)) in self.uses.iter().enumerate() {
            self.tasks.uses(draft).set(index, id, mode.writes());
            // A member of a group is a reader to the history.
            let rights =
                if matches!(mode, AccessMode::Write | AccessMode::Update) { Rights::Write } else { Rights::Read };
            let history = &mut self.data[id];
            history.precede(rights, &mut self.tasks);
            history.record(rights, draft.ticket, &self.tasks);
        }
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

/// The user's closure, with the data that it was granted.
#[repr(C)]
struct Body<'s, A: Access<'s>, F> {
    grant: A::Grant,
    body: Option<F>,
    accesses: PhantomData<fn() -> A>,
}

impl<'s, A, F> Job for Body<'s, A, F>
where
    A: Access<'s>,
    F: for<'a> FnOnce(<A as View<'a>>::Out) -> Result<(), BoxError> + Send,
{
    #[inline]
    unsafe fn run(&mut self, _flow: &TaskGroup, worker: WorkerId) -> Result<(), Error> {
        let Some(body) = self.body.take() else { return Ok(()) };
        self.grant.prepare(worker)?;
        // SAFETY: the grant is prepared, and the caller says that it is this task's turn.
        body(unsafe { A::view(&mut self.grant) }).map_err(Error::returned)?;
        // SAFETY: it still is.
        unsafe { self.grant.conclude(worker) };
        Ok(())
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        self.grant.touches(visit);
    }
}
