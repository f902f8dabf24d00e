//! Waiting for all of a context's tasks, and deleting it.
//!
//! A worker *stirs* a context when it stops running its tasks. It and a waiter each write, fence and read, as in the pool,
//! so either the waiter sees the last task counted, or a worker that sees it counted also sees the waiter.

use std::{
    sync::{
        Arc,
        atomic::{
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    time::Duration,
};

use super::{Deletion, state::ContextState};
use crate::{
    base::{Deadline, Error, ErrorKind, Parker, TaskCount, Wait, WaitStep, after, block_on},
    schedule::{
        Scheduler,
        group::Ready,
        hooks::Placement,
        obstacle::{Obstacle, POLL_PERIOD},
        running::{self, SeatRelease},
    },
};

impl Scheduler {
    /// Must follow any step that may have left a context with nothing to wait for.
    pub(crate) fn notify_waiters(&self, context: &ContextState) {
        fence(SeqCst);
        if context.dependents.waiting.load(Relaxed) != 0 && context.counts.unfinished() == 0 {
            context.dependents.waiters.lock().iter().for_each(|parker| parker.unpark());
        }
        self.registry.unlist_if_unused(context);
    }

    /// Waits until a context has no unfinished task.
    pub(in crate::schedule) fn await_context(
        &self,
        context: &ContextState,
        limit: Option<Duration>,
    ) -> Result<(), Error> {
        check_outside(context)?;
        self.return_borrowed_seat();
        if context.counts.unfinished() == 0 {
            return Ok(());
        }
        let (_released, parker, dependents) = (SeatRelease::begin(), Arc::new(Parker::new()), &context.dependents);
        dependents.waiters.lock().push(parker.clone());
        dependents.waiting.fetch_add(1, Relaxed);
        fence(SeqCst);

        let deadline = Deadline::after(limit);
        let outcome = block_on(&mut ContextWait { scheduler: self, context, deadline }, &*parker, deadline);
        dependents.waiting.fetch_sub(1, Relaxed);
        dependents.waiters.lock().retain(|other| !Arc::ptr_eq(other, &parker));
        outcome
    }

    /// The error for a wait that this very thread keeps from ending.
    fn self_deadlock(&self, context: &ContextState) -> Option<Error> {
        let needs_cores =
            || context.devices.is_empty() || context.queues.backlogs().any(|backlog| backlog.any(is_for_cores));
        let is_lent = |tie| self.obstacle(context, tie) == Some(Obstacle::Lent) && needs_cores();
        let cause = if self.is_paused_by_this_thread() {
            "paused the runtime; resume it first"
        } else if is_lent(None) || self.workers().any(|worker| context.counts.has_ties(worker) && is_lent(Some(worker)))
        {
            "lent its workers; let lend() return first"
        } else {
            return None;
        };
        Some(Error::new(
            ErrorKind::Deadlock,
            format!("waited for context {:?} on the thread that has {cause}", context.name()),
        ))
    }

    /// What a context has yet to do, and what holds it back.
    pub(crate) fn describe_unfinished(&self, context: &ContextState) -> String {
        let (name, unfinished, ready) = (&context.name(), TaskCount(context.counts.unfinished()), context.ready());
        let mut message = format!("{unfinished} unfinished in context {name:?}, {ready} ready");
        let ties = context.queues.all_tied().map(|(worker, _)| Some(worker));
        if let Some(obstacle) = [None].into_iter().chain(ties).find_map(|tie| self.obstacle(context, tie)) {
            message += &format!(", and {obstacle}");
        }
        if self.is_paused() {
            message += "; the runtime is paused";
        }
        message
    }

    pub(in crate::schedule) fn delete(
        &self,
        context: &ContextState,
        deletion: Deletion,
        inheritor: &ContextState,
    ) -> Result<(), Error> {
        self.close(context, deletion, inheritor)?;
        // It can fail only for tasks that raced with the closing, and those are cancelled instead.
        if deletion == Deletion::Drain && context.workers().next().is_some() {
            // Offers that no member can run are cancelled now.
            self.registry.note_change();
            self.placer.replan(self, context);
            self.recheck_queues_of([context]);
            _ = self.await_context(context, None);
        }

        let listed = self.registry.lock();
        let (inheritor, now) = (if inheritor.is_closed() { &*self.default } else { inheritor }, self.idle_clocks.now());
        context.workers().for_each(|worker| _ = self.add_member(inheritor, worker, now));
        context.end(self.workers());
        self.registry.note_change();
        drop(listed);

        context.user_policy.iter().flat_map(|policy| policy.close()).for_each(|task| context.queues.backlog.push(task));
        context.take_event_groups().for_each(|group| group.release_holds_if_ended(context));
        self.follow_resize([context, inheritor].into_iter());
        self.notify_waiters(context);
        Ok(())
    }

    /// Makes a context's handles stale, unless its deletion is a mistake.
    fn close(&self, context: &ContextState, deletion: Deletion, inheritor: &ContextState) -> Result<(), Error> {
        let refuse = |kind, fault| Err(Error::new(kind, format!("can't delete context {:?}: {fault}", context.name())));
        let blocked = self.self_deadlock(context);
        self.inspect(&[context, inheritor], || {
            if context.id() == self.default.id() {
                return refuse(ErrorKind::InvalidArgument, "it is the default; remove its workers instead");
            } else if context.id() == inheritor.id() {
                return refuse(ErrorKind::InvalidArgument, "it can't be its own inheritor; name another");
            } else if deletion == Deletion::Drain && context.counts.unfinished() > 0 {
                check_outside(context)?;
                blocked.map_or(Ok(()), Err)?;
                if context.members.is_empty() && (context.devices.is_empty() || context.queues.any_work()) {
                    return refuse(
                        ErrorKind::Deadlock,
                        "it has no workers to drain its tasks; add one, or cancel them",
                    );
                }
            }
            context.close();
            Ok(())
        })?
    }
}

fn is_for_cores(task: &Ready) -> bool {
    task.placement() == Placement::Cores
}

fn check_outside(context: &ContextState) -> Result<(), Error> {
    if !running::is_in(context) {
        return Ok(());
    }
    let message = format!(
        "a task waited for its own context {:?}, which can't finish before it does; wait from outside the context",
        context.name()
    );
    Err(Error::new(ErrorKind::Deadlock, message))
}

/// A wait for all of a context's tasks.
struct ContextWait<'a> {
    scheduler: &'a Scheduler,
    context: &'a ContextState,
    deadline: Deadline,
}

impl Wait for ContextWait<'_> {
    type Output = ();

    fn poll(&mut self) -> Result<WaitStep<()>, Error> {
        if self.context.counts.unfinished() == 0 {
            return Ok(WaitStep::Done(()));
        } else if self.deadline.is_set() {
            return Ok(WaitStep::Pending(None));
        } else if let Some(deadlock) = self.scheduler.self_deadlock(self.context) {
            return Err(deadlock);
        }
        // Nothing tells a thread that has lent workers when a task comes to need them.
        Ok(WaitStep::Pending(self.scheduler.is_lent_by_this_thread().then(|| after(POLL_PERIOD)).flatten()))
    }

    fn timed_out(&mut self, limit: Duration) -> String {
        format!(
            "timed out after {limit:?} with {}{}",
            self.scheduler.describe_unfinished(self.context),
            self.scheduler.running_tasks()
        )
    }
}
