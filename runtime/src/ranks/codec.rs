//! How a datum's elements become bytes, without their type being known where that happens.

use std::{panic::Location, ptr};

use bytemuck::Pod;

use crate::{
    base::{BoxError, Error},
    data::{Matrix, MatrixBuf, NewDatum, Permit, RecordBox},
};

/// A value that can go to another rank although it isn't plain data. Its default stands in until it arrives.
///
/// ```
/// #[derive(Default)]
/// struct Words(Vec<String>);
///
/// impl tasklane::Pack for Words {
///     fn pack(&self, bytes: &mut Vec<u8>) {
///         self.0.iter().for_each(|word| bytes.extend(word.bytes().chain([b' '])));
///     }
///
///     fn unpack(bytes: &[u8]) -> Result<Self, tasklane::BoxError> {
///         Ok(Self(str::from_utf8(bytes)?.split_terminator(' ').map(String::from).collect()))
///     }
/// }
/// ```
pub trait Pack: Default + Send + Sync {
    /// Writes the value into `bytes`, which is empty.
    fn pack(&self, bytes: &mut Vec<u8>);

    /// The value that `pack` wrote.
    fn unpack(bytes: &[u8]) -> Result<Self, BoxError>;
}

impl Pack for String {
    fn pack(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(self.as_bytes());
    }

    fn unpack(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(str::from_utf8(bytes)?.into())
    }
}

impl<T: Pod + Send + Sync> Pack for Vec<T> {
    fn pack(&self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(bytemuck::cast_slice(self));
    }

    fn unpack(bytes: &[u8]) -> Result<Self, BoxError> {
        const { assert!(size_of::<T>() > 0, "elements need a size") };
        match bytes.len() % size_of::<T>() {
            0 => Ok(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()),
            _ => Err(format!("{} bytes aren't a whole number of elements", bytes.len()).into()),
        }
    }
}

/// Its functions are for records of its own type of element, within that type's lifetime.
#[derive(Clone, Copy)]
pub(crate) struct Codec {
    /// A declared datum of this shape.
    pub(super) blank: unsafe fn((usize, usize), &'static Location<'static>) -> RecordBox,
    /// None for plain data.
    pub(super) packing: Option<Packing>,
}

/// These are for a record that is open, in its turn.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub(super) pack: unsafe fn(Permit<'_>, &mut Vec<u8>),
    pub(super) unpack: unsafe fn(Permit<'_>, &[u8]) -> Result<(), Error>,
}

/// # Safety
///
/// The record will be dropped before anything that `T` or `element` borrows.
pub(crate) unsafe fn declare<T: Send + Sync>(
    shape: (usize, usize),
    location: &'static Location<'static>,
    make: impl FnOnce() -> Result<MatrixBuf<T>, Error> + Send,
) -> RecordBox {
    // SAFETY: the caller's promise, and that `make` gives this shape.
    unsafe { NewDatum::<Matrix<T>>::declared(shape, location, make).into_record() }
}

impl Codec {
    pub(super) fn plain<T: Pod + Send + Sync>() -> Self {
        // SAFETY: plain data borrow nothing.
        let blank = |(rows, columns), location| unsafe {
            declare((rows, columns), location, move || MatrixBuf::from_fn(rows, columns, |_, _| T::zeroed()))
        };
        Self { blank, packing: None }
    }

    pub(super) fn packed<T: Pack>() -> Self {
        // SAFETY: the caller of each function promises what the two structures say.
        unsafe {
            let blank = |_, location| declare((1, 1), location, || Ok(MatrixBuf::one_column(vec![T::default()])));
            let pack = |record: Permit<'_>, bytes: &mut Vec<u8>| (*record.view::<T>()).pack(bytes);
            let unpack = |record: Permit<'_>, bytes: &[u8]| {
                T::unpack(bytes).map(|value| *record.view::<T>() = value).map_err(Error::returned)
            };
            Self { blank, packing: Some(Packing { pack, unpack }) }
        }
    }
}

/// The bytes of a record of plain data: columns that may have gaps between them.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    start: *mut u8,
    height: usize,
    columns: usize,
    stride: usize,
}

impl Bytes {
    /// # Safety
    ///
    /// The record is materialised and plain, and this is used only in an access's turn, to do what that allows.
    pub(super) unsafe fn of(record: Permit<'_>) -> Self {
        // SAFETY: every datum is also a matrix, and only its region is looked at.
        let (region, size) = (unsafe { &*record.view::<Matrix<u8>>() }.region(), record.record().element_size());
        let (height, stride) = (region.rows * size, region.stride * size);
        Self { start: region.start.as_ptr(), height, columns: if height == 0 { 0 } else { region.columns }, stride }
    }

    pub(super) fn len(self) -> usize {
        self.height * self.columns
    }

    pub(super) fn contiguous(self) -> Option<*mut [u8]> {
        (self.columns <= 1 || self.stride == self.height).then(|| ptr::slice_from_raw_parts_mut(self.start, self.len()))
    }

    fn each_column(self) -> impl Iterator<Item = *mut [u8]> {
        (0..self.columns)
            .map(move |at| ptr::slice_from_raw_parts_mut(self.start.wrapping_add(at * self.stride), self.height))
    }

    pub(super) fn gather(self, bytes: &mut Vec<u8>) {
        // SAFETY: the promise of `of`.
        self.each_column().for_each(|column| bytes.extend_from_slice(unsafe { &*column }));
    }

    /// There are as many `bytes` as it has.
    pub(super) fn scatter(self, bytes: &[u8]) {
        for (column, bytes) in self.each_column().zip(bytes.chunks(self.height.max(1))) {
            // SAFETY: the promise of `of`.
            unsafe { &mut *column }.copy_from_slice(bytes);
        }
    }
}
