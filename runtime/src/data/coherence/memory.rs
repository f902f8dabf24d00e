//! One device's memory: it hands out blocks under a cap, and evicts the replicas that were used least recently.

use std::{
    fmt, ptr,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tasklane_core::WorkerId;
use tasklane_devices as devices;
use tasklane_devices::{Buffer, DeviceMut};

use super::{
    copy_queue::CopyQueue,
    device::AnyDevice,
    directory::{Directory, Eviction},
    pool::{BufferPool, Usage, footprint},
    traffic::{CopyCounts, CopyTimes},
};
use crate::{
    base::{Deadline, Direction, Error, Mutex, Recorder, TraceNote},
    data::rectangle::Rectangle,
};

pub(crate) struct DeviceMemory {
    worker: WorkerId,
    device: Arc<dyn AnyDevice>,
    times: Arc<dyn CopyTimes>,
    cap: usize,
    inbound: CopyQueue,
    outbound: CopyQueue,
    /// For the views of empty data.
    empty: Buffer<u8>,
    trace: OnceLock<Arc<Recorder>>,
    /// Why the device can't be used any more.
    lost: OnceLock<devices::Error>,
    traffic: [CopyCounts; 3],
    pool: Mutex<BufferPool>,
}

impl DeviceMemory {
    pub(crate) fn new(
        worker: WorkerId,
        device: Arc<dyn AnyDevice>,
        cap: Option<usize>,
        times: Arc<dyn CopyTimes>,
    ) -> Self {
        let memory = device.properties().memory;
        Self {
            worker,
            times,
            // The rest is for the driver, the programs, and libraries' workspaces.
            cap: cap.map_or(memory / 10 * 9, |cap| cap.min(memory)),
            inbound: CopyQueue::default(),
            outbound: CopyQueue::default(),
            empty: device.allocate(0).expect("an empty buffer takes no call of the driver"),
            trace: OnceLock::new(),
            lost: OnceLock::new(),
            traffic: Default::default(),
            pool: Mutex::default(),
            device,
        }
    }

    pub(crate) fn worker(&self) -> WorkerId {
        self.worker
    }

    pub(crate) fn device(&self) -> &dyn AnyDevice {
        &*self.device
    }

    /// The most bytes that the runtime will take from the device.
    pub(crate) fn cap(&self) -> usize {
        self.cap
    }

    pub(crate) fn empty_view(&self) -> DeviceMut<'_, u8> {
        self.empty.view()
    }

    pub(crate) fn trace_to(&self, recorder: Arc<Recorder>) {
        _ = self.trace.set(recorder);
    }

    /// Copies from the host and from other devices share one queue.
    pub(super) fn copy_queue(&self, direction: Direction) -> &CopyQueue {
        if matches!(direction, Direction::Out) { &self.outbound } else { &self.inbound }
    }

    /// Carries out the copies in one direction, on this thread, until the memory is [closed](Self::close).
    pub(crate) fn run_copies(&self, direction: Direction) {
        self.device.run_copy_queue(self.copy_queue(direction));
    }

    /// Refuses further copies.
    pub(crate) fn close(&self) {
        self.inbound.close();
        self.outbound.close();
    }

    pub(crate) fn loss(&self) -> Option<&devices::Error> {
        self.lost.get()
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.loss().is_some()
    }

    pub(crate) fn mark_lost(&self, cause: &devices::Error) {
        self.lost.get_or_init(|| cause.clone());
    }

    /// Turns a failure of this device into a task's error. If the failure is final, it also marks the device as lost.
    #[cold]
    pub(crate) fn task_error(&self, action: fmt::Arguments<'_>, cause: devices::Error) -> Error {
        if cause.kind() == devices::ErrorKind::Lost {
            self.mark_lost(&cause);
        }
        Error::on_device(format!("{action} {self}: "), cause)
    }

    pub(super) fn is_linked_to(&self, peer: &Self) -> bool {
        !ptr::eq(self, peer) && self.device.is_linked_to(*peer.empty.view())
    }

    pub(crate) fn traffic(&self, link: Direction) -> &CopyCounts {
        &self.traffic[link as usize]
    }

    pub(super) fn record(&self, link: Direction, bytes: usize, seconds: f64) {
        if let Some(trace) = self.trace.get() {
            trace.note(TraceNote::Copied { worker: self.worker, link, bytes, seconds });
        }
        self.traffic(link).add(bytes);
        self.times.record(link, bytes, seconds);
    }

    /// The seconds that a copy would take.
    pub(crate) fn predict(&self, link: Direction, bytes: usize) -> f64 {
        self.times.predict(link, bytes)
    }

    pub(crate) fn usage(&self) -> Usage {
        self.pool.lock().usage()
    }

    /// A block, or none if that would take the live ones over `limit`, or the driver has no room.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize, limit: usize) -> Result<Option<Arc<DeviceBlock>>, Error> {
        let (bytes, mut pool) = (footprint(bytes), self.pool.lock());
        if !pool.reserve(bytes, limit) {
            return Ok(None);
        }
        let block = |buffer| Some(Arc::new(DeviceBlock { buffer: Some(buffer), memory: self.clone(), tick: 0.into() }));
        if let Some(spare) = pool.take_spare(bytes) {
            return Ok(block(spare));
        }
        let surplus = pool.grow(bytes, self.cap);
        drop((pool, surplus));

        let is_full = |error: &devices::Error| error.kind() == devices::ErrorKind::OutOfMemory;
        let mut buffer = self.device.allocate(bytes);
        if buffer.as_ref().is_err_and(is_full) && self.free_spares() {
            buffer = self.device.allocate(bytes);
        }
        buffer.map(block).or_else(|error| {
            self.pool.lock().cancel(bytes);
            if is_full(&error) { Ok(None) } else { Err(self.task_error(format_args!("found no memory on"), error)) }
        })
    }

    /// Returns whether there were any.
    fn free_spares(&self) -> bool {
        let spares = self.pool.lock().trim(0);
        !spares.is_empty()
    }

    /// Evicts the least recently used replica that isn't in use, or starts to.
    pub(crate) fn evict(&self) -> Eviction {
        let mut after = 0;
        while let Some((tick, directory, area)) = self.oldest(after) {
            match directory.upgrade().map_or(Eviction::InUse, |directory| directory.evict(&area, self)) {
                Eviction::InUse => after = tick,
                Eviction::WritingBack(pending) => return Eviction::WritingBack(pending),
                Eviction::Done => {
                    self.pool.lock().count_eviction();
                    return Eviction::Done;
                }
            }
        }
        Eviction::InUse
    }

    /// The pool is unlocked on return, so that the caller may lock the directory.
    fn oldest(&self, after: u64) -> Option<(u64, Weak<Directory>, Rectangle)> {
        self.pool.lock().oldest(after)
    }

    /// Evicts every replica. That writes back the kept data that only this device has, which outlive it. A replica
    /// whose write-back fails stays, and whoever asks for its datum gets an error.
    pub(crate) fn evict_all(&self) {
        let mut after = 0;
        while let Some((tick, directory, area)) = self.oldest(after) {
            let is_done = match directory.upgrade().map(|directory| directory.evict(&area, self)) {
                Some(Eviction::WritingBack(pending)) => pending.block(Deadline::NEVER).is_err(),
                // Another runtime's device is copying from it, and it may yet be the only replica.
                Some(Eviction::InUse) => {
                    std::thread::yield_now();
                    false
                }
                Some(Eviction::Done) | None => true,
            };
            after = if is_done { tick } else { after };
        }
        self.free_spares();
    }
}

impl fmt::Display for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}: {})", self.worker, self.device.driver_name(), self.device.properties().name)
    }
}

/// A buffer of the pool, to which it goes back.
pub(crate) struct DeviceBlock {
    buffer: Option<Buffer<u8>>,
    memory: Arc<DeviceMemory>,
    /// The pool's tick at its last use as a replica, or 0. It changes under the pool's lock.
    tick: AtomicU64,
}

impl DeviceBlock {
    pub(crate) fn view(&self) -> DeviceMut<'_, u8> {
        self.buffer.as_ref().expect("only dropping takes it").view()
    }

    pub(super) fn memory(&self) -> &Arc<DeviceMemory> {
        &self.memory
    }

    pub(super) fn is_on(&self, memory: &DeviceMemory) -> bool {
        ptr::eq(&*self.memory, memory)
    }

    /// Makes it the most recently used replica on its device.
    pub(super) fn touch(&self, directory: &Arc<Directory>, area: &Rectangle) {
        let mut pool = self.memory.pool.lock();
        self.tick.store(pool.touch(self.tick.load(Relaxed), directory, area), Relaxed);
    }

    /// Tells the pool that its area has moved to another directory, where an eviction must look for it.
    pub(super) fn relist(&self, directory: &Arc<Directory>, area: &Rectangle) {
        let mut pool = self.memory.pool.lock();
        self.tick.store(pool.relist(self.tick.load(Relaxed), directory, area), Relaxed);
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.memory.pool.lock().release(buffer, *self.tick.get_mut());
        }
    }
}
