//! The three waits of a submitter: for room under the bound, for some tasks, and for all of them.

use std::{
    cell::{Cell, RefMut},
    ptr,
    time::Duration,
};

use super::Submitter;
use crate::{
    base::{Error, ErrorKind, after, now, simulation},
    graph::Graph,
    schedule::{Goal, Obstacle, POLL, TaskGroup, Vigil, Waiter, running},
    task::{Ready, Search, Ticket, Unfinished, flag},
};

/// How long a submitter that can't help sleeps in the hope of half the window, before it settles for any room.
const HOPE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Room,
    Joins([Ticket; 2]),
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
            Awaited::Joins(_) => usize::MAX,
            Awaited::Everything => live,
        }
    }

    #[inline(never)]
    fn have_finished(&self, joins: [Ticket; 2]) -> bool {
        joins.iter().all(|&join| self.submitter.graph.borrow().tasks.is_finished(join))
    }

    #[inline(never)]
    fn leads_to_joins(&self, task: &Ready) -> bool {
        let graph = &mut *self.submitter.graph.borrow_mut();
        ptr::eq(task.flow(), &*self.submitter.shared)
            && self.search(graph).is_some_and(|search| graph.tasks.is_needed(search, task))
    }

    /// None if it needs every task.
    fn search(&self, graph: &mut Graph) -> Option<Search> {
        let Awaited::Joins(joins) = self.awaited else { return None };
        self.search.set(self.search.get().or_else(|| Some(graph.tasks.search(joins))));
        self.search.get()
    }

    /// Looks at the unfinished tasks that it needs.
    fn with_needed<R>(&self, look: impl FnOnce(Vec<Unfinished<'_>>) -> R) -> R {
        let graph = &mut *self.submitter.graph.borrow_mut();
        let search = self.search(graph);
        let needed = graph.tasks.needed(search);
        look(graph.tasks.describe(&needed))
    }

    #[cold]
    fn stall(&self) -> String {
        let search = self.search(&mut self.submitter.graph.borrow_mut());
        self.submitter.stall(search) + &self.submitter.shared.scheduler.running_tasks()
    }

    /// Whether a pause keeps it from ending: it needs a queued task, or a running one that is itself held back.
    fn is_held_back(&self) -> bool {
        let flow = &self.submitter.shared;
        flow.scheduler.is_holding_back(flow, self)
            || self.with_needed(|tasks| tasks.iter().any(|task| task.flags & flag::HELD_BACK != 0))
    }

    /// Whether it needs a task whose workers this thread has lent.
    fn is_lent_out(&self) -> bool {
        let obstacles = self.submitter.shared.scheduler.obstacles();
        let is_lent = |task: &Unfinished<'_>| matches!(obstacles(task.whereabouts), Some((Obstacle::Lent, _)));
        self.with_needed(|tasks| tasks.iter().any(|task| task.is_runnable && is_lent(task)))
    }
}

impl Goal for Wait<'_> {
    #[inline(always)]
    fn is_reached(&self, unflushed: usize, idle: bool) -> bool {
        match self.awaited {
            Awaited::Joins(joins) => self.have_finished(joins),
            _ => self.submitter.shared.returns.count() + unflushed >= self.returns_wanted(idle),
        }
    }

    #[inline(always)]
    fn needs(&self, task: &Ready) -> bool {
        match self.awaited {
            Awaited::Everything => true,
            // A transfer is short, and another rank may be waiting for it.
            _ if self.submitter.distribution.is_some() && task.is_chore() => true,
            Awaited::Room => self.submitter.kinds.is_familiar(task),
            Awaited::Joins(_) => self.leads_to_joins(task),
        }
    }
}

impl Submitter {
    #[inline]
    pub(crate) fn window(&self) -> usize {
        self.shared.scheduler.settings.window
    }

    /// Queues the tasks that are ready, and then keeps the flow within its bound.
    #[inline]
    pub(crate) fn dispatch(&self, mut graph: RefMut<'_, Graph>) {
        let Graph { tasks, pace, .. } = &mut *graph;
        self.shared.scheduler.submit(&self.shared, &mut tasks.ready, pace);
        if graph.tasks.live() >= self.window() {
            drop(graph);
            self.throttle();
        }
    }

    pub(crate) fn flush(&self, graph: &mut Graph) {
        self.shared.scheduler.hand_in(&self.shared, &mut graph.tasks.ready, &mut graph.pace);
    }

    #[inline(never)]
    fn throttle(&self) {
        if let Some(grace) = self.grace.get().checked_sub(1) {
            self.grace.set(grace);
        } else if !self.shared.scheduler.is_paused() || self.shared.is_cancelled() {
            simulation::note(None);
            // Its only errors are deadlocks, which going past the bound avoids.
            drop(self.wait(Awaited::Room, None));
        }
    }

    /// Waits, and then takes finished tasks back.
    pub(crate) fn wait(&self, awaited: Awaited, limit: Option<Duration>) -> Result<(), Error> {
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
        let vigil = Vigil::new(flow);
        let mut waiter = Waiter::new(flow, self.helping.get() && limit.is_none() && vigil.is_none(), for_room);
        let start = flow.link.as_ref().map(|_| now());
        let outcome = loop {
            if waiter.help(wait) {
                break Ok(());
            }
            let is_pauser = scheduler.is_paused_by_this_thread();
            if is_pauser {
                // So that tasks which are waiting say whether they are held back.
                scheduler.wake_waiters();
            }
            hope = hope.filter(|&until| now() < until);
            let (wake_epoch, returned, paused) = (scheduler.wake_epoch(), flow.returns.count(), scheduler.is_paused());
            if wait.is_reached(0, hope.is_none()) {
                break Ok(());
            } else if let Some(limit) = limit.filter(|_| deadline.is_some_and(|deadline| now() >= deadline)) {
                break Err(Error::new(ErrorKind::TimedOut, format!("timed out after {limit:?} {}", wait.stall())));
            }

            let (is_cancelled, is_lender) =
                (flow.lineage().any(TaskGroup::is_cancelled), scheduler.is_lent_by_this_thread());
            let (mut wanted, mut is_unsure) = (wait.returns_wanted(hope.is_none()), false);
            if is_cancelled && (paused || self.any_runnable(|_, is_obstructed| is_obstructed)) {
                self.discard();
            } else if for_room && paused {
                break Ok(());
            } else if for_room && flow.link.as_ref().is_some_and(|link| link.take_grace(flow)) {
                self.grace.set(self.graph.borrow().tasks.live());
                break Ok(());
            } else if for_room && self.may_stall(hope.is_none()) {
                // A task that wants its turn may be behind one that can't run.
                is_unsure =
                    !self.any_runnable(|task, is_obstructed| !is_obstructed && task.flags & flag::WANTS_TURN == 0);
                // A look between one task's end and its successor's release finds none either, so there must be a cause.
                if is_unsure && (self.may_stall(false) || self.any_runnable(|_, is_obstructed| is_obstructed)) {
                    // The submitter may be the one to mend that. The grace grows, as looking again costs more.
                    self.grace.set(self.window().max(self.graph.borrow().tasks.live() / 8));
                    break Ok(());
                }
                wanted = returned + 1;
            } else if !for_room && limit.is_none() {
                let is_held_back = paused && wait.is_held_back();
                running::set_held_back(scheduler, is_held_back);
                if is_held_back && is_pauser {
                    break Err(deadlock("has paused the runtime; resume it first"));
                } else if is_lender && wait.is_lent_out() {
                    break Err(deadlock("has lent their workers; let lend() return first"));
                }
            }
            let poll = is_cancelled || is_pauser || is_lender || is_unsure || scheduler.settings.simulated.is_some();
            let poll = poll.then(|| flow.parker.doze(after(POLL))).flatten();
            simulation::explain(|| wait.stall());
            let watch = start.and_then(|start| self.keep_watch(start, limit.is_none(), || !wait.is_reached(0, true)));
            let guard = vigil.as_ref().and_then(|vigil| vigil.look(|| wait.stall()));
            if flow.returns.wake_at(wanted) {
                waiter.sleep(wake_epoch, hope.or(deadline).into_iter().chain(poll).chain(watch).chain(guard).min());
            }
        };
        if !for_room {
            running::set_held_back(scheduler, false);
        }
        vigil.into_iter().filter(|_| outcome.is_ok() && flow.counts.unfinished() == 0).for_each(Vigil::relieve);
        outcome
    }

    /// Whether its tasks might all be waiting for something other than each other. Finding out about those in other
    /// contexts costs more, and is left until the wait has been `long`.
    fn may_stall(&self, long: bool) -> bool {
        let flow = &self.shared;
        !flow.gates.are_empty() || long && self.strays.get() || flow.scheduler.obstacle(&flow.home, None).is_some()
    }

    /// Whether any queued or running task passes a test, which is told whether no worker will come for it.
    fn any_runnable(&self, test: impl Fn(&Unfinished<'_>, bool) -> bool) -> bool {
        let obstacles = self.shared.scheduler.obstacles();
        self.graph.borrow().tasks.runnable().any(|task| test(&task, obstacles(task.whereabouts).is_some()))
    }

    /// Drops the tasks of a flow that is cancelled, or is nested in one that is, when no worker will.
    fn discard(&self) {
        if !self.shared.is_cancelled() {
            self.shared.cancel();
        }
        self.shared.scheduler.discard(&self.shared);
    }
}

fn deadlock(cause: &str) -> Error {
    Error::new(ErrorKind::Deadlock, format!("waited for tasks on the thread that {cause}"))
}
