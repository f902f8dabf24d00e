//! Waiting for all of a flow's tasks, and ending it.

use std::{mem::ManuallyDrop, ops::Deref, panic::Location, thread, time::Duration};

use super::{goal::Awaited, submitter::Submitter};
use crate::{
    base::{Deadline, Error, simulation},
    schedule::running,
};

impl Submitter {
    /// Waits for everything, and reports any failure.
    #[track_caller]
    pub(super) fn wait_and_report(&self, limit: Option<Duration>) -> Result<(), Error> {
        self.group.scheduler().check_process()?;
        simulation::note_location(Some(Location::caller()));
        let outcome = match self.router() {
            Some(router) => router.wait(self, limit),
            None => self.wait_for_all(Deadline::after(limit)).and_then(|()| self.group.report()),
        };
        let is_idle = self.graph.borrow().tasks().live() == 0;
        if is_idle { outcome.and(self.free_scratch()) } else { outcome }
    }

    /// Drops the spare scratch buffers, whose destructors may use the flow.
    fn free_scratch(&self) -> Result<(), Error> {
        let pool = self.graph.borrow().scratch_pool();
        pool.map_or(Ok(()), |pool| pool.clear())
    }

    /// Waits until no task is unfinished. Failures are left for the caller to report.
    pub(crate) fn wait_for_all(&self, deadline: Deadline) -> Result<(), Error> {
        loop {
            let mut graph = self.graph.borrow_mut();
            graph.close_groups();
            self.flush(&mut graph);
            // A body that ran on this thread may have submitted more, so only this test ends the loop.
            if graph.tasks().live() == 0 {
                if let Some(journal) = graph.journal() {
                    journal.waited(None);
                }
                graph.shrink();
                self.throttle.reset();
                self.awaited_tasks.set(self.group.completions().submitted());
                self.group.forget_seatless_tasks();
                return Ok(());
            }
            drop(graph);
            self.wait(Awaited::Everything, deadline)?;
        }
    }

    /// Waits for everything, whatever it takes, and drops the data. It must not be called from one of the flow's own tasks.
    pub(crate) fn end(&self) -> Result<(), Error> {
        // In a forked child no thread is left that could run a task, so nothing is borrowed any more.
        self.group.scheduler().check_process()?;
        let mut outcome = Ok(());
        // A datum's destructor may reach the flow, and give it more tasks and data.
        loop {
            let waited = self.wait_for_all(Deadline::NEVER);
            // Tasks may borrow, so there is no leaving before they are gone. Cancelled tasks need no worker and no thread.
            while waited.is_err() && self.graph.borrow().tasks().live() > 0 {
                self.group.cancel();
                drop(self.wait_for_all(Deadline::NEVER));
            }
            outcome = outcome.and(waited).and(self.group.report()).and(self.free_scratch());
            let mut graph = self.graph.borrow_mut();
            if graph.tasks().live() > 0 {
                continue;
            }
            outcome = outcome.and(graph.let_go());
            if graph.data().is_empty() {
                break;
            }
            let data = graph.take_data();
            drop(graph);
            outcome = outcome.and(data.destroy());
        }
        self.has_ended.set(true);
        self.group.scheduler().return_borrowed_seat();
        outcome
    }

    /// Whether the caller can wait for the end. It can't if it is one of the flow's own tasks, or a task that one of those is
    /// waiting for. Finding that out takes a wait, and cancels the flow if the wait fails.
    fn can_end_here(&self) -> bool {
        if running::is_inside(&self.group) {
            return false;
        } else if !self.group.is_foreign_to_calling_task() || self.wait_for_all(Deadline::NEVER).is_ok() {
            return true;
        }
        self.group.cancel();
        self.wait_for_all(Deadline::NEVER).is_ok()
    }
}

/// Ends a flow when it is dropped. It has no lifetimes, so that a scope can lend out a flow for the flow's own `'s`.
pub(super) struct EndOnDrop(Option<Submitter>);

impl EndOnDrop {
    pub(super) fn new(submitter: Submitter) -> Self {
        Self(Some(submitter))
    }
}

impl Deref for EndOnDrop {
    type Target = Submitter;

    #[inline]
    fn deref(&self) -> &Submitter {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        let Some(submitter) = self.0.take_if(|submitter| !submitter.has_ended.get()) else { return };
        if thread::panicking() && !submitter.opened_in_panic {
            submitter.group.cancel();
        }
        // If `end` is never called, the flow must leak, since its tasks may still be running.
        let submitter = ManuallyDrop::new(submitter);
        let end = |submitter: ManuallyDrop<Submitter>| drop(ManuallyDrop::into_inner(submitter).end());
        if submitter.group.scheduler().has_forked() {
            // The parent's threads may have left it in any state.
        } else if submitter.can_end_here() {
            end(submitter);
        } else {
            // Only a flow that borrows nothing gets here, so it may outlive the caller.
            let scheduler = submitter.group.scheduler().clone();
            drop(scheduler.spawn("tasklane-end", move |_| end(submitter)));
        }
    }
}
