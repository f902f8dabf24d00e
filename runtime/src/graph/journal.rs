//! A flow's journal: what its submitter records in a traced run, and reading that back.
//!
//! It lists the tasks with their accesses, in the order of submission, but no edges. The trace works those out at the
//! end.

use std::{
    borrow::Cow,
    cell::Cell,
    iter, ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustc_hash::FxHashMap;
use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::FlowData;
use crate::{
    base::{Author, FlowOpening, Label, Recorder, TaskKey, TraceBuffer, TraceNote, allocation},
    data::{NodeId, Rectangle},
    schedule::running,
};

/// The kinds of record. The tag is in the low bits of a record's first word.
mod tag {
    pub(crate) const TASK: u64 = 0;
    pub(crate) const CHORE: u64 = 1;
    pub(crate) const AFTER: u64 = 2;
    pub(crate) const NODE: u64 = 3;
    pub(crate) const TIME: u64 = 4;
    pub(crate) const WAITED: u64 = 5;
    pub(crate) const GUARD: u64 = 6;
    pub(crate) const MESSAGE: u64 = 7;
    pub(crate) const BITS: u32 = 3;
}

/// A submitter that takes fewer ticks than this for each task reads the clock only once in `TASKS_PER_READING` tasks.
const FAST_TASK_TICKS: u64 = 4096;
const TASKS_PER_READING: u32 = 16;

thread_local! {
    /// The flow that this thread ended last, outside any task. Its next one comes after that.
    static PREVIOUS: Cell<Option<u64>> = const { Cell::new(None) };
}

/// An access as it is read back: the flow's number for the node, and the mode. A `write` comes back as an `update`.
pub(crate) type JournalUse = (u32, AccessMode);

/// Packs an access into the low half of a word.
fn encode(node: NodeId, mode: AccessMode) -> u64 {
    let mode = match mode {
        AccessMode::Write | AccessMode::Update => 1,
        AccessMode::Commute => 2,
        AccessMode::Reduce => 3,
        _ => 0,
    };
    // The recorder is full long before there are 2³⁰ data.
    u64::from(node.number() << 2 | mode)
}

fn decode(word: u64) -> JournalUse {
    const MODES: [AccessMode; 4] = [AccessMode::Read, AccessMode::Update, AccessMode::Commute, AccessMode::Reduce];
    (word as u32 >> 2, MODES[word as usize & 3])
}

/// Where a node lies.
pub(crate) struct NodePlace {
    /// The flow's number for its root, which has been described before unless it is this very node.
    pub(crate) root: u32,
    pub(crate) rectangle: Rectangle,
}

/// One end of a transfer between ranks.
#[derive(Clone, Copy)]
pub(crate) struct TracedMessage {
    pub(crate) peer: Rank,
    pub(crate) is_sent: bool,
    pub(crate) number: u64,
    pub(crate) bytes: u64,
    /// Whether the transfer is the journal's latest two tasks, and not only the latest.
    pub(crate) is_large: bool,
}

/// A record of a flow's journal.
pub(crate) enum JournalEntry {
    Task {
        sequence: u64,
        kind: u32,
        is_chore: bool,
        uses: Vec<JournalUse>,
    },
    /// The next task explicitly follows the one with this sequence number.
    After(u64),
    /// Which node a number means from here on.
    Node {
        number: u32,
        place: NodePlace,
    },
    /// The next task was submitted at this time, and later ones no sooner.
    Time(u64),
    /// The submitter has waited, for a `guard` or else for everything. If it is the task that opened the flow, it went
    /// on in this `span`.
    Waited {
        time: u64,
        span: u32,
        guard: Option<JournalUse>,
    },
    Message(TracedMessage),
}

/// The addresses of a source line and of a static name, and that name's length.
type LabelKey = (usize, usize, usize);

/// The journal's last reading of the clock.
#[derive(Default)]
struct ClockReading {
    ticks: u64,
    /// How many tasks share it, and how many of those are still to come.
    tasks: u32,
    tasks_left: u32,
}

pub(crate) struct Journal {
    buffer: TraceBuffer,
    flow: u64,
    /// The task that opened the flow.
    parent: Option<TaskKey>,
    /// Whether it has had no task since its last wait for everything.
    has_waited_for_all: bool,
    /// These two remember what the recorder has answered, since asking it takes a lock.
    kinds: FxHashMap<LabelKey, u32>,
    last_kind: (LabelKey, u32),
    /// By node: one more than the generation that it has been described at.
    described: Vec<u32>,
    reading: ClockReading,
}

impl Journal {
    pub(crate) fn new(recorder: &Arc<Recorder>, flow: u64, tag: Option<(u64, Rank)>) -> Box<Self> {
        let parent = running::mark(|_| true);
        let previous = PREVIOUS.get().filter(|_| parent.is_none());
        recorder.note(TraceNote::Opened(FlowOpening { flow, parent, previous, tag }));
        Box::new(Self {
            buffer: TraceBuffer::new(recorder, Author::Flow(flow)),
            flow,
            parent: parent.map(|parent| parent.task),
            has_waited_for_all: true,
            kinds: FxHashMap::default(),
            last_kind: ((0, 0, 0), 0),
            described: Vec::new(),
            reading: ClockReading::default(),
        })
    }

    #[inline(never)]
    pub(super) fn task(&mut self, label: &Label, sequence: u64, is_chore: bool, uses: &[(NodeId, AccessMode)]) {
        let Some(kind) = self.kind(label) else { return self.buffer.stop() };
        if self.reading.tasks_left == 0 {
            self.read_clock();
        }
        self.reading.tasks_left -= 1;
        self.has_waited_for_all = false;
        let first = (u64::from(kind) << 32)
            | ((uses.len() as u64) << tag::BITS)
            | if is_chore { tag::CHORE } else { tag::TASK };
        self.buffer.record(2 + uses.len().div_ceil(2), |room| {
            room[0].store(first, Relaxed);
            room[1].store(sequence, Relaxed);
            let mut uses = uses.iter().map(|&(node, mode)| encode(node, mode));
            room[2..]
                .iter()
                .for_each(|place| place.store(uses.next().unwrap_or(0) | uses.next().unwrap_or(0) << 32, Relaxed));
        });
    }

    #[inline]
    fn kind(&mut self, label: &Label) -> Option<u32> {
        let location = ptr::from_ref(label.location).addr();
        let key = match label.name {
            None => (location, 0, 0),
            Some(Cow::Borrowed(name)) => (location, name.as_ptr().addr(), name.len()),
            Some(Cow::Owned(_)) => return self.buffer.recorder().kind(label),
        };
        if self.last_kind.0 != key {
            self.last_kind = (key, self.look_up(key, label)?);
        }
        Some(self.last_kind.1)
    }

    #[inline(never)]
    fn look_up(&mut self, key: LabelKey, label: &Label) -> Option<u32> {
        if let Some(&kind) = self.kinds.get(&key) {
            return Some(kind);
        }
        let kind = self.buffer.recorder().kind(label)?;
        self.kinds.insert(key, kind);
        Some(kind)
    }

    #[inline(never)]
    fn read_clock(&mut self) {
        let now = self.buffer.recorder().ticks();
        let is_fast = now.saturating_sub(self.reading.ticks) < FAST_TASK_TICKS * u64::from(self.reading.tasks);
        let tasks = if is_fast { TASKS_PER_READING } else { 1 };
        self.reading = ClockReading { ticks: now, tasks, tasks_left: tasks };
        self.buffer.write([now << tag::BITS | tag::TIME]);
    }

    /// Describes those of the nodes that are new. This must come before a record that names them.
    #[inline]
    pub(super) fn introduce(&mut self, data: &FlowData, uses: &[(NodeId, AccessMode)]) {
        for &(node, _) in uses {
            if self.described.get(node.number() as usize) != Some(&(data.key(node).generation + 1)) {
                self.describe(data, node);
            }
        }
    }

    #[cold]
    fn describe(&mut self, data: &FlowData, node: NodeId) {
        if data.is_vacant(node) {
            // The task that releases a datum names it just after it has gone, and has introduced it before.
            return;
        }
        let (index, root) = (node.number() as usize, data.root(node));
        if root != node {
            self.introduce(data, &[(root, AccessMode::Read)]);
        }
        let more = (index + 1).saturating_sub(self.described.len());
        if let Err(refusal) = allocation::reserve(&mut self.described, more) {
            return self.buffer.stop_for(refusal);
        }
        self.described.resize(self.described.len() + more, 0);
        self.described[index] = data.key(node).generation + 1;
        let Rectangle { rows, columns } = data.record(node).rectangle();
        let first = u64::from(root.number()) << 32 | (index as u64) << tag::BITS | tag::NODE;
        let [top, bottom, left, right] = [rows.start, rows.end, columns.start, columns.end].map(|bound| bound as u64);
        self.buffer.write([first, top, bottom, left, right]);
    }

    pub(super) fn after(&mut self, sequence: u64) {
        self.buffer.write([tag::AFTER, sequence]);
    }

    pub(crate) fn message(&mut self, TracedMessage { peer, is_sent, number, bytes, is_large }: TracedMessage) {
        let first = (peer.0 as u64) << 2 | u64::from(is_sent) << 1 | u64::from(is_large);
        self.buffer.write([first << tag::BITS | tag::MESSAGE, number, bytes]);
    }

    /// Records that the submitter has waited for a `guard`, or else for everything.
    pub(crate) fn waited(&mut self, guard: Option<(NodeId, AccessMode)>) {
        if self.has_waited_for_all {
            return;
        }
        let first = guard.map_or(tag::WAITED, |(node, mode)| encode(node, mode) << tag::BITS | tag::GUARD);
        // A task that has waited goes on in a new span. It is in one already if the wait gave up its worker.
        running::mark(|log| !log.is_fresh());
        let span = running::mark(|_| false).filter(|now| Some(now.task) == self.parent).map_or(0, |now| now.span);
        self.buffer.write([first, self.buffer.recorder().ticks(), span.into()]);
        self.reading = ClockReading::default();
        self.has_waited_for_all = guard.is_none();
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.parent.is_none() {
            _ = PREVIOUS.try_with(|previous| previous.set(Some(self.flow)));
        }
    }
}

/// Reads a journal back.
pub(crate) fn entries(mut words: impl Iterator<Item = u64>) -> impl Iterator<Item = JournalEntry> {
    iter::from_fn(move || {
        let first = words.next()?;
        let (rest, high, low) = (first >> tag::BITS, (first >> 32) as u32, first as u32 >> tag::BITS);
        let mut next = || words.next().expect("a buffer has only whole records");
        Some(match first & ((1 << tag::BITS) - 1) {
            tag::AFTER => JournalEntry::After(next()),
            tag::TIME => JournalEntry::Time(rest),
            class @ (tag::WAITED | tag::GUARD) => JournalEntry::Waited {
                time: next(),
                span: next() as u32,
                guard: (class == tag::GUARD).then(|| decode(rest)),
            },
            tag::NODE => {
                let [rows, columns] = [(); 2].map(|()| next() as usize..next() as usize);
                JournalEntry::Node {
                    number: low,
                    place: NodePlace { root: high, rectangle: Rectangle { rows, columns } },
                }
            }
            tag::MESSAGE => {
                let (peer, is_sent, is_large) = (Rank(rest as usize >> 2), rest & 2 != 0, rest & 1 != 0);
                JournalEntry::Message(TracedMessage { peer, is_sent, is_large, number: next(), bytes: next() })
            }
            class => {
                let sequence = next();
                let halves = (0..low.div_ceil(2)).map(|_| next()).flat_map(|pair| [pair, pair >> 32]);
                JournalEntry::Task {
                    sequence,
                    kind: high,
                    is_chore: class == tag::CHORE,
                    uses: halves.take(low as usize).map(decode).collect(),
                }
            }
        })
    })
}
