//! Planning a task: which rank runs it, how its data get there, and what must follow it.

use std::mem;

use smallvec::SmallVec;
use tasklane_comm::Rank;
use tasklane_core::AccessMode;

use super::Planner;
use crate::{
    base::{Error, ErrorKind},
    data::{Key, NodeId},
    flow::{Extras, TaskId, VisitAccesses},
    ranks::{
        codec::AccessReducer,
        distribution::{DeferredStep, mix, survey::Survey},
    },
};

impl Planner<'_> {
    /// Plans all that comes before a task. If the task runs here, its keys then name this rank's copies, and
    /// [`finish_task`](Self::finish_task) must follow its submission.
    ///
    /// Returns the task's rank, or `None` if every rank runs it, and whether it runs here.
    pub(in crate::ranks) fn task(
        &mut self,
        accesses: &mut VisitAccesses<'_>,
        survey: &Survey,
        extras: Option<&mut Extras>,
    ) -> Result<(Option<Rank>, bool), Error> {
        self.graph.tasks_mut().advance(survey.sequence());
        let runner = self.prepare_task(accesses, survey, extras)?;
        let is_here = runner.is_none_or(|runner| runner == self.distribution.me);
        if !is_here {
            self.run_deferred()?;
        }
        Ok((runner, is_here))
    }

    /// Plans what was left for after the submission of a task that runs here.
    pub(in crate::ranks) fn finish_task(&mut self) -> Result<(), Error> {
        self.digest = self.distribution.task_digest;
        self.run_deferred()
    }

    /// Chooses the task's rank, and brings its data and the ends of its predecessors there.
    fn prepare_task(
        &mut self,
        accesses: &mut VisitAccesses<'_>,
        survey: &Survey,
        mut extras: Option<&mut Extras>,
    ) -> Result<Option<Rank>, Error> {
        let [changed, read, added] = survey.owners;
        let runner = match extras.as_mut().and_then(|extras| extras.rank.take()) {
            Some(rank) => Some(self.check_rank(rank)?),
            None if !survey.changes_local => changed.or(read).or(added),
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

    /// Plans one access for each rank that runs the task, and replaces its key by that of this rank's copy.
    fn access(
        &mut self,
        key: &mut Key,
        mode: AccessMode,
        reducer: Option<AccessReducer<'_>>,
        runners: impl Iterator<Item = Rank>,
    ) -> Result<(), Error> {
        let Some((node, place)) = self.distribution.find(*key) else { return Ok(()) };
        let owner = place.owner;
        self.merge_partials_before(node, reducer.map(AccessReducer::get))?;
        if mode.writes() {
            self.distribution.deferred.push(DeferredStep::Outdate(node));
        }
        for runner in runners {
            let here = match reducer {
                Some(reducer) => self.accumulator(node, runner, reducer),
                None => self.fetch(node, runner)?,
            };
            if let Some(here) = here {
                *key = self.graph.data().key(here);
            }
            if mode.writes() && reducer.is_none() && runner != owner {
                self.distribution.deferred.push(DeferredStep::WriteBack(node, runner));
            }
        }
        Ok(())
    }

    /// Refuses a task whose data overlap. The binder can't do that, since it will see copies, which never overlap.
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

    fn run_deferred(&mut self) -> Result<(), Error> {
        let mut deferred = mem::take(&mut self.distribution.deferred);
        for step in deferred.drain(..) {
            match step {
                DeferredStep::Outdate(node) => self.outdate(node),
                DeferredStep::Merge(partial) => self.merge_partial(partial)?,
                DeferredStep::WriteBack(node, writer) => {
                    let owner = self.distribution.place(node).owner;
                    let peer = self.other(owner, writer);
                    let Some(copy) =
                        self.distribution.place(node).copies.iter_mut().find(|copy| Some(copy.peer) == peer)
                    else {
                        continue;
                    };
                    copy.is_current = true;
                    let at = copy.node.unwrap_or(node);
                    self.transfer(node, (writer, owner), at)?;
                }
            }
        }
        self.distribution.deferred = deferred;
        Ok(())
    }
}
