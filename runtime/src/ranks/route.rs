//! Where a task runs, and what its handles mean there.

use std::cell::RefCell;

use smallvec::SmallVec;
use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::{
    codec::AccessReducer,
    distribution::{Distribution, Sequel, mix},
    plan::Planner,
};
use crate::{
    base::{Error, ErrorKind, Label},
    data::{Key, NodeId},
    flow::{Extras, Route, RoutedTask, Submitter, TaskBuilder, TaskId, VisitAccesses},
    graph::Access,
};

/// Sequence numbers move on by this for each task of the program, so that they can be compared between ranks.
const STRIDE: u64 = 1 << 16;
/// A submitter looks for messages once in so many tasks.
const TENDING: u64 = 64;

/// What one pass over a task's accesses shows.
#[derive(Default)]
struct Survey {
    /// The owners of the first datum that it changes, the first that it reads, and the first that it adds to.
    owners: [Option<Rank>; 3],
    /// This rank owns some of its data, or has to note what it does to them.
    is_concerned: bool,
    /// Running it here takes more than launching it.
    needs_plan: bool,
    changes_own: bool,
}

impl Submitter {
    /// Takes a task of a distributed flow. If it is to run here, its handles now name this rank's copies.
    #[inline]
    pub(super) fn route(&self, distribution: &RefCell<Distribution>, task: RoutedTask<'_>) -> Route {
        let RoutedTask { accesses, label, priority, extras } = task;
        let (mut survey, mut distribution) = (Survey::default(), distribution.borrow_mut());
        let Distribution { me, tasks, .. } = *distribution;
        distribution.tasks += 1;
        accesses(&mut |&mut key, mode, reducer| {
            let Some((_, place)) = distribution.find(key) else { return survey.changes_own |= mode.writes() };
            survey.owners[if reducer.is_some() { 2 } else { usize::from(!mode.writes()) }].get_or_insert(place.owner);
            let is_noted = place.is_watched && (mode.writes() || !distribution.reducing.is_empty());
            survey.is_concerned |= place.owner == me || is_noted;
            survey.needs_plan |= place.owner != me || is_noted || reducer.is_some();
        });
        drop(distribution);

        let runner = survey.owners[0].or(survey.owners[1]).or(survey.owners[2]);
        let is_usual = extras.is_none() && !survey.changes_own;
        if tasks.is_multiple_of(TENDING) {
            self.group().link().pump_if_due(self.group(), false);
        }
        match runner {
            Some(runner) if is_usual && !survey.is_concerned => Route::Elsewhere { rank: runner.0 as u32 },
            Some(_) if is_usual && !survey.needs_plan && !self.group().link().is_aborted() => {
                self.graph().borrow_mut().tasks_mut().advance(tasks * STRIDE);
                Route::Here { rank: me.0 as u32, has_follow_up: false }
            }
            _ => self.route_with_plan(accesses, &survey, label, priority, extras),
        }
    }

    #[inline(never)]
    fn route_with_plan(
        &self,
        accesses: &mut VisitAccesses<'_>,
        survey: &Survey,
        label: &Label,
        priority: i32,
        extras: Option<&mut Extras>,
    ) -> Route {
        let planned = self.plan(label, priority, |planner| {
            planner.graph.tasks_mut().advance((planner.distribution.tasks - 1) * STRIDE);
            let runner = planner.task(accesses, survey, extras)?;
            let is_here = runner.is_none_or(|runner| runner == planner.distribution.me);
            if !is_here {
                planner.conclude()?;
            }
            Ok((runner.map_or(TaskId::EVERYWHERE, |runner| runner.0 as u32), is_here))
        });
        match planned {
            Ok((rank, true)) => Route::Here { rank, has_follow_up: true },
            elsewhere => {
                self.dispatch(self.graph().borrow_mut());
                Route::Elsewhere { rank: elsewhere.map_or(TaskId::EVERYWHERE, |(rank, _)| rank) }
            }
        }
    }
}

impl Planner<'_> {
    pub(super) fn resume(&mut self) -> &mut Self {
        self.digest = self.distribution.task_digest;
        self
    }

    /// Plans all that comes before a task. Returns its rank, or none if every rank runs it.
    fn task(
        &mut self,
        accesses: &mut VisitAccesses<'_>,
        survey: &Survey,
        mut extras: Option<&mut Extras>,
    ) -> Result<Option<Rank>, Error> {
        let [changed, read, added] = survey.owners;
        let runner = match extras.as_mut().and_then(|extras| extras.rank.take()) {
            Some(rank) => Some(self.check_rank(rank)?),
            None if !survey.changes_own => changed.or(read).or(added),
            None if changed.or(added).is_none() => None,
            None => {
                let fault = "changes both a distributed datum and one that each rank has for itself; give it a rank with on_rank()";
                return Err(Error::new(ErrorKind::InvalidArgument, fault));
            }
        };
        let runners = runner.map_or(0..self.distribution.peers.len(), |runner| runner.0..runner.0 + 1).map(Rank);

        let mut uses = SmallVec::<[(NodeId, AccessMode); 8]>::new();
        accesses(&mut |&mut key, mode, _| {
            if let Some((node, place)) = self.distribution.find(key) {
                self.digest = mix(self.digest, (place.id, mode.writes()));
                uses.push((node, mode));
            }
        });
        (self.distribution.task_digest, self.is_task) = (self.digest, true);
        self.distribution.has_events |= extras.as_ref().is_some_and(|extras| !extras.events.is_empty());
        if runner == Some(self.distribution.me) {
            self.check_aliasing(&uses)?;
        }

        let mut outcome = Ok(());
        accesses(&mut |key, mode, reducer| {
            if outcome.is_ok() {
                // SAFETY: a router is shown the accesses of a task of this flow. A `reduce` access has a reduction of
                // its datum's elements, which outlives the flow's data. What is shared of it is kept only by tasks and
                // by the distribution, which the flow's end clears.
                let reducer = reducer.map(|reducer| unsafe { AccessReducer::new(*key, reducer) });
                outcome = self.access(key, mode, reducer, runners.clone());
            }
        });
        outcome?;

        let is_remote = |task: &mut TaskId| task.is_of(self.group) && task.rank() != TaskId::EVERYWHERE;
        if let Some(tasks) = extras.map(|extras| &mut extras.tasks) {
            for task in tasks.extract_if(.., is_remote).collect::<Vec<_>>() {
                let from = Rank(task.rank() as usize);
                tasks.extend((from == self.distribution.me).then_some(task));
                runners.clone().try_for_each(|to| self.signal(task, (from, to)).map(|end| tasks.extend(end)))?;
            }
        }
        Ok(runner)
    }

    fn access(
        &mut self,
        key: &mut Key,
        mode: AccessMode,
        reducer: Option<AccessReducer<'_>>,
        runners: impl Iterator<Item = Rank>,
    ) -> Result<(), Error> {
        let Some((node, place)) = self.distribution.find(*key) else { return Ok(()) };
        let owner = place.owner;
        self.settle_before(node, reducer.map(AccessReducer::get))?;
        if mode.writes() {
            self.distribution.sequels.push(Sequel::Outdate(node));
        }
        for runner in runners {
            let here = match reducer {
                Some(reducer) => self.accumulator(node, runner, reducer),
                None => self.fetch(node, runner)?,
            };
            here.into_iter().for_each(|here| *key = self.graph.data().key(here));
            if mode.writes() && reducer.is_none() && runner != owner {
                self.distribution.sequels.push(Sequel::WriteBack(node, runner));
            }
        }
        Ok(())
    }

    /// The binder will see only copies, which never overlap.
    fn check_aliasing(&mut self, uses: &[(NodeId, AccessMode)]) -> Result<(), Error> {
        for (index, &(node, mode)) in uses.iter().enumerate() {
            if mode == AccessMode::Reduce
                || mode.writes() && self.distribution.me.0 != self.distribution.place(node).owner.0
            {
                let record = self.graph.data().record(node);
                let clashes = |&(at, &(other, _)): &(usize, &(NodeId, _))| {
                    at != index && self.graph.data().record(other).overlaps(record)
                };
                if let Some((_, &other)) = uses.iter().enumerate().find(clashes) {
                    return Err(self.graph.explain_aliasing([(node, mode), other]));
                }
            }
        }
        Ok(())
    }

    fn check_rank(&self, rank: Rank) -> Result<Rank, Error> {
        let size = self.distribution.peers.len();
        let refuse = || Error::new(ErrorKind::InvalidArgument, format!("names {rank}, but the flow has {size} ranks"));
        (rank.0 < size).then_some(rank).ok_or_else(refuse)
    }
}

impl<'s, A: Access<'s>> TaskBuilder<'_, 's, A> {
    /// Runs on this rank of a [distributed](crate::Runtime::scope_on) flow, and not where its data are.
    pub fn on_rank(mut self, rank: Rank) -> Self {
        self.extras().rank = Some(rank);
        self
    }
}
