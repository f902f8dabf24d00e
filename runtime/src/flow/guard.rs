//! Reaching a datum from the submitter, in the middle of a flow.
//!
//! A guard is backed by a claim, which lasts until the guard is dropped. Taking it waits for the earlier tasks that
//! conflict, and while it lasts, later ones are refused: they would otherwise wait for the submitter.

use std::{mem, panic::Location, time::Duration};

use tasklane_core::{AccessMode, WorkerId};

use super::{Flow, Submitter, wait::Awaited};
use crate::{
    base::{Error, ErrorKind, Label, after, simulation},
    data::{Datum, Handle, Held, HeldMut, Keeper, Key, NodeId, Record, RecordRef},
    graph::{Graph, Rights},
    ranks::Link,
    schedule::TaskGroup,
    task::{Job, Plan, Slab, Ticket},
};

#[derive(Clone, Copy)]
pub(crate) struct Claim {
    node: NodeId,
    mode: AccessMode,
}

impl Claim {
    /// Equal claims are interchangeable, so this is all that a guard needs to know.
    fn token(self) -> u64 {
        u64::from(self.node.number()) << 1 | u64::from(self.mode.writes())
    }
}

impl<'s> Flow<'s, '_> {
    /// Reads a datum, once the tasks submitted so far have written it. It waits for no others.
    ///
    /// While the guard lives, a task that would write the datum is refused. If a task that should have written it
    /// failed or was skipped, that failure is the error, and the next [`wait`](Self::wait) reports it too.
    ///
    /// In a [distributed](crate::Runtime::scope_on) flow every rank calls it, and all get the value.
    #[track_caller]
    pub fn read<D: Datum + ?Sized, P>(&self, datum: Handle<'s, D, P>) -> Result<Held<'_, D>, Error> {
        self.hold(datum, AccessMode::Read, None)
    }

    /// [`read`](Self::read) with a time limit. The caller runs no tasks meanwhile.
    #[track_caller]
    pub fn read_timeout<D: Datum + ?Sized, P>(
        &self,
        datum: Handle<'s, D, P>,
        limit: Duration,
    ) -> Result<Held<'_, D>, Error> {
        self.hold(datum, AccessMode::Read, Some(limit))
    }

    /// Changes a datum, once the tasks submitted so far are done with it. While the guard lives, a task that would touch
    /// the datum is refused. It fails as [`read`](Self::read) does. In a distributed flow every rank calls it, and
    /// the owner's change is the one that counts.
    #[track_caller]
    pub fn update<D: Datum + ?Sized>(&self, datum: Handle<'s, D>) -> Result<HeldMut<'_, D>, Error> {
        // SAFETY: the claim is for an update.
        self.hold(datum, AccessMode::Update, None).map(|held| unsafe { held.exclusive() })
    }

    /// [`update`](Self::update) with a time limit. The caller runs no tasks meanwhile.
    #[track_caller]
    pub fn update_timeout<D: Datum + ?Sized>(
        &self,
        datum: Handle<'s, D>,
        limit: Duration,
    ) -> Result<HeldMut<'_, D>, Error> {
        // SAFETY: the claim is for an update.
        self.hold(datum, AccessMode::Update, Some(limit)).map(|held| unsafe { held.exclusive() })
    }

    #[track_caller]
    fn hold<D: Datum + ?Sized, P>(
        &self,
        datum: Handle<'s, D, P>,
        mode: AccessMode,
        limit: Option<Duration>,
    ) -> Result<Held<'_, D>, Error> {
        Error::refuse_if_dry(self.submitter.shared.is_dry())?;
        let here = Handle::<D, P>::new(self.submitter.localise(datum.key, None, limit.is_some())?);
        let held = self.hold_here(here, mode, limit)?;
        if mode.writes() {
            self.submitter.outdate(datum.key);
        }
        Ok(held)
    }

    #[track_caller]
    pub(crate) fn hold_here<D: Datum + ?Sized, P>(
        &self,
        datum: Handle<'s, D, P>,
        mode: AccessMode,
        limit: Option<Duration>,
    ) -> Result<Held<'_, D>, Error> {
        simulation::note(Some(Location::caller()));
        let (submitter, deadline) = (&*self.submitter, limit.and_then(after));
        let (claim, joins) = submitter.claim(datum.key, mode, limit.is_some())?;
        let record = submitter.graph.borrow().data.record(claim.node);
        submitter
            .wait(Awaited::Joins(joins), limit)
            .and_then(|()| submitter.shared.link.as_deref().map_or(Ok(()), Link::check))
            .and_then(|()| submitter.shared.check_poison(&record))
            .and_then(|()| record.open_by(mode, deadline).map_err(|error| error.prefixed("the submitter")))
            .inspect_err(|_| submitter.end_claim(claim.token()))?;
        if let Graph { tasks: Slab { journal: Some(journal), .. }, data, .. } = &mut *submitter.graph.borrow_mut() {
            journal.introduce(data, &[(claim.node, mode)]);
            journal.waited(Some((claim.node, mode)));
        }
        // SAFETY: the key gives the type, the conflicting tasks are over, and the claim keeps out new ones and a release.
        Ok(unsafe { Held::new(record.view(), submitter, claim.token()) })
    }
}

impl Submitter {
    fn claim(&self, key: Key, mode: AccessMode, is_timed: bool) -> Result<(Claim, [Ticket; 2]), Error> {
        let graph = &mut *self.graph.borrow_mut();
        let node = graph.find(key)?;
        graph.check_claims(node, mode).map_err(|error| error.prefixed("the submitter"))?;
        graph.claims.push(Claim { node, mode });
        graph.acquire(node, Rights::to(mode));
        let join = graph.data[node].await_turn(Rights::to(mode), &mut graph.tasks);
        let maker = if is_timed { graph.maker(node) } else { Ticket::NONE };
        self.flush(graph);
        Ok((Claim { node, mode }, [join, maker]))
    }
}

impl Keeper for Submitter {
    fn end_claim(&self, token: u64) {
        let claims = &mut self.graph.borrow_mut().claims;
        if let Some(index) = claims.iter().rposition(|claim| claim.token() == token) {
            claims.swap_remove(index);
        }
    }
}

/// Runs a declared datum's initialiser, which a timed wait can't run itself. Its failure is for the wait to find.
struct Make(RecordRef);

impl Job for Make {
    unsafe fn run(&mut self, flow: &TaskGroup, _worker: WorkerId) -> Result<(), Error> {
        if !flow.is_cancelled() {
            _ = self.0.materialise();
        }
        Ok(())
    }

    fn touches(&self, _visit: &mut dyn FnMut(&Record, AccessMode)) {}
}

impl Graph {
    /// A join after which the datum exists.
    fn maker(&mut self, node: NodeId) -> Ticket {
        let (root, record) = (self.data.root(node), self.data.record(node));
        if record.is_made() {
            return Ticket::NONE;
        } else if self.tasks.is_finished(self.data.details(root).maker) {
            let label = Label { name: Some("initialiser".into()), location: Location::caller() };
            // SAFETY: it touches no elements, and as a reader of the root it comes before the datum's release.
            let task = unsafe { self.tasks.spawn(Plan::chore(label), Make(record), None) };
            self.data[root].add_bystander(task);
            self.tasks.follow(task);
            self.data.details(root).maker = self.tasks.join_awaited();
        }
        self.data.details(root).maker
    }

    /// Looks up a handle that was given to one of the flow's own methods.
    pub(crate) fn find(&self, key: Key) -> Result<NodeId, Error> {
        self.data.find(key).ok_or_else(|| self.data.stale(key).prefixed("the flow"))
    }

    #[inline(never)]
    pub(crate) fn check_claims(&self, id: NodeId, mode: AccessMode) -> Result<(), Error> {
        let record = self.data.record(id);
        let conflicts =
            |claim: &&Claim| claim.mode.conflicts_with(mode) && self.data.record(claim.node).overlaps(&record);
        let Some(claim) = self.claims.iter().find(conflicts) else { return Ok(()) };
        let (wanted, held) = (self.data.describe(id), self.data.describe(claim.node));
        let held = if claim.node == id { "it" } else { &held };
        let message = format!(
            "takes {wanted} with {mode}() while a guard from Flow::{} holds {held}; drop the guard first",
            claim.mode
        );
        Err(Error::new(ErrorKind::InUse, message))
    }

    pub(crate) fn is_claimed(&self, root: NodeId) -> bool {
        self.claims.iter().any(|claim| self.data.root(claim.node) == root)
    }

    /// Leaks the data whose guards were leaked, since other data's destructors may have references through them.
    pub(crate) fn leak_claimed(&mut self) {
        let mut roots: Vec<_> = mem::take(&mut self.claims).iter().map(|claim| self.data.root(claim.node)).collect();
        roots.sort_unstable();
        roots.dedup();
        for root in roots {
            mem::forget(self.data.uproot(&self.data.family(root)));
        }
    }
}
