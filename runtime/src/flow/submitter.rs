//! A flow without its lifetimes: the state that the submitting thread owns.

use std::{
    cell::{Cell, RefCell, RefMut},
    sync::Arc,
    thread,
};

use tasklane_comm::Rank;

use super::{
    extras::Extras,
    graph_cell::{GraphCell, LentGraph},
    router::Router,
    stall::describe_stall,
    supervisor::{FlowSupervisor, close_access_group},
    throttle::Throttle,
};
use crate::{
    graph::{Graph, Journal},
    schedule::{HomeGuard, Parent, ProgressSource, Runtime, Shard, StallRegistration, SubmissionPace, TaskGroup},
};

pub(crate) struct Submitter {
    pub(super) graph: GraphCell,
    pub(super) group: Arc<TaskGroup>,
    router: Option<Box<dyn Router>>,
    pace: RefCell<SubmissionPace>,
    pub(super) shard: Shard,
    pub(super) spare_extras: Cell<Option<Box<Extras>>>,
    pub(super) throttle: Throttle,
    pub(super) helping: Cell<bool>,
    /// How many tasks it had submitted when it last waited for them all.
    pub(super) awaited_tasks: Cell<u64>,
    pub(super) has_ended: Cell<bool>,
    /// Whether the thread was unwinding already when the flow was opened.
    pub(super) opened_in_panic: bool,
    _home: Option<HomeGuard>,
    _watched: Option<StallRegistration>,
    pub(super) runtime: Runtime,
}

/// What makes a flow one part of a program that also runs elsewhere.
pub(crate) struct Remote {
    pub(crate) router: Box<dyn Router>,
    pub(crate) progress: Box<dyn ProgressSource>,
    /// By this a trace matches the flow with its other parts.
    pub(crate) trace_tag: (u64, Rank),
}

impl Submitter {
    pub(super) fn new(runtime: &Runtime, parent: Option<Parent>, remote: Option<Remote>) -> Self {
        let (scheduler, tag) = (runtime.scheduler(), remote.as_ref().map(|remote| remote.trace_tag));
        let (router, progress) = remote.map(|remote| (remote.router, remote.progress)).unzip();
        let group = TaskGroup::new(scheduler, parent, Box::<FlowSupervisor>::default(), progress);
        let journal =
            scheduler.trace().filter(|_| !scheduler.has_forked()).map(|trace| Journal::new(trace, group.id(), tag));
        let lent = scheduler.stalls().map(|_| LentGraph::default());
        let submitter = Self {
            graph: GraphCell::new(Graph::new(&group, close_access_group, journal), lent.clone()),
            router,
            pace: RefCell::default(),
            shard: Shard::of_this_thread(),
            spare_extras: Cell::new(None),
            throttle: Throttle::default(),
            helping: Cell::new(scheduler.settings().helping),
            awaited_tasks: Cell::new(0),
            has_ended: Cell::new(false),
            opened_in_panic: thread::panicking(),
            _home: HomeGuard::new(scheduler, group.home()),
            _watched: lent.and_then(|lent| {
                StallRegistration::new(&group, move |group| Some(describe_stall(group, lent.lock().as_ref()?, None)))
            }),
            group,
            runtime: runtime.clone(),
        };
        if let Some(bytes) = scheduler.settings().budget {
            submitter.set_budget(bytes);
        }
        submitter
    }

    #[inline]
    pub(crate) fn graph(&self) -> &GraphCell {
        &self.graph
    }

    #[inline]
    pub(crate) fn group(&self) -> &Arc<TaskGroup> {
        &self.group
    }

    #[inline]
    pub(crate) fn router(&self) -> Option<&dyn Router> {
        self.router.as_deref()
    }

    /// Counts a submission, queues the tasks that are ready, and then keeps the flow within its window.
    #[inline]
    pub(crate) fn dispatch(&self, mut graph: RefMut<'_, Graph>) {
        self.group.scheduler().submit(&self.group, graph.tasks_mut().ready(), &mut self.pace.borrow_mut());
        if graph.tasks().live() >= graph.window() {
            drop(graph);
            self.wait_for_room();
        }
    }

    /// Queues the tasks that are ready, and never waits.
    pub(crate) fn flush(&self, graph: &mut Graph) {
        self.group.scheduler().queue_submitted(&self.group, graph.tasks_mut().ready(), &mut self.pace.borrow_mut());
    }
}
