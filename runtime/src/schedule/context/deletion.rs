//! Deleting a context. It is first *closed*, and refuses new tasks. It has *ended* once its workers have gone to the
//! inheritor, and whatever is left in it is then cancelled.

use super::{Deletion, state::ContextState};
use crate::{
    base::{Error, ErrorKind},
    schedule::Scheduler,
};

impl ContextState {
    pub(super) fn delete(
        &self,
        scheduler: &Scheduler,
        deletion: Deletion,
        inheritor: &ContextState,
    ) -> Result<(), Error> {
        self.try_close(scheduler, deletion, inheritor)?;
        // The wait here can fail only for tasks that raced with the closing or get no thread, and those are cancelled instead.
        if deletion == Deletion::Drain && self.workers().next().is_some() {
            // Tasks for the placer that no member can run are cancelled now.
            scheduler.registry.note_change();
            scheduler.placer.replan(scheduler, self);
            scheduler.recheck_queues_of([self]);
            _ = self.wait(scheduler, None);
        }

        let listed = scheduler.registry.lock();
        let (inheritor, now) =
            (if inheritor.is_closed() { &*scheduler.default } else { inheritor }, scheduler.idle_clocks.now());
        self.workers().for_each(|worker| _ = inheritor.add_member(scheduler, worker, now));
        self.end(scheduler.workers());
        scheduler.registry.note_change();
        drop(listed);

        if let Some(policy) = self.user_policy() {
            policy.close().into_iter().for_each(|task| self.backlog().push(task));
        }
        self.take_event_groups().for_each(|group| group.release_holds_if_ended(self));
        scheduler.registry.follow_resize(scheduler, [self, inheritor].into_iter());
        scheduler.notify_waiters(self);
        Ok(())
    }

    /// Makes its handles stale, unless its deletion is a mistake.
    fn try_close(&self, scheduler: &Scheduler, deletion: Deletion, inheritor: &ContextState) -> Result<(), Error> {
        let refuse = |kind, fault| Err(Error::new(kind, format!("can't delete context {:?}: {fault}", self.name())));
        scheduler.check_process()?;
        let blocked = self.self_deadlock(scheduler).or_else(|| scheduler.task_waits.enter(self).err());
        scheduler.task_waits.leave();
        scheduler.registry.inspect(scheduler, &[self, inheritor], || {
            if self.id() == scheduler.default.id() {
                return refuse(ErrorKind::InvalidArgument, "it is the default; remove its workers instead");
            } else if self.id() == inheritor.id() {
                return refuse(ErrorKind::InvalidArgument, "it can't be its own inheritor; name another");
            } else if deletion == Deletion::Drain && self.unfinished() > 0 {
                self.check_outside()?;
                blocked.map_or(Ok(()), Err)?;
                if self.has_no_cores() && (self.has_no_devices() || self.queues().any_work()) {
                    return refuse(
                        ErrorKind::Deadlock,
                        "it has no workers to drain its tasks; add one, or cancel them",
                    );
                }
            }
            self.close();
            Ok(())
        })?
    }
}
