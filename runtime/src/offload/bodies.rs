//! Tasks that offer a body for each kind of worker.

use std::{
    any::{Any, TypeId},
    fmt,
};

use smallvec::SmallVec;
use tasklane_core::{AccessMode, WorkerId};
use tasklane_devices as devices;
use tasklane_devices::{DeviceMut, Driver, Queue};

use super::{
    access::{DeviceAccess, DeviceView, Operand},
    model::Class,
    offer::{Offer, Proposal, Terms},
};
use crate::{
    base::{BoxError, Error, now},
    data::{DeviceMemory, Record},
    flow::{Submission, TaskBuilder, TaskId},
    graph::{Grant, Graph, View},
    schedule::{TaskGroup, running},
    task::{Flags, Job, flag},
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
            self.try_cpu(move |views| {
                body(views);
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
                Box::new(move |queue, views| body(queue.downcast_ref().expect("it was chosen by its driver"), views));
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
        let vet = |task: Submission<'_>, grant: &mut A::Grant| {
            let mut buffers = SmallVec::<[_; 4]>::new();
            A::operands(grant, &mut |operand| buffers.push(operand.buffer()));
            buffers.sort_unstable();
            buffers.dedup_by(|a, b| a == b && a.1.is_some());

            let Submission { submitter, graph, label, flops, tie } = task;
            let (flow, buffers) = (&submitter.shared, buffers.into_iter().map(|(bytes, _)| bytes).collect());
            tie.map_or(Ok(()), |tie| {
                flow.scheduler.check_worker(tie).map_err(|error| error.prefixed("can't be tied:"))
            })?;
            let tie = tie.map(|worker| flow.scheduler.device_index(worker).ok_or(worker));
            let is_under_device = flow.is_under_device || running::is_device();
            let proposal = Proposal { label, flops, has_cpu, drivers, buffers, tie, is_under_device };
            let terms = flow.scheduler.fleet.negotiate(&proposal)?;
            submitter.strays.update(|strays| strays || terms.is_some());
            Ok((terms.as_ref().map_or(0, |terms| graph.open_to_devices(terms)), terms))
        };
        // SAFETY: the grant and the bodies live for `'s`, and the job touches only what was granted.
        unsafe { builder.submit(vet, |grant, terms| Offered::<A> { grant, set, terms }) }
    }
}

impl<'s, A: DeviceAccess<'s>> fmt::Debug for Bodies<'_, 's, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.set.cpu.iter().map(|_| "cpu").chain(self.set.devices.iter().map(|&(_, name, _)| name));
        f.debug_tuple("Bodies").field(&self.builder).field(&Vec::from_iter(names)).finish()
    }
}

impl Graph {
    /// Lets the data of the task being submitted roam, if it may go to a device. Returns its flags.
    fn open_to_devices(&mut self, terms: &Terms) -> Flags {
        if terms.devices == 0 {
            return flag::OFFER;
        }
        self.uses.iter().for_each(|&(id, _)| self.data.let_roam(id));
        flag::OFFER | flag::ON_DEVICE
    }
}

/// The bodies, with the data that they were granted.
struct Offered<'s, A: DeviceAccess<'s>> {
    grant: A::Grant,
    set: BodySet<'s, A>,
    /// None in a runtime without devices, where it is a plain task.
    terms: Option<Terms>,
}

impl<'s, A: DeviceAccess<'s>> Job for Offered<'s, A> {
    unsafe fn run(&mut self, flow: &TaskGroup, worker: WorkerId) -> Result<(), Error> {
        match self.terms.as_mut().and_then(|terms| terms.outcome.take()) {
            Some(outcome) => outcome?,
            None => {
                let body = self.set.cpu.take().expect("only a task with a body for them is placed on the cores");
                self.terms.iter_mut().flat_map(|terms| &mut terms.booking).for_each(|booking| booking.start());
                self.grant.prepare(worker)?;
                let began = self.terms.is_some().then(now);
                // SAFETY: the grant is prepared, and the caller says that it is this task's turn.
                body(unsafe { A::view(&mut self.grant) }).map_err(Error::returned)?;
                if let Some((terms, took)) = self.terms.as_mut().zip(began.map(|began| now() - began))
                    && let Some(((), context)) = running::running_context(|_| Some(()))
                {
                    flow.scheduler.learn(&context, terms, Class::CPU, took);
                }
            }
        }
        // SAFETY: it is still this task's turn.
        unsafe { self.grant.conclude(worker) };
        Ok(())
    }

    fn touches(&self, visit: &mut dyn FnMut(&Record, AccessMode)) {
        self.grant.touches(visit);
    }

    fn terms(&self) -> Option<&Terms> {
        self.terms.as_ref()
    }

    fn offer(&mut self) -> Option<&mut dyn Offer> {
        self.terms.is_some().then_some(self)
    }
}

impl<'s, A: DeviceAccess<'s>> Offer for Offered<'s, A> {
    fn terms(&mut self) -> &mut Terms {
        self.terms.as_mut().expect("without them it is no offer")
    }

    fn operands(&mut self, visit: &mut dyn FnMut(&mut dyn Operand)) {
        A::operands(&mut self.grant, visit);
    }

    unsafe fn launch(
        &mut self,
        queue: &dyn Any,
        node: &DeviceMemory,
        buffers: &[DeviceMut<'_, u8>],
    ) -> Result<(), Error> {
        let index = self.set.devices.iter().position(|(driver, ..)| *driver == node.device.driver_id());
        let (.., body) =
            self.set.devices.swap_remove(index.expect("only a task with a body for it is placed on a device"));
        body(queue, A::device_view(&self.grant, &mut buffers.iter()))
            .map_err(|error| node.blame(format_args!("failed on"), error))
    }
}
