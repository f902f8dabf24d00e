//! How far a flow has got, for any thread to read.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use crossbeam_utils::CachePadded;

use super::Flow;
use crate::{base::Error, schedule::TaskGroup};

/// Counts of the user's tasks, each on a line of its own.
#[derive(Default)]
pub(crate) struct Counts {
    submitted: CachePadded<AtomicU64>,
    finished: CachePadded<AtomicU64>,
}

impl Counts {
    /// Only the submitter calls this, before the task can run.
    #[inline(always)]
    pub(crate) fn submit(&self) {
        self.submitted.store(self.submitted.load(Relaxed) + 1, Relaxed);
    }

    pub(crate) fn finish(&self, tasks: u64) {
        self.finished.fetch_add(tasks, Release);
    }

    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    pub(crate) fn unfinished(&self) -> u64 {
        let finished = self.finished();
        self.submitted.load(Relaxed).saturating_sub(finished)
    }
}

/// Reads a flow's counts from any thread, also after its end. In a distributed flow they are of this rank's tasks.
///
/// ```
/// let flow = tasklane::Runtime::new()?.flow();
/// let monitor = flow.monitor();
/// (0..3).for_each(|_| _ = flow.task(()).run(|()| ()));
/// flow.wait()?;
/// assert_eq!(std::thread::spawn(move || monitor.finished()).join().unwrap(), 3);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone)]
pub struct Monitor(Arc<TaskGroup>);

impl Flow<'_, '_> {
    /// A way to see how far this flow has got. From now on workers report each of its tasks at once, which slows tiny ones.
    pub fn monitor(&self) -> Monitor {
        self.submitter.shared.batch.store(1, Relaxed);
        Monitor(self.submitter.shared.clone())
    }
}

impl Monitor {
    /// How many tasks have been submitted, but for those that were refused. It is at least any earlier count of those finished.
    pub fn submitted(&self) -> u64 {
        self.0.counts.submitted.load(Relaxed)
    }

    /// How many of them have run, failed or been skipped.
    pub fn finished(&self) -> u64 {
        self.0.counts.finished()
    }

    /// What the flow's next wait would report of the tasks that have failed so far. This neither waits nor clears it.
    pub fn failure(&self) -> Option<Error> {
        self.0.first_failure()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").field("finished", &self.finished()).field("submitted", &self.submitted()).finish()
    }
}
