//! Replaying the flows' journals, to make steps of the tasks that ran and the submitters' waits.
//!
//! What is submitted after a wait follows it. A task that opens a flow or completes an event is several steps, with the
//! flow's or the event's tasks between them. All times here are in nanoseconds, except those in a journal's entries.

use std::{mem, ops::Range};

use rustc_hash::FxHashMap;
use tasklane_core::AccessMode;

use super::{
    headroom::{EDGES_PER_ITEM, Headroom},
    nodes::TracedNodes,
    steps::{StepClass, StepGraph, StepId, TracedStep},
};
use crate::{
    base::{
        FlowOpening, Span, SpanId, TaskKey,
        allocation::{self, NoMemory},
    },
    data::NodeId,
    graph::{JournalEntry, JournalUse, TracedMessage},
};

/// One end of a transfer, with its first and last steps.
pub(crate) struct TracedTransfer {
    pub(super) message: TracedMessage,
    /// It is the same at both ends.
    pub(super) name: String,
    pub(super) steps: [StepId; 2],
}

#[derive(Default)]
pub(crate) struct Replay {
    graph: StepGraph,
    transfers: Vec<TracedTransfer>,
    /// Sorted by task, and then by time.
    spans: Vec<Span>,
    /// The steps of each task that ran.
    tasks: FxHashMap<TaskKey, Range<StepId>>,
    /// The last wait of each flow that has been replayed.
    last_waits: FxHashMap<u64, StepId>,
    headroom: Headroom,
}

/// A flow whose journal is being replayed.
struct ReplayedFlow {
    opening: FlowOpening,
    nodes: TracedNodes,
    /// Its opening counts as its first wait.
    last_wait: StepId,
    /// The last steps of its tasks since it last waited for everything.
    unawaited: Vec<StepId>,
    /// When the next task was submitted.
    time: u64,
    /// What the next task was explicitly told to follow.
    after: Vec<StepId>,
    /// The last steps of its latest two tasks, if they ran.
    latest: [Option<StepId>; 2],
    /// Each `commute` access, as its node and its task's first and last steps.
    commutes: Vec<(NodeId, [StepId; 2])>,
}

impl Replay {
    pub(super) fn new(mut spans: Vec<Span>) -> Result<Self, NoMemory> {
        spans.sort_unstable_by_key(|span| span.id);
        let mut replay = Self { spans, ..Self::default() };
        let tasks = replay.spans.iter().filter(|span| span.id.span == 0).count();
        replay.tasks.try_reserve(tasks).map_err(|_| NoMemory::of::<(TaskKey, Range<StepId>)>(tasks))?;
        Ok(replay)
    }

    /// Replays a flow that was opened at `time`. Flows must come in the order of their numbers. `nanos` converts ticks.
    pub(super) fn add_flow(
        &mut self,
        time: u64,
        opening: FlowOpening,
        entries: impl Iterator<Item = JournalEntry>,
        nanos: impl Fn(u64) -> u64,
    ) -> Result<(), NoMemory> {
        self.headroom.count(1, &self.graph)?;
        self.graph.reserve(0)?;
        self.last_waits.try_reserve(1).map_err(|_| NoMemory::of::<(u64, StepId)>(2 * self.last_waits.len()))?;
        let parent = opening.parent.and_then(|parent| self.step(parent));
        let before = parent.or_else(|| self.last_waits.get(&opening.previous?).copied());
        let mut flow = ReplayedFlow {
            opening,
            nodes: TracedNodes::default(),
            last_wait: self.graph.push(TracedStep::instant(StepClass::Wait, time, Vec::from_iter(before))),
            unawaited: Vec::new(),
            time,
            after: Vec::new(),
            latest: [None; 2],
            commutes: Vec::new(),
        };
        for entry in entries {
            self.reserve_for(&entry, &mut flow)?;
            match entry {
                JournalEntry::Time(ticks) => flow.time = nanos(ticks),
                JournalEntry::After(sequence) => {
                    flow.after.extend(self.tasks.get(&(opening.flow, sequence)).map(|steps| steps.end - 1));
                }
                JournalEntry::Node { number, place } => flow.nodes.describe(number, place, &mut self.graph)?,
                JournalEntry::Task { sequence, kind, is_chore, uses } => {
                    let class = if is_chore { StepClass::Chore } else { StepClass::Task };
                    flow.latest = [flow.latest[1], self.add_task(&mut flow, sequence, class, kind, &uses)?];
                }
                JournalEntry::Waited { time, span, guard } => self.add_wait(&mut flow, nanos(time), span, guard),
                JournalEntry::Message(message) => self.add_transfer(&flow, message),
            }
        }
        self.last_waits.insert(opening.flow, flow.last_wait);
        self.order_commutes(flow.commutes)
    }

    /// Makes room in the tables for what an entry adds to them.
    fn reserve_for(&mut self, entry: &JournalEntry, flow: &mut ReplayedFlow) -> Result<(), NoMemory> {
        let uses = if let JournalEntry::Task { uses, .. } = entry { uses.len() } else { 0 };
        self.headroom.count(1 + self.graph.take_edge_count() / EDGES_PER_ITEM, &self.graph)?;
        self.graph.reserve(uses)?;
        match entry {
            JournalEntry::Time(_) | JournalEntry::Node { .. } => Ok(()),
            JournalEntry::After(_) => allocation::reserve(&mut flow.after, 1),
            JournalEntry::Task { .. } | JournalEntry::Waited { .. } => {
                allocation::reserve(&mut flow.commutes, uses)?;
                allocation::reserve(&mut flow.unawaited, 1)
            }
            JournalEntry::Message(_) => allocation::reserve(&mut self.transfers, 1),
        }
    }

    /// Notes that one of a task's events was completed at `time`, perhaps `by` another task.
    pub(super) fn add_completion(&mut self, task: TaskKey, by: Option<SpanId>, time: u64) -> Result<(), NoMemory> {
        if let Some(step) = self.step(SpanId { task, span: 0 }) {
            let by = by.and_then(|by| self.step(by));
            let step = &mut self.graph[step];
            step.submitted = step.submitted.max(time.min(step.start));
            step.after.extend(by);
        }
        self.headroom.count(1, &self.graph)
    }

    /// How many tasks have steps.
    pub(super) fn task_count(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn finish(self) -> (Vec<TracedStep>, Vec<TracedTransfer>) {
        (self.graph.into_steps(), self.transfers)
    }

    fn step(&self, SpanId { task, span }: SpanId) -> Option<StepId> {
        self.tasks.get(&task)?.clone().nth(span as usize)
    }

    /// Adds a step for each of a task's spans. Returns the last, or `None` if the task isn't known to have run.
    fn add_task(
        &mut self,
        flow: &mut ReplayedFlow,
        sequence: u64,
        class: StepClass,
        kind: u32,
        uses: &[JournalUse],
    ) -> Result<Option<StepId>, NoMemory> {
        let (task, mut after) = ((flow.opening.flow, sequence), mem::take(&mut flow.after));
        let spans = &self.spans[self.spans.partition_point(|span| span.id.task < task)..];
        let count = (0..).zip(spans).take_while(|&(span, logged)| logged.id == SpanId { task, span }).count();
        if count == 0 {
            return Ok(None);
        }
        let uses = Vec::from_iter(uses.iter().filter_map(|&access| flow.nodes.find(access)));
        after.extend(flow.nodes.enter_task(&uses, count as u32, &mut self.graph));
        // Any task since the last wait follows that wait, but a join needn't.
        if !after.iter().any(|&step| step > flow.last_wait && self.graph[step].class != StepClass::Join) {
            after.push(flow.last_wait);
        }
        let first = self.graph.next_id();
        for &Span { id, worker, start, end, failed } in &spans[..count] {
            let (worker, submitted, is_resumed) = (Some(worker), flow.time.min(start), id.span > 0);
            self.headroom.count(usize::from(is_resumed), &self.graph)?;
            self.graph.reserve(0)?;
            after = vec![self.graph.push(TracedStep {
                class,
                kind,
                worker,
                start,
                end,
                submitted,
                is_resumed,
                failed,
                after,
            })];
        }
        let last = self.graph.next_id() - 1;
        self.tasks.insert(task, first..last + 1);
        let commutes = uses.iter().filter(|&&(_, mode)| mode == AccessMode::Commute);
        flow.commutes.extend(commutes.map(|&(node, _)| (node, [first, last])));
        flow.unawaited.push(last);
        Ok(Some(last))
    }

    /// Adds a wait for a `guard`, or else for everything. If the flow's parent task waited, it went on in this `span`.
    fn add_wait(&mut self, flow: &mut ReplayedFlow, time: u64, span: u32, guard: Option<JournalUse>) {
        let mut after = match guard.map(|access| flow.nodes.find(access)) {
            Some(Some(access)) => flow.nodes.wait_for(access, &mut self.graph),
            Some(None) => return,
            None => {
                // The list has room for the wait's one other edge.
                flow.unawaited.retain(|&step| !self.graph.is_followed(step));
                mem::take(&mut flow.unawaited)
            }
        };
        if after.is_empty() {
            return;
        }
        after.push(flow.last_wait);
        let parent = flow.opening.parent.filter(|parent| span > parent.span);
        let resumed = parent.and_then(|parent| self.step(SpanId { span, ..parent }));
        let time = resumed.map_or(time, |resumed| self.graph[resumed].start);
        flow.last_wait = self.graph.push(TracedStep::instant(StepClass::Wait, time, after));
        if let Some(resumed) = resumed {
            self.graph[resumed].after.push(flow.last_wait);
        }
    }

    /// Marks the flow's latest task, or its latest two, as one end of a transfer.
    fn add_transfer(&mut self, flow: &ReplayedFlow, message: TracedMessage) {
        let TracedMessage { peer, is_sent, number, is_large, .. } = message;
        let (Some(first), Some(last), Some((tag, me))) =
            (flow.latest[usize::from(!is_large)], flow.latest[1], flow.opening.tag)
        else {
            return;
        };
        let (class, from, to) = if is_sent { (StepClass::Send, me, peer) } else { (StepClass::Receive, peer, me) };
        self.graph[first].class = class;
        self.graph[last].class = class;
        let name = format!("{tag:x}:{}:{}:{number}", from.0, to.0);
        self.transfers.push(TracedTransfer { message, name, steps: [first, last] });
    }

    /// Makes the tasks that commute on a node follow each other as they ran. The order of those that took no time is
    /// unknown.
    fn order_commutes(&mut self, mut commutes: Vec<(NodeId, [StepId; 2])>) -> Result<(), NoMemory> {
        let time = |graph: &StepGraph, [first, last]: [StepId; 2]| graph[first].start..graph[last].end;
        commutes.retain(|&(_, steps)| !time(&self.graph, steps).is_empty());
        commutes.sort_unstable_by_key(|&(node, steps)| (node, time(&self.graph, steps).start));
        for &[(node, earlier), (next_node, later)] in commutes.array_windows() {
            self.headroom.count(1, &self.graph)?;
            if node == next_node && time(&self.graph, earlier).end <= time(&self.graph, later).start {
                self.graph[later[0]].after.push(earlier[1]);
            }
        }
        // Two tasks that commute on several nodes need only one edge.
        commutes.sort_unstable_by_key(|&(_, steps)| steps);
        commutes.dedup_by_key(|&mut (_, steps)| steps);
        for (_, [first, _]) in commutes {
            self.graph[first].after.sort_unstable();
            self.graph[first].after.dedup();
        }
        Ok(())
    }
}
