//! Which thread runs which task.
//!
//! A worker is a *seat*, and a thread runs tasks only while it holds one. The runtime's own threads take seats from the
//! [`pool`] when there is work. A submitter borrows one as a [`guest`], so that no more threads are busy than there
//! are workers, and a [`waiter`] uses its seat to run the tasks that it is waiting for.

mod backlog;
pub(crate) mod bell;
pub(crate) mod guest;
mod patience;
mod pool;
mod queues;
pub(crate) mod running;
mod shelf;
mod threads;
mod topology;
pub(crate) mod waiter;
mod worker;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

pub(crate) use backlog::Lane;
use guest::Lending;
use pool::Pool;
use queues::{Desk, Queues};
use threads::Threads;

use crate::{platform::Mutex, settings::Settings, task::block::Ready};

/// The right to run tasks as one worker.
pub(crate) type Seat = Box<Desk>;

pub(crate) struct Scheduler {
    pub(crate) settings: Settings,
    /// Tells this scheduler from any other, past or present.
    id: u64,
    this: Weak<Self>,
    pool: Pool<Seat>,
    queues: Queues,
    lending: Lending,
    threads: Threads,
    /// One entry for each pause in force.
    pausers: Mutex<Vec<ThreadId>>,
}

impl Scheduler {
    pub(crate) fn new(settings: Settings) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (queues, seats) = Queues::new(&topology::discover(settings.workers));
        Arc::new_cyclic(|this| Self {
            settings,
            id: IDS.fetch_add(1, Relaxed),
            this: this.clone(),
            pool: Pool::new(seats),
            queues,
            lending: Lending::new(settings.workers),
            threads: Threads::default(),
            pausers: Mutex::default(),
        })
    }

    /// Queues a task from any thread.
    pub(crate) fn post(&self, task: Ready) {
        self.queues.backlog.push(task);
        self.announce();
    }

    /// Must follow every push, so that some worker will find it.
    #[inline]
    fn announce(&self) {
        if self.pool.needs_waking() {
            self.wake();
        }
    }

    /// Must follow giving up a seat or a search, in case an announcement counted on this thread.
    fn look_back(&self) {
        if self.pool.needs_waking() && self.queues.any_work() {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        if let Some(unstaffed) = self.pool.wake() {
            self.spawn_spare(unstaffed);
        }
    }

    /// Clears a seat of what belongs to its holder, before it changes hands.
    fn tidy(&self, seat: &mut Seat) {
        seat.retired.clear();
        self.queues.close(&mut seat.deque);
        self.lending.settle(seat);
    }

    /// Gives up a seat, on behalf of a thread that isn't the pool's.
    fn release(&self, mut seat: Seat) {
        self.tidy(&mut seat);
        self.pool.release(seat);
        self.look_back();
    }

    pub(crate) fn pause(&self) {
        let mut pausers = self.pausers.lock();
        pausers.push(thread::current().id());
        self.pool.set_paused(true);
    }

    pub(crate) fn resume(&self) {
        let mut pausers = self.pausers.lock();
        if let Some(index) = pausers.iter().position(|&pauser| pauser == thread::current().id()) {
            pausers.swap_remove(index);
        }
        self.pool.set_paused(!pausers.is_empty());
        drop(pausers);
        self.look_back();
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.pool.is_paused()
    }

    pub(crate) fn is_paused_by_this_thread(&self) -> bool {
        self.pausers.lock().contains(&thread::current().id())
    }

    /// Makes every blocked waiter think again.
    pub(crate) fn rouse_waiters(&self) {
        self.pool.rouse_waiters();
    }
}
