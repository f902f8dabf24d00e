//! Stopping a replay before its small blocks use up the memory.
//!
//! A replay asks for its large tables in a way that can be refused. But it also makes millions of small blocks, such as
//! each step's list of edges, and the histories make lists of the accesses that they join. A refusal of one of those would
//! abort the process.

use super::steps::StepGraph;
use crate::base::allocation::{NoMemory, check_available};

/// How many items may be replayed between two checks.
const ITEMS_PER_CHECK: usize = 512;
/// What an item's small blocks take at most. An allocator that is nearly out of room may give each a page of its own.
const ITEM_BYTES: usize = 16 << 10;
/// So many edges count as one item.
pub(super) const EDGES_PER_ITEM: usize = ITEM_BYTES / 16;

/// What a join takes at most, for each access that it gathers.
const ACCESS_BYTES: usize = 48;

/// Counts the items that have been replayed since the last check of the free memory.
#[derive(Default)]
pub(super) struct Headroom {
    items: usize,
}

impl Headroom {
    /// Counts some items. Now and then it checks that there is memory for the next ones, which may join all the
    /// accesses in the `graph`.
    pub(super) fn count(&mut self, items: usize, graph: &StepGraph) -> Result<(), NoMemory> {
        self.items += items;
        if self.items < ITEMS_PER_CHECK {
            return Ok(());
        }
        self.items = 0;
        check_available(ITEMS_PER_CHECK * ITEM_BYTES + graph.access_count() * ACCESS_BYTES)
    }
}
