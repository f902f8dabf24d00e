//! What a user's policy holds in place of tasks. The tasks stay in a table, and a token is only a number in it, so
//! nothing that is done with one can run a task twice, lose its memory or take it to another context.

use std::{
    collections::BTreeSet,
    fmt, iter, mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use crate::{
    base::Mutex,
    schedule::{
        context::observer::TaskInfo,
        group::{Ready, TaskGroup},
    },
    task::Fate,
};

/// A task that is ready to run, as a [`Policy`](super::Policy) holds it. Dropping it fails the task, and so does giving
/// it to a worker of another context.
#[must_use = "dropping it fails its task"]
pub struct ReadyTask {
    table: Weak<TokenTable>,
    number: u64,
    info: TaskInfo,
}

impl ReadyTask {
    /// What the submitter said about it.
    pub fn info(&self) -> &TaskInfo {
        &self.info
    }
}

impl fmt::Debug for ReadyTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadyTask").field(&self.info).finish()
    }
}

impl Drop for ReadyTask {
    fn drop(&mut self) {
        if let Some(task) = self.table.upgrade().and_then(|table| table.remove(self.number)) {
            fail_as_lost(task);
        }
    }
}

/// Queues a task that the policy has lost, so that it fails without going through the policy again.
pub(crate) fn fail_as_lost(task: Ready) {
    task.share_owner().scheduler().queue_again(task.with_fate(Fate::LostByPolicy));
}

#[derive(Default)]
pub(crate) struct TokenTable {
    /// The number of tasks, which can be read without the lock.
    len: AtomicUsize,
    entries: Mutex<Tokens>,
}

#[derive(Default)]
struct Tokens {
    tasks: FxHashMap<u64, Ready>,
    /// The id of each task's group, with its number.
    by_group: BTreeSet<(u64, u64)>,
    /// The last number given to a task, and the last for which a token was issued.
    entered: u64,
    issued: u64,
    /// No task is left with this number or a lower one.
    recalled: u64,
    closed: bool,
}

impl Tokens {
    fn remove(&mut self, number: u64) -> Option<Ready> {
        self.tasks.remove(&number).inspect(|task| _ = self.by_group.remove(&(task.owner().id(), number)))
    }

    fn extract(&mut self, mut test: impl FnMut(&Ready) -> bool) -> Vec<Ready> {
        let numbers = Vec::from_iter(self.tasks.iter().filter(|(_, task)| test(task)).map(|(&number, _)| number));
        numbers.into_iter().filter_map(|number| self.remove(number)).collect()
    }
}

impl TokenTable {
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    fn change<R>(&self, change: impl FnOnce(&mut Tokens) -> R) -> R {
        let mut entries = self.entries.lock();
        let outcome = change(&mut entries);
        self.len.store(entries.tasks.len(), Relaxed);
        outcome
    }

    /// Gives the task back if the table is closed.
    pub(super) fn enter(&self, task: Ready) -> Option<Ready> {
        self.change(|entries| {
            if entries.closed {
                return Some(task);
            }
            entries.entered += 1;
            entries.by_group.insert((task.owner().id(), entries.entered));
            entries.tasks.insert(entries.entered, task)
        })
    }

    /// How many tasks may have yet to get a token.
    pub(super) fn unissued(&self) -> u64 {
        let entries = self.entries.lock();
        entries.entered - entries.issued
    }

    /// The token of the earliest task that has yet to have one.
    pub(super) fn issue(self: &Arc<Self>) -> Option<ReadyTask> {
        let entries = &mut *self.entries.lock();
        (entries.issued + 1..=entries.entered).find_map(|number| {
            entries.issued = number;
            Some(ReadyTask { info: entries.tasks.get(&number)?.info(), table: Arc::downgrade(self), number })
        })
    }

    /// The task, if the token is of this table and the task hasn't been taken away since.
    pub(super) fn redeem(self: &Arc<Self>, mut token: ReadyTask) -> Option<Ready> {
        if token.table.as_ptr() != Arc::as_ptr(self) {
            return None;
        }
        token.table = Weak::new();
        self.remove(token.number)
    }

    /// Takes a task away, after which its token means nothing.
    pub(super) fn remove(&self, number: u64) -> Option<Ready> {
        self.change(|entries| entries.remove(number))
    }

    /// Whether all its tasks are of this group.
    pub(super) fn has_only(&self, group: &TaskGroup) -> bool {
        let by_group = &self.entries.lock().by_group;
        [by_group.first(), by_group.last()].into_iter().flatten().all(|&(id, _)| id == group.id())
    }

    /// The number of the oldest task of this group, or else of one that is nested in it, if that task is `wanted`.
    pub(super) fn oldest_within(&self, group: &TaskGroup, mut wanted: impl FnMut(&Ready) -> bool) -> Option<u64> {
        let Tokens { tasks, by_group, .. } = &*self.entries.lock();
        // A nested group is younger, and so has a higher id.
        let oldest_from = |id: u64| by_group.range((id, 0)..).next();
        let oldest = iter::successors(oldest_from(group.id()), |&&(id, _)| oldest_from(id + 1));
        oldest
            .take_while(|&&(id, _)| id == group.id() || group.has_had_children())
            .map(|&(_, number)| number)
            .find(|number| tasks[number].owner().is_within(group) && wanted(&tasks[number]))
    }

    /// Takes tasks away, after which their tokens mean nothing.
    pub(super) fn extract(&self, test: impl FnMut(&Ready) -> bool) -> Vec<Ready> {
        self.change(|entries| entries.extract(test))
    }

    /// Takes away the tasks of one group, without looking at the others.
    pub(super) fn extract_group(&self, group: &TaskGroup) -> Vec<Ready> {
        self.change(|entries| {
            let own = entries.by_group.range((group.id(), 0)..(group.id() + 1, 0));
            let numbers = Vec::from_iter(own.map(|&(_, number)| number));
            numbers.into_iter().filter_map(|number| entries.remove(number)).collect()
        })
    }

    /// Takes away the tasks for which tokens are out.
    pub(super) fn recall(&self) -> Vec<Ready> {
        self.change(|entries| {
            let first = mem::replace(&mut entries.recalled, entries.issued) + 1;
            (first..=entries.issued).filter_map(|number| entries.remove(number)).collect()
        })
    }

    pub(super) fn any(&self, test: impl FnMut(&Ready) -> bool) -> bool {
        self.entries.lock().tasks.values().any(test)
    }

    pub(super) fn close(&self) -> Vec<Ready> {
        self.change(|entries| {
            entries.closed = true;
            entries.extract(|_| true)
        })
    }
}
