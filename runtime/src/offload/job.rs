//! The job of an offload task, as the scheduler and the engines see it.

use std::{any::Any, time::Duration};

use smallvec::SmallVec;
use tasklane_core::AccessMode;
use tasklane_devices::DeviceMut;

use super::{access::Operand, model::Class, place::DevicePlacer, plan::TaskPlan, stage::Stage};
use crate::{
    base::Error,
    data::DeviceMemory,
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

pub(super) struct OffloadJob<B: ?Sized = dyn AnyBodies> {
    /// It has none in a runtime without devices, which runs it as a plain task.
    plan: Option<TaskPlan>,
    bodies: B,
}

impl<B> OffloadJob<B> {
    pub(super) fn new(plan: Option<TaskPlan>, bodies: B) -> Self {
        Self { plan, bodies }
    }
}

impl OffloadJob {
    fn plan_mut(&mut self) -> &mut TaskPlan {
        self.plan.as_mut().expect("only a task that has a plan goes to the placer")
    }

    pub(super) fn operands(&mut self, visit: &mut dyn FnMut(&mut dyn Operand)) {
        self.bodies.operands(visit);
    }

    /// Enqueues its commands. It panics unless the stage is its own, and is ready.
    pub(super) fn launch(&mut self, queue: &dyn Any, memory: &DeviceMemory, stage: &Stage) -> Result<(), Error> {
        let buffers = stage.buffers(self, memory);
        self.bodies.launch(queue, memory, &buffers)
    }

    fn run_on_core(&mut self, group: &TaskGroup, running: Running<'_>) -> Result<(), Error> {
        if let Some(plan) = &mut self.plan {
            plan.start();
        }
        let took = self.bodies.run_on_core(running, self.plan.is_some())?;
        if let Some((plan, took)) = self.plan.as_mut().zip(took) {
            let placer = DevicePlacer::of(group.scheduler());
            running::with_current_task(|task| placer.learn(task.context(), plan, Class::CPU, took));
        }
        Ok(())
    }
}

impl Job<TaskGroup> for Box<OffloadJob> {
    fn run(&mut self, group: &TaskGroup, running: Running<'_>) -> Result<(), Error> {
        match self.plan.as_mut().and_then(TaskPlan::take_outcome) {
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

/// These are for a task that has `Needs::PLACER`.
impl Ready {
    pub(super) fn offload_job(&mut self) -> &mut OffloadJob {
        self.task_and_job().1
    }

    fn task_and_job(&mut self) -> (&Task, &mut OffloadJob) {
        let (task, job) = self.parts();
        let job = job.extension_mut().and_then(|job| job.downcast_mut::<Box<OffloadJob>>());
        (task, job.expect("it is an offload task"))
    }

    /// Runs a part of the task that may call the user's code, which can then find out which task it is in.
    pub(super) fn inside<R>(&mut self, part: impl FnOnce(&mut OffloadJob) -> R) -> R {
        let (task, job) = self.task_and_job();
        running::with_frame(task, None, || part(job)).0
    }

    pub(super) fn plan_mut(&mut self) -> &mut TaskPlan {
        self.offload_job().plan_mut()
    }

    pub(super) fn plan(&self) -> &TaskPlan {
        let job = self.job().extension().and_then(|job| job.downcast_ref::<Box<OffloadJob>>());
        job.and_then(|job| job.plan.as_ref()).expect("it is an offload task")
    }

    /// Marks it as one that any core can finish, since it will only fail.
    pub(super) fn mark_unrunnable(self) -> Self {
        self.set_placement(Placement::Device);
        self.with_fate(Fate::Unrunnable)
    }

    /// Whether finishing it now would find that it is to be skipped or refused.
    pub(super) fn will_be_skipped(&self) -> bool {
        let (group, mut is_poisoned) = (self.owner(), false);
        if !group.is_healthy() {
            touches(self.job(), |record, _| is_poisoned |= group.check_poison(record).is_err());
        }
        is_poisoned || group.is_cancelled() || self.has_fate(Fate::PredecessorFailed) || self.refusal().is_some()
    }

    /// Whether it may be launched before these predecessors are known to have succeeded. One may yet fail, and then it
    /// should have been skipped. So it must change no datum that such a failure wouldn't poison anyway.
    pub(super) fn may_launch_behind(&self, predecessors: &[&dyn Job<TaskGroup>]) -> bool {
        let mut are_made = true;
        touches(self.job(), |record, _| are_made &= record.is_made());
        let changed = changed_data(self.job());
        let poisons_all = |&job| {
            let poisoned = changed_data(job);
            changed.iter().all(|key| poisoned.binary_search(key).is_ok())
        };
        are_made && (changed.is_empty() || predecessors.iter().all(poisons_all))
    }
}

/// The keys of the data that a job writes or updates, in rising order.
fn changed_data(job: &dyn Job<TaskGroup>) -> SmallVec<[usize; 4]> {
    let mut keys = SmallVec::new();
    touches(job, |record, mode| {
        if matches!(mode, AccessMode::Write | AccessMode::Update) {
            keys.push(record.key());
        }
    });
    keys.sort_unstable();
    keys
}
