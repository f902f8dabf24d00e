//! Describing a task, and submitting it.

use std::{borrow::Cow, fmt, marker::PhantomData, panic::Location};

use tasklane_core::{AccessMode, WorkerId};

use super::{
    Submitter,
    binder::Binder,
    event::Event,
    history::{Graph, Rights},
    shared::Shared,
};
use crate::{
    BoxError, Error, ErrorKind,
    access::{Access, View, bind::Grant},
    data::record::Record,
    error::Label,
    task::{
        block::Job,
        links::flag,
        slab::{Draft, Plan},
    },
};

/// Names a submitted task, so that a later one of the same flow can come [`after`](TaskBuilder::after) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    flow: u64,
    sequence: u64,
    slot: u32,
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
#[must_use = "nothing is submitted until `run` or `try_run` is called"]
pub struct TaskBuilder<'f, 's, A> {
    submitter: &'f Submitter,
    accesses: A,
    label: Label,
    priority: i32,
    order: Option<Box<Order>>,
    scope: PhantomData<fn(&'s ()) -> &'s ()>,
}

/// What a task waits for besides its data. Few tasks have any, so it is out of line, in a box that the flow reuses.
#[derive(Default)]
pub(super) struct Order {
    tasks: Vec<TaskId>,
    events: Vec<Event>,
}

impl<'f, 's, A: Access<'s>> TaskBuilder<'f, 's, A> {
    #[track_caller]
    #[inline]
    pub(super) fn new(submitter: &'f Submitter, accesses: A) -> Self {
        let label = Label { name: None, location: Location::caller() };
        Self { submitter, accesses, label, priority: 0, order: None, scope: PhantomData }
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
        self.order().tasks.push(task);
        self
    }

    /// Starts only after the event has been completed, and fails if its trigger is dropped instead.
    pub fn after_event(mut self, event: &Event) -> Self {
        self.order().events.push(event.clone());
        self
    }

    fn order(&mut self) -> &mut Order {
        self.order.get_or_insert_with(|| self.submitter.spare_order.take().unwrap_or_default())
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
        let Self { submitter, accesses, label, priority, order, .. } = self;
        let (flow, mut graph) = (&*submitter.shared, submitter.graph.borrow_mut());

        let mut binder = Binder::new(&mut graph, &flow.scheduler.settings, label.location);
        let grant = accesses.bind(&mut binder);
        if let Some(order) = &order {
            order.check(flow, &mut binder);
        }
        match (binder.finish(), grant) {
            (Ok(flags), Some(grant)) => {
                let job = Body::<A, _> { grant, body: Some(body), accesses: PhantomData };
                // SAFETY: the job lives for `'s`, which the flow's end is within, and its accesses are in `uses`, each
                // with its rights, so the histories give every earlier task that conflicts.
                let draft = unsafe { graph.tasks.draft(Plan { label, priority, flags }, job) };
                let id = graph.identify(flow, &draft);
                match order {
                    None => graph.launch(draft),
                    Some(order) => submitter.spare_order.set(Some(graph.launch_in_order(flow, draft, order))),
                }
                submitter.dispatch(graph);
                id
            }
            (outcome, _grant) => {
                let id = graph.launch_rejection(flow, label, outcome.expect_err("a binder that fails says why"));
                submitter.dispatch(graph);
                id
            }
        }
    }
}

impl Order {
    fn check(&self, flow: &Shared, binder: &mut Binder<'_>) {
        if self.tasks.iter().any(|task| task.flow != flow.id) {
            let fault = "comes after a task of another flow; order two flows with an Event";
            binder.refuse(Error::new(ErrorKind::StaleHandle, fault));
        }
    }
}

impl Graph {
    #[inline(always)]
    fn identify(&self, flow: &Shared, draft: &Draft) -> TaskId {
        TaskId { flow: flow.id, sequence: self.tasks.sequence(), slot: draft.ticket.slot() }
    }

    /// Starts a task with the accesses in `uses`.
    fn launch(&mut self, draft: Draft) {
        self.enter_histories(&draft);
        drop(self.tasks.launch(draft, 0));
    }

    /// Returns the order, emptied.
    fn launch_in_order(&mut self, flow: &Shared, mut draft: Draft, mut order: Box<Order>) -> Box<Order> {
        for task in order.tasks.drain(..) {
            if !self.tasks.follow_explicitly(task.slot, task.sequence) && flow.has_lost(task.sequence) {
                draft.flags |= flag::DOOMED;
            }
        }
        self.enter_histories(&draft);
        let holds = self.tasks.launch(draft, order.events.len() as u32);
        order.events.drain(..).zip(holds).for_each(|(event, hold)| event.detain(flow, hold));
        order
    }

    #[cold]
    fn launch_rejection(&mut self, flow: &Shared, label: Label, fault: Error) -> TaskId {
        let job = self.reject(fault);
        // SAFETY: the job touches no elements, and borrows nothing.
        let draft = unsafe { self.tasks.draft(Plan { label, priority: 0, flags: flag::CHORE }, job) };
        let id = self.identify(flow, &draft);
        self.launch(draft);
        self.strip_rights();
        id
    }

    #[inline(always)]
    fn enter_histories(&mut self, draft: &Draft) {
        for &(id, mode) in &self.uses {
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
    unsafe fn run(&mut self, _flow: &Shared, worker: WorkerId) -> Result<(), Error> {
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
