//! The threads that copy: one into each device, and one out of it. A copy of pageable memory may block its caller, and
//! this way that is never a worker, or the thread that launches the kernels.

use std::{collections::VecDeque, sync::Arc};

use tasklane_devices as devices;
use tasklane_devices::{Device, Driver, driver};

use super::{
    copy::{CopyRoute, DeviceCopy},
    directory::Extent,
    memory::{DeviceBlock, DeviceMemory},
};
use crate::{
    base::{Direction, Error, ErrorKind, Instant, Mutex, Parker, now},
    data::matrix::Region,
};

/// Two copies are enqueued, so that the link never waits, and more while they are small. Others stay here, where an
/// urgent one can overtake them.
const MOST_COPIES: usize = 16;
const MOST_BYTES: usize = 1 << 20;

pub(crate) struct CopyQueue {
    backlog: Mutex<CopyBacklog>,
    parker: Parker<()>,
}

#[derive(Default)]
struct CopyBacklog {
    /// These are in `all` too, and are carried out from whichever reaches them first.
    urgent: VecDeque<Arc<DeviceCopy>>,
    all: VecDeque<Arc<DeviceCopy>>,
    is_closed: bool,
}

impl Default for CopyQueue {
    fn default() -> Self {
        Self { backlog: Mutex::default(), parker: Parker::new() }
    }
}

impl CopyRoute {
    fn memory(&self) -> &Arc<DeviceMemory> {
        let (Self::Upload(block) | Self::Download(block) | Self::Peer { to: block, .. }) = self;
        block.memory()
    }

    fn direction(&self) -> Direction {
        match self {
            Self::Upload(_) => Direction::In,
            Self::Download(_) => Direction::Out,
            Self::Peer { .. } => Direction::Peer,
        }
    }

    pub(super) fn queue(&self) -> &CopyQueue {
        self.memory().copy_queue(self.direction())
    }

    /// Queues a copy. The caller holds the directory's lock, so the copy is over on return only if it was refused. The
    /// directory then never hears of its end.
    pub(super) fn send(self, extent: Extent) -> Arc<DeviceCopy> {
        let memory = self.memory().clone();
        let (queue, copy) = (memory.copy_queue(self.direction()), DeviceCopy::new(extent, self));
        let mut backlog = queue.backlog.lock();
        if backlog.is_closed {
            drop((backlog, copy.take_request()));
            let message = format!("needed a datum that {memory} could not write back before its runtime ended");
            copy.complete(Err(Error::new(ErrorKind::Device, message)));
        } else {
            backlog.all.push_back(copy.clone());
            queue.parker.unpark();
        }
        copy
    }
}

/// A copy that has been given to the driver.
struct EnqueuedCopy<D: Driver> {
    copy: Arc<DeviceCopy>,
    extent: Extent,
    route: CopyRoute,
    began: Instant,
    event: Result<D::Event, devices::Error>,
}

impl CopyQueue {
    /// Moves a queued copy before those that nobody is waiting for.
    pub(super) fn prioritise(&self, copy: Arc<DeviceCopy>) {
        self.backlog.lock().urgent.push_back(copy);
        self.parker.unpark();
    }

    /// Refuses further copies. The thread ends once it has carried out those that are queued.
    pub(super) fn close(&self) {
        self.backlog.lock().is_closed = true;
        self.parker.unpark();
    }

    /// Takes the next copy. If there is none, the error says whether more may come.
    fn next(&self) -> Result<(Arc<DeviceCopy>, Extent, CopyRoute), bool> {
        loop {
            let mut backlog = self.backlog.lock();
            let copy = backlog.urgent.pop_front().or_else(|| backlog.all.pop_front()).ok_or(!backlog.is_closed)?;
            drop(backlog);
            if let Some((extent, route)) = copy.take_request() {
                return Ok((copy, extent, route));
            }
        }
    }

    /// The loop of the queue's thread.
    pub(super) fn run<D: Driver>(&self, device: &Device<D>) {
        let driver = device.driver();
        let mut queue = None;
        let mut enqueued = VecDeque::<EnqueuedCopy<D>>::new();
        let mut free_since = now();
        loop {
            let bytes: usize = enqueued.iter().map(|entry| entry.extent.bytes()).sum();
            let has_room = enqueued.len() < 2 || enqueued.len() < MOST_COPIES && bytes < MOST_BYTES;
            let is_over =
                |entry: &EnqueuedCopy<D>| entry.event.as_ref().map_or(true, |event| driver.poll(event).is_ready());
            let request = if has_room && !enqueued.front().is_some_and(is_over) { self.next() } else { Err(true) };
            match request {
                Ok((copy, extent, route)) => {
                    let queue = match &mut queue {
                        Some(queue) => Ok(&*queue),
                        unopened => driver.queue().map(|queue| &*unopened.insert(queue)),
                    };
                    let began = now();
                    let event = queue.and_then(|queue| enqueue(driver, queue, &extent, &route));
                    enqueued.push_back(EnqueuedCopy { copy, extent, route, began, event });
                }
                Err(more_may_come) => match enqueued.pop_front() {
                    Some(oldest) => oldest.end(driver, &mut free_since),
                    None if more_may_come => self.parker.park(None),
                    None => return,
                },
            }
        }
    }
}

fn enqueue<D: Driver>(
    driver: &D,
    queue: &D::Queue,
    extent: &Extent,
    route: &CopyRoute,
) -> Result<D::Event, devices::Error> {
    fn on_device<D: Driver>(block: &DeviceBlock, bytes: usize) -> (driver::Place<'_, D>, usize) {
        let owner = block.view().driver().expect("only devices of one driver are linked");
        (driver::Place::Device(owner, block.view().address(), 0), bytes)
    }

    let Region { start, rows: bytes, columns: runs, stride } = extent.host();
    let host = (driver::Place::Host(start), stride);
    let ((from, from_pitch), (to, to_pitch)) = match route {
        CopyRoute::Upload(to) => (host, on_device(to, bytes)),
        CopyRoute::Download(from) => (on_device(from, bytes), host),
        CopyRoute::Peer { from, to } => (on_device(from, bytes), on_device(to, bytes)),
    };
    // SAFETY: the blocks were made for this extent, and its `EnqueuedCopy` keeps them until the copy ends. Until then
    // the directory keeps the host's elements alive, and others away from them (its rules 2 and 4).
    unsafe { driver.copy(queue, driver::Transfer { from, from_pitch, to, to_pitch, bytes, runs }) }?;
    driver.mark(queue)
}

impl<D: Driver> EnqueuedCopy<D> {
    fn end(self, driver: &D, free_since: &mut Instant) {
        let Self { copy, extent, route, began, event } = self;
        let outcome = event.and_then(|event| driver.wait(&event));
        let began = began.max(std::mem::replace(free_since, now()));
        let (memory, bytes) = (route.memory(), extent.bytes());
        let way = match route {
            CopyRoute::Upload(_) => "to",
            CopyRoute::Download(_) => "from",
            CopyRoute::Peer { .. } => "from another device to",
        };
        let outcome = outcome
            .map(|()| memory.record(route.direction(), bytes, (*free_since - began).as_secs_f64()))
            .map_err(|error| memory.task_error(format_args!("needed a copy of {bytes} bytes {way}"), error));
        extent.end_copy(&route, outcome.is_ok());
        // These go first, so that whoever wakes finds the blocks free to be evicted.
        drop((extent, route));
        copy.complete(outcome);
    }
}
