//! The transfers between this rank and one other: when a send may go, and which receive an entry is for.
//!
//! 1. Both ends number the transfers of a pair of ranks in the order of the program. They may happen in any order.
//! 2. A transfer is sent only once it has been *granted*: its receiver has submitted it, or is within [`CREDIT`] of
//!    doing so. Until then the send is an unfinished task. So a fast rank fills its own window, and a slow one buffers
//!    little.
//! 3. The earliest unfinished transfer has always been granted, so rule 2 can't deadlock.
//! 4. Fewer transfers are granted and incomplete than there are tags, so an offer always finds a free one.

use std::{borrow::Cow, panic::Location};

use rustc_hash::FxHashMap;
use tasklane_comm::{MAX_TAG, Rank};

use super::{
    CREDIT, Link, LinkGuard,
    entry::{Entry, TransferId, kind},
    release_hold,
};
use crate::{
    base::{Label, SourceLine},
    ranks::remote_error::diverged,
    schedule::{Hold, TaskGroup},
};

/// A receive that has been submitted, and whose entry has yet to come.
pub(crate) struct ExpectedReceive {
    pub(in crate::ranks) id: TransferId,
    pub(in crate::ranks) label: Label,
    /// Where the datum was registered. It is `None` if the receive only hears of a task's end.
    pub(in crate::ranks) origin: Option<&'static Location<'static>>,
    pub(in crate::ranks) hold: Hold,
}

impl ExpectedReceive {
    fn describe(&self) -> String {
        let Self { id, label, origin, .. } = self;
        match origin {
            Some(origin) => format!("datum {} (from {}) for {label}", id.datum, SourceLine(origin)),
            None => format!("the end of a task that {label} comes after"),
        }
    }
}

impl Link {
    /// Releases the hold on a send once that is granted. Returns the number below which all sends to that rank are
    /// granted.
    pub(in crate::ranks) fn release_when_granted(&self, to: Rank, number: u64, hold: Hold) -> u64 {
        let state = &mut *self.state.lock();
        let peer = &mut state.peers[to.0];
        if number < peer.allowed + CREDIT || state.abort.is_some() {
            release_hold(hold);
        } else {
            peer.ungranted.push_back((number, hold));
        }
        peer.allowed + CREDIT
    }

    /// Releases the hold on a receive once its entry has arrived.
    pub(in crate::ranks) fn release_on_arrival(&self, group: &TaskGroup, from: Rank, expected: ExpectedReceive) {
        let mut guard = self.lock(group);
        let is_aborted = guard.state.abort.is_some();
        let peer = &mut guard.state.peers[from.0];
        peer.submitted += 1;
        match peer.arrived.get(&expected.id.number) {
            _ if is_aborted => release_hold(expected.hold),
            Some(&(entry, _)) => guard.match_receive(from, entry.id, expected),
            None => drop(peer.expected.insert(expected.id.number, expected)),
        }
        guard.grant(from);
    }

    /// Returns the rank that each waiting receive expects its entry from, by the receive's sequence number.
    pub(super) fn sources(&self, group: &TaskGroup) -> FxHashMap<u64, Rank> {
        let guard = self.lock(group);
        let peers = guard.state.comm.ranks().zip(&guard.state.peers);
        peers
            .flat_map(|(from, peer)| peer.expected.values().map(move |expected| (expected.hold.sequence(), from)))
            .collect()
    }
}

impl LinkGuard<'_> {
    /// Acts on an entry that has just arrived.
    pub(super) fn handle(&mut self, from: Rank, entry: Entry, contents: Cow<'_, [u8]>) {
        let state = &mut *self.state;
        state.counts[1] += 1;
        let peer = &mut state.peers[from.0];
        match entry.kind {
            kind::CONTROL => self.receive_control(from, &contents),
            kind::GRANT => {
                peer.allowed = entry.id.number;
                while let Some((_, hold)) = peer.ungranted.pop_front_if(|(number, _)| *number < peer.allowed + CREDIT) {
                    release_hold(hold);
                }
            }
            kind::RECEIVED => {
                state.finishing_sends.extend(peer.offers.remove(&entry.tag));
                peer.free_tags.push(entry.tag);
            }
            kind::OFFER if state.abort.is_some() => self.discard(from, entry),
            _ if state.abort.is_some() => {}
            _ => {
                peer.arrived.insert(entry.id.number, (entry, contents.into_owned()));
                if let Some(expected) = peer.expected.remove(&entry.id.number) {
                    self.match_receive(from, entry.id, expected);
                }
            }
        }
    }

    /// Counts a receive as complete.
    pub(super) fn complete(&mut self, from: Rank) {
        self.state.peers[from.0].completed += 1;
        self.grant(from);
    }

    /// Grants a peer more transfers, if rules 2 and 4 allow half of [`CREDIT`] more.
    fn grant(&mut self, to: Rank) {
        let peer = &mut self.state.peers[to.0];
        let most = peer.submitted.min(peer.completed + u64::from(MAX_TAG) - CREDIT);
        if most >= peer.granted + CREDIT / 2 {
            peer.granted = most;
            self.append(
                to,
                Entry {
                    kind: kind::GRANT,
                    id: TransferId { number: most, ..TransferId::default() },
                    ..Entry::default()
                },
            );
        }
    }

    /// Releases a receive whose entry has arrived. It aborts the flow if the two ends identify the transfer
    /// differently.
    fn match_receive(&mut self, from: Rank, theirs: TransferId, expected: ExpectedReceive) {
        if theirs != expected.id {
            let (me, ours, TransferId { number, datum, line, .. }) =
                (self.state.comm.rank(), expected.describe(), theirs);
            let difference = match (datum, line) == (expected.id.datum, expected.id.line) {
                true => format!("is {ours} on both, but that task's data differ, or earlier tasks of the two ranks do"),
                false => format!("is datum {datum} for a task at line {line} on {from}, and {ours} on {me}"),
            };
            self.abort(diverged(format!("transfer {number} from {from} to {me} {difference}")));
        }
        release_hold(expected.hold);
    }

    /// Describes the earliest thing that this rank is waiting for from another, as the end of a sentence.
    pub(super) fn describe_awaited(&self) -> Option<String> {
        let peers = || self.state.comm.ranks().zip(&self.state.peers);
        let receives = peers().flat_map(|(from, peer)| peer.expected.values().map(move |expected| (from, expected)));
        let receive = receives.min_by_key(|(_, expected)| expected.hold.sequence());
        receive.map(|(from, expected)| format!("awaits from {from} {}", expected.describe())).or_else(|| {
            let (to, _) = peers().find(|(_, peer)| !peer.ungranted.is_empty() || !peer.offers.is_empty())?;
            Some(format!("has data for {to}, which hasn't asked for them"))
        })
    }
}
