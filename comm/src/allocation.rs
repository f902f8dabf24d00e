//! Blocks whose size the user's data decide. If the system refuses one, that is an error and not an abort.

use alloc::vec::Vec;
use core::fmt::Display;

use bytemuck::Pod;

use crate::{Error, error::error};

/// The error for a block that was refused. `purpose` says what the block was for.
#[cold]
pub(crate) fn no_memory(bytes: usize, purpose: impl Display) -> Error {
    error!(Exhausted, "found no memory for {bytes} bytes, for {purpose}")
}

/// Returns `len` zeroes.
pub(crate) fn zeroes<T: Pod>(len: usize, purpose: impl Display) -> Result<Vec<T>, Error> {
    bytemuck::try_zeroed_slice_box(len)
        .map(Vec::from)
        .map_err(|()| no_memory(len.saturating_mul(size_of::<T>()), purpose))
}

/// Returns a copy of `data`, with no spare capacity.
pub(crate) fn copy_of<T: Copy>(data: &[T], purpose: impl Display) -> Result<Vec<T>, Error> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(data.len()).map_err(|_| no_memory(size_of_val(data), purpose))?;
    copy.extend_from_slice(data);
    Ok(copy)
}

/// Checks that the system would give this many bytes now, before work that takes them in ways that can't be refused.
#[cfg(feature = "sim")]
pub(crate) fn check_available(bytes: usize, purpose: impl Display) -> Result<(), Error> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(bytes).map_err(|_| no_memory(bytes, purpose))?;
    // The optimiser would remove a block that nothing uses.
    core::hint::black_box(&mut trial);
    Ok(())
}
