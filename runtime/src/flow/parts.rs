//! Splitting a flow's data.

use std::ops::{Bound, RangeBounds};

use super::Flow;
use crate::{
    base::Error,
    data::{Handle, Key, Matrix, NodeId, Split, Tiles},
};

impl<'s> Flow<'s, '_> {
    /// Splits a slice into chunks, without waiting or copying.
    ///
    /// The whole, the chunks, their own parts and those of other splits can all be used from then on, in any order. Two
    /// tasks are ordered only if they share an element.
    pub fn chunks<T, P>(&self, slice: Handle<'s, [T], P>, split: Split<'_>) -> Result<Vec<Handle<'s, [T], P>>, Error> {
        let graph = &mut *self.submitter.graph.borrow_mut();
        let whole = graph.find(slice.key)?;
        let (parts, ..) = graph.data.split(whole, split, None)?;
        self.submitter
            .distribution
            .iter()
            .for_each(|distribution| distribution.borrow_mut().split(&graph.data, whole, &parts));
        Ok(parts.into_iter().map(|part| Handle::new(graph.data.key(part))).collect())
    }

    /// Splits a matrix into tiles, which share its leading dimension. They behave as [`chunks`](Self::chunks) do.
    ///
    /// ```
    /// use tasklane::{MatrixBuf, Split};
    ///
    /// # let runtime = tasklane::Runtime::new()?;
    /// let mut a = MatrixBuf::from_fn(4, 4, |_, _| 0)?;
    /// runtime.try_scope(|flow| {
    ///     let tiles = flow.tiles(flow.data(&mut *a), Split::Every(2), Split::Every(2))?;
    ///     flow.task(tiles[(1, 0)].update()).run(|tile| tile[(0, 1)] = 7);
    ///     Ok(())
    /// })?;
    /// assert_eq!(a[(2, 1)], 7);
    /// # Ok::<(), tasklane::Error>(())
    /// ```
    pub fn tiles<T, P>(
        &self,
        matrix: Handle<'s, Matrix<T>, P>,
        rows: Split<'_>,
        columns: Split<'_>,
    ) -> Result<Tiles<'s, T, P>, Error> {
        let graph = &mut *self.submitter.graph.borrow_mut();
        let whole = graph.find(matrix.key)?;
        let (parts, rows, columns) = graph.data.split(whole, rows, Some(columns))?;
        self.submitter
            .distribution
            .iter()
            .for_each(|distribution| distribution.borrow_mut().split(&graph.data, whole, &parts));
        Ok(Tiles { handles: parts.into_iter().map(|part| Handle::new(graph.data.key(part))).collect(), rows, columns })
    }

    /// One range of a slice, such as a halo. It behaves as one of the [`chunks`](Self::chunks) does.
    pub fn chunk<T, P>(
        &self,
        slice: Handle<'s, [T], P>,
        range: impl RangeBounds<usize>,
    ) -> Result<Handle<'s, [T], P>, Error> {
        let part = self.chunks(slice, Split::At(&cuts(range, self.shape(slice)?.0)))?[1];
        self.name_by_ranges(part.key);
        Ok(part)
    }

    /// One rectangle of a matrix, such as the panel of a factorisation. It behaves as one of the [`tiles`](Self::tiles) does.
    ///
    /// A flow remembers each different split until the datum is released, and a task that goes from one to another looks at them
    /// all. So take thousands of different ranges of one datum, but not millions.
    pub fn tile<T, P>(
        &self,
        matrix: Handle<'s, Matrix<T>, P>,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> Result<Handle<'s, Matrix<T>, P>, Error> {
        let (height, width) = self.shape(matrix)?;
        let part = self.tiles(matrix, Split::At(&cuts(rows, height)), Split::At(&cuts(columns, width)))?[(1, 1)];
        self.name_by_ranges(part.key);
        Ok(part)
    }

    fn name_by_ranges(&self, part: Key) {
        self.submitter.graph.borrow_mut().data.details(NodeId::of(part)).is_picked = true;
    }
}

fn cuts(range: impl RangeBounds<usize>, len: usize) -> [usize; 2] {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    [start, end]
}
