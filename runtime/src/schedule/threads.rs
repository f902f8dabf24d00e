//! The runtime's threads: one for each core, the watcher, those of its services, and spares that stand in for waiting tasks.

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

/// With this many tasks waiting, a new nested group is *pressing*. Going breadth first, a recursion would otherwise need a
/// thread for each of its inner nodes.
const MANY_WAITING: usize = 64;

#[derive(Default)]
pub(crate) struct Threads {
    handles: Mutex<Vec<JoinHandle>>,
    /// How many tasks are asleep in a wait, each on a thread of its own.
    waiting: AtomicUsize,
    /// The system refused the last spare, so waiters can't count on one.
    short: AtomicBool,
}

impl Threads {
    pub(super) fn are_short(&self) -> bool {
        self.short.load(Relaxed)
    }
}

impl Scheduler {
    pub(super) fn start(&self) -> Result<(), Error> {
        if self.settings.pin && self.cpus.is_empty() {
            let message = "workers can't be pinned, since this system doesn't say which CPUs it has; turn pinning off";
            return Err(Error::new(ErrorKind::InvalidSetting, message));
        }
        let workers = self.workers().try_for_each(|worker| self.spawn_worker(self.pool.add_idle_thread(worker), None));

        simulation::set_worker_count(self.settings.workers);
        self.note_size(&self.default);
        let services = workers.and_then(|()| self.services.iter().try_for_each(|service| service.clone().start(self)));
        let watcher =
            || if self.settings.simulated.is_some() { Ok(()) } else { self.spawn("tasklane-watch", Self::watch) };
        services.and_then(|()| watcher()).map_err(|error| {
            let message = format!("can't start a thread: {error}; ask for fewer workers, or for smaller stacks");
            Error::new(ErrorKind::OutOfResources, message)
        })
    }

    /// Ends the threads. No group is left by now, so none is running a task.
    pub(super) fn stop(&self) {
        self.pool.close();
        self.lending.close();
        self.services.iter().for_each(|service| service.stop());
        let handles = mem::take(&mut *self.threads.handles.lock());
        handles.into_iter().for_each(JoinHandle::join);
        self.services.iter().for_each(|service| service.finish());
    }

    /// Whether a task that waits should rather not need another thread to stand in for it.
    pub(super) fn is_short_of_spares(&self) -> bool {
        self.threads.are_short() || self.threads.waiting.load(Relaxed) >= MANY_WAITING
    }

    /// Counts a task that has given up its seat to wait, or one that has a seat again.
    pub(super) fn count_waiting(&self, waits: bool) {
        _ = if waits { self.threads.waiting.fetch_add(1, Relaxed) } else { self.threads.waiting.fetch_sub(1, Relaxed) };
    }

    pub(super) fn spawn_spare(&self, SeatWithoutThread(parker): SeatWithoutThread<Seat>) {
        let refused = self.spawn_worker(parker.clone(), Some(SPARE_LIFE)).is_err();
        self.threads.short.store(refused, Relaxed);
        if refused {
            parker.take_seat().into_iter().for_each(|seat| self.pool.release(seat.worker, seat, None));
            self.pool.wake_waiters();
        }
    }

    fn spawn_worker(&self, parker: Arc<Parker<Seat>>, idle_life: Option<Duration>) -> io::Result<()> {
        self.spawn("tasklane", move |scheduler| {
            while let Some(seat) = scheduler.pool.await_seat(&parker, idle_life.and_then(|life| after(life))) {
                scheduler.work(seat, &parker);
            }
        })
    }

    /// Starts a thread that the runtime joins when it ends.
    pub(crate) fn spawn(&self, name: &str, main: impl FnOnce(Arc<Self>) + Send + 'static) -> io::Result<()> {
        let scheduler = self.this.upgrade().expect("the caller has a reference");
        let mut handles = self.threads.handles.lock();
        handles.retain(|handle| !handle.is_finished());
        // A spare may be started by a thread of another rank, or of none.
        handles.push(self.locals.enter(|| spawn(name, self.settings.stack_size, move || main(scheduler)))?);
        Ok(())
    }
}
