//! A worker's log: when it ran which task, and reading that back.

use std::{iter, sync::Arc};

use tasklane_core::WorkerId;

use super::{Author, Recorder, buffer::TraceBuffer};

/// These three flags are in a record's first word. With this one, the rest of the word is the flow of the spans that
/// follow.
const FLOW: u64 = 1 << 63;
const FAILED: u64 = 1 << 62;
/// The span isn't its task's first, and a fourth word gives its number.
const LATER: u64 = 1 << 61;
/// A span that has lasted fewer ticks than this isn't worth ending to begin another.
const FRESH_TICKS: u64 = 4096;

/// A flow, and a sequence number in it.
pub(crate) type TaskKey = (u64, u64);

/// One of a task's spans.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SpanId {
    pub(crate) task: TaskKey,
    pub(crate) span: u32,
}

/// A time for which a task had a worker. A task begins a new span wherever it waits, or lets other tasks start.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) id: SpanId,
    pub(crate) worker: WorkerId,
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) failed: bool,
}

/// A seat's record of its spans, on cache lines of its own.
#[repr(align(128))]
pub(crate) struct WorkerLog {
    buffer: TraceBuffer,
    worker: WorkerId,
    flow: Option<u64>,
    /// These three describe the open span.
    sequence: u64,
    span: u32,
    start: u64,
}

impl WorkerLog {
    pub(crate) fn new(recorder: &Arc<Recorder>, worker: WorkerId) -> Box<Self> {
        let buffer = TraceBuffer::new(recorder, Author::Worker(worker));
        Box::new(Self { buffer, worker, flow: None, sequence: 0, span: 0, start: 0 })
    }

    #[inline(never)]
    pub(crate) fn begin(&mut self, (flow, sequence): TaskKey, span: u32) {
        if self.flow.replace(flow) != Some(flow) {
            self.buffer.write([FLOW | flow]);
        }
        (self.sequence, self.span, self.start) = (sequence, span, self.buffer.recorder().ticks());
    }

    /// Whether the open span has only just begun.
    pub(crate) fn is_fresh(&self) -> bool {
        self.buffer.recorder().ticks().saturating_sub(self.start) < FRESH_TICKS
    }

    /// Ends a span that isn't its task's last.
    pub(crate) fn suspend(&mut self) {
        self.end(false);
    }

    #[inline(never)]
    pub(crate) fn end(&mut self, failed: bool) {
        let (first, end) = (self.sequence | if failed { FAILED } else { 0 }, self.buffer.recorder().ticks());
        if self.span > 0 {
            self.buffer.write([first | LATER, self.start, end, self.span.into()]);
        } else if !self.buffer.write([first, self.start, end]) {
            self.buffer.recorder().count_dropped(self.worker);
        }
    }
}

/// Reads a worker's log back. The times are in ticks.
pub(crate) fn spans(worker: WorkerId, mut words: impl Iterator<Item = u64>) -> impl Iterator<Item = Span> {
    let mut flow = 0;
    iter::from_fn(move || {
        let mut first = words.next()?;
        while first & FLOW != 0 {
            (flow, first) = (first ^ FLOW, words.next()?);
        }
        let (start, end) = (words.next()?, words.next()?);
        let span = if first & LATER == 0 { 0 } else { words.next()? as u32 };
        let id = SpanId { task: (flow, first & (LATER - 1)), span };
        Some(Span { id, worker, start, end: end.max(start), failed: first & FAILED != 0 })
    })
}
