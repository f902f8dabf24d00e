//! What few tasks have: an order besides that of their data, a place of their own, or a mark. It is out of line, in a box
//! that the flow reuses, so that a plain task pays one branch for it all.

use std::sync::Arc;

use tasklane_comm::Rank;
use tasklane_core::WorkerId;

use super::{Submitter, builder::TaskId};
use crate::{
    base::{Error, ErrorKind},
    graph::Graph,
    schedule::{ContextState, Event},
    task::{Draft, Flags, flag},
};

#[derive(Default)]
pub(crate) struct Extras {
    pub(crate) tasks: Vec<TaskId>,
    pub(crate) events: Vec<Event>,
    pub(crate) context: Option<Arc<ContextState>>,
    pub(crate) tie: Option<WorkerId>,
    pub(crate) mark: Option<u32>,
    /// A distributed flow takes it before the task is admitted.
    pub(crate) rank: Option<Rank>,
}

impl Submitter {
    /// Checks a task's extras, and has its context count it.
    pub(crate) fn admit_with(&self, extras: &Extras, flags: Flags) -> Result<(), Error> {
        let (scheduler, context) = (&self.shared.scheduler, extras.context.as_ref().unwrap_or(&self.shared.home));
        if extras.tasks.iter().any(|task| task.flow != self.shared.id) {
            let fault = "comes after a task of another flow; order two flows with an Event";
            return Err(Error::new(ErrorKind::StaleHandle, fault));
        }
        if let Some(rank) = extras.rank.filter(|&rank| rank != Rank(0)) {
            return Err(Error::new(ErrorKind::InvalidArgument, format!("names {rank}, but the flow has 1 rank")));
        }
        scheduler.check_own(context).map_err(|error| error.prefixed("can't be placed:"))?;
        self.strays.update(|strays| strays || extras.context.is_some() || extras.tie.is_some());
        match extras.tie {
            Some(worker)
                if flags & flag::OFFER == 0
                    && scheduler.check_worker(worker).is_ok()
                    && scheduler.device_index(worker).is_some() =>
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

    /// # Safety
    ///
    /// The task was admitted with these extras.
    pub(crate) unsafe fn launch_with(&self, graph: &mut Graph, mut draft: Draft, mut extras: Box<Extras>) {
        let (flow, named) = (&*self.shared, extras.context.take());
        let context = named.as_ref().unwrap_or(&flow.home);
        // SAFETY: the caller's promise.
        unsafe { draft.place(context, extras.tie.take(), extras.mark.take()) };
        for task in extras.tasks.drain(..) {
            graph.tasks.journal.iter_mut().for_each(|journal| journal.after(task.sequence));
            if !graph.tasks.follow_explicitly(task.slot, task.sequence) && flow.has_lost(task.sequence) {
                draft.flags |= flag::DOOMED;
            }
        }
        graph.enter_histories(&draft);
        let holds = graph.tasks.launch(draft, extras.events.len() as u32);
        extras.events.drain(..).zip(holds).for_each(|(event, hold)| event.detain(flow, context, hold));
        extras.rank = None;
        self.spare_extras.set(Some(extras));
    }
}
