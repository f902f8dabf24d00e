//! Ways to cut a length into parts.

use std::{
    fmt,
    iter::Copied,
    ops::{Index, Range},
    slice,
};

use super::{
    handle::{Handle, Writable},
    matrix::Matrix,
};
use crate::base::{Error, ErrorKind};

/// The most parts that one split may make. Each costs a few hundred bytes.
pub(crate) const MAX_PARTS: usize = 1 << 24;

/// Where to cut a slice, or the rows or the columns of a matrix. One split makes at most 2<sup>24</sup> parts.
///
/// ```
/// use tasklane::Split;
///
/// assert_eq!(Split::Parts(3).ranges(10)?, [0..4, 4..7, 7..10]);
/// assert_eq!(Split::Every(4).ranges(10)?, [0..4, 4..8, 8..10]);
/// assert_eq!(Split::At(&[1, 9]).ranges(10)?, [0..1, 1..9, 9..10]);
/// # Ok::<(), tasklane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split<'a> {
    /// Into this many parts, whose lengths differ by one at most. Some are empty if there are too few elements.
    Parts(usize),
    /// Into parts of this length, and a shorter last one if need be.
    Every(usize),
    /// Before each of these offsets, which must not fall.
    At(&'a [usize]),
}

impl Split<'_> {
    /// The parts that this makes of `len` elements.
    pub fn ranges(self, len: usize) -> Result<Vec<Range<usize>>, Error> {
        Ok(self.bounds(0..len)?.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }

    /// Where each part of `whole` starts, and then where the last one ends.
    pub(super) fn bounds(self, whole: Range<usize>) -> Result<Vec<usize>, Error> {
        let len = whole.len();
        let refuse =
            |fault: &str| Error::new(ErrorKind::InvalidArgument, format!("can't split {len} elements {fault}"));
        let count = match self {
            Self::Parts(0) => return Err(refuse("into no parts; ask for at least one")),
            Self::Every(0) => return Err(refuse("into parts of no length; ask for at least one element in each")),
            Self::Parts(count) => count,
            Self::Every(size) => len.div_ceil(size),
            Self::At(offsets) => {
                if let Some(pair) = offsets.windows(2).find(|pair| pair[0] > pair[1]) {
                    return Err(refuse(&format!("at {} and then at {}; sort the offsets", pair[0], pair[1])));
                } else if let Some(last) = offsets.last().filter(|&&last| last > len) {
                    return Err(refuse(&format!("at {last}, which is past their end")));
                }
                offsets.len() + 1
            }
        };
        check_count(count as u128)?;
        let start = |part: usize| match self {
            Self::Parts(count) => part * (len / count) + part.min(len % count),
            Self::Every(size) => part * size,
            Self::At(offsets) => part.checked_sub(1).map_or(0, |cut| offsets[cut]),
        };
        Ok((0..count).map(|part| whole.start + start(part)).chain([whole.end]).collect())
    }
}

pub(crate) fn check_count(parts: u128) -> Result<(), Error> {
    if parts > MAX_PARTS as u128 {
        let message = format!("a split into {parts} parts is over the limit of {MAX_PARTS}; make the parts larger");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(())
}

/// The tiles of a matrix, indexed by `(row, column)`. [`Flow::tiles`](crate::Flow::tiles) makes them.
pub struct Tiles<'s, T, P = Writable> {
    /// Column after column.
    handles: Vec<Handle<'s, Matrix<T>, P>>,
    rows: usize,
    columns: usize,
}

impl<'s, T, P> Tiles<'s, T, P> {
    /// The handles go column after column.
    pub(crate) fn new(handles: Vec<Handle<'s, Matrix<T>, P>>, rows: usize, columns: usize) -> Self {
        Self { handles, rows, columns }
    }

    /// How many rows of tiles there are.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// How many columns of tiles there are.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Every tile, column after column.
    pub fn iter(&self) -> Copied<slice::Iter<'_, Handle<'s, Matrix<T>, P>>> {
        self.handles.iter().copied()
    }
}

impl<'a, 's, T, P> IntoIterator for &'a Tiles<'s, T, P> {
    type Item = Handle<'s, Matrix<T>, P>;
    type IntoIter = Copied<slice::Iter<'a, Self::Item>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'s, T, P> Index<(usize, usize)> for Tiles<'s, T, P> {
    type Output = Handle<'s, Matrix<T>, P>;

    #[track_caller]
    fn index(&self, (row, column): (usize, usize)) -> &Self::Output {
        let Self { rows, columns, .. } = *self;
        assert!(row < rows && column < columns, "there is no tile ({row}, {column}) among {rows} × {columns}");
        &self.handles[row + column * rows]
    }
}

impl<T, P> Clone for Tiles<'_, T, P> {
    fn clone(&self) -> Self {
        Self { handles: self.handles.clone(), ..*self }
    }
}

impl<T, P> fmt::Debug for Tiles<'_, T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiles").field("rows", &self.rows).field("columns", &self.columns).finish()
    }
}
