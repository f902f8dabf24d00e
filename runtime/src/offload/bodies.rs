//! Submitting a task that has a body for each of several kinds of worker.
//!
//! The bodies and the grant live for the flow's `'s`. They forget that when they become a job, which the flow waits for.

use std::{
    any::{Any, TypeId},
    fmt, mem,
    time::Duration,
};

use smallvec::SmallVec;
use tasklane_devices as devices;
use tasklane_devices::{DeviceMut, Driver, Queue};

use super::{
    access::{DeviceAccess, DeviceView, Operand},
    devices::DeviceSet,
    job::{AnyBodies, OffloadJob},
    plan::Requirements,
};
use crate::{
    base::{BoxError, Error, now},
    data::DeviceMemory,
    flow::{Submission, TaskBuilder, TaskId},
    graph::{Grant, View, views},
    schedule::Placement,
    task::Running,
};

type CpuBody<'s, A> = Box<dyn for<'a> FnOnce(<A as View<'a>>::Out) -> Result<(), BoxError> + Send + 's>;
/// It is given the `Queue` of its own driver.
type DeviceBody<'s, A> =
    Box<dyn for<'a> FnOnce(&'a dyn Any, <A as DeviceView<'a>>::Out) -> Result<(), devices::Error> + Send + 's>;

struct BodySet<'s, A: DeviceAccess<'s>> {
    cpu: Option<CpuBody<'s, A>>,
    devices: SmallVec<[(TypeId, &'static str, DeviceBody<'s, A>); 2]>,
}

/// A task with a body for each of several kinds of worker, of which the runtime runs one. They must all have the same
/// effect, and their data must be [plain](devices::Pod).
///
/// A device's body only enqueues commands on the queue that it is given. The task is over when they are.
///
/// ```
/// # #[cfg(feature = "opencl")] {
/// use tasklane::{Runtime, devices::Program};
///
/// let program = Program::new("kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }");
/// let mut xs = [1.0_f32, 2.0];
/// Runtime::new()?.scope(|flow| {
///     flow.task(flow.data(&mut xs[..]).update())
///         .cpu(|x| x.iter_mut().for_each(|x| *x *= 2.0))
///         // SAFETY: each work-item changes one element of `x`.
///         .opencl(|queue, x| unsafe { queue.launch(&program, "twice", x.len(), &[&x]) })
///         .submit();
/// })?;
/// assert_eq!(xs, [2.0, 4.0]);
/// # }
/// # Ok::<(), tasklane::Error>(())
/// ```
#[must_use = "nothing is submitted until `submit` is called"]
pub struct Bodies<'f, 's, A: DeviceAccess<'s>> {
    builder: TaskBuilder<'f, 's, A>,
    set: BodySet<'s, A>,
}

/// The methods that add a body, which a task builder has too.
macro_rules! adders {
    () => {
        /// Gives it a body for the CPU's cores.
        pub fn cpu(self, body: impl for<'a> FnOnce(<A as View<'a>>::Out) + Send + 's) -> Bodies<'f, 's, A> {
            self.try_cpu(move |arguments| {
                body(arguments);
                Ok(())
            })
        }

        /// [`cpu`](Self::cpu) for a body that can fail.
        pub fn try_cpu(
            self,
            body: impl for<'a> FnOnce(<A as View<'a>>::Out) -> Result<(), BoxError> + Send + 's,
        ) -> Bodies<'f, 's, A> {
            let mut bodies = self.into_bodies();
            bodies.set.cpu = Some(Box::new(body));
            bodies
        }

        /// Gives it a body for OpenCL devices.
        #[cfg(feature = "opencl")]
        pub fn opencl(
            self,
            body: impl for<'a> FnOnce(&'a Queue<devices::opencl::OpenCl>, <A as DeviceView<'a>>::Out) -> Result<(), devices::Error> + Send + 's,
        ) -> Bodies<'f, 's, A> {
            self.on(body)
        }

        /// Gives it a body for CUDA devices. The device's context is current while that runs.
        #[cfg(feature = "cuda")]
        pub fn cuda(
            self,
            body: impl for<'a> FnOnce(&'a Queue<devices::cuda::Cuda>, <A as DeviceView<'a>>::Out) -> Result<(), devices::Error> + Send + 's,
        ) -> Bodies<'f, 's, A> {
            self.on(body)
        }

        /// Gives it a body for the devices of any one driver, in place of an earlier one.
        pub fn on<D: Driver>(
            self,
            body: impl for<'a> FnOnce(&'a Queue<D>, <A as DeviceView<'a>>::Out) -> Result<(), devices::Error> + Send + 's,
        ) -> Bodies<'f, 's, A> {
            let mut bodies = self.into_bodies();
            let body: DeviceBody<'s, A> =
                Box::new(move |queue, arguments| body(queue.downcast_ref().expect("it was chosen by its driver"), arguments));
            bodies.set.devices.retain(|(driver, ..)| *driver != TypeId::of::<D>());
            bodies.set.devices.push((TypeId::of::<D>(), D::NAME, body));
            bodies
        }
    };
}

impl<'f, 's, A: DeviceAccess<'s>> TaskBuilder<'f, 's, A> {
    adders!();

    fn into_bodies(self) -> Bodies<'f, 's, A> {
        Bodies { builder: self, set: BodySet { cpu: None, devices: SmallVec::new() } }
    }
}

impl<'f, 's, A: DeviceAccess<'s>> Bodies<'f, 's, A> {
    adders!();

    fn into_bodies(self) -> Self {
        self
    }

    /// Submits the task. It fails at once if no worker of the runtime has a body, or room for its data.
    pub fn submit(self) -> TaskId {
        let Self { builder, set } = self;
        let (has_cpu, drivers) =
            (set.cpu.is_some(), set.devices.iter().map(|&(driver, name, _)| (driver, name)).collect());
        let check = |task: Submission<'_>, grant: &mut A::Grant| {
            let mut buffers = SmallVec::<[_; 4]>::new();
            A::operands(grant, &mut |operand| buffers.push(operand.buffer()));
            buffers.sort_unstable();
            buffers.dedup_by(|a, b| a == b && a.1.is_some());

            let Submission { submitter, graph, uses, label, flops, tie } = task;
            let (flow, buffers) = (submitter.group(), buffers.into_iter().map(|(bytes, _)| bytes).collect());
            tie.map_or(Ok(()), |tie| {
                flow.scheduler().check_worker(tie).map_err(|error| error.prefixed("can't be tied:"))
            })?;
            let tie = tie.map(|worker| flow.scheduler().device_index(worker).ok_or(worker));
            let is_under_device = flow.is_under_device();
            let requirements = Requirements { label, flops, has_cpu, drivers, buffers, tie, is_under_device };
            let plan = DeviceSet::of(flow.scheduler()).plan(&requirements)?;
            let placement =
                plan.as_ref().map(|plan| if plan.devices() == 0 { Placement::Cores } else { Placement::Device });
            if placement.is_some() {
                submitter.note_task_elsewhere();
            }
            if placement == Some(Placement::Device) {
                uses.iter().for_each(|&(id, _)| graph.allow_on_devices(id));
            }
            Ok((placement, plan))
        };
        let make = |grant, plan| {
            let job: Box<OffloadJob<dyn AnyBodies + '_>> =
                Box::new(OffloadJob::new(plan, GrantedBodies::<A> { grant, set }));
            // SAFETY: only the lifetime changes. The job is dropped within `'s`.
            unsafe { mem::transmute::<Box<OffloadJob<dyn AnyBodies + '_>>, Box<OffloadJob>>(job) }
        };
        // SAFETY: the job keeps the grant, and reaches data only through it. The grant and the bodies live for `'s`.
        unsafe { builder.submit(check, make) }
    }
}

impl<'s, A: DeviceAccess<'s>> fmt::Debug for Bodies<'_, 's, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.set.cpu.iter().map(|_| "cpu").chain(self.set.devices.iter().map(|&(_, name, _)| name));
        f.debug_tuple("Bodies").field(&self.builder).field(&Vec::from_iter(names)).finish()
    }
}

/// The bodies, with the data that they were granted.
struct GrantedBodies<'s, A: DeviceAccess<'s>> {
    grant: A::Grant,
    set: BodySet<'s, A>,
}

impl<'s, A: DeviceAccess<'s>> AnyBodies for GrantedBodies<'s, A> {
    fn run_on_core(&mut self, running: Running<'_>, is_timed: bool) -> Result<Option<Duration>, Error> {
        let body = self.set.cpu.take().expect("only a task with a body for them is placed on the cores");
        let (arguments, began) = (views::<A>(&mut self.grant, running)?, is_timed.then(now));
        body(arguments).map_err(Error::returned)?;
        Ok(began.map(|began| now() - began))
    }

    fn launch(&mut self, queue: &dyn Any, memory: &DeviceMemory, buffers: &[DeviceMut<'_, u8>]) -> Result<(), Error> {
        let index = self.set.devices.iter().position(|(driver, ..)| *driver == memory.device().driver_id());
        let (.., body) =
            self.set.devices.swap_remove(index.expect("only a task with a body for it is placed on a device"));
        body(queue, A::device_view(&self.grant, &mut buffers.iter()))
            .map_err(|error| memory.task_error(format_args!("failed on"), error))
    }

    fn operands(&mut self, visit: &mut dyn FnMut(&mut dyn Operand)) {
        A::operands(&mut self.grant, visit);
    }

    fn grant(&self) -> &dyn Grant {
        &self.grant
    }

    fn grant_mut(&mut self) -> &mut dyn Grant {
        &mut self.grant
    }
}
