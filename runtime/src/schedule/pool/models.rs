//! Every interleaving of the pool's protocol, within a bound on preemptions.

use loom::thread;

use super::*;
use crate::base::sync::atomic::AtomicUsize;

const FIRST: WorkerId = WorkerId::new(0);
const SECOND: WorkerId = WorkerId::new(1);

/// A pool and one context, whose queue orders nothing by itself, driven as `Scheduler` drives them.
struct Model {
    pool: Pool<WorkerId>,
    members: WorkerSet,
    queued: AtomicUsize,
    started: AtomicUsize,
    /// A bit for each worker that ran a task.
    runners: AtomicUsize,
    tasks: usize,
    all_started: Parker<()>,
}

impl AsRef<WorkerSet> for Model {
    fn as_ref(&self) -> &WorkerSet {
        &self.members
    }
}

impl Model {
    /// Checks that all the tasks start, on workers that are among the bits that `submit` returns.
    fn check(seats: u16, members: &'static [WorkerId], tasks: usize, submit: fn(&Arc<Model>) -> usize) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(if seats == 1 { 3 } else { 2 });
        builder.check(move || {
            let (pool, [queued, started, runners]) =
                (Pool::new((0..seats).map(WorkerId::new).collect()), [0; 3].map(AtomicUsize::new));
            let all_started = Parker::new();
            let model =
                Arc::new(Model { pool, members: WorkerSet::new(), queued, started, runners, tasks, all_started });
            members.iter().for_each(|&worker| assert_eq!(model.members.insert(worker), Ok(true)));
            let threads = (0..seats).map(WorkerId::new).map(|worker| {
                let (model, parker) = (model.clone(), model.pool.add_idle_thread(worker));
                thread::spawn(move || model.serve(&parker))
            });
            let threads: Vec<_> = threads.collect();
            let allowed = submit(&model);
            // A lost wake-up leaves this asleep, which loom reports as a deadlock.
            model.all_started.park(None);
            model.pool.close();
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            assert_eq!(model.runners.load(Relaxed) & !allowed, 0);
        });
    }

    fn wake_if(&self, has_work: impl Fn() -> bool) {
        if self.pool.has_free_seat() && self.pool.needs_waking(&self.members, |_| has_work()).is_some() {
            assert!(self.pool.wake(&self.members, |_| true).is_none());
        }
    }

    fn push(&self) {
        self.queued.fetch_add(1, Release);
        self.wake_if(|| true);
    }

    fn recheck_queues(&self) {
        self.wake_if(|| self.queued.load(Relaxed) > 0);
    }

    /// Takes a task, and only then makes sure that the worker may still have it.
    fn find(&self, worker: WorkerId) -> bool {
        let take = || self.queued.fetch_update(Acquire, Relaxed, |count| count.checked_sub(1)).is_ok();
        if self.pool.wants_back(worker) || !self.members.contains(worker) || !take() {
            return false;
        }
        let is_member = self.members.contains(worker);
        if !is_member {
            self.push();
        }
        is_member
    }

    /// Runs one task, which keeps the seat for good, as a task that waits for the others would.
    fn serve(&self, parker: &Arc<Parker<WorkerId>>) {
        while let Some(worker) = self.pool.await_seat(parker, None) {
            let found = self.find(worker);
            if found {
                self.pool.stop_searching(worker);
            } else {
                self.pool.release(worker, worker, Some(parker));
            }
            self.recheck_queues();
            if found {
                self.runners.fetch_or(1 << worker.index(), Relaxed);
                if self.started.fetch_add(1, Relaxed) + 1 == self.tasks {
                    self.all_started.unpark();
                }
                return;
            }
        }
    }

    fn resize(&self, leaving: Option<WorkerId>, joining: Option<WorkerId>) {
        if let Some(worker) = joining {
            _ = self.members.insert(worker);
        }
        if let Some(worker) = leaving {
            _ = self.members.remove(worker);
        }
        self.pool.review_claims();
        self.recheck_queues();
    }
}

#[test]
fn push_racing_with_sleep_is_never_lost() {
    Model::check(1, &[FIRST], 1, |model| {
        model.wake_if(|| true);
        model.push();
        0b1
    });
}

#[test]
fn a_burst_wakes_as_many_workers_as_it_has_tasks() {
    Model::check(2, &[FIRST, SECOND], 2, |model| {
        (0..2).for_each(|_| model.push());
        0b11
    });
}

#[test]
fn a_claim_racing_with_a_release_loses_neither_the_seat_nor_the_task() {
    Model::check(1, &[FIRST], 1, |model| {
        model.push();
        let (parker, want) = (Arc::new(Parker::new()), Want { among: Some(model.clone()), or: None });
        if let Some(seat) = model.pool.claim(&parker, Claimant::Guest, want).or_else(|| model.pool.withdraw(&parker)) {
            model.pool.release(seat, seat, None);
            model.recheck_queues();
        }
        0b1
    });
}

#[test]
fn a_task_pushed_before_a_pause_runs_after_it() {
    Model::check(1, &[FIRST], 1, |model| {
        model.push();
        model.pool.set_paused(true);
        model.pool.set_paused(false);
        model.recheck_queues();
        0b1
    });
}

#[test]
fn push_racing_with_the_removal_of_a_searcher_is_never_lost() {
    Model::check(2, &[FIRST, SECOND], 1, |model| {
        model.wake_if(|| true);
        let remover = model.clone();
        let remover = thread::spawn(move || remover.resize(Some(FIRST), None));
        model.push();
        remover.join().unwrap();
        0b11
    });
}

#[test]
fn a_removed_worker_claims_no_task_pushed_after_its_removal() {
    Model::check(2, &[FIRST, SECOND], 1, |model| {
        model.wake_if(|| true);
        model.resize(Some(FIRST), None);
        model.push();
        0b10
    });
}

#[test]
fn push_racing_with_the_first_member_is_never_lost() {
    Model::check(1, &[], 1, |model| {
        let adder = model.clone();
        let adder = thread::spawn(move || adder.resize(None, Some(FIRST)));
        model.push();
        adder.join().unwrap();
        0b1
    });
}
