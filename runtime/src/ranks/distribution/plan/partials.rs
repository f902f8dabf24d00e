//! Reductions across ranks. Each rank adds to a partial result of its own, which the datum's owner merges when it is
//! needed.

use tasklane_comm::Rank;

use super::Planner;
use crate::{
    base::Error,
    data::NodeId,
    graph::{Graph, Reducer},
    ranks::{
        codec::AccessReducer,
        distribution::{DeferredStep, Partial},
    },
};

impl Planner<'_> {
    /// Returns the datum that a `reduce` task on `rank` should add to, if this is that rank.
    ///
    /// A rank keeps one partial result for a run of tasks of an unordered reduction. Each task of an ordered one has
    /// its own, even on the owner. So what is merged, and in what order, doesn't depend on where the tasks ran.
    pub(super) fn accumulator(&mut self, node: NodeId, rank: Rank, reducer: AccessReducer<'_>) -> Option<NodeId> {
        let (me, owner) = (self.distribution.me, self.distribution.place(node).owner);
        if let Some(peer) = self.other(rank, owner) {
            self.distribution.peers[peer.0].record_use(self.digest, self.label.location);
        }
        let is_ordered = reducer.get().is_ordered();
        if me != rank && me != owner {
            return None;
        } else if rank == owner && !is_ordered {
            return Some(node);
        }
        let partials = &self.distribution.root_info(node).partials;
        if let Some(partial) = partials.iter().find(|partial| (partial.target, partial.rank) == (node, rank)) {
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
            self.distribution.watch(self.graph.data(), node);
            let (root, root_info) = (self.distribution.place(node).root, self.distribution.root_info(node));
            root_info.partials.push(partial);
            let number = root_info.number;
            self.distribution.reducing.insert((number, root));
        }
        at
    }

    /// Merges the partial results that an access to the node must see. A `reduce` access passes its reducer.
    pub(super) fn merge_partials_before(&mut self, node: NodeId, reducer: Option<&dyn Reducer>) -> Result<(), Error> {
        if self.distribution.reducing.is_empty() {
            return Ok(());
        }
        let root = self.distribution.place(node).root;
        self.merge_partials(root, |graph, partial| {
            let is_alike = partial.target == node && reducer.is_some_and(|reducer| partial.reducer.is_same_as(reducer));
            !is_alike && graph.data().record(partial.target).overlaps(graph.data().record(node))
        })
    }

    /// Merges the partial results of every datum.
    pub(in crate::ranks) fn merge_all_partials(&mut self) -> Result<(), Error> {
        while let Some(&(_, root)) = self.distribution.reducing.first() {
            self.merge_partials(root, |_, _| true)?;
        }
        Ok(())
    }

    /// Merges those of a root's partial results that are due.
    pub(super) fn merge_partials(
        &mut self,
        root: NodeId,
        is_due: impl Fn(&Graph, &Partial) -> bool,
    ) -> Result<(), Error> {
        let root_info = self.distribution.root_info(root);
        let due: Vec<_> = root_info.partials.extract_if(.., |partial| is_due(self.graph, partial)).collect();
        if root_info.partials.is_empty() {
            let number = root_info.number;
            self.distribution.reducing.remove(&(number, root));
        }
        due.into_iter().try_for_each(|partial| self.merge_partial(partial))
    }

    /// Sends a partial result to its datum's owner, which merges it.
    pub(super) fn merge_partial(&mut self, Partial { target, rank, reducer, node }: Partial) -> Result<(), Error> {
        let owner = self.distribution.place(target).owner;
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
