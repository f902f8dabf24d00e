//! Rectangles and halves of a matrix, inside a body and outside one.

use std::{
    cell::Cell,
    mem,
    ops::{Bound, Range, RangeBounds},
    thread,
};

use tasklane::{ErrorKind, Matrix, MatrixBuf, MatrixMut, MatrixRef, Split};

use crate::{Tally, expect, runtime, runtimes};

fn numbered(rows: usize, columns: usize) -> MatrixBuf<usize> {
    MatrixBuf::from_fn(rows, columns, |row, column| 10 * row + column).unwrap()
}

/// Every range within `len`, the empty ones too.
fn ranges(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..=len).flat_map(move |start| (start..=len).map(move |end| start..end))
}

fn shape<T>(matrix: &Matrix<T>) -> (usize, usize) {
    (matrix.rows(), matrix.columns())
}

fn raise(matrix: &mut Matrix<usize>, amount: usize) {
    matrix.iter_columns_mut().flatten().for_each(|element| *element += amount);
}

#[test]
fn every_rectangle_reaches_its_own_elements_and_no_others() {
    for (rows, columns) in ranges(4).flat_map(|rows| ranges(3).map(move |columns| (rows.clone(), columns))) {
        // The matrix has gaps between its columns, and no memory after its last element.
        let mut storage: Vec<_> = (0..14).collect();
        let mut matrix = MatrixMut::new(&mut storage, 4, 3, 5).unwrap();
        let index = |row, column| rows.start + row + 5 * (columns.start + column);
        let expected = MatrixBuf::from_fn(rows.len(), columns.len(), index).unwrap();

        let part = matrix.submatrix(rows.clone(), columns.clone());
        assert_eq!((&*part, part.leading_dimension()), (&*expected, 5));
        assert!(part.as_slice().is_none_or(|elements| Some(elements) == expected.as_slice()));

        raise(&mut matrix.submatrix_mut(rows.clone(), columns.clone()), 100);
        let is_inside = |index: usize| rows.contains(&(index % 5)) && columns.contains(&(index / 5));
        assert!(storage.into_iter().eq((0..14).map(|index| index + 100 * usize::from(is_inside(index)))));
    }
}

#[test]
fn ranges_of_every_form_work_and_count_from_the_corner_of_their_own_matrix() {
    let matrix = numbered(5, 5);
    let inner = matrix.submatrix(1.., (Bound::Excluded(1), Bound::Included(4)));
    assert_eq!(inner.submatrix(..=1, 1..), matrix.submatrix(1..3, 3..5));
    assert_eq!(*matrix.submatrix(.., ..), *matrix);
}

#[test]
fn halves_at_every_cut_divide_the_elements_between_them() {
    for cut in 0..=3 {
        let (original, mut matrix) = (numbered(3, 3), numbered(3, 3));
        assert_eq!(matrix.split_at_row(cut), (original.submatrix(..cut, ..), original.submatrix(cut.., ..)));
        assert_eq!(matrix.split_at_column(cut), (original.submatrix(.., ..cut), original.submatrix(.., cut..)));

        let (mut top, mut bottom) = matrix.split_at_row_mut(cut);
        let (mut left, mut right) = bottom.split_at_column_mut(cut);
        thread::scope(|threads| {
            threads.spawn(move || raise(&mut top, 100));
            threads.spawn(|| raise(&mut left, 200));
            raise(&mut right, 300);
        });
        let expected = |row, column| match (row < cut, column < cut) {
            (true, _) => original[(row, column)] + 100,
            (false, true) => original[(row, column)] + 200,
            (false, false) => original[(row, column)] + 300,
        };
        assert_eq!(matrix, MatrixBuf::from_fn(3, 3, expected).unwrap());
    }
}

#[test]
fn halves_that_interleave_give_no_slice_over_each_other() {
    let mut matrix = numbered(4, 2);
    let (mut top, bottom) = matrix.split_at_row_mut(1);
    assert!(top.as_mut_slice().is_none() && bottom.as_slice().is_none());
    assert_eq!((top.column(1), bottom.column(0)), (&[1][..], &[10, 20, 30][..]));
    assert_eq!(matrix.split_at_column_mut(1).1.as_mut_slice().unwrap(), [1, 11, 21, 31]);
}

#[test]
fn swapping_halves_moves_no_element() {
    let mut matrix = numbered(3, 2);
    let (mut first, mut second) = matrix.split_at_row_mut(1);
    mem::swap(&mut first, &mut second);
    assert_eq!((shape(&first), shape(&second)), ((2, 2), (1, 2)));
    raise(&mut second, 100);
    assert_eq!(matrix.into_vec(), [100, 10, 20, 101, 11, 21]);
}

#[test]
fn matrices_without_elements_or_without_bytes_can_be_split() {
    let mut empty = MatrixMut::<u64>::new(&mut [], 0, usize::MAX, usize::MAX).unwrap();
    let (left, right) = empty.split_at_column_mut(usize::MAX - 1);
    assert_eq!((shape(&left), shape(&right), right.column(0)), ((0, usize::MAX - 1), (0, 1), &[][..]));

    let half = usize::MAX / 2;
    let units = MatrixRef::new(&[(); usize::MAX], half, 2, half + 1).unwrap();
    let corner = units.submatrix(half - 1.., 1..);
    assert_eq!((corner.as_slice(), shape(&units.split_at_row(half).1)), (Some(&[()][..]), (0, 2)));
}

#[test]
fn a_range_outside_the_matrix_fails_the_task_and_says_why() {
    let flow = runtime(1).flow();
    let whole = flow.own_matrix(numbered(6, 6));
    // The tile's neighbours lie beyond its edges.
    let tile = flow.tile(whole, ..3, ..2).unwrap();
    let refused = |mistake: fn(&mut Matrix<usize>), words: &str| {
        flow.task(tile.update()).run(mistake);
        expect(flow.wait(), ErrorKind::Panicked, &[words]);
    };
    refused(|tile| _ = tile.submatrix(1..4, ..), "rows 1..4 reach outside a matrix of 3 rows");
    refused(|tile| _ = tile.submatrix_mut(..0, ..=2), "columns 0..3 reach outside a matrix of 2 columns");
    refused(|tile| _ = tile.submatrix(4.., ..), "reach outside a matrix of 3 rows");
    refused(|tile| _ = tile.submatrix(..=usize::MAX, ..), "reach outside a matrix of 3 rows");
    refused(|tile| _ = tile.submatrix(Range { start: 2, end: 1 }, ..), "rows 2..1 of a matrix end before they start");
    refused(|tile| _ = tile.split_at_row_mut(4), "can't split a matrix of 3 rows at row 4");
    refused(|tile| _ = tile.split_at_column(3), "can't split a matrix of 2 columns at column 3");
}

#[test]
fn a_range_that_changes_its_answer_is_asked_once() {
    struct Growing(Cell<&'static usize>);

    impl RangeBounds<usize> for Growing {
        fn start_bound(&self) -> Bound<&usize> {
            Bound::Unbounded
        }

        fn end_bound(&self) -> Bound<&usize> {
            Bound::Excluded(self.0.replace(&100))
        }
    }

    assert_eq!(shape(&numbered(2, 2).submatrix(Growing(Cell::new(&1)), ..)), (1, 2));
}

#[test]
fn halves_go_to_a_nested_flow_and_can_be_split_there() {
    for runtime in runtimes() {
        let mut matrix = numbered(6, 4);
        let outcome = runtime.try_scope(|flow| {
            let tile = flow.tile(flow.data(&mut *matrix), 1..5, 1..)?;
            flow.task(tile.update()).try_run(|tile| {
                let (top, mut bottom) = tile.split_at_row_mut(1);
                let pivot = top.submatrix(.., 2..);
                Ok(runtime.try_scope(|flow| {
                    let (pivot, bottom) = (flow.data_ref(&*pivot), flow.data(&mut *bottom));
                    for part in flow.tiles(bottom, Split::Every(2), Split::Every(2))?.iter() {
                        flow.task((pivot.read(), part.update())).run(|(pivot, part)| raise(part, pivot[(0, 0)]));
                    }
                    Ok(())
                })?)
            });
            Ok(())
        });
        outcome.unwrap();
        let expected = |row, column| 10 * row + column + if (2..5).contains(&row) && column > 0 { 13 } else { 0 };
        assert_eq!(matrix, MatrixBuf::from_fn(6, 4, expected).unwrap());
    }
}

#[test]
fn tasks_on_two_halves_run_together() {
    let (mut matrix, meeting) = (numbered(2, 2), Tally::default());
    let (mut top, mut bottom) = matrix.split_at_row_mut(1);
    let outcome = runtime(2).scope(|flow| {
        for half in [&mut *top, &mut *bottom] {
            flow.task(flow.data(half).update()).run(|half| {
                meeting.meet(2);
                raise(half, 100);
            });
        }
    });
    outcome.unwrap();
    assert_eq!(matrix.into_vec(), [100, 110, 101, 111]);
}
