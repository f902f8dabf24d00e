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

use super::{
    Scheduler,
    bell::Bell,
    domain::Domain,
    obstacle::{Obstacle, POLL},
    running::{self, Absence},
};
use crate::{
    Deletion, Error, ErrorKind,
    error::Tasks,
    platform::{after, now},
    task::{block::Berth, ready::Ready},
};

impl Scheduler {
    /// Must follow any step that may have left a domain with nothing to wait for.
    pub(super) fn stir(&self, domain: &Domain) {
        fence(SeqCst);
        if domain.watch.waiting.load(Relaxed) != 0 && domain.tally.unfinished() == 0 {
            domain.watch.waiters.lock().iter().for_each(|bell| bell.ring());
        }
        self.registry.unlist_if_unused(domain);
    }

    /// Waits until a context has no unfinished task.
    pub(crate) fn await_domain(&self, domain: &Domain, limit: Option<Duration>) -> Result<(), Error> {
        check_outside(domain)?;
        self.end_lease();
        if domain.tally.unfinished() == 0 {
            return Ok(());
        }
        let (_absence, bell, watch) = (Absence::begin(), Arc::new(Bell::new()), &domain.watch);
        watch.waiters.lock().push(bell.clone());
        watch.waiting.fetch_add(1, Relaxed);
        fence(SeqCst);

        let deadline = limit.and_then(after);
        let is_lender = self.is_lent_by_this_thread();
        let outcome = loop {
            if domain.tally.unfinished() == 0 {
                break Ok(());
            } else if let Some(limit) = limit.filter(|_| deadline.is_some_and(|deadline| now() >= deadline)) {
                let message =
                    format!("timed out after {limit:?} with {}{}", self.backlog_of(domain), self.running_tasks());
                break Err(Error::new(ErrorKind::TimedOut, message));
            } else if let Some(error) = limit.is_none().then(|| self.self_inflicted(domain)).flatten() {
                break Err(error);
            }
            bell.sleep(deadline.or_else(|| is_lender.then(|| after(POLL)).flatten()));
        };
        watch.waiting.fetch_sub(1, Relaxed);
        watch.waiters.lock().retain(|other| !Arc::ptr_eq(other, &bell));
        outcome
    }

    /// The error for a wait that this very thread keeps from ending.
    fn self_inflicted(&self, domain: &Domain) -> Option<Error> {
        let needs_cores =
            || domain.devices.is_empty() || domain.queues.backlogs().any(|backlog| backlog.any(is_for_cores));
        let is_lent = |tie| self.obstacle(domain, tie) == Some(Obstacle::Lent) && needs_cores();
        let cause = if self.is_paused_by_this_thread() {
            "paused the runtime; resume it first"
        } else if is_lent(None) || self.workers().any(|worker| domain.tally.has_ties(worker) && is_lent(Some(worker))) {
            "lent its workers; let lend() return first"
        } else {
            return None;
        };
        Some(Error::new(
            ErrorKind::Deadlock,
            format!("waited for context {:?} on the thread that has {cause}", domain.name),
        ))
    }

    /// What a context has yet to do, and what holds it back.
    pub(super) fn backlog_of(&self, domain: &Domain) -> String {
        let (name, unfinished, ready) = (&domain.name, Tasks(domain.tally.unfinished()), domain.ready());
        let mut message = format!("{unfinished} unfinished in context {name:?}, {ready} ready");
        let ties = domain.queues.all_tied().map(|(worker, _)| Some(worker));
        if let Some(obstacle) = [None].into_iter().chain(ties).find_map(|tie| self.obstacle(domain, tie)) {
            message += &format!(", and {obstacle}");
        }
        if self.is_paused() {
            message += "; the runtime is paused";
        }
        message
    }

    pub(crate) fn delete(&self, domain: &Domain, deletion: Deletion, inheritor: &Domain) -> Result<(), Error> {
        self.close(domain, deletion, inheritor)?;
        // It can fail only for tasks that raced with the closing, and those are cancelled instead.
        if deletion == Deletion::Drain && domain.workers().next().is_some() {
            // Offers that no member can run are cancelled now.
            self.registry.note_change();
            self.replan(domain);
            self.look_back_in([domain]);
            _ = self.await_domain(domain, None);
        }

        let listed = self.registry.lock();
        let (heir, now) = (if inheritor.is_closed() { &*self.default } else { inheritor }, self.idleness.now());
        domain.workers().for_each(|worker| _ = self.enrol(heir, worker, now));
        domain.end(self.workers());
        self.registry.note_change();
        drop(listed);

        domain.host.iter().flat_map(|host| host.close()).for_each(|task| domain.queues.backlog.push(task));
        domain.take_gated().for_each(|flow| flow.open_gates_if_ended(domain));
        self.follow_resize([domain, heir].into_iter());
        self.stir(domain);
        Ok(())
    }

    /// Makes a context's handles stale, unless its deletion is a mistake.
    fn close(&self, domain: &Domain, deletion: Deletion, inheritor: &Domain) -> Result<(), Error> {
        let refuse = |kind, fault| Err(Error::new(kind, format!("can't delete context {:?}: {fault}", domain.name)));
        let blocked = self.self_inflicted(domain);
        self.inspect(&[domain, inheritor], || {
            if domain.id == self.default.id {
                return refuse(ErrorKind::InvalidArgument, "it is the default; remove its workers instead");
            } else if domain.id == inheritor.id {
                return refuse(ErrorKind::InvalidArgument, "it can't be its own inheritor; name another");
            } else if deletion == Deletion::Drain && domain.tally.unfinished() > 0 {
                check_outside(domain)?;
                blocked.map_or(Ok(()), Err)?;
                if domain.members.is_empty() && (domain.devices.is_empty() || domain.queues.any_work()) {
                    return refuse(
                        ErrorKind::Deadlock,
                        "it has no workers to drain its tasks; add one, or cancel them",
                    );
                }
            }
            domain.close();
            Ok(())
        })?
    }
}

fn is_for_cores(task: &Ready) -> bool {
    task.whereabouts().berth == Berth::Cores
}

fn check_outside(domain: &Domain) -> Result<(), Error> {
    if !running::is_in(domain) {
        return Ok(());
    }
    let message = format!(
        "a task waited for its own context {:?}, which can't finish before it does; wait from outside the context",
        domain.name
    );
    Err(Error::new(ErrorKind::Deadlock, message))
}
