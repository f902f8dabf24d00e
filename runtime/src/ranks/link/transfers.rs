//! What the tasks of transfers call while they run. They only leave work in the link, for the next pump to do.

use std::sync::atomic::Ordering::Relaxed;

use tasklane_comm::Rank;

use super::{
    BATCH_BYTES, Link, LinkGuard, PendingStart,
    entry::{Entry, TransferId, kind},
};
use crate::{ranks::buffer::TransferBuffer, schedule::TaskGroup};

impl Link {
    /// Sends an entry, and the `len` bytes that `write` appends. The link is locked meanwhile, so `write` must run none
    /// of the user's code.
    pub(in crate::ranks) fn send(
        &self,
        group: &TaskGroup,
        to: Rank,
        id: TransferId,
        kind: u32,
        len: usize,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let mut guard = self.lock(group);
        if kind == kind::INLINE {
            guard.state.traffic.transfers += 1;
            guard.state.traffic.bytes += len as u64;
        }
        write(guard.append(to, Entry { kind, tag: 0, len: len as u64, id }));
    }

    /// Sends a large datum as a message of its own.
    pub(in crate::ranks) fn offer(&self, group: &TaskGroup, to: Rank, id: TransferId, buffer: TransferBuffer) {
        self.lock(group).start(PendingStart::Offer(to, id, buffer));
    }

    /// Takes the entry of a receive that has been released, with its bytes. There is none after an abort.
    pub(in crate::ranks) fn take_arrived(
        &self,
        group: &TaskGroup,
        from: Rank,
        number: u64,
    ) -> Option<(Entry, Vec<u8>)> {
        let mut guard = self.lock(group);
        let (entry, bytes) = guard.state.peers[from.0].arrived.remove(&number)?;
        if entry.kind != kind::OFFER {
            guard.complete(from);
        }
        Some((entry, bytes))
    }

    /// Receives a large datum that has been offered.
    pub(in crate::ranks) fn accept(&self, group: &TaskGroup, from: Rank, tag: u32, buffer: TransferBuffer) {
        self.lock(group).start(PendingStart::Accept(from, tag, buffer));
    }

    /// Receives a large datum that has been offered, and throws it away.
    pub(in crate::ranks) fn discard(&self, group: &TaskGroup, from: Rank, offer: Entry) {
        self.lock(group).discard(from, offer);
    }
}

impl LinkGuard<'_> {
    /// Writes an entry to a peer's outbox. Returns the outbox, so that the caller can append the bytes that follow.
    pub(super) fn append(&mut self, to: Rank, entry: Entry) -> &mut Vec<u8> {
        self.link.is_dirty.store(true, Relaxed);
        let state = &mut *self.state;
        state.counts[0] += 1;
        let outbox = &mut state.peers[to.0].outbox;
        if outbox.is_empty() {
            outbox.reserve(512);
            state.dirty.push(to);
        } else if outbox.len() >= BATCH_BYTES {
            self.link.due.store(0, Relaxed);
        }
        entry.write(outbox);
        outbox
    }

    fn start(&mut self, start: PendingStart) {
        if !self.state.is_closed {
            self.link.is_dirty.store(true, Relaxed);
            self.state.starts.push(start);
        }
    }

    pub(super) fn discard(&mut self, from: Rank, offer: Entry) {
        let len = if self.group.is_dry() { 0 } else { offer.len as usize };
        self.start(PendingStart::Accept(from, offer.tag, TransferBuffer::for_discarding(len)));
    }
}
