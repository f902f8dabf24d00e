//! Flows across ranks.
//!
//! Each rank runs an ordinary flow of its own tasks and of [`transfer`]s. Where a task uses another rank's datum, it is
//! [`route`]d to a copy, which is an ordinary local datum. The [`distribution`] knows the copies, and a [`plan`] makes
//! them current.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    panic::Location,
    thread,
    time::Duration,
};

use tasklane_comm::{Comm, Rank};

use super::{
    distribution::{Distribution, mix},
    link::{Link, Traffic},
    plan::Planner,
    remote_error::RemoteError,
    report::Report,
};
use crate::{
    base::{
        Deadline, Error, ErrorKind, Instant, Label, Parker, Sleeper, Wait, WaitStep, after, block_on, earliest, now,
        simulation,
    },
    data::NodeId,
    flow::{DataStep, Flow, Remote, Route, RoutedTask, Router, SleepAdvice, SleepingWait, Submitter},
    schedule::{PROGRESS_SPIN, Runtime, Seat, SeatRelease, StallWatch},
};

/// What a rank has told the chair at a wait, while the verdict is out.
pub(crate) struct PendingReport {
    report: Report,
    /// The original, which has its source.
    failure: Option<Error>,
}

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
        trace.inspect(|trace| trace.set_rank(comm.rank()));
        trace.filter(|_| all_trace == 1 && !comm.is_simulated()).map(|trace| trace.align(&own)).transpose()?;
        drop(released);
        #[cfg(target_os = "linux")]
        let progress = own.progress().start().ok();
        #[cfg(not(target_os = "linux"))]
        let progress = None::<()>;
        let link = Link::new(own.with_time_limit(None), progress.is_none().then(|| thread::current().id()));
        let router = RankRouter {
            distribution: RefCell::new(Distribution::new(own, cap as usize)),
            pending_report: RefCell::new(None),
            owed: Cell::new(None),
        };
        let remote = Remote { router: Box::new(router), trace_tag: (tag, link.rank()), progress: Box::new(link) };
        let end = |flow: &Submitter, outcome: Option<&Result<R, Error>>| {
            flow.end_together(match outcome {
                Some(result) => result.as_ref().err().cloned(),
                None => Some(Error::new(ErrorKind::Panicked, "the flow's program panicked")),
            })
        };
        self.scope_with(
            Some(remote),
            |flow| {
                let group = flow.submitter().group().downgrade();
                simulation::without_blocking(|| {
                    comm.on_poll(move || group.upgrade().inspect(|group| group.link().pump(group)).is_some())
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
        self.submitter().try_distribution().map_or(1, |distribution| distribution.borrow().peers.len())
    }

    /// What this rank has sent for the flow so far.
    pub fn traffic(&self) -> Traffic {
        self.submitter().group().try_link().map(Link::traffic).unwrap_or_default()
    }
}

/// The submitter's side of a distributed flow.
pub(super) struct RankRouter {
    distribution: RefCell<Distribution>,
    pending_report: RefCell<Option<Box<PendingReport>>>,
    /// How far the program had got when a wait timed out.
    owed: Cell<Option<(u64, u64)>>,
}

impl Router for RankRouter {
    fn route(&self, flow: &Submitter, task: RoutedTask<'_>) -> Route {
        flow.route(&self.distribution, task)
    }

    fn submitted(&self, flow: &Submitter, label: &Label, priority: i32) {
        if !self.distribution.borrow().sequels.is_empty() {
            _ = flow.plan(label, priority, |planner| planner.resume().conclude());
            flow.flush(&mut flow.graph().borrow_mut());
        }
    }

    fn data_step(
        &self,
        flow: &Submitter,
        step: DataStep<'_>,
        location: &'static Location<'static>,
    ) -> Result<(), Error> {
        match step {
            DataStep::Split { whole, parts } => {
                self.distribution.borrow_mut().split(flow.graph().borrow().data(), whole, parts)
            }
            DataStep::Guard { key, is_timed } => *key = flow.localise(*key, None, is_timed, location)?,
            DataStep::Change(key) => flow.outdate(key),
            DataStep::Release(key) if flow.holds_copy(NodeId::of(key)) => {
                return Err(flow.graph().borrow().refuse_to_release_held(NodeId::of(key)));
            }
            DataStep::Release(key) => flow.forget(key, location)?,
        }
        Ok(())
    }

    fn wait(&self, flow: &Submitter, limit: Option<Duration>) -> Result<(), Error> {
        flow.drain_together(limit)
    }

    fn before_sleep(&self, flow: &Submitter, wait: &SleepingWait<'_>) -> SleepAdvice {
        if wait.is_for_room && flow.group().link().may_exceed_window(flow.group()) {
            return SleepAdvice::ExceedWindow;
        }
        SleepAdvice::WakeBy(flow.keep_watch(wait.since, !wait.deadline.is_set(), wait.is_blocked))
    }
}

impl Submitter {
    #[inline]
    fn try_ranks(&self) -> Option<&RankRouter> {
        (self.router()? as &dyn Any).downcast_ref()
    }

    #[inline]
    fn ranks(&self) -> &RankRouter {
        self.try_ranks().expect("only a distributed flow asks")
    }

    pub(super) fn try_distribution(&self) -> Option<&RefCell<Distribution>> {
        Some(&self.try_ranks()?.distribution)
    }

    #[inline]
    fn distribution(&self) -> &RefCell<Distribution> {
        &self.ranks().distribution
    }

    /// Plans one step. The other ranks go on to carry out their sides of it, so a mistake aborts the flow.
    pub(super) fn plan<T>(
        &self,
        label: &Label,
        priority: i32,
        step: impl FnOnce(&mut Planner<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (flow, link) = (&**self.group(), self.group().link());
        link.check()?;
        let (graph, distribution) = (&mut *self.graph().borrow_mut(), &mut *self.distribution().borrow_mut());
        distribution.steps += 1;
        let digest = mix(0, label.location.line());
        step(&mut Planner { graph, distribution, group: flow, link, label, priority, digest, is_task: false }).map_err(
            |mistake| {
                link.abort(flow, mistake.clone().in_task(label));
                link.check().err().unwrap_or(mistake)
            },
        )
    }

    /// Hands in every partial result, and at the end brings borrowed data back.
    fn wind_up(&self, is_last: bool) -> Result<(), Error> {
        let outcome = self.plan(&Label::named("wait", Location::caller()), 0, |planner| {
            while let Some(&(_, root)) = planner.distribution.reducing.first() {
                planner.settle(root, |_, _| true)?;
            }
            let strays = if is_last { planner.distribution.strays() } else { Vec::new() };
            strays.into_iter().try_for_each(|(_, root, lender)| planner.hand_over(root, lender))
        });
        self.flush(&mut self.graph().borrow_mut());
        outcome
    }

    /// [`drain`](Self::drain), with the other ranks. After a time-out, the next call takes it up again.
    fn drain_together(&self, limit: Option<Duration>) -> Result<(), Error> {
        let progress = || {
            let distribution = self.distribution().borrow();
            (
                distribution.tasks,
                distribution.report().peer_summaries.iter().map(|peer_summaries| peer_summaries.count).sum::<u64>(),
            )
        };
        // Some ranks may have reported and some not, so the wait can only be finished as it was begun.
        if self.ranks().owed.take().is_some_and(|then| then != progress()) {
            let fault = "the flow went on after a wait that timed out; wait again first, until that doesn't";
            self.group().link().abort(self.group(), Error::new(ErrorKind::InvalidArgument, fault));
            self.group().link().check()?;
        }
        let outcome = self.meet(limit);
        self.ranks().owed.set(
            outcome
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::TimedOut && error.rank().is_none())
                .then(progress),
        );
        outcome
    }

    fn meet(&self, limit: Option<Duration>) -> Result<(), Error> {
        let (flow, deadline) = (&**self.group(), Deadline::after(limit));
        if self.ranks().pending_report.borrow().is_none() {
            self.wind_up(false)?;
            self.wait_for_all(deadline)?;
            flow.link().check()?;
            self.plead(false, Ok(()));
        }
        let verdict = self.await_verdict(false, deadline)?;
        verdict.inspect_err(|_| self.distribution().borrow_mut().outdate_all())
    }

    fn end_together(&self, fault: Option<Error>) -> Result<(), Error> {
        let (flow, link) = (&**self.group(), self.group().link());
        if fault.is_none() && self.ranks().owed.get().is_some() {
            self.drain_together(None).err().into_iter().for_each(|late| link.abort(flow, late));
        }
        fault.into_iter().for_each(|fault| link.abort(flow, fault));
        _ = self.wind_up(true);
        self.wait_for_all(Deadline::NEVER).err().into_iter().for_each(|deadlock| link.abort(flow, deadlock));
        self.distribution().borrow_mut().clear();
        if self.graph().borrow().tasks().live() == 0 {
            self.ranks().pending_report.replace(Some(self.draw_up_plea()));
        }
        self.plead(true, self.end());

        let verdict = self.await_verdict(true, Deadline::NEVER).and_then(|verdict| verdict);
        let _released = SeatRelease::begin();
        let limit = self.distribution().borrow().comm.time_limit();
        verdict.and(link.close(flow, limit))
    }

    /// Takes this rank's failures, with those of a pending_report that an abort has left unanswered. No task may be
    /// unfinished.
    fn draw_up_plea(&self) -> Box<PendingReport> {
        let (first, failures, skipped) = self.group().take_failures(!self.group().link().is_aborted());
        let first = first.map(|(place, error)| (place, error.on_rank(self.group().rank())));
        let failure = first.as_ref().map(|(place, error)| (*place, RemoteError::of(error)));
        let report = Report { failure, failures, skipped, ..Report::default() };
        let earlier = self.ranks().pending_report.take().filter(|earlier| earlier.failure.is_some());
        earlier.unwrap_or_else(|| Box::new(PendingReport { report, failure: first.map(|(_, error)| error) }))
    }

    /// Reports to the chair. `ending` is what went wrong in letting the data go, after all the tasks.
    fn plead(&self, is_last: bool, ending: Result<(), Error>) {
        let mut pending_report = self.draw_up_plea();
        if let (Err(error), None) = (ending, &pending_report.failure) {
            let error = error.on_rank(self.group().rank());
            (pending_report.report.failure, pending_report.failure) =
                (Some((u64::MAX, RemoteError::of(&error))), Some(error));
        }
        let Report { data, peer_summaries, .. } = self.distribution().borrow().report();
        self.group()
            .link()
            .report(self.group(), Report { is_last, data, peer_summaries, ..pending_report.report.clone() });
        self.ranks().pending_report.replace(Some(pending_report));
    }

    /// The outer error means that there is none: it isn't in yet, or the flow has been aborted.
    fn await_verdict(&self, is_last: bool, deadline: Deadline) -> Result<Result<(), Error>, Error> {
        let (flow, link, _released) = (&**self.group(), self.group().link(), SeatRelease::begin());
        let mut wait =
            VerdictWait { submitter: self, is_last, deadline, since: now(), stall_watch: StallWatch::new(flow) };
        let sleeper = YieldThenPark { parker: flow.parker(), since: wait.since };
        let verdict = block_on(&mut wait, sleeper, deadline)?;
        if let Some(watch) = wait.stall_watch {
            watch.clear();
        }
        // The chair's verdict may still be in its outbox.
        link.pump(flow);
        let own =
            self.ranks().pending_report.take().and_then(|pending_report| pending_report.failure).or(link.check().err());
        Ok(verdict.map_or(Ok(()), |verdict| {
            let is_ours = |own: &Error| own.rank() == verdict.rank() && own.account() == verdict.account();
            Err(own
                .filter(is_ours)
                .map_or(verdict.clone(), |own| own.with_counts(verdict.other_failures(), verdict.skipped())))
        }))
    }

    /// What a submitter that has been waiting since `start` does before it sleeps. Returns when it must wake, if it
    /// must.
    fn keep_watch(&self, start: Instant, is_untimed: bool, is_blocked: impl FnOnce() -> bool) -> Option<Instant> {
        let (flow, link) = (&**self.group(), self.group().link());
        link.pump(flow);
        if is_untimed {
            link.detect_deadlock(flow, start, || {
                is_blocked().then(|| self.graph().borrow().tasks().standstill())?.zip(Some(flow.awaits_events()))
            });
        }
        let longest = if link.has_helpers() { 20 * PROGRESS_SPIN } else { PROGRESS_SPIN / 4 };
        flow.parker().soft_deadline(after(((now() - start) / 8).clamp(PROGRESS_SPIN / 20, longest)))
    }
}

/// A wait for the verdict on this rank's report.
struct VerdictWait<'a> {
    submitter: &'a Submitter,
    is_last: bool,
    deadline: Deadline,
    since: Instant,
    stall_watch: Option<StallWatch<'a>>,
}

impl Wait for VerdictWait<'_> {
    type Output = Option<Error>;

    fn poll(&mut self) -> Result<WaitStep<Option<Error>>, Error> {
        let (group, link) = (self.submitter.group(), self.submitter.group().link());
        link.pump(group);
        if let Some(verdict) = link.take_verdict(group, self.is_last) {
            return verdict.map(WaitStep::Done);
        } else if is_spinning(self.since) {
            return Ok(WaitStep::Pending(Some(self.since)));
        }
        let next_report =
            self.stall_watch.as_ref().and_then(|watch| watch.look(|| link.describe_missing_reports(group)));
        simulation::explain_sleep(|| link.describe_missing_reports(group));
        Ok(WaitStep::Pending(earliest([
            next_report,
            self.submitter.keep_watch(self.since, !self.deadline.is_set(), || true),
        ])))
    }

    fn timed_out(&mut self, _limit: Duration) -> String {
        format!("timed out {}", self.submitter.group().link().describe_missing_reports(self.submitter.group()))
    }
}

/// Whether a wait that began then should still look for messages without sleeping.
fn is_spinning(since: Instant) -> bool {
    now() - since < PROGRESS_SPIN && !simulation::is_on()
}

struct YieldThenPark<'a> {
    parker: &'a Parker<Seat>,
    since: Instant,
}

impl<W> Sleeper<W> for YieldThenPark<'_> {
    fn sleep(&mut self, until: Option<Instant>) {
        if is_spinning(self.since) { thread::yield_now() } else { self.parker.park(until) }
    }
}
