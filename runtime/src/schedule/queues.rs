//! Where a context's ready tasks wait.

use std::sync::OnceLock;

use crossbeam_deque::{Steal, Stealer, Worker};
use tasklane_collections::WorkerSet;
use tasklane_core::WorkerId;

use super::{
    backlog::{Backlog, Filter},
    group::Ready,
};
use crate::base::{
    Builtin, Settings,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

/// One worker's end of its deque in one context. It takes the newest task, whose data are warm, and thieves take the
/// oldest. They go on doing so after it has left the context, so nothing has to be moved then.
pub(crate) struct Deque {
    worker: WorkerId,
    /// Made at the first use, since most workers never serve most contexts.
    tasks: Option<Worker<Ready>>,
    /// Whether its worker is in `Queues::active`.
    active: bool,
}

impl Deque {
    pub(super) fn new(worker: WorkerId) -> Self {
        Self { worker, tasks: None, active: false }
    }

    #[inline]
    pub(super) fn newest(&self) -> Option<Ready> {
        self.tasks.as_ref()?.pop()
    }
}

pub(crate) struct Queues {
    backlog: Backlog,
    stealers: Box<[OnceLock<Stealer<Ready>>]>,
    /// The workers whose deques may have tasks, so that a mostly idle machine is quick to search.
    active: WorkerSet,
    /// The tasks that are tied to each worker.
    tied: Box<[OnceLock<Box<Backlog>>]>,
    ever_tied: AtomicBool,
    /// In a runtime with devices: the tasks that are placed on each, and last those that no member can run.
    placed: Box<[Backlog]>,
}

impl Queues {
    pub(super) fn new(settings: &Settings, order: Builtin, policy: Builtin) -> Self {
        let (workers, placed) = (settings.workers, if settings.devices == 0 { 0 } else { settings.devices + 1 });
        let placed_order = if policy.steals() { Builtin::Priority } else { policy };
        Self {
            placed: (0..placed).map(|_| Backlog::new(placed_order)).collect(),
            backlog: Backlog::new(order),
            stealers: (0..workers).map(|_| OnceLock::new()).collect(),
            active: WorkerSet::new(),
            tied: (0..workers).map(|_| OnceLock::new()).collect(),
            ever_tied: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(super) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// Makes a deque visible to thieves. Returns none if the worker has dropped an earlier deque of this context, as it
    /// may have done if that is deleted.
    #[inline]
    fn open<'d>(&self, deque: &'d mut Deque) -> Option<&'d Worker<Ready>> {
        if !deque.active {
            self.activate(deque);
        }
        deque.tasks.as_ref()
    }

    #[inline(never)]
    fn activate(&self, deque: &mut Deque) {
        self.stealers[deque.worker.index()].get_or_init(|| deque.tasks.insert(Worker::new_lifo()).stealer());
        deque.active = self.active.insert(deque.worker).is_ok();
    }

    /// Lets thieves skip a deque from now on, if it is empty.
    pub(super) fn close(&self, deque: &mut Deque) {
        if deque.active && deque.tasks.as_ref().is_none_or(Worker::is_empty) {
            deque.active = !self.active.remove(deque.worker);
        }
    }

    /// Queues a task that has no priority, under work stealing.
    #[inline]
    pub(super) fn push(&self, deque: &mut Deque, task: Ready) {
        match self.open(deque) {
            Some(tasks) => tasks.push(task),
            None => self.backlog.push(task),
        }
    }

    pub(super) fn push_tied(&self, worker: WorkerId, task: Ready) {
        self.tied[worker.index()].get_or_init(|| Box::new(Backlog::new(Builtin::Priority))).push(task);
        if !self.ever_tied.load(Relaxed) {
            self.ever_tied.store(true, Relaxed);
        }
    }

    /// The tasks that are tied to this worker, if there are any.
    #[inline]
    pub(super) fn tied_to(&self, worker: WorkerId) -> Option<&Backlog> {
        self.ever_tied
            .load(Relaxed)
            .then(|| self.tied[worker.index()].get())?
            .map(|tied| &**tied)
            .filter(|tied| tied.has_tasks())
    }

    /// Each worker that has tied tasks queued, with those tasks.
    pub(super) fn all_tied(&self) -> impl Iterator<Item = (WorkerId, &Backlog)> {
        let workers = if self.ever_tied.load(Relaxed) { self.tied.len() as u16 } else { 0 };
        (0..workers).map(WorkerId::new).filter_map(|worker| Some((worker, self.tied_to(worker)?)))
    }

    pub(super) fn backlogs(&self) -> impl Iterator<Item = &Backlog> {
        self.all_tied().map(|(_, tied)| tied).chain([&self.backlog]).chain(&self.placed)
    }

    pub(super) fn placed(&self) -> &[Backlog] {
        &self.placed
    }

    #[inline]
    fn active(&self) -> impl Iterator<Item = &Stealer<Ready>> {
        self.active.iter_within(self.stealers.len()).filter_map(|worker| self.stealers[worker.index()].get())
    }

    /// Whether there is a task that any member may take.
    #[inline]
    pub(super) fn any_work(&self) -> bool {
        self.backlog.has_tasks() || self.active().any(|stealer| !stealer.is_empty())
    }

    pub(super) fn len(&self) -> usize {
        self.backlogs().map(Backlog::len).chain(self.active().map(Stealer::len)).sum()
    }

    /// The oldest task of this worker.
    pub(super) fn oldest(&self, deque: &Deque) -> Option<Ready> {
        self.stealers[deque.worker.index()].get()?.steal().success()
    }

    /// A task of at least this priority from the backlog. More may land on the deque.
    #[inline(always)]
    pub(super) fn take_from_backlog(
        &self,
        deque: &mut Deque,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
        priority: i32,
    ) -> Option<Ready> {
        self.backlog.reaches(priority).then(|| self.take_batch(deque, filter, priority))?
    }

    #[inline(never)]
    fn take_batch(
        &self,
        deque: &mut Deque,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
        priority: i32,
    ) -> Option<Ready> {
        let mut tasks = self.backlog.take(filter, priority).into_iter();
        let first = tasks.next();
        tasks.rev().for_each(|task| self.push(deque, task));
        first
    }

    /// A task from the first of the `victims` that has any. More may land on the deque.
    pub(super) fn steal(&self, deque: &mut Deque, victims: &[WorkerId]) -> Option<Ready> {
        let victims = victims.iter().filter(|&&victim| self.active.contains(victim));
        let stealers = victims.filter_map(|victim| self.stealers[victim.index()].get());
        stealers.filter(|stealer| !stealer.is_empty()).find_map(|stealer| match self.open(deque) {
            Some(tasks) => stealer.steal_batch_and_pop(tasks).success(),
            None => stealer.steal().success(),
        })
    }

    /// Moves every task from the deques to the backlog.
    pub(super) fn sweep(&self) {
        for stealer in self.active() {
            loop {
                match stealer.steal() {
                    Steal::Success(task) => self.backlog.push(task),
                    Steal::Retry => {}
                    Steal::Empty => break,
                }
            }
        }
    }
}
