//! The lower triangle of a matrix, stored as tiles that are each contiguous.

use faer::Col;
use tasklane::{BoxError, MatrixBuf};

use crate::memory;

/// What a tile takes besides its elements: its header here, and its record in the flow.
const TILE_OVERHEAD: f64 = 1024.0;

pub struct Lower {
    order: usize,
    tile: usize,
    /// Row `i` has the tiles `0..=i`. Those on the diagonal are meaningless above it.
    pub tiles: Vec<Vec<MatrixBuf<f64>>>,
}

impl Lower {
    /// Refuses a matrix that wouldn't fit in memory.
    pub fn check_size(order: u128, tile: usize) -> Result<(), BoxError> {
        let (side, count) = (order.min(tile as u128), order.div_ceil(tile as u128) as f64);
        let tile_bytes = side as f64 * side as f64 * 8.0 + TILE_OVERHEAD;
        memory::check(
            count * (count + 1.0) / 2.0 * tile_bytes,
            &format!("a matrix of order {order} in tiles of {tile}"),
        )
    }

    /// Makes each element from its row and its column.
    pub fn from_fn(order: usize, tile: usize, element: impl Fn(usize, usize) -> f64) -> Result<Self, BoxError> {
        Self::check_size(order as u128, tile)?;
        let make = |i: usize, j: usize| {
            let (rows, columns) = (tile.min(order - i * tile), tile.min(order - j * tile));
            MatrixBuf::from_fn(rows, columns, |row, column| element(i * tile + row, j * tile + column))
                .map_err(|_| format!("a matrix of order {order} is too big for memory: an allocation was refused"))
        };
        let tiles = (0..order.div_ceil(tile)).map(|i| (0..=i).map(|j| make(i, j)).collect());
        Ok(Self { order, tile, tiles: tiles.collect::<Result<_, _>>()? })
    }

    pub fn order(&self) -> usize {
        self.order
    }

    /// The column is at most the row.
    pub fn set(&mut self, row: usize, column: usize, value: f64) {
        self.tiles[row / self.tile][column / self.tile][(row % self.tile, column % self.tile)] = value;
    }

    /// A x, where A is the symmetric matrix with this lower triangle.
    pub fn symmetric_product(&self, x: &Col<f64>) -> Col<f64> {
        let mut product = Col::zeros(self.order);
        self.for_each(|row, column, value| {
            product[row] += value * x[column];
            if row != column {
                product[column] += value * x[row];
            }
        });
        product
    }

    /// L Lᵀ x, where L is this triangle.
    pub fn factored_product(&self, x: &Col<f64>) -> Col<f64> {
        let (mut half, mut product) = (Col::<f64>::zeros(self.order), Col::zeros(self.order));
        self.for_each(|row, column, value| half[column] += value * x[row]);
        self.for_each(|row, column, value| product[row] += value * half[column]);
        product
    }

    /// The logarithm of the determinant of L Lᵀ.
    pub fn log_determinant(&self) -> f64 {
        let pivot = |i: usize| self.tiles[i / self.tile][i / self.tile][(i % self.tile, i % self.tile)];
        (0..self.order).map(|i| 2.0 * pivot(i).ln()).sum()
    }

    fn for_each(&self, mut visit: impl FnMut(usize, usize, f64)) {
        for (i, row) in self.tiles.iter().enumerate() {
            for (j, tile) in row.iter().enumerate() {
                for column in 0..tile.columns() {
                    let values = tile.column(column).iter().enumerate().skip(if i == j { column } else { 0 });
                    values.for_each(|(row, &value)| visit(i * self.tile + row, j * self.tile + column, value));
                }
            }
        }
    }
}
