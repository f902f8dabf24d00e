//! Receives that never write past their buffers. The rules cited are those of `library`.
//!
//! Open MPI 4.1 copies all of a long message into a contiguous buffer that is too short for it, and only then reports the
//! truncation. So there a plain buffer is given only to a message that has been probed, and fits. A receive that must be
//! posted ahead of its message gets a type with a gap in it, which MPI fills piece by piece, and no further.

use core::{ffi::c_int, mem::MaybeUninit, sync::atomic::AtomicU8};

use mpi::ffi;

use super::{
    library::{Entry, Library, call},
    request::{Stage, State, envelope, with_extent, with_type},
};
use crate::{Envelope, Error, backend::Pattern};

/// Every MPI sends a message this short in one piece, so receiving one that has been probed can't block.
const SHORT: usize = 256;

/// The end of every gapped type. Only MPI touches it.
static SPILL: [AtomicU8; 3] = [const { AtomicU8::new(0) }; 3];

#[inline]
fn wildcards(Pattern { from, tag, .. }: Pattern) -> (c_int, c_int) {
    // SAFETY: constants.
    unsafe {
        (from.map_or(ffi::RSMPI_ANY_SOURCE, |from| from.0 as c_int), tag.map_or(ffi::RSMPI_ANY_TAG, |tag| tag as c_int))
    }
}

/// Calls `transfer` with a count and a type for `into`, with a gap unless the message is sure to fit.
#[inline]
fn with_buffer<T>(
    entry: &Entry<'_>,
    into: *mut [u8],
    is_safe: bool,
    transfer: impl FnOnce(c_int, ffi::MPI_Datatype) -> Result<T, Error>,
) -> Result<T, Error> {
    if is_safe {
        return with_extent(entry, into.len(), transfer);
    }
    let tail = [0, 2].map(|at| SPILL[at].as_ptr().expose_provenance().wrapping_sub(into.addr()) as isize);
    with_type(entry, into.len(), Some(tail), transfer)
}

/// # Safety
/// `comm` is alive.
pub(super) unsafe fn probe(
    entry: &Entry<'_>,
    comm: ffi::MPI_Comm,
    pattern: Pattern,
) -> Result<Option<Envelope>, Error> {
    let ((from, tag), mut status) = (wildcards(pattern), MaybeUninit::zeroed());
    // SAFETY: rule 1, and by the contract. A status is plain integers.
    unsafe {
        let found = call!(MPI_Iprobe(from, tag, comm, _, status.as_mut_ptr()))? != 0;
        found.then(|| envelope(entry, status.assume_init_ref())).transpose()
    }
}

impl Library {
    /// Posts a receive. `fits` says that the message has been probed, and does.
    ///
    /// # Safety
    /// As for `Transport::receive`, and `comm` is alive.
    #[inline]
    pub(super) unsafe fn post(
        &self,
        entry: &Entry<'_>,
        comm: ffi::MPI_Comm,
        pattern: Pattern,
        into: *mut [u8],
        fits: bool,
    ) -> Result<State, Error> {
        let (from, tag) = wildcards(pattern);
        // SAFETY: rule 1, and by the contract.
        let start = |count, unit| unsafe { call!(MPI_Irecv(into.cast(), count, unit, from, tag, comm, _)) };
        Ok(self.started(Stage::Receiving(with_buffer(entry, into, fits || !self.overruns, start)?), into.len()))
    }

    /// Looks for the message of a receive that is `Probing`, and moves it on. A short message is returned at once.
    ///
    /// # Safety
    /// As for `post`.
    #[inline]
    pub(super) unsafe fn seize(
        &self,
        entry: &Entry<'_>,
        comm: ffi::MPI_Comm,
        pattern: Pattern,
        into: *mut [u8],
        state: &mut State,
    ) -> Result<Option<Envelope>, Error> {
        let ((from, tag), mut message, mut status) = (wildcards(pattern), MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: rule 1, and by the contract. A probe that finds a message fills in both.
        unsafe {
            if call!(MPI_Improbe(from, tag, comm, _, message.as_mut_ptr(), status.as_mut_ptr()))? == 0 {
                return Ok(None);
            }
            let (found, message) = (envelope(entry, status.assume_init_ref())?, message.as_mut_ptr());
            if found.bytes <= into.len().min(SHORT) {
                call!(MPI_Mrecv(
                    into.cast(),
                    found.bytes as c_int,
                    ffi::RSMPI_UINT8_T,
                    message,
                    ffi::RSMPI_STATUS_IGNORE
                ))?;
                return Ok(Some(found));
            }
            let start = |count, unit| call!(MPI_Imrecv(into.cast(), count, unit, message, _));
            *state =
                self.started(Stage::Receiving(with_buffer(entry, into, found.bytes <= into.len(), start)?), into.len());
            Ok(None)
        }
    }
}
