//! Values, slices and matrices are all one thing to the runtime: columns of elements.

use std::ptr::{self, NonNull};

use super::matrix::Matrix;

/// Where some elements are: `columns` runs of `rows` each, which start `stride` elements apart.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub(crate) start: NonNull<u8>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) stride: usize,
}

// SAFETY: a region is only an address. The types that use one to reach elements state their own bounds.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn column<T>(start: NonNull<T>, rows: usize) -> Self {
        Self { start: start.cast(), rows, columns: 1, stride: rows }
    }
}

/// What a task can be given: any `Send + Sync` value, a slice of them, or a [`Matrix`] of them.
pub trait Datum: Send + Sync + Layout {
    /// The value itself, or one element of the slice or the matrix.
    type Element: Send + Sync;
}

/// Seals [`Datum`].
pub trait Layout {
    /// Whether one can have these rows and columns.
    #[doc(hidden)]
    fn __admits(shape: (usize, usize)) -> bool;

    /// # Safety
    ///
    /// `this` is valid.
    #[doc(hidden)]
    unsafe fn __region(this: NonNull<Self>) -> Region;

    /// The datum that lies in a region. A matrix is valid only as long as the `Region` itself is.
    ///
    /// # Safety
    ///
    /// `region` is valid.
    #[doc(hidden)]
    unsafe fn __at(region: *mut Region) -> *mut Self;
}

impl<T: Send + Sync> Datum for T {
    type Element = T;
}

impl<T> Layout for T {
    fn __admits(shape: (usize, usize)) -> bool {
        shape == (1, 1)
    }

    unsafe fn __region(this: NonNull<T>) -> Region {
        Region::column(this, 1)
    }

    #[inline]
    unsafe fn __at(region: *mut Region) -> *mut T {
        // SAFETY: the caller's promise.
        unsafe { (*region).start.as_ptr().cast() }
    }
}

impl<T: Send + Sync> Datum for [T] {
    type Element = T;
}

impl<T> Layout for [T] {
    fn __admits((_, columns): (usize, usize)) -> bool {
        columns == 1
    }

    unsafe fn __region(this: NonNull<[T]>) -> Region {
        Region::column(this.cast::<T>(), this.len())
    }

    #[inline]
    unsafe fn __at(region: *mut Region) -> *mut [T] {
        // SAFETY: the caller's promise.
        unsafe { ptr::slice_from_raw_parts_mut((*region).start.as_ptr().cast(), (*region).rows) }
    }
}

impl<T: Send + Sync> Datum for Matrix<T> {
    type Element = T;
}

impl<T> Layout for Matrix<T> {
    fn __admits(_shape: (usize, usize)) -> bool {
        true
    }

    unsafe fn __region(this: NonNull<Self>) -> Region {
        // SAFETY: the caller's promise.
        unsafe { this.as_ref().region() }
    }

    #[inline]
    unsafe fn __at(region: *mut Region) -> *mut Self {
        Matrix::at(region)
    }
}
