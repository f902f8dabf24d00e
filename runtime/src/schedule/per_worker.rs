//! Values that stay with a worker from task to task.

use std::fmt;

use tasklane_core::WorkerId;

use super::{running::current_worker, runtime::Runtime};
use crate::base::Spares;

/// State for each worker, made when that worker first asks: a random generator, an FFT plan, a tally.
///
/// ```
/// # let runtime = tasklane::Runtime::new()?;
/// let mut tallies = tasklane::PerWorker::new(&runtime, |_worker| 0);
/// runtime.scope(|flow| {
///     for _ in 0..100 {
///         flow.task(()).run(|()| tallies.with(|tally| *tally += 1));
///     }
/// })?;
/// assert_eq!(tallies.drain().map(|(_worker, tally)| tally).sum::<u32>(), 100);
/// # Ok::<(), tasklane::Error>(())
/// ```
pub struct PerWorker<'a, T> {
    values: Spares<Box<T>>,
    make: Box<dyn Fn(WorkerId) -> T + Send + Sync + 'a>,
}

impl<'a, T: Send> PerWorker<'a, T> {
    /// State for the workers of `runtime`.
    pub fn new(runtime: &Runtime, make: impl Fn(WorkerId) -> T + Send + Sync + 'a) -> Self {
        Self { values: Spares::new(runtime.scheduler().settings.all_workers()), make: Box::new(make) }
    }

    /// Lends the present worker's value; outside a task, the first worker's. If that is out already, because a task is
    /// waiting for a nested flow inside this call, the worker gets one more.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        struct Lent<'a, T>(&'a Spares<T>, WorkerId, Option<T>);
        impl<T> Drop for Lent<'_, T> {
            fn drop(&mut self) {
                if let Some(value) = self.2.take() {
                    self.0.put(self.1, value);
                }
            }
        }

        let worker = current_worker().unwrap_or(WorkerId::new(0));
        let mut lent = Lent(&self.values, worker, self.values.take(worker));
        action(lent.2.get_or_insert_with(|| Box::new((self.make)(worker))))
    }

    /// Takes out every value made so far, with its worker.
    pub fn drain(&mut self) -> impl Iterator<Item = (WorkerId, T)> {
        self.values.take_all().map(|(worker, value)| (worker, *value))
    }
}

impl<T> fmt::Debug for PerWorker<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerWorker").finish_non_exhaustive()
    }
}
