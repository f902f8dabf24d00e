//! The runtime's threads: one for each worker, the watcher, and spares that stand in for tasks that are waiting.

use std::{
    io, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use super::{Scheduler, Seat, bell::Bell, pool::Unstaffed};
use crate::{
    Error, ErrorKind,
    platform::{self, JoinHandle, Mutex},
};

/// How long a spare thread stays idle before it ends.
const SPARE_LIFE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Threads {
    handles: Mutex<Vec<JoinHandle<()>>>,
    /// The system refused the last spare, so waiters can't count on one.
    short: AtomicBool,
}

impl Threads {
    pub(super) fn are_short(&self) -> bool {
        self.short.load(Relaxed)
    }
}

impl Scheduler {
    pub(crate) fn start(&self) -> Result<(), Error> {
        let workers = (0..self.settings.workers).try_for_each(|_| self.spawn_worker(self.pool.enlist(), None));
        workers.and_then(|()| self.spawn("tasklane-watch", Self::watch)).map_err(|error| {
            let message = format!("can't start a thread: {error}; ask for fewer workers, or for smaller stacks");
            Error::new(ErrorKind::OutOfResources, message)
        })
    }

    /// Ends the threads. No flow is left by now, so none is running a task.
    pub(crate) fn stop(&self) {
        self.pool.close();
        self.lending.close();
        let handles = mem::take(&mut *self.threads.handles.lock());
        for handle in handles.into_iter().filter(|handle| handle.thread().id() != thread::current().id()) {
            // A panic there has been printed, and a destructor is no place to raise it again.
            drop(handle.join());
        }
    }

    pub(super) fn spawn_spare(&self, Unstaffed(bell): Unstaffed<Seat>) {
        let refused = self.spawn_worker(bell.clone(), Some(SPARE_LIFE)).is_err();
        self.threads.short.store(refused, Relaxed);
        if refused {
            bell.take_seat().into_iter().for_each(|seat| self.pool.release(seat));
            self.pool.stop_searching();
            self.pool.rouse_waiters();
        }
    }

    fn spawn_worker(&self, bell: Arc<Bell<Seat>>, idle_life: Option<Duration>) -> io::Result<()> {
        self.spawn("tasklane", move |scheduler| {
            while let Some(seat) = scheduler.pool.await_seat(&bell, idle_life.and_then(platform::after)) {
                scheduler.work(seat, &bell);
            }
        })
    }

    fn spawn(&self, name: &str, main: impl FnOnce(Arc<Self>) + Send + 'static) -> io::Result<()> {
        let scheduler = self.this.upgrade().expect("the caller has a reference");
        let mut handles = self.threads.handles.lock();
        handles.retain(|handle| !handle.is_finished());
        handles.push(platform::spawn(name, self.settings.stack_size, move || main(scheduler))?);
        Ok(())
    }
}
