//! Submitters on borrowed seats.
//!
//! A thread that submits quickly is as busy as a worker, so it takes a worker's seat, and that worker's thread stays
//! asleep. Between calls the seat lies on its [`Shelf`]. A watcher looks at the shelves from time to time, and frees any
//! seat whose guest has slowed down or gone off to do something else.

use std::{cell::Cell, sync::Arc, time::Duration};

use crossbeam_utils::CachePadded;
use tasklane_collections::WorkerSet;
use tasklane_core::WorkerId;

use super::{
    Scheduler, Seat,
    bell::Bell,
    running,
    shelf::{Shelf, Stamp},
};
use crate::{
    platform::{
        Instant, after,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
            fence,
        },
        now,
    },
    task::block::Ready,
};

/// A guest that takes longer than this for each submission is mostly doing something else.
const SLOWEST_PACE: Duration = Duration::from_micros(20);
/// The watcher's period doubles from the first to the last, since each look interrupts a busy core. Two of the last
/// bound how long a task can wait for a seat whose guest has left.
const FIRST_PERIOD: Duration = Duration::from_micros(100);
const LAST_PERIOD: Duration = Duration::from_micros(1600);
/// How many submissions go by between reports of progress, or between a seatless submitter's tries for a seat.
const BURST: u32 = 32;
/// How long a thread stays off the seats once it has found other flows in need of them. A guest runs only its own
/// tasks, whereas the pool's threads serve every flow in turn.
const SHYNESS: Duration = Duration::from_millis(10);

thread_local! {
    static LEASE: Cell<Option<Lease>> = const { Cell::new(None) };
    static SHY_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Lease {
    scheduler: u64,
    worker: WorkerId,
    stamp: Stamp,
}

pub(super) struct Lending {
    shelves: Box<[CachePadded<Shelf<Seat>>]>,
    lent: WorkerSet,
    watcher: Bell<()>,
    /// The watcher sleeps until it is rung. It and a new guest each write, fence and read, as in the pool.
    dormant: AtomicBool,
    closed: AtomicBool,
}

impl Lending {
    pub(super) fn new(workers: usize) -> Self {
        Self {
            shelves: (0..workers).map(|_| Shelf::new().into()).collect(),
            lent: WorkerSet::new(),
            watcher: Bell::new(),
            dormant: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }
    }

    #[cold]
    fn open(&self, seat: &mut Seat) {
        seat.lent = self.lent.insert(seat.worker).is_ok();
        fence(SeqCst);
        if self.dormant.load(Relaxed) {
            self.watcher.ring();
        }
    }

    pub(super) fn has_guests(&self) -> bool {
        !self.lent.is_empty()
    }

    /// Ends the loan of a seat, if it is on one.
    pub(super) fn settle(&self, seat: &mut Seat) {
        if std::mem::take(&mut seat.lent) {
            self.lent.remove(seat.worker);
        }
    }

    pub(super) fn close(&self) {
        self.closed.store(true, Relaxed);
        self.watcher.ring();
    }
}

/// How quickly a flow is submitting.
#[derive(Default)]
pub(crate) struct Pace {
    /// Submissions that the watcher hasn't been told of.
    unreported: u32,
    /// When the flow last tried for a seat, and its submissions since.
    last_try: Option<Instant>,
    seatless: u32,
}

impl Pace {
    /// A flow tries for a seat at once, and after that only at the end of a quick burst.
    fn deserves_seat(&mut self, submissions: u32) -> bool {
        self.seatless += submissions;
        if self.last_try.is_some() && self.seatless < BURST {
            return false;
        }
        let allowed = SLOWEST_PACE * std::mem::take(&mut self.seatless);
        let now = now();
        self.last_try.replace(now).is_none_or(|last| now - last < allowed) && !is_shy()
    }
}

pub(super) fn is_shy() -> bool {
    SHY_UNTIL.get().is_some_and(|until| now() < until)
}

pub(super) fn become_shy() {
    SHY_UNTIL.set(after(SHYNESS));
}

impl Scheduler {
    /// Notes one submission, and queues the tasks that it made ready.
    #[inline]
    pub(crate) fn submit(&self, ready: &mut Vec<Ready>, pace: &mut Pace) {
        pace.unreported += 1;
        if !ready.is_empty() || pace.unreported >= BURST {
            self.report(ready, pace);
        }
    }

    fn report(&self, ready: &mut Vec<Ready>, pace: &mut Pace) {
        let progress = std::mem::take(&mut pace.unreported);
        let any = !ready.is_empty();
        let mut queue = |seat: &mut Seat| ready.drain(..).for_each(|task| self.queues.push(&mut seat.deque, task));
        if let Some(mut seat) = running::take_seat(self) {
            queue(&mut seat);
            running::put_seat(seat);
        } else if let Some(mut seat) =
            self.unshelve().or_else(|| pace.deserves_seat(progress).then(|| self.pool.take())?)
        {
            queue(&mut seat);
            self.shelve(seat, progress);
        } else {
            ready.drain(..).for_each(|task| self.queues.backlog.push(task));
        }
        if any {
            self.announce();
        }
    }

    /// Takes up this thread's borrowed seat, if it still has one.
    #[inline]
    pub(super) fn unshelve(&self) -> Option<Seat> {
        let lease = LEASE.get().filter(|lease| lease.scheduler == self.id)?;
        LEASE.set(None);
        self.lending.shelves[lease.worker.index()].take(lease.stamp)
    }

    #[inline]
    pub(super) fn shelve(&self, mut seat: Seat, progress: u32) {
        if !seat.lent {
            self.lending.open(&mut seat);
        }
        let worker = seat.worker;
        // SAFETY: each worker has one seat, and one shelf.
        let stamp = unsafe { self.lending.shelves[worker.index()].put(seat, progress) };
        LEASE.set(Some(Lease { scheduler: self.id, worker, stamp }));
    }

    /// Gives back this thread's borrowed seat, if it has one.
    pub(crate) fn end_lease(&self) {
        self.unshelve().into_iter().for_each(|seat| self.release(seat));
    }

    /// The watcher's thread.
    pub(super) fn watch(self: Arc<Self>) {
        let lending = &self.lending;
        let mut seen = vec![Stamp::default(); lending.shelves.len()];
        let mut period = LAST_PERIOD;
        while !lending.closed.load(Relaxed) {
            if period == LAST_PERIOD && lending.lent.is_empty() {
                lending.dormant.store(true, Relaxed);
                fence(SeqCst);
                if lending.lent.is_empty() {
                    lending.watcher.sleep(None);
                }
                lending.dormant.store(false, Relaxed);
                period = FIRST_PERIOD;
                continue;
            }

            seen.iter_mut().zip(&lending.shelves).for_each(|(seen, shelf)| *seen = shelf.stamp());
            lending.watcher.sleep(after(period));
            for worker in lending.lent.iter() {
                let shelf = &lending.shelves[worker.index()];
                let stamp = shelf.stamp();
                let progress = stamp.progress_since(seen[worker.index()]);
                if u128::from(progress) * SLOWEST_PACE.as_nanos() < period.as_nanos()
                    && let Some(seat) = shelf.take(stamp)
                {
                    self.release(seat);
                }
            }
            period = LAST_PERIOD.min(2 * period);
        }
    }
}
