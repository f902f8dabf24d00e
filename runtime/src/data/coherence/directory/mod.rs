//! Which memories hold which parts of a datum. An *area* is a rectangle that has a *replica* on some device.
//!
//! 1. The host has every element, except those of areas that are *dirty*. Such an area has a valid replica, and no area
//!    that overlaps it has one. So different rectangles meet on the host, and only equal ones go from device to device.
//! 2. Nothing reads or writes host elements while a write-back that overlaps them is under way, and nothing writes any
//!    elements while a copy of them is arriving.
//! 3. The task graph keeps conflicting accesses apart, so only an eviction can come between the steps of one access.
//! 4. The host's memory outlives the areas: its owner [`abandon`](Directory::abandon)s them first.
//! 5. A block that anyone but its area shares is *pinned*, and isn't evicted. Shares are made only under the lock.

mod backup;

use std::{collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;
use tasklane_core::AccessMode;

use self::backup::Backup;
use super::{
    areas::{AreaKey, overlapping},
    copy::{CopyRole, CopyRoute, DeviceCopy, PendingCopies},
    memory::{DeviceBlock, DeviceMemory},
};
use crate::{
    base::{Deadline, Direction, Error, Mutex, MutexGuard},
    data::{matrix::Region, rectangle::Rectangle},
};

#[derive(Default)]
pub(crate) struct Directory {
    areas: Mutex<Areas>,
    /// The dirty areas that running bodies are overwriting on the host. They are not among the `areas` meanwhile.
    backups: Mutex<BTreeMap<AreaKey, Backup>>,
}

type Areas = BTreeMap<AreaKey, Area>;

struct Area {
    host: Region,
    replicas: SmallVec<[Replica; 1]>,
    is_dirty: bool,
    write_back: Option<Arc<DeviceCopy>>,
    /// It has been written since the write-back in `write_back` began.
    is_superseded: bool,
}

struct Replica {
    block: Arc<DeviceBlock>,
    is_valid: bool,
    arriving: Option<Arc<DeviceCopy>>,
}

impl Area {
    fn on(&mut self, memory: &DeviceMemory) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.block.is_on(memory))
    }

    /// The valid replicas, with those on devices that have been lost last.
    fn sources(&self) -> impl Iterator<Item = &Arc<DeviceBlock>> {
        let valid =
            move |is_lost| self.replicas.iter().filter(move |r| r.is_valid && r.block.memory().is_lost() == is_lost);
        valid(false).chain(valid(true)).map(|replica| &replica.block)
    }

    /// Forgets its replicas.
    fn invalidate(&mut self) {
        self.replicas.clear();
        (self.is_dirty, self.is_superseded) = (false, self.write_back.is_some());
    }
}

/// Starts to copy a dirty area to the host, unless that or an older write-back of the same elements is under way.
fn start_write_back(areas: &mut Areas, directory: &Arc<Directory>, key: AreaKey, pending: &mut PendingCopies) {
    for other in overlapping(areas, key).iter().map(|other| &areas[other]) {
        if let Some(write_back) = &other.write_back {
            return pending
                .push(write_back.clone(), if other.is_superseded { CopyRole::Conflicting } else { CopyRole::Needed });
        }
    }
    let area = areas.get_mut(&key).expect("the caller has found it");
    let source = area.sources().next().expect("rule 1").clone();
    let copy = CopyRoute::Download(source).send(Extent { directory: directory.clone(), key, host: area.host });
    area.write_back = Some(copy.clone()).filter(|copy| !copy.is_over());
    pending.push(copy, CopyRole::Needed);
}

/// Changes an area, if there is one, and removes it if that leaves it with nothing.
fn edit<R>(areas: &mut Areas, key: AreaKey, change: impl FnOnce(&mut Area) -> R) -> Option<R> {
    let area = areas.get_mut(&key)?;
    let outcome = change(area);
    if area.replicas.is_empty() && area.write_back.is_none() {
        areas.remove(&key);
    }
    Some(outcome)
}

pub(crate) enum Eviction {
    Done,
    /// The replica can be evicted once these copies are over.
    WritingBack(PendingCopies),
    InUse,
}

impl Directory {
    pub(in crate::data) fn is_empty(&self) -> bool {
        self.areas.lock().is_empty()
    }

    /// Forgets every replica, once no copy can touch the host's memory. No access may be under way or to come.
    pub(in crate::data) fn abandon(&self) {
        loop {
            let (mut pending, mut areas) = (PendingCopies::default(), self.areas.lock());
            for area in areas.values() {
                let copies = area.replicas.iter().flat_map(|replica| &replica.arriving).chain(&area.write_back);
                copies.for_each(|copy| pending.push(copy.clone(), CopyRole::Conflicting));
            }
            if pending.is_empty() {
                return areas.clear();
            }
            drop(areas);
            _ = pending.block(Deadline::NEVER);
        }
    }

    pub(super) fn evict(self: &Arc<Self>, key: AreaKey, memory: &DeviceMemory) -> Eviction {
        let (areas, mut pending) = (&mut *self.areas.lock(), PendingCopies::default());
        let Some(area) = areas.get_mut(&key) else { return Eviction::InUse };
        let Some(Replica { block, is_valid, .. }) = area.on(memory) else { return Eviction::InUse };
        let (is_shared, is_valid) = (Arc::strong_count(block) > 1, *is_valid);
        let has_other_source = area.sources().any(|other| !other.is_on(memory) && !other.memory().is_lost());
        if is_shared && area.write_back.is_none() {
            Eviction::InUse
        } else if is_shared || is_valid && area.is_dirty && !has_other_source {
            start_write_back(areas, self, key, &mut pending);
            Eviction::WritingBack(pending)
        } else {
            edit(areas, key, |area| area.replicas.retain(|replica| !replica.block.is_on(memory)));
            Eviction::Done
        }
    }
}

/// The directory of a datum that goes with its memory, and so is dropped before that.
#[derive(Default)]
pub(crate) struct OwnDirectory(Arc<Directory>);

impl OwnDirectory {
    pub(crate) fn get(&self) -> &Arc<Directory> {
        &self.0
    }
}

impl Drop for OwnDirectory {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

/// A replica's block, which isn't evicted while it is held (rule 5).
pub(crate) struct PinnedBlock {
    pub(crate) block: Arc<DeviceBlock>,
    /// The access needs neither to fill it nor to commit it. That lasts, by rules 3 and 5.
    pub(crate) is_settled: bool,
}

/// A rectangle of a datum, which has at least one byte.
#[derive(Clone)]
pub(crate) struct Extent {
    directory: Arc<Directory>,
    key: AreaKey,
    /// In bytes.
    host: Region,
}

impl Extent {
    /// # Safety
    ///
    /// The datum lies in `whole`, which has the rectangle, and outlives the directory's areas (rule 4). The extent's
    /// methods are called only for an access that the task graph, a claim or a loan allows (rule 3), and those that
    /// involve a device only for plain data.
    pub(crate) unsafe fn new(
        directory: &Arc<Directory>,
        whole: Region,
        element_size: usize,
        rectangle: &Rectangle,
    ) -> Option<Self> {
        let Rectangle { rows, columns } = rectangle;
        if rows.is_empty() || columns.is_empty() || element_size == 0 {
            return None;
        }
        // SAFETY: the rectangle isn't empty and lies in `whole`, so its first element is inside the datum's allocation.
        let start = unsafe { whole.start.add((rows.start + columns.start * whole.stride) * element_size) };
        // With one column, nothing has bounded the leading dimension.
        let stride = element_size * if columns.len() == 1 { rows.len() } else { whole.stride };
        let host = Region { start, rows: rows.len() * element_size, columns: columns.len(), stride };
        Some(Self { directory: directory.clone(), key: AreaKey::new(rectangle), host })
    }

    /// Where it lies on the host, counted in bytes.
    pub(super) fn host(&self) -> Region {
        self.host
    }

    pub(crate) fn bytes(&self) -> usize {
        self.host.rows * self.host.columns
    }

    /// Starts the write-backs that an access needs, and lists what it must wait for (rules 1 and 2). If `spared` is
    /// set, the extent's own area may stay dirty.
    fn resolve_conflicts(&self, areas: &mut Areas, mode: AccessMode, spared: bool) -> PendingCopies {
        let mut pending = PendingCopies::default();
        for key in overlapping(areas, self.key) {
            let area = &areas[&key];
            let arrivals = area.replicas.iter().flat_map(|replica| &replica.arriving).filter(|_| mode.writes());
            arrivals.for_each(|copy| pending.push(copy.clone(), CopyRole::Conflicting));
            if area.is_dirty && !(mode == AccessMode::Write && self.key.covers(key) || spared && key == self.key) {
                start_write_back(areas, &self.directory, key, &mut pending);
            } else if let Some(write_back) = &area.write_back {
                pending.push(write_back.clone(), CopyRole::Conflicting);
            }
        }
        pending
    }

    /// Starts what [`copy_to_host`](Self::copy_to_host) would wait for.
    pub(crate) fn start_copy_to_host(&self, mode: AccessMode) {
        _ = self.resolve_conflicts(&mut self.directory.areas.lock(), mode, false);
    }

    /// Readies the host's elements for an access. One that writes leaves no replica.
    pub(crate) fn copy_to_host(&self, mode: AccessMode, deadline: Deadline) -> Result<(), Error> {
        let mut areas = self.await_conflicts(mode, deadline)?;
        if mode.writes() {
            overlapping(&areas, self.key).iter().for_each(|key| drop(areas.remove(key)));
        }
        Ok(())
    }

    /// Waits until no copy stands in the way of an access on the host. None can begin while the result is held.
    fn await_conflicts(&self, mode: AccessMode, deadline: Deadline) -> Result<MutexGuard<'_, Areas>, Error> {
        loop {
            let mut areas = self.directory.areas.lock();
            let pending = self.resolve_conflicts(&mut areas, mode, false);
            if pending.is_empty() {
                return Ok(areas);
            }
            drop(areas);
            pending.block(deadline)?;
        }
    }

    /// Pins its block in a device's memory, and makes that the most recently used. If it has none, it takes the `fresh`
    /// one.
    pub(crate) fn pin(
        &self,
        memory: &DeviceMemory,
        mode: AccessMode,
        fresh: Option<Arc<DeviceBlock>>,
    ) -> Option<PinnedBlock> {
        let mut areas = self.directory.areas.lock();
        let area = match areas.get_mut(&self.key) {
            Some(area) => area,
            None if fresh.is_none() => return None,
            None => {
                let (host, replicas) = (self.host, SmallVec::new());
                areas.entry(self.key).or_insert(Area {
                    host,
                    replicas,
                    is_dirty: false,
                    write_back: None,
                    is_superseded: false,
                })
            }
        };
        if area.on(memory).is_none() {
            area.replicas.push(Replica { block: fresh?, is_valid: false, arriving: None });
        }
        let is_sole = area.is_dirty && area.write_back.is_none() && area.replicas.len() == 1;
        let Replica { block, is_valid, .. } = area.on(memory)?;
        block.touch(&self.directory, self.key);
        Some(PinnedBlock { block: block.clone(), is_settled: *is_valid && (is_sole || !mode.writes()) })
    }

    /// Takes the next step toward an access in a pinned block. With nothing to wait for, the access may begin.
    pub(crate) fn fill(&self, block: &Arc<DeviceBlock>, mode: AccessMode) -> PendingCopies {
        let (areas, mut pending) = (&mut *self.directory.areas.lock(), PendingCopies::default());
        let area = areas.get_mut(&self.key).expect("rules 3 and 5");
        let peer = area.sources().find(|source| area.is_dirty && block.memory().is_linked_to(source.memory())).cloned();
        let replica = area.on(block.memory()).expect("rules 3 and 5");
        let is_filled = replica.is_valid || mode == AccessMode::Write;
        if let Some(arriving) = &replica.arriving {
            pending.push(arriving.clone(), if is_filled { CopyRole::Conflicting } else { CopyRole::Needed });
        } else if !is_filled || mode.writes() {
            pending = self.resolve_conflicts(areas, mode, is_filled || peer.is_some());
        }
        if !is_filled && pending.is_empty() {
            let to = block.clone();
            let copy = match peer {
                Some(from) => CopyRoute::Peer { from, to }.send(self.clone()),
                None => CopyRoute::Upload(to).send(self.clone()),
            };
            let arriving = Some(copy.clone()).filter(|copy| !copy.is_over());
            edit(areas, self.key, |area| area.on(block.memory()).map(|replica| replica.arriving = arriving));
            pending.push(copy, CopyRole::Needed);
        }
        pending
    }

    /// Makes a block that has been [filled](Self::fill) the only replica, since commands that write it have been
    /// enqueued. If their body failed, a block that held nothing is left so, and the datum keeps its value.
    pub(crate) fn commit(&self, block: &Arc<DeviceBlock>, succeeded: bool) {
        let areas = &mut *self.directory.areas.lock();
        if !succeeded
            && edit(areas, self.key, |area| area.on(block.memory()).is_some_and(|own| own.is_valid)) != Some(true)
        {
            return;
        }
        for key in overlapping(areas, self.key) {
            edit(areas, key, |area| {
                area.invalidate();
                if key == self.key {
                    area.replicas.push(Replica { block: block.clone(), is_valid: true, arriving: None });
                    area.is_dirty = true;
                }
            });
        }
    }

    /// Records the end of a copy.
    pub(super) fn end_copy(&self, route: &CopyRoute, succeeded: bool) {
        edit(&mut self.directory.areas.lock(), self.key, |area| match route {
            CopyRoute::Download(_) => {
                area.is_dirty &= !succeeded || area.is_superseded;
                (area.write_back, area.is_superseded) = (None, false);
            }
            CopyRoute::Upload(to) | CopyRoute::Peer { to, .. } => {
                if let Some(replica) = area.on(to.memory()) {
                    (replica.is_valid, replica.arriving) = (succeeded, None);
                }
            }
        });
    }

    /// Whether an access in this memory can do without a write-back from it. One could read a block that a kernel is
    /// still writing.
    pub(crate) fn needs_no_write_back_from(&self, memory: &DeviceMemory) -> bool {
        let areas = self.directory.areas.lock();
        let is_here = |area: &Area| area.replicas.iter().any(|replica| replica.is_valid && replica.block.is_on(memory));
        areas.get(&self.key).is_some_and(is_here)
            || overlapping(&areas, self.key).iter().map(|key| &areas[key]).all(|area| !area.is_dirty || !is_here(area))
    }

    /// The seconds of copying that an access would take in a device's memory, or else on the host.
    pub(crate) fn copy_seconds(&self, memory: Option<&DeviceMemory>, mode: AccessMode) -> f64 {
        let areas = &mut *self.directory.areas.lock();
        let mut link = Direction::In;
        if let Some((area, memory)) = areas.get_mut(&self.key).zip(memory) {
            if area.on(memory).is_some_and(|replica| replica.is_valid || replica.arriving.is_some()) {
                return 0.0;
            } else if area.is_dirty && area.sources().any(|source| memory.is_linked_to(source.memory())) {
                link = Direction::Peer;
            }
        }
        let inward =
            memory.filter(|_| mode != AccessMode::Write).map_or(0.0, |memory| memory.predict(link, self.bytes()));
        let stays = |&key: &AreaKey| link == Direction::Peer || mode == AccessMode::Write && self.key.covers(key);
        let dirty = overlapping(areas, self.key).into_iter().filter(|key| !stays(key)).map(|key| &areas[&key]);
        let outward = dirty.filter(|area| area.is_dirty).filter_map(|area| {
            Some(area.sources().next()?.memory().predict(Direction::Out, area.host.rows * area.host.columns))
        });
        inward + outward.sum::<f64>()
    }
}
