//! The handle that owns the workers.

use std::{
    fmt,
    marker::PhantomData,
    panic::{self, AssertUnwindSafe, Location},
    path::PathBuf,
    sync::{Arc, Weak},
};

use tasklane_comm::Comm;
use tasklane_core::WorkerId;

use super::Scheduler;
use crate::{
    base::{Error, Recorder, Settings, simulation},
    builder::Builder,
    data::{Kept, Matrix, MatrixBuf},
    flow::Flow,
    offload::DeviceSet,
};

/// A set of workers. Clones are cheap and share them; they stop when the last clone and the last flow are gone.
///
/// ```
/// let runtime = tasklane::Runtime::new()?;
/// let mut count = 0;
/// runtime.scope(|flow| {
///     let count = flow.data(&mut count);
///     flow.task(count.update()).run(|count| *count += 1);
/// })?;
/// assert_eq!(count, 1);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone)]
pub struct Runtime(Arc<Owner>);

/// The threads share the scheduler too, so its own count can't tell when users are done with it.
struct Owner(Arc<Scheduler>);

/// The scheduler's way back to its runtime.
pub(crate) struct WeakRuntime(Weak<Owner>);

impl WeakRuntime {
    pub(crate) fn upgrade(&self) -> Option<Runtime> {
        self.0.upgrade().map(Runtime)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Runtime {
    /// Starts a runtime with the settings of the environment, or else the defaults.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// Collective: [`new`](Self::new) for one rank, which takes its share of its node's cores and devices.
    pub fn on(comm: &Comm) -> Result<Self, Error> {
        Self::builder().build_on(comm)
    }

    /// Settings for a new runtime.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn start(settings: Settings, fleet: DeviceSet, trace: Option<PathBuf>) -> Result<Self, Error> {
        let cores = (0..settings.workers as u16).map(|index| WorkerId::new(index).to_string());
        let lanes =
            || (cores.chain(fleet.stations.iter().map(|station| station.node.to_string())).collect(), settings.workers);
        let trace = trace.map(|path| Recorder::new(path, settings.trace_memory, lanes())).transpose()?;
        let runtime =
            Self(Arc::new_cyclic(|owner| Owner(Scheduler::new(settings, fleet, trace, WeakRuntime(owner.clone())))));
        runtime.scheduler().start()?;
        Ok(runtime)
    }

    pub(crate) fn scheduler(&self) -> &Arc<Scheduler> {
        &self.0.0
    }

    /// How many tasks it runs at once on the CPU. These workers are numbered from 0, and its [devices](Self::devices) follow.
    pub fn workers(&self) -> usize {
        self.scheduler().settings.workers
    }

    /// The CPU to which a worker is pinned. It is none unless the runtime was built with [`pin`](Builder::pin).
    pub fn cpu(&self, worker: WorkerId) -> Option<usize> {
        self.scheduler().cpu(worker)
    }

    /// Opens a flow whose tasks and data may borrow from the caller, and waits for them all before it returns.
    ///
    /// The flow is in the thread's [current context](crate::current_context), or else the default one.
    ///
    /// Any number of threads may do this at once, and so may a task, over its own arguments. If `program` panics, the
    /// tasks that haven't started are cancelled, and the panic goes on once the others are over.
    #[track_caller]
    pub fn scope<'env, R>(&self, program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> R) -> Result<R, Error> {
        let flow = Flow::scoped(self);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| program(&flow)));
        if outcome.is_err() {
            flow.cancel();
        }
        simulation::note(Some(Location::caller()));
        let ended = flow.end();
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
        Flow::owned(self)
    }

    /// Keeps a value across flows.
    pub fn keep<T: Send + Sync + 'static>(&self, value: T) -> Kept<T> {
        Kept::new(MatrixBuf::one_column(vec![value]))
    }

    /// Keeps a slice across flows.
    pub fn keep_slice<T: Send + Sync + 'static>(&self, elements: Vec<T>) -> Kept<[T]> {
        Kept::new(MatrixBuf::one_column(elements))
    }

    /// Keeps a matrix across flows.
    pub fn keep_matrix<T: Send + Sync + 'static>(&self, matrix: MatrixBuf<T>) -> Kept<Matrix<T>> {
        Kept::new(matrix)
    }

    /// Stops workers from taking tasks until the guard is gone. Tasks that they already took run on, and submitting
    /// still works. Pauses nest, from any threads.
    ///
    /// ```
    /// # let runtime = tasklane::Runtime::new()?;
    /// let flow = runtime.flow();
    /// let pause = runtime.pause();
    /// flow.task(()).run(|()| println!("second"));
    /// println!("first");
    /// pause.resume();
    /// flow.wait()?;
    /// # Ok::<(), tasklane::Error>(())
    /// ```
    pub fn pause(&self) -> Pause {
        self.scheduler().pause();
        Pause { runtime: self.clone(), thread_bound: PhantomData }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runtime").field(&self.scheduler().settings).finish()
    }
}

/// Keeps a runtime paused. It stays on its thread, so that a wait there is known to be a deadlock and is an error.
#[derive(Debug)]
#[must_use = "the runtime resumes when this is dropped"]
pub struct Pause {
    runtime: Runtime,
    thread_bound: PhantomData<*const ()>,
}

impl Pause {
    /// Ends this pause, as dropping it does.
    pub fn resume(self) {}
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.runtime.scheduler().resume();
    }
}
