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
//! a few times after their last use, and scattered ones that were used only once are soon [swept](Overlaps::sweep) out.
//!
//! # Regulars
//!
//! Halos take each other's rights at every time step, and have the same few rivals each time. So a node whose search
//! finds only a few becomes a *regular*, which remembers them and needn't search again.
//!
//! 4. A regular stays listed with its whole rectangle, and if it writes, as writable. So every search that conflicts with it
//!    finds it, and adds the searcher to its rivals. Of two regulars that conflict, the later has thus found the earlier.

#[cfg(all(test, not(loom)))]
mod tests;

use std::{collections::VecDeque, mem, ops::IndexMut};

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

/// How often searches may meet an unused node before it stops being a regular, and is unlisted or trimmed. A halo in two
/// dimensions meets nine writes between its uses.
const PATIENCE: u8 = 9;

/// The most rivals that a regular remembers. This fills a cache line, and is enough for those nine and the root.
const REMEMBERED: usize = 11;

/// So many of the latest newcomers are never swept. An index of this size stays in a core's cache. It is tiny in
/// the unit tests, so that they sweep.
const UNSWEPT: usize = if cfg!(test) { 4 } else { 2048 };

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
    data: FxHashMap<NodeId, ListedParts>,
    /// By node. It ends with the last that has needed one.
    listings: Vec<Listing>,
    clock: u64,
    /// The nodes that have acquired rights for the first time, and lay apart from the one before. The oldest is first.
    newcomers: VecDeque<NodeId>,
    /// How many of those the next sweep may look at.
    sweep_credit: usize,
    /// The list of rivals, kept for its capacity.
    spare: Vec<NodeId>,
}

#[derive(Default)]
struct ListedParts {
    index: RectangleIndex<NodeId>,
    /// Where the last node lies that has acquired rights for the first time.
    last_newcomer: Option<Rectangle>,
}

#[derive(Clone, Default)]
struct Listing {
    entry: Option<EntryId>,
    /// When it last acquired rights, or else zero. It has inherited every write from before.
    acquired: u64,
    /// Whether it has acquired rights more than once.
    has_returned: bool,
    /// How many searches have met it since it last did.
    meetings: u8,
    /// If it is a regular: the rights for which it knows all its rivals.
    regular_for: Option<Rights>,
    rival_count: u8,
    rivals: [NodeId; REMEMBERED],
}

impl Listing {
    fn is_regular_for(&self, intent: Intent) -> bool {
        self.regular_for >= Some(intent.rights())
    }

    fn rivals(&self) -> &[NodeId] {
        &self.rivals[..self.rival_count.into()]
    }

    /// Notes that another node's search has found it.
    fn meet(&mut self, searcher: NodeId) {
        self.meetings = self.meetings.saturating_add(1);
        if self.meetings > PATIENCE {
            self.regular_for = None;
        } else if self.regular_for.is_some() && !self.rivals().contains(&searcher) {
            self.remember(searcher);
        }
    }

    fn remember(&mut self, rival: NodeId) {
        match self.rivals.get_mut(usize::from(self.rival_count)) {
            Some(place) => (*place, self.rival_count) = (rival, self.rival_count + 1),
            None => self.regular_for = None,
        }
    }
}

impl Overlaps {
    /// Makes room for a root to have `parts` parts in all, with numbers below `nodes`.
    pub(crate) fn reserve(&mut self, root: NodeId, parts: usize, nodes: usize) -> Result<(), NoMemory> {
        let Self { data, listings, .. } = self;
        allocation::reserve(listings, nodes.saturating_sub(listings.len()))?;
        data.try_reserve(1).map_err(|_| NoMemory::of::<(NodeId, ListedParts)>(2 * data.len()))?;
        data.entry(root).or_default().index.reserve_total(1 + parts)
    }

    /// Gives back the memory for the nodes from this number on, which no longer exist.
    pub(super) fn truncate(&mut self, nodes: usize) {
        self.listings.truncate(nodes);
        self.listings.shrink_to(nodes);
        self.data.shrink_to_fit();
        self.newcomers.retain(|id| (id.number() as usize) < nodes);
        self.newcomers.shrink_to_fit();
    }

    /// Gives back what [`reserve`](Self::reserve) has taken for a split that then failed.
    pub(crate) fn shrink(&mut self, root: NodeId) {
        self.listings.shrink_to_fit();
        if let Some(parts) = self.data.get_mut(&root) {
            parts.index.shrink_to_fit();
        }
    }

    /// Forgets a root and its parts, whose numbers other nodes may then have.
    pub(super) fn forget(&mut self, family: &[NodeId]) {
        if self.data.remove(&family[0]).is_some() {
            for member in family {
                if let Some(listing) = self.listings.get_mut(member.number() as usize) {
                    *listing = Listing::default();
                }
            }
        }
    }

    /// The first half of an acquisition. The caller closes the rivals' groups, and passes them to [`acquire`](Self::acquire).
    pub(crate) fn rivals<E: Edges>(&mut self, nodes: &impl Nodes<E>, id: NodeId, intent: Intent) -> Vec<NodeId> {
        let mut rivals = mem::take(&mut self.spare);
        match self.listings.get(id.number() as usize).filter(|listing| listing.is_regular_for(intent)) {
            Some(regular) => rivals.extend_from_slice(regular.rivals()),
            None => self.search(nodes, id, intent, &mut rivals),
        }
        rivals
    }

    #[inline(never)]
    fn search<E: Edges>(&mut self, nodes: &impl Nodes<E>, id: NodeId, intent: Intent, rivals: &mut Vec<NodeId>) {
        let root = nodes.root(id);
        let listed = self.listings.len().max(root.max(id).number() as usize + 1);
        self.listings.resize(listed, Listing::default());

        let index = &mut self.data.entry(root).or_default().index;
        let root_listing = &mut self.listings[root.number() as usize];
        if root_listing.acquired == 0 {
            // This is the datum's first acquisition, so the root has had the rights until now.
            self.clock += 1;
            index.set_extent(nodes.rectangle(root));
            root_listing.entry = Some(index.insert(nodes.rectangle(root).clone(), WRITABLE, root));
            root_listing.acquired = self.clock;
        }
        let least_weight = match intent {
            Intent::Read => self.listings[id.number() as usize].acquired + 1,
            Intent::Write | Intent::Claim => UNWRITTEN,
        };
        let found = index.overlapping(nodes.rectangle(id), least_weight).map(|(_, &other)| other);
        rivals.extend(found.filter(|&other| other != id));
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
        if !self.listings[id.number() as usize].is_regular_for(intent) {
            self.list(nodes, id, intent, &rivals);
            self.tidy(nodes, id, intent, &rivals, edges);
        }
        let listing = &mut self.listings[id.number() as usize];
        (listing.has_returned, listing.meetings, listing.acquired) = (listing.acquired > 0, 0, self.clock);
        rivals.clear();
        self.spare = rivals;
    }

    /// Lists a node that has searched, and makes it a regular if it has few rivals.
    #[inline(never)]
    fn list<E: Edges>(&mut self, nodes: &impl Nodes<E>, id: NodeId, intent: Intent, rivals: &[NodeId]) {
        let (ListedParts { index, last_newcomer }, rectangle) =
            (self.data.entry(nodes.root(id)).or_default(), nodes.rectangle(id));
        let listing = &mut self.listings[id.number() as usize];
        let weight = if intent == Intent::Read { UNWRITTEN } else { WRITABLE };
        let entry = *listing.entry.get_or_insert_with(|| index.insert(rectangle.clone(), weight, id));
        index.set_rectangle(entry, rectangle);
        index.set_weight(entry, index.weight(entry).max(weight));

        (listing.regular_for, listing.rival_count) = (Some(intent.rights()), 0);
        rivals.iter().take(REMEMBERED + 1).for_each(|&rival| listing.remember(rival));

        // A search next to the last one takes the same path, which is in the cache however large the index is.
        if listing.acquired == 0
            && !last_newcomer.replace(rectangle.clone()).is_some_and(|last| last.touches(rectangle))
        {
            self.newcomers.push_back(id);
            self.sweep_credit += 2;
        }
    }

    /// Brings the entries that a node's search has found up to date, so that later searches find fewer.
    #[inline(never)]
    fn tidy<E: Edges>(&mut self, nodes: &impl Nodes<E>, id: NodeId, intent: Intent, rivals: &[NodeId], edges: &E) {
        let index = &mut self.data.entry(nodes.root(id)).or_default().index;
        for &rival in rivals {
            let (history, listing) = (&nodes[rival], &mut self.listings[rival.number() as usize]);
            listing.meet(id);
            if listing.regular_for.is_some() {
                continue;
            }
            let (entry, has_writer) = (listing.entry.expect("the search has found it"), history.has_own_writer(edges));
            if intent != Intent::Read && listing.meetings > PATIENCE {
                let listed = index.rectangle(entry);
                let rest = if intent == Intent::Write { listed.without(nodes.rectangle(id)) } else { listed.clone() };
                if rest.is_empty() || !has_writer && !history.has_readers(edges) {
                    index.remove(entry);
                    listing.entry = None;
                    continue;
                }
                index.set_rectangle(entry, &rest);
            }
            index.set_weight(entry, if has_writer { index.weight(entry).min(self.clock) } else { UNWRITTEN });
        }
    }

    /// Unlists old newcomers whose accesses have finished, so that a million scattered ranges that are each used once
    /// make no large index. That takes away their rights, so no task may be half submitted.
    #[inline]
    pub(super) fn sweep<E: Edges>(&mut self, nodes: &mut impl Nodes<E>, edges: &E) {
        for _ in 0..mem::take(&mut self.sweep_credit).min(self.newcomers.len().saturating_sub(UNSWEPT)) {
            let id = self.newcomers.pop_front().expect("there are that many");
            // Its datum may have been released since, and another node may have its number.
            let listing = self.listings.get_mut(id.number() as usize).filter(|listing| !listing.has_returned);
            let Some((entry, listing)) = listing.and_then(|listing| Some((listing.entry?, listing))) else { continue };
            let history = &mut nodes[id];
            if history.rights() == Rights::Group || history.has_own_writer(edges) || history.has_readers(edges) {
                self.newcomers.push_back(id);
            } else {
                history.revoke_rights();
                (listing.entry, listing.regular_for) = (None, None);
                self.data.entry(nodes.root(id)).or_default().index.remove(entry);
            }
        }
    }
}
