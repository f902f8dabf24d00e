//! Memory whose amount the user's data decide. If the system refuses it, that is an error and not an abort.

use std::{fmt, hint::black_box};

use super::error::{Error, ErrorKind};

/// Work that needs less memory than this isn't checked beforehand, since the check would cost more than the work.
const WORTH_CHECKING: usize = 256 << 10;

/// A request for memory that the system has refused. It holds no memory itself, so the caller can let go of what it
/// has taken before making an [`Error`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct NoMemory {
    bytes: usize,
}

impl NoMemory {
    /// The refusal of room for `len` values of type `T`.
    pub(crate) fn of<T>(len: usize) -> Self {
        Self { bytes: len.saturating_mul(size_of::<T>()) }
    }

    /// The error, which says what the memory was for. It can follow a task's label.
    #[cold]
    pub(crate) fn needed_to(self, purpose: impl fmt::Display) -> Error {
        Error::new(ErrorKind::OutOfResources, format!("{self} to {purpose}"))
    }
}

impl fmt::Display for NoMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "found no memory for {} bytes", self.bytes)
    }
}

impl std::error::Error for NoMemory {}

/// An empty vector with room for `len` values.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>, NoMemory> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| NoMemory::of::<T>(len))?;
    Ok(values)
}

/// Makes room for `more` values. The vector at least doubles if it grows, so this can be called for each value.
#[inline]
pub(crate) fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<(), NoMemory> {
    values
        .try_reserve(more)
        .map_err(|_| NoMemory::of::<T>(values.len().saturating_add(more).max(2 * values.capacity())))
}

pub(crate) fn push<T>(values: &mut Vec<T>, value: T) -> Result<(), NoMemory> {
    reserve(values, 1).map(|()| values.push(value))
}

pub(crate) fn collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>, NoMemory> {
    let mut collected = with_capacity(values.len())?;
    collected.extend(values);
    Ok(collected)
}

/// Checks that the system would give this many bytes now, before work that takes them in many small blocks. It keeps
/// nothing, so another thread may still take them first.
pub(crate) fn check_available(bytes: usize) -> Result<(), NoMemory> {
    if bytes >= WORTH_CHECKING {
        // The optimiser would remove a block that nothing uses.
        black_box(with_capacity::<u8>(bytes)?);
    }
    Ok(())
}
