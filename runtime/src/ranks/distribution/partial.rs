//! The partial results of reductions that have yet to be merged.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tasklane_comm::Rank;

use crate::{
    data::{EntryId, NodeId, Rectangle, RectangleIndex},
    graph::Reducer,
    ranks::codec::SharedReducer,
};

/// A partial result: what one rank's `reduce` tasks have added to a datum, and the owner has yet to merge.
pub(crate) struct Partial {
    pub(super) target: NodeId,
    pub(super) rank: Rank,
    pub(super) reducer: SharedReducer,
    /// The local datum that holds it, if this is that rank.
    pub(super) node: Option<NodeId>,
}

/// The partial results of one target, by rank, each with its place in the order of insertion. They are all of one
/// reduction, since an access with another has them merged first.
type ByRank = FxHashMap<Rank, (u64, Partial)>;

/// The partial results of one root and its parts.
///
/// They are taken out in the order of insertion. That is the program's order, so a rank that knows only its own sends
/// them in the order in which the owner expects them.
#[derive(Default)]
pub(crate) struct Partials {
    by_target: FxHashMap<NodeId, EntryId>,
    index: RectangleIndex<ByRank>,
    inserted: u64,
}

impl Partials {
    pub(super) fn is_empty(&self) -> bool {
        self.by_target.is_empty()
    }

    pub(super) fn get(&self, target: NodeId, rank: Rank) -> Option<&Partial> {
        self.index.get(*self.by_target.get(&target)?).get(&rank).map(|(_, partial)| partial)
    }

    /// Adds a partial result whose target lies at `rectangle`.
    pub(super) fn insert(&mut self, rectangle: &Rectangle, partial: Partial) {
        let Self { by_target, index, inserted } = self;
        let entry =
            by_target.entry(partial.target).or_insert_with(|| index.insert(rectangle.clone(), 0, ByRank::default()));
        *inserted += 1;
        index.get_mut(*entry).insert(partial.rank, (*inserted, partial));
    }

    /// Takes out those that an access to the node at `rectangle` must see. A `reduce` access passes its reducer, and
    /// leaves the node's own results of the same reduction.
    pub(super) fn take_before(
        &mut self,
        node: NodeId,
        rectangle: &Rectangle,
        reducer: Option<&dyn Reducer>,
    ) -> Vec<Partial> {
        let own = self.by_target.get(&node).copied();
        let is_alike = |&own: &EntryId| {
            let any = self.index.get(own).values().next();
            reducer.zip(any).is_some_and(|(reducer, (_, partial))| partial.reducer.is_same_as(reducer))
        };
        // The node's own entry is listed apart, since the index doesn't find an empty part.
        let others = self.index.overlapping(rectangle, 0).map(|(entry, _)| entry).filter(|&entry| Some(entry) != own);
        let due = others.chain(own.filter(|own| !is_alike(own))).collect();
        self.take(due)
    }

    pub(super) fn take_all(mut self) -> Vec<Partial> {
        self.take(self.by_target.values().copied().collect())
    }

    fn take(&mut self, entries: SmallVec<[EntryId; 8]>) -> Vec<Partial> {
        let mut taken = Vec::from_iter(entries.into_iter().flat_map(|entry| self.index.remove(entry).into_values()));
        taken.sort_unstable_by_key(|&(place, _)| place);
        for (_, partial) in &taken {
            self.by_target.remove(&partial.target);
        }
        taken.into_iter().map(|(_, partial)| partial).collect()
    }
}
