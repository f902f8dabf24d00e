//! Opening flows.

use std::panic::{self, AssertUnwindSafe, Location};

use super::{
    Flow,
    submitter::{Remote, Submitter},
};
use crate::{
    base::{Error, simulation},
    schedule::{Context, Parent, Runtime},
};

impl Runtime {
    /// Opens a flow whose tasks and data may borrow from the caller, and waits for them all before it returns.
    ///
    /// The flow is in the thread's [current context](crate::current_context), or else the default one.
    ///
    /// Any number of threads may do this at once, and so may a task, over its own arguments. If `program` panics, the
    /// tasks that haven't started are cancelled, and the panic goes on once the others are over.
    #[track_caller]
    pub fn scope<'env, R>(&self, program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> R) -> Result<R, Error> {
        self.scope_with(None, program, |flow, outcome| {
            if outcome.is_none() {
                flow.group().cancel();
            }
            flow.end()
        })
    }

    /// Opens a scoped flow, and runs `program` on it. `end` must end the flow. It is shown the program's value, unless
    /// that panicked.
    #[track_caller]
    pub(crate) fn scope_with<'env, R>(
        &self,
        remote: Option<Remote>,
        program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> R,
        end: impl FnOnce(&Submitter, Option<&R>) -> Result<(), Error>,
    ) -> Result<R, Error> {
        self.scheduler().check_process()?;
        let flow = Flow::new(Submitter::new(self, Parent::current()?, remote));
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| program(&flow)));
        simulation::note_location(Some(Location::caller()));
        let ended = end(&flow.submitter, outcome.as_ref().ok());
        let value = outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
        ended.map(|()| value)
    }

    /// [`scope`](Self::scope) for a program that can fail. The tasks submitted before its error still run, and a failure
    /// of theirs is reported in preference, since it came first in the program's order. [`Error::other`] wraps an error of your own.
    #[track_caller]
    pub fn try_scope<'env, R>(
        &self,
        program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.scope(program)?
    }

    /// Opens a flow that borrows nothing, and so can be stored and sent to other threads.
    ///
    /// Dropping it waits for its tasks and discards their errors: call [`wait`](Flow::wait) first to see them, or
    /// [`cancel`](Flow::cancel) to be quick. It cancels them instead if a panic drops it, or if waiting would be a
    /// deadlock.
    pub fn flow(&self) -> Flow<'static, 'static> {
        // It may outlive a task that opens it, so it is nested in no other.
        Flow::new(Submitter::new(self, None, None))
    }
}

impl Context {
    /// [`Runtime::scope`], with this as the thread's current context.
    pub fn scope<'env, R>(&self, program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> R) -> Result<R, Error> {
        self.enter(|| self.runtime().scope(program))?
    }

    /// [`Runtime::try_scope`], with this as the thread's current context.
    pub fn try_scope<'env, R>(
        &self,
        program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.scope(program)?
    }

    /// [`Runtime::flow`], in this context.
    pub fn flow(&self) -> Result<Flow<'static, 'static>, Error> {
        self.enter(|| self.runtime().flow())
    }
}
