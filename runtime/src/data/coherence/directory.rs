//! Which memories hold which parts of a datum. An *area* is a rectangle that has a copy on some device.
//!
//! 1. The host has every element, except those of areas that are *ahead*. Such an area has a valid copy, and no area that
//!    overlaps it has one. So different rectangles meet on the host, and only equal ones go from device to device.
//! 2. Nothing reads or writes host elements while a write-back that overlaps them is under way, and nothing writes any
//!    elements while a copy of them is arriving.
//! 3. The task graph keeps conflicting accesses apart, so between the steps of one access only an eviction can intervene.
//! 4. The host's memory outlives the areas: its owner [`abandon`](Directory::abandon)s them first.
//! 5. A block that anyone but its area shares is in use, and isn't evicted. Shares are made only under the lock.

use std::{collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;
use tasklane_core::AccessMode;

use super::{
    areas::{AreaKey, overlapping},
    copy::{CopyRoute, DeviceCopy, PendingCopies, Stake},
    memory::{DeviceBlock, DeviceMemory},
};
use crate::{
    base::{Deadline, Direction, Error, Mutex},
    data::{matrix::Region, rectangle::Rectangle},
};

#[derive(Default)]
pub(crate) struct Directory(Mutex<Areas>);

type Areas = BTreeMap<AreaKey, Area>;

struct Area {
    host: Region,
    replicas: SmallVec<[Replica; 1]>,
    is_ahead: bool,
    leaving: Option<Arc<DeviceCopy>>,
    /// It has been written since the write-back in `leaving` began.
    is_superseded: bool,
}

struct Replica {
    block: Arc<DeviceBlock>,
    is_valid: bool,
    arriving: Option<Arc<DeviceCopy>>,
}

impl Area {
    fn on(&mut self, node: &DeviceMemory) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.block.is_on(node))
    }

    /// The valid copies, with those on devices that have been lost last.
    fn sources(&self) -> impl Iterator<Item = &Arc<DeviceBlock>> {
        let valid =
            move |is_lost| self.replicas.iter().filter(move |r| r.is_valid && r.block.node.is_lost() == is_lost);
        valid(false).chain(valid(true)).map(|replica| &replica.block)
    }

    /// Forgets its copies.
    fn invalidate(&mut self) {
        self.replicas.clear();
        (self.is_ahead, self.is_superseded) = (false, self.leaving.is_some());
    }
}

/// Starts to bring home an area that is ahead, unless that or an older write-back of the same elements is under way.
fn write_back(areas: &mut Areas, directory: &Arc<Directory>, key: AreaKey, waits: &mut PendingCopies) {
    for other in overlapping(areas, key).iter().map(|other| &areas[other]) {
        if let Some(leaving) = &other.leaving {
            return waits.push(leaving.clone(), if other.is_superseded { Stake::InTheWay } else { Stake::Needed });
        }
    }
    let area = areas.get_mut(&key).expect("the caller has found it");
    let source = area.sources().next().expect("rule 1").clone();
    let transfer = CopyRoute::Download(source).send(Extent { directory: directory.clone(), key, host: area.host });
    area.leaving = Some(transfer.clone()).filter(|transfer| !transfer.is_over());
    waits.push(transfer, Stake::Needed);
}

/// Changes an area, if there is one, and removes it if that leaves it with nothing.
fn edit<R>(areas: &mut Areas, key: AreaKey, change: impl FnOnce(&mut Area) -> R) -> Option<R> {
    let area = areas.get_mut(&key)?;
    let outcome = change(area);
    if area.replicas.is_empty() && area.leaving.is_none() {
        areas.remove(&key);
    }
    Some(outcome)
}

pub(crate) enum Eviction {
    Done,
    /// It can be evicted after these.
    Leaving(PendingCopies),
    InUse,
}

impl Directory {
    pub(in crate::data) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Forgets every copy, once no transfer can touch the host's memory. No access may be under way or to come.
    pub(in crate::data) fn abandon(&self) {
        loop {
            let (mut waits, mut areas) = (PendingCopies::default(), self.0.lock());
            for area in areas.values() {
                let transfers = area.replicas.iter().flat_map(|replica| &replica.arriving).chain(&area.leaving);
                transfers.for_each(|transfer| waits.push(transfer.clone(), Stake::InTheWay));
            }
            if waits.is_empty() {
                return areas.clear();
            }
            drop(areas);
            _ = waits.block(Deadline::NEVER);
        }
    }

    pub(super) fn evict(self: &Arc<Self>, key: AreaKey, node: &DeviceMemory) -> Eviction {
        let (areas, mut waits) = (&mut *self.0.lock(), PendingCopies::default());
        let Some(area) = areas.get_mut(&key) else { return Eviction::InUse };
        let Some(Replica { block, is_valid, .. }) = area.on(node) else { return Eviction::InUse };
        let (is_shared, is_valid) = (Arc::strong_count(block) > 1, *is_valid);
        let has_twin = area.sources().any(|other| !other.is_on(node) && !other.node.is_lost());
        if is_shared && area.leaving.is_none() {
            Eviction::InUse
        } else if is_shared || is_valid && area.is_ahead && !has_twin {
            write_back(areas, self, key, &mut waits);
            Eviction::Leaving(waits)
        } else {
            edit(areas, key, |area| area.replicas.retain(|replica| !replica.block.is_on(node)));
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

pub(crate) struct BlockLease {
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
    pub(super) host: Region,
}

impl Extent {
    /// # Safety
    ///
    /// The datum lies in `whole`, which has the rectangle, and outlives the directory's areas (rule 4). The site's methods
    /// are called only for an access that the task graph, a claim or a loan allows (rule 3), and those that involve a
    /// device only for plain data.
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
        // SAFETY: the caller's promise.
        let start = unsafe { whole.start.add((rows.start + columns.start * whole.stride) * element_size) };
        // With one column, nothing has bounded the leading dimension.
        let stride = element_size * if columns.len() == 1 { rows.len() } else { whole.stride };
        let host = Region { start, rows: rows.len() * element_size, columns: columns.len(), stride };
        Some(Self { directory: directory.clone(), key: AreaKey::new(rectangle), host })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.host.rows * self.host.columns
    }

    /// Starts the write-backs that an access needs, but not its own area's if that is `spared`, and lists what it must wait
    /// for (rules 1 and 2).
    fn clear_way(&self, areas: &mut Areas, mode: AccessMode, spared: bool) -> PendingCopies {
        let mut waits = PendingCopies::default();
        for key in overlapping(areas, self.key) {
            let area = &areas[&key];
            let arrivals = area.replicas.iter().flat_map(|replica| &replica.arriving).filter(|_| mode.writes());
            arrivals.for_each(|transfer| waits.push(transfer.clone(), Stake::InTheWay));
            if area.is_ahead && !(mode == AccessMode::Write && self.key.covers(key) || spared && key == self.key) {
                write_back(areas, &self.directory, key, &mut waits);
            } else if let Some(leaving) = &area.leaving {
                waits.push(leaving.clone(), Stake::InTheWay);
            }
        }
        waits
    }

    /// Starts what [`copy_to_host`](Self::copy_to_host) would wait for.
    pub(crate) fn start_copy_to_host(&self, mode: AccessMode) {
        _ = self.clear_way(&mut self.directory.0.lock(), mode, false);
    }

    /// Readies the host's elements for an access. One that writes leaves no copy.
    pub(crate) fn copy_to_host(&self, mode: AccessMode, deadline: Deadline) -> Result<(), Error> {
        loop {
            let mut areas = self.directory.0.lock();
            let waits = self.clear_way(&mut areas, mode, false);
            if waits.is_empty() {
                let stale = if mode.writes() { overlapping(&areas, self.key) } else { SmallVec::new() };
                stale.iter().for_each(|key| drop(areas.remove(key)));
                return Ok(());
            }
            drop(areas);
            waits.block(deadline)?;
        }
    }

    /// Its block on a node, which is the most recently used from now on. If it has none, it takes the `fresh` one.
    pub(crate) fn lease(
        &self,
        node: &DeviceMemory,
        mode: AccessMode,
        fresh: Option<Arc<DeviceBlock>>,
    ) -> Option<BlockLease> {
        let mut areas = self.directory.0.lock();
        let area = match areas.get_mut(&self.key) {
            Some(area) => area,
            None if fresh.is_none() => return None,
            None => {
                let (host, replicas) = (self.host, SmallVec::new());
                areas.entry(self.key).or_insert(Area {
                    host,
                    replicas,
                    is_ahead: false,
                    leaving: None,
                    is_superseded: false,
                })
            }
        };
        if area.on(node).is_none() {
            area.replicas.push(Replica { block: fresh?, is_valid: false, arriving: None });
        }
        let is_sole = area.is_ahead && area.leaving.is_none() && area.replicas.len() == 1;
        let Replica { block, is_valid, .. } = area.on(node)?;
        block.touch(&self.directory, self.key);
        Some(BlockLease { block: block.clone(), is_settled: *is_valid && (is_sole || !mode.writes()) })
    }

    /// Takes the next step toward an access in a leased block. With nothing to wait for, the access may begin.
    pub(crate) fn fill(&self, block: &Arc<DeviceBlock>, mode: AccessMode) -> PendingCopies {
        let (areas, mut waits) = (&mut *self.directory.0.lock(), PendingCopies::default());
        let area = areas.get_mut(&self.key).expect("rules 3 and 5");
        let peer = area.sources().find(|source| area.is_ahead && block.node.is_linked_to(&source.node)).cloned();
        let replica = area.on(&block.node).expect("rules 3 and 5");
        let is_filled = replica.is_valid || mode == AccessMode::Write;
        if let Some(arriving) = &replica.arriving {
            waits.push(arriving.clone(), if is_filled { Stake::InTheWay } else { Stake::Needed });
        } else if !is_filled || mode.writes() {
            waits = self.clear_way(areas, mode, is_filled || peer.is_some());
        }
        if !is_filled && waits.is_empty() {
            let to = block.clone();
            let transfer = match peer {
                Some(from) => CopyRoute::Peer { from, to }.send(self.clone()),
                None => CopyRoute::Upload(to).send(self.clone()),
            };
            let arriving = Some(transfer.clone()).filter(|transfer| !transfer.is_over());
            edit(areas, self.key, |area| area.on(&block.node).map(|replica| replica.arriving = arriving));
            waits.push(transfer, Stake::Needed);
        }
        waits
    }

    /// Makes a block that has been [filled](Self::fill) the only copy, since commands that write it have been enqueued. If
    /// their body failed, a block that held nothing is left so, and the datum keeps its value.
    pub(crate) fn commit(&self, block: &Arc<DeviceBlock>, succeeded: bool) {
        let areas = &mut *self.directory.0.lock();
        if !succeeded
            && edit(areas, self.key, |area| area.on(&block.node).is_some_and(|own| own.is_valid)) != Some(true)
        {
            return;
        }
        for key in overlapping(areas, self.key) {
            edit(areas, key, |area| {
                area.invalidate();
                if key == self.key {
                    area.replicas.push(Replica { block: block.clone(), is_valid: true, arriving: None });
                    area.is_ahead = true;
                }
            });
        }
    }

    /// Records the end of a transfer.
    pub(super) fn land(&self, route: &CopyRoute, succeeded: bool) {
        edit(&mut self.directory.0.lock(), self.key, |area| match route {
            CopyRoute::Download(_) => {
                area.is_ahead &= !succeeded || area.is_superseded;
                (area.leaving, area.is_superseded) = (None, false);
            }
            CopyRoute::Upload(to) | CopyRoute::Peer { to, .. } => {
                area.on(&to.node)
                    .into_iter()
                    .for_each(|replica| (replica.is_valid, replica.arriving) = (succeeded, None));
            }
        });
    }

    /// Whether an access on this node needs no write-back, which could be of a block that a kernel is still writing.
    pub(crate) fn is_clear_on(&self, node: &DeviceMemory) -> bool {
        let areas = self.directory.0.lock();
        let is_here = |area: &Area| area.replicas.iter().any(|replica| replica.is_valid && replica.block.is_on(node));
        areas.get(&self.key).is_some_and(is_here)
            || overlapping(&areas, self.key).iter().map(|key| &areas[key]).all(|area| !area.is_ahead || !is_here(area))
    }

    /// The seconds of copying that an access would take on a node, or on the host.
    pub(crate) fn distance(&self, node: Option<&DeviceMemory>, mode: AccessMode) -> f64 {
        let areas = &mut *self.directory.0.lock();
        let mut link = Direction::In;
        if let Some((area, node)) = areas.get_mut(&self.key).zip(node) {
            if area.on(node).is_some_and(|replica| replica.is_valid || replica.arriving.is_some()) {
                return 0.0;
            } else if area.is_ahead && area.sources().any(|source| node.is_linked_to(&source.node)) {
                link = Direction::Peer;
            }
        }
        let inward = node.filter(|_| mode != AccessMode::Write).map_or(0.0, |node| node.predict(link, self.bytes()));
        let stays = |&key: &AreaKey| link == Direction::Peer || mode == AccessMode::Write && self.key.covers(key);
        let ahead = overlapping(areas, self.key).into_iter().filter(|key| !stays(key)).map(|key| &areas[&key]);
        let outward = ahead.filter(|area| area.is_ahead).filter_map(|area| {
            Some(area.sources().next()?.node.predict(Direction::Out, area.host.rows * area.host.columns))
        });
        inward + outward.sum::<f64>()
    }
}
