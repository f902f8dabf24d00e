//! Turning a recording into the run that a file shows.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tasklane_comm::Rank;

use super::{
    replay::{Replay, TracedTransfer},
    steps::TracedStep,
};
use crate::{
    base::{Author, Recorder, Recording, Span, SpanId, TraceNote, log},
    graph::journal,
};

/// Times are in nanoseconds.
pub(crate) struct Run {
    pub(super) rank: Option<Rank>,
    /// How far the clock of the first rank is ahead of this one's.
    pub(super) offset: i64,
    pub(super) end: u64,
    /// The name of each kind of task.
    pub(super) kinds: Vec<String>,
    pub(super) steps: Vec<TracedStep>,
    pub(super) transfers: Vec<TracedTransfer>,
    /// The copies and the resizes.
    pub(super) notes: Vec<(u64, TraceNote)>,
    /// How many tasks ran but are left out.
    pub(super) dropped: u64,
}

impl Run {
    /// Stops the recorder, and takes what it has.
    pub(super) fn new(recorder: &Recorder) -> Self {
        let (Recording { rank, offset, kinds, mut chunks, notes, .. }, stopped_at) = recorder.stop();
        let (scale, end) = (recorder.clock().scale(), recorder.ticks());
        let nanos = |ticks: u64| (ticks as f64 * scale) as u64;

        let (mut flows, mut device_ends) = (BTreeMap::new(), FxHashMap::default());
        let (mut spans, mut completions, mut other_notes) = (Vec::new(), Vec::new(), Vec::new());
        for (time, note) in notes {
            match note {
                TraceNote::Opened(opening) => _ = flows.insert(opening.flow, (nanos(time), opening)),
                TraceNote::EventCompleted { task, by } => completions.push((task, by, nanos(time))),
                TraceNote::RanOnDevice { worker, task, launched, seconds, failed } => {
                    let start = nanos(launched).max(device_ends.get(&worker).copied().unwrap_or(0));
                    let end = start.saturating_add((seconds * 1e9) as u64).min(nanos(time)).max(start);
                    device_ends.insert(worker, end);
                    spans.push(Span { id: SpanId { task, span: 0 }, worker, start, end, failed });
                }
                note => other_notes.push((nanos(time), note)),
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
                    spans.extend(log::spans(worker, words).map(convert));
                }
            }
        }
        let logged = spans.iter().filter(|span| span.id.span == 0).count();
        spans.retain(|span| span.end <= nanos(stopped_at));

        let mut replay = Replay::new(spans);
        for (flow, (time, opening)) in flows {
            replay.add_flow(time, opening, journal::entries(journals.remove(&flow).into_iter().flatten()), nanos);
        }
        completions.into_iter().for_each(|(task, by, time)| replay.add_completion(task, by, time));
        let dropped = (logged - replay.task_count()) as u64 + recorder.dropped();
        let (steps, transfers) = replay.finish();

        let mut names = vec![String::new(); kinds.len()];
        kinds.into_iter().for_each(|(name, kind)| names[kind as usize] = name);
        Self {
            rank,
            offset: offset.unwrap_or(0),
            end: nanos(end),
            kinds: names,
            steps,
            transfers,
            notes: other_notes,
            dropped,
        }
    }
}
