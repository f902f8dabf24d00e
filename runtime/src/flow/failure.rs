//! What failures leave behind until a wait reports them.
//!
//! A task that fails or is skipped poisons what it writes before it finishes, and a task looks for poison just before it
//! runs. Any two accesses that could see each other's poison are ordered, so timing decides nothing. The exception would
//! be the members of a `commute` or `reduce` group, so their poison is only a *taint* until the group closes.

use std::{mem, sync::atomic::Ordering::Relaxed};

use rustc_hash::FxHashMap;
use tasklane_core::AccessMode;

use crate::{
    base::{Error, ErrorKind},
    data::{Record, Rectangle},
    schedule::{CANCELLED, FAILED, SPECIAL, TaskGroup},
    task::{Identity, Job},
};

#[derive(Clone)]
struct Failure {
    sequence: u64,
    error: Error,
}

/// The poisoned parts of one split, by record.
type PoisonedParts = FxHashMap<usize, (Rectangle, Failure)>;

#[derive(Default)]
pub(crate) struct FailureLog {
    first: Option<Failure>,
    failures: u64,
    skipped: u64,
    /// By root and then by split, so that a tile needn't be compared with its many siblings.
    poison: FxHashMap<usize, FxHashMap<u32, PoisonedParts>>,
    /// By record.
    taints: FxHashMap<usize, Failure>,
    /// A bit for each task that failed or was skipped, by sequence number, for explicit successors yet to come.
    lost: FxHashMap<u64, u64>,
}

impl FailureLog {
    fn cause(&self, record: &Record) -> Option<&Failure> {
        let splits = self.poison.get(&record.root().key())?;
        let own = splits.get(&record.split).and_then(|siblings| siblings.get(&record.key()));
        let others = splits.iter().filter(|&(&split, _)| split != record.split).flat_map(|(_, parts)| parts.values());
        let overlapping = others.filter(|(rectangle, _)| rectangle.overlaps(&record.rectangle));
        own.or_else(|| overlapping.min_by_key(|(_, cause)| cause.sequence)).map(|(_, cause)| cause)
    }

    fn poison(&mut self, record: &Record, cause: Failure) {
        let siblings = self.poison.entry(record.root().key()).or_default().entry(record.split).or_default();
        siblings.entry(record.key()).or_insert((record.rectangle.clone(), cause));
    }

    fn lose(&mut self, sequence: u64, job: Option<&dyn Job>, cause: &Failure) {
        *self.lost.entry(sequence / 64).or_default() |= 1 << (sequence % 64);
        let Some(job) = job else { return };
        job.touches(&mut |record, mode| match mode {
            AccessMode::Commute | AccessMode::Reduce => {
                let taint = self.taints.entry(record.key()).or_insert_with(|| cause.clone());
                if cause.sequence < taint.sequence {
                    *taint = cause.clone();
                }
            }
            _ if mode.writes() => self.poison(record, cause.clone()),
            _ => {}
        });
    }
}

impl TaskGroup {
    #[cold]
    pub(crate) fn fail(&self, task: &Identity, job: Option<&dyn Job>, error: Error) {
        let is_own = !error.is_inherited();
        let failure =
            Failure { sequence: task.sequence, error: if is_own { error.in_task(&task.label) } else { error } };
        let mut trouble = self.trouble.lock();
        self.state.fetch_or(FAILED, Relaxed);
        trouble.failures += u64::from(is_own);
        trouble.lose(task.sequence, job, &failure);
        if is_own && trouble.first.as_ref().is_none_or(|first| failure.sequence < first.sequence) {
            let later = trouble.first.replace(failure);
            drop((trouble, later));
        }
    }

    /// Decides whether a task that is about to run must be skipped, and if so records that.
    pub(crate) fn skips(&self, task: &Identity, job: &dyn Job, doomed: bool) -> bool {
        if self.is_healthy() {
            return false;
        }
        let trouble = &mut *self.trouble.lock();
        if !self.is_cancelled() {
            let mut cause = None;
            job.touches(&mut |record, _| cause = cause.take().or_else(|| trouble.cause(record).cloned()));
            // Which of its explicit predecessors failed isn't kept, so it stands as the cause itself.
            let skipped = || Error::new(ErrorKind::Skipped, "was skipped, because a task that it comes after failed");
            let own = || Failure { sequence: task.sequence, error: skipped().in_task(&task.label) };
            let Some(cause) = cause.or_else(|| doomed.then(own)) else { return false };
            trouble.lose(task.sequence, Some(job), &cause);
        }
        trouble.skipped += 1;
        true
    }

    /// Whether a task that has finished failed or was skipped.
    pub(crate) fn has_lost(&self, sequence: u64) -> bool {
        !self.is_healthy()
            && self.trouble.lock().lost.get(&(sequence / 64)).is_some_and(|bits| bits >> (sequence % 64) & 1 == 1)
    }

    /// Turns a closing group's taint into poison.
    pub(crate) fn seal(&self, record: &Record) {
        if !self.is_healthy() {
            let mut trouble = self.trouble.lock();
            if let Some(cause) = trouble.taints.remove(&record.key()) {
                trouble.poison(record, cause);
            }
        }
    }

    /// Whether a datum holds what the program says that it should.
    pub(crate) fn check_poison(&self, record: &Record) -> Result<(), Error> {
        if self.is_healthy() {
            return Ok(());
        }
        match self.trouble.lock().cause(record) {
            Some(cause) => Err(cause.error.clone()),
            None if self.is_cancelled() => Err(cancelled()),
            None => Ok(()),
        }
    }

    /// The failure that poisoned this very datum or part, and not one that overlaps it.
    pub(crate) fn poison_of(&self, record: &Record) -> Option<Error> {
        let trouble = (!self.is_healthy()).then(|| self.trouble.lock())?;
        let (_, cause) = trouble.poison.get(&record.root().key())?.get(&record.split)?.get(&record.key())?;
        Some(cause.error.clone())
    }

    /// Drops the poison of a datum that is being freed, whose key another may then have.
    pub(crate) fn forget(&self, root: &Record) {
        if !self.is_healthy() {
            let poison = self.trouble.lock().poison.remove(&root.key());
            drop(poison);
        }
    }

    pub(crate) fn first_failure(&self) -> Option<Error> {
        let trouble = self.trouble.lock();
        let error = trouble.first.as_ref()?.error.clone();
        Some(error.with_counts(trouble.failures - 1, trouble.skipped))
    }

    /// Reports and clears everything. No task may be unfinished.
    pub(crate) fn report(&self) -> Result<(), Error> {
        let (first, failures, skipped) = self.take_failures(true);
        first.map_or(Ok(()), |(_, error)| Err(error.with_counts(failures.saturating_sub(1), skipped)))
    }

    /// Clears everything. Returns the first failure with its sequence number, and how many tasks failed and were skipped.
    pub(crate) fn take_failures(&self, cancelling_counts: bool) -> (Option<(u64, Error)>, u64, u64) {
        if self.is_healthy() {
            return (None, 0, 0);
        }
        let is_cancelled = self.state.fetch_and(SPECIAL, Relaxed) & CANCELLED != 0 && cancelling_counts;
        let FailureLog { first, failures, skipped, .. } = mem::take(&mut *self.trouble.lock());
        let first = first.map(|first| (first.sequence, first.error));
        (first.or_else(|| is_cancelled.then(|| (u64::MAX, cancelled()))), failures, skipped)
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the flow was cancelled")
}
