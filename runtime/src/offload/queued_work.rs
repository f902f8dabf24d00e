//! The predicted work of queued tasks, added up by priority.

use std::iter;

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub(super) tasks: usize,
    pub(super) seconds: f64,
}

impl Work {
    fn plus(self, other: &Self) -> Self {
        Self { tasks: self.tasks + other.tasks, seconds: self.seconds + other.seconds }
    }

    pub(super) fn add(&mut self, seconds: f64) {
        *self = self.plus(&Self { tasks: 1, seconds });
    }

    pub(super) fn remove(&mut self, seconds: f64) {
        self.tasks -= 1;
        self.seconds = if self.tasks == 0 { 0.0 } else { self.seconds - seconds };
    }
}

/// Each operation takes at most a step for each bit of a priority, however many different priorities there are.
#[derive(Default)]
pub(super) struct QueuedWork {
    /// Most tasks have priority 0, and so take one step.
    plain: Work,
    /// The others are in a Fenwick tree over their [`position`]s. Nodes that have no tasks are left out.
    nodes: FxHashMap<u64, Work>,
}

/// The highest priority is at 1, and the lowest at 2³².
fn position(priority: i32) -> u64 {
    u64::from(i32::MAX.abs_diff(priority)) + 1
}

/// The nodes whose sums include this priority.
fn nodes_including(priority: i32) -> impl Iterator<Item = u64> {
    let parent = |&node: &u64| (node < position(i32::MIN)).then(|| node + (1 << node.trailing_zeros()));
    iter::successors(Some(position(priority)), parent)
}

impl QueuedWork {
    pub(super) fn is_empty(&self) -> bool {
        self.plain.tasks == 0 && self.nodes.is_empty()
    }

    pub(super) fn add(&mut self, priority: i32, seconds: f64) {
        if priority == 0 {
            return self.plain.add(seconds);
        }
        nodes_including(priority).for_each(|node| self.nodes.entry(node).or_default().add(seconds));
    }

    pub(super) fn remove(&mut self, priority: i32, seconds: f64) {
        if priority == 0 {
            return self.plain.remove(seconds);
        }
        for node in nodes_including(priority) {
            let work = self.nodes.get_mut(&node).expect("it was added");
            work.remove(seconds);
            if work.tasks == 0 {
                self.nodes.remove(&node);
            }
        }
    }

    /// The work of the tasks that have this priority or a higher one.
    pub(super) fn at_least(&self, priority: i32) -> Work {
        let first = (!self.nodes.is_empty()).then(|| position(priority));
        let nodes = iter::successors(first, |&node| Some(node & (node - 1)).filter(|&before| before > 0));
        let plain = if priority <= 0 { self.plain } else { Work::default() };
        nodes.filter_map(|node| self.nodes.get(&node)).fold(plain, Work::plus)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_adds_up_as_a_list_would() {
        let priorities = Vec::from_iter((-40..40).chain([i32::MIN, i32::MIN + 1, 0, 7, 1 << 20, i32::MAX]));
        let mut queued = QueuedWork::default();
        priorities.iter().for_each(|&priority| queued.add(priority, 2.0));
        for (removed, &priority) in priorities.iter().enumerate() {
            for &least in &priorities {
                let tasks = priorities[removed..].iter().filter(|&&other| other >= least).count();
                let work = queued.at_least(least);
                assert_eq!((work.tasks, work.seconds), (tasks, 2.0 * tasks as f64));
            }
            queued.remove(priority, 2.0);
        }
        assert!(queued.is_empty());
    }
}
