//! Ready tasks that are on no worker's deque: those with a priority, those queued by a thread without a seat, and those
//! that a waiter set aside.
//!
//! Each flow has its own lane, so a waiter finds its tasks without going through anyone else's. Workers serve the lane
//! with the highest priority, and lanes that tie in turn. The backlog's lock is taken before a lane's.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use crate::{
    flow::shared::Shared,
    platform::{
        Mutex,
        atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed},
    },
    task::block::Ready,
};

/// Enough to spread the lock's cost, and few enough that the next lane's turn comes soon.
const BATCH: usize = 32;

/// Tasks taken together, first in line first.
pub(super) type Batch = SmallVec<[Ready; BATCH]>;

/// A place in line: higher priorities first, and then earlier arrivals.
type Place = (Reverse<i32>, u64);

/// The best priority in a queue, for looking at without its lock.
struct Top(AtomicI64);

impl Top {
    fn set(&self, place: Option<Place>) {
        self.0.store(place.map_or(i64::MIN, |(Reverse(priority), _)| priority.into()), Relaxed);
    }

    #[inline]
    fn reaches(&self, priority: i32) -> bool {
        self.0.load(Relaxed) >= priority.into()
    }
}

impl Default for Top {
    fn default() -> Self {
        Self(AtomicI64::new(i64::MIN))
    }
}

#[derive(Default)]
pub(crate) struct Lane {
    top: Top,
    queue: Mutex<LaneQueue>,
}

#[derive(Default)]
struct LaneQueue {
    tasks: BinaryHeap<Reverse<Entry>>,
    /// Where the lane is listed, which it is exactly when it has tasks.
    place: Option<Place>,
}

struct Entry(Place, Ready);

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Entry {}

#[derive(Default)]
pub(super) struct Backlog {
    top: CachePadded<Top>,
    listed: AtomicUsize,
    lanes: Mutex<Lanes>,
}

#[derive(Default)]
struct Lanes {
    flows: BTreeMap<Place, Arc<Shared>>,
    arrivals: u64,
}

impl Lanes {
    fn place(&mut self, priority: i32) -> Place {
        self.arrivals += 1;
        (Reverse(priority), self.arrivals)
    }
}

impl Backlog {
    /// Whether `flow`, or any flow, has a task of at least this priority here.
    #[inline]
    pub(super) fn reaches(&self, flow: Option<&Shared>, priority: i32) -> bool {
        flow.map_or(&*self.top, |flow| &flow.lane.top).reaches(priority)
    }

    /// Whether some flow other than this one has a task here.
    pub(super) fn has_others(&self, flow: &Shared) -> bool {
        let own = || usize::from(flow.lane.top.reaches(i32::MIN));
        // The two words agree only under the lock.
        self.listed.load(Relaxed) > own() && self.lanes.lock().flows.len() > own()
    }

    pub(super) fn push(&self, task: Ready) {
        let flow = task.share_flow();
        let lanes = &mut *self.lanes.lock();
        let lane = &mut *flow.lane.queue.lock();
        let place = lanes.place(task.priority());
        lane.tasks.push(Reverse(Entry(place, task)));
        if lane.place.is_none_or(|listed| place < listed) {
            self.relist(lanes, &flow, lane);
        }
    }

    /// Takes the first task of `flow`, or of the first lane, if it has at least this priority and is `wanted`. Tasks
    /// without a priority bring some of their like along.
    pub(super) fn take(
        &self,
        flow: Option<&Arc<Shared>>,
        priority: i32,
        mut wanted: impl FnMut(&Ready) -> bool,
        batch: &mut Batch,
    ) {
        let lanes = &mut *self.lanes.lock();
        let Some(flow) = flow.or_else(|| lanes.flows.values().next()).cloned() else { return };
        let lane = &mut *flow.lane.queue.lock();
        let most = lane.tasks.len().div_ceil(2).min(BATCH);
        while let Some(Reverse(Entry((Reverse(next), _), task))) = lane.tasks.peek() {
            let plain = batch.first().is_none_or(|first| first.priority() == 0 && *next == 0);
            if *next < priority || !plain || batch.len() == most || !wanted(task) {
                break;
            }
            batch.extend(lane.tasks.pop().map(|Reverse(Entry(_, task))| task));
        }
        if !batch.is_empty() {
            self.relist(lanes, &flow, lane);
        }
    }

    /// Whether any task here passes the test.
    pub(super) fn any(&self, mut test: impl FnMut(&Ready) -> bool) -> bool {
        let lanes = self.lanes.lock();
        lanes.flows.values().any(|flow| flow.lane.queue.lock().tasks.iter().any(|entry| test(&entry.0.1)))
    }

    /// Puts a lane behind all the others of its priority, or off the list if it is empty.
    fn relist(&self, lanes: &mut Lanes, flow: &Arc<Shared>, lane: &mut LaneQueue) {
        let listed = lane.place.and_then(|place| lanes.flows.remove(&place));
        lane.place = lane.tasks.peek().map(|Reverse(Entry((Reverse(priority), _), _))| lanes.place(*priority));
        if let Some(place) = lane.place {
            lanes.flows.insert(place, listed.unwrap_or_else(|| flow.clone()));
        }
        flow.lane.top.set(lane.place);
        self.top.set(lanes.flows.keys().next().copied());
        self.listed.store(lanes.flows.len(), Relaxed);
    }
}
