//! Saying what a flow's unfinished tasks are doing. Only its submitter can, since it alone may walk the graph.

use std::fmt::Write;

use rustc_hash::FxHashMap;

use super::Submitter;
use crate::{
    base::Tasks,
    data::NodeId,
    graph::Graph,
    task::{Placement, Search, Unfinished, flag},
};

/// How many tasks of each sort are listed.
const LISTED: usize = 8;

impl Graph {
    /// The datum for which `task` has to wait for `other`, and whether that one changes it.
    fn bone(&self, task: &Unfinished<'_>, other: &Unfinished<'_>) -> Option<(NodeId, bool)> {
        let live = |task: &Unfinished<'_>| {
            let is_live =
                |&(node, _): &(NodeId, bool)| self.vacated.get(node.number() as usize) < Some(&task.identity.sequence);
            Vec::from_iter(task.uses.iter().filter(is_live))
        };
        let theirs = live(other);
        let clashes = live(task).into_iter().flat_map(|ours| theirs.iter().map(move |&theirs| (ours, theirs)));
        let clash = |&((ours, writes), (theirs, is_written)): &((NodeId, bool), (NodeId, bool))| {
            (writes || is_written) && self.data.record(ours).overlaps(&self.data.record(theirs))
        };
        clashes
            .filter(clash)
            .map(|((node, _), (_, is_written))| (node, is_written))
            .max_by_key(|&(_, is_written)| is_written)
    }
}

impl Submitter {
    /// The end of a sentence with the count of the tasks that the search's goal needs, or of all, and then lines for the first few.
    pub(crate) fn stall(&self, search: Option<Search>) -> String {
        let (flow, scheduler) = (&*self.shared, &*self.shared.scheduler);
        let sources = flow.link.as_ref().map(|link| link.sources(flow)).unwrap_or_default();
        let (needed, obstacles) = (self.graph.borrow_mut().tasks.needed(search), scheduler.obstacles());
        let graph = &*self.graph.borrow();
        let (mut tasks, blockers): (Vec<_>, FxHashMap<_, _>) = (graph.tasks.describe(&needed), graph.tasks.blockers());
        tasks.sort_by_key(|task| task.identity.sequence);

        let awaited = |task: &Unfinished<'_>| {
            let other = blockers.get(&task.slot).and_then(|&slot| graph.tasks.describe(&[slot]).pop());
            let (sequence, other) = (task.identity.sequence, other.as_ref());
            let writer = |other: &Unfinished<'_>| match sources.get(&other.identity.sequence) {
                Some(rank) => format!("{rank} has yet to send"),
                None => format!("{} has yet to write", other.identity.label),
            };
            match (obstacles(task.whereabouts), other.map(|other| (other, graph.bone(task, other)))) {
                _ if task.flags & flag::WANTS_MEMORY != 0 => {
                    format!("is waiting for device memory: {}", scheduler.fleet.fullness())
                }
                _ if task.flags & flag::LAUNCHED != 0 => "is running on a device".into(),
                _ if let Some(worker) = task.worker => format!("is running on {worker}"),
                _ if flow.gates.detain(sequence) => "is waiting for an event".into(),
                (_, Some((other, Some((node, true))))) => {
                    format!("is waiting for {}, which {}", graph.data.describe(node), writer(other))
                }
                (_, Some((other, Some((node, false))))) => {
                    format!(
                        "is waiting to change {}, which {} has yet to read",
                        graph.data.describe(node),
                        other.identity.label
                    )
                }
                (_, Some((other, None))) => format!("is waiting for {}", other.identity.label),
                _ if let Some(rank) = sources.get(&sequence) => format!("is waiting for {rank}"),
                (Some((obstacle, context)), _) => format!("is in context {:?}, and {obstacle}", context.name),
                _ if !task.is_runnable && task.flags & flag::CHORE != 0 && flow.link.is_some() => {
                    "is waiting for another rank".into()
                }
                _ if !task.is_runnable => "is about to become ready".into(),
                _ if task.flags & flag::WANTS_TURN != 0 => {
                    "is waiting for a worker, or for its turn on data that it commutes on".into()
                }
                _ if task.whereabouts.placement == Placement::Device => {
                    "is waiting for its device, or for its data to arrive there".into()
                }
                _ => "is waiting for a worker".into(),
            }
        };

        let mut text = format!("with {} unfinished", Tasks(tasks.len() as u64));
        if let Some(first) = tasks.first() {
            _ = write!(text, "; the earliest, {}, {}", first.identity.label, awaited(first));
        }
        flow.link
            .as_ref()
            .and_then(|link| link.awaited(flow))
            .inspect(|awaited| _ = write!(text, "; this rank {awaited}"));
        text += if scheduler.is_paused() { "; the runtime is paused" } else { "" };
        let sort = |task: &&Unfinished<'_>| match task.worker {
            _ if task.flags & flag::LAUNCHED != 0 => 0,
            worker => 2 - usize::from(task.is_runnable) - usize::from(worker.is_some()),
        };
        for (index, adjective) in ["running", "ready", "blocked"].into_iter().enumerate() {
            let mut some = tasks.iter().skip(1).filter(|task| sort(task) == index);
            some.by_ref()
                .take(LISTED)
                .for_each(|task| _ = write!(text, "\n  {} {}", task.identity.label, awaited(task)));
            Some(some.count())
                .filter(|&more| more > 0)
                .inspect(|more| _ = write!(text, "\n  and {more} more that are {adjective}"));
        }
        text
    }
}
