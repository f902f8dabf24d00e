//! Queueing an offload task for its context's cores or for one of its devices.
//!
//! The choice is made when the task becomes ready, so that the copies of its data can start. It isn't final: until a
//! worker takes the task, a *replan* may take it back and choose again. That happens when the members change, when a
//! measurement contradicts the model, and when a device sits idle beside the cores' queue.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use tasklane_core::WorkerId;

use super::{access::TaskExtents, booking::BookedWork, devices::DeviceSet, model::Class, plan::TaskPlan};
use crate::{
    base::{Error, ErrorKind, Instant, Mutex, now},
    data::DeviceMemory,
    schedule::{ContextState, POLL_PERIOD, Placement, Placer, Ready, Scheduler},
    task::{Fate, Needs},
};

/// Replans that can wait take at most one part in this many of a core.
const REPLAN_SHARE: u32 = 50;
/// Trials may have the whole queue replanned this many times in a row, which serves a few kinds of task on a few classes
/// of worker. After that, each finished task pays for placing one again, since every task may be of a new kind.
const PROMPT_REPLANS: u64 = 16;

/// What the placer keeps for each context.
pub(super) struct ContextPlan {
    core_load: Arc<BookedWork>,
    next_replan: Mutex<Instant>,
    /// How many tasks the replans after trials have placed again, less those that have finished since.
    replan_debt: Mutex<u64>,
}

impl Default for ContextPlan {
    fn default() -> Self {
        Self { core_load: Arc::default(), next_replan: Mutex::new(now()), replan_debt: Mutex::new(0) }
    }
}

impl ContextPlan {
    pub(super) fn of(context: &ContextState) -> &Self {
        context.placer_state()
    }

    /// The offload tasks that are booked on its cores.
    pub(super) fn core_load(&self) -> &Arc<BookedWork> {
        &self.core_load
    }

    /// Counts a replan of this many queued tasks. Returns false, and counts nothing, if there have been too many.
    fn charge_replan(&self, tasks: u64) -> bool {
        let mut debt = self.replan_debt.lock();
        let is_allowed = *debt <= PROMPT_REPLANS * tasks.max(PROMPT_REPLANS);
        *debt += if is_allowed { tasks } else { 0 };
        is_allowed
    }

    fn count_finished_task(&self) {
        let mut debt = self.replan_debt.lock();
        *debt = debt.saturating_sub(1);
    }
}

/// A runtime's devices, with its scheduler.
#[derive(Clone, Copy)]
pub(crate) struct DevicePlacer<'a> {
    scheduler: &'a Scheduler,
    devices: &'a DeviceSet,
}

impl Placer for DeviceSet {
    fn place(&self, scheduler: &Scheduler, task: Ready) -> Option<Ready> {
        DevicePlacer { scheduler, devices: self }.place(task)
    }

    fn replan(&self, scheduler: &Scheduler, context: &ContextState) {
        if !self.workers().is_empty() {
            DevicePlacer { scheduler, devices: self }.replan(context);
        }
    }

    fn resume(&self) {
        self.unpark();
    }

    fn memory_use(&self) -> String {
        self.fullness()
    }
}

impl<'s> DevicePlacer<'s> {
    pub(crate) fn of(scheduler: &'s Scheduler) -> Self {
        Self { scheduler, devices: DeviceSet::of(scheduler) }
    }

    /// Queues a task for a device, or gives it back for the cores.
    fn place(&self, mut task: Ready) -> Option<Ready> {
        let (context, epoch) = (task.share_context(), self.scheduler.contexts_epoch());

        task.plan_mut().set_booking(None);
        if task.has_fate(Fate::Unrunnable) {
            return Some(task);
        } else if context.has_ended() {
            return Some(task.with_fate(Fate::ContextDeleted).mark_unrunnable());
        }
        let extents = TaskExtents::of(&task);
        let Some(candidate) = self.devices.choose(&context, &task, &extents, None) else {
            let (has_cpu, devices) = (task.plan().has_cpu(), task.plan().devices());
            let memories = || self.devices.among(devices).map(|(_, worker)| worker.memory());
            if !has_cpu && memories().all(|memory| memory.is_lost()) {
                let lost = |memory: &Arc<DeviceMemory>| {
                    Some(memory.task_error(format_args!("can't run, after the loss of"), memory.loss()?.clone()))
                };
                let unrunnable = || Error::new(ErrorKind::Unrunnable, "has no worker left that can run it");
                task.plan_mut().set_outcome(Err(memories().find_map(lost).unwrap_or_else(unrunnable)));
                return Some(task.mark_unrunnable());
            } else if context.is_closed() {
                return Some(task.with_fate(Fate::ContextDeleted).mark_unrunnable());
            }
            task.set_placement(Placement::Stranded);
            context.stranded().push(task);
            self.scheduler.wake_waiters();
            // If the members changed after the choice, their replan may have missed this task.
            if self.scheduler.contexts_epoch() != epoch {
                self.replan(&context);
            }
            return None;
        };

        candidate.book(&mut task);
        let Some(index) = candidate.device() else {
            // A user's policy keeps what it is given, so no idle device can take the task over.
            let able = if context.has_own_policy() { 0 } else { self.devices.able_devices(&context, task.plan()) };
            task.set_placement(if able == 0 { Placement::Cores } else { Placement::Device });
            self.devices.among(able).for_each(|(_, worker)| worker.alert());
            extents.prefetch(&task, None);
            return Some(task);
        };
        let worker = self.devices.worker(index);
        task.set_placement(Placement::Device);
        extents.prefetch(&task, Some(worker.memory()));
        context.placed_on(index).push(task);
        worker.parker().unpark();
        None
    }

    /// Takes back a context's queued offload tasks, and places them again.
    fn replan(&self, context: &ContextState) {
        let plan = ContextPlan::of(context);
        let began = now();
        // Keeps the cores' load from emptying, and so from forgetting how long they have been stalled.
        let _placeholder = plan.core_load.has_queue().then(|| plan.core_load.book(i32::MIN, 0.0, None));
        let queues = context.placer_backlogs();
        let mut tasks: Vec<_> = queues.flat_map(|backlog| backlog.extract(|task| task.needs(Needs::PLACER))).collect();
        tasks.iter_mut().for_each(|task| task.plan_mut().set_booking(None));
        tasks.sort_by_key(|task| (Reverse(task.priority()), task.sequence()));
        tasks.into_iter().for_each(|task| self.scheduler.queue_again(task));
        *plan.next_replan.lock() = began + (REPLAN_SHARE * (now() - began)).max(POLL_PERIOD);
    }

    /// Replans, unless that was done a moment ago.
    pub(super) fn reconsider(&self, context: &ContextState) {
        if *ContextPlan::of(context).next_replan.lock() <= now() {
            self.replan(context);
        }
    }

    /// Ends a task's booking, and learns from its time.
    pub(super) fn learn(&self, context: &ContextState, plan: &mut TaskPlan, class: Class, took: Duration) {
        let (seconds, Some(booking)) = (took.as_secs_f64(), plan.take_booking()) else { return };
        let before = plan.forecast(class).seconds;
        plan.record(class, seconds);
        let (is_trial, booked) = (booking.is_trial(), booking.seconds());
        drop(booking);
        let is_far = |expected: f64| seconds.max(expected) > 2.0 * seconds.min(expected);
        let (context_plan, is_news) = (ContextPlan::of(context), is_trial && before.is_none_or(is_far));
        context_plan.count_finished_task();
        if is_news && context_plan.charge_replan(context.ready()) {
            self.replan(context);
        } else if is_news || is_far(booked) {
            self.reconsider(context);
        }
    }

    /// Whether a context has a ready task that this worker could run.
    pub(crate) fn has_work_for(&self, context: &ContextState, worker: WorkerId) -> bool {
        let device = self.scheduler.device_index(worker);
        let suits = |task: &Ready| match device {
            Some(index) => task.needs(Needs::PLACER) && task.plan().devices() >> index & 1 == 1,
            None => !task.needs(Needs::PLACER) || task.plan().has_cpu(),
        };
        device.is_none() && context.has_work_for_cores()
            || context.placer_backlogs().any(|backlog| backlog.has_tasks() && backlog.any(suits))
    }
}
