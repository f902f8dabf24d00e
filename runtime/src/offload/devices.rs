//! A runtime's devices, and what it has learnt about them.

use std::{
    any::Any,
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use tasklane_core::WorkerId;

use super::{
    booking::BookedWork,
    choice::Chosen,
    engine::WorkerDevice,
    model::{Class, Models, copies::CopyModels},
};
use crate::{
    base::{Direction, Error, Parker, Recorder, warn},
    data::DeviceMemory,
    schedule::{Scheduler, Service},
};

/// A set of devices is the bits of one word.
pub(crate) const MAX_DEVICES: usize = u64::BITS as usize;

/// The side of a device's engine that other threads see.
pub(crate) struct DeviceWorker {
    pub(super) memory: Arc<DeviceMemory>,
    device: Arc<dyn WorkerDevice>,
    pub(super) class: Class,
    pub(super) copy_models: Arc<CopyModels>,
    pub(super) load: Arc<BookedWork>,
    pub(super) parker: Arc<Parker<()>>,
    /// The engine sleeps with no time limit, and so isn't watching the cores' queues.
    pub(super) is_dormant: AtomicBool,
}

impl DeviceWorker {
    /// Must follow booking a task on the cores that this device could run. This and the engine each write and then read.
    pub(super) fn alert(&self) {
        if self.is_dormant.load(SeqCst) && self.is_dormant.swap(false, SeqCst) {
            self.parker.unpark();
        }
    }
}

pub(crate) struct DeviceSet {
    pub(super) stations: Box<[DeviceWorker]>,
    pub(super) models: Models,
    pub(super) absences: Vec<(&'static str, String)>,
    pub(super) is_closed: AtomicBool,
}

impl DeviceSet {
    /// The devices are the workers that follow the `cores`.
    pub(crate) fn new(chosen: Chosen, cores: usize, cap: Option<usize>, file: Option<PathBuf>) -> Result<Self, Error> {
        let Chosen { devices, absences } = chosen;
        let names = devices.iter().map(|device| format!("{}: {}", device.driver_name(), device.properties().name));
        let (models, classes) = Models::new(names, file)?;
        let stations = (cores as u16..).zip(devices).zip(classes).map(|((worker, device), class)| {
            let copy_models = Arc::new(CopyModels::new(&models, class));
            let memory = Arc::new(DeviceMemory::new(WorkerId::new(worker), device.clone(), cap, copy_models.clone()));
            DeviceWorker {
                memory,
                device,
                class,
                copy_models,
                load: Arc::default(),
                parker: Arc::new(Parker::new()),
                is_dormant: AtomicBool::new(false),
            }
        });
        Ok(Self { stations: stations.collect(), models, absences, is_closed: AtomicBool::new(false) })
    }

    pub(super) fn of(scheduler: &Scheduler) -> &Self {
        (scheduler.placer() as &dyn Any).downcast_ref().expect("the builder makes it the placer")
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        self.stations.iter().map(|station| station.memory.to_string())
    }

    pub(crate) fn trace_to(&self, recorder: &Arc<Recorder>) {
        self.stations.iter().for_each(|station| station.memory.trace_to(recorder.clone()));
    }

    /// The stations in a set, with their indices.
    pub(super) fn among(&self, devices: u64) -> impl Iterator<Item = (usize, &DeviceWorker)> {
        self.stations.iter().enumerate().filter(move |(index, _)| devices >> index & 1 == 1)
    }

    /// How much of each device's cap is in use.
    pub(super) fn fullness(&self) -> String {
        let fullness = |DeviceWorker { memory, .. }: &DeviceWorker| {
            format!("{memory} uses {} of its {} bytes", memory.usage().live, memory.cap())
        };
        Vec::from_iter(self.stations.iter().map(fullness)).join(", and ")
    }

    pub(super) fn unpark(&self) {
        self.stations.iter().for_each(|station| station.parker.unpark());
    }
}

impl Service for DeviceSet {
    /// Each device has an engine, and a thread for its copies in each direction.
    fn start(self: Arc<Self>, scheduler: &Scheduler) -> io::Result<()> {
        for (index, station) in self.stations.iter().enumerate() {
            let (inward, outward, device) = (station.memory.clone(), station.memory.clone(), station.device.clone());
            scheduler.spawn("tasklane-in", move |_| inward.run_copies(Direction::In))?;
            scheduler.spawn("tasklane-out", move |_| outward.run_copies(Direction::Out))?;
            scheduler.spawn("tasklane-device", move |scheduler| device.run_engine(&scheduler, index))?;
        }
        Ok(())
    }

    fn stop(&self) {
        self.is_closed.store(true, SeqCst);
        self.unpark();
        self.stations.iter().for_each(|station| station.memory.evict_all());
        self.stations.iter().for_each(|station| station.memory.close());
        self.models.save().unwrap_or_else(|error| warn(format_args!("{error}")));
    }
}
