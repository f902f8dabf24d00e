//! A set of sequence numbers that stays small when they are consecutive, or follow a short pattern.
//!
//! It is a bitmap in words of 64 numbers. A run of equal words is stored once, and an empty word isn't stored.

use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct SequenceSet {
    /// By the index of the first word. They don't overlap, and two that touch have different bits.
    runs: BTreeMap<u64, SequenceRun>,
}

#[derive(Clone, Copy)]
struct SequenceRun {
    /// The index after its last word.
    end: u64,
    bits: u64,
}

impl SequenceSet {
    pub(super) fn contains(&self, number: u64) -> bool {
        self.run_at(number / 64).is_some_and(|(_, run)| run.bits >> (number % 64) & 1 == 1)
    }

    pub(super) fn insert(&mut self, number: u64) {
        let word = number / 64;
        let (mut start, mut run) =
            (word, SequenceRun { end: word + 1, bits: self.take_word(word) | 1 << (number % 64) });
        if let Some((earlier, _)) =
            word.checked_sub(1).and_then(|before| self.run_at(before)).filter(|(_, before)| before.bits == run.bits)
        {
            start = earlier;
        }
        if let Some(&after) = self.runs.get(&run.end).filter(|after| after.bits == run.bits) {
            self.runs.remove(&run.end);
            run = after;
        }
        self.runs.insert(start, run);
    }

    /// The run that has this word, with its start.
    fn run_at(&self, word: u64) -> Option<(u64, SequenceRun)> {
        self.runs.range(..=word).next_back().map(|(&start, &run)| (start, run)).filter(|(_, run)| word < run.end)
    }

    /// Cuts a word out of its run, and returns its bits.
    fn take_word(&mut self, word: u64) -> u64 {
        let Some((start, run)) = self.run_at(word) else { return 0 };
        if start < word {
            self.runs.insert(start, SequenceRun { end: word, ..run });
        } else {
            self.runs.remove(&start);
        }
        if word + 1 < run.end {
            self.runs.insert(word + 1, run);
        }
        run.bits
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_has_just_what_was_inserted_and_a_pattern_takes_one_run_in_any_order() {
        let (mut rng, len) = (fastrand::Rng::with_seed(1), 64 * 12);
        for step in [1, 2, 32, 64] {
            let mut numbers = Vec::from_iter((0..len).step_by(step));
            rng.shuffle(&mut numbers);
            let (mut set, mut model) = (SequenceSet::default(), vec![false; len + 64]);
            for number in numbers {
                set.insert(number as u64);
                model[number] = true;
                assert!((0..).zip(&model).all(|(number, &is_in)| set.contains(number) == is_in));
            }
            assert_eq!(set.runs.len(), 1);
        }
    }
}
