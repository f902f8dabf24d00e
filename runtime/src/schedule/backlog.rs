//! A locked queue of ready tasks. Under work stealing it has those that are on no worker's deque: those with a
//! priority, those queued by a thread without a seat, and those that a waiter set aside. Under the other built-in
//! policies it has them all.
//!
//! Each group has its own lane, so a waiter finds its tasks without going through anyone else's.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeSet, BinaryHeap},
};

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::group::{Ready, TaskGroup};
use crate::base::{
    Builtin, Mutex,
    sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed},
};

/// Enough to spread the lock's cost, and few enough that the next lane is served soon.
const BATCH: usize = 32;

/// Tasks taken together, first in line first.
pub(crate) type Batch = SmallVec<[Ready; BATCH]>;

/// A place in the queue: higher priorities first, and then lower ranks. A rank is the order of arrival, or a random
/// number in a shuffle.
type Position = (Reverse<i32>, u64);

/// Set in the rank of every task but those of depth-first groups, so that those go first.
const ORDINARY: u64 = 1 << 63;

/// Which tasks may be taken.
pub(crate) struct Filter<'a, F> {
    pub(super) groups: Groups<'a>,
    pub(super) wanted: F,
}

#[derive(Clone, Copy)]
pub(super) enum Groups<'a> {
    All,
    /// This one, ahead of any others.
    Only(&'a TaskGroup),
    /// This one, but not ahead of tasks that a strict order puts first.
    InTurn(&'a TaskGroup),
    /// This one, and then those that are nested in it, ahead of any others.
    Within(&'a TaskGroup),
}

impl<'a> Filter<'a, ()> {
    pub(crate) fn all_of(group: Option<&'a TaskGroup>) -> Filter<'a, impl FnMut(&Ready) -> bool> {
        Filter { groups: group.map_or(Groups::All, Groups::Only), wanted: |_: &Ready| true }
    }
}

struct Queued(Position, Ready);

impl Ord for Queued {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Queued {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Queued {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Queued {}

#[derive(Default)]
struct GroupLane {
    tasks: BinaryHeap<Reverse<Queued>>,
    /// Where the lane stands among the others.
    place: Option<Position>,
    /// Whether its group is nested in another.
    is_nested: bool,
}

pub(crate) struct Backlog {
    /// The best priority here, or less than any. It and the length can be read without the lock.
    top: CachePadded<AtomicI64>,
    len: AtomicUsize,
    order: Builtin,
    lanes: Mutex<Lanes>,
}

#[derive(Default)]
struct Lanes {
    /// Those that have tasks, by group.
    groups: FxHashMap<u64, GroupLane>,
    line: BTreeSet<(Position, u64)>,
    /// The part of the line that nested groups have. Each of those was opened by a task that is still running.
    nested_line: BTreeSet<(Position, u64)>,
    /// The last one to be emptied, kept for its capacity.
    spare: Option<GroupLane>,
    arrivals: u64,
}

impl Lanes {
    /// The group's own lane if that has tasks, and otherwise the first that is nested in it, if there is one.
    fn first_within(&self, group: &TaskGroup) -> u64 {
        if self.groups.contains_key(&group.id()) || !group.has_had_children() {
            return group.id();
        }
        let is_nested = |id: &u64| {
            *id > group.id() && self.groups[id].tasks.peek().is_some_and(|first| first.0.1.owner().is_within(group))
        };
        self.nested_line.iter().map(|&(_, id)| id).find(is_nested).unwrap_or(group.id())
    }
}

impl Backlog {
    pub(super) fn new(order: Builtin) -> Self {
        Self { top: AtomicI64::new(i64::MIN).into(), len: AtomicUsize::new(0), order, lanes: Mutex::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    #[inline]
    pub(super) fn top(&self) -> i64 {
        self.top.load(Relaxed)
    }

    /// Whether there is a task of at least this priority.
    #[inline]
    pub(super) fn reaches(&self, priority: i32) -> bool {
        self.top() >= priority.into()
    }

    #[inline]
    pub(crate) fn has_tasks(&self) -> bool {
        self.reaches(i32::MIN)
    }

    pub(super) fn has_tasks_of(&self, group: &TaskGroup) -> bool {
        self.has_tasks() && self.lanes.lock().groups.contains_key(&group.id())
    }

    pub(super) fn has_tasks_besides_those_of(&self, group: &TaskGroup) -> bool {
        self.has_tasks() && self.lanes.lock().line.iter().any(|&(_, other)| other != group.id())
    }

    pub(crate) fn push(&self, task: Ready) {
        let (group, lanes) = (task.owner().id(), &mut *self.lanes.lock());
        lanes.arrivals += 1;
        let (priority, rank) = match self.order {
            Builtin::EarliestFinish | Builtin::WorkStealing | Builtin::Priority => {
                (Reverse(task.priority()), lanes.arrivals)
            }
            Builtin::Central => (Reverse(0), lanes.arrivals),
            Builtin::Shuffle { seed } => (Reverse(0), shuffle_rank(seed, task.sequence())),
        };
        let place =
            (priority, if task.owner().is_depth_first() { ORDINARY - task.owner().depth() } else { ORDINARY | rank });
        let lane = lanes.groups.entry(group).or_insert_with(|| lanes.spare.take().unwrap_or_default());
        lane.is_nested = task.owner().depth() > 0;
        lane.tasks.push(Reverse(Queued(place, task)));
        self.len.store(self.len() + 1, Relaxed);
        if lane.place.is_none_or(|listed| place < listed) {
            self.relist(lanes, group);
        }
    }

    /// Takes the first task that the filter allows, if it has at least this priority. Under work stealing, tasks
    /// without a priority are taken in batches.
    pub(crate) fn take(&self, filter: &mut Filter<'_, impl FnMut(&Ready) -> bool>, priority: i32) -> Batch {
        let (mut batch, lanes) = (Batch::new(), &mut *self.lanes.lock());
        let Some(&(_, first)) = lanes.line.first() else { return batch };
        let relaxed = self.order == Builtin::WorkStealing;
        let group = match filter.groups {
            Groups::All => first,
            Groups::InTurn(group) if !relaxed && group.id() != first => return batch,
            Groups::Only(group) | Groups::InTurn(group) => group.id(),
            Groups::Within(group) => lanes.first_within(group),
        };
        let Some(lane) = lanes.groups.get_mut(&group) else { return batch };
        let most = if relaxed { lane.tasks.len().div_ceil(2).min(BATCH) } else { 1 };
        while let Some(Reverse(Queued((Reverse(next), _), task))) = lane.tasks.peek() {
            let plain = batch.first().is_none_or(|first| first.suits_a_deque() && task.suits_a_deque());
            if *next < priority || !plain || batch.len() == most || !(filter.wanted)(task) {
                break;
            }
            batch.extend(lane.tasks.pop().map(|Reverse(Queued(_, task))| task));
        }
        if !batch.is_empty() {
            self.len.store(self.len() - batch.len(), Relaxed);
            self.relist(lanes, group);
        }
        batch
    }

    /// Takes every task that passes the test.
    pub(crate) fn extract(&self, test: impl Fn(&Ready) -> bool) -> Vec<Ready> {
        let (mut taken, lanes) = (Vec::new(), &mut *self.lanes.lock());
        let has_any = |lane: &GroupLane| lane.tasks.iter().any(|entry| test(&entry.0.1));
        let groups: Vec<_> = lanes.groups.iter().filter(|(_, lane)| has_any(lane)).map(|(&group, _)| group).collect();
        for group in groups {
            let tasks = &mut lanes.groups.get_mut(&group).expect("it was found just now").tasks;
            let mut entries = std::mem::take(tasks).into_vec();
            taken.extend(entries.extract_if(.., |entry| test(&entry.0.1)).map(|Reverse(Queued(_, task))| task));
            *tasks = entries.into();
            self.relist(lanes, group);
        }
        self.len.store(self.len() - taken.len(), Relaxed);
        taken
    }

    /// Whether any task here passes the test.
    pub(crate) fn any(&self, mut test: impl FnMut(&Ready) -> bool) -> bool {
        self.lanes.lock().groups.values().any(|lane| lane.tasks.iter().any(|entry| test(&entry.0.1)))
    }

    /// Moves a lane to the place of its first task, or out of the line if it is empty. Under work stealing it goes
    /// behind all the others of that priority, so that groups are served round-robin.
    fn relist(&self, lanes: &mut Lanes, group: u64) {
        let lane = lanes.groups.get_mut(&group).expect("the caller has just changed it");
        if let Some(place) = lane.place {
            lanes.line.remove(&(place, group));
            if lane.is_nested {
                lanes.nested_line.remove(&(place, group));
            }
        }
        lanes.arrivals += 1;
        lane.place = lane.tasks.peek().map(|&Reverse(Queued((priority, rank), _))| match self.order {
            Builtin::WorkStealing if rank >= ORDINARY => (priority, ORDINARY | lanes.arrivals),
            _ => (priority, rank),
        });
        match lane.place {
            Some(place) => {
                lanes.line.insert((place, group));
                if lane.is_nested {
                    lanes.nested_line.insert((place, group));
                }
            }
            None => lanes.spare = lanes.groups.remove(&group).filter(|lane| lane.tasks.capacity() <= 32 * BATCH),
        }
        let top = lanes.line.first().map_or(i64::MIN, |&((Reverse(priority), _), _)| priority.into());
        if self.top() != top {
            self.top.store(top, Relaxed);
        }
    }
}

/// A task's place in a shuffle. It depends on nothing but the seed and the order of submission.
pub(crate) fn shuffle_rank(seed: u64, sequence: u64) -> u64 {
    fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ sequence).u64(..)
}
