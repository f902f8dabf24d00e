//! A device's dealings with the scheduler: taking tasks, finishing them, and going idle.

use std::{sync::Arc, time::Duration};

use super::{
    access::TaskExtents,
    devices::{DeviceSet, DeviceWorker},
    place::{ContextPlan, DevicePlacer},
};
use crate::{
    base::{Error, Instant, after, now},
    schedule::{ContextList, ContextState, Filter, POLL_PERIOD, Placement, Ready, Scheduler, TaskGroup},
    task::{Needs, Retired},
};

/// While the cores have offload tasks queued, an idle device looks at them after a pause that doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

pub(crate) struct DeviceQueue<'a> {
    scheduler: &'a Scheduler,
    devices: &'a DeviceSet,
    placer: DevicePlacer<'a>,
    worker: &'a DeviceWorker,
    index: usize,
    /// The contexts, as of the registry's `epoch`.
    listed: ContextList,
    epoch: Option<u64>,
    /// The context to look into first. They take turns.
    cursor: usize,
    retired: Retired<TaskGroup>,
    /// The contexts that have yet to hear of tasks that it has finished.
    to_notify: Vec<Arc<ContextState>>,
    pause: Duration,
    next_look: Option<Instant>,
}

impl<'a> DeviceQueue<'a> {
    pub(super) fn new(scheduler: &'a Scheduler, index: usize) -> Self {
        let devices = DeviceSet::of(scheduler);
        Self {
            scheduler,
            devices,
            placer: DevicePlacer::of(scheduler),
            worker: devices.worker(index),
            index,
            listed: ContextList::default(),
            epoch: None,
            cursor: 0,
            retired: Retired::default(),
            to_notify: Vec::new(),
            pause: POLL_PERIOD,
            next_look: None,
        }
    }

    /// Claims a task that was placed on this device. Like a core, it checks that it is a member of the task's context
    /// only after taking the task.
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
            if scheduler.is_paused() || !task.context().has_device(self.worker.id()) {
                scheduler.queue_again(task);
                continue;
            }
            // Another thread may have the task from the moment that it is set aside.
            let booking = task.plan_mut().take_booking();
            if let Some(mut task) = task.acquire() {
                task.plan_mut().set_booking(booking);
                self.begin(&mut task);
                return Some(task);
            }
        }
        None
    }

    /// Books a task whose unfinished predecessors are enqueued here, if it belongs here and can be staged before they
    /// are over. Returns whether it did.
    pub(super) fn wants(&mut self, task: &mut Ready) -> bool {
        let (scheduler, context, extents) = (self.scheduler, task.share_context(), TaskExtents::of(task));
        let is_clear = || extents.need_no_write_back_from(self.worker.memory());
        // Only a task that is ready can ask for room in a budget.
        let must_ask = task.needs(Needs::INITIALISER) && task.owner().tracks(task);
        if must_ask || scheduler.is_paused() || context.is_closed() || !task.owner().is_healthy() || !is_clear() {
            return false;
        }
        let chosen = self.devices.choose(&context, task, &extents, Some(self.index));
        let Some(candidate) = chosen.filter(|chosen| chosen.device() == Some(self.index)) else {
            return false;
        };
        candidate.book(task);
        task.set_placement(Placement::Device);
        task.report_pushed();
        self.begin(task);
        true
    }

    fn begin(&mut self, task: &mut Ready) {
        task.plan_mut().start();
        self.scheduler.set_idle(self.worker.id(), false);
        (self.pause, self.next_look) = (POLL_PERIOD, None);
    }

    /// Gives a task whose predecessors have finished back to the other workers. If none can run it, it fails with this
    /// error.
    pub(super) fn decline(&mut self, mut task: Ready, error: Error) {
        let plan = task.plan_mut();
        if !plan.exclude_device(self.index) {
            plan.set_outcome(Err(error));
            task = task.mark_unrunnable();
        }
        self.scheduler.queue_again(task);
    }

    pub(super) fn finish(&mut self, mut task: Ready, outcome: Result<(), Error>, took: Option<Duration>) {
        let (scheduler, context, plan) = (self.scheduler, task.share_context(), task.plan_mut());
        if let Some(took) = took.filter(|_| outcome.is_ok()) {
            self.placer.learn(&context, plan, self.worker.class(), took);
        }
        plan.set_outcome(outcome);
        self.retired.prepare_for(&task);
        task.conclude_on(self.worker.id())
            .finish(Some(self.worker.id()), &mut self.retired, |successor| scheduler.queue(successor));
        if self.to_notify.iter().all(|known| known.id() != context.id()) {
            self.to_notify.push(context);
        }
    }

    /// Tells the flows and the contexts of the tasks that have finished.
    pub(super) fn flush(&mut self) {
        self.retired.clear();
        self.to_notify.drain(..).for_each(|context| self.scheduler.notify_waiters(&context));
    }

    /// Notes that the device has nothing to do, and returns when it should look again unasked.
    pub(super) fn go_idle(&mut self) -> Option<Instant> {
        let own = || self.listed.iter().filter(|context| context.has_device(self.worker.id()));
        if self.scheduler.set_idle(self.worker.id(), true) {
            own().for_each(|context| context.report_idle(self.worker.id()));
        }
        self.worker.set_dormant(true);
        let busy = || own().filter(|context| ContextPlan::of(context).core_load().has_queue());
        if self.next_look.is_some_and(|look| now() >= look) {
            self.next_look = None;
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            busy().filter(|_| !self.scheduler.is_paused()).for_each(|context| self.placer.reconsider(context));
        }
        if self.next_look.is_none() && busy().next().is_some() {
            self.next_look = after(self.pause);
        }
        if self.next_look.is_some() {
            self.worker.set_dormant(false);
        }
        self.next_look
    }
}
