//! The lower triangle of a matrix, stored as tiles that are each contiguous. A rank has only the tiles that it owns.

use faer::Col;
use tasklane::{
    BoxError, Error, Flow, Handle, Matrix, MatrixBuf, Owners,
    comm::{Comm, Rank},
};

use crate::memory;

/// What a tile takes besides its elements: its header here, and its record in the flow.
pub const TILE_OVERHEAD: f64 = 1024.0;

pub struct Lower {
    comm: Comm,
    order: usize,
    tile: usize,
    /// Row `i` has the tiles `0..=i`. Those on the diagonal are meaningless above it.
    tiles: Vec<Vec<Option<MatrixBuf<f64>>>>,
}

pub fn owner(comm: &Comm, row: usize, column: usize) -> Rank {
    Owners::cyclic(comm.size()).of(row, column)
}

impl Lower {
    /// Refuses a matrix of which this node's share wouldn't fit in memory.
    pub fn check_size(comm: &Comm, order: u128, tile: usize) -> Result<(), BoxError> {
        let (side, count) = (order.min(tile as u128), order.div_ceil(tile as u128) as f64);
        let neighbours = comm.nodes().local_ranks().len() as f64;
        let tile_bytes = neighbours * (side as f64 * side as f64 * 8.0 / comm.size() as f64 + TILE_OVERHEAD);
        memory::check(
            count * (count + 1.0) / 2.0 * tile_bytes,
            &format!("a matrix of order {order} in tiles of {tile}"),
        )
    }

    /// Makes each element from its row and its column.
    pub fn from_fn(
        comm: &Comm,
        order: usize,
        tile: usize,
        element: impl Fn(usize, usize) -> f64,
    ) -> Result<Self, BoxError> {
        Self::check_size(comm, order as u128, tile)?;
        let make = |i: usize, j: usize| {
            let (rows, columns) = (tile.min(order - i * tile), tile.min(order - j * tile));
            MatrixBuf::from_fn(rows, columns, |row, column| element(i * tile + row, j * tile + column))
                .map_err(|_| format!("a matrix of order {order} is too big for memory: an allocation was refused"))
        };
        let tiles = (0..order.div_ceil(tile))
            .map(|i| (0..=i).map(|j| (owner(comm, i, j) == comm.rank()).then(|| make(i, j)).transpose()).collect());
        Ok(Self { comm: comm.clone(), order, tile, tiles: tiles.collect::<Result<_, _>>()? })
    }

    pub fn order(&self) -> usize {
        self.order
    }

    /// The column is at most the row.
    pub fn set(&mut self, row: usize, column: usize, value: f64) {
        if let Some(tile) = &mut self.tiles[row / self.tile][column / self.tile] {
            tile[(row % self.tile, column % self.tile)] = value;
        }
    }

    /// Gives a flow every tile, with its owner.
    pub fn lend<'s>(&'s mut self, flow: &Flow<'s, '_>) -> Result<Vec<Vec<Handle<'s, Matrix<f64>>>>, Error> {
        let (comm, side) = (&self.comm, |index: usize| self.tile.min(self.order - index * self.tile));
        let lend = |(i, row): (usize, &'s mut Vec<Option<MatrixBuf<f64>>>)| {
            let tiles = row.iter_mut().enumerate();
            tiles.map(|(j, tile)| flow.data_on(owner(comm, i, j), (side(i), side(j)), tile.as_deref_mut())).collect()
        };
        self.tiles.iter_mut().enumerate().map(lend).collect()
    }

    /// A x, where A is the symmetric matrix with this lower triangle.
    pub fn symmetric_product(&self, x: &Col<f64>) -> Result<Col<f64>, Error> {
        let mut product = Col::zeros(self.order);
        self.for_each(|row, column, value| {
            product[row] += value * x[column];
            if row != column {
                product[column] += value * x[row];
            }
        });
        self.sum(product)
    }

    /// L Lᵀ x, where L is this triangle.
    pub fn factored_product(&self, x: &Col<f64>) -> Result<Col<f64>, Error> {
        let (mut half, mut product) = (Col::<f64>::zeros(self.order), Col::zeros(self.order));
        self.for_each(|row, column, value| half[column] += value * x[row]);
        let half = self.sum(half)?;
        self.for_each(|row, column, value| product[row] += value * half[column]);
        self.sum(product)
    }

    /// The logarithm of the determinant of L Lᵀ.
    pub fn log_determinant(&self) -> Result<f64, Error> {
        let pivot = |i: usize| Some(self.tiles[i / self.tile][i / self.tile].as_ref()?[(i % self.tile, i % self.tile)]);
        Ok(self.sum(Col::from_fn(self.order, |i| pivot(i).map_or(0.0, |pivot| 2.0 * pivot.ln())))?.iter().sum())
    }

    /// Adds up the ranks' shares.
    fn sum(&self, share: Col<f64>) -> Result<Col<f64>, Error> {
        let mut sums: Vec<_> = share.iter().copied().collect();
        self.comm.all_reduce(&mut sums, |a, b| a + b)?;
        Ok(Col::from_fn(sums.len(), |i| sums[i]))
    }

    fn for_each(&self, mut visit: impl FnMut(usize, usize, f64)) {
        for (i, row) in self.tiles.iter().enumerate() {
            for (j, tile) in row.iter().enumerate().filter_map(|(j, tile)| Some((j, tile.as_ref()?))) {
                for column in 0..tile.columns() {
                    let values = tile.column(column).iter().enumerate().skip(if i == j { column } else { 0 });
                    values.for_each(|(row, &value)| visit(i * self.tile + row, j * self.tile + column, value));
                }
            }
        }
    }
}
