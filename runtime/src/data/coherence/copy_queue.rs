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
use crate::base::{Direction, Error, ErrorKind, Instant, Mutex, Parker, now};

/// Two copies are enqueued, so that the link never waits, and more while they are small. Others stay here, where an
/// urgent one can overtake them.
const MOST_COPIES: usize = 16;
const MOST_BYTES: usize = 1 << 20;

pub(crate) struct CopyQueue {
    orders: Mutex<Orders>,
    parker: Parker<()>,
}

#[derive(Default)]
struct Orders {
    /// These are in `all` too, and are carried out from whichever reaches them first.
    urgent: VecDeque<Arc<DeviceCopy>>,
    all: VecDeque<Arc<DeviceCopy>>,
    is_closed: bool,
}

impl Default for CopyQueue {
    fn default() -> Self {
        Self { orders: Mutex::default(), parker: Parker::new() }
    }
}

impl CopyRoute {
    fn node(&self) -> &Arc<DeviceMemory> {
        let (Self::Upload(block) | Self::Download(block) | Self::Peer { to: block, .. }) = self;
        &block.node
    }

    pub(super) fn courier(&self) -> &CopyQueue {
        if matches!(self, Self::Download(_)) { &self.node().outbound } else { &self.node().inbound }
    }

    /// Under the directory's lock. So the transfer is over on return only if it has been refused, and will never land.
    pub(super) fn send(self, site: Extent) -> Arc<DeviceCopy> {
        let (node, is_out) = (self.node().clone(), matches!(self, Self::Download(_)));
        let (courier, transfer) = (if is_out { &node.outbound } else { &node.inbound }, DeviceCopy::new(site, self));
        let mut orders = courier.orders.lock();
        if orders.is_closed {
            drop((orders, transfer.take_order()));
            let message = format!("needed a datum that {node} could not write back before its runtime ended");
            transfer.complete(Err(Error::new(ErrorKind::Device, message)));
        } else {
            orders.all.push_back(transfer.clone());
            courier.parker.unpark();
        }
        transfer
    }
}

struct Trip<D: Driver> {
    transfer: Arc<DeviceCopy>,
    site: Extent,
    route: CopyRoute,
    began: Instant,
    event: Result<D::Event, devices::Error>,
}

impl CopyQueue {
    pub(super) fn hurry(&self, transfer: Arc<DeviceCopy>) {
        self.orders.lock().urgent.push_back(transfer);
        self.parker.unpark();
    }

    /// It ends once it has carried out the orders that it has.
    pub(crate) fn close(&self) {
        self.orders.lock().is_closed = true;
        self.parker.unpark();
    }

    /// The next order, or else whether more may come.
    fn next(&self) -> Result<(Arc<DeviceCopy>, Extent, CopyRoute), bool> {
        loop {
            let mut orders = self.orders.lock();
            let transfer = orders.urgent.pop_front().or_else(|| orders.all.pop_front()).ok_or(!orders.is_closed)?;
            drop(orders);
            if let Some((site, route)) = transfer.take_order() {
                return Ok((transfer, site, route));
            }
        }
    }

    /// The courier's thread.
    pub(super) fn run<D: Driver>(&self, device: &Device<D>) {
        let (driver, mut queue, mut trips, mut free_since) = (device.driver(), None, VecDeque::<Trip<D>>::new(), now());
        loop {
            let bytes: usize = trips.iter().map(|trip| trip.site.bytes()).sum();
            let has_room = trips.len() < 2 || trips.len() < MOST_COPIES && bytes < MOST_BYTES;
            let is_over = |trip: &Trip<D>| trip.event.as_ref().map_or(true, |event| driver.poll(event).is_ready());
            let order = if has_room && !trips.front().is_some_and(is_over) { self.next() } else { Err(true) };
            match (order, trips.is_empty()) {
                (Ok((transfer, site, route)), _) => {
                    let queue = match &mut queue {
                        Some(queue) => Ok(&*queue),
                        unopened => driver.queue().map(|queue| &*unopened.insert(queue)),
                    };
                    let began = now();
                    let event = queue.and_then(|queue| enqueue(driver, queue, &site, &route));
                    trips.push_back(Trip { transfer, site, route, began, event });
                }
                (Err(_), false) => trips.pop_front().into_iter().for_each(|trip| trip.end(driver, &mut free_since)),
                (Err(true), true) => self.parker.park(None),
                (Err(false), true) => return,
            }
        }
    }
}

fn enqueue<D: Driver>(
    driver: &D,
    queue: &D::Queue,
    site: &Extent,
    route: &CopyRoute,
) -> Result<D::Event, devices::Error> {
    fn on_device<D: Driver>(block: &DeviceBlock, bytes: usize) -> (driver::Place<'_, D>, usize) {
        let owner = block.view().driver().expect("only devices of one driver are linked");
        (driver::Place::Device(owner, block.view().address(), 0), bytes)
    }

    let (host, bytes, runs) =
        ((driver::Place::Host(site.host.start), site.host.stride), site.host.rows, site.host.columns);
    let ((from, from_pitch), (to, to_pitch)) = match route {
        CopyRoute::Upload(to) => (host, on_device(to, bytes)),
        CopyRoute::Download(from) => (on_device(from, bytes), host),
        CopyRoute::Peer { from, to } => (on_device(from, bytes), on_device(to, bytes)),
    };
    // SAFETY: the blocks were made for this site and are kept until the trip ends. Until then the directory keeps the host's
    // elements alive, and others away from them (its rules 2 and 4).
    unsafe { driver.copy(queue, driver::Transfer { from, from_pitch, to, to_pitch, bytes, runs }) }?;
    driver.mark(queue)
}

impl<D: Driver> Trip<D> {
    fn end(self, driver: &D, free_since: &mut Instant) {
        let Self { transfer, site, route, began, event } = self;
        let outcome = event.and_then(|event| driver.wait(&event));
        let began = began.max(std::mem::replace(free_since, now()));
        let (node, bytes) = (route.node(), site.bytes());
        let (link, direction) = match route {
            CopyRoute::Upload(_) => (Direction::In, "to"),
            CopyRoute::Download(_) => (Direction::Out, "from"),
            CopyRoute::Peer { .. } => (Direction::Peer, "from another device to"),
        };
        let outcome = outcome
            .map(|()| node.record(link, bytes, (*free_since - began).as_secs_f64()))
            .map_err(|error| node.blame(format_args!("needed a copy of {bytes} bytes {direction}"), error));
        site.land(&route, outcome.is_ok());
        // First, so that whoever wakes finds the blocks free to be evicted.
        drop((site, route));
        transfer.complete(outcome);
    }
}
