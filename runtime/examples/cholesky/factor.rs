//! The tiled Cholesky factorisation: the textbook loop, with one task for each kernel.

use std::{error, fmt};

use faer::{
    Accum, Mat, Par,
    dyn_stack::{MemBuffer, MemStack},
    linalg::{
        cholesky::llt::factor::{LltError, cholesky_in_place, cholesky_in_place_scratch},
        matmul::{
            matmul,
            triangular::{self, BlockStructure::Rectangular, BlockStructure::TriangularLower},
        },
        triangular_solve::solve_lower_triangular_in_place,
    },
};
use tasklane::{Flow, Handle};

/// Replaces the lower tiles of A with those of L, where A = L Lᵀ. Row `i` of `a` has the tiles `0..=i`.
pub fn factor<'s>(flow: &Flow<'s, '_>, a: &[Vec<Handle<'s, Mat<f64>>>], tile: usize) {
    let cube = (tile as u64).saturating_pow(3);
    for k in 0..a.len() {
        flow.task(a[k][k].update())
            .name("potrf")
            .flops(cube / 3)
            .priority(1)
            .try_run(move |akk| Ok(potrf(akk, k * tile)?));
        for i in k + 1..a.len() {
            flow.task((a[i][k].update(), a[k][k].read())).name("trsm").flops(cube).run(|(aik, akk)| trsm(aik, akk));
        }
        for i in k + 1..a.len() {
            flow.task((a[i][i].update(), a[i][k].read())).name("syrk").flops(cube).run(|(aii, aik)| syrk(aii, aik));
            for j in k + 1..i {
                flow.task((a[i][j].update(), a[i][k].read(), a[j][k].read()))
                    .name("gemm")
                    .flops(cube.saturating_mul(2))
                    .run(|(aij, aik, ajk)| gemm(aij, aik, ajk));
            }
        }
    }
}

/// A = L Lᵀ, for a diagonal tile that starts at row `first` of the matrix.
fn potrf(a: &mut Mat<f64>, first: usize) -> Result<(), NotPositiveDefinite> {
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f64>(a.nrows(), Par::Seq, Default::default()));
    match cholesky_in_place(a.as_mut(), Default::default(), Par::Seq, MemStack::new(&mut scratch), Default::default()) {
        Ok(_) => Ok(()),
        Err(LltError::NonPositivePivot { index }) => Err(NotPositiveDefinite { row: first + index + 1 }),
    }
}

/// B = B L⁻ᵀ
fn trsm(b: &mut Mat<f64>, l: &Mat<f64>) {
    solve_lower_triangular_in_place(l.as_ref(), b.as_mut().transpose_mut(), Par::Seq);
}

/// C = C − A Aᵀ, in the lower triangle.
fn syrk(c: &mut Mat<f64>, a: &Mat<f64>) {
    triangular::matmul(c, TriangularLower, Accum::Add, a, Rectangular, a.transpose(), Rectangular, -1.0, Par::Seq);
}

/// C = C − A Bᵀ
fn gemm(c: &mut Mat<f64>, a: &Mat<f64>, b: &Mat<f64>) {
    matmul(c, Accum::Add, a, b.transpose(), -1.0, Par::Seq);
}

#[derive(Debug)]
pub struct NotPositiveDefinite {
    /// Counted from 1, as in a Matrix Market file.
    row: usize,
}

impl fmt::Display for NotPositiveDefinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the matrix is not positive definite: the pivot of row {} is not above zero", self.row)
    }
}

impl error::Error for NotPositiveDefinite {}
