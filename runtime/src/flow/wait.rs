//! The three waits of a submitter: for room under the bound, for some tasks, and for all of them.

use std::{
    cell::{Cell, RefMut},
    mem, ptr,
    time::Duration,
};

use super::{Submitter, history::Graph, shared::Shared};
use crate::{
    Error, ErrorKind,
    data::tree::Tree,
    error::Tasks,
    platform::{after, now},
    schedule::{
        running,
        waiter::{Goal, Waiter},
    },
    task::{
        block::Ready,
        slab::{Search, Ticket},
    },
};

/// How long a submitter that can't help sleeps in the hope of half the window, before it settles for any room.
const HOPE: Duration = Duration::from_millis(1);
/// How often a waiter looks again when a pause means that no worker will wake it.
const PAUSED_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Room,
    Join(Ticket),
    Everything,
}

struct Wait<'a> {
    submitter: &'a Submitter,
    awaited: Awaited,
    search: Cell<Option<Search>>,
}

impl Wait<'_> {
    /// How many finished tasks must have come back.
    #[inline]
    fn returns_wanted(&self, settle: bool) -> usize {
        let (live, window) = (self.submitter.graph.borrow().tasks.live(), self.submitter.window());
        match self.awaited {
            Awaited::Room if settle => live.saturating_sub(window - 1),
            Awaited::Room => live.saturating_sub(window / 2),
            Awaited::Join(_) => usize::MAX,
            Awaited::Everything => live,
        }
    }

    fn search(&self, graph: &mut Graph, join: Ticket) -> Search {
        let search = self.search.get().unwrap_or_else(|| graph.tasks.search(join));
        self.search.set(Some(search));
        search
    }

    #[cold]
    fn timed_out(&self, limit: Duration) -> Error {
        let (flow, graph) = (&self.submitter.shared, &mut *self.submitter.graph.borrow_mut());
        let search = if let Awaited::Join(join) = self.awaited { Some(self.search(graph, join)) } else { None };
        let unfinished = graph.tasks.unfinished(search);
        let mut message = format!("timed out after {limit:?} with {} unfinished", Tasks(unfinished.len() as u64));
        if let Some((first, runnable)) = unfinished.into_iter().min_by_key(|(task, _)| task.sequence) {
            let state = match runnable {
                _ if flow.gates.detain(first.sequence) => "is waiting for an event",
                true => "is running, or waiting for a worker",
                false => "is about to become ready",
            };
            message += &format!("; the earliest, {}, {state}", first.label);
        }
        if flow.scheduler.is_paused() {
            message += "; the runtime is paused";
        }
        Error::new(ErrorKind::TimedOut, message)
    }
}

impl Goal for Wait<'_> {
    #[inline]
    fn is_reached(&self, unflushed: usize, idle: bool) -> bool {
        match self.awaited {
            Awaited::Join(join) => self.submitter.graph.borrow().tasks.is_finished(join),
            _ => self.submitter.shared.returns.count() + unflushed >= self.returns_wanted(idle),
        }
    }

    #[inline]
    fn needs(&self, task: &Ready) -> bool {
        let Awaited::Join(join) = self.awaited else { return true };
        let graph = &mut *self.submitter.graph.borrow_mut();
        let search = self.search(graph, join);
        ptr::eq(task.flow(), &*self.submitter.shared) && graph.tasks.is_needed(search, task)
    }
}

impl Submitter {
    #[inline]
    fn window(&self) -> usize {
        self.shared.scheduler.settings.window
    }

    /// Queues the tasks that are ready, and then keeps the flow within its bound.
    #[inline]
    pub(super) fn dispatch(&self, mut graph: RefMut<'_, Graph>) {
        self.flush(&mut graph);
        if graph.tasks.live() >= self.window() {
            drop(graph);
            self.throttle();
        }
    }

    #[inline]
    pub(super) fn flush(&self, graph: &mut Graph) {
        self.shared.scheduler.submit(&mut graph.tasks.ready, &mut graph.pace);
    }

    #[inline(never)]
    fn throttle(&self) {
        if let Some(grace) = self.grace.get().checked_sub(1) {
            self.grace.set(grace);
        } else if !self.shared.scheduler.is_paused() || self.shared.is_cancelled() {
            // Its only errors are deadlocks, which going past the bound avoids.
            drop(self.wait(Awaited::Room, None));
        }
    }

    /// Waits, and then takes finished tasks back.
    pub(super) fn wait(&self, awaited: Awaited, limit: Option<Duration>) -> Result<(), Error> {
        let wait = Wait { submitter: self, awaited, search: Cell::new(None) };
        let outcome = if wait.is_reached(0, true) { Ok(()) } else { self.block(&wait, limit) };
        self.graph.borrow_mut().tasks.reclaim();
        outcome
    }

    fn block(&self, wait: &Wait<'_>, limit: Option<Duration>) -> Result<(), Error> {
        let (flow, scheduler) = (&self.shared, &*self.shared.scheduler);
        if running::is_inside(flow) {
            let message =
                "a task waited for its own flow, which can't finish before it does; wait from outside the task";
            return Err(Error::new(ErrorKind::Deadlock, message));
        }
        let (deadline, for_room) = (limit.and_then(after), matches!(wait.awaited, Awaited::Room));
        let mut hope = for_room.then(|| after(HOPE)).flatten();
        let mut waiter = Waiter::new(flow, self.helping.get() && limit.is_none());
        while !waiter.help(wait) {
            hope = hope.filter(|&until| now() < until);
            let returned = flow.returns.count();
            if wait.is_reached(0, hope.is_none()) {
                break;
            } else if let Some(limit) = limit.filter(|_| deadline.is_some_and(|deadline| now() >= deadline)) {
                return Err(wait.timed_out(limit));
            }

            let (mut wanted, mut alarm) = (wait.returns_wanted(hope.is_none()), hope.or(deadline));
            let paused = scheduler.is_paused();
            if paused {
                if flow.lineage().any(Shared::is_cancelled) {
                    self.discard();
                } else if for_room {
                    break;
                } else if limit.is_none()
                    && scheduler.is_paused_by_this_thread()
                    && scheduler.is_holding_back(flow, wait)
                {
                    let message = "waited for tasks on the thread that has paused the runtime; resume it first";
                    return Err(Error::new(ErrorKind::Deadlock, message));
                }
                if flow.is_cancelled() || scheduler.is_paused_by_this_thread() {
                    alarm = alarm.into_iter().chain(after(PAUSED_POLL)).min();
                }
            } else if for_room && !flow.gates.are_empty() {
                let tasks = &self.graph.borrow().tasks;
                if !tasks.any_runnable() {
                    // The submitter may be the one to complete the events. The grace grows, as looking again costs more.
                    self.grace.set(self.window().max(tasks.live() / 8));
                    break;
                }
                wanted = returned + 1;
            }
            if flow.returns.wake_at(wanted) {
                waiter.sleep(paused, alarm);
            }
        }
        Ok(())
    }

    /// Drops the tasks of a flow that is cancelled, or is nested in one that is, while the runtime is paused.
    fn discard(&self) {
        if !self.shared.is_cancelled() {
            self.shared.cancel();
        }
        self.shared.scheduler.discard(&self.shared);
    }

    /// Waits for everything, and reports any failure.
    pub(super) fn drain(&self, limit: Option<Duration>) -> Result<(), Error> {
        self.settle(limit)?;
        self.shared.report()
    }

    fn settle(&self, limit: Option<Duration>) -> Result<(), Error> {
        loop {
            let mut graph = self.graph.borrow_mut();
            graph.close_groups();
            self.flush(&mut graph);
            // A body that ran on this thread may have submitted more, so only this test ends the loop.
            if graph.tasks.live() == 0 {
                graph.shrink(self.window());
                self.grace.set(0);
                return Ok(());
            }
            drop(graph);
            self.wait(Awaited::Everything, limit)?;
        }
    }

    /// Waits for everything, whatever it takes, and drops the data. Not from one of the flow's own tasks.
    pub(super) fn end(&self) -> Result<(), Error> {
        let settled = self.settle(None);
        // Tasks may borrow, so there is no leaving before they are gone. Cancelling cures the deadlock of a pause.
        while settled.is_err() && self.graph.borrow().tasks.live() > 0 {
            self.shared.cancel();
            drop(self.settle(None));
        }
        self.ended.set(true);
        self.shared.scheduler.end_lease();

        let mut graph = self.graph.borrow_mut();
        graph.leak_claimed();
        let data = mem::replace(&mut graph.data, Tree::new(self.shared.id));
        drop(graph);
        let reported = self.shared.report();
        drop(data);
        settled.and(reported)
    }
}
