//! Running a user's policy.
//!
//! A push only enters the task in the [`TokenTable`], and the policy hears of it at the next pop. So its code never
//! runs inside a submission, and whatever it calls can push without needing its lock.
//!
//! The runtime can't tell which workers a policy has tasks for, so each worker asks until it has been *declined*. A
//! worker marks itself declined before it collects the new tasks, and a pusher clears the marks after it has entered
//! its own. So either the worker collects the task, or its mark is cleared and it asks again.

use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tasklane_collections::{WorkerCollection, WorkerSet};
use tasklane_core::WorkerId;

use super::{
    Policy,
    sealed::Workers as _,
    token::{ReadyTask, TokenTable, fail_as_lost},
};
use crate::{
    base::{Mutex, catch},
    schedule::{
        group::{Ready, TaskGroup},
        topology::Topology,
    },
};

thread_local! {
    /// Whether this thread is inside any policy, and so must not wait for one.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// A policy and its collection of workers, with their types erased.
trait ErasedPolicy: Send {
    fn resize(&mut self, worker: WorkerId, joins: bool);
    fn push(&mut self, task: ReadyTask);
    fn pop(&mut self, worker: WorkerId) -> Option<ReadyTask>;
}

struct PolicyAndWorkers<P: Policy> {
    policy: P,
    workers: P::Workers,
    machine: Topology,
}

impl<P: Policy> ErasedPolicy for PolicyAndWorkers<P> {
    fn resize(&mut self, worker: WorkerId, joins: bool) {
        if joins {
            self.workers.__add(worker, &self.machine);
            self.policy.joined(worker, &self.workers);
        } else {
            self.workers.remove(worker);
            self.policy.left(worker, &self.workers);
        }
    }

    fn push(&mut self, task: ReadyTask) {
        self.policy.push(task, &self.workers);
    }

    fn pop(&mut self, worker: WorkerId) -> Option<ReadyTask> {
        self.workers.contains(worker).then(|| self.policy.pop(worker, &self.workers))?
    }
}

/// Lets the scheduler use a user's policy as a queue.
#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct PolicyAdapter {
    /// None once the context has been deleted.
    policy: Mutex<Option<Box<dyn ErasedPolicy>>>,
    table: Arc<TokenTable>,
    /// Workers that have joined or left, of which the policy has yet to hear.
    resizes: Mutex<VecDeque<(WorkerId, bool)>>,
    declined: WorkerSet,
    /// Whether every member has been declined, although there are tasks.
    stuck: AtomicBool,
    workers: usize,
}

impl PolicyAdapter {
    pub(super) fn new<P: Policy>(policy: P, machine: &Topology) -> Self {
        let policy =
            Box::new(PolicyAndWorkers { policy, workers: P::Workers::__empty(machine), machine: machine.clone() });

        Self {
            policy: Mutex::new(Some(policy)),
            table: Arc::default(),
            resizes: Mutex::default(),
            declined: WorkerSet::new(),
            stuck: AtomicBool::new(false),
            workers: machine.len(),
        }
    }

    pub(in crate::schedule) fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether this worker should ask the policy for a task.
    pub(in crate::schedule) fn may_have_task_for(&self, worker: WorkerId) -> bool {
        self.len() > 0 && !self.declined.contains(worker)
    }

    pub(in crate::schedule) fn is_stuck(&self) -> bool {
        self.stuck.load(Relaxed) && self.len() > 0
    }

    /// Lets every worker ask again.
    fn reopen(&self) {
        self.stuck.store(false, Relaxed);
        self.declined.iter_within(self.workers).for_each(|worker| _ = self.declined.remove(worker));
    }

    /// Enters a task in the table. Gives it back if the context has been deleted.
    pub(in crate::schedule) fn push(&self, task: Ready) -> Option<Ready> {
        let refused = self.table.enter(task);
        self.reopen();
        refused
    }

    pub(in crate::schedule) fn pop(&self, worker: WorkerId, members: &WorkerSet) -> Option<Ready> {
        let mut policy = self.policy.lock();
        _ = self.declined.insert(worker);
        let policy = policy.as_deref_mut()?;
        self.deliver_resizes(policy);
        // It issues no more tokens than there are tasks now, or a quick submitter could keep this worker from ever
        // popping.
        for token in (0..self.table.unissued()).map_while(|_| self.table.issue()) {
            self.call(|| policy.push(token));
        }
        while let Some(token) = self.call(|| policy.pop(worker)).flatten() {
            self.reopen();
            if let Some(task) = self.table.redeem(token) {
                return Some(task);
            }
        }
        self.stuck.store(members.iter_within(self.workers).all(|member| self.declined.contains(member)), Relaxed);
        None
    }

    /// A task for a seat that is reserved for a group. The policy can't be asked for that group's tasks alone, so it chooses
    /// only if it has no others. If it gives none, the oldest is taken from it, since its other workers may be blocked.
    pub(in crate::schedule) fn pop_within(
        &self,
        group: &TaskGroup,
        worker: WorkerId,
        members: &WorkerSet,
        wanted: impl FnMut(&Ready) -> bool,
    ) -> Option<Ready> {
        let oldest = self.table.oldest_within(group, wanted)?;
        let chosen = (self.table.has_only(group) && self.may_have_task_for(worker)).then(|| self.pop(worker, members));
        chosen.flatten().or_else(|| self.table.remove(oldest))
    }

    /// Runs the policy's code. After a panic its state can't be trusted to give back what it holds.
    fn call<R>(&self, method: impl FnOnce() -> R) -> Option<R> {
        let outer = INSIDE.replace(true);
        let outcome = catch(method);
        INSIDE.set(outer);
        outcome.inspect_err(|_| self.table.recall().into_iter().for_each(fail_as_lost)).ok()
    }

    /// Notes that a worker has joined or left. The caller holds the registry's lock, which orders these notes.
    pub(in crate::schedule) fn note_resize(&self, worker: WorkerId, joins: bool) {
        self.resizes.lock().push_back((worker, joins));
    }

    fn deliver_resizes(&self, policy: &mut dyn ErasedPolicy) {
        while let Some((worker, joins)) = { self.resizes.lock().pop_front() } {
            self.call(|| policy.resize(worker, joins));
        }
    }

    /// Tells the policy of a resize. If a policy is making it, that is left to the next pop.
    pub(in crate::schedule) fn catch_up(&self) {
        let mut policy = (!INSIDE.get()).then(|| self.policy.lock());
        if let Some(policy) = policy.as_mut().and_then(|policy| policy.as_deref_mut()) {
            self.deliver_resizes(policy);
        }
        self.reopen();
    }

    pub(in crate::schedule) fn any(&self, test: impl FnMut(&Ready) -> bool) -> bool {
        self.table.any(test)
    }

    pub(in crate::schedule) fn extract(&self, test: impl FnMut(&Ready) -> bool) -> Vec<Ready> {
        self.table.extract(test)
    }

    pub(in crate::schedule) fn extract_group(&self, group: &TaskGroup) -> Vec<Ready> {
        self.table.extract_group(group)
    }

    /// Drops the policy, and returns the tasks that it had.
    pub(in crate::schedule) fn close(&self) -> Vec<Ready> {
        let tasks = self.table.close();
        let policy = (!INSIDE.get()).then(|| self.policy.lock().take());
        self.call(|| drop(policy));
        tasks
    }
}

/// A worker may have the last reference, and must outlive a destructor that panics.
impl Drop for PolicyAdapter {
    fn drop(&mut self) {
        let policy = self.policy.lock().take();
        self.call(|| drop(policy));
    }
}
