//! A runtime's devices, and what it has learnt about them.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use tasklane_core::WorkerId;

use super::{booking::BookedWork, choice::Chosen, model::Models};
use crate::{
    base::{Error, Parker, warn},
    data::DeviceMemory,
};

/// A set of devices is the bits of one word.
pub(crate) const MAX_DEVICES: usize = u64::BITS as usize;

/// The side of a device's engine that other threads see.
pub(crate) struct DeviceWorker {
    pub(crate) node: Arc<DeviceMemory>,
    pub(crate) load: Arc<BookedWork>,
    pub(crate) parker: Arc<Parker<()>>,
    /// The engine sleeps with no time limit, and so isn't watching the cores' queues.
    pub(crate) is_dormant: AtomicBool,
}

impl DeviceWorker {
    /// Must follow booking a task on the cores that this device could run. This and the engine each write and then read.
    pub(crate) fn alert(&self) {
        if self.is_dormant.load(SeqCst) && self.is_dormant.swap(false, SeqCst) {
            self.parker.unpark();
        }
    }
}

pub(crate) struct DeviceSet {
    pub(crate) stations: Box<[DeviceWorker]>,
    pub(crate) models: Models,
    pub(crate) absences: Vec<(&'static str, String)>,
    pub(crate) is_closed: AtomicBool,
}

impl DeviceSet {
    /// The devices are the workers that follow the `cores`.
    pub(crate) fn new(chosen: Chosen, cores: usize, cap: Option<usize>, file: Option<PathBuf>) -> Result<Self, Error> {
        let Chosen { devices, absences } = chosen;
        let names = devices.iter().map(|device| format!("{}: {}", device.driver_name(), device.properties().name));
        let (models, classes) = Models::new(names, file)?;
        let stations = (cores as u16..).zip(devices).zip(classes).map(|((worker, device), class)| DeviceWorker {
            node: Arc::new(DeviceMemory::new(WorkerId::new(worker), device, class, cap, &models)),
            load: Arc::default(),
            parker: Arc::new(Parker::new()),
            is_dormant: AtomicBool::new(false),
        });
        Ok(Self { stations: stations.collect(), models, absences, is_closed: AtomicBool::new(false) })
    }

    /// The stations in a set, with their indices.
    pub(crate) fn among(&self, devices: u64) -> impl Iterator<Item = (usize, &DeviceWorker)> {
        self.stations.iter().enumerate().filter(move |(index, _)| devices >> index & 1 == 1)
    }

    /// How much of each device's cap is in use.
    pub(crate) fn fullness(&self) -> String {
        let fullness = |DeviceWorker { node, .. }: &DeviceWorker| {
            format!("{node} uses {} of its {} bytes", node.usage().live, node.cap)
        };
        Vec::from_iter(self.stations.iter().map(fullness)).join(", and ")
    }

    pub(crate) fn unpark(&self) {
        self.stations.iter().for_each(|station| station.parker.unpark());
    }

    /// Lets its threads end. No task is left by now.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.unpark();
        self.stations.iter().for_each(|station| station.node.evacuate());
        self.stations
            .iter()
            .flat_map(|station| [&station.node.inbound, &station.node.outbound])
            .for_each(|c| c.close());
        self.models.save().unwrap_or_else(|error| warn(format_args!("{error}")));
    }
}
