//! One device's memory: a pool of blocks under a cap, with the copies in them in the order of their last use.

use std::{
    collections::BTreeMap,
    fmt, mem, ptr,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tasklane_core::WorkerId;
use tasklane_devices as devices;
use tasklane_devices::{Buffer, DeviceMut};

use super::{
    areas::AreaKey,
    copy_queue::CopyQueue,
    device::AnyDevice,
    directory::{Directory, Eviction},
};
use crate::base::{Deadline, Direction, Error, Mutex, Recorder, TraceNote};

/// DeviceBlocks are multiples of this, which is also what drivers align them to.
const GRAIN: usize = 256;

/// How much of the cap a buffer of this many bytes takes.
pub(crate) fn footprint(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(GRAIN).unwrap_or(usize::MAX)
}

/// Learns how long a device's copies take.
pub(crate) trait CopyTimes: Send + Sync {
    fn record(&self, direction: Direction, bytes: usize, seconds: f64);

    /// In seconds.
    fn predict(&self, direction: Direction, bytes: usize) -> f64;
}

/// What has crossed one link.
#[derive(Default)]
pub(crate) struct CopyCounts {
    pub(crate) copies: AtomicU64,
    pub(crate) bytes: AtomicU64,
}

pub(crate) struct DeviceMemory {
    pub(crate) worker: WorkerId,
    pub(crate) device: Arc<dyn AnyDevice>,
    times: Arc<dyn CopyTimes>,
    pub(crate) cap: usize,
    pub(crate) inbound: CopyQueue,
    pub(crate) outbound: CopyQueue,
    /// For the views of empty data.
    pub(crate) nothing: Buffer<u8>,
    pub(crate) trace: OnceLock<Arc<Recorder>>,
    /// Why the device can't be used any more.
    lost: OnceLock<devices::Error>,
    traffic: [CopyCounts; 3],
    pool: Mutex<BufferPool>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// In blocks.
    pub(crate) live: usize,
    /// Taken from the driver: the blocks and the spare buffers.
    held: usize,
    pub(crate) peak: usize,
    pub(crate) evictions: u64,
}

#[derive(Default)]
struct BufferPool {
    usage: Usage,
    most_live: usize,
    /// By size.
    spares: BTreeMap<usize, Vec<Buffer<u8>>>,
    /// The blocks that are copies of data, by the tick of their last use.
    recency: BTreeMap<u64, (Weak<Directory>, AreaKey)>,
    ticks: u64,
}

impl BufferPool {
    fn take_spare(&mut self, bytes: usize) -> Option<Buffer<u8>> {
        let spares = self.spares.get_mut(&bytes)?;
        let spare = spares.pop();
        if spares.is_empty() {
            self.spares.remove(&bytes);
        }
        spare
    }

    /// Takes out spares until no more than this is held, for the caller to free outside the lock.
    fn trim(&mut self, most: usize) -> Vec<Buffer<u8>> {
        let mut surplus = Vec::new();
        while let Some((&bytes, _)) = self.spares.last_key_value().filter(|_| self.usage.held > most) {
            surplus.extend(self.take_spare(bytes));
            self.usage.held -= bytes;
        }
        surplus
    }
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
            nothing: device.allocate(0).expect("an empty buffer takes no call of the driver"),
            trace: OnceLock::new(),
            lost: OnceLock::new(),
            traffic: Default::default(),
            pool: Mutex::default(),
            device,
        }
    }

    pub(crate) fn loss(&self) -> Option<&devices::Error> {
        self.lost.get()
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.loss().is_some()
    }

    pub(crate) fn lose(&self, cause: &devices::Error) {
        self.lost.get_or_init(|| cause.clone());
    }

    /// A task's error for a failure of this device, which is noted if it is a final one.
    #[cold]
    pub(crate) fn blame(&self, action: fmt::Arguments<'_>, cause: devices::Error) -> Error {
        if cause.kind() == devices::ErrorKind::Lost {
            self.lose(&cause);
        }
        Error::on_device(format!("{action} {self}: "), cause)
    }

    pub(super) fn is_linked_to(&self, peer: &Self) -> bool {
        !ptr::eq(self, peer) && self.device.is_linked_to(*peer.nothing.view())
    }

    pub(crate) fn traffic(&self, link: Direction) -> &CopyCounts {
        &self.traffic[link as usize]
    }

    pub(super) fn record(&self, link: Direction, bytes: usize, seconds: f64) {
        let traffic = self.traffic(link);
        self.trace.get().inspect(|trace| trace.note(TraceNote::Copied { worker: self.worker, link, bytes, seconds }));
        traffic.copies.fetch_add(1, Relaxed);
        traffic.bytes.fetch_add(bytes as u64, Relaxed);
        self.times.record(link, bytes, seconds);
    }

    /// The seconds that a copy would take.
    pub(crate) fn predict(&self, link: Direction, bytes: usize) -> f64 {
        self.times.predict(link, bytes)
    }

    pub(crate) fn usage(&self) -> Usage {
        self.pool.lock().usage
    }

    /// A block, or none if that would take the live ones over `limit`, or the driver has no room.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize, limit: usize) -> Result<Option<Arc<DeviceBlock>>, Error> {
        let (bytes, mut pool) = (footprint(bytes), self.pool.lock());
        if pool.usage.live.saturating_add(bytes) > limit {
            return Ok(None);
        }
        pool.usage.live += bytes;
        pool.most_live = pool.most_live.max(pool.usage.live);
        let block = |buffer| Some(Arc::new(DeviceBlock { buffer: Some(buffer), node: self.clone(), tick: 0.into() }));
        if let Some(spare) = pool.take_spare(bytes) {
            return Ok(block(spare));
        }
        // Spares of sizes that never come again mustn't pile up to the cap.
        pool.usage.held += bytes;
        let most = self.cap.min(pool.most_live.saturating_mul(2));
        let surplus = pool.trim(most);
        pool.usage.peak = pool.usage.peak.max(pool.usage.held);
        drop((pool, surplus));

        let is_full = |error: &devices::Error| error.kind() == devices::ErrorKind::OutOfMemory;
        let mut buffer = self.device.allocate(bytes);
        if buffer.as_ref().is_err_and(is_full) && self.free_spares() {
            buffer = self.device.allocate(bytes);
        }
        buffer.map(block).or_else(|error| {
            let usage = &mut self.pool.lock().usage;
            (usage.live, usage.held) = (usage.live - bytes, usage.held - bytes);
            if is_full(&error) { Ok(None) } else { Err(self.blame(format_args!("found no memory on"), error)) }
        })
    }

    /// Returns whether there were any.
    fn free_spares(&self) -> bool {
        let spares = self.pool.lock().trim(0);
        !spares.is_empty()
    }

    /// Evicts the least recently used copy that isn't in use, or starts to.
    pub(crate) fn evict(&self) -> Eviction {
        let mut after = 0;
        while let Some((tick, directory, key)) = self.oldest(after) {
            match directory.upgrade().map_or(Eviction::InUse, |directory| directory.evict(key, self)) {
                Eviction::InUse => after = tick,
                Eviction::Leaving(waits) => return Eviction::Leaving(waits),
                Eviction::Done => {
                    self.pool.lock().usage.evictions += 1;
                    return Eviction::Done;
                }
            }
        }
        Eviction::InUse
    }

    fn oldest(&self, after: u64) -> Option<(u64, Weak<Directory>, AreaKey)> {
        self.pool
            .lock()
            .recency
            .range(after + 1..)
            .next()
            .map(|(&tick, (directory, key))| (tick, directory.clone(), *key))
    }

    /// Brings home the kept data that only this device has, since they outlive it. One that fails stays, and says so to
    /// whoever asks for it.
    pub(crate) fn evacuate(&self) {
        let mut after = 0;
        while let Some((tick, directory, key)) = self.oldest(after) {
            let is_left = match directory.upgrade().map(|directory| directory.evict(key, self)) {
                Some(Eviction::Leaving(waits)) => waits.block(Deadline::NEVER).is_err(),
                // Another runtime's device is copying from it, and it may yet be the only one.
                Some(Eviction::InUse) => {
                    std::thread::yield_now();
                    false
                }
                Some(Eviction::Done) | None => true,
            };
            after = if is_left { tick } else { after };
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
    pub(super) node: Arc<DeviceMemory>,
    /// Its key in `recency`, or 0. It changes under the pool's lock.
    tick: AtomicU64,
}

impl DeviceBlock {
    pub(crate) fn view(&self) -> DeviceMut<'_, u8> {
        self.buffer.as_ref().expect("only dropping takes it").view()
    }

    pub(super) fn is_on(&self, node: &DeviceMemory) -> bool {
        ptr::eq(&*self.node, node)
    }

    pub(super) fn touch(&self, directory: &Arc<Directory>, key: AreaKey) {
        let pool = &mut *self.node.pool.lock();
        if pool.ticks > 0 && self.tick.load(Relaxed) == pool.ticks {
            return;
        }
        pool.ticks += 1;
        let listed = pool.recency.remove(&self.tick.swap(pool.ticks, Relaxed));
        pool.recency.insert(pool.ticks, listed.unwrap_or_else(|| (Arc::downgrade(directory), key)));
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        let (pool, Some(buffer)) = (&mut *self.node.pool.lock(), mem::take(&mut self.buffer)) else { return };
        pool.recency.remove(self.tick.get_mut());
        pool.usage.live -= buffer.len();
        pool.spares.entry(buffer.len()).or_default().push(buffer);
    }
}
