use crate::{CollectionError, WorkerCollection, WorkerId};

/// Up to `N` distinct workers, in the order in which they were added.
///
/// ```
/// use tasklane_collections::{WorkerCollection, WorkerId, WorkerList};
///
/// let [a, b, c] = [5, 1, 3].map(WorkerId::new);
/// let mut list = WorkerList::<4>::new();
/// for worker in [a, b, c] {
///     list.insert(worker)?;
/// }
/// assert!(list.iter_from(b).eq([b, c, a]));
/// # Ok::<(), tasklane_collections::CollectionError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkerList<const N: usize> {
    workers: heapless::Vec<WorkerId, N>,
}

impl<const N: usize> WorkerList<N> {
    /// An empty list.
    pub const fn new() -> Self {
        Self { workers: heapless::Vec::new() }
    }

    /// Its workers, in order.
    pub fn as_slice(&self) -> &[WorkerId] {
        &self.workers
    }

    fn position(&self, worker: WorkerId) -> Option<usize> {
        self.workers.iter().position(|&member| member == worker)
    }
}

impl<const N: usize> WorkerCollection for WorkerList<N> {
    fn insert(&mut self, worker: WorkerId) -> Result<bool, CollectionError> {
        if self.contains(worker) {
            return Ok(false);
        }
        self.workers.push(worker).map_err(|worker| CollectionError::Full { worker, capacity: N })?;
        Ok(true)
    }

    fn remove(&mut self, worker: WorkerId) -> bool {
        self.position(worker).map(|index| self.workers.remove(index)).is_some()
    }

    fn iter(&self) -> impl Iterator<Item = WorkerId> {
        self.workers.iter().copied()
    }

    fn iter_from(&self, origin: WorkerId) -> impl Iterator<Item = WorkerId> {
        let (before, onward) = self.workers.split_at(self.position(origin).unwrap_or(0));
        onward.iter().chain(before).copied()
    }

    fn capacity(&self) -> usize {
        N
    }

    fn len(&self) -> usize {
        self.workers.len()
    }
}
