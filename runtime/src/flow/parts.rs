//! Splitting a flow's data.

use std::ops::{Bound, RangeBounds};

use super::{Flow, router::DataStep};
use crate::{
    base::{Error, allocation},
    data::{Cuts, Handle, Key, Matrix, NodeId, Split, Tiles, no_memory_for_parts},
};

impl<'s> Flow<'s, '_> {
    /// Splits a slice into chunks, without waiting or copying.
    ///
    /// The whole, the chunks, their own parts and those of other splits can all be used from then on, in any order. Two
    /// tasks are ordered only if they share an element.
    pub fn chunks<T, P>(&self, slice: Handle<'s, [T], P>, split: Split<'_>) -> Result<Vec<Handle<'s, [T], P>>, Error> {
        Ok(self.split(slice, split, None)?.0)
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
        let (handles, rows, columns) = self.split(matrix, rows, Some(columns))?;
        Ok(Tiles::new(handles, rows, columns))
    }

    /// One range of a slice, such as a halo. It behaves as one of the [`chunks`](Self::chunks) does.
    pub fn chunk<T, P>(
        &self,
        slice: Handle<'s, [T], P>,
        range: impl RangeBounds<usize>,
    ) -> Result<Handle<'s, [T], P>, Error> {
        let part = self.chunks(slice, Split::At(&cuts(range, self.shape(slice)?.0)))?[1];
        self.name_by_ranges(part.key());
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
        self.name_by_ranges(part.key());
        Ok(part)
    }

    /// The parts, column after column, and how many rows and columns they form.
    #[expect(clippy::type_complexity, reason = "both callers take it apart at once")]
    fn split<D: ?Sized, P>(
        &self,
        datum: Handle<'s, D, P>,
        rows: Split<'_>,
        columns: Option<Split<'_>>,
    ) -> Result<(Vec<Handle<'s, D, P>>, usize, usize), Error> {
        let graph = self.submitter.graph.borrow();
        let whole = graph.find(datum.key())?;
        let cuts = Cuts::new(graph.data().record(whole).rectangle(), rows, columns.unwrap_or(Split::Parts(1)))?;
        let ((height, width), earlier) = (cuts.shape(), graph.data().find_split(whole, &cuts));
        drop(graph);

        let explain = no_memory_for_parts(height * width);
        let mut handles = allocation::with_capacity(height * width).map_err(explain)?;
        let split = match earlier {
            Some(split) => split,
            None => {
                self.submitter.tell_router(DataStep::BeforeSplit { whole, parts: height * width })?;
                let mut graph = self.submitter.graph.borrow_mut();
                graph.data_mut().add_split(whole, cuts, columns.is_some()).map_err(explain)?
            }
        };
        let graph = self.submitter.graph.borrow();
        let parts = graph.data().parts(split);
        self.submitter.tell_router(DataStep::Split { whole, parts })?;
        handles.extend(parts.iter().map(|&part| graph.data().part_handle(datum, part)));
        Ok((handles, height, width))
    }

    fn name_by_ranges(&self, part: Key) {
        self.submitter.graph.borrow_mut().data_mut().name_by_ranges(NodeId::of(part));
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
