//! What is known of one node: where it is listed, and if it is a regular, its rivals.

use std::mem;

use super::Intent;
use crate::{
    data::{EntryId, NodeId, Rectangle, RectangleIndex},
    graph::history::Rights,
};

/// How often searches may meet an unused node before it stops being a regular, and is unlisted or trimmed. A halo in two
/// dimensions meets nine writes between its uses.
const PATIENCE: u8 = 9;

/// The most rivals that a regular remembers. This is enough for those nine, the root and one more.
const REMEMBERED: usize = 11;

#[derive(Clone, Default)]
pub(super) struct Listing {
    /// The second is for what lies beyond a write that has cut it in two.
    pub(super) entries: [Option<EntryId>; 2],
    /// When it last acquired rights, or else zero. It has inherited every write from before.
    pub(super) acquired: u64,
    /// Whether it has acquired rights more than once.
    pub(super) has_returned: bool,
    /// How many searches have met it since it last did.
    meetings: u8,
    /// If it is a regular: the rights for which it knows all its rivals.
    regular_for: Option<Rights>,
    rival_count: u8,
    rivals: [NodeId; REMEMBERED],
}

impl Listing {
    #[inline]
    pub(super) fn is_regular_for(&self, intent: Intent) -> bool {
        self.regular_for >= Some(intent.rights())
    }

    #[inline]
    pub(super) fn rivals(&self) -> &[NodeId] {
        &self.rivals[..self.rival_count.into()]
    }

    #[inline]
    pub(super) fn note_acquisition(&mut self, time: u64) {
        (self.has_returned, self.meetings, self.acquired) = (self.acquired > 0, 0, time);
    }

    /// Remembers what its own search has found, unless that is too many.
    pub(super) fn become_regular(&mut self, intent: Intent, rivals: &[NodeId]) {
        (self.regular_for, self.rival_count) = (Some(intent.rights()), 0);
        rivals.iter().take(REMEMBERED + 1).for_each(|&rival| self.remember(rival));
    }

    /// Whether so many searches have met it since its last use that it should get out of their way.
    pub(super) fn is_stale(&self) -> bool {
        self.meetings > PATIENCE
    }

    /// Notes that another node's search has found it.
    pub(super) fn meet(&mut self, searcher: NodeId) {
        self.meetings = self.meetings.saturating_add(1);
        if self.is_stale() {
            self.regular_for = None;
        } else if self.regular_for.is_some() && !self.rivals().contains(&searcher) {
            self.remember(searcher);
        }
    }

    pub(super) fn unlist(&mut self, index: &mut RectangleIndex<NodeId>) {
        self.regular_for = None;
        mem::take(&mut self.entries).into_iter().flatten().for_each(|entry| _ = index.remove(entry));
    }

    /// Takes a write's rectangle out of its own, as far as what is left fits into two entries.
    pub(super) fn trim(&mut self, index: &mut RectangleIndex<NodeId>, write: &Rectangle) {
        if let [Some(entry), second @ None] = &mut self.entries
            && let Some([before, after]) = index.rectangle(*entry).cut_in_two(write)
        {
            index.set_rectangle(*entry, &before);
            *second = Some(index.insert(after, index.weight(*entry), *index.get(*entry)));
            return;
        }
        for place in &mut self.entries {
            let Some(entry) = *place else { continue };
            let rest = index.rectangle(entry).without(write);
            if rest.is_empty() {
                index.remove(entry);
                *place = None;
            } else {
                index.set_rectangle(entry, &rest);
            }
        }
        self.entries.sort_unstable_by_key(Option::is_none);
    }

    fn remember(&mut self, rival: NodeId) {
        match self.rivals.get_mut(usize::from(self.rival_count)) {
            Some(place) => (*place, self.rival_count) = (rival, self.rival_count + 1),
            None => self.regular_for = None,
        }
    }
}
