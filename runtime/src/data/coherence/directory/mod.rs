//! Which memories hold which parts of a datum. An *area* is a rectangle that has a *replica* on some device.
//!
//! 1. The host has every element, except those of areas that are *dirty*. Such an area has a valid replica, and no area
//!    that overlaps it has one. So different rectangles meet on the host, and only equal ones go from device to device.
//! 2. Nothing reads or writes host elements while a write-back that overlaps them is under way, and nothing writes any
//!    elements while a copy of them is arriving.
//! 3. The task graph keeps conflicting accesses apart, so only an eviction can come between the steps of one access.
//! 4. The host's memory outlives the areas: its owner [`abandon`](Directory::abandon)s them first.
//! 5. A block that anyone but its area shares is *pinned*, and isn't evicted. Shares are made only under the lock.

mod areas;
mod backup;

use std::sync::Arc;

use smallvec::SmallVec;
use tasklane_core::AccessMode;

use self::{
    areas::{AreaState, Areas},
    backup::Backup,
};
use super::{
    copy::{CopyRole, CopyRoute, DeviceCopy, PendingCopies},
    memory::{DeviceBlock, DeviceMemory},
};
use crate::{
    base::{Deadline, Direction, Error, Mutex, MutexGuard},
    data::{matrix::Region, rectangle::Rectangle, rectangle_index::RectangleIndex},
};

#[derive(Default)]
pub(crate) struct Directory {
    areas: Mutex<Areas>,
    /// The dirty areas that running bodies are overwriting on the host. They are not among the `areas` meanwhile.
    backups: Mutex<RectangleIndex<Backup>>,
}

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
    fn on(&self, memory: &DeviceMemory) -> Option<&Replica> {
        self.replicas.iter().find(|replica| replica.block.is_on(memory))
    }

    fn on_mut(&mut self, memory: &DeviceMemory) -> Option<&mut Replica> {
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
fn start_write_back(areas: &mut Areas, directory: &Arc<Directory>, rectangle: &Rectangle, pending: &mut PendingCopies) {
    for (_, other) in areas.overlapping(rectangle, AreaState::WritingBack) {
        if let Some(write_back) = &other.write_back {
            return pending
                .push(write_back.clone(), if other.is_superseded { CopyRole::Conflicting } else { CopyRole::Needed });
        }
    }
    let start = |area: &mut Area| {
        let source = area.sources().next().expect("rule 1").clone();
        let extent = Extent { directory: directory.clone(), rectangle: rectangle.clone(), host: area.host };
        let copy = CopyRoute::Download(source).send(extent);
        area.write_back = Some(copy.clone()).filter(|copy| !copy.is_over());
        copy
    };
    pending.push(areas.edit(rectangle, start).expect("the caller has found it"), CopyRole::Needed);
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
            for area in areas.iter() {
                let copies = area.replicas.iter().flat_map(|replica| &replica.arriving).chain(&area.write_back);
                copies.for_each(|copy| pending.push(copy.clone(), CopyRole::Conflicting));
            }
            if pending.is_empty() {
                *areas = Areas::default();
                return;
            }
            drop(areas);
            _ = pending.block(Deadline::NEVER);
        }
    }

    pub(super) fn evict(self: &Arc<Self>, rectangle: &Rectangle, memory: &DeviceMemory) -> Eviction {
        let (areas, mut pending) = (&mut *self.areas.lock(), PendingCopies::default());
        let Some(area) = areas.get(rectangle) else { return Eviction::InUse };
        let Some(Replica { block, is_valid, .. }) = area.on(memory) else { return Eviction::InUse };
        let (is_shared, is_valid) = (Arc::strong_count(block) > 1, *is_valid);
        let has_other_source = area.sources().any(|other| !other.is_on(memory) && !other.memory().is_lost());
        if is_shared && area.write_back.is_none() {
            Eviction::InUse
        } else if is_shared || is_valid && area.is_dirty && !has_other_source {
            start_write_back(areas, self, rectangle, &mut pending);
            Eviction::WritingBack(pending)
        } else {
            areas.edit(rectangle, |area| area.replicas.retain(|replica| !replica.block.is_on(memory)));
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
    rectangle: Rectangle,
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
        Some(Self { directory: directory.clone(), rectangle: rectangle.clone(), host })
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
        let least = if mode.writes() { AreaState::Clean } else { AreaState::Dirty };
        for other in &areas.list_overlapping(&self.rectangle, least) {
            let area = areas.get(other).expect("starting a write-back removes no area");
            let arrivals = area.replicas.iter().flat_map(|replica| &replica.arriving).filter(|_| mode.writes());
            arrivals.for_each(|copy| pending.push(copy.clone(), CopyRole::Conflicting));
            let is_overwritten = mode == AccessMode::Write && self.rectangle.covers(other);
            if area.is_dirty && !(is_overwritten || spared && *other == self.rectangle) {
                start_write_back(areas, &self.directory, other, &mut pending);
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
            areas
                .list_overlapping(&self.rectangle, AreaState::Clean)
                .iter()
                .for_each(|other| drop(areas.remove(other)));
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
        let area = match areas.get(&self.rectangle).filter(|area| area.on(memory).is_some()) {
            Some(area) => area,
            None => self.add_replica(&mut areas, fresh?),
        };
        let is_sole = area.is_dirty && area.write_back.is_none() && area.replicas.len() == 1;
        let Replica { block, is_valid, .. } = area.on(memory)?;
        block.touch(&self.directory, &self.rectangle);
        Some(PinnedBlock { block: block.clone(), is_settled: *is_valid && (is_sole || !mode.writes()) })
    }

    /// Gives its area a replica that holds nothing yet. It makes the area if there is none.
    fn add_replica<'a>(&self, areas: &'a mut Areas, block: Arc<DeviceBlock>) -> &'a Area {
        if areas.get(&self.rectangle).is_none() {
            let (host, replicas) = (self.host, SmallVec::new());
            areas.insert(
                &self.rectangle,
                Area { host, replicas, is_dirty: false, write_back: None, is_superseded: false },
            );
        }
        areas.edit(&self.rectangle, |area| area.replicas.push(Replica { block, is_valid: false, arriving: None }));
        areas.get(&self.rectangle).expect("an area with a replica is kept")
    }

    /// Takes the next step toward an access in a pinned block. With nothing to wait for, the access may begin.
    pub(crate) fn fill(&self, block: &Arc<DeviceBlock>, mode: AccessMode) -> PendingCopies {
        let (areas, mut pending) = (&mut *self.directory.areas.lock(), PendingCopies::default());
        let area = areas.get(&self.rectangle).expect("rules 3 and 5");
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
            areas.edit(&self.rectangle, |area| area.on_mut(block.memory()).map(|replica| replica.arriving = arriving));
            pending.push(copy, CopyRole::Needed);
        }
        pending
    }

    /// Makes a block that has been [filled](Self::fill) the only replica, since commands that write it have been
    /// enqueued. If their body failed, a block that held nothing is left so, and the datum keeps its value.
    pub(crate) fn commit(&self, block: &Arc<DeviceBlock>, succeeded: bool) {
        let areas = &mut *self.directory.areas.lock();
        let own = || areas.get(&self.rectangle)?.on(block.memory());
        if !succeeded && !own().is_some_and(|own| own.is_valid) {
            return;
        }
        for other in &areas.list_overlapping(&self.rectangle, AreaState::Clean) {
            areas.edit(other, |area| {
                area.invalidate();
                if *other == self.rectangle {
                    area.replicas.push(Replica { block: block.clone(), is_valid: true, arriving: None });
                    area.is_dirty = true;
                }
            });
        }
    }

    /// Records the end of a copy.
    pub(super) fn end_copy(&self, route: &CopyRoute, succeeded: bool) {
        self.directory.areas.lock().edit(&self.rectangle, |area| match route {
            CopyRoute::Download(_) => {
                area.is_dirty &= !succeeded || area.is_superseded;
                (area.write_back, area.is_superseded) = (None, false);
            }
            CopyRoute::Upload(to) | CopyRoute::Peer { to, .. } => {
                if let Some(replica) = area.on_mut(to.memory()) {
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
        areas.get(&self.rectangle).is_some_and(is_here)
            || areas.overlapping(&self.rectangle, AreaState::Dirty).all(|(_, area)| !area.is_dirty || !is_here(area))
    }

    /// The seconds of copying that an access would take in a device's memory, or else on the host.
    pub(crate) fn copy_seconds(&self, memory: Option<&DeviceMemory>, mode: AccessMode) -> f64 {
        let areas = self.directory.areas.lock();
        let mut link = Direction::In;
        if let Some((area, memory)) = areas.get(&self.rectangle).zip(memory) {
            if area.on(memory).is_some_and(|replica| replica.is_valid || replica.arriving.is_some()) {
                return 0.0;
            } else if area.is_dirty && area.sources().any(|source| memory.is_linked_to(source.memory())) {
                link = Direction::Peer;
            }
        }
        let inward =
            memory.filter(|_| mode != AccessMode::Write).map_or(0.0, |memory| memory.predict(link, self.bytes()));
        if link == Direction::Peer {
            return inward;
        }
        let is_overwritten = |other: &Rectangle| mode == AccessMode::Write && self.rectangle.covers(other);
        let others = areas.overlapping(&self.rectangle, AreaState::Dirty);
        let outward = others.filter(|(other, area)| area.is_dirty && !is_overwritten(other)).filter_map(|(_, area)| {
            Some(area.sources().next()?.memory().predict(Direction::Out, area.host.rows * area.host.columns))
        });
        inward + outward.sum::<f64>()
    }
}
