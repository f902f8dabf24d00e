//! Memory for buffers. Its pages are faulted in before the run. Faults during the run would cost as much as all the
//! rest of recording, and show as gaps in the trace.

use std::{ops::Deref, sync::atomic::AtomicU64};

use crate::base::allocation::{self, NoMemory};

#[cfg(target_os = "linux")]
use {
    std::{
        ops::Range,
        sync::{Arc, Mutex, Weak},
    },
    tasklane_shm::{Atomics, HugePage, Kind, Pages, Segment},
};

/// The words in a pair of cache lines, which two threads had better not share.
#[cfg(target_os = "linux")]
const LINE_PAIR_WORDS: usize = 16;

/// Zeroed words.
pub(crate) enum Words {
    Heap(Box<[AtomicU64]>),
    #[cfg(target_os = "linux")]
    InBlock(Arc<Atomics>, Range<usize>),
}

/// The latest block, and how many of its words have been given out. Without a block, words come from the heap.
#[derive(Default)]
pub(crate) struct Arena(#[cfg(target_os = "linux")] Option<(Arc<Atomics>, usize)>);

#[cfg(target_os = "linux")]
impl Arena {
    /// Only one recorder at a time gets a block, since a process may have a thousand ranks.
    pub(super) fn new(bytes: usize) -> Self {
        static TAKEN: Mutex<Weak<Atomics>> = Mutex::new(Weak::new());
        let Some(mut taken) = TAKEN.try_lock().ok().filter(|taken| taken.strong_count() == 0) else {
            return Self(None);
        };
        let arena = Self::block(bytes);
        if let Some((block, _)) = &arena.0 {
            *taken = Arc::downgrade(block);
        }
        arena
    }

    fn block(bytes: usize) -> Self {
        let builder = Segment::builder(bytes).kind(Kind::Private).pages(Pages::PreferHuge(HugePage::Mib2));
        Self(builder.prefault(true).create().ok().map(|block| (Arc::new(Atomics::new(block)), 0)))
    }

    pub(super) fn take(&mut self, len: usize) -> Result<Words, NoMemory> {
        if self.0.as_ref().is_some_and(|(block, used)| used + len > block.len()) {
            *self = Self::block(HugePage::Mib2.bytes().max(8 * len));
        }
        let Some((block, used)) = &mut self.0 else { return Words::new(len) };
        let start = std::mem::replace(used, (*used + len).next_multiple_of(LINE_PAIR_WORDS));
        Ok(Words::InBlock(block.clone(), start..start + len))
    }
}

#[cfg(not(target_os = "linux"))]
impl Arena {
    pub(super) fn new(_bytes: usize) -> Self {
        Self()
    }

    pub(super) fn take(&mut self, len: usize) -> Result<Words, NoMemory> {
        Words::new(len)
    }
}

impl Words {
    fn new(len: usize) -> Result<Self, NoMemory> {
        Ok(Self::Heap(allocation::collect((0..len).map(|_| AtomicU64::new(0)))?.into()))
    }
}

impl Default for Words {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        match self {
            Self::Heap(words) => words,
            #[cfg(target_os = "linux")]
            Self::InBlock(block, range) => &block[range.clone()],
        }
    }
}
