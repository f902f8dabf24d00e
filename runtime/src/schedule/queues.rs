//! Where ready tasks wait, and the order in which a worker looks for them.

use std::sync::Arc;

use crossbeam_deque::{Steal, Stealer, Worker};
use tasklane_collections::{WorkerCollection, WorkerSet};
use tasklane_core::WorkerId;

use super::{
    Seat,
    backlog::{Backlog, Batch},
    topology::Topology,
};
use crate::{
    flow::shared::Shared,
    task::{block::Ready, retired::Retired},
};

/// What goes with a seat.
#[repr(align(128))]
pub(crate) struct Desk {
    pub(super) worker: WorkerId,
    pub(super) deque: Deque,
    /// The other workers, nearest first.
    victims: Box<[WorkerId]>,
    pub(super) retired: Retired,
    /// Tasks run since the holder last looked beyond its newest work.
    pub(super) streak: u32,
    /// Whether the watcher knows that a guest has it.
    pub(super) lent: bool,
}

/// The holder takes the newest task, whose data are warm, and thieves take the oldest.
pub(super) struct Deque {
    worker: WorkerId,
    tasks: Worker<Ready>,
    /// Whether it is in `Queues::stocked`.
    stocked: bool,
}

pub(super) struct Queues {
    pub(super) backlog: Backlog,
    stealers: Box<[Stealer<Ready>]>,
    /// The workers whose deques may have tasks, so that a mostly idle machine is quick to search.
    stocked: WorkerSet,
}

/// Whose tasks a worker may take from the backlog.
pub(super) struct Filter<'a, F> {
    pub(super) flow: Option<&'a Arc<Shared>>,
    pub(super) wanted: F,
}

impl Queues {
    pub(super) fn new(topology: &Topology) -> (Self, Vec<Seat>) {
        let desks = (0..topology.len() as u16).map(WorkerId::new).map(|worker| Desk {
            worker,
            deque: Deque { worker, tasks: Worker::new_lifo(), stocked: false },
            victims: topology.iter_from(worker).skip(1).collect(),
            retired: Retired::default(),
            streak: 0,
            lent: false,
        });
        let mut seats: Vec<Seat> = desks.map(Box::new).collect();
        let stealers = seats.iter().map(|seat| seat.deque.tasks.stealer()).collect();
        seats.reverse();
        (Self { backlog: Backlog::default(), stealers, stocked: WorkerSet::new() }, seats)
    }

    #[inline]
    fn open(&self, deque: &mut Deque) {
        if !deque.stocked {
            deque.stocked = self.stocked.insert(deque.worker).is_ok();
        }
    }

    pub(super) fn close(&self, deque: &mut Deque) {
        if deque.stocked && deque.tasks.is_empty() {
            deque.stocked = !self.stocked.remove(deque.worker);
        }
    }

    #[inline]
    pub(super) fn push(&self, deque: &mut Deque, task: Ready) {
        if task.priority() == 0 {
            self.open(deque);
            deque.tasks.push(task);
        } else {
            self.backlog.push(task);
        }
    }

    pub(super) fn any_work(&self) -> bool {
        self.backlog.reaches(None, i32::MIN)
            || self.stocked.iter().any(|worker| !self.stealers[worker.index()].is_empty())
    }

    /// The newest task of this worker.
    #[inline]
    pub(super) fn newest(&self, desk: &mut Desk) -> Option<Ready> {
        desk.deque.tasks.pop()
    }

    /// The oldest task of this worker.
    pub(super) fn oldest(&self, desk: &Desk) -> Option<Ready> {
        self.stealers[desk.worker.index()].steal().success()
    }

    /// A task of at least this priority from the backlog. More may land on the deque.
    #[inline(always)]
    pub(super) fn draw(
        &self,
        desk: &mut Desk,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
        priority: i32,
    ) -> Option<Ready> {
        self.backlog
            .reaches(filter.flow.map(|flow| &**flow), priority)
            .then(|| self.draw_batch(desk, filter, priority))?
    }

    #[inline(never)]
    fn draw_batch(
        &self,
        desk: &mut Desk,
        filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>,
        priority: i32,
    ) -> Option<Ready> {
        let mut batch = Batch::new();
        self.backlog.take(filter.flow, priority, &mut filter.wanted, &mut batch);
        let mut tasks = batch.into_iter();
        let first = tasks.next();
        tasks.rev().for_each(|task| self.push(&mut desk.deque, task));
        first
    }

    /// A task from the nearest worker that has any. More may land on the deque.
    pub(super) fn steal(&self, desk: &mut Desk) -> Option<Ready> {
        self.open(&mut desk.deque);
        let victims = desk.victims.iter().filter(|&&victim| self.stocked.contains(victim));
        let stealers = victims.map(|victim| &self.stealers[victim.index()]).filter(|stealer| !stealer.is_empty());
        stealers.filter_map(|stealer| stealer.steal_batch_and_pop(&desk.deque.tasks).success()).next()
    }

    /// Moves every task from the deques to its flow's lane.
    pub(super) fn sweep(&self) {
        for stealer in self.stocked.iter().map(|worker| &self.stealers[worker.index()]) {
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
