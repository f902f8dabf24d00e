//! How a simulated rank passes the time. A wait sleeps until there is news, so it costs nothing however long it is.

use core::{
    fmt,
    panic::Location,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};
use std::{boxed::Box, sync::Arc, thread};

use super::{
    actor::{self, Actor},
    kernel::{Kernel, Locked, RankId, Role, Wait},
};
use crate::{
    Error,
    backend::{Idle, Process},
    error::error,
    host::Stage,
    sim::report::duration,
};

/// A look that finds nothing takes this fraction of the time since the last news, which bounds the error that it adds.
const BACK_OFF: f64 = 1.0 / 32.0;
const SHORTEST_LOOK: f64 = 1e-6;
const LONGEST_POLL: f64 = 1e-3;
/// A change ends a watch anyway.
const LONGEST_WATCH: f64 = 1.0;
/// So many glances count as one poll. A loop that waits on shared memory lets others run, and one that computes is hardly slowed.
const GLANCES: u32 = 256;

pub(super) struct Resident {
    pub(super) kernel: Arc<Kernel>,
    pub(super) rank: RankId,
    glances: AtomicU32,
}

impl Resident {
    pub(super) fn new(kernel: Arc<Kernel>, rank: RankId) -> Arc<Self> {
        Arc::new(Self { kernel, rank, glances: AtomicU32::new(0) })
    }

    fn calling<R>(&self, act: impl FnOnce(&Actor) -> R) -> R {
        Actor::calling(&self.kernel, self.rank, act)
    }

    /// The state, at the time that the caller's measured computing has brought it to.
    pub(super) fn enter(&self) -> Locked<'_> {
        if self.kernel.simulation.measured.is_some() {
            self.calling(Actor::catch_up);
        }
        self.kernel.lock()
    }

    pub(super) fn check(&self, state: &Locked<'_>) -> Result<(), Error> {
        state.check()?;
        match state.ranks[self.rank].is_over {
            true => Err(error!(Closed, "the simulated job has ended")),
            false => Ok(()),
        }
    }
}

impl Process for Resident {
    fn poll(&self) -> Result<(), Error> {
        if actor::is_quiet() {
            return self.kernel.lock().check();
        }
        self.calling(|actor| {
            let mut state = self.enter();
            self.check(&state)?;
            let now = state.engine.now;
            let cost = (now - *state.ranks[self.rank].polling_since.get_or_insert(now)) * BACK_OFF;
            let until = Some(now + cost.clamp(SHORTEST_LOOK, LONGEST_POLL));
            state.nudge(self.rank);
            actor.suspend(state, Wait { news: Some(self.rank), until, ..Wait::default() }, &"something that it polls");
            Ok(())
        })
    }

    fn pause(&self, idle: &mut Idle, awaited: &dyn fmt::Display) -> Result<(), Error> {
        self.calling(|actor| {
            let state = self.enter();
            self.check(&state)?;
            let (now, news) = (state.engine.now, state.ranks[self.rank].news);
            // The count is read before the look that decides to sleep, so no news is missed.
            if idle.news.replace(news) == Some(news) {
                let waited = now - idle.since.get_or_insert(duration(now)).as_secs_f64();
                let look = idle.is_watching.then(|| now + (waited * BACK_OFF).clamp(SHORTEST_LOOK, LONGEST_WATCH));
                let deadline = idle.deadline.map(|deadline| deadline.as_secs_f64());
                let until = look.into_iter().chain(deadline).reduce(f64::min);
                let (news, change, is_firm) = (Some(self.rank), idle.is_watching, deadline.is_some());
                actor.suspend(state, Wait { news, change, until, is_firm, ..Wait::default() }, awaited);
                idle.news = Some(self.kernel.lock().ranks[self.rank].news);
            }
            Ok(())
        })
    }

    fn now(&self) -> Duration {
        duration(self.enter().engine.now)
    }
}

impl Stage for Resident {
    fn note(&self, place: &'static Location<'static>) {
        actor::note(place);
    }

    fn charge(&self, flops: u64) {
        self.calling(|actor| actor.charge(flops));
    }

    fn is_dry(&self) -> bool {
        self.kernel.simulation.is_dry
    }

    fn announce(&self) {
        self.enter().announce();
    }

    fn quietly(&self, work: &mut dyn FnMut()) {
        Actor::quietly(work);
    }

    fn glance(&self) {
        if self.glances.fetch_add(1, Relaxed) % GLANCES == GLANCES - 1 {
            _ = self.poll();
        }
    }

    fn attend(&self, mut turn: Box<dyn FnMut() + Send>) -> Result<(), Error> {
        let (kernel, rank) = (self.kernel.clone(), self.rank);
        let mut serve = move |actor: &Actor, kernel: &Kernel| {
            loop {
                let news = kernel.lock().ranks[rank].news;
                Actor::quietly(&mut turn);
                let state = kernel.lock();
                if state.ranks[rank].is_over {
                    return;
                } else if state.ranks[rank].news == news {
                    actor.suspend(state, Wait { news: Some(rank), nudge: true, ..Wait::default() }, &"");
                }
            }
        };
        let builder = thread::Builder::new().name("tasklane-progress".into());
        let main = move || Actor::calling(&kernel, rank, |actor| serve(actor, &kernel));
        let started = Actor::start(&self.kernel, (rank, Role::Helper), builder, main);
        started.map(drop).map_err(|error| error!(System, "can't start the progress thread: {error}"))
    }
}
