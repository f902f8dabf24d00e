//! Words that one thread appends without a lock, and that the recorder can read at any time.

use std::sync::{
    Arc,
    atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use super::{Author, Recorder, stock::Words};

/// In words. Each reel is twice the last, so that a short flow takes little.
const FIRST_REEL: usize = 16;
const LARGEST_REEL: usize = 8192;
/// What a reel takes besides its words.
const OVERHEAD: usize = 320;

/// It has cache lines of its own, since its length is written for every record.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Reel {
    words: Words,
    /// Only whole records are counted.
    len: AtomicUsize,
}

impl Reel {
    pub(crate) fn words(&self) -> impl Iterator<Item = u64> {
        self.words[..self.len.load(Acquire)].iter().map(|word| word.load(Relaxed))
    }
}

pub(crate) struct Tape {
    pub(crate) recorder: Arc<Recorder>,
    author: Author,
    reel: Arc<Reel>,
}

impl Tape {
    pub(crate) fn new(recorder: &Arc<Recorder>, author: Author) -> Self {
        Self { recorder: recorder.clone(), author, reel: Arc::default() }
    }

    /// Appends a record of `len` words. Once there has been no room for one, there is none for any.
    #[inline(always)]
    pub(crate) fn record(&mut self, len: usize, fill: impl FnOnce(&[AtomicU64])) -> bool {
        loop {
            let used = self.reel.len.load(Relaxed);
            if let Some(room) = self.reel.words.get(used..used + len) {
                fill(room);
                self.reel.len.store(used + len, Release);
                return true;
            } else if !self.change_reel(len) {
                return false;
            }
        }
    }

    #[inline(always)]
    pub(crate) fn write<const N: usize>(&mut self, words: [u64; N]) -> bool {
        self.record(N, |room| room.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed)))
    }

    #[cold]
    fn change_reel(&mut self, least: usize) -> bool {
        let len = (2 * self.reel.words.len()).clamp(FIRST_REEL, LARGEST_REEL).max(least);
        if !self.recorder.reserve(8 * len + OVERHEAD) {
            self.stop();
            return false;
        }
        let contents = &mut *self.recorder.contents.lock();
        self.reel = Arc::new(Reel { words: contents.stock.take(len), len: AtomicUsize::new(0) });
        contents.reels.push((self.author, self.reel.clone()));
        true
    }

    /// For when the recorder is full.
    pub(crate) fn stop(&mut self) {
        if !self.reel.words.is_empty() {
            self.reel = Arc::default();
        }
    }
}
