//! Rectangles of a matrix, which are matrices themselves.
//!
//! A submatrix is a smaller [`Region`] with the same leading dimension. The two halves of a split at a row interleave in
//! memory. They can still be used together, because a [`Matrix`] lends only its own elements, and never the gaps between
//! its columns.

use std::{
    marker::PhantomData,
    ops::{Bound, Range, RangeBounds},
};

use super::{Matrix, MatrixMut, MatrixRef, Region};

impl<T> Matrix<T> {
    /// The rectangle of these rows and columns, without a copy. It has the same leading dimension, and may be empty.
    ///
    /// ```
    /// let a = tasklane::MatrixBuf::from_fn(3, 3, |row, column| 10 * row + column)?;
    /// let corner = a.submatrix(1.., ..2);
    /// assert_eq!((corner.column(0), corner.column(1)), (&[10, 20][..], &[11, 21][..]));
    /// # Ok::<(), tasklane::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If a range is reversed or reaches outside the matrix, as slicing does.
    #[track_caller]
    pub fn submatrix(&self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> MatrixRef<'_, T> {
        MatrixRef { region: self.subregion(rows, columns), elements: PhantomData }
    }

    /// The rectangle of these rows and columns, to change. It panics as [`submatrix`](Self::submatrix) does.
    #[track_caller]
    pub fn submatrix_mut(
        &mut self,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> MatrixMut<'_, T> {
        MatrixMut { region: self.subregion(rows, columns), elements: PhantomData }
    }

    /// The rows above `row`, and the rest.
    ///
    /// # Panics
    ///
    /// If `row` is greater than the number of rows.
    #[track_caller]
    pub fn split_at_row(&self, row: usize) -> (MatrixRef<'_, T>, MatrixRef<'_, T>) {
        check_cut(row, self.rows(), "row");
        (self.submatrix(..row, ..), self.submatrix(row.., ..))
    }

    /// The rows above `row`, and the rest, which can both be changed at once. It panics as
    /// [`split_at_row`](Self::split_at_row) does.
    ///
    /// ```
    /// let mut a = tasklane::MatrixBuf::from_fn(3, 2, |row, column| 10 * row + column)?;
    /// let (mut top, mut bottom) = a.split_at_row_mut(1);
    /// std::mem::swap(&mut top[(0, 1)], &mut bottom[(1, 1)]);
    /// assert_eq!(a.column(1), [21, 11, 1]);
    /// # Ok::<(), tasklane::Error>(())
    /// ```
    #[track_caller]
    pub fn split_at_row_mut(&mut self, row: usize) -> (MatrixMut<'_, T>, MatrixMut<'_, T>) {
        let (top, bottom) = self.split_at_row(row);
        // SAFETY: `&mut self` makes the elements ours alone, and the two halves have no row in common.
        unsafe { (top.assume_exclusive(), bottom.assume_exclusive()) }
    }

    /// The columns to the left of `column`, and the rest.
    ///
    /// # Panics
    ///
    /// If `column` is greater than the number of columns.
    #[track_caller]
    pub fn split_at_column(&self, column: usize) -> (MatrixRef<'_, T>, MatrixRef<'_, T>) {
        check_cut(column, self.columns(), "column");
        (self.submatrix(.., ..column), self.submatrix(.., column..))
    }

    /// The columns to the left of `column`, and the rest, which can both be changed at once. It panics as
    /// [`split_at_column`](Self::split_at_column) does.
    #[track_caller]
    pub fn split_at_column_mut(&mut self, column: usize) -> (MatrixMut<'_, T>, MatrixMut<'_, T>) {
        let (left, right) = self.split_at_column(column);
        // SAFETY: `&mut self` makes the elements ours alone, and the two halves have no column in common.
        unsafe { (left.assume_exclusive(), right.assume_exclusive()) }
    }

    /// Where a rectangle lies. It panics unless all its elements are this matrix's.
    #[track_caller]
    fn subregion(&self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Region {
        let (rows, columns) = (check_range(rows, self.rows(), "rows"), check_range(columns, self.columns(), "columns"));
        let Region { start, stride, .. } = self.region;
        // An empty rectangle may begin beyond the memory, so it takes the matrix's own address.
        let offset = if rows.is_empty() || columns.is_empty() { 0 } else { rows.start + columns.start * stride };
        // SAFETY: the offset is zero, or that of one of this matrix's elements.
        let start = unsafe { start.cast::<T>().add(offset) }.cast();
        Region { start, rows: rows.len(), columns: columns.len(), stride }
    }
}

impl<'a, T> MatrixRef<'a, T> {
    /// # Safety
    ///
    /// It is part of a matrix that is borrowed mutably for `'a`, and nothing else reaches its elements meanwhile.
    unsafe fn assume_exclusive(self) -> MatrixMut<'a, T> {
        MatrixMut { region: self.region, elements: PhantomData }
    }
}

/// Fills in the open ends of a range of a matrix's `len` rows or columns, and panics unless it lies within them.
#[track_caller]
fn check_range(range: impl RangeBounds<usize>, len: usize, noun: &str) -> Range<usize> {
    // The ends are wider than a `usize`, so that adding one can't overflow.
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&before) => before as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => start.max(len as u128),
    };
    assert!(start <= end, "{noun} {start}..{end} of a matrix end before they start");
    assert!(end <= len as u128, "{noun} {start}..{end} reach outside a matrix of {len} {noun}");
    start as usize..end as usize
}

#[inline]
#[track_caller]
fn check_cut(at: usize, len: usize, noun: &str) {
    assert!(at <= len, "can't split a matrix of {len} {noun}s at {noun} {at}");
}
