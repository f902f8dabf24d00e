//! What a hypervisor hears, and when it reviews.
//!
//! Events only add to counters and *stir* the watch. Its thread reviews a period later, and then sleeps until it is stirred
//! again; if tasks are waiting for workers, for a time that doubles. Each review takes a core from some worker for a moment, so while
//! all are busy they come less often, until an idle worker or a starved context *hurries* the watch. A marked task is
//! reviewed at once, by its worker.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    thread::{self, ThreadId},
    time::Duration,
};

use crossbeam_utils::CachePadded;
use tasklane_core::WorkerId;

use super::{
    Limits,
    review::{Damper, Debt, Load, Move, Review},
    strategy::Strategy,
};
use crate::{
    base::{Error, ErrorKind, Instant, Mutex, Parker, after, catch, drop_quietly, now},
    schedule::{Context, Observation, Observer, TaskInfo, Ties},
};

const LOG_LENGTH: usize = 4096;
/// The periods between reviews while every worker is busy and every context with tasks has one.
const LULL: u32 = 8;

pub(crate) struct Managed {
    pub(super) context: Context,
    pub(super) limits: Limits,
    /// Declared flops that have yet to be done.
    pub(super) remaining: AtomicU64,
    meters: Box<[CachePadded<Meter>]>,
}

/// One worker's work for one context. Times are in nanoseconds.
#[derive(Default)]
struct Meter {
    popped_at: AtomicU64,
    /// For a device, the tasks that it has popped and not finished.
    in_flight: AtomicU64,
    busy: AtomicU64,
    flops: AtomicU64,
}

impl Managed {
    pub(super) fn new(context: Context, limits: Limits) -> Result<Self, Error> {
        if context.state().set_managed(true) {
            let message = format!("context {:?} is managed already; give it to one hypervisor, once", context.name());
            return Err(Error::new(ErrorKind::InUse, message));
        }
        let meters = (0..context.scheduler().settings().all_workers()).map(|_| CachePadded::default()).collect();
        Ok(Self { context, limits, remaining: AtomicU64::new(0), meters })
    }

    /// None once the context has been deleted.
    fn load(&self, pace: &mut Throughput) -> Option<Load> {
        let sum = |field: fn(&Meter) -> &AtomicU64| {
            self.meters.iter().map(|meter| field(meter).swap(0, Relaxed) as f64).sum()
        };
        pace.add(sum(|meter| &meter.flops), sum(|meter| &meter.busy) / 1e9);
        let context = self.context.state();
        Some(Load {
            context: self.context.clone(),
            workers: self.context.workers().ok()?,
            ready: context.ready(),
            unfinished: context.unfinished(),
            remaining_flops: self.remaining.load(Relaxed),
            flops_per_second: (pace.flops > 0.0 && pace.seconds > 0.0).then(|| pace.flops / pace.seconds),
        })
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        self.context.state().set_managed(false);
    }
}

/// A context's recent flops, and the time that workers spent on them.
#[derive(Clone, Default)]
struct Throughput {
    flops: f64,
    seconds: f64,
}

impl Throughput {
    /// How much work it takes for older work to count 1/e as much.
    const MEMORY: f64 = 0.25;

    fn add(&mut self, flops: f64, seconds: f64) {
        let kept = (-seconds / Self::MEMORY).exp();
        (self.flops, self.seconds) = (self.flops * kept + flops, self.seconds * kept + seconds);
    }
}

pub(crate) struct Watch {
    pub(super) contexts: Vec<Managed>,
    pub(super) period: Duration,
    started: Instant,
    stirred: AtomicBool,
    hurried: AtomicBool,
    /// Whether the last review found an idle worker or a starved context, so that any event hurries it.
    is_uneven: AtomicBool,
    stopped: AtomicBool,
    parker: Parker<()>,
    /// Held during a review.
    mind: Mutex<Mind>,
    reviewer: Mutex<Option<ThreadId>>,
    log: Mutex<VecDeque<Move>>,
}

struct Mind {
    /// None once it has stopped.
    strategy: Option<Box<dyn Strategy>>,
    panic: Option<Error>,
    paces: Vec<Throughput>,
    damper: Damper,
}

impl Watch {
    pub(super) fn new(contexts: Vec<Managed>, strategy: Box<dyn Strategy>, period: Duration) -> Arc<Self> {
        let paces = vec![Throughput::default(); contexts.len()];
        Arc::new(Self {
            contexts,
            period,
            started: now(),
            stirred: AtomicBool::new(true),
            is_uneven: AtomicBool::new(true),
            hurried: AtomicBool::new(true),
            stopped: AtomicBool::new(false),
            parker: Parker::new(),
            mind: Mutex::new(Mind { strategy: Some(strategy), panic: None, paces, damper: Damper::default() }),
            reviewer: Mutex::default(),
            log: Mutex::default(),
        })
    }

    pub(super) fn observe(self: &Arc<Self>) -> Result<Vec<Observation>, Error> {
        let probe = |index| Probe { watch: Arc::downgrade(self), index };
        self.contexts.iter().enumerate().map(|(index, managed)| managed.context.observe(probe(index))).collect()
    }

    pub(super) fn find(&self, context: &Context) -> Option<&Managed> {
        self.contexts.iter().find(|managed| managed.context == *context)
    }

    pub(super) fn stir(&self) {
        self.raise(if self.is_uneven.load(Relaxed) { &self.hurried } else { &self.stirred });
    }

    fn hurry(&self) {
        self.raise(&self.hurried);
    }

    /// This and the thread each write, fence and read, so either a review sees the event or there is another.
    fn raise(&self, flag: &AtomicBool) {
        fence(SeqCst);
        if !flag.load(Relaxed) && !flag.swap(true, Relaxed) {
            self.parker.unpark();
        }
    }

    /// The hypervisor's thread.
    pub(super) fn run(&self) {
        let sleep = |until: Option<Instant>, flags: &[&AtomicBool]| {
            let is_woken = || flags.iter().chain([&&self.stopped]).any(|flag| flag.load(Relaxed));
            while !is_woken() && until.is_none_or(|until| now() < until) {
                self.parker.park(until);
            }
        };
        let mut quiet = self.period;
        while !self.stopped.load(Relaxed) {
            sleep(after((LULL - 1) * self.period), &[&self.hurried]);
            sleep(after(self.period), &[]);
            let events = [&self.stirred, &self.hurried];
            events.iter().for_each(|flag| flag.store(false, Relaxed));
            fence(SeqCst);
            let is_pending = self.review(None);
            sleep(is_pending.then(|| after(quiet)).flatten(), &events);
            if events.iter().any(|flag| flag.load(Relaxed)) {
                quiet = self.period;
            } else {
                quiet = quiet.saturating_mul(2);
                self.hurried.store(true, Relaxed);
            }
        }
    }

    /// Returns whether tasks may be waiting for workers.
    fn review(&self, mark: Option<u32>) -> bool {
        let Mind { strategy, panic, paces, damper } = &mut *self.mind.lock();
        let Some(reviewer) = strategy else { return false };
        *self.reviewer.lock() = Some(thread::current().id());
        // A worker that went with a deleted context is beyond any strategy's reach.
        let is_lost =
            |worker| self.contexts.iter().all(|other| !other.context.workers().unwrap_or_default().contains(&worker));
        damper.debts.retain(Debt::is_owed);
        damper.debts.extract_if(.., |debt| is_lost(debt.worker)).for_each(|debt| self.repay(debt));

        let loads = self.contexts.iter().zip(paces).filter_map(|(managed, pace)| managed.load(pace)).collect();
        let mut review = Review::new(self, damper, loads, mark);
        let outcome = catch(|| reviewer.review(&mut review));

        // A task is heard of just before it is queued, so one that is unfinished may become ready with no further event.
        let is_starved = |load: &Load| load.unfinished > 0 && load.context.state().has_no_cores();
        let has_idlers = |load: &Load| load.workers.iter().any(|&worker| review.idle_for(worker).is_some());
        self.is_uneven.store(review.loads().iter().any(|load| is_starved(load) || has_idlers(load)), Relaxed);
        let is_pending = review.loads().iter().any(|load| is_starved(load) || load.ready > 0);
        *panic = outcome.err().map(|error| error.prefixed("the hypervisor's strategy"));
        if panic.is_some() || self.stopped.load(Relaxed) {
            self.retire(strategy, damper);
        }
        *self.reviewer.lock() = None;
        is_pending
    }

    /// None if this thread is inside a review, which then finishes the job.
    pub(super) fn stop(&self) -> Option<Result<(), Error>> {
        self.stopped.store(true, Relaxed);
        self.parker.unpark();
        if *self.reviewer.lock() == Some(thread::current().id()) {
            return None;
        }
        let Mind { strategy, panic, damper, .. } = &mut *self.mind.lock();
        self.retire(strategy, damper);
        Some(panic.take().map_or(Ok(()), Err))
    }

    fn retire(&self, strategy: &mut Option<Box<dyn Strategy>>, damper: &mut Damper) {
        drop_quietly(strategy.take());
        damper.debts.drain(..).filter(Debt::is_owed).for_each(|debt| self.repay(debt));
    }

    /// Gives an emptied context its last worker back, without which it would never run another task. It shares the worker
    /// if the context that has it now can't spare it.
    fn repay(&self, Debt { worker, creditor, debtor }: Debt) {
        let can_spare = |other: &&Managed| {
            let workers = other.context.workers().unwrap_or_default();
            workers.contains(&worker)
                && workers.len() > other.limits.min
                && other.context.state().members_like(worker).iter().count() > 1
                && !other.limits.fixed.contains(&worker)
        };
        let shift = |from: Option<&Context>| {
            let shift = || {
                creditor.scheduler().move_worker(
                    worker,
                    from.map(|from| &**from.state()),
                    Some(creditor.state()),
                    Ties::Respect,
                )
            };
            self.record(worker, from.unwrap_or(&debtor), &creditor, "given back".into(), shift)
        };
        if !self.contexts.iter().find(can_spare).is_some_and(|other| shift(Some(&other.context))) {
            shift(None);
        }
    }

    /// Makes a move, and returns whether it was made. It is logged first, so that whoever sees its effect finds it there.
    pub(super) fn record(
        &self,
        worker: WorkerId,
        from: &Context,
        to: &Context,
        reason: String,
        make: impl FnOnce() -> Result<bool, Error>,
    ) -> bool {
        let entry = Move { at: now() - self.started, worker, from: from.name().into(), to: to.name().into(), reason };
        self.log.lock().push_back(entry);
        let is_made = make().unwrap_or(false);
        let mut log = self.log.lock();
        if !is_made {
            log.pop_back();
        } else if log.len() > LOG_LENGTH {
            log.pop_front();
        }
        is_made
    }

    pub(super) fn log(&self) -> Vec<Move> {
        self.log.lock().iter().cloned().collect()
    }

    fn nanos(&self) -> u64 {
        (now() - self.started).as_nanos() as u64
    }
}

/// The hypervisor's ear in one context.
struct Probe {
    watch: Weak<Watch>,
    index: usize,
}

impl Observer for Probe {
    fn pushed(&self, _task: &TaskInfo) {
        let Some(watch) = self.watch.upgrade() else { return };
        let is_starved = watch.contexts[self.index].context.state().has_no_cores();
        if is_starved { watch.hurry() } else { watch.stir() }
    }

    fn popped(&self, worker: WorkerId, _task: &TaskInfo) {
        let Some(watch) = self.watch.upgrade() else { return };
        let managed = &watch.contexts[self.index];
        let meter = &managed.meters[worker.index()];
        // A device starts on a task when it is done with the one before.
        if managed.context.scheduler().device_index(worker).is_none() || meter.in_flight.fetch_add(1, Relaxed) == 0 {
            meter.popped_at.store(watch.nanos(), Relaxed);
        }
    }

    fn finished(&self, worker: WorkerId, task: &TaskInfo) {
        let Some(watch) = self.watch.upgrade() else { return };
        let (managed, now) = (&watch.contexts[self.index], watch.nanos());
        let meter = &managed.meters[worker.index()];
        meter.in_flight.store(meter.in_flight.load(Relaxed).saturating_sub(1), Relaxed);
        // A task that waited is charged from the end of the last one that ran inside it.
        meter.busy.fetch_add(now.saturating_sub(meter.popped_at.swap(now, Relaxed)), Relaxed);
        if task.flops() > 0 {
            meter.flops.fetch_add(task.flops(), Relaxed);
            managed.remaining.update(Relaxed, Relaxed, |remaining| remaining.saturating_sub(task.flops()));
        }
        if task.mark().is_some() {
            watch.review(task.mark());
        }
        watch.stir();
    }

    fn idle(&self, _worker: WorkerId) {
        self.watch.upgrade().inspect(|watch| watch.hurry());
    }
}
