//! The usual ways to deal data out to ranks.

use tasklane_comm::Rank;

/// A rule for the owner of each tile of a grid, or each chunk of a row of them. Any function that gives a [`Rank`] will
/// do as well.
///
/// ```
/// use tasklane::{Owners, comm::Rank};
///
/// assert_eq!([0, 3, 4, 9].map(|chunk| Owners::block(10, 3).of(chunk, 0).0), [0, 0, 1, 2]);
/// assert_eq!(Owners::cyclic(6), Owners::block_cyclic(3, 2));
/// assert_eq!(Owners::cyclic(6).of(4, 1), Rank(3));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owners(Rule);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Block { rows: usize, ranks: usize },
    Cyclic { rows: usize, columns: usize },
}

/// A count of 0 is taken as 1.
impl Owners {
    /// Each of the `ranks` owns one run of the `rows`. Their lengths differ by one at most.
    pub fn block(rows: usize, ranks: usize) -> Self {
        Self(Rule::Block { rows: rows.max(1), ranks: ranks.max(1) })
    }

    /// A grid of `rows` × `columns` ranks, numbered row by row, is laid over the tiles again and again, as in
    /// `ScaLAPACK`.
    pub fn block_cyclic(rows: usize, columns: usize) -> Self {
        Self(Rule::Cyclic { rows: rows.max(1), columns: columns.max(1) })
    }

    /// [`block_cyclic`](Self::block_cyclic) with the squarest grid of this many ranks. It is no wider than tall, so
    /// that a column of tiles is spread as far as it can be.
    pub fn cyclic(ranks: usize) -> Self {
        let columns = (1..=ranks.isqrt()).rfind(|&columns| ranks.is_multiple_of(columns)).unwrap_or(1);
        Self::block_cyclic(ranks / columns, columns)
    }

    /// The owner of a tile. Chunks are a single column.
    pub fn of(self, row: usize, column: usize) -> Rank {
        Rank(match self.0 {
            Rule::Block { rows, ranks } => (row.min(rows - 1) as u128 * ranks as u128 / rows as u128) as usize,
            Rule::Cyclic { rows, columns } => (row % rows).saturating_mul(columns).saturating_add(column % columns),
        })
    }
}
