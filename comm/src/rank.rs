//! Who a message is from or for.

use core::fmt;

/// A member of a communicator, counted from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub usize);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// Receives from whichever rank sends.
pub const ANY_RANK: Option<Rank> = None;
/// Receives whatever the tag.
pub const ANY_TAG: Option<u32> = None;
/// The highest tag. It is what every MPI allows, so a program that runs on one back end runs on all.
pub const MAX_TAG: u32 = 32_767;

/// What is known of a message besides its contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender.
    pub from: Rank,
    /// The tag.
    pub tag: u32,
    /// The length.
    pub bytes: usize,
}

impl Envelope {
    /// For back ends.
    pub const fn new(from: Rank, tag: u32, bytes: usize) -> Self {
        Self { from, tag, bytes }
    }

    /// Copies its message into a receive's buffer, if it fits.
    ///
    /// # Safety
    /// The first range may be read and has the envelope's length, and the second may be written.
    #[cfg(feature = "std")]
    pub(crate) unsafe fn deliver(self, data: *const [u8], into: *mut [u8]) -> Result<Self, crate::Error> {
        let (Self { from, tag, bytes }, room) = (self, into.len());
        if bytes > room {
            return Err(crate::error::error!(
                Truncated,
                "the message from {from} with tag {tag} has {bytes} bytes, and its buffer {room}"
            ));
        }
        // SAFETY: by the contract, and it fits.
        unsafe { core::ptr::copy_nonoverlapping(data.cast::<u8>(), into.cast(), bytes) };
        Ok(self)
    }

    /// The length in elements of type `T`.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }
}
