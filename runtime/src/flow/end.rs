//! Waiting for all of a flow's tasks, and ending it.

use std::{mem, panic::Location, time::Duration};

use super::{Submitter, wait::Awaited};
use crate::{
    base::{Error, simulation},
    data::DataTree,
};

impl Submitter {
    /// Waits for everything, and reports any failure.
    #[track_caller]
    pub(crate) fn drain(&self, limit: Option<Duration>) -> Result<(), Error> {
        simulation::note(Some(Location::caller()));
        if self.distribution.is_some() {
            return self.drain_together(limit);
        }
        self.settle(limit)?;
        self.shared.report()
    }

    pub(crate) fn settle(&self, limit: Option<Duration>) -> Result<(), Error> {
        loop {
            let mut graph = self.graph.borrow_mut();
            graph.close_groups();
            self.flush(&mut graph);
            // A body that ran on this thread may have submitted more, so only this test ends the loop.
            if graph.tasks.live() == 0 {
                graph.tasks.journal.iter_mut().for_each(|journal| journal.waited(None));
                graph.shrink(self.window());
                self.distribution.iter().for_each(|distribution| distribution.borrow_mut().forget_tickets());
                self.grace.set(0);
                return Ok(());
            }
            drop(graph);
            self.wait(Awaited::Everything, limit)?;
        }
    }

    /// Waits for everything, whatever it takes, and drops the data. Not from one of the flow's own tasks.
    pub(crate) fn end(&self) -> Result<(), Error> {
        let mut outcome = Ok(());
        // A datum's destructor may reach the flow, and give it more tasks and data.
        loop {
            let settled = self.settle(None);
            // Tasks may borrow, so there is no leaving before they are gone. Cancelling cures every known deadlock.
            while settled.is_err() && self.graph.borrow().tasks.live() > 0 {
                self.shared.cancel();
                drop(self.settle(None));
            }
            outcome = outcome.and(settled).and(self.shared.report());

            let mut graph = self.graph.borrow_mut();
            if graph.tasks.live() > 0 {
                continue;
            }
            outcome = outcome.and(graph.data.let_go());
            graph.leak_claimed();
            if graph.data.is_empty() {
                break;
            }
            let data = mem::replace(&mut graph.data, DataTree::new());
            drop(graph);
            outcome = outcome.and(data.destroy());
        }
        self.ended.set(true);
        self.shared.scheduler.end_lease();
        outcome
    }
}
