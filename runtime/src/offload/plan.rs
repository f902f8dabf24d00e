//! Which workers can run an offload task, and what has become of it since it was submitted.

use std::{any::TypeId, sync::Arc};

use smallvec::SmallVec;
use tasklane_core::WorkerId;

use super::{
    booking::Booking,
    devices::DeviceSet,
    model::{Class, Forecast, Kind, Measure, Trial},
};
use crate::{
    base::{Error, ErrorKind, Label},
    data::{DeviceMemory, footprint},
};

pub(crate) struct TaskPlan {
    kind: Arc<Kind>,
    /// Its flops, or else its bytes.
    size: f64,
    has_cpu: bool,
    /// A bit for each device that can run it.
    devices: u64,
    booking: Option<Booking>,
    /// Set once it has run on a device or can't run at all, for its job to report in place of running.
    outcome: Option<Result<(), Error>>,
}

impl TaskPlan {
    /// Whether the cores can run it.
    pub(super) fn has_cpu(&self) -> bool {
        self.has_cpu
    }

    /// A bit for each device that can run it.
    pub(super) fn devices(&self) -> u64 {
        self.devices
    }

    /// Rules out a device, and returns whether any worker is left that can run it.
    pub(super) fn exclude_device(&mut self, index: usize) -> bool {
        self.devices &= !(1 << index);
        self.devices != 0 || self.has_cpu
    }

    pub(super) fn forecast(&self, class: Class) -> Forecast {
        self.kind.forecast(class, self.size)
    }

    /// Teaches the models how long it took.
    pub(super) fn record(&self, class: Class, seconds: f64) {
        self.kind.record(class, self.size, seconds);
    }

    pub(super) fn begin_trial(&self, class: Class) -> Trial {
        Trial::begin(&self.kind, class)
    }

    pub(super) fn booking(&self) -> Option<&Booking> {
        self.booking.as_ref()
    }

    pub(super) fn set_booking(&mut self, booking: Option<Booking>) {
        self.booking = booking;
    }

    pub(super) fn take_booking(&mut self) -> Option<Booking> {
        self.booking.take()
    }

    /// Counts its booking as started work, if it has one.
    pub(super) fn start(&mut self) {
        if let Some(booking) = &mut self.booking {
            booking.start();
        }
    }

    /// Makes its job report this in place of running.
    pub(super) fn set_outcome(&mut self, outcome: Result<(), Error>) {
        self.outcome = Some(outcome);
    }

    pub(super) fn take_outcome(&mut self) -> Option<Result<(), Error>> {
        self.outcome.take()
    }
}

/// What a task that is being submitted asks of a worker.
pub(crate) struct Requirements<'a> {
    pub(super) label: &'a Label,
    pub(super) flops: u64,
    pub(super) has_cpu: bool,
    pub(super) drivers: SmallVec<[(TypeId, &'static str); 2]>,
    /// The bytes of each buffer that it would need on a device.
    pub(super) buffers: SmallVec<[usize; 4]>,
    /// The worker that it is tied to: the index of a device, or else a core.
    pub(super) tie: Option<Result<usize, WorkerId>>,
    /// A device's thread is waiting for it.
    pub(super) is_under_device: bool,
}

impl DeviceSet {
    /// Finds the workers that can run a task, and refuses it if there are none. It gets no plan if the runtime has no
    /// devices.
    pub(super) fn plan(&self, task: &Requirements<'_>) -> Result<Option<TaskPlan>, Error> {
        let bytes = task.buffers.iter().fold(0_usize, |sum, &bytes| sum.saturating_add(bytes));
        let need = task.buffers.iter().fold(0_usize, |sum, &bytes| sum.saturating_add(footprint(bytes)));
        let largest = task.buffers.iter().max().map_or(0, |&bytes| footprint(bytes));

        let is_allowed = |index| task.tie.is_none_or(|tie| tie == Ok(index)) && !task.is_under_device;
        let has_body =
            |memory: &DeviceMemory| task.drivers.iter().any(|&(driver, _)| driver == memory.device().driver_id());
        let memories = self.workers().iter().map(|worker| &**worker.memory()).enumerate();
        let able = memories.filter(|&(index, memory)| is_allowed(index) && has_body(memory));
        let fits =
            |memory: &DeviceMemory| need <= memory.cap() && largest <= memory.device().properties().largest_buffer;
        let devices = able.clone().filter(|(_, memory)| fits(memory)).fold(0, |set, (index, _)| set | 1 << index);
        let has_cpu = task.has_cpu && task.tie.is_none_or(|tie| tie.is_err());

        if has_cpu || devices != 0 {
            let (measure, size) =
                if task.flops > 0 { (Measure::Flops, task.flops) } else { (Measure::Bytes, bytes as u64) };
            let kind = (!self.workers().is_empty()).then(|| self.models().task(task.label, measure));
            return Ok(kind.map(|kind| TaskPlan {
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
    fn explain_refusal(&self, task: &Requirements<'_>) -> Error {
        let names: Vec<_> = task.drivers.iter().map(|&(_, name)| name).collect();
        let message = match task.tie {
            _ if task.is_under_device => {
                "is inside a device's body, which must not wait for devices; give it a CPU body".into()
            }
            Some(tie) => {
                let worker = tie.map_or_else(|core| core, |index| self.worker(index).id());
                format!("is tied to {worker}, but has no body for it; add one, or choose another worker")
            }
            None => {
                let reasons = self.absences().iter().filter(|(driver, _)| names.contains(driver));
                let reasons: String = reasons.map(|(_, reason)| format!(" ({reason})")).collect();
                let names = names.join(" or ");
                format!("has a body only for {names}, and the runtime has no such device{reasons}; give it a CPU body")
            }
        };
        Error::new(ErrorKind::Unrunnable, message)
    }
}
