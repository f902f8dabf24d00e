//! What a user's policy holds in place of tasks. The tasks stay in a table, and a token is only a number in it, so
//! nothing that is done with one can run a task twice, lose its memory or take it to another context.

use std::{
    fmt, mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use crate::{
    base::Mutex,
    schedule::{context::observer::TaskInfo, group::Ready},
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
    /// The last number given to a task, and the last for which a token was issued.
    entered: u64,
    issued: u64,
    closed: bool,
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
            entries.entered += 1;
            if entries.closed { Some(task) } else { entries.tasks.insert(entries.entered, task) }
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

    fn remove(&self, number: u64) -> Option<Ready> {
        self.change(|entries| entries.tasks.remove(&number))
    }

    /// Takes tasks away, after which their tokens mean nothing.
    pub(super) fn extract(&self, mut test: impl FnMut(&Ready) -> bool) -> Vec<Ready> {
        self.change(|entries| entries.tasks.extract_if(|_, task| test(task)).map(|(_, task)| task).collect())
    }

    /// Takes away the tasks for which tokens are out.
    pub(super) fn recall(&self) -> Vec<Ready> {
        self.change(|Tokens { tasks, issued, .. }| {
            tasks.extract_if(|number, _| number <= issued).map(|(_, task)| task).collect()
        })
    }

    pub(super) fn any(&self, test: impl FnMut(&Ready) -> bool) -> bool {
        self.entries.lock().tasks.values().any(test)
    }

    pub(super) fn close(&self) -> Vec<Ready> {
        self.change(|entries| {
            entries.closed = true;
            mem::take(&mut entries.tasks).into_values().collect()
        })
    }
}
