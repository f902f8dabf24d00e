//! The steps of a program that concern one datum.

use std::panic::Location;

use tasklane_comm::Rank;

use super::RankSubmitter;
use crate::{
    base::{Error, Label},
    data::{Datum, Handle, Key, NodeId},
    ranks::{codec::Codec, distribution::plan::Planner},
};

impl RankSubmitter<'_> {
    pub(in crate::ranks) fn register<D: Datum + ?Sized>(
        &self,
        datum: Handle<'_, D>,
        codec: Codec<D::Element>,
        owner: Rank,
        is_lent: bool,
        location: &'static Location<'static>,
    ) {
        let graph = self.submitter.graph().borrow();
        self.router.distribution.borrow_mut().register(graph.data(), datum, codec, owner, is_lent, location);
    }

    /// Returns `None` for a datum that each rank has for itself.
    pub(in crate::ranks) fn owner(&self, key: Key) -> Option<Rank> {
        self.router.distribution.borrow().locate(key).map(|(_, owner)| owner)
    }

    pub(in crate::ranks) fn set_owner(
        &self,
        key: Key,
        owner: Rank,
        location: &'static Location<'static>,
    ) -> Result<(), Error> {
        self.plan_for_datum(key, "set_owner", location, |planner, root| planner.change_owner(root, owner)).map(drop)
    }

    /// Brings a datum to one rank or to all, for their submitters. Returns the key that this rank should use, if it is
    /// among them. It may wait for room in the window, unless the caller has a time limit.
    pub(in crate::ranks) fn fetch(
        &self,
        key: Key,
        to: Option<Rank>,
        is_timed: bool,
        location: &'static Location<'static>,
    ) -> Result<Key, Error> {
        self.submitter.graph().borrow().find(key)?;
        let here = self.plan_for_datum(key, "fetch", location, |planner, node| planner.fetch_for_submitters(node, to));
        if !is_timed {
            self.submitter.dispatch(self.submitter.graph().borrow_mut());
        }
        Ok(here?.flatten().unwrap_or(key))
    }

    /// Records that the submitters are changing a datum.
    pub(super) fn outdate(&self, key: Key) {
        _ = self.plan_for_datum(key, "update", Location::caller(), |planner, node| {
            planner.outdate(node);
            Ok(())
        });
    }

    /// Prepares for a root's release, or refuses it if a guard holds a copy.
    pub(super) fn release(&self, key: Key, location: &'static Location<'static>) -> Result<(), Error> {
        let (graph, root) = (self.submitter.graph().borrow(), NodeId::of(key));
        if self.router.distribution.borrow_mut().holds_copy(&graph, root) {
            return Err(graph.refuse_to_release_held(root));
        }
        drop(graph);
        self.forget(key, location)
    }

    /// Takes a root out of the distribution. A copy that a guard holds is released later.
    pub(super) fn forget(&self, key: Key, location: &'static Location<'static>) -> Result<(), Error> {
        self.plan_for_datum(key, "release", location, |planner, root| planner.forget(root)).map(drop)
    }

    /// Refuses a root that any rank has lent, so that all the ranks refuse it.
    pub(super) fn check_take(&self, key: Key) -> Result<(), Error> {
        match self.router.distribution.borrow_mut().is_lent(key) {
            true => Err(self.submitter.graph().borrow().refuse_to_take_borrowed(NodeId::of(key))),
            false => Ok(()),
        }
    }

    /// Plans a step for a datum. Returns `None` if the datum isn't distributed.
    fn plan_for_datum<T>(
        &self,
        key: Key,
        name: &'static str,
        location: &'static Location<'static>,
        step: impl FnOnce(&mut Planner<'_>, NodeId) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Some((node, _)) = self.router.distribution.borrow().locate(key) else { return Ok(None) };
        self.plan_and_flush(&Label::named(name, location), 0, |planner| step(planner, node)).map(Some)
    }
}
