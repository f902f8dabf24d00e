//! What few tasks have: an order besides that of their data, a place of their own, or a mark. It is out of line, in a box
//! that the flow reuses, so that a plain task pays one branch for it all.

use std::sync::Arc;

use tasklane_comm::Rank;
use tasklane_core::WorkerId;

use super::{builder::TaskId, submitter::Submitter};
use crate::{
    base::{Error, ErrorKind},
    graph::Graph,
    schedule::{ContextState, Event, TaskGroup},
    task::{Fate, Holds, TaskOptions},
};

#[derive(Default)]
pub(crate) struct Extras {
    pub(crate) tasks: Vec<TaskId>,
    pub(crate) events: Vec<Event>,
    pub(super) context: Option<Arc<ContextState>>,
    pub(super) tie: Option<WorkerId>,
    pub(super) mark: Option<u32>,
    /// A router takes it before the task is admitted.
    pub(crate) rank: Option<Rank>,
}

impl Extras {
    /// Makes the graph's next task follow the tasks that these name. Returns its context and its options.
    #[inline(never)]
    pub(super) fn apply<'a>(&'a self, group: &'a TaskGroup, graph: &mut Graph) -> (&'a Arc<ContextState>, TaskOptions) {
        let mut fate = None;
        for task in &self.tasks {
            if !task.precede_next(graph) && group.has_lost(task.sequence()) {
                fate = Some(Fate::PredecessorFailed);
            }
        }
        let options = TaskOptions { tie: self.tie, mark: self.mark, fate, tag: 0, holds: self.events.len() as u32 };
        (self.context.as_ref().unwrap_or(group.home()), options)
    }
}

impl Submitter {
    /// Checks a task's extras, and has its context count it.
    pub(super) fn admit_with(&self, extras: &Extras, is_placed: bool) -> Result<(), Error> {
        let (scheduler, context) = (self.group.scheduler(), extras.context.as_ref().unwrap_or(self.group.home()));
        if extras.tasks.iter().any(|task| !task.is_of(&self.group)) {
            let fault = "comes after a task of another flow; order two flows with an Event";
            return Err(Error::new(ErrorKind::StaleHandle, fault));
        }
        if let Some(rank) = extras.rank.filter(|&rank| rank != Rank(0)) {
            return Err(Error::new(ErrorKind::InvalidArgument, format!("names {rank}, but the flow has 1 rank")));
        }
        scheduler.check_own(context).map_err(|error| error.prefixed("can't be placed:"))?;
        if extras.context.is_some() || extras.tie.is_some() {
            self.note_task_elsewhere();
        }
        match extras.tie {
            Some(worker)
                if !is_placed && scheduler.check_worker(worker).is_ok() && scheduler.device_index(worker).is_some() =>
            {
                Err(Error::new(
                    ErrorKind::Unrunnable,
                    format!("is tied to {worker}, which is a device; give it a body for that"),
                ))
            }
            Some(worker) => scheduler.admit_tied(context, self.shard, worker),
            None => scheduler.admit(context, self.shard),
        }
    }

    /// Gives a task's holds to its events, and keeps its extras for the next task.
    pub(super) fn hold_for_events(&self, mut extras: Box<Extras>, holds: Holds<TaskGroup>) {
        let Extras { tasks, events, context, tie, mark, rank } = &mut *extras;
        for (event, hold) in events.drain(..).zip(holds) {
            event.hold_back(&self.group, context.as_ref().unwrap_or(self.group.home()), hold);
        }
        tasks.clear();
        (*context, *tie, *mark, *rank) = (None, None, None, None);
        self.spare_extras.set(Some(extras));
    }
}
