//! Finding the *rivals* of an access: the other nodes that overlap its own, and whose accesses may conflict with it.
//!
//! Each datum that is used in parts has an index, in which a node is *listed* when it acquires rights.
//!
//! 1. A node that has rights is listed with its whole rectangle, so whoever must take them away finds it.
//! 2. A node without rights may be unlisted once its own accesses have finished. Its rectangle may also be trimmed by that of
//!    a later write, since whoever comes for those elements then follows the write, which follows the node's accesses.
//! 3. An entry's weight is the time at which the node last could be written, by a clock that counts acquisitions. So a read
//!    leaves out the nodes that have only been read, and those whose writes its own node has inherited before.
//!
//! An access thus costs a logarithm, and a step for each node with an unfinished conflicting task. Other nodes are met only
//! a few times after their last use.

use std::{mem, ops::IndexMut};

use rustc_hash::FxHashMap;
use tasklane_core::AccessMode;

use super::history::{Edges, History, Rights, inherit};
use crate::{
    base::allocation::{self, NoMemory},
    data::{EntryId, NodeId, Rectangle, RectangleIndex},
};

/// The weights of a node that may be written at any time, and of one that has no unfinished write.
const WRITABLE: u64 = u64::MAX;
const UNWRITTEN: u64 = 0;

/// How often writes may meet an unused node before it is unlisted or trimmed. Listing it again costs as much as several
/// meetings, and a halo in two dimensions meets nine writes between its uses.
const PATIENCE: u8 = 9;

/// The nodes of a graph, each with its history and its place.
pub(crate) trait Nodes<E: Edges>: IndexMut<NodeId, Output = History<E>> {
    fn root(&self, id: NodeId) -> NodeId;

    fn rectangle(&self, id: NodeId) -> &Rectangle;
}

/// Why a node needs rights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    Read,
    /// A write is entered in its history next.
    Write,
    /// The submitter wants to change it. That may time out, and must then have ordered no tasks, so it trims nothing.
    Claim,
}

impl Intent {
    /// That of a task which is about to be launched with this access.
    pub(crate) fn of(mode: AccessMode) -> Self {
        if mode.writes() { Self::Write } else { Self::Read }
    }

    pub(crate) fn rights(self) -> Rights {
        if self == Self::Read { Rights::Read } else { Rights::Write }
    }
}

#[derive(Default)]
pub(crate) struct Overlaps {
    /// By root.
    indexes: FxHashMap<NodeId, RectangleIndex<NodeId>>,
    /// By node. It ends with the last that has needed one.
    listings: Vec<Listing>,
    clock: u64,
    /// The list of rivals, kept for its capacity.
    spare: Vec<NodeId>,
}

#[derive(Clone, Copy, Default)]
struct Listing {
    entry: Option<EntryId>,
    /// How many writes have met it since it last acquired rights.
    meetings: u8,
    /// When it last acquired rights. It has inherited every write from before.
    acquired: u64,
}

impl Overlaps {
    /// Makes room for a root to have `parts` parts in all, with numbers below `nodes`.
    pub(crate) fn reserve(&mut self, root: NodeId, parts: usize, nodes: usize) -> Result<(), NoMemory> {
        let Self { indexes, listings, .. } = self;
        allocation::reserve(listings, nodes.saturating_sub(listings.len()))?;
        indexes.try_reserve(1).map_err(|_| NoMemory::of::<(NodeId, RectangleIndex<NodeId>)>(2 * indexes.len()))?;
        indexes.entry(root).or_default().reserve_total(1 + parts)
    }

    /// Gives back the memory for the nodes from this number on, which no longer exist.
    pub(super) fn truncate(&mut self, nodes: usize) {
        self.listings.truncate(nodes);
        self.listings.shrink_to(nodes);
        self.indexes.shrink_to_fit();
    }

    /// Gives back what [`reserve`](Self::reserve) has taken for a split that then failed.
    pub(crate) fn shrink(&mut self, root: NodeId) {
        self.listings.shrink_to_fit();
        if let Some(index) = self.indexes.get_mut(&root) {
            index.shrink_to_fit();
        }
    }

    /// Forgets a root and its parts, whose numbers other nodes may then have.
    pub(super) fn forget(&mut self, family: &[NodeId]) {
        if self.indexes.remove(&family[0]).is_some() {
            for member in family {
                if let Some(listing) = self.listings.get_mut(member.number() as usize) {
                    *listing = Listing::default();
                }
            }
        }
    }

    /// The first half of an acquisition. The caller closes the rivals' groups, and passes them to [`acquire`](Self::acquire).
    pub(crate) fn rivals<E: Edges>(&mut self, nodes: &impl Nodes<E>, id: NodeId, intent: Intent) -> Vec<NodeId> {
        let (root, mut rivals) = (nodes.root(id), mem::take(&mut self.spare));
        let listed = self.listings.len().max(root.max(id).number() as usize + 1);
        self.listings.resize(listed, Listing::default());

        let index = self.indexes.entry(root).or_default();
        if index.is_empty() {
            // This is the datum's first acquisition, so the root has had the rights until now.
            let entry = index.insert(nodes.rectangle(root).clone(), WRITABLE, root);
            self.listings[root.number() as usize].entry = Some(entry);
        }
        let least_weight = match intent {
            Intent::Read => self.listings[id.number() as usize].acquired + 1,
            Intent::Write | Intent::Claim => UNWRITTEN,
        };
        let found = index.overlapping(nodes.rectangle(id), least_weight).map(|(_, &other)| other);
        rivals.extend(found.filter(|&other| other != id));
        rivals
    }

    /// Gets a node the right to be read or written. Its own group is closed, and so are those of its rivals.
    pub(crate) fn acquire<E: Edges>(
        &mut self,
        nodes: &mut impl Nodes<E>,
        id: NodeId,
        intent: Intent,
        mut rivals: Vec<NodeId>,
        edges: &mut E,
    ) {
        inherit(nodes, id, &rivals, intent.rights(), edges);
        if intent == Intent::Write {
            // Rule 2 then holds from now on, and doesn't depend on the caller's getting as far as the write.
            nodes[id].pass_on_inheritance();
        }
        self.clock += 1;
        let (index, rectangle) = (self.indexes.get_mut(&nodes.root(id)).expect("it has rivals"), nodes.rectangle(id));

        let listing = &mut self.listings[id.number() as usize];
        let weight = if intent == Intent::Read { UNWRITTEN } else { WRITABLE };
        let entry = *listing.entry.get_or_insert_with(|| index.insert(rectangle.clone(), weight, id));
        index.set_rectangle(entry, rectangle);
        index.set_weight(entry, index.weight(entry).max(weight));
        (listing.meetings, listing.acquired) = (0, self.clock);

        for rival in rivals.drain(..) {
            let (history, listing) = (&nodes[rival], &mut self.listings[rival.number() as usize]);
            let (entry, has_writer) =
                (listing.entry.expect("it was found in the index"), history.has_own_writer(edges));
            listing.meetings = listing.meetings.saturating_add(u8::from(intent != Intent::Read));
            if intent != Intent::Read && listing.meetings > PATIENCE {
                let rest = match intent {
                    Intent::Write => index.rectangle(entry).without(rectangle),
                    Intent::Read | Intent::Claim => index.rectangle(entry).clone(),
                };
                if rest.is_empty() || !has_writer && !history.has_readers(edges) {
                    index.remove(entry);
                    listing.entry = None;
                    continue;
                }
                index.set_rectangle(entry, &rest);
            }
            index.set_weight(entry, if has_writer { index.weight(entry).min(self.clock) } else { UNWRITTEN });
        }
        self.spare = rivals;
    }
}
