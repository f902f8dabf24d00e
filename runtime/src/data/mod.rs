//! Data: their types and shapes, where they lie, and their parts.

mod coherence;
mod datum;
mod handle;
mod held;
mod kept;
mod matrix;
mod record;
mod rectangle;
mod source;
mod split;
mod tree;

pub(crate) use self::{
    coherence::{
        copy::PendingCopies,
        device::AnyDevice,
        directory::{BlockLease, Eviction, Extent, OwnDirectory},
        memory::{CopyTimes, DeviceBlock, DeviceMemory, footprint},
    },
    handle::Key,
    held::Claimed,
    record::{NewDatum, Permit, Record, RecordBox, RecordRef},
    rectangle::Rectangle,
    split::check_count,
    tree::{AnySpares, DataTree, NodeId, Remains},
};
pub use self::{
    datum::Datum,
    handle::{Handle, ReadOnly, Writable},
    held::{Held, HeldMut},
    kept::Kept,
    matrix::{Matrix, MatrixBuf, MatrixMut, MatrixRef},
    split::{Split, Tiles},
};
