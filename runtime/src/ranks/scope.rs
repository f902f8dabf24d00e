//! Opening a distributed flow, and asking about its ranks.

use std::thread;

use tasklane_comm::{Comm, Rank};

use super::{
    distribution::Distribution,
    link::{Link, Traffic},
    router::{RankRouter, RankSubmitter},
};
use crate::{
    base::{Error, ErrorKind, simulation},
    flow::{Flow, Remote, Submitter},
    schedule::{Runtime, SeatRelease},
};

impl Runtime {
    /// [`try_scope`](Self::try_scope) on every rank of `comm`, as one flow. It is collective, and so are the flow's
    /// waits.
    ///
    /// Every rank registers the same data and submits the same tasks. A task runs where the datum that it changes
    /// lives, and the rest is sent for it. A failure anywhere is returned everywhere. If `program` itself fails or
    /// panics on one rank, the flow is cancelled on all.
    ///
    /// A rank may leave a task out if it doesn't run it, owns none of its data, has run no task that it comes after,
    /// and has so far used none of its data.
    ///
    /// ```
    /// use tasklane::{Runtime, comm::{Local, Rank}};
    ///
    /// let sums = Local::new(2).run(|comm| {
    ///     Ok(Runtime::on(comm)?.scope_on(comm, |flow| {
    ///         let (x, y) = (flow.declare_on(Rank(0), || 20)?, flow.declare_on(Rank(1), || 1)?);
    ///         flow.task(x.update()).run(|x| *x *= 2);
    ///         flow.task((y.update(), x.read())).run(|(y, x)| *y += x);
    ///         Ok(*flow.read(y)?)
    ///     })?)
    /// })?;
    /// assert_eq!(sums, [41, 41]);
    /// # Ok::<(), tasklane::comm::Error>(())
    /// ```
    #[track_caller]
    pub fn scope_on<'env, R>(
        &self,
        comm: &Comm,
        program: impl for<'s> FnOnce(&'s Flow<'s, 'env>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        if comm.is_simulated() != self.scheduler().settings().simulated.is_some() {
            let cure = "build the runtime within the rank's function, and tasklane with the feature `sim`";
            let fault = format!("one of the runtime and the communicator is simulated, and the other isn't; {cure}");
            return Err(Error::new(ErrorKind::InvalidArgument, fault));
        }
        let released = SeatRelease::begin();
        let (own, trace) = (comm.duplicate()?, self.scheduler().trace());
        let mut terms =
            [self.scheduler().settings().copy_memory as u64, trace.is_some().into(), fastrand::Rng::new().u64(..)];
        own.all_reduce(&mut terms, u64::min)?;
        let [cap, all_trace, tag] = terms;
        if let Some(trace) = trace {
            trace.set_rank(comm.rank());
            if all_trace == 1 && !comm.is_simulated() {
                trace.align(&own)?;
            }
        }
        drop(released);
        #[cfg(target_os = "linux")]
        let progress = own.progress().start().ok();
        #[cfg(not(target_os = "linux"))]
        let progress = None::<()>;
        let link = Link::new(own.with_time_limit(None), progress.is_none().then(|| thread::current().id()));
        let router = RankRouter::new(link.rank(), Distribution::new(own, cap as usize));
        let remote = Remote { router: Box::new(router), trace_tag: (tag, link.rank()), progress: Box::new(link) };
        let end = |flow: &Submitter, outcome: Option<&Result<R, Error>>| {
            RankSubmitter::of(flow).expect("it was opened with a router").end(match outcome {
                Some(result) => result.as_ref().err().cloned(),
                None => Some(Error::new(ErrorKind::Panicked, "the flow's program panicked")),
            })
        };
        self.scope_with(
            Some(remote),
            |flow| {
                let group = flow.submitter().group().downgrade();
                simulation::without_blocking(|| {
                    comm.on_poll(move || {
                        let Some(group) = group.upgrade() else { return false };
                        group.link().pump(&group);
                        true
                    });
                });
                program(flow)
            },
            end,
        )?
    }
}

impl Flow<'_, '_> {
    /// This rank. It is 0 in a flow that isn't [distributed](Runtime::scope_on).
    pub fn rank(&self) -> Rank {
        self.submitter().group().rank()
    }

    /// How many ranks the flow has.
    pub fn rank_count(&self) -> usize {
        RankSubmitter::of(self.submitter()).map_or(1, |ranks| ranks.rank_count())
    }

    /// What this rank has sent for the flow so far.
    pub fn traffic(&self) -> Traffic {
        self.submitter().group().try_link().map(Link::traffic).unwrap_or_default()
    }
}
