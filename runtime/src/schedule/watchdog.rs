//! Saying why nothing has finished for a while.
//!
//! A waiting submitter knows most, and speaks for its own flow. A thread of the watchdog's own covers the rest: tasks that nobody is
//! waiting for within the runtime. Both speak again each time that the stall has doubled.

use std::{
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rustc_hash::FxHashMap;
use tasklane_core::WorkerId;

use super::{Scheduler, bell::Bell};
use crate::{
    error::{Label, warn},
    platform::{Instant, Mutex, after, now},
    task::block::Identity,
};

pub(crate) struct Watchdog {
    patience: Duration,
    /// By the worker that began them, and then by address.
    running: Box<[Mutex<FxHashMap<usize, (Label, Instant)>>]>,
    /// How many submitters are keeping watch themselves.
    sentries: AtomicUsize,
    is_closed: AtomicBool,
    bell: Bell<()>,
}

/// One watcher's view of a count that ought to keep changing.
pub(crate) struct Vigil<'a> {
    watchdog: &'a Watchdog,
    count: Option<u64>,
    since: Instant,
    allowed: Duration,
}

impl Watchdog {
    pub(super) fn new(patience: Duration, seats: usize) -> Self {
        let (running, (sentries, is_closed)) = ((0..seats).map(|_| Mutex::default()).collect(), Default::default());
        Self { patience, running, sentries, is_closed, bell: Bell::new() }
    }

    /// Lists a task as running meanwhile. `run` doesn't unwind.
    pub(crate) fn during<R>(&self, task: &Identity, worker: WorkerId, run: impl FnOnce() -> R) -> R {
        let (running, key) = (&self.running[worker.index()], std::ptr::from_ref(task).addr());
        running.lock().insert(key, (task.label.clone(), now()));
        (run(), running.lock().remove(&key)).0
    }

    pub(crate) fn vigil(&self) -> Vigil<'_> {
        self.sentries.fetch_add(1, Relaxed);
        Vigil { watchdog: self, count: None, since: now(), allowed: self.patience }
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.bell.ring();
    }
}

impl Vigil<'_> {
    /// Prints the `rest` of a sentence if it is time to, and returns when to look again.
    pub(crate) fn look(&mut self, count: u64, subject: &str, rest: impl FnOnce() -> Option<String>) -> Option<Instant> {
        if self.count.replace(count) != Some(count) {
            (self.since, self.allowed) = (now(), self.watchdog.patience);
        } else if now() - self.since >= self.allowed {
            let stalled = now() - self.since;
            rest().inspect(|rest| warn(format_args!("{subject} has finished no task for {stalled:.1?}, {rest}")));
            self.allowed = stalled.saturating_mul(2);
        }
        after(self.watchdog.patience / 4)
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        self.watchdog.sentries.fetch_sub(1, Relaxed);
    }
}

impl Scheduler {
    /// The watchdog's thread.
    pub(super) fn keep_guard(self: Arc<Self>) {
        let Some(watchdog) = &self.watchdog else { return };
        let mut vigil = watchdog.vigil();
        while !watchdog.is_closed.load(Relaxed) {
            let mut listed = self.registry.listed().to_vec();
            let finished = listed.iter().map(|domain| domain.tally.totals().1).sum();
            listed.retain(|domain| domain.tally.unfinished() > 0);
            if listed.is_empty() || watchdog.sentries.load(Relaxed) > 1 {
                vigil.count = None;
            }
            let deadline = vigil.look(finished, "the runtime", || {
                Some(format!(
                    "with {}{}",
                    Vec::from_iter(listed.iter().map(|domain| self.backlog_of(domain))).join("; "),
                    self.running_tasks()
                ))
            });
            drop(listed);
            watchdog.bell.sleep(deadline);
        }
    }

    /// A line for each task of any flow that is running on a core, if there is a watchdog to know them.
    pub(crate) fn running_tasks(&self) -> String {
        let mut text = String::new();
        for (worker, running) in self.workers().zip(self.watchdog.iter().flat_map(|watchdog| &watchdog.running)) {
            for (label, start) in running.lock().values() {
                _ = write!(text, "\n  {worker} began {label} {:.1?} ago", now() - *start);
            }
        }
        text
    }
}
