//! Turning a recording into the run that a file shows.

use std::mem;

use rustc_hash::FxHashMap;
use tasklane_comm::Rank;

use super::{
    replay::{Replay, TracedTransfer},
    steps::TracedStep,
};
use crate::{
    base::{
        Author, Recorder, Recording, Span, SpanId, TraceNote,
        allocation::{self, NoMemory},
        log,
    },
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
    pub(super) notes: Vec<(u64, TraceNote)>,
    /// How many tasks ran but are left out.
    pub(super) dropped: u64,
}

impl Run {
    /// Works out the run from what a recorder had when it was stopped. After a failure the recording is still whole.
    pub(super) fn new(recorder: &Recorder, recording: &mut Recording, stopped_at: u64) -> Result<Self, NoMemory> {
        let (scale, end) = (recorder.clock().scale(), recorder.ticks());
        let nanos = |ticks: u64| (ticks as f64 * scale) as u64;

        // The sort takes a buffer, which is at most as large as what it sorts.
        allocation::check_available(size_of_val(&recording.chunks[..]))?;
        recording.chunks.sort_by_key(|&(author, _)| author);
        let mut spans = spans(recording, nanos)?;
        let logged = spans.iter().filter(|span| span.id.span == 0).count();
        spans.retain(|span| span.end <= nanos(stopped_at));
        let replay = replay(recording, spans, nanos)?;
        let dropped = (logged - replay.task_count()) as u64 + recorder.dropped();
        let (steps, transfers) = replay.finish();
        let mut kinds = allocation::collect((0..recording.kinds.len()).map(|_| String::new()))?;

        // Nothing can fail from here on, so the recording may be taken apart.
        recording.kinds.drain().for_each(|(name, kind)| kinds[kind as usize] = name);
        let mut notes = mem::take(&mut recording.notes);
        notes.iter_mut().for_each(|(time, _)| *time = nanos(*time));
        let (rank, offset) = (recording.rank, recording.offset.unwrap_or(0));
        Ok(Self { rank, offset, end: nanos(end), kinds, steps, transfers, notes, dropped })
    }
}

/// The words that one author has written. The recording's chunks must be sorted by author.
fn words_of(recording: &Recording, author: Author) -> impl Iterator<Item = u64> {
    let chunks = &recording.chunks[recording.chunks.partition_point(|&(other, _)| other < author)..];
    chunks.iter().take_while(move |&&(other, _)| other == author).flat_map(|(_, chunk)| chunk.words())
}

/// The spans of the devices and of the cores. `nanos` converts ticks.
fn spans(recording: &Recording, nanos: impl Fn(u64) -> u64) -> Result<Vec<Span>, NoMemory> {
    let (mut spans, mut device_ends) = (Vec::new(), FxHashMap::default());
    for &(time, ref note) in &recording.notes {
        if let TraceNote::RanOnDevice { worker, task, launched, seconds, failed } = *note {
            let start = nanos(launched).max(device_ends.get(&worker).copied().unwrap_or(0));
            let end = start.saturating_add((seconds * 1e9) as u64).min(nanos(time)).max(start);
            device_ends.insert(worker, end);
            allocation::push(&mut spans, Span { id: SpanId { task, span: 0 }, worker, start, end, failed })?;
        }
    }
    for buffer in recording.chunks.chunk_by(|one, other| one.0 == other.0) {
        if let author @ Author::Worker(worker) = buffer[0].0 {
            for span in log::spans(worker, words_of(recording, author)) {
                allocation::push(&mut spans, Span { start: nanos(span.start), end: nanos(span.end), ..span })?;
            }
        }
    }
    Ok(spans)
}

/// Replays every flow's journal, and then the completions of events. `nanos` converts ticks.
fn replay(recording: &Recording, spans: Vec<Span>, nanos: impl Fn(u64) -> u64) -> Result<Replay, NoMemory> {
    let mut openings = Vec::new();
    for &(time, ref note) in &recording.notes {
        if let TraceNote::Opened(opening) = note {
            allocation::push(&mut openings, (nanos(time), opening))?;
        }
    }
    openings.sort_unstable_by_key(|(_, opening)| opening.flow);

    let mut replay = Replay::new(spans)?;
    for (time, &opening) in openings {
        replay.add_flow(time, opening, journal::entries(words_of(recording, Author::Flow(opening.flow))), &nanos)?;
    }
    for &(time, ref note) in &recording.notes {
        if let TraceNote::EventCompleted { task, by } = *note {
            replay.add_completion(task, by, nanos(time))?;
        }
    }
    Ok(replay)
}
