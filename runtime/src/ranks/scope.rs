//! Flows across ranks.
//!
//! Each rank runs an ordinary flow of its own tasks and of [`transfer`]s. Where a task uses another rank's datum, it is
//! [`route`]d to a copy, which is an ordinary local datum. The [`distribution`] knows the copies, and a [`plan`] makes them current.

use std::{
    cell::RefCell,
    panic::{self, AssertUnwindSafe, Location},
    sync::Arc,
    thread,
    time::Duration,
};

use tasklane_comm::{Comm, Rank};

use super::{
    distribution::{Distribution, mix},
    link::{Link, Traffic, VIGIL},
    plan::Planner,
    verdict::{Fault, Report},
};
use crate::{
    base::{Error, ErrorKind, Instant, Label, after, now, simulation},
    flow::{Flow, Submitter},
    schedule::{Runtime, SeatRelease, TaskGroup, Vigil, running},
};

/// What a rank has told the chair at a wait, while the verdict is out.
pub(crate) struct PendingReport {
    report: Report,
    /// The original, which has its source.
    failure: Option<Error>,
}

impl Runtime {
    /// [`try_scope`](Self::try_scope) on every rank of `comm`, as one flow. It is collective, and so are the flow's waits.
    ///
    /// Every rank registers the same data and submits the same tasks. A task runs where the datum that it changes lives, and
    /// the rest is sent for it. A failure anywhere is returned everywhere. If `program` itself fails or panics on one rank, the
    /// flow is cancelled on all.
    ///
    /// A rank may leave a task out if it doesn't run it, owns none of its data, has run no task that it comes after, and has so
    /// far used none of its data.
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
        if comm.is_simulated() != self.scheduler().settings.simulated.is_some() {
            let cure = "build the runtime within the rank's function, and tasklane with the feature `sim`";
            let fault = format!("one of the runtime and the communicator is simulated, and the other isn't; {cure}");
            return Err(Error::new(ErrorKind::InvalidArgument, fault));
        }
        let released = SeatRelease::begin();
        let (own, trace) = (comm.duplicate()?, self.scheduler().trace.as_deref());
        let mut terms =
            [self.scheduler().settings.copy_memory as u64, trace.is_some().into(), fastrand::Rng::new().u64(..)];
        own.all_reduce(&mut terms, u64::min)?;
        let [cap, all_trace, tag] = terms;
        trace.inspect(|trace| trace.name(comm.rank()));
        trace.filter(|_| all_trace == 1 && !comm.is_simulated()).map(|trace| trace.align(&own)).transpose()?;
        drop(released);
        #[cfg(target_os = "linux")]
        let progress = own.progress().start().ok();
        #[cfg(not(target_os = "linux"))]
        let progress = None::<()>;
        let link = Link::new(own.with_time_limit(None), tag, progress.is_none().then(|| thread::current().id()));
        let flow = Flow::new(self, running::current_flow(), Some((link, Distribution::new(own, cap as usize))));
        let shared = Arc::downgrade(&flow.submitter.shared);
        simulation::quietly(|| comm.on_poll(move || shared.upgrade().inspect(|flow| flow.link().pump(flow)).is_some()));

        let outcome = panic::catch_unwind(AssertUnwindSafe(|| program(&flow)));
        let fault = match &outcome {
            Ok(result) => result.as_ref().err().cloned(),
            Err(_) => Some(Error::new(ErrorKind::Panicked, "the flow's program panicked")),
        };
        simulation::note(Some(Location::caller()));
        let verdict = flow.submitter.end_together(fault);
        let value = outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
        verdict.and(value)
    }
}

impl Flow<'_, '_> {
    /// This rank. It is 0 in a flow that isn't [distributed](Runtime::scope_on).
    pub fn rank(&self) -> Rank {
        self.submitter.shared.rank()
    }

    /// How many ranks the flow has.
    pub fn rank_count(&self) -> usize {
        self.submitter.distribution.as_ref().map_or(1, |distribution| distribution.borrow().peers.len())
    }

    /// What this rank has sent for the flow so far.
    pub fn traffic(&self) -> Traffic {
        self.submitter.shared.link.as_deref().map(Link::traffic).unwrap_or_default()
    }
}

impl TaskGroup {
    #[inline]
    pub(crate) fn link(&self) -> &Link {
        self.link.as_deref().expect("only a distributed flow asks")
    }

    /// What a warning calls it.
    pub(crate) fn title(&self) -> String {
        self.link.as_ref().map_or("a flow".into(), |link| format!("a flow on {}", link.rank))
    }

    pub(crate) fn rank(&self) -> Rank {
        self.link.as_ref().map_or(Rank(0), |link| link.rank)
    }
}

impl Submitter {
    #[inline(always)]
    pub(super) fn distribution(&self) -> &RefCell<Distribution> {
        self.distribution.as_deref().expect("only a distributed flow asks")
    }

    /// Plans one step. The other ranks go on to carry out their sides of it, so a mistake aborts the flow.
    pub(super) fn plan<T>(
        &self,
        label: &Label,
        priority: i32,
        step: impl FnOnce(&mut Planner<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (flow, link) = (&*self.shared, self.shared.link());
        link.check()?;
        let (graph, distribution) = (&mut *self.graph.borrow_mut(), &mut *self.distribution().borrow_mut());
        distribution.steps += 1;
        let digest = mix(0, label.location.line());
        step(&mut Planner { graph, distribution, flow, link, label, priority, digest, is_task: false }).map_err(
            |mistake| {
                link.abort(flow, mistake.clone().in_task(label));
                link.check().err().unwrap_or(mistake)
            },
        )
    }

    /// Hands in every partial result, and at the end brings borrowed data back.
    fn wind_up(&self, is_last: bool) -> Result<(), Error> {
        let outcome = self.plan(&Label { name: Some("wait".into()), location: Location::caller() }, 0, |planner| {
            while let Some(&(_, root)) = planner.distribution.reducing.first() {
                planner.settle(root, |_, _| true)?;
            }
            let strays = if is_last { planner.distribution.strays() } else { Vec::new() };
            strays.into_iter().try_for_each(|(_, root, lender)| planner.hand_over(root, lender))
        });
        self.flush(&mut self.graph.borrow_mut());
        outcome
    }

    /// [`drain`](Self::drain), with the other ranks. After a time-out, the next call takes it up again.
    pub(crate) fn drain_together(&self, limit: Option<Duration>) -> Result<(), Error> {
        let progress = || {
            let distribution = self.distribution().borrow();
            (distribution.tasks, distribution.report().dealings.iter().map(|dealings| dealings.count).sum::<u64>())
        };
        // Some ranks may have reported and some not, so the wait can only be finished as it was begun.
        if self.owed.take().is_some_and(|then| then != progress()) {
            let fault = "the flow went on after a wait that timed out; wait again first, until that doesn't";
            self.shared.link().abort(&self.shared, Error::new(ErrorKind::InvalidArgument, fault));
            self.shared.link().check()?;
        }
        let outcome = self.meet(limit);
        self.owed.set(
            outcome
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::TimedOut && error.rank().is_none())
                .then(progress),
        );
        outcome
    }

    fn meet(&self, limit: Option<Duration>) -> Result<(), Error> {
        let (flow, deadline) = (&*self.shared, limit.and_then(after));
        if self.pending_report.borrow().is_none() {
            self.wind_up(false)?;
            self.settle(limit)?;
            flow.link().check()?;
            self.plead(false, Ok(()));
        }
        let verdict = self.await_verdict(false, deadline)?;
        verdict.inspect_err(|_| self.distribution().borrow_mut().outdate_all())
    }

    fn end_together(&self, fault: Option<Error>) -> Result<(), Error> {
        let (flow, link) = (&*self.shared, self.shared.link());
        if fault.is_none() && self.owed.get().is_some() {
            self.drain_together(None).err().into_iter().for_each(|late| link.abort(flow, late));
        }
        fault.into_iter().for_each(|fault| link.abort(flow, fault));
        _ = self.wind_up(true);
        self.settle(None).err().into_iter().for_each(|deadlock| link.abort(flow, deadlock));
        self.distribution().borrow_mut().clear();
        if self.graph.borrow().tasks.live() == 0 {
            self.pending_report.replace(Some(self.draw_up_plea()));
        }
        self.plead(true, self.end());

        let verdict = self.await_verdict(true, None).and_then(|verdict| verdict);
        let _released = SeatRelease::begin();
        let limit = self.distribution().borrow().comm.time_limit();
        verdict.and(link.close(flow, limit))
    }

    /// Takes this rank's failures, with those of a pending_report that an abort has left unanswered. No task may be unfinished.
    fn draw_up_plea(&self) -> Box<PendingReport> {
        let (first, failures, skipped) = self.shared.take_failures(!self.shared.link().is_aborted());
        let first = first.map(|(place, error)| (place, error.on_rank(self.shared.rank())));
        let failure = first.as_ref().map(|(place, error)| (*place, Fault::of(error)));
        let report = Report { failure, failures, skipped, ..Report::default() };
        let earlier = self.pending_report.take().filter(|earlier| earlier.failure.is_some());
        earlier.unwrap_or_else(|| Box::new(PendingReport { report, failure: first.map(|(_, error)| error) }))
    }

    /// Reports to the chair. `ending` is what went wrong in letting the data go, after all the tasks.
    fn plead(&self, is_last: bool, ending: Result<(), Error>) {
        let mut pending_report = self.draw_up_plea();
        if let (Err(error), None) = (ending, &pending_report.failure) {
            let error = error.on_rank(self.shared.rank());
            (pending_report.report.failure, pending_report.failure) =
                (Some((u64::MAX, Fault::of(&error))), Some(error));
        }
        let Report { data, dealings, .. } = self.distribution().borrow().report();
        self.shared.link().report(&self.shared, Report { is_last, data, dealings, ..pending_report.report.clone() });
        self.pending_report.replace(Some(pending_report));
    }

    /// The outer error means that there is none: it isn't in yet, or the flow has been aborted.
    fn await_verdict(&self, is_last: bool, deadline: Option<Instant>) -> Result<Result<(), Error>, Error> {
        let (flow, link, start, _released) = (&*self.shared, self.shared.link(), now(), SeatRelease::begin());
        let vigil = Vigil::new(flow);
        let verdict = loop {
            link.pump(flow);
            if let Some(verdict) = link.verdict(flow, is_last) {
                break verdict?;
            } else if deadline.is_some_and(|deadline| now() >= deadline) {
                return Err(Error::new(ErrorKind::TimedOut, format!("timed out {}", link.absentees(flow))));
            } else if now() - start < VIGIL && !simulation::is_on() {
                thread::yield_now();
            } else {
                let guard = vigil.as_ref().and_then(|vigil| vigil.look(|| link.absentees(flow)));
                simulation::explain(|| link.absentees(flow));
                let watch = self.keep_watch(start, deadline.is_none(), || true);
                flow.parker.park(deadline.into_iter().chain(watch).chain(guard).min());
            }
        };
        vigil.into_iter().for_each(Vigil::relieve);
        // The chair's verdict may still be in its outbox.
        link.pump(flow);
        let own = self.pending_report.take().and_then(|pending_report| pending_report.failure).or(link.check().err());
        Ok(verdict.map_or(Ok(()), |verdict| {
            let is_ours = |own: &Error| own.rank() == verdict.rank() && own.account() == verdict.account();
            Err(own
                .filter(is_ours)
                .map_or(verdict.clone(), |own| own.with_counts(verdict.other_failures(), verdict.skipped())))
        }))
    }

    /// What a submitter that has been waiting since `start` does before it sleeps. Returns when it must wake, if it must.
    pub(crate) fn keep_watch(
        &self,
        start: Instant,
        is_untimed: bool,
        is_blocked: impl FnOnce() -> bool,
    ) -> Option<Instant> {
        let (flow, link) = (&*self.shared, self.shared.link.as_deref()?);
        link.pump(flow);
        if is_untimed {
            link.watch(flow, start, || {
                is_blocked().then(|| self.graph.borrow().tasks.standstill())?.zip(Some(!flow.gates.are_empty()))
            });
        }
        let longest = if link.has_helpers() { 20 * VIGIL } else { VIGIL / 4 };
        flow.parker.doze(after(((now() - start) / 8).clamp(VIGIL / 20, longest)))
    }
}
