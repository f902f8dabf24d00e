//! Choosing between a context's cores and each of its devices, for a task that is an offer.
//!
//! The choice is made when the task becomes ready, so that its data can set off. It isn't final: until a worker takes the
//! task, a *replan* may take it back and choose again. That happens when the members change, when a measurement belies
//! the model, and when a device sits idle beside the cores' queue.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use smallvec::SmallVec;
use tasklane_core::{AccessMode, WorkerId};

use super::{
    access::{self, Sites},
    booking::BookedWork,
    devices::DeviceSet,
    model::{Class, Trial},
    offer::Terms,
};
use crate::{
    base::{Builtin, Direction, Error, ErrorKind, Instant, Mutex, now},
    data::{DeviceMemory, Extent, PinnedBlock},
    schedule::{ContextState, POLL_PERIOD, Placement, Placer, Ready, Scheduler, draw},
    task::{Fate, Needs},
};

/// What a task is booked at while nothing is known about it.
const GUESS: f64 = 1e-3;
/// Replans that can wait take at most one part in this many of a core.
const REPLAN_THRIFT: u32 = 50;

/// What the placer keeps for each context.
pub(super) struct ContextPlan {
    pub(super) cores: Arc<BookedWork>,
    next_replan: Mutex<Instant>,
}

impl Default for ContextPlan {
    fn default() -> Self {
        Self { cores: Arc::default(), next_replan: Mutex::new(now()) }
    }
}

impl ContextPlan {
    pub(super) fn of(context: &ContextState) -> &Self {
        context.placer_state()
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
        if !self.stations.is_empty() {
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

/// What it would mean to run a task in one place.
pub(crate) struct Bid<'a> {
    /// None for the cores.
    pub(super) device: Option<usize>,
    load: &'a Arc<BookedWork>,
    class: Class,
    seats: usize,
    /// Seconds of computing, if they are known, and of copying.
    running: Option<f64>,
    copying: f64,
    is_trial: bool,
}

impl Bid<'_> {
    pub(super) fn book(&self, task: &mut Ready) {
        let (priority, terms) = (task.priority(), task.offer().terms());
        let trial = self.is_trial.then(|| Trial::begin(&terms.kind, self.class));
        // Copies overlap the tasks before it, so the slower of the two sets the pace.
        terms.booking = Some(self.load.book(priority, self.running.unwrap_or(GUESS).max(self.copying), trial));
    }
}

/// Starts the copies that a ready task will need on a node, or on the host. It evicts nothing for them.
pub(crate) fn prefetch(sites: Sites, memory: Option<&Arc<DeviceMemory>>) {
    for (extent, mode) in sites.into_iter().filter(|&(_, mode)| mode != AccessMode::Commute) {
        let Some(memory) = memory else {
            extent.start_copy_to_host(mode);
            continue;
        };
        // The last quarter is left for the tasks whose turn has come.
        let fresh = || memory.allocate(extent.bytes(), memory.cap() / 4 * 3).ok().flatten();
        if mode != AccessMode::Write
            && let Some(PinnedBlock { block, is_settled: false }) =
                extent.pin(memory, mode, None).or_else(|| extent.pin(memory, mode, Some(fresh()?)))
        {
            _ = extent.fill(&block, mode);
        }
    }
}

impl<'s> DevicePlacer<'s> {
    pub(crate) fn of(scheduler: &'s Scheduler) -> Self {
        Self { scheduler, devices: DeviceSet::of(scheduler) }
    }

    /// The devices of a context that could run a task.
    fn able_devices(&self, context: &ContextState, terms: &Terms) -> u64 {
        let members =
            self.devices.among(terms.devices).filter(|(_, station)| context.has_device(station.memory.worker()));
        members.filter(|(_, station)| !station.memory.is_lost()).fold(0, |set, (index, _)| set | 1 << index)
    }

    /// Where the context's policy puts a task. One that follows the flights of a device can start `behind` them there, and
    /// elsewhere only once they are known to be over.
    pub(super) fn choose<'a>(
        &'a self,
        context: &'a ContextState,
        task: &Ready,
        sites: &Sites,
        behind: Option<usize>,
    ) -> Option<Bid<'a>> {
        let (plan, terms) = (ContextPlan::of(context), task.terms());
        let cores = if terms.has_cpu { context.core_count() } else { 0 };
        let bid = |device: Option<usize>, sites: &[(Extent, AccessMode)]| {
            let station = device.map(|index| &self.devices.stations[index]);
            let memory = station.map(|station| &*station.memory);
            let (load, class, seats) = station.map_or((&plan.cores, Class::CPU, cores), |it| (&it.load, it.class, 1));
            let forecast = terms.kind.forecast(class, terms.size);
            let copying = sites.iter().map(|(extent, mode)| extent.copy_seconds(memory, *mode)).sum::<f64>();
            let is_trial = forecast.seconds.unwrap_or(0.0) + copying < forecast.trial_budget;
            Bid { device, load, class, seats, running: forecast.seconds, copying, is_trial }
        };
        let devices = self.able_devices(context, terms);
        if devices.count_ones() + u32::from(cores > 0) <= 1 {
            // With no choice to make, the copies of a task that is next in a chain aren't worth weighing.
            let (device, sites) =
                ((devices != 0).then(|| devices.ilog2() as usize), if behind.is_some() { &[][..] } else { sites });
            return (cores > 0 || device.is_some()).then(|| Bid { is_trial: false, ..bid(device, sites) });
        }
        let mut bids = SmallVec::<[_; 4]>::new();
        (cores > 0).then(|| bids.push(bid(None, sites)));
        self.devices.among(devices).for_each(|(index, _)| bids.push(bid(Some(index), sites)));

        // Cores that are lent, or busy with plain tasks, can hold no trial. Unless the models can weigh that delay, any
        // idle device is better.
        if cores > 0 && plan.cores.is_stalled(GUESS, cores) {
            let is_blind = context.policy() != Builtin::EarliestFinish || bids[0].running.is_none();
            bids[0].is_trial = false;
            if is_blind && bids[1..].iter().any(|bid| bid.load.tasks_before(i32::MIN) == 0) {
                bids.remove(0);
            }
        }

        let priority = task.priority();
        let least = |cost: &dyn Fn(&Bid<'_>) -> Option<f64>| {
            let costs = bids.iter().enumerate().filter_map(|(index, bid)| Some((index, cost(bid)?)));
            costs.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
        };
        let shortest_queue = || least(&|bid| Some((bid.load.tasks_before(priority) / bid.seats) as f64));
        let index = match context.policy() {
            Builtin::EarliestFinish => {
                let (now, leader) = (now(), behind.map(|index| &self.devices.stations[index]));
                let earliest = leader.map_or(0.0, |leader| {
                    leader.load.wait(i32::MAX, 1, now) + leader.memory.predict(Direction::Out, 0)
                });
                let finish = |bid: &Bid<'_>| {
                    let wait = bid.load.wait(priority, bid.seats, now);
                    Some(bid.running? + bid.copying + if bid.device == behind { wait } else { wait.max(earliest) })
                };
                // While the first trials are out, the cores are the place from which moving on costs nothing.
                let on_cores = bids.iter().position(|bid| bid.device.is_none());
                bids.iter().position(|bid| bid.is_trial).or_else(|| least(&finish)).or(on_cores).or_else(shortest_queue)
            }
            Builtin::Shuffle { seed } => Some(draw(!seed, task.sequence()) as usize % bids.len()),
            _ => shortest_queue(),
        };
        let bid = bids.swap_remove(index?);
        Some(Bid { is_trial: bid.is_trial && context.policy() == Builtin::EarliestFinish, ..bid })
    }

    /// Queues an offer for a device, or gives it back for the cores.
    fn place(&self, mut task: Ready) -> Option<Ready> {
        let (context, epoch) = (task.share_context(), self.scheduler.contexts_epoch());

        task.offer().terms().booking = None;
        if task.has_fate(Fate::Unrunnable) {
            return Some(task);
        } else if context.has_ended() {
            return Some(task.with_fate(Fate::ContextDeleted).abandon());
        }
        let sites = access::sites(&task);
        let Some(bid) = self.choose(&context, &task, &sites, None) else {
            let (has_cpu, devices) = (task.terms().has_cpu, task.terms().devices);
            let memories = || self.devices.among(devices).map(|(_, station)| &station.memory);
            if !has_cpu && memories().all(|memory| memory.is_lost()) {
                let lost = |memory: &Arc<DeviceMemory>| {
                    Some(memory.task_error(format_args!("can't run, after the loss of"), memory.loss()?.clone()))
                };
                let unrunnable = || Error::new(ErrorKind::Unrunnable, "has no worker left that can run it");
                task.offer().terms().outcome = Some(Err(memories().find_map(lost).unwrap_or_else(unrunnable)));
                return Some(task.abandon());
            } else if context.is_closed() {
                return Some(task.with_fate(Fate::ContextDeleted).abandon());
            }
            task.set_placement(Placement::Stranded);
            context.stranded().push(task);
            self.scheduler.wake_waiters();
            // A change since the choice may have found the list without it.
            if self.scheduler.contexts_epoch() != epoch {
                self.replan(&context);
            }
            return None;
        };

        bid.book(&mut task);
        let Some(index) = bid.device else {
            // A user's policy keeps what it is given, so no device can come to the rescue.
            let rescuers = if context.has_own_policy() { 0 } else { self.able_devices(&context, task.terms()) };
            task.set_placement(if rescuers == 0 { Placement::Cores } else { Placement::Device });
            self.devices.among(rescuers).for_each(|(_, station)| station.alert());
            prefetch(sites, None);
            return Some(task);
        };
        let station = &self.devices.stations[index];
        task.set_placement(Placement::Device);
        prefetch(sites, Some(&station.memory));
        context.placed_on(index).push(task);
        station.parker.unpark();
        None
    }

    /// Takes back a context's queued offers, and places them again.
    fn replan(&self, context: &ContextState) {
        let plan = ContextPlan::of(context);
        let began = now();
        // Keeps the cores' load from emptying, and so from forgetting how long they have been stalled.
        let _placeholder = plan.cores.has_queue().then(|| plan.cores.book(i32::MIN, 0.0, None));
        let queues = context.placer_backlogs();
        let mut tasks: Vec<_> = queues.flat_map(|backlog| backlog.extract(|task| task.needs(Needs::PLACER))).collect();
        tasks.iter_mut().for_each(|task| task.offer().terms().booking = None);
        tasks.sort_by_key(|task| (Reverse(task.priority()), task.sequence()));
        tasks.into_iter().for_each(|task| self.scheduler.queue_again(task));
        *plan.next_replan.lock() = began + (REPLAN_THRIFT * (now() - began)).max(POLL_PERIOD);
    }

    /// Replans, unless that was done a moment ago.
    pub(super) fn reconsider(&self, context: &ContextState) {
        if *ContextPlan::of(context).next_replan.lock() <= now() {
            self.replan(context);
        }
    }

    /// Ends an offer's booking, and learns from its time.
    pub(super) fn learn(&self, context: &ContextState, terms: &mut Terms, class: Class, took: Duration) {
        let (seconds, Some(booking)) = (took.as_secs_f64(), terms.booking.take()) else { return };
        let before = terms.kind.forecast(class, terms.size).seconds;
        terms.kind.record(class, terms.size, seconds);
        let (is_trial, booked) = (booking.is_trial(), booking.seconds());
        drop(booking);
        let is_far = |expected: f64| seconds.max(expected) > 2.0 * seconds.min(expected);
        if is_trial && before.is_none_or(is_far) {
            self.replan(context);
        } else if is_far(booked) {
            self.reconsider(context);
        }
    }

    /// Whether a context has a ready task that this worker could run.
    pub(crate) fn has_work_for(&self, context: &ContextState, worker: WorkerId) -> bool {
        let device = self.scheduler.device_index(worker);
        let suits = |task: &Ready| match device {
            Some(index) => task.needs(Needs::PLACER) && task.terms().devices >> index & 1 == 1,
            None => !task.needs(Needs::PLACER) || task.terms().has_cpu,
        };
        device.is_none() && context.has_work_for_cores()
            || context.placer_backlogs().any(|backlog| backlog.has_tasks() && backlog.any(suits))
    }
}
