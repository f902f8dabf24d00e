//! What the tasks of transfers call while they run. They only leave work in the link, for the next pump to do.

use std::sync::atomic::Ordering::Relaxed;

use tasklane_comm::Rank;

use super::{
    BATCH_BYTES, Link, LinkGuard, PendingStart,
    entry::{ENTRY_BYTES, Entry, TransferId, is_long, kind},
    outbox::Outbox,
};
use crate::{
    base::{Error, allocation::NoMemory},
    ranks::buffer::TransferBuffer,
    schedule::TaskGroup,
};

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
            guard.count_transfer(len);
        }
        write(guard.append(to, Entry { kind, tag: 0, len: len as u64, id }));
    }

    /// Sends a packed value. A long one isn't copied, but becomes a batch of its own.
    pub(in crate::ranks) fn send_packed(
        &self,
        group: &TaskGroup,
        to: Rank,
        id: TransferId,
        mut packed: Vec<u8>,
    ) -> Result<(), Error> {
        let len = packed.len();
        if !is_long(len) {
            self.send(group, to, id, kind::INLINE, len, |stream| stream.extend(packed));
            return Ok(());
        }
        packed.try_reserve_exact(ENTRY_BYTES).map_err(|_| {
            NoMemory::of::<u8>(ENTRY_BYTES + len).needed_to(format_args!("send a packed value to {to}"))
        })?;
        packed.splice(..0, Entry { kind: kind::INLINE, tag: 0, len: len as u64, id }.to_bytes());
        let mut guard = self.lock(group);
        guard.count_transfer(len);
        guard.outbox_for_entry(to).append_batch(packed);
        Ok(())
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
    /// Writes an entry to a peer's outbox. Returns its batch, so that the caller can append the bytes that follow.
    pub(super) fn append(&mut self, to: Rank, entry: Entry) -> &mut Vec<u8> {
        self.outbox_for_entry(to).append(entry)
    }

    /// Counts an entry that the caller is about to add to a peer's outbox, and sees that a pump will send it.
    fn outbox_for_entry(&mut self, to: Rank) -> &mut Outbox {
        self.link.is_dirty.store(true, Relaxed);
        let state = &mut *self.state;
        state.counts[0] += 1;
        let outbox = &mut state.peers[to.0].outbox;
        if outbox.is_empty() {
            state.dirty.push(to);
        } else if outbox.has_batch_of(BATCH_BYTES) {
            self.link.due.store(0, Relaxed);
        }
        outbox
    }

    fn count_transfer(&mut self, bytes: usize) {
        self.state.traffic.transfers += 1;
        self.state.traffic.bytes += bytes as u64;
    }

    fn start(&mut self, start: PendingStart) {
        if !self.state.is_closed {
            self.link.is_dirty.store(true, Relaxed);
            self.state.starts.push(start);
        }
    }

    pub(super) fn discard(&mut self, from: Rank, offer: Entry) {
        self.start(PendingStart::Accept(from, offer.tag, TransferBuffer::for_discarding()));
    }
}
