//! A task that may have several bodies, as the scheduler and the engines see it.

use std::{
    any::{Any, TypeId},
    sync::Arc,
    time::Duration,
};

use smallvec::SmallVec;
use tasklane_core::{AccessMode, WorkerId};
use tasklane_devices::DeviceMut;

use super::{
    access::Operand,
    booking::Booking,
    devices::DeviceSet,
    model::{Class, Kind, Measure},
    place::DevicePlacer,
    stage::Stage,
};
use crate::{
    base::{Error, ErrorKind, Label},
    data::{DeviceMemory, footprint},
    graph::{Grant, touches},
    schedule::{Placement, Ready, Task, TaskGroup, running},
    task::{Fate, Job, Running},
};

/// A task's bodies and its grant, without their types.
pub(super) trait AnyBodies: Send {
    /// Runs the body for the cores. Returns how long that took, if it `is_timed`.
    fn run_on_core(&mut self, running: Running<'_>, is_timed: bool) -> Result<Option<Duration>, Error>;

    /// Runs the body for the driver whose queue this is. There is a buffer for each operand.
    fn launch(&mut self, queue: &dyn Any, memory: &DeviceMemory, buffers: &[DeviceMut<'_, u8>]) -> Result<(), Error>;

    /// Visits the accesses, in the order of their views.
    fn operands(&mut self, visit: &mut dyn FnMut(&mut dyn Operand));

    fn grant(&self) -> &dyn Grant;

    fn grant_mut(&mut self) -> &mut dyn Grant;
}

pub(super) struct Offer<B: ?Sized = dyn AnyBodies> {
    /// A runtime without devices gives none, and runs it as a plain task.
    terms: Option<Terms>,
    bodies: B,
}

impl<B> Offer<B> {
    pub(super) fn new(terms: Option<Terms>, bodies: B) -> Self {
        Self { terms, bodies }
    }
}

impl Offer {
    pub(super) fn terms(&mut self) -> &mut Terms {
        self.terms.as_mut().expect("only a task that has terms goes to the placer")
    }

    pub(super) fn operands(&mut self, visit: &mut dyn FnMut(&mut dyn Operand)) {
        self.bodies.operands(visit);
    }

    /// Enqueues its commands, on the buffers of a stage that is ready.
    pub(super) fn launch(&mut self, queue: &dyn Any, memory: &DeviceMemory, stage: &Stage) -> Result<(), Error> {
        self.bodies.launch(queue, memory, &stage.buffers(memory))
    }

    fn run_on_core(&mut self, group: &TaskGroup, running: Running<'_>) -> Result<(), Error> {
        if let Some(booking) = self.terms.as_mut().and_then(|terms| terms.booking.as_mut()) {
            booking.start();
        }
        let took = self.bodies.run_on_core(running, self.terms.is_some())?;
        if let Some((terms, took)) = self.terms.as_mut().zip(took) {
            let planner = DevicePlacer::of(group.scheduler());
            running::with_current_task(|task| planner.learn(task.context(), terms, Class::CPU, took));
        }
        Ok(())
    }
}

impl Job<TaskGroup> for Box<Offer> {
    fn run(&mut self, group: &TaskGroup, running: Running<'_>) -> Result<(), Error> {
        match self.terms.as_mut().and_then(|terms| terms.outcome.take()) {
            Some(outcome) => outcome,
            None => self.run_on_core(group, running),
        }?;
        self.bodies.grant_mut().conclude(running);
        Ok(())
    }

    fn resources<'a>(&'a self, visit: &mut dyn FnMut(&'a dyn Any, AccessMode)) {
        self.bodies.grant().touches(&mut |record, mode| visit(record, mode));
    }

    fn extension(&self) -> Option<&dyn Any> {
        Some(self)
    }

    fn extension_mut(&mut self) -> Option<&mut dyn Any> {
        Some(self)
    }
}

/// These are for a task that has [`Needs::PLACER`].
impl Ready {
    pub(super) fn offer(&mut self) -> &mut Offer {
        self.task_and_offer().1
    }

    fn task_and_offer(&mut self) -> (&Task, &mut Offer) {
        let (task, job) = self.parts();
        (task, job.extension_mut().and_then(|job| job.downcast_mut::<Box<Offer>>()).expect("it is an offer"))
    }

    /// Runs a part of the task that may call the user's code, so that this knows which task it is in.
    pub(super) fn inside<R>(&mut self, part: impl FnOnce(&mut Offer) -> R) -> R {
        let (task, offer) = self.task_and_offer();
        running::with_frame(task, None, || part(offer)).0
    }

    pub(super) fn terms(&self) -> &Terms {
        let offer = self.job().extension().and_then(|job| job.downcast_ref::<Box<Offer>>());
        offer.and_then(|offer| offer.terms.as_ref()).expect("it is an offer")
    }

    /// Marks it as one that any core can finish, since it will only fail.
    pub(super) fn abandon(self) -> Self {
        self.set_placement(Placement::Device);
        self.with_fate(Fate::Unrunnable)
    }

    /// Whether finishing it now would find that it is to be skipped or refused.
    pub(super) fn is_void(&self) -> bool {
        let (group, mut is_poisoned) = (self.owner(), false);
        if !group.is_healthy() {
            touches(self.job(), |record, _| is_poisoned |= group.check_poison(record).is_err());
        }
        is_poisoned || group.is_cancelled() || self.has_fate(Fate::PredecessorFailed) || self.refusal().is_some()
    }

    /// Whether it may be launched before these predecessors are known to have succeeded. One may yet fail, and then it
    /// should have been skipped. So it must change no datum that such a failure wouldn't poison anyway.
    pub(super) fn may_run_ahead_of(&self, predecessors: &[&dyn Job<TaskGroup>]) -> bool {
        let changes = |mode| matches!(mode, AccessMode::Write | AccessMode::Update);
        let poisons = |job: &dyn Job<TaskGroup>, key: usize| {
            let mut poisons = false;
            touches(job, |record, mode| poisons |= changes(mode) && record.key() == key);
            poisons
        };
        let mut is_safe = true;
        touches(self.job(), |record, mode| {
            is_safe &=
                record.is_made() && (!changes(mode) || predecessors.iter().all(|&job| poisons(job, record.key())));
        });
        is_safe
    }
}

/// Where a task can run, and what has become of it.
pub(crate) struct Terms {
    pub(super) kind: Arc<Kind>,
    /// Its flops, or else its bytes.
    pub(super) size: f64,
    pub(super) has_cpu: bool,
    /// A bit for each device that can run it.
    pub(super) devices: u64,
    pub(super) booking: Option<Booking>,
    /// Set once it has run on a device or can't run at all, for its job to report in place of running.
    pub(super) outcome: Option<Result<(), Error>>,
}

/// What a submitter has offered.
pub(crate) struct Proposal<'a> {
    pub(super) label: &'a Label,
    pub(super) flops: u64,
    pub(super) has_cpu: bool,
    pub(super) drivers: SmallVec<[(TypeId, &'static str); 2]>,
    /// The bytes of each buffer that it would need on a device.
    pub(super) buffers: SmallVec<[usize; 4]>,
    /// The index of a device, or else of a core.
    pub(super) tie: Option<Result<usize, WorkerId>>,
    /// A device's thread is waiting for it.
    pub(super) is_under_device: bool,
}

impl DeviceSet {
    /// Refuses a task that no worker of the runtime can run. It has no terms if the runtime has no devices.
    pub(super) fn negotiate(&self, task: &Proposal<'_>) -> Result<Option<Terms>, Error> {
        let bytes = task.buffers.iter().fold(0_usize, |sum, &bytes| sum.saturating_add(bytes));
        let need = task.buffers.iter().fold(0_usize, |sum, &bytes| sum.saturating_add(footprint(bytes)));
        let largest = task.buffers.iter().max().map_or(0, |&bytes| footprint(bytes));

        let is_free = |index| task.tie.is_none_or(|tie| tie == Ok(index)) && !task.is_under_device;
        let has_body =
            |memory: &DeviceMemory| task.drivers.iter().any(|&(driver, _)| driver == memory.device().driver_id());
        let memories = self.stations.iter().map(|station| &*station.memory).enumerate();
        let able = memories.filter(|&(index, memory)| is_free(index) && has_body(memory));
        let fits =
            |memory: &DeviceMemory| need <= memory.cap() && largest <= memory.device().properties().largest_buffer;
        let devices = able.clone().filter(|(_, memory)| fits(memory)).fold(0, |set, (index, _)| set | 1 << index);
        let has_cpu = task.has_cpu && task.tie.is_none_or(|tie| tie.is_err());

        if has_cpu || devices != 0 {
            let (measure, size) =
                if task.flops > 0 { (Measure::Flops, task.flops) } else { (Measure::Bytes, bytes as u64) };
            let kind = (!self.stations.is_empty()).then(|| self.models.task(task.label, measure));
            return Ok(kind.map(|kind| Terms {
                kind,
                size: size as f64,
                has_cpu,
                devices,
                booking: None,
                outcome: None,
            }));
        }
        let Some((_, memory)) = able.max_by_key(|(_, memory)| memory.cap()) else {
            return Err(self.explain_refusal(task));
        };
        let fault = match need <= memory.cap() {
            true => {
                format!(
                    "a buffer of {largest} bytes, and {memory} allows {}",
                    memory.device().properties().largest_buffer
                )
            }
            false => format!("{need} bytes of device memory at once, and the cap on {memory} is {}", memory.cap()),
        };
        Err(Error::new(ErrorKind::OutOfResources, format!("needs {fault}; split its data, or give it a CPU body")))
    }

    #[cold]
    fn explain_refusal(&self, task: &Proposal<'_>) -> Error {
        let names: Vec<_> = task.drivers.iter().map(|&(_, name)| name).collect();
        let message = match task.tie {
            _ if task.is_under_device => {
                "is inside a device's body, which must not wait for devices; give it a CPU body".into()
            }
            Some(tie) => {
                let worker = tie.map_or_else(|core| core, |index| self.stations[index].memory.worker());
                format!("is tied to {worker}, but has no body for it; add one, or choose another worker")
            }
            None => {
                let reasons = self.absences.iter().filter(|(driver, _)| names.contains(driver));
                let reasons: String = reasons.map(|(_, reason)| format!(" ({reason})")).collect();
                let names = names.join(" or ");
                format!("has a body only for {names}, and the runtime has no such device{reasons}; give it a CPU body")
            }
        };
        Error::new(ErrorKind::Unrunnable, message)
    }
}
