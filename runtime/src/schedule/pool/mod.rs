//! Free seats, idle threads, and the protocol by which workers sleep without missing a task.
//!
//! # States
//!
//! A seat is *free*, or held by a thread. A pool thread that holds one but has no task is *searching*: it is counted
//! from the moment it is handed the seat. The promise is that while a task is queued and a seat that may run it is
//! free, some such seat is searching, or is about to be woken.
//!
//! # Protocol
//!
//! - Whoever queues a task then asks [`Pool::needs_waking`] about the members of its context, and wakes a thread if one
//!   of them is free and none searches.
//! - Whoever frees a seat, stops searching or changes the members asks too, and wakes a thread if besides that a task
//!   is queued.
//!
//! # Why nothing is lost
//!
//! Each side writes, passes the fence in [`Pool::has_free_seat`], and then reads what the other side writes. So either
//! the pusher sees the free member and the lack of searchers, or the other sees the task. A pusher that sees a searcher
//! does nothing, rightly: that one has yet to stop or to be removed, and there will be another look then. One thread is
//! woken at a time, and wakes the next when it finds work, so a burst spreads without the pusher paying for it.
//!
//! When every seat is held, a push costs the fence and one load of a word that nobody is writing.
//!
//! # Claims
//!
//! A thread that needs a seat when none of those that it [`Want`]s is free leaves a *claim* on them all. Their holders
//! look for a claim between tasks, and a released seat goes to the first claimant that wants it.

use std::{collections::VecDeque, sync::Arc};

use crossbeam_utils::CachePadded;
use tasklane_collections::WorkerSet;
use tasklane_core::WorkerId;

use crate::base::{
    Instant, Mutex, MutexGuard, Parker,
    sync::atomic::{
        AtomicU8, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

#[cfg(all(test, loom))]
mod models;

/// Bits of `Pool::signals`.
const PAUSED: u8 = 1;
const SEAT_FREE: u8 = 2;
const CLAIMS: u8 = 4;

pub(crate) struct Pool<S> {
    /// These four sum up `state` for the hot paths, and are written under its lock.
    signals: CachePadded<AtomicU8>,
    free: CachePadded<WorkerSet>,
    /// For each worker, the [`Claimant`] bits of the claims that want it.
    wanted_by: Box<[AtomicU8]>,
    wake_epoch: AtomicU64,
    searching: CachePadded<WorkerSet>,
    state: Mutex<PoolState<S>>,
}

struct PoolState<S> {
    /// The free seats, by worker.
    seats: Vec<Option<S>>,
    /// Pool threads without a seat, each with the worker that it was last. The last one is the warmest.
    idle: Vec<(Arc<Parker<S>>, WorkerId)>,
    /// Tasks come before guests.
    claims: VecDeque<SeatClaim<S>>,
    /// Waiters asleep, who must hear of a change of `wake_epoch`.
    blocked: Vec<Arc<Parker<S>>>,
    paused: bool,
    closed: bool,
}

struct SeatClaim<S> {
    parker: Arc<Parker<S>>,
    claimant: Claimant,
    want: Want,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Claimant {
    /// A task that gave up its seat to wait, or a loan. It can't go on without one.
    Task = 1,
    /// A submitter that would like to help.
    Guest = 2,
}

/// The seats that would do: the members of a context, one given worker, or either.
pub(crate) struct Want {
    pub(super) among: Option<Arc<dyn AsRef<WorkerSet> + Send + Sync>>,
    pub(super) or: Option<WorkerId>,
}

impl Want {
    pub(super) fn admits(&self, worker: WorkerId) -> bool {
        self.or == Some(worker) || self.among.as_deref().is_some_and(|members| members.as_ref().contains(worker))
    }
}

/// How many times the waiters had been woken when one of them last decided whether to sleep.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct WakeEpoch(u64);

/// A seat that was handed out when no thread was idle. It is in the parker, on which a new thread must start.
#[must_use]
pub(crate) struct SeatWithoutThread<S>(pub(super) Arc<Parker<S>>);

impl<S> Pool<S> {
    /// The seats are in the order of their workers.
    pub(super) fn new(seats: Vec<S>) -> Self {
        let free = WorkerSet::new();
        (0..seats.len() as u16).for_each(|worker| _ = free.insert(WorkerId::new(worker)));
        let wanted_by = seats.iter().map(|_| AtomicU8::new(0)).collect();
        let seats = seats.into_iter().map(Some).collect();
        Self {
            signals: AtomicU8::new(SEAT_FREE).into(),
            free: free.into(),
            wanted_by,
            wake_epoch: AtomicU64::new(0),
            searching: CachePadded::default(),
            state: Mutex::new(PoolState {
                seats,
                idle: Vec::new(),
                claims: VecDeque::new(),
                blocked: Vec::new(),
                paused: false,
                closed: false,
            }),
        }
    }

    #[inline]
    fn workers(&self) -> usize {
        self.wanted_by.len()
    }

    fn publish(&self, state: &PoolState<S>) {
        if self.signals(CLAIMS) != 0 || !state.claims.is_empty() {
            for (worker, bits) in (0..).map(WorkerId::new).zip(&self.wanted_by) {
                let wanting = state.claims.iter().filter(|claim| claim.want.admits(worker));
                bits.store(wanting.fold(0, |bits, claim| bits | claim.claimant as u8), Relaxed);
            }
        }
        let bit = |on: bool, bit: u8| if on { bit } else { 0 };
        let any_free = self.free.iter_within(self.workers()).next().is_some();
        let signals = bit(state.paused, PAUSED) | bit(any_free, SEAT_FREE) | bit(!state.claims.is_empty(), CLAIMS);
        self.signals.store(signals, Relaxed);
    }

    #[inline]
    fn signals(&self, mask: u8) -> u8 {
        self.signals.load(Relaxed) & mask
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.signals(PAUSED) != 0
    }

    /// Whether a pool thread should give up this seat.
    #[inline]
    pub(super) fn wants_back(&self, worker: WorkerId) -> bool {
        self.signals(PAUSED | CLAIMS) != 0 && (self.is_paused() || self.wanted_by[worker.index()].load(Relaxed) != 0)
    }

    #[inline]
    pub(super) fn is_claimed_by_task(&self, worker: WorkerId) -> bool {
        self.signals(CLAIMS) != 0 && self.wanted_by[worker.index()].load(Relaxed) & Claimant::Task as u8 != 0
    }

    /// The members that have nothing to do.
    pub(super) fn spare(&self, members: &WorkerSet) -> impl Iterator<Item = WorkerId> {
        [&self.free, &self.searching].into_iter().flat_map(|set| set.intersection_within(members, self.workers()))
    }

    /// Passes the protocol's fence. Returns false if there is no thread to wake, since no seat is free or the pool is
    /// paused.
    #[inline]
    pub(super) fn has_free_seat(&self) -> bool {
        fence(SeqCst);
        self.signals(SEAT_FREE | PAUSED) == SEAT_FREE
    }

    /// A free member that is `suitable`, unless one is searching. It must come after
    /// [`has_free_seat`](Self::has_free_seat).
    #[inline]
    pub(super) fn needs_waking(&self, members: &WorkerSet, suitable: impl Fn(WorkerId) -> bool) -> Option<WorkerId> {
        let first = |set: &WorkerSet| set.intersection_within(members, self.workers()).find(|&worker| suitable(worker));
        first(&self.free).filter(|_| first(&self.searching).is_none())
    }

    /// Sets a thread searching on such a member, unless there is no longer a need.
    pub(super) fn wake(
        &self,
        members: &WorkerSet,
        suitable: impl Fn(WorkerId) -> bool,
    ) -> Option<SeatWithoutThread<S>> {
        let mut state = self.state.lock();
        let worker = self.needs_waking(members, suitable).filter(|_| !state.paused)?;
        self.start_searching(worker);
        let seat = self.remove_free(&mut state, worker);
        self.hand_to_idle_thread(state, worker, seat)
    }

    /// Gives a seat that the caller holds to a pool thread, which doesn't count as searching.
    pub(super) fn delegate(&self, worker: WorkerId, seat: S) -> Option<SeatWithoutThread<S>> {
        self.hand_to_idle_thread(self.state.lock(), worker, seat)
    }

    fn hand_to_idle_thread(
        &self,
        mut state: MutexGuard<'_, PoolState<S>>,
        worker: WorkerId,
        seat: S,
    ) -> Option<SeatWithoutThread<S>> {
        // A thread that has been this worker before is on the right core, if it is pinned.
        let index = state.idle.iter().rposition(|&(_, last)| last == worker).or(state.idle.len().checked_sub(1));
        let parker = index.map_or_else(|| Arc::new(Parker::new()), |index| state.idle.remove(index).0);
        self.hand_over(state, seat, &parker);
        index.is_none().then(|| SeatWithoutThread(parker))
    }

    fn remove_free(&self, state: &mut PoolState<S>, worker: WorkerId) -> S {
        self.free.remove(worker);
        state.seats[worker.index()].take().expect("the set of free seats is exact under the lock")
    }

    fn find_free(&self, want: &Want) -> Option<WorkerId> {
        let own = want.or.filter(|&worker| self.free.contains(worker));
        own.or_else(|| self.free.intersection_within(want.among.as_deref()?.as_ref(), self.workers()).next())
    }

    /// The seat is delivered under the lock, so that a thread which finds itself off a list also finds its seat.
    fn hand_over(&self, state: MutexGuard<'_, PoolState<S>>, seat: S, parker: &Parker<S>) {
        self.publish(&state);
        let sleeper = parker.deliver(Some(seat));
        drop(state);
        if let Some(sleeper) = sleeper {
            sleeper.wake();
        }
    }

    pub(super) fn start_searching(&self, worker: WorkerId) {
        _ = self.searching.insert(worker);
    }

    pub(super) fn stop_searching(&self, worker: WorkerId) {
        self.searching.remove(worker);
    }

    /// Frees a seat, or passes it to a claimant, and ends its search. A pool `thread` becomes idle in the same step, so
    /// that the seat never looks as if it needed a new one.
    pub(super) fn release(&self, worker: WorkerId, seat: S, thread: Option<&Arc<Parker<S>>>) {
        let mut state = self.state.lock();
        self.stop_searching(worker);
        state.idle.extend(thread.map(|thread| (thread.clone(), worker)));
        let first = state.claims.iter().position(|claim| claim.want.admits(worker));
        match first.and_then(|index| state.claims.remove(index)) {
            Some(claim) => self.hand_over(state, seat, &claim.parker),
            None => {
                state.seats[worker.index()] = Some(seat);
                _ = self.free.insert(worker);
                self.publish(&state);
            }
        }
    }

    /// Hands a seat to this claimant, ahead of any other. Gives it back if the claim has been met, or doesn't want it.
    pub(super) fn meet_claim(&self, parker: &Arc<Parker<S>>, worker: WorkerId, seat: S) -> Option<S> {
        let mut state = self.state.lock();
        let is_it = |claim: &SeatClaim<S>| Arc::ptr_eq(&claim.parker, parker) && claim.want.admits(worker);
        let Some(index) = state.claims.iter().position(is_it) else { return Some(seat) };
        state.claims.remove(index);
        self.hand_over(state, seat, parker);
        None
    }

    /// Hands free seats to the claims that now want them. It must follow every change of members.
    pub(super) fn review_claims(&self) {
        loop {
            let mut state = self.state.lock();
            let met = state.claims.iter().enumerate().find_map(|(at, claim)| Some((at, self.find_free(&claim.want)?)));
            let Some((claim, worker)) = met.and_then(|(at, worker)| Some((state.claims.remove(at)?, worker))) else {
                if !state.claims.is_empty() {
                    self.publish(&state);
                }
                return;
            };
            let seat = self.remove_free(&mut state, worker);
            self.hand_over(state, seat, &claim.parker);
        }
    }

    /// Lists a thread that is yet to start as idle.
    pub(super) fn add_idle_thread(&self, worker: WorkerId) -> Arc<Parker<S>> {
        let thread = Arc::new(Parker::new());
        self.list_as_idle(&thread, worker);
        thread
    }

    pub(super) fn list_as_idle(&self, thread: &Arc<Parker<S>>, last: WorkerId) {
        self.state.lock().idle.push((thread.clone(), last));
    }

    /// Sleeps as an idle thread until it is given a seat. Returns none if the pool has closed or the deadline has
    /// passed. The thread is then no longer listed.
    pub(super) fn await_seat(&self, thread: &Arc<Parker<S>>, deadline: Option<Instant>) -> Option<S> {
        if !self.state.lock().closed {
            thread.park(deadline);
        }
        thread.take_seat().or_else(|| {
            self.state.lock().idle.retain(|(other, _)| !Arc::ptr_eq(other, thread));
            thread.take_seat()
        })
    }

    /// Takes a free seat.
    pub(super) fn take(&self, want: &Want) -> Option<S> {
        self.find_free(want)?;
        let mut state = self.state.lock();
        let seat = self.remove_free(&mut state, self.find_free(want)?);
        self.publish(&state);
        Some(seat)
    }

    /// Takes a free seat, or else has the next one that is released delivered to `parker`.
    pub(super) fn claim(&self, parker: &Arc<Parker<S>>, claimant: Claimant, want: Want) -> Option<S> {
        let mut state = self.state.lock();
        let seat = self.find_free(&want).map(|worker| self.remove_free(&mut state, worker));
        if seat.is_none() {
            let ahead = state.claims.partition_point(|other| [Claimant::Task, claimant].contains(&other.claimant));
            state.claims.insert(ahead, SeatClaim { parker: parker.clone(), claimant, want });
        }
        self.publish(&state);
        seat
    }

    /// Ends a claim, and returns the seat if one has come.
    pub(super) fn withdraw(&self, parker: &Arc<Parker<S>>) -> Option<S> {
        let mut state = self.state.lock();
        state.claims.retain(|claim| !Arc::ptr_eq(&claim.parker, parker));
        self.publish(&state);
        parker.take_seat()
    }

    /// Whoever reads this sees all that came before the waiters were last woken.
    pub(super) fn wake_epoch(&self) -> WakeEpoch {
        WakeEpoch(self.wake_epoch.load(Acquire))
    }

    /// Sleeps as a waiter, unless the waiters have been woken since the caller read the `wake_epoch`.
    pub(super) fn block(&self, parker: &Arc<Parker<S>>, wake_epoch: WakeEpoch, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        if self.wake_epoch() == wake_epoch {
            state.blocked.push(parker.clone());
            drop(state);
            parker.park(deadline);
            // In a recursion, the last to sleep is the first to wake.
            let blocked = &mut self.state.lock().blocked;
            if let Some(index) = blocked.iter().rposition(|other| Arc::ptr_eq(other, parker)) {
                blocked.swap_remove(index);
            }
        }
    }

    pub(super) fn wake_waiters(&self) {
        let state = self.state.lock();
        self.wake_epoch.fetch_add(1, Release);
        state.blocked.iter().for_each(|parker| parker.unpark());
    }

    pub(super) fn set_paused(&self, paused: bool) {
        let mut state = self.state.lock();
        state.paused = paused;
        self.publish(&state);
        drop(state);
        self.wake_waiters();
    }

    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.closed, state.paused) = (true, true);
        self.publish(&state);
        state.idle.iter().for_each(|(parker, _)| parker.unpark());
    }
}
