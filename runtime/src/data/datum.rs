//! Values, slices and matrices are all one thing to the runtime: columns of elements.

use std::ptr::{self, NonNull};

use super::matrix::{Matrix, Region};

/// Rows and columns.
pub(crate) type Shape = (usize, usize);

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

    /// Where its elements are, for reading them.
    #[doc(hidden)]
    fn __region(this: &Self) -> Region;

    /// Where its elements are, for changing them.
    #[doc(hidden)]
    fn __region_mut(this: &mut Self) -> Region;

    /// A pointer to the datum that lies in a region. A matrix *is* its region, so that points at `stored`, which must be an
    /// equal one.
    #[doc(hidden)]
    fn __at(region: Region, stored: *mut Region) -> *mut Self;
}

impl<T: Send + Sync> Datum for T {
    type Element = T;
}

impl<T> Layout for T {
    fn __admits(shape: (usize, usize)) -> bool {
        shape == (1, 1)
    }

    fn __region(this: &T) -> Region {
        Region::column(NonNull::from_ref(this), 1)
    }

    fn __region_mut(this: &mut T) -> Region {
        Region::column(NonNull::from_mut(this), 1)
    }

    #[inline]
    fn __at(region: Region, _stored: *mut Region) -> *mut T {
        region.start.as_ptr().cast()
    }
}

impl<T: Send + Sync> Datum for [T] {
    type Element = T;
}

impl<T> Layout for [T] {
    fn __admits((_, columns): (usize, usize)) -> bool {
        columns == 1
    }

    fn __region(this: &[T]) -> Region {
        Region::column(NonNull::from_ref(this).cast::<T>(), this.len())
    }

    fn __region_mut(this: &mut [T]) -> Region {
        let len = this.len();
        Region::column(NonNull::from_mut(this).cast::<T>(), len)
    }

    #[inline]
    fn __at(region: Region, _stored: *mut Region) -> *mut [T] {
        ptr::slice_from_raw_parts_mut(region.start.as_ptr().cast(), region.rows)
    }
}

impl<T: Send + Sync> Datum for Matrix<T> {
    type Element = T;
}

impl<T> Layout for Matrix<T> {
    fn __admits(_shape: (usize, usize)) -> bool {
        true
    }

    fn __region(this: &Self) -> Region {
        this.region()
    }

    fn __region_mut(this: &mut Self) -> Region {
        this.region()
    }

    #[inline]
    fn __at(_region: Region, stored: *mut Region) -> *mut Self {
        Matrix::at(stored)
    }
}
