//! Running one task: its turn, its checks, its body, and what its failure leaves behind.

use tasklane_core::WorkerId;

use super::context_state::ContextState;
use crate::{
    base::{Error, ErrorKind, catch, contain, simulation},
    flow::commuted,
    task::{Flags, Job, Ready, Retired, flag},
};

/// A task whose job is gone, and whose successors still wait for it.
#[must_use = "its successors never run unless it is finished"]
pub(crate) struct Done {
    task: Ready,
    pub(crate) failed: bool,
}

impl Done {
    #[inline]
    pub(crate) fn context(&self) -> &ContextState {
        self.task.context()
    }

    /// Counts the task, on the seat of `worker` if it had one. Then releases the successors, passing on those that became
    /// ready, latest first. The caller has its own reference to the task's context.
    #[inline(always)]
    pub(crate) fn finish(self, worker: Option<WorkerId>, retired: &mut Retired, ready: impl FnMut(Ready)) {
        if !self.task.is_chore() {
            self.context().counts.finish(worker, if self.failed { 0 } else { self.task.flops() });
            retired.count_task(&self.task);
        }
        self.task.finish(self.failed, retired, ready);
    }
}

impl Ready {
    /// Takes the task's turn on the data on which it commutes. If another task has that, or is making one of its declared
    /// data, this one is set aside, and is queued again later.
    #[inline]
    pub(crate) fn take_turn(self) -> Option<Self> {
        if self.flags() & (flag::WANTS_TURN | flag::DECLARED) == 0 { Some(self) } else { self.queue_for_data() }
    }

    #[inline(never)]
    fn queue_for_data(self) -> Option<Self> {
        // SAFETY: the job is ours, and alive.
        let job = unsafe { self.job().as_ref() };
        let mut unmade = None;
        if self.flags() & flag::DECLARED != 0 {
            job.touches(&mut |record, _| unmade = unmade.or_else(|| record.being_made()));
        }
        match unmade {
            Some(root) => root.queue_behind_maker(self)?.queue_for_data(),
            None if self.flags() & flag::WANTS_TURN != 0 => self.share_flow().turns.take(self, commuted(job)),
            None => Some(self),
        }
    }

    /// Runs the job or skips it, and drops it. Nothing unwinds out of here. Only a cancelled task may have no worker.
    #[inline(always)]
    pub(crate) fn execute(self, worker: Option<WorkerId>) -> Done {
        // SAFETY: the job is ours, and alive until it is dropped below.
        let job = unsafe { self.job().as_mut() };
        let flags = self.flags();
        let mut failed = match worker {
            Some(worker) if flags == 0 && self.flow().is_plain() && self.context().is_plain() => self.run(job, worker),
            _ => self.run_with_care(job, flags, worker),
        };
        // SAFETY: `job` is not used again.
        let dropped = catch(|| unsafe { self.drop_job() });
        if let Err(error) = dropped {
            if !failed {
                self.flow().fail(self.identity(), None, error.prefixed("had a destructor that"));
            }
            failed = true;
        }
        Done { task: self, failed }
    }

    /// Returns whether it failed.
    #[inline]
    fn run(&self, job: &mut dyn Job, worker: WorkerId) -> bool {
        // SAFETY: the task is ready and has its turn, so every conflicting access is over or has yet to start.
        let Err(error) = contain(|| unsafe { job.run(self.flow(), worker) }) else { return false };
        self.flow().fail(self.identity(), Some(job), error);
        true
    }

    /// Returns whether it failed or was skipped.
    #[inline(never)]
    fn run_with_care(&self, job: &mut dyn Job, flags: Flags, worker: Option<WorkerId>) -> bool {
        let (flow, context, is_chore) = (self.flow(), self.context(), flags & flag::CHORE != 0);
        let observed = worker.filter(|_| context.is_observed() && !is_chore);
        let observed = observed.map(|worker| (context.observers.audience(), worker, self.info()));
        // One that a device has run is past cancelling, but was adopted in vain if a predecessor has failed since.
        let is_launched = flags & flag::LAUNCHED != 0;
        let news = observed.iter().filter(|_| !is_launched);
        news.for_each(|(audience, worker, task)| audience.tell(|observer| observer.popped(*worker, task)));

        let is_exempt = is_chore || is_launched && flow.is_cancelled();
        let failed = if !is_exempt && flow.skips(self.identity(), job, flags & flag::DOOMED != 0) {
            true
        } else if let Some(error) = self.refusal(flags).filter(|_| !is_chore && !is_launched) {
            flow.fail(self.identity(), Some(job), error);
            true
        } else if flow.is_plain() {
            self.run(job, worker.unwrap_or(WorkerId::new(0)))
        } else {
            let run = || (is_chore || !flow.is_dry()) && self.run(job, worker.unwrap_or(WorkerId::new(0)));
            let run = || simulation::taking(self.flops(), || flow.locals.enter(run));
            match flow.scheduler.watchdog.as_ref().zip(worker) {
                Some((watchdog, worker)) => watchdog.during(self.identity(), worker, run),
                None => run(),
            }
        };

        observed.iter().for_each(|(audience, worker, task)| audience.tell(|observer| observer.finished(*worker, task)));
        self.tie().into_iter().for_each(|worker| context.counts.untie(worker));
        if flags & flag::HAS_TURN != 0 {
            let next = flow.turns.give_up(&commuted(job));
            next.into_iter().for_each(|task| flow.scheduler.queue_again(task));
        }
        failed
    }

    /// Why the task must fail without running, if it must.
    pub(crate) fn refusal(&self, flags: Flags) -> Option<Error> {
        let name = &self.context().name;
        let (kind, message) = if flags & flag::EVICTED != 0 || self.context().has_ended() {
            (ErrorKind::Cancelled, format!("was cancelled, because context {name:?} was deleted"))
        } else if flags & flag::ABANDONED != 0 {
            (ErrorKind::EventDropped, "waited for an event whose trigger was dropped; call complete() on it".into())
        } else if flags & flag::FORFEIT != 0 {
            let fault = "which dropped its token, gave it to another context or panicked; return each token from pop()";
            (ErrorKind::FaultyPolicy, format!("was lost by the policy of context {name:?}, {fault}"))
        } else {
            return None;
        };
        Some(Error::new(kind, message))
    }
}
