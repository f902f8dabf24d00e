//! Spare values, kept apart for each worker.

use crossbeam_utils::CachePadded;
use tasklane_core::WorkerId;

use super::sync::Mutex;

/// Spare values for each worker. A task takes one out while it runs, because a task that waits lets others run on its
/// worker, and they must not share it.
pub(crate) struct Spares<T>(Box<[CachePadded<Mutex<Vec<T>>>]>);

impl<T> Spares<T> {
    pub(crate) fn new(workers: usize) -> Self {
        Self((0..workers).map(|_| CachePadded::new(Mutex::default())).collect())
    }

    pub(crate) fn take(&self, worker: WorkerId) -> Option<T> {
        self.0[worker.index() % self.0.len()].lock().pop()
    }

    pub(crate) fn put(&self, worker: WorkerId, value: T) {
        self.0[worker.index() % self.0.len()].lock().push(value);
    }

    pub(crate) fn take_all(&self) -> impl Iterator<Item = (WorkerId, T)> {
        (0..).map(WorkerId::new).zip(&self.0).flat_map(|(worker, values)| {
            let values = std::mem::take(&mut *values.lock());
            values.into_iter().map(move |value| (worker, value))
        })
    }
}
