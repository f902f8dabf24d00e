//! The graph of a run, from its buffers.
//!
//! A *step* is a span of a task, or a point that only orders others: a wait of a submitter, or a join. What is submitted after a
//! wait follows it. A task that opens a flow or completes an event is several steps, with the flow's or the event's tasks between them.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;
use tasklane_comm::Rank;
use tasklane_core::WorkerId;

use super::history::Histories;
use crate::{
    base::{Author, Recording, Span, SpanId, TaskKey, TraceNote, log},
    graph::{JournalEntry, TracedMessage, journal},
};

pub(crate) type StepId = u32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StepClass {
    Task,
    Chore,
    Send,
    Receive,
    Wait,
    Join,
}

/// Times are in nanoseconds.
pub(crate) struct Step {
    pub(super) class: StepClass,
    pub(super) kind: u32,
    pub(super) worker: Option<WorkerId>,
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) submitted: u64,
    /// It isn't its task's first.
    pub(super) is_resumed: bool,
    pub(super) failed: bool,
    pub(super) after: Vec<StepId>,
    is_followed: bool,
}

/// One end of a transfer, with its first and last steps.
pub(crate) struct TracedTransfer {
    pub(super) message: TracedMessage,
    /// The same at both ends.
    pub(super) name: String,
    pub(super) steps: [StepId; 2],
}

#[derive(Default)]
pub(crate) struct Run {
    pub(super) rank: Option<Rank>,
    pub(super) offset: i64,
    pub(super) end: u64,
    pub(super) kinds: Vec<String>,
    pub(super) steps: Vec<Step>,
    pub(super) transfers: Vec<TracedTransfer>,
    /// The copies and the resizes.
    pub(super) notes: Vec<(u64, TraceNote)>,
    pub(super) dropped: u64,
    /// By task, and then by time.
    spans: Vec<Span>,
    tasks: FxHashMap<TaskKey, Range<StepId>>,
    /// Each flow's last wait.
    ends: FxHashMap<u64, StepId>,
}

/// A flow whose journal is being read.
struct Reading {
    flow: u64,
    parent: Option<SpanId>,
    tag: Option<(u64, Rank)>,
    histories: Histories,
    gate: StepId,
    /// The steps since its last wait for everything.
    open: Vec<StepId>,
    time: u64,
    after: Vec<StepId>,
    latest: [Option<StepId>; 2],
    /// The first and last steps of the tasks that commute, by datum.
    turns: Vec<(usize, [StepId; 2])>,
}

impl Run {
    /// `scale` is the nanoseconds in a tick.
    pub(super) fn new(
        Recording { rank, offset, kinds, mut chunks, notes, .. }: Recording,
        scale: f64,
        cut: u64,
        end: u64,
    ) -> Self {
        let nanos = |ticks: u64| (ticks as f64 * scale) as u64;
        let mut run = Self {
            rank,
            offset: offset.unwrap_or(0),
            end: nanos(end),
            kinds: vec![String::new(); kinds.len()],
            ..Self::default()
        };
        kinds.into_iter().for_each(|(name, kind)| run.kinds[kind as usize] = name);

        let (mut flows, mut landed, mut releases) = (BTreeMap::new(), FxHashMap::default(), Vec::new());
        for (time, note) in notes {
            match note {
                TraceNote::Opened { flow, parent, previous, tag } => {
                    flows.insert(flow, (nanos(time), parent, previous, tag));
                }
                TraceNote::Released { task, by } => releases.push((task, by, nanos(time))),
                TraceNote::RanOnDevice { worker, task, launched, seconds, failed } => {
                    let start = nanos(launched).max(landed.get(&worker).copied().unwrap_or(0));
                    let end = start.saturating_add((seconds * 1e9) as u64).min(nanos(time)).max(start);
                    landed.insert(worker, end);
                    run.spans.push(Span { point: SpanId { task, span: 0 }, worker, start, end, failed });
                }
                note => run.notes.push((nanos(time), note)),
            }
        }
        chunks.sort_by_key(|&(author, _)| author);
        let mut journals = FxHashMap::default();
        for buffer in chunks.chunk_by(|one, other| one.0 == other.0) {
            let words = buffer.iter().flat_map(|(_, chunk)| chunk.words());
            match buffer[0].0 {
                Author::Flow(flow) => _ = journals.insert(flow, words),
                Author::Worker(worker) => {
                    let convert = |span: Span| Span { start: nanos(span.start), end: nanos(span.end), ..span };
                    run.spans.extend(log::spans(worker, words).map(convert));
                }
            }
        }
        run.spans.sort_unstable_by_key(|span| span.point);
        let logged = run.spans.iter().filter(|span| span.point.span == 0).count();
        run.spans.retain(|span| span.end <= nanos(cut));

        for (flow, (time, parent, previous, tag)) in flows {
            let mut reading = run.open(flow, time, parent, previous, tag);
            journal::entries(journals.remove(&flow).into_iter().flatten())
                .for_each(|entry| run.read(&mut reading, entry, nanos));
            run.ends.insert(flow, reading.gate);
            run.order_turns(reading.turns);
        }
        for (task, by, time) in releases {
            if let (Some(step), by) = (run.step(SpanId { task, span: 0 }), by.and_then(|by| run.step(by))) {
                let step = &mut run.steps[step as usize];
                step.submitted = step.submitted.max(time.min(step.start));
                step.after.extend(by);
            }
        }
        run.dropped = (logged - run.tasks.len()) as u64;
        (run.spans, run.tasks) = Default::default();
        run
    }

    fn push(&mut self, class: StepClass, time: u64, mut after: Vec<StepId>) -> StepId {
        after.sort_unstable();
        after.dedup();
        after.iter().for_each(|&before| self.steps[before as usize].is_followed = true);
        let (kind, worker, is_resumed, failed, is_followed) = Default::default();
        self.steps.push(Step {
            class,
            kind,
            worker,
            start: time,
            end: time,
            submitted: time,
            is_resumed,
            failed,
            after,
            is_followed,
        });
        self.steps.len() as StepId - 1
    }

    fn step(&self, SpanId { task, span }: SpanId) -> Option<StepId> {
        self.tasks.get(&task)?.clone().nth(span as usize)
    }

    /// Has the tasks that commute on a datum follow each other as they ran. Those that took no time have no order to tell.
    fn order_turns(&mut self, mut turns: Vec<(usize, [StepId; 2])>) {
        let time =
            |run: &Self, [first, last]: [StepId; 2]| run.steps[first as usize].start..run.steps[last as usize].end;
        turns.retain(|&(_, steps)| !time(self, steps).is_empty());
        turns.sort_unstable_by_key(|&(datum, steps)| (datum, time(self, steps).start));
        for &[(datum, earlier), (same, later)] in turns.array_windows() {
            if datum == same && time(self, earlier).end <= time(self, later).start {
                let after = &mut self.steps[later[0] as usize].after;
                after.extend(Some(earlier[1]).filter(|step| !after.contains(step)));
            }
        }
    }

    fn open(
        &mut self,
        flow: u64,
        time: u64,
        parent: Option<SpanId>,
        previous: Option<u64>,
        tag: Option<(u64, Rank)>,
    ) -> Reading {
        let before = parent.and_then(|parent| self.step(parent)).or_else(|| self.ends.get(&previous?).copied());
        let (gate, (histories, open, after, latest, turns)) =
            (self.push(StepClass::Wait, time, before.into_iter().collect()), Default::default());
        Reading { flow, parent, tag, histories, gate, open, time, after, latest, turns }
    }

    fn precede(&mut self, histories: &mut Histories, uses: &[(u32, journal::Use)], after: &mut Vec<StepId>) {
        let mut join = |steps: Vec<StepId>| {
            self.push(
                StepClass::Join,
                steps.iter().map(|&step| self.steps[step as usize].end).max().unwrap_or(0),
                steps,
            )
        };
        uses.iter().for_each(|&usage| histories.precede(usage, after, &mut join));
    }

    fn read(&mut self, flow: &mut Reading, entry: JournalEntry, nanos: impl Fn(u64) -> u64) {
        match entry {
            JournalEntry::Time(ticks) => flow.time = nanos(ticks),
            JournalEntry::After(sequence) => {
                flow.after.extend(self.tasks.get(&(flow.flow, sequence)).map(|steps| steps.end - 1));
            }
            JournalEntry::Datum { node, root, split, rectangle } => {
                flow.histories.describe(node, root, split, rectangle)
            }
            JournalEntry::Task { sequence, kind, is_chore, uses } => {
                let step =
                    self.task(flow, sequence, (if is_chore { StepClass::Chore } else { StepClass::Task }, kind), &uses);
                flow.latest = [flow.latest[1], step];
            }
            JournalEntry::Waited { time, span, held } => self.wait(flow, nanos(time), span, held),
            JournalEntry::Message(message @ TracedMessage { peer, is_sent, number, is_large, .. }) => {
                let (Some(first), Some(last), Some((tag, me))) =
                    (flow.latest[usize::from(!is_large)], flow.latest[1], flow.tag)
                else {
                    return;
                };
                let (class, from, to) =
                    if is_sent { (StepClass::Send, me, peer) } else { (StepClass::Receive, peer, me) };
                [first, last].into_iter().for_each(|step| self.steps[step as usize].class = class);
                self.transfers.push(TracedTransfer {
                    message,
                    name: format!("{tag:x}:{}:{}:{number}", from.0, to.0),
                    steps: [first, last],
                });
            }
        }
    }

    /// Returns its last step, if it ran.
    fn task(
        &mut self,
        flow: &mut Reading,
        sequence: u64,
        (class, kind): (StepClass, u32),
        uses: &[(u32, journal::Use)],
    ) -> Option<StepId> {
        let (task, mut after) = ((flow.flow, sequence), std::mem::take(&mut flow.after));
        let from = self.spans.partition_point(|span| span.point.task < task);
        let spans = (0..).zip(&self.spans[from..]).take_while(|&(span, logged)| logged.point == SpanId { task, span });
        let spans = Some(from..from + spans.count()).filter(|spans| !spans.is_empty())?;
        self.precede(&mut flow.histories, uses, &mut after);
        if !after.iter().any(|&step| step > flow.gate && self.steps[step as usize].class != StepClass::Join) {
            after.push(flow.gate);
        }
        let first = self.steps.len() as StepId;
        for index in spans {
            let Span { worker, start, end, failed, .. } = self.spans[index];
            let id = self.push(class, start, after);
            let step = &mut self.steps[id as usize];
            (step.kind, step.worker, step.end, step.failed) = (kind, Some(worker), end, failed);
            (step.submitted, step.is_resumed, after) = (flow.time.min(start), id != first, vec![id]);
        }
        let last = self.steps.len() as StepId - 1;
        self.tasks.insert(task, first..last + 1);
        let commuted = uses.iter().filter(|&&(_, usage)| usage == journal::Use::Commute);
        flow.turns.extend(commuted.filter_map(|&(node, _)| Some((flow.histories.datum(node)?, [first, last]))));
        flow.histories.record(uses, last);
        flow.open.push(last);
        Some(last)
    }

    fn wait(&mut self, flow: &mut Reading, time: u64, span: u32, held: Option<(u32, journal::Use)>) {
        let mut after = Vec::new();
        match held {
            Some(usage) => self.precede(&mut flow.histories, &[usage], &mut after),
            None => after.extend(flow.open.drain(..).filter(|&step| !self.steps[step as usize].is_followed)),
        }
        if after.is_empty() {
            return;
        }
        after.push(flow.gate);
        flow.gate = self.push(StepClass::Wait, time, after);
        if let Some(opener) = flow.parent.filter(|opener| span > opener.span)
            && let Some(resumed) = self.step(SpanId { span, ..opener })
        {
            let start = self.steps[resumed as usize].start;
            self.steps[resumed as usize].after.push(flow.gate);
            let gate = &mut self.steps[flow.gate as usize];
            (gate.start, gate.end, gate.submitted) = (start, start, start);
        }
    }
}
