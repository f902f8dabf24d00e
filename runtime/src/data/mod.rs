//! Data: their types and shapes, where they lie, and their parts.

mod coherence;
mod datum;
mod handle;
mod held;
mod kept;
mod matrix;
mod record;
mod split;
mod tree;

pub(crate) use self::{
    coherence::{
        copy::PendingCopies,
        copy_queue::CopyQueue,
        directory::{BlockLease, Eviction, OwnDirectory, Site},
        memory::{DeviceBlock, DeviceMemory, Direction, footprint},
    },
    handle::Key,
    held::Keeper,
    record::{Memory, Record, RecordBox, RecordRef, Rectangle, Tenure},
    split::check_count,
    tree::{AnyStash, DataTree, NodeId, Remains},
};
pub use self::{
    datum::Datum,
    handle::{Handle, ReadOnly, Writable},
    held::{Held, HeldMut},
    kept::Kept,
    matrix::{Matrix, MatrixBuf, MatrixMut, MatrixRef},
    split::{Split, Tiles},
};
