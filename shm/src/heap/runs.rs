//! Which parts of a range are free. The lists lie outside the range, where no other process can damage them.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

/// Best fit, with neighbours merged. The last run is kept out of the trees, so use as a stack never touches them.
#[derive(Debug)]
pub(super) struct FreeRuns {
    /// The length of the hole at each start.
    by_start: BTreeMap<usize, usize>,
    /// The same holes, as a length and a start.
    by_len: BTreeSet<(usize, usize)>,
    tail: Range<usize>,
}

impl FreeRuns {
    pub(super) fn new(range: Range<usize>) -> Self {
        Self { by_start: BTreeMap::new(), by_len: BTreeSet::new(), tail: range }
    }

    /// Takes `len` units, which is not 0, from a multiple of `align`.
    pub(super) fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let fit = |run: Range<usize>| {
            run.start.checked_next_multiple_of(align).filter(|&start| start <= run.end && run.end - start >= len)
        };
        let hole = self.by_len.range((len, 0)..).find_map(|&(len, at)| Some((at..at + len, fit(at..at + len)?)));
        let (before, start) = if let Some((hole, start)) = hole {
            self.remove(hole.clone());
            self.insert(start + len..hole.end);
            (hole.start, start)
        } else {
            let start = fit(self.tail.clone())?;
            (core::mem::replace(&mut self.tail.start, start + len), start)
        };
        self.insert(before..start);
        Some(start)
    }

    pub(super) fn give_back(&mut self, mut run: Range<usize>) {
        if let Some((&start, _)) =
            self.by_start.range(..run.start).next_back().filter(|&(at, len)| at + len == run.start)
        {
            self.remove(start..run.start);
            run.start = start;
        }
        if run.end == self.tail.start {
            self.tail.start = run.start;
            return;
        }
        if let Some(&len) = self.by_start.get(&run.end) {
            self.remove(run.end..run.end + len);
            run.end += len;
        }
        self.insert(run);
    }

    pub(super) fn longest(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len).max(self.tail.len())
    }

    fn insert(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.by_start.insert(hole.start, hole.len());
            self.by_len.insert((hole.len(), hole.start));
        }
    }

    fn remove(&mut self, hole: Range<usize>) {
        self.by_start.remove(&hole.start);
        self.by_len.remove(&(hole.len(), hole.start));
    }
}
