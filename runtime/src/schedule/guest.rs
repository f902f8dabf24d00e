//! Submitters on borrowed seats.
//!
//! A thread that submits quickly is as busy as a worker, so it takes a worker's seat, and that worker's thread stays
//! asleep. Between calls the seat lies on its [`Shelf`]. A watcher looks at the shelves from time to time, and frees
//! any seat whose guest has slowed down or gone off to do something else.

use std::{cell::Cell, sync::Arc, time::Duration};

use crossbeam_utils::CachePadded;
use tasklane_collections::WorkerSet;
use tasklane_core::WorkerId;

use super::{
    Scheduler, Seat,
    backoff::IdleBackoff,
    context::state::ContextState,
    group::{Ready, TaskGroup},
    pool::{Claimant, Want},
    running,
    seat::WorkerState,
    shelf::{Shelf, ShelfKey, Stamp},
};
use crate::base::{
    Instant, Parker, after, now,
    sync::atomic::{
        AtomicBool,
        Ordering::{Relaxed, SeqCst},
        fence,
    },
};

/// A guest that takes longer than this for each submission is mostly doing something else.
const SLOWEST_PACE: Duration = Duration::from_micros(20);
/// The watcher's period doubles from `FIRST_PERIOD` to `LAST_PERIOD`, since each look interrupts a busy core. A task
/// waits at most twice the last period for a seat whose guest has left.
const FIRST_PERIOD: Duration = Duration::from_micros(100);
const LAST_PERIOD: Duration = Duration::from_micros(1600);
/// How many submissions go by between reports of progress, or between a seatless submitter's tries for a seat.
const BURST: u32 = 32;
/// How long a thread stays off the seats once it has found other groups in need of them. A guest runs only its own
/// tasks, whereas the pool's threads serve every group.
const SUSPENSION: Duration = Duration::from_millis(10);

thread_local! {
    static LEASE: Cell<Option<Lease>> = const { Cell::new(None) };
    static SUSPENDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Where this thread has left its borrowed seat.
#[derive(Clone, Copy)]
struct Lease {
    scheduler: u64,
    worker: WorkerId,
    stamp: Stamp,
}

/// The seats that guests have borrowed, and their watcher.
pub(crate) struct Lending {
    shelves: Box<[CachePadded<Shelf<Seat>>]>,
    lent: WorkerSet,
    watcher: Parker<()>,
    /// Whether the watcher is asleep with no deadline. It and a new guest each write, fence and read, as in the pool,
    /// so either it sees the lease or the guest wakes it.
    dormant: AtomicBool,
    closed: AtomicBool,
}

impl Lending {
    /// Also returns the key to each worker's shelf, for its seat to carry.
    pub(super) fn new(workers: usize) -> (Self, Vec<ShelfKey>) {
        let (shelves, keys): (Vec<_>, _) = (0..workers).map(|_| Shelf::new()).unzip();
        let lending = Self {
            shelves: shelves.into_iter().map(CachePadded::new).collect(),
            lent: WorkerSet::new(),
            watcher: Parker::new(),
            dormant: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        };
        (lending, keys)
    }

    #[inline]
    fn put(&self, mut seat: Seat, progress: u32) -> Stamp {
        let key = seat.take_shelf_key();
        self.shelves[seat.worker().index()].put(seat, key, progress)
    }

    /// Takes a worker's seat off its shelf, if it hasn't moved since `stamp`.
    #[inline]
    fn take(&self, worker: WorkerId, stamp: Stamp) -> Option<Seat> {
        let (mut seat, key) = self.shelves[worker.index()].take(stamp)?;
        seat.return_shelf_key(key);
        Some(seat)
    }

    /// Tells the watcher that a guest has this seat.
    #[cold]
    fn begin_lease(&self, seat: &mut WorkerState) {
        seat.set_lent(self.lent.insert(seat.worker()).is_ok());
        fence(SeqCst);
        if self.dormant.load(Relaxed) {
            self.watcher.unpark();
        }
    }

    pub(super) fn has_guests_in(&self, context: &ContextState) -> bool {
        self.lent.intersection_within(context.members(), self.shelves.len()).next().is_some()
    }

    /// Tells the watcher that no guest has this seat any more, if one had.
    pub(super) fn end_lease(&self, seat: &mut WorkerState) {
        if seat.is_lent() {
            seat.set_lent(false);
            self.lent.remove(seat.worker());
        }
    }

    pub(super) fn close(&self) {
        self.closed.store(true, Relaxed);
        self.watcher.unpark();
    }

    /// The watcher's loop. It frees the seats of guests that have slowed down, until the runtime stops.
    pub(super) fn watch(&self, scheduler: &Scheduler) {
        let mut seen = vec![Stamp::default(); self.shelves.len()];
        let mut period = LAST_PERIOD;
        while !self.closed.load(Relaxed) {
            if period == LAST_PERIOD && self.lent.is_empty() {
                self.dormant.store(true, Relaxed);
                fence(SeqCst);
                if self.lent.is_empty() {
                    self.watcher.park(None);
                }
                self.dormant.store(false, Relaxed);
                period = FIRST_PERIOD;
                continue;
            }

            seen.iter_mut().zip(&self.shelves).for_each(|(seen, shelf)| *seen = shelf.stamp());
            self.watcher.park(after(period));
            for worker in self.lent.iter() {
                let stamp = self.shelves[worker.index()].stamp();
                let progress = stamp.progress_since(seen[worker.index()]);
                if u128::from(progress) * SLOWEST_PACE.as_nanos() < period.as_nanos()
                    && let Some(seat) = self.take(worker, stamp)
                {
                    scheduler.release(seat);
                }
            }
            period = LAST_PERIOD.min(2 * period);
        }
        // A seat on a shelf may refer to the last group that it served, and through that to the scheduler.
        self.shelves.iter().for_each(|shelf| drop(shelf.take(shelf.stamp())));
    }
}

/// How quickly a group is submitting.
#[derive(Default)]
pub(crate) struct SubmissionPace {
    /// Submissions that the watcher hasn't been told of.
    unreported: u32,
    /// When the group last tried for a seat, and its submissions since.
    last_try: Option<Instant>,
    seatless: u32,
}

impl SubmissionPace {
    #[inline]
    pub(super) fn count_submission(&mut self) {
        self.unreported += 1;
    }

    #[inline]
    pub(super) fn is_report_due(&self) -> bool {
        self.unreported >= BURST
    }

    /// A group tries for a seat at once, and after that only at the end of a quick burst. Returns how many spare
    /// workers its context must have: until it has shown its pace it leaves one, so that a lone task starts without the
    /// watcher.
    fn spare_workers_needed(&mut self, submissions: u32) -> Option<usize> {
        self.seatless += submissions;
        if self.last_try.is_some() && self.seatless < BURST {
            return None;
        }
        let allowed = SLOWEST_PACE * std::mem::take(&mut self.seatless);
        let now = now();
        let needed = self.last_try.replace(now).map_or(Some(2), |last| (now - last < allowed).then_some(1));
        needed.filter(|_| !is_borrowing_suspended())
    }
}

/// Whether this thread must stay off the seats for now. See [`SUSPENSION`].
pub(crate) fn is_borrowing_suspended() -> bool {
    SUSPENDED_UNTIL.get().is_some_and(|until| now() < until)
}

pub(crate) fn suspend_borrowing() {
    SUSPENDED_UNTIL.set(after(SUSPENSION));
}

/// Queues a submitter's ready tasks, on a seat if it has or can borrow one, and tells the watcher of its progress.
pub(super) fn report(scheduler: &Scheduler, group: &TaskGroup, ready: &mut Vec<Ready>, pace: &mut SubmissionPace) {
    let progress = std::mem::take(&mut pace.unreported);
    if scheduler.has_forked() {
        // They never run, and the next wait says why.
        ready.clear();
    } else if let Some(mut seat) = running::take_seat(scheduler) {
        seat.push_submitted(scheduler, group, ready);
        running::put_seat(seat);
    } else if let Some(mut seat) = unshelve(scheduler).or_else(|| borrow_seat(scheduler, group, pace, progress)) {
        seat.push_submitted(scheduler, group, ready);
        if may_keep(scheduler, &mut seat, group, progress) {
            shelve(scheduler, seat, progress);
        } else {
            scheduler.release(seat);
        }
    } else {
        ready.drain(..).for_each(|task| scheduler.queue(task));
    }
}

#[inline(never)]
fn borrow_seat(scheduler: &Scheduler, group: &TaskGroup, pace: &mut SubmissionPace, progress: u32) -> Option<Seat> {
    let needed = pace.spare_workers_needed(progress).filter(|_| !group.defers_to_policy())?;
    let spare = || scheduler.pool.spare(group.home().members());
    let worker = spare().nth(needed - 1).and(spare().next())?;
    let want = Want { among: None, or: Some(worker) };
    // Once it has shown its pace it also takes a seat from a searcher. Otherwise workers that keep up with it would
    // never let go of one, and there would be a busy thread too many for good.
    let seat = if needed == 1 { ask_for_seat(scheduler, want) } else { scheduler.pool.take(&want) };
    seat.map(|seat| scheduler.occupy(seat))
}

/// Claims a seat, and spins briefly for its holder to give it up.
fn ask_for_seat(scheduler: &Scheduler, want: Want) -> Option<Seat> {
    let (parker, mut backoff) = (Arc::new(Parker::new()), IdleBackoff::default());
    let mut seat = scheduler.pool.claim(&parker, Claimant::Guest, want);
    while seat.is_none() && backoff.pause(SLOWEST_PACE) {
        seat = parker.take_seat();
    }
    seat.or_else(|| scheduler.pool.withdraw(&parker))
}

/// Whether the seat is one of the group's context, and nothing else needs it.
#[inline(always)]
fn may_keep(scheduler: &Scheduler, seat: &mut WorkerState, group: &TaskGroup, progress: u32) -> bool {
    seat.extend_streak(progress);
    let is_tied = group.home().has_task_tied_to(seat.worker());
    if is_tied || seat.end_streak() && seat.is_contested(scheduler) {
        suspend_borrowing();
        return false;
    }
    group.home().has_member(seat.worker()) && !group.defers_to_policy()
}

/// Takes this thread's borrowed seat off its shelf, unless the watcher has freed it.
#[inline]
pub(super) fn unshelve(scheduler: &Scheduler) -> Option<Seat> {
    let lease = LEASE.get().filter(|lease| lease.scheduler == scheduler.id)?;
    LEASE.set(None);
    scheduler.lending.take(lease.worker, lease.stamp)
}

/// Leaves a borrowed seat on its shelf until this thread's next call.
#[inline]
pub(super) fn shelve(scheduler: &Scheduler, mut seat: Seat, progress: u32) {
    if !seat.is_lent() {
        // Submitting takes no simulated time, so it needs no core.
        if scheduler.settings.simulated.is_some() {
            return scheduler.release(seat);
        }
        scheduler.lending.begin_lease(&mut seat);
    }
    let worker = seat.worker();
    let stamp = scheduler.lending.put(seat, progress);
    LEASE.set(Some(Lease { scheduler: scheduler.id, worker, stamp }));
}
