//! Words that one thread appends without a lock, and that the recorder can read at any time.

use std::sync::{
    Arc,
    atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use super::{Author, Recorder, arena::Words};
use crate::base::allocation::{self, NoMemory};

/// Each chunk is twice as long as the last, so that a short flow takes little memory.
const FIRST_CHUNK_WORDS: usize = 16;
const LARGEST_CHUNK_WORDS: usize = 8192;
/// The bytes that a chunk takes besides its words.
const CHUNK_OVERHEAD: usize = 320;

/// A piece of a buffer. It has cache lines of its own, since its length is written for every record.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Chunk {
    words: Words,
    /// Only whole records are counted.
    len: AtomicUsize,
}

impl Chunk {
    pub(crate) fn words(&self) -> impl Iterator<Item = u64> {
        self.words[..self.len.load(Acquire)].iter().map(|word| word.load(Relaxed))
    }
}

pub(crate) struct TraceBuffer {
    recorder: Arc<Recorder>,
    author: Author,
    chunk: Arc<Chunk>,
}

impl TraceBuffer {
    pub(crate) fn new(recorder: &Arc<Recorder>, author: Author) -> Self {
        Self { recorder: recorder.clone(), author, chunk: Arc::default() }
    }

    #[inline]
    pub(crate) fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Appends a record of `len` words. Returns false if there is no room, and then every later record fails too.
    #[inline(always)]
    pub(crate) fn record(&mut self, len: usize, fill: impl FnOnce(&[AtomicU64])) -> bool {
        loop {
            let used = self.chunk.len.load(Relaxed);
            if let Some(room) = self.chunk.words.get(used..used + len) {
                fill(room);
                self.chunk.len.store(used + len, Release);
                return true;
            } else if !self.start_chunk(len) {
                return false;
            }
        }
    }

    #[inline(always)]
    pub(crate) fn write<const N: usize>(&mut self, words: [u64; N]) -> bool {
        self.record(N, |room| room.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed)))
    }

    #[cold]
    fn start_chunk(&mut self, least: usize) -> bool {
        let len = (2 * self.chunk.words.len()).clamp(FIRST_CHUNK_WORDS, LARGEST_CHUNK_WORDS).max(least);
        if !self.recorder.reserve(8 * len + CHUNK_OVERHEAD) {
            self.stop();
            return false;
        }
        self.add_chunk(len).inspect_err(|&refusal| self.stop_for(refusal)).is_ok()
    }

    fn add_chunk(&mut self, len: usize) -> Result<(), NoMemory> {
        let contents = &mut *self.recorder.contents.lock();
        allocation::reserve(&mut contents.chunks, 1)?;
        self.chunk = Arc::new(Chunk { words: contents.arena.take(len)?, len: AtomicUsize::new(0) });
        contents.chunks.push((self.author, self.chunk.clone()));
        Ok(())
    }

    /// Ends the whole recording here, because the system has no memory for more.
    pub(crate) fn stop_for(&mut self, refusal: NoMemory) {
        self.recorder.stop_for(refusal);
        self.stop();
    }

    /// Lets go of the current chunk when the recorder is full, so that no later record fits.
    pub(crate) fn stop(&mut self) {
        if !self.chunk.words.is_empty() {
            self.chunk = Arc::default();
        }
    }
}
