//! One context under a hypervisor: its limits, and how much work it has done and has left.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use tasklane_core::WorkerId;

use super::{Limits, review::Load};
use crate::{
    base::{Error, ErrorKind},
    schedule::Context,
};

pub(crate) struct Managed {
    context: Context,
    limits: Limits,
    /// Declared flops that have yet to be done.
    remaining: AtomicU64,
    meters: Box<[CachePadded<Meter>]>,
}

/// One worker's work for one context. Times are in nanoseconds.
#[derive(Default)]
struct Meter {
    popped_at: AtomicU64,
    /// For a device, the tasks that it has popped and not finished.
    unfinished: AtomicU64,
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

    pub(super) fn context(&self) -> &Context {
        &self.context
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Sets the flops that are left to do.
    pub(super) fn declare(&self, flops: u64) {
        self.remaining.store(flops, Relaxed);
    }

    /// Notes that a worker has taken a task. The clock gives nanoseconds.
    pub(super) fn note_popped(&self, worker: WorkerId, clock: impl FnOnce() -> u64) {
        let meter = &self.meters[worker.index()];
        // A device starts on a task when it is done with the one before.
        if self.context.scheduler().device_index(worker).is_none() || meter.unfinished.fetch_add(1, Relaxed) == 0 {
            meter.popped_at.store(clock(), Relaxed);
        }
    }

    /// Notes that a worker has finished a task, at this time in nanoseconds.
    pub(super) fn note_finished(&self, worker: WorkerId, flops: u64, now: u64) {
        let meter = &self.meters[worker.index()];
        meter.unfinished.store(meter.unfinished.load(Relaxed).saturating_sub(1), Relaxed);
        // A task that waited is charged from the end of the last one that ran inside it.
        meter.busy.fetch_add(now.saturating_sub(meter.popped_at.swap(now, Relaxed)), Relaxed);
        if flops > 0 {
            meter.flops.fetch_add(flops, Relaxed);
            self.remaining.update(Relaxed, Relaxed, |remaining| remaining.saturating_sub(flops));
        }
    }

    /// Empties the meters into `throughput`, and describes the context. Returns none once that has been deleted.
    pub(super) fn load(&self, throughput: &mut Throughput) -> Option<Load> {
        let sum = |field: fn(&Meter) -> &AtomicU64| {
            self.meters.iter().map(|meter| field(meter).swap(0, Relaxed) as f64).sum()
        };
        throughput.add(sum(|meter| &meter.flops), sum(|meter| &meter.busy) / 1e9);
        let context = self.context.state();
        Some(Load {
            context: self.context.clone(),
            workers: self.context.workers().ok()?,
            ready: context.ready(),
            unfinished: context.unfinished(),
            remaining_flops: self.remaining.load(Relaxed),
            flops_per_second: (throughput.flops > 0.0 && throughput.seconds > 0.0)
                .then(|| throughput.flops / throughput.seconds),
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
pub(super) struct Throughput {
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
