//! The memory of a large transfer.

use std::{ptr, sync::Arc};

use tasklane_comm::{Buffer, BufferMut};

use crate::{base::Mutex, schedule::Hold};

/// What the two tasks of a large transfer share. The first starts it, and the second stands for it until it is over.
#[derive(Default)]
pub(crate) struct Passage {
    pub(super) second: Option<Hold>,
    /// Where the bytes are, if the datum has gaps.
    pub(super) staged: Vec<u8>,
}

/// The bytes of a large transfer. The communicator drops a buffer only when it has done with it, which lets the second
/// task go.
pub(crate) struct TransferBuffer {
    bytes: *mut [u8],
    /// In a dry run, how many it stands for.
    phantom: usize,
    passage: Arc<Mutex<Passage>>,
}

// SAFETY: the bytes are the transfer's, and belong to no thread.
unsafe impl Send for TransferBuffer {}

impl TransferBuffer {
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
unsafe impl Buffer for TransferBuffer {
    type Item = u8;

    fn items(&self) -> &[u8] {
        // SAFETY: as above.
        unsafe { &*self.bytes }
    }
}

// SAFETY: as above. Only a receive asks for this.
unsafe impl BufferMut for TransferBuffer {
    fn items_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { &mut *self.bytes }
    }
}

impl Drop for TransferBuffer {
    fn drop(&mut self) {
        let second = self.passage.lock().second.take();
        second.into_iter().for_each(release_hold);
    }
}

/// Releases a task that was waiting for another rank.
pub(crate) fn release_hold(hold: Hold) {
    if let Some(task) = hold.release(None) {
        task.share_owner().scheduler().queue(task);
    }
}
