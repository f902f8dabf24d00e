//! Receives that never write past their buffers. The rules cited are those of `library`.
//!
//! Open MPI 4.1 copies all of a long message into a contiguous buffer that is too short for it, and only then reports the
//! truncation. So there a plain buffer is given only to a message that has been probed, and fits. A receive that must be
//! posted ahead of its message gets a type with a gap in it, which MPI fills piece by piece, and no further. Probing
//! and making a type would each double a short message's time, so that goes through the [`Landing`].

use core::{
    ffi::c_int,
    mem::MaybeUninit,
    sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
};

use mpi::ffi;

use super::{
    library::{Entry, Library, Raw, call},
    request::{Stage, State, envelope, with_extent, with_type},
};
use crate::{Envelope, Error, backend::Pattern};

/// Every MPI sends a message this short in one piece, so receiving one that has been probed can't block.
const SHORT: usize = 256;

/// A short buffer with a ready-made gapped type, for one receive at a time. Both are used with an entry.
pub(super) struct Landing {
    bytes: [AtomicU8; SHORT + 4],
    unit: Raw<ffi::MPI_Datatype>,
    taken: AtomicBool,
}

impl Landing {
    /// # Safety
    /// This thread may call MPI now.
    pub(super) unsafe fn new() -> Result<Self, Error> {
        let (counts, starts) = ([SHORT as c_int, 1], [0, SHORT as c_int + 2]);
        // SAFETY: by the contract, and the arrays have as many entries as the call is told.
        unsafe {
            let mut unit = call!(MPI_Type_indexed(2, counts.as_ptr(), starts.as_ptr(), ffi::RSMPI_UINT8_T, _))?;
            call!(MPI_Type_commit(&mut unit))?;
            Ok(Self { bytes: [const { AtomicU8::new(0) }; _], unit: Raw(unit), taken: AtomicBool::new(false) })
        }
    }

    /// Passes on what has landed, and frees the place.
    ///
    /// # Safety
    /// The caller's receive into it is over, and `into` has room for `bytes`, which is within `SHORT`.
    #[inline]
    pub(super) unsafe fn leave(&self, _entry: &Entry<'_>, into: *mut u8, bytes: usize) {
        // SAFETY: by the contract.
        unsafe { into.copy_from_nonoverlapping(self.bytes.as_ptr().cast(), bytes) };
        self.taken.store(false, Relaxed);
    }
}

/// The end of every other gapped type. Only MPI touches it.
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
        Ok(self.started(Stage::Receiving(with_buffer(entry, into, fits || !self.overruns(), start)?), into.len()))
    }

    /// Posts a receive into the landing, if it is short and that is free.
    ///
    /// # Safety
    /// As for `post`.
    #[inline]
    pub(super) unsafe fn land(
        &self,
        _entry: &Entry<'_>,
        comm: ffi::MPI_Comm,
        pattern: Pattern,
        into: *mut [u8],
    ) -> Result<Option<State>, Error> {
        let Some(landing) = self.landing.as_ref().filter(|landing| into.len() <= SHORT && !landing.taken.load(Relaxed))
        else {
            return Ok(None);
        };
        let ((from, tag), place) = (wildcards(pattern), landing.bytes.as_ptr().cast_mut().cast());
        // SAFETY: rule 1, and by the contract. The type lies within the landing, which is free and lives as long as MPI.
        let request = unsafe { call!(MPI_Irecv(place, 1, landing.unit.0, from, tag, comm, _)) }?;
        landing.taken.store(true, Relaxed);
        Ok(Some(State { landed: Some(into.cast()), ..State::new(Stage::Receiving(request), into.len()) }))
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
