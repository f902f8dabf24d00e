//! The run of a declared datum's initialiser, and the tasks and threads that wait for it.

use std::{mem, panic::Location, sync::Arc, time::Duration};

use super::{
    making_deadlock::{DeadlockWatch, InInitialiser, find_deadlocks_through},
    source::{Initialiser, Memory},
};
use crate::{
    base::{Deadline, Error, Mutex, Parker, SourceLine, Wait, WaitStep, block_on, contain},
    schedule::{Ready, SeatRelease, Task},
};

pub(crate) struct Making {
    state: Mutex<State>,
    /// Where the datum was declared.
    location: &'static Location<'static>,
}

enum State {
    NotBegun(Initialiser<'static>),
    Running(Waiters),
    Over,
}

#[derive(Default)]
struct Waiters {
    /// They have yet to start, and so wait without a thread.
    tasks: Vec<Ready>,
    threads: Vec<Arc<Parker<()>>>,
}

impl Making {
    pub(super) fn new(initialiser: Initialiser<'static>, location: &'static Location<'static>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State::NotBegun(initialiser)), location })
    }

    pub(super) fn declared_at(&self) -> SourceLine {
        SourceLine(self.location)
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(*self.state.lock(), State::Running(_))
    }

    /// Runs the initialiser and gives its result to `store`. If that has begun already, this waits for it instead.
    pub(super) fn run_or_wait(self: &Arc<Self>, store: impl FnOnce(Result<Memory, Error>)) -> Result<(), Error> {
        let Some(initialiser) = self.begin() else { return self.wait() };
        let inside = InInitialiser::enter(self);
        let memory = contain(initialiser);
        drop(inside);
        store(memory.map_err(|error| {
            error.prefixed(format_args!("needed the datum declared at {}, whose initialiser", self.declared_at()))
        }));
        self.end();
        Ok(())
    }

    /// Keeps a task that needs the datum, and queues it again when the initialiser is no longer running. That may be at once.
    pub(crate) fn set_aside(self: &Arc<Self>, task: Ready) {
        let mut state = self.state.lock();
        if let State::Running(waiters) = &mut *state {
            let (group, sequence) = (task.share_owner(), task.sequence());
            waiters.tasks.push(task);
            drop(state);
            find_deadlocks_through(self, &group, sequence);
        } else {
            drop(state);
            queue_again(task);
        }
    }

    /// Whether any task that has been set aside passes a test.
    pub(super) fn holds_up_any(&self, test: impl Fn(&Task) -> bool) -> bool {
        matches!(&*self.state.lock(), State::Running(waiters) if waiters.tasks.iter().any(|task| test(task)))
    }

    /// Returns the initialiser, unless it has been taken already.
    fn begin(&self) -> Option<Initialiser<'static>> {
        let mut state = self.state.lock();
        match mem::replace(&mut *state, State::Running(Waiters::default())) {
            State::NotBegun(initialiser) => Some(initialiser),
            later => {
                *state = later;
                None
            }
        }
    }

    fn end(&self) {
        let state = mem::replace(&mut *self.state.lock(), State::Over);
        if let State::Running(Waiters { tasks, threads }) = state {
            tasks.into_iter().for_each(queue_again);
            threads.iter().for_each(|parker| parker.unpark());
        }
    }

    fn wait(self: &Arc<Self>) -> Result<(), Error> {
        let parker = Arc::new(Parker::new());
        match &mut *self.state.lock() {
            State::Running(waiters) => waiters.threads.push(parker.clone()),
            State::NotBegun(_) | State::Over => return Ok(()),
        }
        // The initialiser may need this worker in order to finish.
        let _released = SeatRelease::begin();
        let mut wait = MakingWait { making: self, watch: DeadlockWatch::for_datum(self, &parker) };
        block_on(&mut wait, &*parker, Deadline::NEVER)
    }
}

fn queue_again(task: Ready) {
    task.share_owner().scheduler().queue_again(task);
}

/// A wait for an initialiser that is running.
struct MakingWait<'a> {
    making: &'a Making,
    watch: DeadlockWatch,
}

impl Wait for MakingWait<'_> {
    type Output = ();

    fn poll(&mut self) -> Result<WaitStep<()>, Error> {
        self.watch.check()?;
        Ok(if self.making.is_running() { WaitStep::Pending(None) } else { WaitStep::Done(()) })
    }

    fn timed_out(&mut self, limit: Duration) -> String {
        format!("timed out after {limit:?} while the datum declared at {} was being made", self.making.declared_at())
    }
}
