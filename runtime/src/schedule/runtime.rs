//! The handle that owns the workers.

use std::{
    fmt,
    marker::PhantomData,
    mem,
    sync::{Arc, Weak},
};

use tasklane_core::WorkerId;

use super::{
    Scheduler,
    hooks::{Placer, Service},
    threads::ThreadHooks,
};
use crate::base::{Error, Recorder, Settings};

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
pub struct Runtime(Arc<RuntimeInner>);

/// The threads share the scheduler too, so its own count can't tell when users are done with it.
struct RuntimeInner(Arc<Scheduler>);

/// What the layers above the scheduler give a new runtime.
pub(crate) struct RuntimeParts {
    pub(crate) placer: Arc<dyn Placer>,
    pub(crate) services: Vec<Arc<dyn Service>>,
    pub(crate) trace: Option<Arc<Recorder>>,
    pub(crate) hooks: ThreadHooks,
}

/// The scheduler's way back to its runtime.
pub(crate) struct WeakRuntime(Weak<RuntimeInner>);

impl WeakRuntime {
    pub(super) fn upgrade(&self) -> Option<Runtime> {
        self.0.upgrade().map(Runtime)
    }
}

impl Drop for RuntimeInner {
    fn drop(&mut self) {
        if self.0.has_forked() {
            // Its threads, devices and files are the parent's.
            mem::forget(self.0.clone());
        } else {
            self.0.threads.stop(&self.0);
        }
    }
}

impl Runtime {
    pub(crate) fn start(settings: Settings, parts: RuntimeParts) -> Result<Self, Error> {
        let inner = Arc::new_cyclic(|inner| RuntimeInner(Scheduler::new(settings, parts, WeakRuntime(inner.clone()))));
        let runtime = Self(inner);
        runtime.scheduler().threads.start(runtime.scheduler())?;
        Ok(runtime)
    }

    pub(crate) fn scheduler(&self) -> &Arc<Scheduler> {
        &self.0.0
    }

    /// How many tasks it runs at once on the CPU. These workers are numbered from 0, and its [devices](Self::devices)
    /// follow.
    pub fn workers(&self) -> usize {
        self.scheduler().settings.workers
    }

    /// The CPU to which a worker is pinned. It is none unless the runtime was built with [`pin`](crate::Builder::pin).
    pub fn cpu(&self, worker: WorkerId) -> Option<usize> {
        self.scheduler().cpu(worker)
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
