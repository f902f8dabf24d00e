//! A task that may have several bodies, as the scheduler and the engines see it.

use std::{
    any::{Any, TypeId},
    sync::Arc,
};

use smallvec::SmallVec;
use tasklane_core::WorkerId;
use tasklane_devices::DeviceMut;

use super::{
    access::Operand,
    booking::Booking,
    devices::DeviceSet,
    model::{Kind, Measure},
};
use crate::{
    base::{Error, ErrorKind, Label},
    data::{DeviceMemory, footprint},
};

pub(crate) trait Offer {
    fn terms(&mut self) -> &mut Terms;

    /// Visits its accesses, in the order of their views.
    fn operands(&mut self, visit: &mut dyn FnMut(&mut dyn Operand));

    /// Runs its body for the driver whose queue this is.
    ///
    /// # Safety
    ///
    /// There is a buffer for each operand, which is ready for that access and is kept until the commands are over.
    unsafe fn launch(
        &mut self,
        queue: &dyn Any,
        node: &DeviceMemory,
        buffers: &[DeviceMut<'_, u8>],
    ) -> Result<(), Error>;
}

/// Where a task can run, and what has become of it.
pub(crate) struct Terms {
    pub(crate) kind: Arc<Kind>,
    /// Its flops, or else its bytes.
    pub(crate) size: f64,
    pub(crate) has_cpu: bool,
    /// A bit for each device that can run it.
    pub(crate) devices: u64,
    pub(crate) booking: Option<Booking>,
    /// Set once it has run on a device or can't run at all, for its job to report in place of running.
    pub(crate) outcome: Option<Result<(), Error>>,
}

/// What a submitter has offered.
pub(crate) struct Proposal<'a> {
    pub(crate) label: &'a Label,
    pub(crate) flops: u64,
    pub(crate) has_cpu: bool,
    pub(crate) drivers: SmallVec<[(TypeId, &'static str); 2]>,
    /// The bytes of each buffer that it would need on a device.
    pub(crate) buffers: SmallVec<[usize; 4]>,
    /// The index of a device, or else of a core.
    pub(crate) tie: Option<Result<usize, WorkerId>>,
    /// A device's thread is waiting for it.
    pub(crate) is_under_device: bool,
}

impl DeviceSet {
    /// Refuses a task that no worker of the runtime can run. It has no terms if the runtime has no devices.
    pub(crate) fn negotiate(&self, task: &Proposal<'_>) -> Result<Option<Terms>, Error> {
        let bytes = task.buffers.iter().fold(0_usize, |sum, &bytes| sum.saturating_add(bytes));
        let need = task.buffers.iter().fold(0_usize, |sum, &bytes| sum.saturating_add(footprint(bytes)));
        let largest = task.buffers.iter().max().map_or(0, |&bytes| footprint(bytes));

        let is_free = |index| task.tie.is_none_or(|tie| tie == Ok(index)) && !task.is_under_device;
        let has_body = |node: &DeviceMemory| task.drivers.iter().any(|&(driver, _)| driver == node.device.driver_id());
        let nodes = self.stations.iter().map(|station| &*station.node).enumerate();
        let able = nodes.filter(|&(index, node)| is_free(index) && has_body(node));
        let fits = |node: &DeviceMemory| need <= node.cap && largest <= node.device.properties().largest_buffer;
        let devices = able.clone().filter(|(_, node)| fits(node)).fold(0, |set, (index, _)| set | 1 << index);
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
        let Some((_, node)) = able.max_by_key(|(_, node)| node.cap) else { return Err(self.explain_refusal(task)) };
        let fault = match need <= node.cap {
            true => {
                format!("a buffer of {largest} bytes, and {node} allows {}", node.device.properties().largest_buffer)
            }
            false => format!("{need} bytes of device memory at once, and the cap on {node} is {}", node.cap),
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
                let worker = tie.map_or_else(|core| core, |index| self.stations[index].node.worker);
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
