//! A device's dealings with the scheduler: what a [seat](super::seat) and a worker's loop are to a core.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tasklane_core::WorkerId;

use super::{
    access::sites,
    devices::{DeviceSet, DeviceWorker},
    place::{ContextPlan, DevicePlacer},
};
use crate::{
    base::{Error, Instant, after, now},
    schedule::{ContextList, ContextState, Filter, POLL_PERIOD, Placement, Ready, Scheduler, TaskGroup},
    task::Retired,
};

/// While the cores have offers queued, an idle device looks at them after a pause that doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

pub(crate) struct DeviceQueue<'a> {
    scheduler: &'a Scheduler,
    placer: DevicePlacer<'a>,
    station: &'a DeviceWorker,
    index: usize,
    worker: WorkerId,
    /// The contexts, as of the registry's `epoch`.
    listed: ContextList,
    epoch: Option<u64>,
    /// The one to look into first. They take turns.
    cursor: usize,
    retired: Retired<TaskGroup>,
    /// The contexts that have yet to hear of tasks that it has finished.
    news: Vec<Arc<ContextState>>,
    pause: Duration,
    next_look: Option<Instant>,
}

impl<'a> DeviceQueue<'a> {
    pub(super) fn new(scheduler: &'a Scheduler, index: usize) -> Self {
        let station = &DeviceSet::of(scheduler).stations[index];
        let (listed, epoch, cursor, retired, news, next_look) = Default::default();
        Self {
            scheduler,
            placer: DevicePlacer::of(scheduler),
            station,
            index,
            worker: station.memory.worker(),
            listed,
            epoch,
            cursor,
            retired,
            news,
            pause: POLL_PERIOD,
            next_look,
        }
    }

    /// Claims a task that was placed on this device. As for a core, the look at the members comes after taking it.
    pub(super) fn pop(&mut self) -> Option<Ready> {
        let (scheduler, epoch) = (self.scheduler, self.scheduler.contexts_epoch());
        if self.epoch.replace(epoch) != Some(epoch) {
            self.listed = scheduler.listed_contexts();
        }
        while !scheduler.is_paused() {
            let mut task = (0..self.listed.len()).find_map(|_| {
                self.cursor = (self.cursor + 1) % self.listed.len();
                let placed = self.listed[self.cursor].placed_on(self.index);
                placed.has_tasks().then(|| placed.take(&mut Filter::all_of(None), i32::MIN).pop())?
            })?;
            if scheduler.is_paused() || !task.context().has_device(self.worker) {
                scheduler.queue_again(task);
                continue;
            }
            // Another thread may have the task from the moment that it is set aside.
            let booking = task.offer().terms().booking.take();
            if let Some(mut task) = task.acquire() {
                task.offer().terms().booking = booking;
                self.begin(&mut task);
                return Some(task);
            }
        }
        None
    }

    /// Books a task that is behind this device's flights, if it belongs here and can be staged before they are over.
    pub(super) fn wants(&mut self, task: &mut Ready) -> bool {
        let (scheduler, context, places) = (self.scheduler, task.share_context(), sites(task));
        let is_clear = || places.iter().all(|(extent, _)| extent.needs_no_write_back_from(&self.station.memory));
        if scheduler.is_paused() || context.is_closed() || !task.owner().is_healthy() || !is_clear() {
            return false;
        }
        let Some(bid) =
            self.placer.choose(&context, task, &places, Some(self.index)).filter(|bid| bid.device == Some(self.index))
        else {
            return false;
        };
        bid.book(task);
        task.set_placement(Placement::Device);
        task.report_pushed();
        self.begin(task);
        true
    }

    fn begin(&mut self, task: &mut Ready) {
        task.offer().terms().booking.iter_mut().for_each(|booking| booking.start());
        self.scheduler.set_idle(self.worker, false);
        (self.pause, self.next_look) = (POLL_PERIOD, None);
    }

    /// Gives a task that is truly ready back to the other workers. If none can run it, it fails with this error.
    pub(super) fn decline(&mut self, mut task: Ready, error: Error) {
        let terms = task.offer().terms();
        terms.devices &= !(1 << self.index);
        if terms.devices == 0 && !terms.has_cpu {
            terms.outcome = Some(Err(error));
            task = task.abandon();
        }
        self.scheduler.queue_again(task);
    }

    pub(super) fn finish(&mut self, mut task: Ready, outcome: Result<(), Error>, took: Option<Duration>) {
        let (scheduler, context, terms) = (self.scheduler, task.share_context(), task.offer().terms());
        took.filter(|_| outcome.is_ok())
            .into_iter()
            .for_each(|took| self.placer.learn(&context, terms, self.station.class, took));
        terms.outcome = Some(outcome);
        self.retired.prepare_for(&task);
        task.conclude_on(self.worker)
            .finish(Some(self.worker), &mut self.retired, |successor| scheduler.queue(successor));
        if self.news.iter().all(|known| known.id() != context.id()) {
            self.news.push(context);
        }
    }

    /// Tells the flows and the contexts of the tasks that have finished.
    pub(super) fn flush(&mut self) {
        self.retired.clear();
        self.news.drain(..).for_each(|context| self.scheduler.notify_waiters(&context));
    }

    /// Notes that the device has nothing to do, and returns when it should look again unasked.
    pub(super) fn rest(&mut self) -> Option<Instant> {
        let own = || self.listed.iter().filter(|context| context.has_device(self.worker));
        if self.scheduler.set_idle(self.worker, true) {
            own().for_each(|context| context.report_idle(self.worker));
        }
        self.station.is_dormant.store(true, SeqCst);
        let busy = || own().filter(|context| ContextPlan::of(context).cores.has_queue());
        if self.next_look.is_some_and(|look| now() >= look) {
            self.next_look = None;
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            busy().filter(|_| !self.scheduler.is_paused()).for_each(|context| self.placer.reconsider(context));
        }
        if self.next_look.is_none() && busy().next().is_some() {
            self.next_look = after(self.pause);
        }
        if self.next_look.is_some() {
            self.station.is_dormant.store(false, SeqCst);
        }
        self.next_look
    }
}
