//! The runtime's threads: one for each core, the watcher, those of its services, and spares that stand in for waiting
//! tasks.

use std::{
    io, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Scheduler, Seat, pool::SeatWithoutThread};
use crate::base::{Error, ErrorKind, JoinHandle, Mutex, Parker, after, simulation, spawn};

/// How long a spare thread stays idle before it ends.
const SPARE_LIFE: Duration = Duration::from_secs(2);

/// With this many tasks waiting, a new nested group runs depth first. Going breadth first, a recursion would otherwise
/// need a thread for each of its inner nodes.
const MANY_WAITING: usize = 64;

#[derive(Default)]
pub(crate) struct Threads {
    handles: Mutex<Vec<JoinHandle>>,
    /// How many tasks are asleep in a wait, each on a thread of its own.
    waiting: AtomicUsize,
    /// Whether the system refused the last spare, so that waiters can't count on one.
    short: AtomicBool,
}

impl Threads {
    pub(super) fn are_short(&self) -> bool {
        self.short.load(Relaxed)
    }

    pub(super) fn start(&self, scheduler: &Scheduler) -> Result<(), Error> {
        if scheduler.settings.pin && scheduler.cpus.is_empty() {
            let message = "workers can't be pinned, since this system doesn't say which CPUs it has; turn pinning off";
            return Err(Error::new(ErrorKind::InvalidSetting, message));
        }
        let workers = scheduler
            .workers()
            .try_for_each(|worker| self.spawn_worker(scheduler, scheduler.pool.add_idle_thread(worker), None));

        simulation::set_worker_count(scheduler.settings.workers);
        scheduler.default.note_size(scheduler);
        let services =
            workers.and_then(|()| scheduler.services.iter().try_for_each(|service| service.clone().start(scheduler)));
        let watcher = || {
            if scheduler.settings.simulated.is_some() {
                Ok(())
            } else {
                self.spawn(scheduler, "tasklane-watch", |scheduler| scheduler.lending.watch(&scheduler))
            }
        };
        services.and_then(|()| watcher()).map_err(|error| {
            let message = format!("can't start a thread: {error}; ask for fewer workers, or for smaller stacks");
            Error::new(ErrorKind::OutOfResources, message)
        })
    }

    /// Ends the threads. No group is left by now, so none is running a task.
    pub(super) fn stop(&self, scheduler: &Scheduler) {
        scheduler.pool.close();
        scheduler.lending.close();
        scheduler.services.iter().for_each(|service| service.stop());
        let handles = mem::take(&mut *self.handles.lock());
        handles.into_iter().for_each(JoinHandle::join);
        scheduler.services.iter().for_each(|service| service.finish());
    }

    /// Whether a task that waits should avoid needing a spare thread to stand in for it.
    pub(super) fn is_short_of_spares(&self) -> bool {
        self.are_short() || self.waiting.load(Relaxed) >= MANY_WAITING
    }

    /// Counts a task that has given up its seat to wait, or one that has a seat again.
    pub(super) fn count_waiting(&self, waits: bool) {
        _ = if waits { self.waiting.fetch_add(1, Relaxed) } else { self.waiting.fetch_sub(1, Relaxed) };
    }

    pub(super) fn spawn_spare(&self, scheduler: &Scheduler, SeatWithoutThread(parker): SeatWithoutThread<Seat>) {
        let refused = self.spawn_worker(scheduler, parker.clone(), Some(SPARE_LIFE)).is_err();
        self.short.store(refused, Relaxed);
        if refused {
            if let Some(seat) = parker.take_seat() {
                scheduler.pool.release(seat.worker(), seat, None);
            }
            scheduler.pool.wake_waiters();
        }
    }

    fn spawn_worker(
        &self,
        scheduler: &Scheduler,
        parker: Arc<Parker<Seat>>,
        idle_life: Option<Duration>,
    ) -> io::Result<()> {
        self.spawn(scheduler, "tasklane", move |scheduler| {
            while let Some(seat) = scheduler.pool.await_seat(&parker, idle_life.and_then(after)) {
                seat.work(&scheduler, &parker);
            }
        })
    }

    /// Starts a thread that the runtime joins when it ends.
    pub(super) fn spawn(
        &self,
        scheduler: &Scheduler,
        name: &str,
        main: impl FnOnce(Arc<Scheduler>) + Send + 'static,
    ) -> io::Result<()> {
        let shared = scheduler.this.upgrade().expect("the caller has a reference");
        let mut handles = self.handles.lock();
        handles.retain(|handle| !handle.is_finished());
        // A spare may be started by a thread of another rank, or of none.
        handles.push(scheduler.locals.enter(|| spawn(name, scheduler.settings.stack_size, move || main(shared)))?);
        Ok(())
    }
}
