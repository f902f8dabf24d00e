//! Spare values, kept apart for each worker.

use std::{mem, sync::OnceLock};

use crossbeam_utils::CachePadded;
use tasklane_core::WorkerId;

use super::sync::Mutex;

/// Spare values for each worker. A task takes one out while it runs, because a task that waits lets others run on its
/// worker, and they must not share it.
///
/// A list for each worker takes a cache line for each, so the workers share one until there has been a use for each of them.
pub(crate) struct Spares<T> {
    workers: usize,
    shared: Mutex<SharedList<T>>,
    /// It is set under the shared list's lock, and takes over that list's values.
    separate: OnceLock<Box<[CachePadded<Mutex<Vec<T>>>]>>,
}

struct SharedList<T> {
    /// Each has the index of its worker.
    values: Vec<(usize, T)>,
    uses: usize,
}

impl<T> Spares<T> {
    pub(crate) fn new(workers: usize) -> Self {
        Self { workers, shared: Mutex::new(SharedList { values: Vec::new(), uses: 0 }), separate: OnceLock::new() }
    }

    pub(crate) fn take(&self, worker: WorkerId) -> Option<T> {
        let index = worker.index() % self.workers;
        let shared = self.separate.get().is_none().then(|| self.shared.lock());
        match (self.separate.get(), shared) {
            (Some(lists), _) => lists[index].lock().pop(),
            (None, shared) => {
                let values = &mut shared?.values;
                Some(values.remove(values.iter().rposition(|&(owner, _)| owner == index)?).1)
            }
        }
    }

    pub(crate) fn put(&self, worker: WorkerId, value: T) {
        let index = worker.index() % self.workers;
        let shared = self.separate.get().is_none().then(|| self.shared.lock());
        if let Some(lists) = self.separate.get() {
            lists[index].lock().push(value);
        } else if let Some(mut shared) = shared {
            shared.values.push((index, value));
            shared.uses += 1;
            if shared.uses > self.workers {
                self.separate.get_or_init(|| self.spread(mem::take(&mut shared.values)));
            }
        }
    }

    fn spread(&self, values: Vec<(usize, T)>) -> Box<[CachePadded<Mutex<Vec<T>>>]> {
        let lists: Box<[CachePadded<Mutex<Vec<T>>>]> = (0..self.workers).map(|_| CachePadded::default()).collect();
        values.into_iter().for_each(|(index, value)| lists[index].lock().push(value));
        lists
    }

    /// Takes every value, in the order of their workers.
    pub(crate) fn take_all(&self) -> impl Iterator<Item = (WorkerId, T)> {
        let mut shared = mem::take(&mut self.shared.lock().values);
        shared.sort_by_key(|&(index, _)| index);
        let separate = self.separate.get().into_iter().flatten().enumerate().flat_map(|(index, values)| {
            let values = mem::take(&mut *values.lock());
            values.into_iter().map(move |value| (index, value))
        });
        shared.into_iter().chain(separate).map(|(index, value)| (WorkerId::new(index as u16), value))
    }
}
