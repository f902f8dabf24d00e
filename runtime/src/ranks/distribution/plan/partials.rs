//! Reductions across ranks. Each rank adds to a partial result of its own, which the datum's owner merges when it is
//! needed.

use tasklane_comm::Rank;

use super::Planner;
use crate::{
    base::Error,
    data::NodeId,
    graph::Reducer,
    ranks::{
        codec::AccessReducer,
        distribution::{DeferredStep, partial::Partial},
    },
};

impl Planner<'_> {
    /// Returns the datum that a `reduce` task on `rank` should add to, if this is that rank.
    ///
    /// A rank keeps one partial result for a run of tasks of an unordered reduction. Each task of an ordered one has
    /// its own, even on the owner. So what is merged, and in what order, doesn't depend on where the tasks ran.
    pub(super) fn accumulator(&mut self, node: NodeId, rank: Rank, reducer: AccessReducer<'_>) -> Option<NodeId> {
        let (me, owner) = (self.distribution.me, self.distribution.owner(node));
        if let Some(peer) = self.other(rank, owner) {
            self.distribution.peers[peer.0].record_use(self.digest, self.label.location);
        }
        let is_ordered = reducer.get().is_ordered();
        if me != rank && me != owner {
            return None;
        } else if rank == owner && !is_ordered {
            return Some(node);
        }
        let number = self.distribution.root_info(node).number;
        if let Some(partial) = self.distribution.reducing.get(&number).and_then(|partials| partials.get(node, rank)) {
            return partial.node;
        }
        let (reducer, location) = (reducer.share(), self.label.location);
        let at = (me == rank).then(|| self.distribution.codecs.add_identities(self.graph, node, &reducer, location));
        let partial = Partial { target: node, rank, node: at, reducer };
        if is_ordered {
            if let Some(at) = at {
                self.graph.data_mut().mark_single_result(at);
            }
            self.distribution.deferred.push(DeferredStep::Merge(partial));
        } else {
            self.distribution.whole_mut(node).is_watched = true;
            let rectangle = self.graph.data().record(node).rectangle();
            self.distribution.reducing.entry(number).or_default().insert(rectangle, partial);
        }
        at
    }

    /// Merges the partial results that an access to the node must see. A `reduce` access passes its reducer.
    pub(super) fn merge_partials_before(&mut self, node: NodeId, reducer: Option<&dyn Reducer>) -> Result<(), Error> {
        if self.distribution.reducing.is_empty() {
            return Ok(());
        }
        let number = self.distribution.root_info(node).number;
        let Some(partials) = self.distribution.reducing.get_mut(&number) else { return Ok(()) };
        let due = partials.take_before(node, self.graph.data().record(node).rectangle(), reducer);
        if partials.is_empty() {
            self.distribution.reducing.remove(&number);
        }
        self.merge_in_order(due)
    }

    /// Merges the partial results of every datum.
    pub(in crate::ranks) fn merge_all_partials(&mut self) -> Result<(), Error> {
        while let Some((_, partials)) = self.distribution.reducing.pop_first() {
            self.merge_in_order(partials.take_all())?;
        }
        Ok(())
    }

    /// Merges the partial results of a root and of its parts.
    pub(super) fn merge_partials_of(&mut self, root: NodeId) -> Result<(), Error> {
        let number = self.distribution.root_info(root).number;
        let Some(partials) = self.distribution.reducing.remove(&number) else { return Ok(()) };
        self.merge_in_order(partials.take_all())
    }

    fn merge_in_order(&mut self, partials: Vec<Partial>) -> Result<(), Error> {
        partials.into_iter().try_for_each(|partial| self.merge_partial(partial))
    }

    /// Sends a partial result to its datum's owner, which merges it.
    pub(super) fn merge_partial(&mut self, Partial { target, rank, reducer, node }: Partial) -> Result<(), Error> {
        let owner = self.distribution.owner(target);
        let part = node.unwrap_or_else(|| self.add_blank(target));
        self.transfer(target, (rank, owner), part)?;
        if owner == self.distribution.me {
            let chore = self.chore(false);
            self.distribution.codecs.launch_merge(self.graph, chore, target, part, reducer.clone())?;
        }
        self.graph.release_datum(part, self.label.location);
        Ok(())
    }
}
