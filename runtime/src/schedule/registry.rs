//! Which contexts exist, and which workers each has. One lock orders all changes, and no user's code runs under it.
//!
//! A worker looks at a context's members *after* it has taken a task, and puts the task back if it is no longer among
//! them. That look is its claim, so one that comes after a removal has returned always fails.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    time::Duration,
};

use crossbeam_utils::CachePadded;
use tasklane_core::WorkerId;

use super::{Scheduler, domain::Domain, running, tally::Shard};
use crate::{
    Error, ErrorKind,
    platform::{Mutex, MutexGuard},
    policy::{Builtin, Choice},
    trace::Note,
};

/// A worker that has run out of work looks into each of its contexts, so there can't be any number.
const MAX_CONTEXTS: usize = 1024;

pub(super) type Listed = Arc<[Arc<Domain>]>;

pub(super) struct Registry {
    /// Rises with every change of the list or of any members.
    epoch: CachePadded<AtomicU64>,
    listed: Mutex<Listed>,
}

impl Registry {
    pub(super) fn new(default: &Arc<Domain>) -> Self {
        Self { epoch: AtomicU64::new(0).into(), listed: Mutex::new(Arc::new([default.clone()])) }
    }

    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    pub(super) fn listed(&self) -> Listed {
        self.listed.lock().clone()
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Listed> {
        self.listed.lock()
    }

    pub(super) fn note_change(&self) {
        self.epoch.fetch_add(1, Release);
    }

    fn list(&self, listed: &mut Listed, domain: &Arc<Domain>) {
        *listed = listed.iter().chain([domain]).cloned().collect();
        self.note_change();
    }

    /// Forgets a domain that has ended, if nothing depends on it any more.
    pub(super) fn unlist_if_unused(&self, domain: &Domain) {
        let is_unused = || domain.watch.tenants.load(SeqCst) == 0 && domain.tally.unfinished() == 0;
        if domain.has_ended() && is_unused() {
            let mut listed = self.lock();
            if is_unused() {
                *listed = listed.iter().filter(|other| other.id != domain.id).cloned().collect();
                self.note_change();
            }
        }
    }
}

/// Keeps a domain listed for as long as it is a flow's home, even if it has been deleted.
pub(crate) struct Tenancy(Arc<Scheduler>, Arc<Domain>);

impl Tenancy {
    pub(crate) fn new(scheduler: &Arc<Scheduler>, domain: &Arc<Domain>) -> Option<Self> {
        // The default context is always listed, so its flows needn't share a count.
        if Arc::ptr_eq(domain, &scheduler.default) {
            return None;
        }
        domain.watch.tenants.fetch_add(1, SeqCst);
        if domain.is_closed() {
            let mut listed = scheduler.registry.lock();
            if listed.iter().all(|other| other.id != domain.id) {
                scheduler.registry.list(&mut listed, domain);
            }
        }
        Some(Self(scheduler.clone(), domain.clone()))
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.1.watch.tenants.fetch_sub(1, SeqCst);
        self.0.stir(&self.1);
    }
}

/// Whether a move may take a worker from tasks that are tied to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ties {
    Strand,
    Respect,
}

impl Scheduler {
    /// The contexts that haven't been deleted, oldest first.
    pub(crate) fn domains(&self) -> Vec<Arc<Domain>> {
        self.registry.lock().iter().filter(|domain| !domain.is_closed()).cloned().collect()
    }

    pub(crate) fn check_worker(&self, worker: WorkerId) -> Result<(), Error> {
        let last = self.settings.seats() - 1;
        if worker.index() <= last {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("there is no {worker}; the runtime has workers 0 to {last}"),
        ))
    }

    pub(crate) fn check_own(&self, domain: &Domain) -> Result<(), Error> {
        if domain.scheduler == self.id {
            return Ok(());
        }
        let message = format!("context {:?} belongs to another runtime; use one of this runtime's", domain.name);
        Err(Error::new(ErrorKind::StaleHandle, message))
    }

    pub(crate) fn create(&self, name: String, policy: Choice, workers: &[WorkerId]) -> Result<Arc<Domain>, Error> {
        workers.iter().try_for_each(|&worker| self.check_worker(worker))?;
        let (order, host) = match policy {
            Choice::Builtin(order) => (order, None),
            Choice::Own(make) => (Builtin::EarliestFinish, Some(make(&self.topology))),
        };
        let domain = Domain::new(self.id, &self.settings, name, order, host);
        let mut listed = self.registry.lock();
        if listed.iter().filter(|other| !other.is_closed()).count() == MAX_CONTEXTS {
            let message = format!("a runtime has at most {MAX_CONTEXTS} contexts at once; delete one first");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        let now = self.idleness.now();
        workers.iter().for_each(|&worker| _ = self.enrol(&domain, worker, now));
        self.registry.list(&mut listed, &domain);
        drop(listed);
        domain.host.iter().for_each(|host| host.catch_up());
        self.note_size(&domain);
        Ok(domain)
    }

    /// Where the chores of a flow go while its home has no workers, since its tasks may all be in other contexts. It is
    /// like a deleted context that is never forgotten.
    pub(super) fn house(&self) -> &Arc<Domain> {
        self.house.get_or_init(|| {
            let house = Domain::new(self.id, &self.settings, "chores".into(), Builtin::Central, None);
            house.watch.tenants.store(1, SeqCst);
            house.close();
            house.end(self.workers());
            self.registry.list(&mut self.registry.lock(), &house);
            house
        })
    }

    /// Adds a member, under the lock. Returns false if it is one already.
    pub(super) fn enrol(&self, domain: &Domain, worker: WorkerId, now: i64) -> bool {
        if domain.peers(worker).contains(worker) {
            return false;
        }
        domain.idle_base.fetch_sub(self.idleness.total(worker, now), Relaxed);
        self.tell_host(domain, worker, true);
        domain.peers(worker).insert(worker).is_ok()
    }

    fn tell_host(&self, domain: &Domain, worker: WorkerId, joins: bool) {
        domain.host.iter().filter(|_| self.device_index(worker).is_none()).for_each(|host| host.note(worker, joins));
    }

    /// Takes a worker out of one context, puts it into another, or both. Returns false, and changes nothing, if it isn't
    /// in `from`, or is only being added where it is already.
    pub(crate) fn shift(
        &self,
        worker: WorkerId,
        from: Option<&Domain>,
        to: Option<&Domain>,
        ties: Ties,
    ) -> Result<bool, Error> {
        self.check_worker(worker)?;
        let listed = self.registry.lock();
        for domain in from.into_iter().chain(to) {
            self.check_own(domain).and_then(|()| domain.check_open())?;
        }
        let stays = |from: &Domain| {
            !from.peers(worker).contains(worker)
                || to.is_some_and(|to| to.id == from.id)
                || ties == Ties::Respect && from.tally.has_ties(worker)
        };
        let now = self.idleness.now();
        if from.is_some_and(stays) || !to.is_some_and(|to| self.enrol(to, worker, now)) && from.is_none() {
            return Ok(false);
        }
        if let Some(from) = from {
            from.peers(worker).remove(worker);
            self.tell_host(from, worker, false);
            from.idle_base.fetch_add(self.idleness.total(worker, now), Relaxed);
        }
        self.registry.note_change();
        drop(listed);

        self.follow_resize(from.into_iter().chain(to));
        // A submitter at its bound may now be waiting for tasks that can't run.
        if from.is_some_and(|from| from.members.is_empty() || from.tally.has_ties(worker)) {
            self.pool.rouse_waiters();
        }
        Ok(true)
    }

    /// Must follow every change of members, once the lock is free.
    pub(super) fn follow_resize<'a>(&self, domains: impl Iterator<Item = &'a Domain> + Clone) {
        domains.clone().flat_map(|domain| &domain.host).for_each(|host| host.catch_up());
        domains.clone().for_each(|domain| self.note_size(domain));
        self.pool.review_claims();
        domains.clone().for_each(|domain| self.replan(domain));
        self.look_back_in(domains);
    }

    pub(super) fn note_size(&self, domain: &Domain) {
        if let Some(trace) = &self.trace {
            // So that the last note has the last size.
            let _listed = self.registry.lock();
            let workers = if domain.has_ended() { 0 } else { domain.workers().count() };
            trace.note(Note::Resized { context: domain.name.clone(), workers });
        }
    }

    /// Counts a task that is being submitted to a domain of this scheduler, or refuses it.
    #[inline(always)]
    pub(crate) fn admit(&self, domain: &Domain, shard: Shard) -> Result<(), Error> {
        if domain.tally.submit(shard) { Ok(()) } else { self.admit_late(domain, shard) }
    }

    /// A task that is draining may still have work of its own to do, and keeps its context listed meanwhile.
    #[cold]
    fn admit_late(&self, domain: &Domain, shard: Shard) -> Result<(), Error> {
        if running::is_in(domain) {
            return Ok(());
        }
        domain.tally.retract(shard);
        self.stir(domain);
        let message = format!("was submitted to context {:?}, which has been deleted; use another", domain.name);
        Err(Error::new(ErrorKind::StaleHandle, message))
    }

    /// [`admit`](Self::admit) for a task that is tied to a worker. The lock keeps a hypervisor from taking that away.
    pub(crate) fn admit_tied(&self, domain: &Domain, shard: Shard, worker: WorkerId) -> Result<(), Error> {
        self.check_worker(worker).map_err(|error| error.prefixed("can't be tied:"))?;
        let listed = self.registry.lock();
        if !domain.peers(worker).contains(worker) && !domain.is_closed() {
            let message = format!("is tied to {worker}, which is not in context {:?}; add it first", domain.name);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        domain.tally.tie(worker);
        drop(listed);
        self.admit(domain, shard).inspect_err(|_| domain.tally.untie(worker))
    }

    /// Looks at open contexts, whose members don't change meanwhile.
    pub(crate) fn inspect<R>(&self, domains: &[&Domain], look: impl FnOnce() -> R) -> Result<R, Error> {
        let _listed = self.registry.lock();
        domains.iter().try_for_each(|domain| self.check_own(domain).and_then(|()| domain.check_open()))?;
        Ok(look())
    }

    /// How long a context's workers have had nothing to do, while they were its.
    pub(crate) fn idle_time(&self, domain: &Domain) -> Result<Duration, Error> {
        self.inspect(&[domain], || {
            let now = self.idleness.now();
            let clocks: i64 = domain.workers().map(|worker| self.idleness.total(worker, now)).sum();
            Duration::from_nanos((domain.idle_base.load(Relaxed) + clocks).max(0) as u64)
        })
    }
}
