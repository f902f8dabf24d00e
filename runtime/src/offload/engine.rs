//! The thread that feeds one device.
//!
//! A task is *staged* while its data arrive, and then *flies* until its event is over. Tasks finish in the order in which
//! they flew. The engine sleeps on one parker, which transfers, events and the scheduler all ring.
//!
//! # Adoption
//!
//! Waiting for a kernel before launching its successor would idle the device for a round trip each time. But the queue is
//! in order, so a task whose only unfinished predecessors are flying here can be launched behind them: the engine *adopts*
//! it, if the policy would place it here anyway. It still finishes after them, and is reported as skipped if one fails.
//! [`Adoption`] finds such tasks.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Wake, Waker},
    time::Duration,
};

use tasklane_devices::{Device, Driver, Event, Queue};

use super::{
    access::Staging,
    devices::{DeviceSet, DeviceWorker},
    offer::Offer,
    queue::DeviceQueue,
    stage::{DeviceBlocks, Progress, Stage},
};
use crate::{
    base::{Error, ErrorKind, Instant, Parker, TraceNote, after, contain, now},
    data::AnyDevice,
    schedule::{POLL_PERIOD, Placement, Ready, Scheduler, TaskGroup, running},
    task::{Adoption, State},
};

/// Enough to hide the next tasks' copies behind a kernel, and few enough that an urgent task doesn't wait long.
const DEPTH: usize = 4;
/// Tiny tasks go deeper, up to this much work, so that one wake-up serves many.
const HORIZON: f64 = 1e-3;
const GREATEST_DEPTH: usize = 256;
/// Timing a task costs about a microsecond. So of those that are known to be quicker than this, one in a few is timed.
const QUICK: f64 = 20e-6;
const FEW: u32 = 16;

struct Staged {
    task: Ready,
    stage: Stage,
}

struct Flight<D: Driver> {
    task: Ready,
    _blocks: DeviceBlocks,
    /// None if it was never launched.
    event: Option<Event<D>>,
    outcome: Result<(), Error>,
    /// If it is being timed: when its body began, and what that took on the host.
    launching: Option<(Instant, Duration)>,
    seconds: f64,
    /// When it was launched, in a trace's ticks.
    launched: Option<u64>,
    is_watched: bool,
}

impl Wake for Parker<()> {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }
}

pub(crate) struct Engine<'a, D: Driver> {
    scheduler: &'a Scheduler,
    station: &'a DeviceWorker,
    queues: DeviceQueue<'a>,
    device: &'a Device<D>,
    /// Opened for the first task, so that a device which is never used costs nothing.
    queue: Option<Queue<D>>,
    staged: VecDeque<Staged>,
    flights: VecDeque<Flight<D>>,
    /// Kept for its capacity.
    spare: Stage,
    /// Chooses the quick tasks to time, so that no pattern of kinds hides one.
    dice: fastrand::Rng,
    /// The flights' predicted seconds.
    aloft: f64,
    last_landing: Instant,
    /// A task is waiting for blocks whose release rings no parker.
    is_short_of_room: bool,
    adoption: Adoption<TaskGroup>,
    /// How many of the flights the adoption has been shown.
    visited: usize,
}

impl<'a, D: Driver> Engine<'a, D> {
    fn new(scheduler: &'a Scheduler, index: usize, device: &'a Device<D>) -> Self {
        let (station, queues) = (&DeviceSet::of(scheduler).stations[index], DeviceQueue::new(scheduler, index));
        let (queue, staged, flights, aloft, is_short_of_room, adoption, visited) = Default::default();
        Self {
            scheduler,
            station,
            queues,
            device,
            queue,
            staged,
            flights,
            spare: Stage::default(),
            dice: fastrand::Rng::with_seed(0),
            aloft,
            last_landing: now(),
            is_short_of_room,
            adoption,
            visited,
        }
    }

    fn run(mut self) {
        running::become_device(self.station.memory.worker());
        let devices = DeviceSet::of(self.scheduler);
        while !devices.is_closed.load(SeqCst) {
            self.land();
            self.advance();
            while self.has_room() && self.take() {
                self.advance();
            }
            self.sleep();
        }
    }

    fn has_room(&self) -> bool {
        let depth = self.staged.len() + self.flights.len();
        depth < DEPTH || self.staged.len() < DEPTH && depth < GREATEST_DEPTH && self.aloft < HORIZON
    }

    /// Takes a task that was placed here, or else adopts one. Returns false if there is none.
    fn take(&mut self) -> bool {
        let memory = &self.station.memory;
        let Some(mut task) = self.queues.pop().or_else(|| self.adopt()) else { return false };
        if self.queue.is_none() {
            self.queue = self.device.queue().inspect_err(|error| memory.mark_lost(error)).ok();
        }
        if memory.is_lost() && task.state() != State::Adopted {
            self.scheduler.queue_again(task);
            return true;
        }
        let mut stage = mem::take(&mut self.spare);
        // SAFETY: the task came from the queue with its locks, or has been adopted. Its stage stays with it.
        let staging = unsafe { Staging::new(memory.worker()) };
        match if task.is_void() { Err(void()) } else { task.inside(|offer| stage.open(offer, staging)) } {
            Ok(()) => self.staged.push_back(Staged { task, stage }),
            Err(error) => self.ground(task, stage, error),
        }
        true
    }

    fn adopt(&mut self) -> Option<Ready> {
        for flight in self.flights.range(self.visited..).filter(|flight| flight.outcome.is_ok()) {
            // SAFETY: `land` clears the visits before it finishes any flight, and flights finish in order on this thread.
            unsafe { self.adoption.visit(&flight.task) };
        }
        self.visited = self.flights.len();
        self.adoption.adopt(|task, predecessors| task.may_run_ahead_of(predecessors) && self.queues.wants(task))
    }

    /// Moves every staged task on, and launches those whose data are there.
    fn advance(&mut self) {
        let (DeviceWorker { memory, parker, .. }, mut index) = (self.station, 0);
        self.is_short_of_room = false;
        while let Some(Staged { stage, task }) = self.staged.get_mut(index) {
            let progress = stage.advance(memory, parker);
            let is_full = matches!(progress, Ok(Progress::Full));
            task.set_placement(if is_full { Placement::AwaitingMemory } else { Placement::Device });
            // Nothing but this task holds memory, so the driver has less than the cap promised.
            let is_hopeless =
                is_full && index == 0 && self.flights.is_empty() && stage.bytes().0 == memory.usage().live;
            if matches!(progress, Ok(Progress::Waiting | Progress::Full)) && !is_hopeless {
                self.is_short_of_room = is_full;
                if !stage.has_blocks() {
                    return;
                }
                index += 1;
                continue;
            }
            let Some(Staged { task, stage }) = self.staged.remove(index) else { return };
            task.set_placement(Placement::Device);
            match progress {
                Err(error) => self.ground(task, stage, error),
                Ok(_) if is_hopeless => self.give_up(task, stage),
                Ok(_) if task.is_void() => self.ground(task, stage, void()),
                Ok(_) => self.launch(task, stage),
            }
        }
    }

    /// Leaves a task to the other workers, or to fail if there are none.
    fn give_up(&mut self, mut task: Ready, stage: Stage) {
        let (memory, (_, bytes)) = (&self.station.memory, stage.bytes());
        drop(stage);
        let message =
            format!("needs {bytes} bytes of device memory at once, and {memory} has less free; split its data");
        task.offer().operands(&mut |operand| operand.set_down(memory.worker()));
        self.queues.decline(task, Error::new(ErrorKind::OutOfResources, message));
    }

    fn launch(&mut self, mut task: Ready, mut stage: Stage) {
        let (memory, queue) = (&self.station.memory, self.queue.as_ref().expect("a task is staged only with a queue"));
        let task_error = |error| memory.task_error(format_args!("failed on"), error);
        task.set_placement(Placement::Launched);
        task.report_popped(memory.worker());
        let launched = self.scheduler.trace().map(|trace| trace.ticks());
        let booking = task.offer().terms().booking.as_ref();
        let (seconds, is_trial) = booking.map_or((0.0, false), |booking| (booking.seconds(), booking.is_trial()));
        let began = (seconds > QUICK || is_trial || self.dice.u32(..FEW) == 0).then(now);
        let body = |offer: &mut Offer| contain(|| offer.launch(queue, memory, &stage));
        let outcome =
            began.map_or(Ok(()), |_| queue.start_clock().map_err(task_error)).and_then(|()| task.inside(body));
        // Also after a failure, since the body may have enqueued something first.
        let event = queue.mark().map_err(task_error);
        stage.commit(outcome.is_ok());
        task.offer().operands(&mut |operand| operand.set_down(memory.worker()));
        let outcome = outcome.and(event.as_ref().map(drop).map_err(Error::clone));
        let (event, launching, _blocks) = (event.ok(), began.map(|began| (began, now() - began)), stage.clear());
        self.flights.push_back(Flight {
            task,
            _blocks,
            event,
            outcome,
            launching,
            seconds,
            launched,
            is_watched: false,
        });
        (self.aloft, self.spare) = (self.aloft + seconds, stage);
    }

    /// Lines up a task that won't be launched. It may have been adopted, and so must finish behind the flights.
    fn ground(&mut self, task: Ready, mut stage: Stage, error: Error) {
        let (event, launching, seconds, launched, is_watched) = Default::default();
        self.flights.push_back(Flight {
            task,
            _blocks: stage.clear(),
            event,
            outcome: Err(error),
            launching,
            seconds,
            launched,
            is_watched,
        });
    }

    /// Finishes the flights that are over.
    fn land(&mut self) {
        let (memory, before) = (&self.station.memory, self.flights.len());
        self.adoption.clear();
        self.visited = 0;
        while let Some(ended) =
            self.flights.front().and_then(|flight| flight.event.as_ref().map_or(Some(Ok(())), Event::outcome))
            && let Some(Flight { task, event, outcome, launching, seconds, launched, _blocks, .. }) =
                self.flights.pop_front()
        {
            drop(_blocks);
            let outcome = outcome.and(ended.map_err(|error| memory.task_error(format_args!("failed on"), error)));
            // A body that marks the queue itself stops the clock. And a device is no quicker than its launches.
            let took = launching.zip(event).map(|((began, launching), event)| {
                event.elapsed().unwrap_or_else(|| now() - began.max(self.last_landing)).max(launching)
            });
            self.aloft = if self.flights.is_empty() { 0.0 } else { self.aloft - seconds };
            if let Some(trace) = self.scheduler.trace() {
                let (task, launched) =
                    ((task.owner().id(), task.sequence()), launched.unwrap_or_else(|| trace.ticks()));
                let (seconds, failed) = (took.map_or(seconds, |took| took.as_secs_f64()), outcome.is_err());
                trace.note(TraceNote::RanOnDevice { worker: memory.worker(), task, launched, seconds, failed });
            }
            self.queues.finish(task, outcome, took);
        }
        if self.flights.len() < before {
            self.last_landing = now();
        }
        self.queues.flush();
    }

    fn sleep(&mut self) {
        let mut deadline = self.is_short_of_room.then(|| after(POLL_PERIOD)).flatten();
        if self.flights.front().is_some_and(|flight| flight.event.is_none()) {
            return;
        } else if !self.flights.is_empty() {
            // The wake-up comes when half of a deep pipeline is over, and otherwise with its first flight.
            let mut work = 0.0;
            let quick = self.flights.iter().take(self.flights.len() / 2).take_while(|flight| {
                work += flight.seconds;
                work < HORIZON / 2.0 && flight.event.is_some() && !flight.is_watched
            });
            let index = quick.count().saturating_sub(usize::from(work >= HORIZON / 2.0));
            let index = self.flights.range(..=index).rposition(|flight| flight.event.is_some()).unwrap_or(0);
            let flight = &mut self.flights[index];
            if let Some(event) = flight.event.as_mut().filter(|_| !mem::replace(&mut flight.is_watched, true)) {
                let waker = Waker::from(self.station.parker.clone());
                if std::pin::Pin::new(event).poll(&mut std::task::Context::from_waker(&waker)).is_ready() {
                    return;
                }
            }
            if index > 0 {
                // The predictions may be wrong, and the first flight's successors mustn't wait for a long one.
                deadline = deadline.or(after((2 * POLL_PERIOD).max((now() - self.last_landing) / 2)));
            }
        } else if self.staged.is_empty() {
            deadline = self.queues.rest();
            self.last_landing = now();
        }
        self.station.parker.park(deadline);
    }
}

/// Stands in for the verdict that finishing the task will reach again.
fn void() -> Error {
    Error::new(ErrorKind::Cancelled, "was cancelled")
}

/// A device that can be a worker. Its engine gets the driver's type back, and so makes no dynamic call to it.
pub(crate) trait WorkerDevice: AnyDevice {
    fn run_engine(&self, scheduler: &Scheduler, index: usize);
}

impl<D: Driver> WorkerDevice for Device<D> {
    fn run_engine(&self, scheduler: &Scheduler, index: usize) {
        Engine::new(scheduler, index, self).run();
    }
}
