//! The scratch buffers that a flow's tasks have finished with.
//!
//! Each worker keeps the few that it used last, so their memory follows the workers and not the data. Parts of one datum
//! that have the same shape share their buffers.

use std::collections::VecDeque;

use tasklane_core::WorkerId;

use crate::{
    base::{Error, Spares, catch},
    data::{Key, Shape},
};

/// Enough for the workspaces of the few kinds of task that take turns in a loop.
const KEPT_PER_WORKER: usize = 8;

/// Tells which buffers can stand in for each other. The root fixes the type of the elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ScratchKind {
    pub(super) root: Key,
    pub(super) shape: Shape,
}

/// A buffer, whose type its kind gives.
pub(super) type AnyBuffer = Box<dyn Send>;

/// A worker's buffers are in one queue, the least recently used first.
pub(crate) struct ScratchPool(Spares<VecDeque<(ScratchKind, AnyBuffer)>>);

impl ScratchPool {
    pub(super) fn new(workers: usize) -> Self {
        Self(Spares::new(workers))
    }

    pub(super) fn take(&self, worker: WorkerId, kind: ScratchKind) -> Option<AnyBuffer> {
        let mut buffers = self.0.take(worker)?;
        let found = buffers.iter().rposition(|(other, _)| *other == kind).and_then(|index| buffers.remove(index));
        self.0.put(worker, buffers);
        found.map(|(_, buffer)| buffer)
    }

    /// This may drop an older buffer, and so run the user's destructors.
    pub(super) fn put(&self, worker: WorkerId, kind: ScratchKind, buffer: AnyBuffer) {
        let mut buffers = self.0.take(worker).unwrap_or_default();
        let _oldest = (buffers.len() == KEPT_PER_WORKER).then(|| buffers.pop_front());
        buffers.push_back((kind, buffer));
        self.0.put(worker, buffers);
    }

    /// Drops the buffers one by one, so that a destructor that panics neither unwinds nor stops the others.
    pub(crate) fn clear(&self) -> Result<(), Error> {
        let buffers = self.0.take_all().flat_map(|(_, buffers)| buffers);
        let outcome = buffers.map(|buffer| catch(|| drop(buffer))).fold(Ok(()), Result::and);
        outcome.map_err(|error| error.prefixed("a scratch buffer had a destructor that"))
    }
}
