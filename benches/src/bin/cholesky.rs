//! The `cholesky` driver of `peers/README.md`: one task for each call of one-thread OpenBLAS, on contiguous tiles.

use std::{ffi::c_int, num::NonZero, time::Instant};

use clap::Parser;
use tasklane::{BoxError, Error, Runtime};

/// Factors a generated matrix, and prints the time and the log-determinant as JSON.
#[derive(Parser)]
struct Options {
    /// The order of the matrix, a multiple of the tile's.
    size: NonZero<usize>,
    /// The order of a tile.
    tile: NonZero<u16>,
    /// Workers.
    workers: usize,
}

const COLUMN_MAJOR: c_int = 102;
const PLAIN: c_int = 111;
const TRANSPOSED: c_int = 112;
const LOWER: c_int = 122;
const NON_UNIT: c_int = 131;
const RIGHT: c_int = 142;

#[link(name = "openblas")]
#[rustfmt::skip]
unsafe extern "C" {
    safe fn openblas_set_num_threads(threads: c_int);
    fn dpotrf_(triangle: *const u8, n: &c_int, a: *mut f64, lda: &c_int, info: &mut c_int, triangle_len: usize);
    fn cblas_dtrsm(
        order: c_int, side: c_int, triangle: c_int, op: c_int, diagonal: c_int, m: c_int, n: c_int,
        alpha: f64, a: *const f64, lda: c_int, b: *mut f64, ldb: c_int,
    );
    fn cblas_dsyrk(
        order: c_int, triangle: c_int, op: c_int, n: c_int, k: c_int,
        alpha: f64, a: *const f64, lda: c_int, beta: f64, c: *mut f64, ldc: c_int,
    );
    fn cblas_dgemm(
        order: c_int, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int,
        alpha: f64, a: *const f64, lda: c_int, b: *const f64, ldb: c_int, beta: f64, c: *mut f64, ldc: c_int,
    );
}

/// The kernels for square tiles of one order.
#[derive(Clone, Copy)]
struct Kernels(u16);

impl Kernels {
    /// The order, having checked that every tile has it.
    fn order(self, tiles: &[&[f64]]) -> c_int {
        assert!(tiles.iter().all(|tile| tile.len() == usize::from(self.0).pow(2)));
        self.0.into()
    }

    fn potrf(self, a: &mut [f64]) -> Result<(), BoxError> {
        let (n, mut info) = (self.order(&[a]), 0);
        // SAFETY: the tile is n × n.
        unsafe { dpotrf_(b"L".as_ptr(), &n, a.as_mut_ptr(), &n, &mut info, 1) };
        if info == 0 { Ok(()) } else { Err(format!("dpotrf returned {info}").into()) }
    }

    fn trsm(self, b: &mut [f64], a: &[f64]) {
        let (n, a, b) = (self.order(&[a, b]), a.as_ptr(), b.as_mut_ptr());
        // SAFETY: the tiles are n × n.
        unsafe { cblas_dtrsm(COLUMN_MAJOR, RIGHT, LOWER, TRANSPOSED, NON_UNIT, n, n, 1.0, a, n, b, n) };
    }

    fn syrk(self, c: &mut [f64], a: &[f64]) {
        let n = self.order(&[a, c]);
        // SAFETY: the tiles are n × n.
        unsafe { cblas_dsyrk(COLUMN_MAJOR, LOWER, PLAIN, n, n, -1.0, a.as_ptr(), n, 1.0, c.as_mut_ptr(), n) };
    }

    fn gemm(self, c: &mut [f64], a: &[f64], b: &[f64]) {
        let (n, a, b, c) = (self.order(&[a, b, c]), a.as_ptr(), b.as_ptr(), c.as_mut_ptr());
        // SAFETY: the tiles are n × n.
        unsafe { cblas_dgemm(COLUMN_MAJOR, PLAIN, TRANSPOSED, n, n, n, -1.0, a, n, b, n, 1.0, c, n) };
    }
}

/// A tile's elements, starting on a cache line as the peer's do.
struct Tile(Vec<f64>);

impl Tile {
    const PADDING: usize = 7;

    fn new(order: usize, row: usize, column: usize) -> Self {
        let mut tile = Self(vec![0.0; order * order + Self::PADDING]);
        for (index, element) in tile.elements().iter_mut().enumerate() {
            let distance = (row * order + index % order).abs_diff(column * order + index / order);
            *element = 1.0 / (1 + distance) as f64 + f64::from(distance == 0);
        }
        tile
    }

    fn elements(&mut self) -> &mut [f64] {
        let (start, len) = (self.0.as_ptr().align_offset(64), self.0.len() - Self::PADDING);
        &mut self.0[start..start + len]
    }
}

fn main() -> Result<(), Error> {
    let Options { size, tile, workers } = Options::parse();
    let (kernels, order) = (Kernels(tile.get()), usize::from(tile.get()));
    if size.get() % order != 0 {
        return Err(Error::other("the size must be a multiple of the tile"));
    }
    openblas_set_num_threads(1);
    let runtime = Runtime::builder().workers(workers).build()?;
    let count = size.get() / order;
    let mut tiles: Vec<Vec<_>> = (0..count).map(|i| (0..=i).map(|j| Tile::new(order, i, j)).collect()).collect();

    let seconds = runtime.try_scope(|flow| {
        let a: Vec<Vec<_>> =
            tiles.iter_mut().map(|row| row.iter_mut().map(|tile| flow.data(tile.elements())).collect()).collect();
        let start = Instant::now();
        for k in 0..count {
            flow.task(a[k][k].update()).priority(2).try_run(move |a| kernels.potrf(a));
            for i in k + 1..count {
                flow.task((a[i][k].update(), a[k][k].read())).priority(1).run(move |(b, a)| kernels.trsm(b, a));
            }
            for i in k + 1..count {
                flow.task((a[i][i].update(), a[i][k].read())).run(move |(c, a)| kernels.syrk(c, a));
                for j in k + 1..i {
                    flow.task((a[i][j].update(), a[i][k].read(), a[j][k].read()))
                        .run(move |(c, a, b)| kernels.gemm(c, a, b));
                }
            }
        }
        flow.wait()?;
        Ok(start.elapsed().as_secs_f64())
    })?;

    let diagonal = (0..size.get()).map(|i| tiles[i / order][i / order].elements()[i % order * (order + 1)]);
    let log_det: f64 = diagonal.map(|pivot| 2.0 * pivot.ln()).sum();
    println!(r#"{{"seconds": {seconds:.9}, "log_det": {log_det:.12e}}}"#);
    Ok(())
}
