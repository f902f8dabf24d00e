//! Where a datum lies, which of its parts overlap, and which memories hold it.
//!
//! Users name a [`datum`] by a [`handle`], and [`split`] it into parts. The submitter finds those in a [`tree`]. Workers see a
//! [`record`], whose memory is its [`source`]'s, and reach its elements with a [`Permit`]. Copies on devices are in [`coherence`].
//! A declared datum gets its memory by [`making`], and [`making_deadlock`] keeps that from waiting for itself. A
//! [`ledger`] counts its bytes.

mod coherence;
mod datum;
mod handle;
mod held;
mod kept;
mod ledger;
mod making;
mod making_deadlock;
mod matrix;
mod record;
mod rectangle;
mod rectangle_index;
mod source;
mod split;
mod tree;
mod unshared;

pub(crate) use self::{
    coherence::{
        copy::PendingCopies,
        device::AnyDevice,
        directory::{Eviction, Extent, OwnDirectory, PinnedBlock},
        memory::{DeviceBlock, DeviceMemory},
        pool::footprint,
        traffic::CopyTimes,
    },
    datum::Shape,
    handle::Key,
    held::Claimed,
    ledger::{Account, Ledger},
    making_deadlock::{DeadlockWatch, NeededTasks},
    record::{NewDatum, Permit, Record, RecordBox, RecordRef},
    rectangle::Rectangle,
    rectangle_index::{EntryId, RectangleIndex},
    split::{Cuts, check_count, no_memory_for_parts},
    tree::{DataTree, NodeId, Remains, SplitId},
};
pub use self::{
    datum::Datum,
    handle::{Handle, ReadOnly, Writable},
    held::{Held, HeldMut},
    kept::Kept,
    matrix::{Matrix, MatrixBuf, MatrixMut, MatrixRef},
    split::{Split, Tiles},
    unshared::Unshared,
};
