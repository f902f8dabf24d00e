//! Saying why a flow has finished nothing for a while, and again each time that the stall has doubled.
//!
//! A waiting submitter knows most, and speaks for its own flow. A thread of the watchdog's own speaks for the others.

use std::{
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rustc_hash::FxHashMap;
use tasklane_core::WorkerId;

use super::{Scheduler, group::TaskGroup};
use crate::{
    base::{Instant, Label, Mutex, Parker, Tasks, after, now, warn},
    task::Identity,
};

/// The tasks that one worker has begun, by address.
type Begun = FxHashMap<usize, (Label, Instant)>;

pub(crate) struct Watchdog {
    patience: Duration,
    running: Box<[Mutex<Begun>]>,
    /// By id.
    flows: Mutex<FxHashMap<u64, WatchedGroup>>,
    is_closed: AtomicBool,
    parker: Parker<()>,
}

struct WatchedGroup {
    flow: Arc<TaskGroup>,
    /// How many waits of its submitter are under way.
    vigils: usize,
    stall: Option<Stall>,
}

/// Since when a flow has had this many finished tasks, and how long that may go on unremarked.
struct Stall {
    finished: u64,
    since: Instant,
    allowed: Duration,
}

impl WatchedGroup {
    /// How long the flow has been stalled, if it is time to say so.
    fn look(&mut self, patience: Duration) -> Option<Duration> {
        let finished = self.flow.counts.finished();
        self.stall.take_if(|stall| stall.finished != finished);
        let stall = self.stall.get_or_insert(Stall { finished, since: now(), allowed: patience });
        let time = Some(now() - stall.since).filter(|&time| time >= stall.allowed)?;
        stall.allowed = time.saturating_mul(2);
        Some(time)
    }
}

/// Keeps a flow watched.
pub(crate) struct Watched(Arc<TaskGroup>);

impl Watched {
    pub(crate) fn new(flow: &Arc<TaskGroup>) -> Option<Self> {
        let flows = &flow.scheduler.watchdog.as_ref()?.flows;
        flows.lock().insert(flow.id, WatchedGroup { flow: flow.clone(), vigils: 0, stall: None });
        Some(Self(flow.clone()))
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.scheduler.watchdog.iter().for_each(|watchdog| _ = watchdog.flows.lock().remove(&self.0.id));
    }
}

/// A submitter's watch over its flow during one wait. A stall outlasts it, since a wait with a time limit may be one of many.
pub(crate) struct Vigil<'a> {
    watchdog: &'a Watchdog,
    flow: &'a TaskGroup,
}

impl<'a> Vigil<'a> {
    pub(crate) fn new(flow: &'a TaskGroup) -> Option<Self> {
        let vigil = Self { watchdog: flow.scheduler.watchdog.as_ref()?, flow };
        vigil.with(|watch| watch.vigils += 1);
        Some(vigil)
    }

    fn with<R>(&self, act: impl FnOnce(&mut WatchedGroup) -> R) -> Option<R> {
        self.watchdog.flows.lock().get_mut(&self.flow.id).map(act)
    }

    /// Prints the `rest` of a sentence if it is time to, and returns when to look again.
    pub(crate) fn look(&self, rest: impl FnOnce() -> String) -> Option<Instant> {
        if let Some(time) = self.with(|watch| watch.look(self.watchdog.patience)).flatten() {
            speak(&self.flow.title(), time, &rest());
        }
        after(self.watchdog.patience / 4)
    }

    /// The wait has got what it wanted.
    pub(crate) fn relieve(self) {
        self.with(|watch| watch.stall = None);
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        self.with(|watch| watch.vigils -= 1);
    }
}

fn speak(title: &str, time: Duration, rest: &str) {
    warn(format_args!("{title} has finished no task for {time:.1?}, {rest}"));
}

impl Watchdog {
    pub(crate) fn new(patience: Duration, seats: usize) -> Self {
        let (running, (flows, is_closed)) = ((0..seats).map(|_| Mutex::default()).collect(), Default::default());
        Self { patience, running, flows, is_closed, parker: Parker::new() }
    }

    /// Lists a task as running meanwhile. `run` doesn't unwind.
    pub(crate) fn during<R>(&self, task: &Identity, worker: WorkerId, run: impl FnOnce() -> R) -> R {
        let (running, key) = (&self.running[worker.index()], std::ptr::from_ref(task).addr());
        running.lock().insert(key, (task.label.clone(), now()));
        (run(), running.lock().remove(&key)).0
    }

    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.parker.unpark();
    }

    /// Of the flows that are due a word and whose submitters are elsewhere, the one that has been stalled longest: that time, its
    /// title and how many tasks it has left.
    fn patrol(&self) -> Option<(Duration, String, u64)> {
        let mut flows = self.flows.lock();
        let stalls = flows.values_mut().filter(|watch| watch.vigils == 0).filter_map(|watch| {
            let unfinished = watch.flow.counts.unfinished();
            watch.stall.take_if(|_| unfinished == 0);
            (unfinished > 0).then(|| Some((watch.look(self.patience)?, watch.flow.title(), unfinished)))?
        });
        stalls.max()
    }
}

impl Scheduler {
    /// The watchdog's thread.
    pub(crate) fn keep_guard(self: Arc<Self>) {
        let Some(watchdog) = &self.watchdog else { return };
        while !watchdog.is_closed.load(Relaxed) {
            if let Some((time, title, unfinished)) = watchdog.patrol() {
                let mut rest = format!("with {} unfinished and its submitter elsewhere", Tasks(unfinished));
                let listed = self.registry.listed().to_vec();
                for context in listed.iter().filter(|context| context.counts.unfinished() > 0) {
                    _ = write!(rest, "\n  {}", self.backlog_of(context));
                }
                speak(&title, time, &(rest + &self.running_tasks()));
            }
            watchdog.parker.park(after(watchdog.patience / 4));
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
