//! Free seats, idle threads, and the protocol by which workers sleep without missing a task.
//!
//! # States
//!
//! A seat is *free*, or held by a thread. A pool thread that holds one but has no task is *searching*: it is counted
//! from the moment it is handed the seat. The promise is that while a task is queued and a seat is free, some thread is
//! searching, or is about to be woken.
//!
//! # Protocol
//!
//! - Whoever queues a task then calls [`Pool::needs_waking`], and wakes a thread if a seat is free and nobody searches.
//! - Whoever frees a seat or stops searching then calls it too, and wakes a thread if besides that a task is queued.
//!
//! # Why nothing is lost
//!
//! Each side writes, passes the fence in `needs_waking`, and then reads what the other side writes. So either the pusher
//! sees the free seat and the absence of searchers, or the other sees the task. A pusher that sees a searcher does
//! nothing, rightly, since that searcher has yet to stop and will look then. One thread is woken at a time, and wakes
//! the next when it finds work, so a burst spreads without the pusher paying for it.
//!
//! When every seat is held, a push costs the fence and one load of a word that nobody is writing.
//!
//! # Claims
//!
//! A thread that needs a seat when none is free leaves a claim. Pool threads look for claims between tasks, and a
//! released seat goes to the first claimant.

use std::{collections::VecDeque, sync::Arc};

use crossbeam_utils::CachePadded;

use super::bell::{Bell, Sleeper};
use crate::platform::{
    Instant, Mutex, MutexGuard,
    atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
        fence,
    },
};

/// Bits of `Pool::signals`.
const PAUSED: usize = 1;
const CLAIMED: usize = 2;
const CLAIMED_BY_TASK: usize = 4;
const SEAT_FREE: usize = 8;

pub(super) struct Pool<S> {
    /// A summary of `state` for the hot paths, written under its lock.
    signals: CachePadded<AtomicUsize>,
    searching: CachePadded<AtomicUsize>,
    state: Mutex<State<S>>,
}

struct State<S> {
    free: Vec<S>,
    /// Pool threads without a seat. The last one is the warmest.
    idle: Vec<Arc<Bell<S>>>,
    /// Tasks come before guests.
    claims: VecDeque<(Arc<Bell<S>>, Claimant)>,
    /// Waiters asleep, who must hear of a pause.
    blocked: Vec<Arc<Bell<S>>>,
    paused: bool,
    closed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claimant {
    /// A task that gave up its seat to wait, and can't go on without one.
    Task,
    /// A submitter that would like to help.
    Guest,
}

/// A seat that was handed out when no thread was idle. It is in the bell, on which a new thread must start.
#[must_use]
pub(super) struct Unstaffed<S>(pub(super) Arc<Bell<S>>);

impl<S> Pool<S> {
    pub(super) fn new(free: Vec<S>) -> Self {
        let (idle, claims, blocked) = Default::default();
        Self {
            signals: AtomicUsize::new(SEAT_FREE).into(),
            searching: AtomicUsize::new(0).into(),
            state: Mutex::new(State { free, idle, claims, blocked, paused: false, closed: false }),
        }
    }

    fn publish(&self, state: &State<S>) {
        let claim = match state.claims.front() {
            None => 0,
            Some((_, Claimant::Guest)) => CLAIMED,
            Some((_, Claimant::Task)) => CLAIMED | CLAIMED_BY_TASK,
        };
        let signals = claim | if state.paused { PAUSED } else { 0 } | if state.free.is_empty() { 0 } else { SEAT_FREE };
        self.signals.store(signals, Relaxed);
    }

    #[inline]
    fn signals(&self, mask: usize) -> usize {
        self.signals.load(Relaxed) & mask
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.signals(PAUSED) != 0
    }

    /// Whether a pool thread should give up its seat.
    #[inline]
    pub(super) fn wants_seat_back(&self) -> bool {
        self.signals(PAUSED | CLAIMED) != 0
    }

    pub(super) fn is_claimed_by_task(&self) -> bool {
        self.signals(CLAIMED_BY_TASK) != 0
    }

    /// Whether some worker has nothing to do.
    pub(super) fn has_spare_worker(&self) -> bool {
        self.signals(SEAT_FREE) != 0 || self.searching.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn needs_waking(&self) -> bool {
        fence(SeqCst);
        self.signals(SEAT_FREE | PAUSED) == SEAT_FREE && self.searching.load(Relaxed) == 0
    }

    /// Sets a thread searching on a free seat, unless there is no longer a need.
    pub(super) fn wake(&self) -> Option<Unstaffed<S>> {
        let mut state = self.state.lock();
        if state.paused || self.searching.load(Relaxed) != 0 {
            return None;
        }
        let seat = state.free.pop()?;
        self.start_searching();
        let idle = state.idle.pop();
        let bell = idle.clone().unwrap_or_else(|| Arc::new(Bell::new()));
        self.hand_over(state, seat, &bell);
        idle.is_none().then(|| Unstaffed(bell))
    }

    /// The seat is delivered under the lock, so that a thread which finds itself off a list also finds its seat.
    fn hand_over(&self, state: MutexGuard<'_, State<S>>, seat: S, bell: &Bell<S>) {
        self.publish(&state);
        let sleeper = bell.deliver(Some(seat));
        drop(state);
        sleeper.into_iter().for_each(Sleeper::wake);
    }

    pub(super) fn start_searching(&self) {
        self.searching.fetch_add(1, Relaxed);
    }

    pub(super) fn stop_searching(&self) {
        self.searching.fetch_sub(1, Relaxed);
    }

    /// Frees a seat, or passes it to a claimant.
    pub(super) fn release(&self, seat: S) {
        self.release_locked(self.state.lock(), seat);
    }

    /// [`release`](Self::release) for a pool thread, which becomes idle in the same step, so that the seat never looks
    /// as if it needed a new thread.
    pub(super) fn vacate(&self, seat: S, thread: &Arc<Bell<S>>) {
        let mut state = self.state.lock();
        state.idle.push(thread.clone());
        self.release_locked(state, seat);
    }

    fn release_locked(&self, mut state: MutexGuard<'_, State<S>>, seat: S) {
        match state.claims.pop_front() {
            Some((claimant, _)) => self.hand_over(state, seat, &claimant),
            None => {
                state.free.push(seat);
                self.publish(&state);
            }
        }
    }

    /// Lists a thread that is yet to start as idle.
    pub(super) fn enlist(&self) -> Arc<Bell<S>> {
        let thread = Arc::new(Bell::new());
        self.state.lock().idle.push(thread.clone());
        thread
    }

    /// Sleeps as an idle thread until it is given a seat. With none, the pool has closed or the deadline has passed,
    /// and the thread is no longer listed.
    pub(super) fn await_seat(&self, thread: &Arc<Bell<S>>, deadline: Option<Instant>) -> Option<S> {
        if !self.state.lock().closed {
            thread.sleep(deadline);
        }
        thread.take_seat().or_else(|| {
            self.state.lock().idle.retain(|other| !Arc::ptr_eq(other, thread));
            thread.take_seat()
        })
    }

    /// Takes a free seat.
    pub(super) fn take(&self) -> Option<S> {
        if self.signals(SEAT_FREE) == 0 {
            return None;
        }
        let mut state = self.state.lock();
        let seat = state.free.pop();
        self.publish(&state);
        seat
    }

    /// Takes a free seat, or else has the next one that is released delivered to `bell`.
    pub(super) fn claim(&self, bell: &Arc<Bell<S>>, claimant: Claimant) -> Option<S> {
        let mut state = self.state.lock();
        let seat = state.free.pop();
        if seat.is_none() {
            let ahead = state.claims.partition_point(|&(_, other)| other == Claimant::Task || other == claimant);
            state.claims.insert(ahead, (bell.clone(), claimant));
        }
        self.publish(&state);
        seat
    }

    /// Ends a claim, and returns the seat if one has come.
    pub(super) fn withdraw(&self, bell: &Arc<Bell<S>>) -> Option<S> {
        let mut state = self.state.lock();
        state.claims.retain(|(other, _)| !Arc::ptr_eq(other, bell));
        self.publish(&state);
        bell.take_seat()
    }

    /// Sleeps as a waiter, unless the pool has been paused or resumed since the caller found it `paused` or not.
    pub(super) fn block(&self, bell: &Arc<Bell<S>>, paused: bool, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        if state.paused == paused {
            state.blocked.push(bell.clone());
            drop(state);
            bell.sleep(deadline);
            self.state.lock().blocked.retain(|other| !Arc::ptr_eq(other, bell));
        }
    }

    pub(super) fn rouse_waiters(&self) {
        self.state.lock().blocked.iter().for_each(|bell| bell.ring());
    }

    pub(super) fn set_paused(&self, paused: bool) {
        let mut state = self.state.lock();
        state.paused = paused;
        self.publish(&state);
        state.blocked.iter().for_each(|bell| bell.ring());
    }

    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.closed, state.paused) = (true, true);
        self.publish(&state);
        state.idle.iter().for_each(|bell| bell.ring());
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::thread;

    use super::*;

    /// A pool with a queue that orders nothing by itself, driven as `Scheduler` drives it.
    struct Model {
        pool: Pool<()>,
        queued: AtomicUsize,
        started: AtomicUsize,
        tasks: usize,
        all_started: Bell<()>,
    }

    impl Model {
        fn check(seats: usize, tasks: usize, submit: fn(&Model)) {
            let mut builder = loom::model::Builder::new();
            builder.preemption_bound = Some(if seats == 1 { 4 } else { 2 });
            builder.check(move || {
                let (pool, queued, started) = (Pool::new(vec![(); seats]), AtomicUsize::new(0), AtomicUsize::new(0));
                let model = Arc::new(Model { pool, queued, started, tasks, all_started: Bell::new() });
                let threads = (0..seats).map(|_| {
                    let (model, bell) = (model.clone(), model.pool.enlist());
                    thread::spawn(move || model.serve(&bell))
                });
                let threads: Vec<_> = threads.collect();
                submit(&model);
                // A lost wake-up leaves this asleep, which loom reports as a deadlock.
                model.all_started.sleep(None);
                model.pool.close();
                threads.into_iter().for_each(|thread| thread.join().unwrap());
            });
        }

        fn push(&self) {
            self.queued.fetch_add(1, Relaxed);
            if self.pool.needs_waking() {
                assert!(self.pool.wake().is_none());
            }
        }

        fn look_back(&self) {
            if self.pool.needs_waking() && self.queued.load(Relaxed) > 0 {
                assert!(self.pool.wake().is_none());
            }
        }

        /// Runs one task, which keeps the seat for good, as a task that waits for the others would.
        fn serve(&self, bell: &Arc<Bell<()>>) {
            while let Some(seat) = self.pool.await_seat(bell, None) {
                let take = || self.queued.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok();
                let found = !self.pool.wants_seat_back() && take();
                if !found {
                    self.pool.vacate(seat, bell);
                }
                self.pool.stop_searching();
                self.look_back();
                if found {
                    if self.started.fetch_add(1, Relaxed) + 1 == self.tasks {
                        self.all_started.ring();
                    }
                    return;
                }
            }
        }
    }

    #[test]
    fn push_racing_with_sleep_is_never_lost() {
        Model::check(1, 1, |model| {
            assert!(model.pool.wake().is_none());
            model.push();
        });
    }

    #[test]
    fn a_burst_wakes_as_many_workers_as_it_has_tasks() {
        Model::check(2, 2, |model| (0..2).for_each(|_| model.push()));
    }

    #[test]
    fn a_claim_racing_with_a_release_loses_neither_the_seat_nor_the_task() {
        Model::check(1, 1, |model| {
            model.push();
            let bell = Arc::new(Bell::new());
            if let Some(seat) = model.pool.claim(&bell, Claimant::Guest).or_else(|| model.pool.withdraw(&bell)) {
                model.pool.release(seat);
                model.look_back();
            }
        });
    }

    #[test]
    fn a_task_pushed_before_a_pause_runs_after_it() {
        Model::check(1, 1, |model| {
            model.push();
            model.pool.set_paused(true);
            model.pool.set_paused(false);
            model.look_back();
        });
    }
}
