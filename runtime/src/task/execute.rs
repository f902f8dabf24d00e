//! Running one task: its turn, its checks, its body, and what its failure leaves behind.

use tasklane_core::WorkerId;

use super::{
    block::{Job, Ready},
    links::flag,
    retired::Retired,
};
use crate::{Error, ErrorKind, error::contain, flow::turns::commuted};

/// A task whose job is gone, and whose successors still wait for it.
#[must_use = "its successors never run unless it is finished"]
pub(crate) struct Done {
    task: Ready,
    failed: bool,
}

impl Done {
    /// Releases the successors, passing on those that became ready, latest first.
    #[inline]
    pub(crate) fn finish(self, retired: &mut Retired, ready: impl FnMut(Ready)) {
        self.task.finish(self.failed, retired, ready);
    }
}

impl Ready {
    /// Takes the task's turn on the data on which it commutes. If another task has it, this one is set aside, and is
    /// made ready again later.
    #[inline]
    pub(crate) fn take_turn(self) -> Option<Self> {
        if self.0.links().flags() & flag::WANTS_TURN == 0 {
            return Some(self);
        }
        // SAFETY: the job is ours, and alive.
        let data = commuted(unsafe { self.job().as_ref() });
        self.share_flow().turns.take(self, data)
    }

    /// Runs the job or skips it, and drops it. Nothing unwinds out of here.
    #[inline]
    pub(crate) fn execute(self, worker: WorkerId) -> Done {
        // SAFETY: the job is ours, and alive until it is dropped below.
        let job = unsafe { self.job().as_mut() };
        let flags = self.0.links().flags();
        let mut failed = if flags == 0 && self.flow().is_calm() {
            self.run(job, worker)
        } else {
            self.run_with_care(job, flags, worker)
        };
        let dropped = contain(|| {
            // SAFETY: `job` is not used again.
            unsafe { self.drop_job() };
            Ok(())
        });
        if let Err(error) = dropped {
            if !failed {
                self.flow().fail(self.0.identity(), None, error.prefixed("had a destructor that"));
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
        self.flow().fail(self.0.identity(), Some(job), error);
        true
    }

    /// Returns whether it failed or was skipped.
    #[cold]
    fn run_with_care(&self, job: &mut dyn Job, flags: u8, worker: WorkerId) -> bool {
        let (flow, identity) = (self.flow(), self.0.identity());
        let failed = if flags & flag::CHORE == 0 && flow.skips(identity, job, flags & flag::DOOMED != 0) {
            true
        } else if flags & flag::ABANDONED != 0 {
            let message = "waited for an event whose trigger was dropped; call complete() on it";
            flow.fail(identity, Some(job), Error::new(ErrorKind::EventDropped, message));
            true
        } else {
            self.run(job, worker)
        };
        if flags & flag::HAS_TURN != 0 {
            let next = flow.turns.give_up(&commuted(job));
            next.into_iter().for_each(|task| flow.scheduler.post(task));
        }
        failed
    }
}
