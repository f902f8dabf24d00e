//! Which of the nodes that a journal has described overlap.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;

use crate::{
    base::allocation::{self, NoMemory},
    data::{NodeId, Rectangle},
    graph::NodePlace,
};

/// The nodes of one flow.
///
/// A flow reuses a node's number after a release. Here each description gets a [`NodeId`] of its own, counting from 0.
#[derive(Default)]
pub(crate) struct Geometry {
    /// The node that each of the flow's numbers means at present.
    current: FxHashMap<u32, NodeId>,
    places: Vec<NodePlace>,
    /// By root, and then by the number of the split.
    splits: FxHashMap<u64, FxHashMap<u32, SplitParts>>,
}

/// The parts of one split, which form a grid, by first column and then by first row. Empty parts are left out.
type SplitParts = BTreeMap<usize, BTreeMap<usize, NodeId>>;

impl Geometry {
    /// Makes room to [`describe`](Self::describe) one more node.
    pub(super) fn reserve_one(&mut self) -> Result<(), NoMemory> {
        let Self { current, places, splits } = self;
        allocation::reserve(places, 1)?;
        current.try_reserve(1).map_err(|_| NoMemory::of::<(u32, NodeId)>(2 * current.len()))?;
        splits.try_reserve(1).map_err(|_| NoMemory::of::<(u64, FxHashMap<u32, SplitParts>)>(2 * splits.len()))
    }

    /// Adds a node, which the flow's `number` means from now on.
    pub(super) fn describe(&mut self, number: u32, place: NodePlace) {
        let (id, Rectangle { rows, columns }) = (NodeId::numbered(self.places.len() as u32), &place.rectangle);
        let parts = self.splits.entry(place.root).or_default().entry(place.split).or_default();
        if !rows.is_empty() && !columns.is_empty() {
            parts.entry(columns.start).or_default().insert(rows.start, id);
        }
        self.places.push(place);
        self.current.insert(number, id);
    }

    pub(super) fn find(&self, number: u32) -> Option<NodeId> {
        self.current.get(&number).copied()
    }

    /// The other nodes that share an element with this one.
    pub(super) fn overlapping(&self, id: NodeId) -> Vec<NodeId> {
        let NodePlace { root, split, rectangle } = &self.places[id.number() as usize];
        self.splits[root]
            .iter()
            .filter(|&(other, _)| other != split)
            .flat_map(|(_, parts)| near(parts, &rectangle.columns))
            .flat_map(|column| near(column, &rectangle.rows))
            .copied()
            .filter(|other| self.places[other.number() as usize].rectangle.overlaps(rectangle))
            .collect()
    }
}

/// Given disjoint parts by their starts, returns those that may reach into a range.
fn near<'a, T>(parts: &'a BTreeMap<usize, T>, range: &Range<usize>) -> impl Iterator<Item = &'a T> {
    let first = parts.range(..=range.start).next_back().map_or(range.start, |(&start, _)| start);
    parts.range(first..range.end).map(|(_, part)| part)
}
