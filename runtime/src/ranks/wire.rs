//! What ranks write to each other.
//!
//! Everything for one rank goes into one stream of entries, which is sent in batches under tag 0. Only the bytes of a large
//! datum go apart, straight from its memory and straight into it, under a tag that an entry announces.

use std::{ptr, sync::Arc};

use bytemuck::{Pod, Zeroable};
use tasklane_comm::{Buffer, BufferMut};

use crate::{base::Mutex, schedule::Hold};

/// The kinds of entry. The first four are transfers.
pub(crate) mod kind {
    /// The datum follows.
    pub(crate) const INLINE: u32 = 0;
    /// The failure that has spoilt the datum follows.
    pub(crate) const POISON: u32 = 1;
    /// The datum is in a message of its own.
    pub(crate) const OFFER: u32 = 2;
    /// There is no failure, which is all that was asked.
    pub(crate) const SOUND: u32 = 3;
    /// That message has been received, so its tag is free.
    pub(crate) const TAKEN: u32 = 4;
    /// Transfers below this number may be sent.
    pub(crate) const GRANT: u32 = 5;
    /// A note follows.
    pub(crate) const NOTE: u32 = 6;
}

/// What both ends work out for a transfer, and must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(crate) struct TransferId {
    /// Its place among the transfers from one rank to the other.
    pub(super) number: u64,
    /// Of all that the two ranks have had to do with each other, up to here.
    pub(super) digest: u64,
    /// These two only help to say where programs differ: the datum's place in the order of registration, and the task's line.
    pub(super) datum: u32,
    pub(super) line: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Entry {
    pub(super) kind: u32,
    pub(super) tag: u32,
    /// Of what follows, or of what is offered.
    pub(super) len: u64,
    pub(super) stamp: TransferId,
}

// SAFETY: it is all integers.
unsafe impl Zeroable for Entry {}
// SAFETY: as above, and they leave no padding.
unsafe impl Pod for Entry {}

impl Entry {
    /// Takes the first entry off a batch, with what follows it.
    pub(super) fn take<'a>(batch: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let entry: Self = bytemuck::pod_read_unaligned(batch.split_off(..size_of::<Self>())?);
        Some((entry, batch.split_off(..if entry.kind == kind::OFFER { 0 } else { entry.len as usize })?))
    }
}

/// What the two tasks of a large transfer share. The first starts it, and the second stands for it until it is over.
#[derive(Default)]
pub(crate) struct Passage {
    pub(super) second: Option<Hold>,
    /// Where the bytes are, if the datum has gaps.
    pub(super) staged: Vec<u8>,
}

/// The bytes of a large transfer. The communicator drops a buffer only when it has done with it, which lets the second task go.
pub(crate) struct Wire {
    bytes: *mut [u8],
    /// In a dry run, how many it stands for.
    phantom: usize,
    passage: Arc<Mutex<Passage>>,
}

// SAFETY: the bytes are the transfer's, and belong to no thread.
unsafe impl Send for Wire {}

impl Wire {
    pub(super) fn new(passage: Arc<Mutex<Passage>>) -> Self {
        Self { bytes: ptr::from_mut::<[u8]>(&mut []), phantom: 0, passage }
    }

    pub(super) fn standing_for(mut self, bytes: usize) -> Self {
        self.phantom = bytes;
        self
    }

    pub(super) fn len(&self) -> u64 {
        self.bytes.len().max(self.phantom) as u64
    }

    /// # Safety
    ///
    /// The bytes are valid for the transfer, and only it touches them or it only reads, until the second task runs.
    pub(super) unsafe fn over(mut self, bytes: *mut [u8]) -> Self {
        self.bytes = bytes;
        self
    }

    pub(super) fn staging(mut self, bytes: Vec<u8>) -> Self {
        let mut passage = self.passage.lock();
        passage.staged = bytes;
        self.bytes = ptr::from_mut(&mut passage.staged[..]);
        drop(passage);
        self
    }
}

// SAFETY: by the promise of `over`, or because only the second task touches what is staged.
unsafe impl Buffer for Wire {
    type Item = u8;

    fn items(&self) -> &[u8] {
        // SAFETY: as above.
        unsafe { &*self.bytes }
    }
}

// SAFETY: as above. Only a receive asks for this.
unsafe impl BufferMut for Wire {
    fn items_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { &mut *self.bytes }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        let second = self.passage.lock().second.take();
        second.into_iter().for_each(let_go);
    }
}

/// Releases a task that was waiting for another rank.
pub(crate) fn let_go(hold: Hold) {
    hold.release(None).into_iter().for_each(|task| task.share_owner().scheduler().queue(task));
}
